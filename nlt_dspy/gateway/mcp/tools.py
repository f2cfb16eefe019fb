"""The proxy's tools: one that searches, two that call, and the program's core."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp import types
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from nlt_dspy.concurrency import off_loop
from nlt_dspy.conversation.conversation import check_message
from nlt_dspy.errors import InvalidCallError, NltError
from nlt_dspy.gateway.mcp.brief import CUT, brief
from nlt_dspy.gateway.mcp.catalog import McpCatalog, ProxiedTool
from nlt_dspy.gateway.mcp.relay import Relay
from nlt_dspy.gateway.mcp.search_log import SearchLog
from nlt_dspy.gateway.search_tool import FOUND
from nlt_dspy.screen.search import catalogs_of
from nlt_dspy.selector import Selector
from nlt_dspy.tools.mcp import PROXY_TOOLS
from nlt_dspy.tools.mcp_config import ServerConfig, without_secrets
from nlt_dspy.tools.mcp_connection import Connection
from nlt_dspy.tools.schema import conform

FIND, CALL, CALL_READ_ONLY = PROXY_TOOLS
_MOST_FOUND = 50
_NOTHING_FITS = "No tool fits this query. Try other words, or tell the user that there is no tool for it."
_POOR_FIT = "These may not fit the query. If none does the job, try other words. There may be no such tool."
_FIND_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "minLength": 1, "description": "What the tool should do, or its name."},
        "top": {"type": "integer", "minimum": 1, "default": FOUND, "description": "The most tools to return."},
    },
    "required": ["query"],
}
_CALL_PARAMETERS = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": f"The tool's name, as {FIND} gave it."},
        "arguments": {"type": "object", "additionalProperties": True, "description": "As its inputSchema asks."},
    },
    "required": ["name"],
}


class ProxyTools:
    def __init__(
        self,
        servers: Sequence[ServerConfig],
        catalog: Callable[[], Awaitable[McpCatalog]],
        selector: Selector,
        relay: Relay,
        log: SearchLog | None,
    ) -> None:
        self._servers, self._catalog, self._selector, self._log = servers, catalog, selector, log
        self._relay = relay
        self._late: set[str] = set()  # The servers that were not up at the latest handshake.

    def instructions(self, connections: Sequence[Connection]) -> str:
        """For a handshake. Those of a server that is not up yet come with each search that finds its tools."""
        self._late = {server.name for server in connections if not server.client}
        told = [server for server in connections if server.client and server.instructions]
        return "\n\n".join(f"# {server.name} (find its tools with {FIND})\n{server.instructions}" for server in told)

    async def list_tools(self, context: Any, params: Any) -> Any:
        program = self._selector.program
        has_pins = any("pinnedTools" in server.tool_lists for server in self._servers)
        may_have_core = has_pins or program.plans or any(tool.always for tool in program.task.tools)
        core = [entry.shown for entry in (await self._catalog()).available if entry.is_core] if may_have_core else []
        return types.ListToolsResult(tools=[*self._own_tools(), *core])

    async def call_tool(self, context: Any, params: Any) -> Any:
        """A fault is a result and not a protocol error, so that the model sees what to mend."""
        name, arguments = params.name, params.arguments or {}
        try:
            if name == FIND:
                return await self._find(context, **_checked(name, arguments, _FIND_PARAMETERS))
            if name in (CALL, CALL_READ_ONLY):
                call = _checked(name, arguments, _CALL_PARAMETERS)
                name, arguments = call["name"], call.get("arguments", {})
            entry = (await self._catalog()).entry(name)
            if params.name == CALL_READ_ONLY and not entry.tool.read_only:
                raise InvalidCallError(f"{name} is not marked as read-only, so it was not run. Use {CALL}.")
            return await self._run(context, entry, arguments)
        except NltError as error:
            return types.CallToolResult(content=[_text(without_secrets(str(error), self._servers))], is_error=True)

    async def _find(self, context: Any, query: str, top: int = FOUND) -> Any:
        catalog = await self._catalog()
        tools, matched = [entry.tool for entry in catalog.available], catalogs_of(self._selector.program)
        ranking = await off_loop(lambda: matched(tools).search(check_message(query), tools, range(len(tools))))
        names = [tools[place].name for place in ranking.found(min(top, _MOST_FOUND))]
        if self._log:
            self._log.searched(_client_of(context), without_secrets(query, self._servers), names, tools)
        found = [catalog.entries[name] for name in names]
        data: dict[str, Any] = {"tools": brief([entry.shown for entry in found])}
        if not ranking.fits_well:
            data["note"] = _POOR_FIT if found else _NOTHING_FITS
        servers = [entry.connection for entry in found if entry.connection.name in self._late]
        if instructions := {server.name: server.instructions for server in servers if server.instructions}:
            data["instructions"] = instructions
        if catalog.outages:
            data["unavailable"] = catalog.outages
        return types.CallToolResult(content=[_text(_json(data))], structured_content=data)

    async def _run(self, context: Any, entry: ProxiedTool, arguments: dict[str, Any]) -> Any:
        schema = entry.tool.parameters
        if "properties" not in schema:  # Where a schema names no parameter, an unknown one cannot be a slip.
            schema = {"additionalProperties": True} | schema
        arguments = _checked(entry.tool.name, arguments, schema)
        if self._log:
            self._log.called(_client_of(context), entry.tool.name, entry.is_core)
        result = await self._relay.request(context, entry.connection, "call_tool", entry.listed_name, arguments)
        if (data := getattr(result, "structured_content", None)) is not None:
            if not any(part.type == "text" for part in result.content):  # Many clients show only the content.
                result.content = [*result.content, _text(_json(data))]
            if not isinstance(data, dict) and context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
                result.structured_content = None  # Those protocols allow only an object.
        return result

    def _own_tools(self) -> list[Any]:
        servers = ", ".join(server.name for server in self._servers)
        return [
            types.Tool(
                name=FIND,
                description=f"Search the tools of these servers: {servers}. Most of their tools are not listed, so "
                "search before you say that you cannot do something. Returns the best fits first, with their schemas. "
                f"For the rest of a description that ends in{CUT}, search for that tool's name.",
                input_schema=_FIND_PARAMETERS,
                annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
            ),
            types.Tool(
                name=CALL,
                description=f"Run a tool that {FIND} found. If its readOnlyHint is true, use {CALL_READ_ONLY} instead.",
                input_schema=_CALL_PARAMETERS,
                annotations=types.ToolAnnotations(read_only_hint=False, destructive_hint=True),
            ),
            types.Tool(
                name=CALL_READ_ONLY,
                description=f"Run a tool that {FIND} found, and whose readOnlyHint is true. Any other is refused.",
                input_schema=_CALL_PARAMETERS,
                annotations=types.ToolAnnotations(read_only_hint=True),
            ),
        ]


def _checked(name: str, arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    try:
        return conform(name, arguments, schema)
    except InvalidCallError as error:
        fix = f"It was not run. Call it again with arguments that fit {_json(schema)}"
        raise InvalidCallError(f"{error}. {fix}") from None


def _client_of(context: Any) -> str:
    """Clients of the newest protocol have no session, and are told apart by their names alone."""
    session = context.request.headers.get("mcp-session-id") if context.request else None
    return session or getattr(getattr(context.session.client_params, "client_info", None), "name", "")


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))


def _text(text: str) -> Any:
    return types.TextContent(type="text", text=text)
