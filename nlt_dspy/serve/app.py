"""The routes."""

import asyncio
import json
import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import asdict
from datetime import date
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field, field_validator
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from nlt_dspy import limits
from nlt_dspy.agent.execution import CallRecord, Result
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.conversation.turns import turns_in
from nlt_dspy.errors import InputError, NltError, without_passwords
from nlt_dspy.gateway.bill import Ledger
from nlt_dspy.gateway.chat_log import Handled
from nlt_dspy.gateway.dialects import DIALECTS, ROUTES
from nlt_dspy.gateway.dialects.base import Dialect
from nlt_dspy.gateway.proxy import Proxy
from nlt_dspy.gateway.records import request_id
from nlt_dspy.gateway.upstream import Upstream
from nlt_dspy.selection import Selection, as_row
from nlt_dspy.serve.guard import Guard, json_reply, refusal
from nlt_dspy.serve.idempotency import Replies
from nlt_dspy.serve.page import page
from nlt_dspy.serve.service import Served, Service

_log = logging.getLogger(__name__)
_LONG_CHARS = 2000


class Asked(BaseModel):
    model_config = ConfigDict(extra="forbid")

    message: str = Field(examples=["Where is my parcel?"])
    history: list[Any] | None = Field(default=None, examples=[[{"role": "user", "content": "Hi"}]])

    @field_validator("history")
    @classmethod
    def _shallow(cls, history: Any) -> Any:
        if limits.too_deep(history):
            raise ValueError(f"it nests deeper than {limits.NESTING} levels")
        return history


class AskedOnADay(Asked):
    today: date | None = Field(default=None, description="The user's date, where it may not be the server's.")


class Selected(BaseModel):
    message: str
    tools: list[str]
    scores: dict[str, float]
    source: str = Field(description="Who answered: lm, screen, both, or fallback when the LM was down.")
    thinking: str = ""
    reasons: dict[str, str] = Field(default_factory=dict)


class Answered(BaseModel):
    text: str
    calls: list[dict[str, Any]] = Field(description="Each has name, arguments, status and result.")
    selection: Selected
    messages: list[dict[str, Any]] = Field(description="The conversation so far, to send as the next history.")


def make_app(service: Service) -> FastAPI:
    upstream, metrics = service.upstream, service.metrics

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with upstream.session if upstream else nullcontext():
            yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.add_middleware(Guard, service)
    app.add_exception_handler(NltError, _failed)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.add_exception_handler(400, _malformed)  # FastAPI's status for JSON that is too deep, or is not UTF-8.
    app.add_exception_handler(HTTPException, refusal)
    if upstream:
        app.mount("/v1", partial(_pass_on, service, upstream, Ledger(service.cache_price)))
    else:
        _add_tool_calling(app, service)
    if service.served.program.task.tools:
        _add_selecting(app, service)

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return page(_described(app, service), needs_token=bool(service.token))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_reply(_described(app, service))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers while the process is up. It does not call the model."""
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        """For Prometheus: requests, latency, selected tools, the gateway's bill, and drift."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _described(app: FastAPI, service: Service) -> dict[str, Any]:
    """As OpenAPI. It is made for each request, since a new program may bring or lose a language model."""
    api, about = get_openapi(title=service.served.program.task.name, version="1", routes=app.routes), {}
    if service.upstream:
        does = "unchanged" if service.shadow else "with only the tools that are worth sending"
        about = dict.fromkeys(ROUTES, "It goes on to the upstream unchanged, like any other route under /v1.")
        about |= {route: f"{dialect.title}. It goes on to the upstream {does}." for route, dialect in DIALECTS.items()}
    elif service.served.caller and service.served.caller.can_answer:
        about = {route: f"{dialect.title}, answered here." for route, dialect in DIALECTS.items()}
        about["/v1/models"] = "Lists the program's language model."
    for route, text in about.items():
        api["paths"][route] = {
            ROUTES[route].lower(): {"description": text, "responses": {"200": {"description": "OK"}}}
        }
    api.setdefault("components", {})["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for route, methods in api["paths"].items():
        for operation in methods.values():
            operation["security"] = [{"token": []}] if service.token_for(route) else []
    return api


async def _pass_on(
    service: Service, upstream: Upstream, ledger: Ledger, scope: Scope, receive: Receive, send: Send
) -> None:
    """All of /v1, with every method."""
    request, served = Request(scope, receive), service.served
    observe, pool = partial(service.record_request, served), service.pool_for(_is_large(request))
    proxy = Proxy(served.program, upstream, service.top, service.shadow, ledger, service.metrics, observe, pool)
    async with service.slots:
        await proxy.pass_on(request, send)


def _add_tool_calling(app: FastAPI, service: Service) -> None:
    async def slot() -> AsyncIterator[None]:
        async with service.slots:  # As a dependency, it lasts until a streamed reply has ended.
            yield

    async def complete(request: Request) -> Response:
        dialect, body, served = DIALECTS[request.scope["path"]], await request.body(), service.served
        pool, headers = service.pool_for(_is_large(request)), _id_header(request)
        asked = await pool(dialect, body)
        assert served.caller
        completion = await served.caller.complete(asked)

        async def record() -> None:
            if asked.generates:
                said = {"role": "assistant", "content": completion.text, "tool_calls": completion.calls}
                answer, key = list(turns_in([said], "reply")), headers["x-request-id"]
                handled = Handled(asked.turns, answer, asked.tools, tool_choice=asked.tool_choice, request_id=key)
                await pool(service.record_request, served, handled)

        async def stream() -> AsyncIterator[str]:
            async for event in asked.write_stream(completion):
                yield event
            await record()

        if asked.body.get("stream"):
            return StreamingResponse(stream(), headers=headers, media_type="text/event-stream")
        async for _ in completion.pieces():
            pass
        await record()
        return json_reply(asked.write_reply(completion), 200, headers)

    for route in DIALECTS:
        app.post(route, dependencies=[Depends(slot)], include_in_schema=False)(complete)

    @app.get("/v1/models", include_in_schema=False)
    async def models() -> dict[str, Any]:
        lm = service.served.lm
        listed = [{"id": lm.model, "object": "model", "created": 0, "owned_by": "nlt"}] if lm else []
        return {"object": "list", "data": listed}


def _is_large(request: Request) -> bool:
    return int(request.headers.get("content-length", 0)) > limits.LARGE_BODY_BYTES


def _id_header(request: Request) -> dict[str, str]:
    return {"x-request-id": request_id(request.headers.get("x-request-id", ""))}


def _add_selecting(app: FastAPI, service: Service) -> None:
    def recorded(served: Served, asked: Asked, selection: Selection, headers: dict[str, str]) -> dict[str, Any]:
        """The selection as it is sent."""
        conversation = Conversation.of(asked.message, asked.history)
        service.record_selection(served, conversation, selection, headers["x-request-id"])
        return as_row(Conversation(conversation.message), selection)

    @app.post("/select", response_model=Selected)
    async def select(asked: Asked, request: Request) -> Response:
        """Pick the tools that a message needs."""
        served, headers = service.served, _id_header(request)
        if served.lm is None:
            in_pool = service.pool_for(len(asked.message) > _LONG_CHARS)
            selection = await in_pool(served.selector, asked.message, asked.history)
        else:
            selection = await _call(service.slots, served.selector, asked)
        return json_reply(recorded(served, asked, selection, headers), 200, headers)

    if service.served.agent:
        replies = Replies(service.places + service.queue)

        async def answered(asked: AskedOnADay, headers: dict[str, str]) -> tuple[Response, bool]:
            served, record = service.served, CallRecord()
            try:
                with record.kept(), on_day(asked.today):
                    answer = await _call(service.slots, served.agent, asked)
                row = recorded(served, asked, answer.selection, headers)
                calls = [asdict(call) for call in answer.calls]
                body = {"text": answer.text, "calls": calls, "selection": row, "messages": answer.messages}
                return json_reply(body, 200, headers), False
            except asyncio.CancelledError:
                if ran := ", ".join(f"{call.name} ({call.status})" for call in record.calls):
                    _log.warning("Request %s was dropped after calls had run: %s", headers["x-request-id"], ran)
                raise
            except Exception as error:
                return _unanswered(error, record.calls, headers), not record.calls

        @app.post("/ask", response_model=Answered)
        async def ask(
            asked: AskedOnADay, request: Request, idempotency_key: Annotated[str | None, Header()] = None
        ) -> Response:
            """Select, run the tools and answer. A request that repeats a key gets the first one's reply."""
            work = partial(answered, asked, _id_header(request))
            if idempotency_key is None:
                return (await work())[0]
            body = json.dumps(dict(asked), sort_keys=True, default=str)
            return await replies.once(idempotency_key, body, work)


def _unanswered(error: Exception, calls: list[Result], headers: dict[str, str]) -> Response:
    status, detail = 422 if isinstance(error, InputError) else 502, str(error)
    if not isinstance(error, NltError):  # From the user's own code, such as `approve`, so it may hold anything.
        status, detail = 500, f"The request failed with {type(error).__name__}. The server's log has the cause."
        cause = without_passwords("".join(traceback.format_exception(error)))
        _log.error("Request %s failed: %s", headers["x-request-id"], cause)
    return json_reply({"detail": detail, "calls": [asdict(call) for call in calls]}, status, headers)


async def _call(slots: asyncio.Semaphore, module: Any, asked: Asked) -> Any:
    async with slots:
        return await module.acall(message=asked.message, history=asked.history)


async def _failed(request: Request, error: Exception) -> Response:
    if request.scope["path"].startswith("/v1/"):
        return json_reply(*DIALECTS.get(request.scope["path"], Dialect).failure(error))
    return json_reply({"detail": str(error)}, 422 if isinstance(error, InputError) else 502)


async def _malformed(request: Request, error: Any) -> Response:
    # FastAPI's own reply echoes the input, which may be a megabyte.
    first = error.errors()[0] if hasattr(error, "errors") else {"loc": ["body"], "msg": "not readable as JSON"}
    place = ".".join(map(str, first["loc"]))[:80]
    return json_reply({"detail": f'{place}: {first["msg"]}. Send {{"message": TEXT, "history": [...]}}.'}, 422)
