"""Requests as lines that grow with what was said. `lab/data/own_logs.py` reads them.

Each request repeats its conversation and its tools. So in a line's lists, `[id, start, count]` stands for that many
items of the same list in an earlier line. That line is always in the same file, so any file can be read alone.
"""

import uuid
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachetools import FIFOCache

from nlt_dspy import limits
from nlt_dspy.conversation.turns import Turn, write_turns
from nlt_dspy.gateway.bill import compact
from nlt_dspy.gateway.line_log import LineLog, now
from nlt_dspy.tools.definitions import offered

FORM_KEY = "nlt_log"
FORM = 1
LISTS = ("turns", "catalog", "sent")
_REMEMBERED_ITEMS = 30_000  # One that is forgotten is only written once more.


class ToolSearch(NamedTuple):
    query: str
    found: Sequence[str]


@dataclass(frozen=True)
class Handled:
    """A request, and what came of it."""

    turns: Sequence[Turn]  # Empty if the request does not hold its conversation.
    answer: Sequence[Turn]  # Empty if no whole reply came.
    tools: Sequence[Any]  # As the client listed them.
    sent: Sequence[int] | None = None  # The places of those that the model saw when it answered. None is all.
    searches: Sequence[ToolSearch] = ()
    tool_choice: Any = None
    request_id: str = ""
    status: int | None = 200  # None if no reply began.
    planned: Sequence[int] | None = None  # The plan's first list, which shadow mode does not send.

    def names(self, places: Sequence[int] | None) -> list[str]:
        tools = self.tools if places is None else [self.tools[place] for place in places]
        return [name for tool in tools if (name := offered(tool).name)]

    @property
    def called(self) -> list[str]:
        return [call.name for turn in self.answer for call in turn.calls]


class ChatLog(LineLog):
    def append(self, handled: Handled, **more: Any) -> None:
        lists: dict[str, list[Any]] = {
            "turns": write_turns([*handled.turns, *handled.answer]) if handled.turns else [],
            "catalog": [tool for tool in handled.tools if offered(tool).name],
        }
        if handled.sent is not None:
            lists["sent"] = handled.names(handled.sent)
        keys = {name: array("q", (hash(compact(item)) for item in items)) for name, items in lists.items()}
        searches = [search._asdict() for search in handled.searches]
        optional = {"request_id": handled.request_id, "tool_choice": handled.tool_choice, "searches": searches}
        line_id = uuid.uuid4().hex[:16]
        head = {FORM_KEY: FORM, "id": line_id, "time": now()} | {key: value for key, value in optional.items() if value}

        def line() -> dict[str, Any]:
            return head | more | {name: self._written[name].packed(line_id, lists[name], keys[name]) for name in lists}

        self.write(line)

    def _start_afresh(self) -> None:
        self._written = {name: _WrittenItems() for name in LISTS}


class _WrittenItems:
    """For each item, the last list that held it. Runs may start anywhere, since clients trim their history."""

    def __init__(self) -> None:
        self._places = FIFOCache[int, tuple[str, Sequence[int], int]](_REMEMBERED_ITEMS)

    def packed(self, line_id: str, items: list[Any], keys: Sequence[int]) -> list[Any]:
        """`keys` has a hash of each item."""
        pieces, at = list[Any](), 0
        while at < len(items):
            earlier_id, earlier, start = self._places.get(keys[at], ("", (), 0))
            count, most = 0, min(len(earlier) - start, len(keys) - at)
            while count < most and earlier[start + count] == keys[at + count]:
                count += 1
            pieces.append([earlier_id, start, count] if count else _readable(items[at]))
            at += count or 1
        for place in reversed(range(len(keys))):  # An item's first place starts its longest run.
            self._places[keys[place]] = line_id, keys, place
        return pieces


def _readable(item: Any) -> Any:
    """A schema that nests past the limit would have the whole log refused. Only a tool can be that deep."""
    if not limits.too_deep({"list": [item]}):
        return item
    tool = offered(item)
    return {"name": tool.name, "description": tool.description}
