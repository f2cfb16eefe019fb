"""The proxy's chat log: each search as a user's turn, and the tool that was then run as the answer to it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.gateway.chat_log import ChatLog, Handled, ToolSearch
from nlt_dspy.tools.tool import Call, Tool

_OPEN_SEARCHES = 64
_OPEN_SECONDS = 600  # How long after a search a call may still answer it.
_REMEMBERED_CALLS = 1024


@dataclass(eq=False)
class _OpenSearch:
    client: str
    query: str
    found: Sequence[str]
    tools: Sequence[Tool]
    when: float = field(default_factory=time.monotonic)


class SearchLog:
    """A search that led to no call is written with no answer, so that it teaches nothing. Arguments are left out."""

    def __init__(self, log: ChatLog) -> None:
        self._log, self._open = log, list[_OpenSearch]()
        # For each client, its last search if no call has come since.
        self._latest: TTLCache[str, _OpenSearch] = TTLCache(_OPEN_SEARCHES, _OPEN_SECONDS)
        # The tools that each client has run lately.
        self._in_use: TTLCache[tuple[str, str], bool] = TTLCache(_REMEMBERED_CALLS, _OPEN_SECONDS)

    def searched(self, client: str, query: str, found: Sequence[str], tools: Sequence[Tool]) -> None:
        self._open.append(search := _OpenSearch(client, query, found, tools))
        self._latest[client] = search
        self._close_old()

    def called(self, client: str, name: str, is_core: bool) -> None:
        """A model may search for several things before it calls, so a call answers the one that ranked it best."""
        self._close_old()
        latest = self._latest.pop(client, None)
        finders = [search for search in self._open if search.client == client and name in search.found]
        needed_no_search = is_core or (client, name) in self._in_use
        self._in_use[client, name] = True
        if finders:
            self._write(min(reversed(finders), key=lambda search: search.found.index(name)), name)
        elif latest and latest in self._open and not needed_no_search:  # The search missed it.
            self._write(latest, name)

    def close(self) -> None:
        while self._open:
            self._write(self._open[0], None)

    def _close_old(self) -> None:
        while self._open and (
            len(self._open) > _OPEN_SEARCHES or time.monotonic() - self._open[0].when > _OPEN_SECONDS
        ):
            self._write(self._open[0], None)

    def _write(self, search: _OpenSearch, name: str | None) -> None:
        self._open.remove(search)
        answer = [Turn("assistant", "", (Call(name, {}),), ("call_1",))] if name else []
        tools, searches = [_definition(tool) for tool in search.tools], [ToolSearch(search.query, search.found)]
        # Every tool counts as offered: a query asks for one tool, and any can be run whether or not it was found.
        self._log.append(Handled([Turn("user", search.query)], answer, tools, searches=searches))


def _definition(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump(mode="json", exclude_defaults=True)}
