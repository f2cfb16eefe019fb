"""The server behind the gateway: its address, the key that it is sent, and how long it may be silent."""

import asyncio
import io
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from starlette.requests import Request
from starlette.types import Send
from yarl import URL

from nlt_dspy import limits
from nlt_dspy.errors import InputError, ModelError
from nlt_dspy.gateway.dialects import ROUTES
from nlt_dspy.gateway.dialects.base import SilenceError
from nlt_dspy.lm.addresses import api_address, is_loopback

KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_CONNECT_SECONDS = 30
_PER_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "date", "server"}
# Some servers take the method or the path from these, which would lend the operator's key to another route.
_OVERRIDES = {"x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"}
_OURS = {"host", "content-length", "accept-encoding", "expect", "proxy-authorization", "x-nlt-token"}
_NOT_SENT = _PER_HOP | _OVERRIDES | _OURS
_PARENT_FOLDER = re.compile(r"[/\\]\.\.($|[/\\;])")
_AS_IT_IS = "%/:@!$&'()*+,;=?[]"  # What needs no further quoting in an address.


@dataclass(frozen=True)
class UpstreamReply:
    status: int
    headers: list[tuple[bytes, bytes]]  # As ASGI has them, without those of one hop.
    chunks: AsyncIterator[bytes]  # Raises `ModelError` if the reply breaks off.

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])

    @property
    def is_stream(self) -> bool:
        return b"event-stream" in dict(self.headers).get(b"content-type", b"").lower()

    def streaming(self, chunks: AsyncIterator[bytes]) -> "UpstreamReply":
        """The same reply with another body, whose length is not known."""
        return UpstreamReply(self.status, [pair for pair in self.headers if pair[0] != b"content-length"], chunks)

    def holding(self, data: bytes) -> "UpstreamReply":
        async def chunks() -> AsyncIterator[bytes]:
            yield data

        reply = self.streaming(chunks())
        return replace(reply, headers=[*reply.headers, (b"content-length", b"%d" % len(data))])

    def copied_to(self, copy: bytearray) -> "UpstreamReply":
        """Each chunk is added to `copy` as it is read, up to the limit on a body."""

        async def chunks() -> AsyncIterator[bytes]:
            async for chunk in self.chunks:
                if len(copy) < limits.GATEWAY_BODY_BYTES:
                    copy.extend(chunk)
                yield chunk

        return replace(self, chunks=chunks())

    async def relay(
        self,
        send: Send,
        headers: Sequence[tuple[bytes, bytes]] = (),
        then: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """Sends it to the caller. `then` runs before the caller sees the end, and also if there is none."""
        try:
            await send({"type": "http.response.start", "status": self.status, "headers": [*self.headers, *headers]})
            async for chunk in self.chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except ModelError:
            return  # The caller's connection breaks as well, so that it cannot take a part for the whole.
        finally:
            if then:
                await then()
        await send({"type": "http.response.body"})


class Upstream:
    def __init__(self, url: str, key: str | None = None, silence: float = limits.SILENCE_SECONDS) -> None:
        parts = urlsplit(api_address(url))
        self._base = URL(parts._replace(path=parts.path or "/v1").geturl())
        self._key, self._silence = key, silence
        self.token: str | None = None  # The service's own, which is never passed on.
        # The operator's address may hold a key too, as its password or in its query.
        self.lends_key = bool(key or parts.username or parts.password or self._base.query.keys() - {"api-version"})
        self.host = parts.hostname or ""
        # aiohttp's own reading of the environment would also add the operator's passwords from .netrc.
        is_direct = is_loopback(self.host) or proxy_bypass(self.host)
        self._proxy = None if is_direct else getproxies().get(parts.scheme)

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        # No limit on the whole time, since a stream may be long. No cookies, since callers share the session.
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=self._silence),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            proxy=self._proxy,
            skip_auto_headers=["content-type"],
        )

    @asynccontextmanager
    async def open(
        self, request: Request, body: bytes | None, headers: Mapping[str, str]
    ) -> AsyncIterator[UpstreamReply]:
        """Asks the upstream what the caller asked, with this body or, for None, with the caller's as it arrives.

        `headers` replace the caller's of the same names.
        """
        if _PARENT_FOLDER.search(unquote(request.scope["path"])) or not request.scope["raw_path"].startswith(b"/v1/"):
            raise InputError("A path that leads out of /v1 is not passed on. Send the route's own path.")
        # aiohttp starts to time the silence once the body is sent, and a hung server may never take a large one.
        silence, sent = asyncio.timeout(self._silence), self._headers(request, headers)

        async def upload() -> AsyncIterator[bytes]:
            async for piece in request.stream():
                with suppress(RuntimeError):  # The reply has already begun.
                    silence.reschedule(asyncio.get_running_loop().time() + self._silence)
                yield piece

        data: object = io.BytesIO(body) if body else None
        if body is None and (length := request.headers.get("content-length", "0")) != "0":
            data, sent = upload(), [*sent, ("content-length", length)]
        elif body is None and "transfer-encoding" in request.headers:
            data = upload()
        with self._explained():
            async with silence:
                reply = await self.session.request(
                    request.method, self._url(request), data=data, headers=sent, allow_redirects=False
                )
        async with reply:
            given = ((name.lower(), value) for name, value in reply.raw_headers)
            kept = [(name, value) for name, value in given if name.decode() not in _PER_HOP]
            yield UpstreamReply(reply.status, kept, self._chunks(reply))

    async def _chunks(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        with self._explained():
            async for chunk in reply.content.iter_any():
                yield chunk

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
                fix = "Check that it is up, or raise --upstream-timeout."
                raise SilenceError(f"The upstream sent nothing for {self._silence:g} s. {fix}") from None
            raise ModelError(f"The upstream cannot be reached ({type(error).__name__}). Check that it is up.") from None

    def _url(self, request: Request) -> URL:
        base, path = self._base, request.scope["path"]
        fixed = base.raw_query_string.split("&")
        if not _is_paid_for(request):
            base, fixed = base.with_user(None), [pair for pair in fixed if pair.startswith("api-version=")]
            path = quote(request.scope["raw_path"], _AS_IT_IS)
        asked = quote(request.scope["query_string"], _AS_IT_IS).split("&")
        query = "&".join(pair for pair in fixed + asked if pair and not self._holds_token(unquote(pair)))
        path = base.raw_path.rstrip("/") + path.removeprefix("/v1")
        return URL.build(scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query, encoded=True)

    def _headers(self, request: Request, replaced: Mapping[str, str]) -> list[tuple[str, str]]:
        key = self._key_headers(request) if self._key and _is_paid_for(request) else {}
        barred = {*_NOT_SENT, *replaced, *(KEY_HEADERS if key else ())}
        kept = [(name, value) for name, value in request.headers.items() if name not in barred]
        kept = [(name, value) for name, value in kept if not self._holds_token(value)]
        return [*kept, ("accept-encoding", "identity"), *replaced.items(), *key.items()]

    def _key_headers(self, request: Request) -> dict[str, str]:
        key, path = str(self._key), request.scope["path"]
        bearer = {"authorization": f"Bearer {key}"}
        is_anthropics = self.host == "api.anthropic.com"
        asks_for_models = path == "/v1/models" and (is_anthropics or "anthropic-version" in request.headers)
        if path.startswith("/v1/messages") or asks_for_models:
            # Other servers that speak Anthropic's API, such as vLLM, look for a bearer token.
            return {"x-api-key": key} | ({} if is_anthropics else bearer)
        return bearer | ({"api-key": key} if self.host.endswith(".azure.com") else {})

    def _holds_token(self, text: str) -> bool:
        return bool(self.token and re.search(rf"(?<![\w-]){re.escape(self.token)}(?![\w-])", text))


def _is_paid_for(request: Request) -> bool:
    """Whether the operator's key goes with it. On any other route, it would open the operator's files to a caller."""
    return ROUTES.get(request.scope["path"]) == request.method
