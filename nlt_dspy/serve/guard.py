"""What a request must get past before any work is done: the token, the queue's bound and the body's limit."""

import asyncio
import hmac
import time
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nlt_dspy import limits
from nlt_dspy.models.addresses import is_loopback

_WORK = ("/select", "/ask")
_OPEN = ("/health", "/docs", "/openapi.json")
_BODY_SECONDS = 30


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("nlt_requests", "Requests answered", ["route", "status"], registry=own)
        self.seconds = Histogram("nlt_request_seconds", "Time to answer, with queueing", ["route"], registry=own)
        self.waiting = Gauge("nlt_requests_in_progress", "Requests running or queued", registry=own)
        self.sources = Counter("nlt_selections", "Selections, by who answered", ["source"], registry=own)
        self.tools = Counter("nlt_tools_selected", "Times that a tool was selected", ["tool"], registry=own)


class _Refusal(Exception):
    def __init__(self, status: int, text: str, **headers: str) -> None:
        self.response = JSONResponse({"detail": text}, status, {k.replace("_", "-"): v for k, v in headers.items()})


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, capacity: int, metrics: Metrics) -> None:
        self._app, self._token, self._capacity, self._metrics, self._inside = app, token, capacity, metrics, 0
        metrics.waiting.set_function(lambda: self._inside)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN:
            return await self._app(scope, receive, send)
        route, started = scope["path"] if scope["path"] in _WORK else "other", time.perf_counter()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
            await send(message)

        try:
            self._authorize(headers := Headers(scope=scope))
            await (
                self._admit(scope, headers, receive, counted) if route in _WORK else self._app(scope, receive, counted)
            )
        except _Refusal as refusal:
            await refusal.response(scope, receive, counted)

    def _authorize(self, headers: Headers) -> None:
        if self._token is None:
            # Any web page can make a browser post to loopback.
            if "origin" in headers and not _is_local_page(headers["origin"]):
                raise _Refusal(403, "Requests from other sites' pages need a token. Set NLT_TOKEN.")
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode()):
            raise _Refusal(401, "Send the header Authorization: Bearer TOKEN.", www_authenticate="Bearer")

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if self._inside >= self._capacity:
            raise _Refusal(503, "The queue is full. Try again shortly.", retry_after="1")
        self._inside += 1
        try:
            pending: list[Any] = [{"type": "http.request", "body": await _body(headers, receive)}]

            async def replay() -> Message:
                return pending.pop() if pending else await receive()

            # The body is JSON whatever it is labelled, since `curl -d` calls it a form.
            kept = [(name, value) for name, value in scope["headers"] if name != b"content-type"]
            await self._app({**scope, "headers": [*kept, (b"content-type", b"application/json")]}, replay, send)
        finally:
            self._inside -= 1


async def _body(headers: Headers, receive: Receive) -> bytes:
    body, more, announced = bytearray(), True, int(headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more and max(announced, len(body)) <= limits.BODY_BYTES:
                message = await receive()
                body += message.get("body", b"")
                more = message.get("more_body", False)
    except TimeoutError:
        raise _Refusal(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
    if max(announced, len(body)) > limits.BODY_BYTES:
        raise _Refusal(413, f"The body is over the limit of {limits.BODY_BYTES:,} bytes. Send less history.")
    return bytes(body)
