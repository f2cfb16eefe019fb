"""The ways to reach an MCP server: a process on stdio, streamable HTTP, or SSE."""

import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from os.path import expanduser
from pathlib import Path
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.tools.mcp_config import ServerConfig
from nlt_dspy.tools.mcp_oauth import has_key, how_to_sign_in, stored_auth

_CONNECT_SECONDS = 20
_STDERR_LINE_CHARS = 10_000

# The SDK gives each server a process group, but cannot end it if this process is killed. So a watcher joins the group,
# and ends it once this process or the server has gone.
_WATCHER = 'trap "" TERM; while kill -0 "$1" && kill -0 "$2"; do command -p sleep 1; done; kill -s KILL -- "-$2"'
_WATCHED = f"""/bin/sh -c '{_WATCHER}' watcher $PPID $$ </dev/null >/dev/null 2>&1 & exec "$@" """


class Transports:
    """For one attempt to connect."""

    def __init__(self, config: ServerConfig, is_connected: Callable[[], bool]) -> None:
        self._config, self._is_connected = config, is_connected
        self.last_output = ""  # The last line on a process's stderr, which often says why it ended.

    def in_order(self) -> list[Callable[[], Any]]:
        config = self._config
        if not config.url:
            return [self._stdio]
        both = [self._sse, self._http] if config.url.split("?")[0].endswith("/sse") else [self._http, self._sse]
        return {"http": [self._http], "sse": [self._sse]}.get(config.transport, both)

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        config, line = self._config, [expanduser(self._config.command), *self._config.args]  # noqa: PTH111
        if os.name == "posix" and all(name.isidentifier() for name in config.env):  # A shell drops other names.
            line = ["/bin/sh", "-c", _WATCHED, "sh", *line]
        folder = config.cwd and Path(config.cwd).expanduser()
        parameters = StdioServerParameters(command=line[0], args=line[1:], env=config.env, cwd=folder or None)
        reading, writing = os.pipe()
        threading.Thread(target=self._pass_on_stderr, args=(reading,), daemon=True).start()
        with os.fdopen(writing, "w") as stderr:
            async with stdio_client(parameters, stderr) as streams:
                yield streams

    def _pass_on_stderr(self, descriptor: int) -> None:
        with os.fdopen(descriptor, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(_STDERR_LINE_CHARS):
                if line := self._config.secrets.hide(line).rstrip():
                    self.last_output = line
                    with suppress(OSError, ValueError):  # The server would block if its output went unread.
                        sys.stderr.write(f"[{self._config.name}] {line}\n")

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        options = {"keep_open_on_network_error": True, "max_sse_event_size": limits.REPLY_BYTES}
        async with (
            await self._client() as http,
            streamable_http_client(self._config.url, http_client=http, **options) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _sse(self) -> AsyncIterator[Any]:
        http = await self._client()
        options = {"httpx_client_factory": lambda **_: http, "max_sse_event_size": limits.REPLY_BYTES}
        async with sse_client(self._config.url, **options) as streams:
            yield streams

    async def _client(self) -> Any:
        config, auth = self._config, await stored_auth(self._config)

        async def note_token(request: Any) -> None:
            config.secrets.add([request.headers.get("authorization", "")])

        async def read_refusal(response: Any) -> None:
            status = response.status_code
            if status in (401, 403) and not (auth or self._is_connected()):  # The SDK's error leaves the status out.
                advice = "check its key" if has_key(config) else f"check its key or {how_to_sign_in(config)}"
                raise InputError(f"it answered {status}, so {advice}")
            in_session = MCP_SESSION_ID in response.request.headers
            if status == 400 and in_session and b"session" in (await response.aread()).lower():
                response.status_code = 404  # What the specification says for a lost session, and the SDK knows.

        hooks: dict[str, list[Any]] = {"request": [note_token], "response": [read_refusal]}
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None)
        return httpx2.AsyncClient(headers=config.headers, auth=auth, timeout=timeout, event_hooks=hooks)
