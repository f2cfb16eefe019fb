"""MCP servers on loopback, and the proxy, in threads of the test's own process."""

import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from uuid import uuid4

import anyio
import uvicorn
from mcp import Client
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import nlt_dspy as nlt
from nlt_dspy.gateway.mcp.proxy import McpProxy


@contextmanager
def served(make_app):
    """`make_app` is given the server's origin. This gives the URL of its MCP endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(make_app(origin), log_config=None, timeout_graceful_shutdown=1))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield f"{origin}/mcp"
        finally:
            server.should_exit = True
            thread.join()


class RawServer:
    """It sends what it is told to, valid or not. `replies` has a result, or a function of the params, by method."""

    def __init__(self, replies, lost_session_status=404):
        self.replies, self.sessions, self.calls, self._status = replies, set(), [], lost_session_status

    def __call__(self, origin):
        return Starlette(routes=[Route("/mcp", self._answer, methods=["POST"])])

    async def _answer(self, request):
        message = await request.json()
        method, envelope = message.get("method"), {"jsonrpc": "2.0", "id": message.get("id")}
        if method == "initialize":
            self.sessions.add(session := uuid4().hex)
            info = {"name": "raw", "version": "1"}
            hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
            return JSONResponse(envelope | {"result": hello}, headers={"mcp-session-id": session})
        if request.headers.get("mcp-session-id") not in self.sessions:
            return JSONResponse(envelope | {"error": {"code": -32600, "message": "Session not found"}}, self._status)
        if "id" not in message:
            return Response(status_code=202)
        if method == "tools/call":
            self.calls.append(message["params"]["name"])
        reply = self.replies.get(method, {})
        reply = reply(message.get("params") or {}) if callable(reply) else reply
        return reply if isinstance(reply, Response) else JSONResponse(envelope | {"result": reply})


class NoSearch(McpProxy):
    async def _warm_up(self):
        """These tests need no embedder."""


@asynccontextmanager
async def proxied(servers, one_client=True, **client_options):
    """The SDK's client, connected to a proxy in front of these servers."""
    proxy = NoSearch(servers, nlt.Selector(["any"], lm="none"))
    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(proxy.run, one_client)
            async with Client(proxy.server, cache=None, **client_options) as client:
                yield client
            group.cancel_scope.cancel()
