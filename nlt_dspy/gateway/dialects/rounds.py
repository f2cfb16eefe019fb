"""Joining an upstream's replies into the one that the client sees, where the model searched for tools in between."""

from abc import ABC, abstractmethod
from itertools import count
from typing import Any

Json = dict[str, Any]

_INPUT_COUNTS = ("prompt_", "input_", "cache_")


class Rounds(ABC):
    """Each round starts with `begin`. Its reply is then given to `whole`, or event by event to `passed`."""

    call_types: tuple[str, ...]  # Of the items that only the client can answer. The first is a function's.

    def __init__(self, request: Json, search_name: str | None, structured: bool) -> None:
        """A `structured` answer must parse, so no text of an earlier round is put in front of it."""
        self.request, self.search_name, self.structured = request, search_name, structured
        self.number, self.usage = 0, dict[str, Any]()
        self._id: str | None = None  # By which the client knows the reply.
        self._earlier: list[Json] = []  # What it is shown of earlier rounds.
        self._indexes, self._numbers = count(), count()  # For the items and the events that it sees.

    def begin(self, last: bool) -> None:
        self.number, self.last, self.goes_on = self.number + 1, last, False
        self._spent = {key: tokens for key, tokens in self.usage.items() if not key.startswith(_INPUT_COUNTS)}
        if "total_tokens" in self._spent:
            self._spent["total_tokens"] = self._spent.get("completion_tokens") or self._spent.get("output_tokens", 0)
        self._usage: Json = {}
        self.answer: list[Json] = []  # What the model said and called, as messages, once it has finished.
        self.items: list[Json] = []  # The round's calls, blocks or output items.
        self._shown: dict[int, int] = {}  # The index under which the client knows each of them.

    def count(self, usage: Json | None) -> None:
        """`usage` becomes the latest round's input, which clients take for the context's size, and all the output."""
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}
        self.usage = _summed(self._spent, self._usage)

    @property
    def searches(self) -> list[Json]:
        return list(filter(self._is_search, self.items))

    def _is_search(self, item: Json) -> bool:
        return item.get("type") == self.call_types[0] and item.get("function", item).get("name") == self.search_name

    def _end(self, answer: list[Json], is_complete: bool) -> bool:
        """Whether there are calls for the client. They end the reply, and the model may search again afterwards."""
        has_calls = any(item.get("type") in self.call_types and not self._is_search(item) for item in self.items)
        self.answer = answer
        self.goes_on = is_complete and bool(self.searches) and not has_calls and not self.last
        return has_calls

    @abstractmethod
    def whole(self, reply: Json) -> Json:
        """The reply as the client is to see it, unless `goes_on` is now set."""

    @abstractmethod
    def passed(self, event: Json) -> list[Json]:
        """The events that the client is to see now."""

    @abstractmethod
    def exchange(self, results: list[str]) -> list[Json]:
        """This round's reply and a result for each of its searches, as messages for the next request."""


def _summed(before: Any, now: Any) -> Any:
    if isinstance(before, dict) and isinstance(now, dict):
        return {key: _summed(before.get(key), now.get(key)) for key in before | now}
    if type(before) in (int, float) and type(now) in (int, float):
        return before + now
    return before if now is None else now
