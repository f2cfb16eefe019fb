"""Serving the proxy on stdio or on HTTP, and stopping its servers when that ends."""

import asyncio
import io
import logging
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import anyio
import uvicorn
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from nlt_dspy import limits
from nlt_dspy.gateway.access import TOKEN_NEEDED, has_token
from nlt_dspy.gateway.mcp.proxy import McpProxy
from nlt_dspy.tools.mcp_config import ServerConfig, without_secrets

_UNREAD_WRITES = 1000


async def serve(make_proxy: Callable[[], McpProxy], listener: socket.socket | None, token: str) -> None:
    """On HTTP if there is a listener. It ends the process when the client leaves stdio, or on a signal."""
    proxy, running = make_proxy(), anyio.CancelScope()

    async def answer() -> None:
        if listener:
            await _on_http(proxy.server, listener, token)
        else:
            async with stdio_server() as streams:  # It sends any other output to stderr.
                await proxy.server.run(*streams, proxy.server.create_initialization_options())
        running.cancel()

    if os.name == "posix":  # On Windows the SDK puts each server in a job, which ends with this process.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    async with anyio.create_task_group() as group:
        group.start_soon(answer)
        with running:
            await proxy.run(one_client=listener is None)
        os._exit(0)  # The SDK reads stdin in a thread that cannot be cancelled. All logs are written unbuffered.


async def _on_http(server: Any, listener: socket.socket, token: str) -> None:
    # The SDK refuses a Host or an Origin that is not loopback, and so requests from other sites' pages.
    app = server.streamable_http_app(max_request_body_size=limits.GATEWAY_BODY_BYTES)
    refusal = JSONResponse({"detail": TOKEN_NEEDED}, 401, {"www-authenticate": "Bearer"})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        may_pass = scope["type"] == "lifespan" or has_token(Headers(scope=scope), token)
        await (app if may_pass else refusal)(scope, receive, send)

    http: Any = uvicorn.Server(uvicorn.Config(guarded, log_config=None, access_log=False))
    http.capture_signals = nullcontext  # uvicorn would wait for clients' streams, which never end.
    await http.serve([listener])


class UnblockedStderr(io.TextIOBase):
    """Drops what does not fit, since a client may never read the pipe, and a write to a full one would hang."""

    def __init__(self) -> None:
        self._texts: queue.Queue[str] = queue.Queue(_UNREAD_WRITES)
        threading.Thread(target=self._drain, args=(sys.stderr.fileno(),), daemon=True).start()

    def write(self, text: str) -> int:
        with suppress(queue.Full):
            self._texts.put_nowait(text)
        return len(text)

    def _drain(self, descriptor: int) -> None:
        while True:
            with suppress(OSError):
                os.write(descriptor, self._texts.get().encode(errors="replace"))


def log_to_stderr(servers: Sequence[ServerConfig]) -> None:
    """One line for each record, without the servers' secrets."""

    class HidingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            text = record.getMessage() + (f" ({type(record.exc_info[1]).__name__})" if record.exc_info else "")
            return without_secrets(text, servers)

    handler = logging.StreamHandler()
    handler.setFormatter(HidingFormatter())
    logging.getLogger().addHandler(handler)
    logging.getLogger("nlt_dspy.gateway.mcp").setLevel(logging.INFO)
