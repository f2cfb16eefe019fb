"""Reading what an MCP server offers, so that one bad entry costs no other."""

import logging
from functools import cache
from typing import Any

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.types.methods import validate_server_result
from mcp.types.version import LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.tools.mcp_config import ServerConfig, switched_on

Lists = dict[str, list[Any]]
NO_LISTS: Lists = {"tools": [], "prompts": [], "resources": [], "resource_templates": []}
_SIDE_LIST_SECONDS = 10

_log = logging.getLogger(__name__)


class ListReader:
    """For one server. It is listed each minute, and each fault is logged once."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._warn = cache(lambda fault: _log.warning("The server %r: %s", config.name, config.secrets.hide(fault)))

    async def read(self, client: Any, before: Lists) -> Lists:
        able, lists = client.server_capabilities, dict(before)
        if able.tools or not (able.prompts or able.resources):
            tools = {tool.name: tool for tool in await _all_pages(client, "tools")}
            kept, notes = switched_on(tools, self._config.tool_lists)
            for note in notes:
                self._warn(note)
            lists["tools"] = [tool for name, tool in tools.items() if name in kept and self._can_run(tool)]
        side_lists = {"prompts": able.prompts, "resources": able.resources, "resource_templates": able.resources}
        for kind, is_offered in side_lists.items():
            try:
                with anyio.fail_after(_SIDE_LIST_SECONDS):
                    lists[kind] = await _all_pages(client, kind) if is_offered else []
            except (MCPError, TimeoutError, ValueError) as error:  # That must not cost the server its tools.
                if getattr(error, "code", None) != types.METHOD_NOT_FOUND:
                    self._warn(f"it did not list its {kind} ({(str(error) or 'no answer').splitlines()[0]}).")
        return lists

    async def mend_tools(self, message: Any, call_next: Any) -> Any:
        """A middleware for the SDK's client, which would refuse the whole list for one tool."""
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            tools = (tool if _is_valid(tool) else self._mended(tool) for tool in result["tools"])
            return result | {"tools": list(filter(None, tools))}
        return result

    def _mended(self, tool: Any) -> Any:
        """With as much of its definition as every client accepts."""
        tool = tool if isinstance(tool, dict) else {}
        lean = {key: value for key, value in tool.items() if key != "outputSchema" and value is not None}
        for schema in (lean.get("inputSchema"), {"additionalProperties": True}):
            if isinstance(schema, dict) and _is_valid(mended := lean | {"inputSchema": {"type": "object"} | schema}):
                self._warn(f"the tool {tool['name']!r} has a schema that MCP does not allow, so part of it is dropped.")
                return mended
        self._warn(f"the tool {tool.get('name')!r:.200} is not offered, since its definition is not valid.")
        return None

    def _can_run(self, tool: Any) -> bool:
        if tool.execution and tool.execution.task_support == "required":
            self._warn(f"the tool {tool.name!r} is not offered, since it runs only as an MCP task.")
            return False
        match tool.meta:
            case {"ui": {"visibility": list(audience)}}:  # A server may keep some tools for its own app's buttons.
                return "model" in audience
        return True


async def _all_pages(client: Any, kind: str) -> list[Any]:
    """An empty cursor is a cursor. But some servers end a list with one, and then begin again, or refuse it."""
    items, cursor = dict[str, Any](), None
    for _ in range(limits.TOOLS):
        try:
            page = await getattr(client, f"list_{kind}")(cursor=cursor)
        except MCPError as error:
            if cursor == "" and type(error) is MCPError:
                return list(items.values())
            raise
        known = len(items)
        items |= {item.model_dump_json(): item for item in getattr(page, kind)}
        limits.at_most(len(items), limits.TOOLS, f"number of {kind}", "Split the catalog")
        if page.next_cursor is None or (cursor == "" and len(items) == known):
            return list(items.values())
        cursor = page.next_cursor
    raise InputError("its listing never ends")


def _is_valid(tool: Any) -> bool:
    """By the rules of the older protocols, which are the stricter, since the proxy's client may speak one."""
    try:
        validate_server_result("tools/list", LATEST_HANDSHAKE_VERSION, {"tools": [tool]})
    except ValidationError:
        return False
    return True
