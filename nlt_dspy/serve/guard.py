"""What a request must get past before any work is done: the token, the queue's bound and the body's limit."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nlt_dspy import limits
from nlt_dspy.gateway.access import TOKEN_NEEDED, has_token
from nlt_dspy.gateway.dialects import DIALECTS, ROUTES
from nlt_dspy.gateway.dialects.base import Dialect
from nlt_dspy.lm.addresses import is_loopback
from nlt_dspy.serve.bodies import ByteLimit, busy, held_body
from nlt_dspy.serve.service import OPEN_ROUTES, Service

_BODY_LIMITS = dict.fromkeys(("/select", "/ask"), limits.BODY_BYTES) | dict.fromkeys(ROUTES, limits.GATEWAY_BODY_BYTES)


def json_reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, because a model or a tool can return half of a surrogate pair.
    return Response(json.dumps(body), status, headers, "application/json")


def refusal(request: Request, error: Any) -> Response:
    """For an `HTTPException`: in the dialect's shape under /v1, and in FastAPI's elsewhere."""
    path, status, text = request.scope["path"], error.status_code, error.detail
    body = DIALECTS.get(path, Dialect).write_error(status, text) if path.startswith("/v1/") else {"detail": text}
    return json_reply(body, status, error.headers)


def _is_local(address: str) -> bool:
    try:
        return is_loopback(urlsplit(address).hostname or "")
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._metrics = app, service, service.metrics
        places, queue = service.places, service.queue
        self._capacity, self._inside = places + queue, 0
        # A quarter of the places and half of the queue are kept for small requests.
        self._large = ByteLimit(places - places // 4, queue - queue // 2)
        self._metrics.waiting.set_function(lambda: self._inside)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route, started = scope["path"] if scope["path"] in _BODY_LIMITS else "other", time.perf_counter()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"] not in OPEN_ROUTES:
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        try:
            self._authorize(scope["path"], Headers(scope=scope))
            handle = self._admit if route in _BODY_LIMITS or scope["path"].startswith("/v1/") else self._app
            await handle(scope, receive, counted)
        except HTTPException as error:
            await refusal(Request(scope), error)(scope, receive, counted)
        except ClientDisconnect:
            pass  # Nobody is left to answer.

    def _authorize(self, path: str, headers: Headers) -> None:
        token = self._service.token_for(path)
        if token and not has_token(headers, token):
            raise HTTPException(401, TOKEN_NEEDED, {"www-authenticate": "Bearer"})
        if token or self._service.token:
            return
        # Any web page can make a browser post to loopback, or point its own name at that address.
        if "origin" in headers and not _is_local(headers["origin"]):
            raise HTTPException(403, "Requests from other sites' pages need a token. Set NLT_TOKEN.")
        if not _is_local(f"//{headers.get('host', 'localhost')}"):
            raise HTTPException(421, "Requests for a Host other than loopback need a token. Set NLT_TOKEN.")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._inside >= self._capacity:
            raise busy()
        self._inside += 1
        try:
            if scope["path"] in _BODY_LIMITS and scope["method"] == ROUTES.get(scope["path"], "POST"):
                await self._with_body(scope, receive, send)
            else:
                await self._while_wanted(scope, None, receive, send)
        finally:
            self._inside -= 1

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with held_body(Request(scope, receive), _BODY_LIMITS[scope["path"]], self._large) as (body, encoding):
            if encoding and not (self._service.upstream and scope["path"] in ROUTES):
                fix = "Send it plain, or compressed with gzip or zstd."
                raise HTTPException(415, f"The body cannot be unpacked as {encoding[:40]}. {fix}")
            headers = MutableHeaders(scope=scope)
            # It is JSON whatever it is labelled, since `curl -d` calls it a form.
            headers.update({"content-type": "application/json", "content-length": str(len(body))})
            if not encoding:
                del headers["content-encoding"]
            await self._while_wanted(scope, body, receive, send)

    async def _while_wanted(self, scope: Scope, body: bytes | None, receive: Receive, send: Send) -> None:
        """The work is cancelled if its client hangs up. A body that has not been read is handed on piece by piece."""
        pieces: asyncio.Queue[Message] = asyncio.Queue(1)
        if body is not None:
            pieces.put_nowait({"type": "http.request", "body": body})

        async def listen() -> None:
            while (message := await receive())["type"] == "http.request":
                await pieces.put(message)

        work = asyncio.ensure_future(self._app(scope, pieces.get, send))
        gone = asyncio.ensure_future(listen())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()
