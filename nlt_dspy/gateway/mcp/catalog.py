"""All that the servers offer at one moment, under the names and descriptions that the proxy gives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nlt_dspy import limits
from nlt_dspy.errors import InvalidCallError, suggest
from nlt_dspy.gateway.dialects.base import TOOL_LIMIT
from nlt_dspy.program.program import Program
from nlt_dspy.tools.mcp import PROXY_TOOLS, as_tool, public_names, with_server
from nlt_dspy.tools.mcp_connection import Connection
from nlt_dspy.tools.tool import Tool


class ProxiedTool(NamedTuple):
    connection: Connection
    listed_name: str  # The one that its server knows.
    tool: Tool  # In its server's words.
    shown: Any  # MCP's definition, with the public name and any tuned description.
    is_core: bool
    other_names: set[str]  # A client may leave out or add its server, or use a former name.


class McpCatalog:
    """A server that is down keeps its entries, so that no other tool's name changes."""

    def __init__(self, connections: Sequence[Connection], program: Program) -> None:
        self._connections = connections
        listed = [(server, item) for server in connections for item in server.lists["tools"]]
        limits.at_most(len(listed), limits.TOOLS, "Number of tools", "Switch some servers off.")
        # A name that the program knows as shared stays so while the other server is away.
        shared = [item.name for server, item in listed if with_server(server.name, item.name) in program.task.by_name]
        names = public_names([(server.name, item.name) for server, item in listed], [*PROXY_TOOLS, *shared])
        known, core = program.scored.task.match(names), _core(program)
        self.entries: dict[str, ProxiedTool] = {}
        for name, (connection, item) in zip(names, listed, strict=True):
            tool, learned = as_tool(item, name, connection.config), known.get(name, "")
            description = _description(tool, learned, program)
            shown = item.model_copy(update={"name": name, "description": description, "execution": None})
            is_core = learned in core or connection.config.pins(item.name)
            others = {item.name, with_server(connection.name, item.name)}
            if learned and (before := program.scored.task.by_name[learned]).aliases:
                others.update(before.all_names)
            self.entries[name] = ProxiedTool(connection, item.name, tool, shown, is_core, others)

    @property
    def available(self) -> list[ProxiedTool]:
        return [entry for entry in self.entries.values() if entry.connection.client]

    @property
    def outages(self) -> list[str]:
        down = (server for server in self._connections if server.problem)
        return [f"The server {server.name!r} is not available: {server.problem}." for server in down]

    def entry(self, name: str) -> ProxiedTool:
        if name in self.entries:
            return self.entries[name]
        meant = [entry for entry in self.entries.values() if name in entry.other_names]
        if len(meant) == 1:
            return meant[0]
        if meant:
            raise InvalidCallError(f"Several servers have {name!r}. Name one: {', '.join(e.tool.name for e in meant)}.")
        advice = suggest(name, self.entries) or "Search for one with find_tools."
        raise InvalidCallError(" ".join([f"There is no tool {name[: limits.NAME_CHARS]!r}.", advice, *self.outages]))


def _core(program: Program) -> set[str]:
    """The smallest core that a compile found worthwhile. Picks need the conversation, which a server never sees."""
    cores = [rule.core for rule in program.plans if not rule.picks and len(rule.core) + len(PROXY_TOOLS) <= TOOL_LIMIT]
    return {*min(cores, key=len, default=()), *(tool.name for tool in program.scored.task.tools if tool.always)}


def _description(tool: Tool, learned: str, program: Program) -> str:
    """Tuning for a tool that its server has since reworded is dropped."""
    before = program.scored.task.by_name.get(learned)
    if before and learned in program.descriptions and before.description.split() in ([], tool.description.split()):
        return program.scored.tuned.by_name[learned].description or tool.description
    return tool.description
