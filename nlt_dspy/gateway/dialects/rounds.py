"""Joining an upstream's replies into the one that the client sees, where the model searched for tools in between."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from nlt_dspy.gateway.search_tool import query_in

Json = dict[str, Any]

_INPUT_COUNTS = ("prompt_", "input_", "cache_")


class Search(NamedTuple):
    id: str
    query: str

    @classmethod
    def of(cls, key: Any, arguments: Any) -> "Search":
        return cls(str(key or ""), query_in(arguments))


class Rounds(ABC):
    """Each round starts with `begin`. Its reply is then given to `whole`, or event by event to `passed`."""

    def __init__(self, request: Json, search_name: str, structured: bool) -> None:
        """A `structured` answer must parse, so no text of an earlier round is put in front of it."""
        self.request, self.search_name, self.structured = request, search_name, structured
        self.number, self.last, self.goes_on = 0, False, False
        self._spent: Json = {}
        self._usage: Json = {}

    def begin(self, last: bool) -> None:
        self.number, self.last, self.goes_on = self.number + 1, last, False
        self._spent, self._usage = self.usage, {}

    @property
    def usage(self) -> Json:
        """The latest round's input, which clients take for the size of the context, and all the rounds' output."""
        earlier = {key: count for key, count in self._spent.items() if not key.startswith(_INPUT_COUNTS)}
        if "total_tokens" in earlier:
            earlier["total_tokens"] = earlier.get("completion_tokens") or earlier.get("output_tokens", 0)
        return _summed(earlier, self._usage)

    def count(self, usage: Json | None) -> None:
        """Within a round, a later count replaces an earlier one."""
        self._usage |= {key: value for key, value in (usage or {}).items() if value is not None}

    def end(self, *, complete: bool, has_calls: bool) -> None:
        """Calls for the client end the reply, since only it can answer them. The model may search again afterwards."""
        self.goes_on = complete and bool(self.searches) and not has_calls and not self.last

    @property
    @abstractmethod
    def searches(self) -> list[Search]:
        """This round's calls to the search tool."""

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
