"""Reading what an MCP server offers, so that one bad entry costs no other."""

import logging
from typing import Any, NamedTuple

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.types.methods import validate_server_result
from mcp.types.version import LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.tools.mcp_config import ServerConfig

_SIDE_LIST_SECONDS = 10
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}

_log = logging.getLogger(__name__)


class Lists(NamedTuple):
    tools: tuple[Any, ...] = ()
    prompts: tuple[Any, ...] = ()
    resources: tuple[Any, ...] = ()
    resource_templates: tuple[Any, ...] = ()


class ListReader:
    """For one server. It is listed each minute, and each fault is logged once."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self._logged = config, set[str]()

    async def read(self, client: Any, before: Lists) -> Lists:
        able, lists = client.server_capabilities, {}
        if able.tools or not (able.prompts or able.resources):
            lists["tools"] = self._offered(await _all_pages(client, "tools"))
        for kind, is_offered in zip(Lists._fields[1:], (able.prompts, able.resources, able.resources), strict=True):
            try:
                with anyio.fail_after(_SIDE_LIST_SECONDS):
                    lists[kind] = await _all_pages(client, kind) if is_offered else ()
            except (MCPError, TimeoutError, ValueError) as error:  # That must not cost the server its tools.
                if getattr(error, "code", None) != types.METHOD_NOT_FOUND:
                    reason = str(error).partition("\n")[0] or "no answer"
                    self._warn(f"it did not list its {kind} ({reason}).")
                lists[kind] = getattr(before, kind)
        return Lists(**lists)

    async def mend_tools(self, message: Any, call_next: Any) -> Any:
        """A middleware for the SDK's client, which would refuse the whole list for one tool."""
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list) and not _are_valid(result["tools"]):
            return result | {"tools": list(filter(None, map(self._mended, result["tools"])))}
        return result

    def _mended(self, tool: Any) -> Any:
        """With as much of its definition as every client accepts."""
        if _are_valid([tool]):
            return tool
        tool = tool if isinstance(tool, dict) else {}
        lean = {key: value for key, value in tool.items() if key != "outputSchema" and value is not None}
        schema = lean["inputSchema"] if isinstance(lean.get("inputSchema"), dict) else {}
        bare = {"name": tool.get("name"), "description": str(lean.get("description", ""))}
        for mended in (lean | {"inputSchema": {"type": "object"} | schema}, lean | {"inputSchema": _ANY_ARGUMENTS}):
            if _are_valid([mended]):
                self._warn(f"the tool {bare['name']!r} has a schema that MCP does not allow, so part of it is dropped.")
                return mended
        self._warn(f"the tool {bare['name']!r:.200} is not offered, since its definition is not valid.")
        return None

    def _offered(self, tools: tuple[Any, ...]) -> tuple[Any, ...]:
        by_name = {tool.name: tool for tool in tools}
        switched_on, notes = self._config.offered(by_name)
        for note in notes:
            self._warn(note)
        offered = []
        for name, tool in by_name.items():
            if name not in switched_on or _is_for_its_app(tool):
                continue
            if tool.execution and tool.execution.task_support == "required":
                self._warn(f"the tool {name!r} is not offered, since it runs only as an MCP task.")
            else:
                offered.append(tool)
        return tuple(offered)

    def _warn(self, fault: str) -> None:
        if fault not in self._logged:
            self._logged.add(fault)
            _log.warning("The server %r: %s", self._config.name, self._config.secrets.hide(fault))


async def _all_pages(client: Any, kind: str) -> tuple[Any, ...]:
    """An empty cursor is a cursor. But some servers end a list with one, and then begin again, or refuse it."""
    items, cursor = dict[str, Any](), None
    for _ in range(limits.TOOLS):
        try:
            page = await getattr(client, f"list_{kind}")(cursor=cursor)
        except MCPError as error:
            if cursor == "" and type(error) is MCPError:
                return tuple(items.values())
            raise
        known = len(items)
        items |= {item.model_dump_json(): item for item in getattr(page, kind)}
        limits.at_most(len(items), limits.TOOLS, f"number of {kind}", "Split the catalog")
        if page.next_cursor is None or (cursor == "" and len(items) == known):
            return tuple(items.values())
        cursor = page.next_cursor
    raise InputError("its listing never ends")


def _are_valid(tools: list[Any]) -> bool:
    """By the rules of the older protocols, which are the stricter, since the proxy's client may speak one."""
    try:
        validate_server_result("tools/list", LATEST_HANDSHAKE_VERSION, {"tools": tools})
    except ValidationError:
        return False
    return True


def _is_for_its_app(tool: Any) -> bool:
    """A server may keep some tools for its own app's buttons."""
    ui = (tool.meta or {}).get("ui")
    return isinstance(ui, dict) and isinstance(ui.get("visibility"), list) and "model" not in ui["visibility"]
