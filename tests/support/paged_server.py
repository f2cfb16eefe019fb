"""An MCP server over stdio that lists five tools, two to a page."""

import asyncio

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "minimum": 0}}, "required": ["count"]}
TOOLS = [types.Tool(name=f"times_{n}", description=f"Multiply by {n}.", input_schema=SCHEMA) for n in range(5)]


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    return types.ListToolsResult(tools=TOOLS[start : start + 2], next_cursor=str(start + 2) if start < 3 else None)


async def call_tool(context, params):
    factor = int(params.name[-1])
    text = str(factor * params.arguments["count"]) if factor else "zero is out of stock"
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=not factor)


async def main():
    server = Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
