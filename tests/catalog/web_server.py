"""An MCP server over HTTP on loopback, which prints its port. Its tool tells the header that it was called with."""

import socket

import uvicorn
from mcp import types
from mcp.server.lowlevel import Server


async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="whoami", input_schema={"type": "object"})])


async def call_tool(context, params):
    note = types.EmbeddedResource(type="resource", resource=types.TextResourceContents(uri="note:1", text="A note"))
    return types.CallToolResult(content=[note], structured_content={"team": context.request.headers["x-team"]})


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
app = Server("web", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
