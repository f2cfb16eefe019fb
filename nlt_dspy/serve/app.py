"""The routes."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, TextIO

import dspy
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from nlt_dspy import limits
from nlt_dspy.agent.agent import Agent
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.models.capabilities import capabilities
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.selector.selection import Selection, as_row
from nlt_dspy.selector.selector import Selector
from nlt_dspy.serve.guard import Guard, Metrics

_WAITING_AT_ONCE, _IN_A_BATCH, _COMPUTING_AT_ONCE = 64, 8, 2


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


@dataclass(frozen=True)
class Service:
    selector: Selector
    agent: Agent | None = None
    token: str | None = None
    concurrency: int | None = None
    queue: int = 256
    log: TextIO | None = None


def make_app(service: Service) -> FastAPI:
    selector, agent, lm, metrics = service.selector, service.agent, service.selector.get_lm(), Metrics()
    concurrency = service.concurrency or (_IN_A_BATCH if lm and capabilities(lm).in_process else _WAITING_AT_ONCE)
    turns = asyncio.Semaphore(concurrency)
    # The screen alone only computes, and more threads would just fight over the cores.
    pool = ThreadPoolExecutor(service.concurrency or _COMPUTING_AT_ONCE)
    secured = [Depends(HTTPBearer(auto_error=False))] if service.token else []  # For the docs; the guard checks.
    app = FastAPI(title=selector.choice.adopted.task.name, redoc_url=None)
    app.add_middleware(Guard, token=service.token, capacity=concurrency + service.queue, metrics=metrics)
    app.add_exception_handler(NltError, _failed)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.add_exception_handler(400, _malformed)  # FastAPI's status for JSON that is too deep, or is not UTF-8.

    def recorded(asked: Asked, selection: Selection) -> dict[str, Any]:
        metrics.sources.labels(selection.source).inc()
        for tool in selection.tools:
            metrics.tools.labels(tool).inc()
        row = as_row(Conversation.of(asked.message, asked.history), selection)
        _append(service.log, row)
        return {key: value for key, value in row.items() if key != "history"}

    @app.post("/select", response_model=Selected, dependencies=secured)
    async def select(asked: Asked) -> Response:
        """Pick the tools that a message needs."""
        if lm is None:
            selection = await asyncio.wrap_future(pool.submit(_unrecorded, selector, asked))
        else:
            selection = await _in_turn(turns, selector, asked)
        return _reply(recorded(asked, selection))

    if agent:

        @app.post("/ask", response_model=Answered, dependencies=secured)
        async def ask(asked: Asked) -> Response:
            """Select, run the tools and answer."""
            answer = await _in_turn(turns, agent, asked)
            calls, selection = list(map(asdict, answer.calls)), recorded(asked, answer.selection)
            return _reply({"text": answer.text, "calls": calls, "selection": selection, "messages": answer.messages})

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers while the process is up. It does not call the model."""
        return {"status": "ok"}

    @app.get("/metrics", dependencies=secured)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _unrecorded(selector: Selector, asked: Asked) -> Selection:
    with dspy.context(disable_history=True, trace=None):  # DSPy would keep the last 10,000 calls.
        return selector(message=asked.message, history=asked.history)


async def _in_turn(turns: asyncio.Semaphore, module: Any, asked: Asked) -> Any:
    async with turns:
        with dspy.context(disable_history=True, trace=None):
            return await module.acall(message=asked.message, history=asked.history)


def _append(log: TextIO | None, row: dict[str, Any]) -> None:
    try:
        if log:
            log.write(json.dumps(row, ensure_ascii=False) + "\n")
            log.flush()
    except OSError as error:  # A full disk must not cost the caller an answer.
        logging.getLogger(__name__).error("The decision log cannot be written: %s", error)


def _reply(body: dict[str, Any], status: int = 200) -> Response:
    # As ASCII, because a model or a tool can return half of a surrogate pair.
    return Response(json.dumps(body), status, media_type="application/json")


async def _failed(request: Request, error: Exception) -> Response:
    return _reply({"detail": str(error)}, 422 if isinstance(error, InputError) else 502)


async def _malformed(request: Request, error: Any) -> Response:
    # FastAPI's own reply echoes the input, which may be a megabyte.
    first = error.errors()[0] if hasattr(error, "errors") else {"loc": ["body"], "msg": "not readable as JSON"}
    place = ".".join(map(str, first["loc"]))[:80]
    return _reply({"detail": f'{place}: {first["msg"]}. Send {{"message": TEXT, "history": [...]}}.'}, 422)
