"""All that the servers offer at one moment, under the names and descriptions that the proxy gives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from nlt_dspy import limits
from nlt_dspy.errors import InvalidCallError, suggest
from nlt_dspy.gateway.plan import TOOL_LIMIT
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


class McpCatalog:
    """A server that is down keeps its entries, so that no other tool's name changes."""

    def __init__(self, connections: Sequence[Connection], program: Program, checked: LRUCache[Any, Tool]) -> None:
        """`checked` keeps tools from one catalog to the next, since checking a schema is slow."""
        self._connections, self._task = connections, program.scored_task
        listed = [(server, item) for server in connections for item in server.lists.tools]
        limits.at_most(len(listed), limits.TOOLS, "Number of tools", "Switch some servers off.")
        # A name that the program knows as shared stays so while the other server is away.
        shared = [item.name for server, item in listed if with_server(server.name, item.name) in program.task.by_name]
        names = public_names([(server.name, item.name) for server, item in listed], [*PROXY_TOOLS, *shared])
        known, core = program.scored_task.match(names), _core(program)
        self.entries: dict[str, ProxiedTool] = {}
        for name, (connection, item) in zip(names, listed, strict=True):
            if (key := (connection.name, name, item.model_dump_json())) not in checked:
                checked[key] = as_tool(item, name, connection.config)
            tool, learned = checked[key], known.get(name, "")
            description = _description(tool, learned, program)
            shown = item.model_copy(update={"name": name, "description": description, "execution": None})
            is_core = learned in core or connection.config.pins(item.name)
            self.entries[name] = ProxiedTool(connection, item.name, tool, shown, is_core)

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
        meant = [
            e for e in self.entries.values() if name in (e.listed_name, with_server(e.connection.name, e.listed_name))
        ]
        if len(meant) == 1:
            return meant[0]
        if not meant and (renamed := self._renamed(name)):
            return renamed
        if meant:
            raise InvalidCallError(f"Several servers have {name!r}. Name one: {', '.join(e.tool.name for e in meant)}.")
        advice = suggest(name, self.entries) or "Search for one with find_tools."
        raise InvalidCallError(" ".join([f"There is no tool {name[: limits.NAME_CHARS]!r}.", advice, *self.outages]))

    def _renamed(self, name: str) -> ProxiedTool | None:
        """A client may call a tool by its former name, or by its new one before its server does."""
        for listed, known in self._task.match(self.entries).items():
            tool = self._task.by_name[known]
            if tool.aliases and name in tool.all_names:
                return self.entries[listed]
        return None


def _core(program: Program) -> set[str]:
    """The smallest core that a compile found worthwhile. Picks need the conversation, which a server never sees."""
    cores = [rule.core for rule in program.plans if not rule.picks and len(rule.core) + len(PROXY_TOOLS) <= TOOL_LIMIT]
    return {*min(cores, key=len, default=()), *(tool.name for tool in program.scored_task.tools if tool.always)}


def _description(tool: Tool, learned: str, program: Program) -> str:
    """Tuning for a tool that its server has since reworded is dropped."""
    before = program.scored_task.by_name.get(learned)
    if before and learned in program.descriptions and before.description.split() in ([], tool.description.split()):
        return program.tuned_task.by_name[learned].description or tool.description
    return tool.description
