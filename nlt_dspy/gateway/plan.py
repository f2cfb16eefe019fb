"""Which of a request's tools are sent, and which are held back for a search. The gateway and the adapters share it.

A plan is worked out from the request and the program alone, so any number of gateways agree.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.gateway import bill
from nlt_dspy.gateway.search_tool import FOUND, SEARCH_TOOL_TOKENS, words_in
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.program.program import Program
from nlt_dspy.screen.narrowing import chained, chosen_in, for_output, narrower_of
from nlt_dspy.screen.search import MatchedTools, catalogs_of
from nlt_dspy.tools.choice import FREE_CHOICE, ToolChoice

# All set by hand.
_WORTHWHILE = 0.9  # A plan's cost is an estimate, so it must be under this share of the whole list's.
_PATIENCE = 8  # A change of the list must have paid for itself within this many more requests.
_PICKING_TURNS = 50  # Later turns of the user's add no picks, which bounds the work for one request.
_JUST_OVER = 1.15  # Up to this multiple of the limit, holding a few tools back costs about as much as the whole list.
_PICKS_PAST_LIMIT = 10  # For each turn, where a far longer list has no plan.


class Plan(NamedTuple):
    """Places in the request's list of tools. With nothing held, the request goes on whole."""

    sent: list[int]  # In the order in which to send them.
    held: list[int]
    searchable: Sequence[int] = ()  # Those that any request of this conversation may hold back.

    @classmethod
    def whole(cls, tools: Sequence[Any]) -> "Plan":
        return cls(list(range(len(tools))), [])

    def found_with(self, needed: list[int]) -> list[int]:
        """About what a search for these held tools would add to the list."""
        return list(dict.fromkeys([*needed, *self.held]))[: max(FOUND, len(needed))]


@dataclass
class Chooser:
    """One request, for which a plan is wanted."""

    program: Program
    tools: Sequence[Any]
    turns: Sequence[Turn] = ()  # Empty if the request does not hold its conversation.
    tool_choice: ToolChoice = FREE_CHOICE
    instructions: str | None = None  # The system prompt, if it is known.
    limit: float = math.inf  # The most tools that may be sent.
    # The upstream loads what it finds, so the list stays as it was at the conversation's start: a change would lose
    # the cache, and a model that signs its thinking would refuse it.
    deferred: bool = False
    found: Sequence[str] = ()  # What earlier searches found, where those stay in the conversation.
    top: int | None = None
    cache_price: float = bill.CACHE_PRICE

    def __post_init__(self) -> None:
        if self.deferred:
            self.turns, self.found = _opening(self.turns), ()
        self._is_over = len(self.tools) > self.limit
        self._is_far_over = len(self.tools) > _JUST_OVER * self.limit
        told = bill.INSTRUCTION_TOKENS if self.instructions is None else len(self.instructions) / bill.CHARS_A_TOKEN
        # Rounded up, so that a date or a name in the prompt does not bring another plan, and so another list.
        self._told_tokens = 2 ** math.ceil(math.log2(max(told, 64)))

    def plan(self) -> Plan:
        if self.top and (plan := self._top_n(self.top)):
            return plan
        if (rule := self._cheapest()) and (plan := self._followed(rule)):
            return plan
        return self._past_limit() if self._is_over else Plan.whole(self.tools)

    def best_that_fit(self, queries: list[str], limit: int) -> Plan:
        """For a list past the limit that gets no search: what must be sent, then what fits the queries or message."""
        query = " ".join(queries) or next((turn.content for turn in reversed(self.turns) if turn.role == "user"), "")
        sent = self._cut(self._catalog.search(query, self.tools, range(len(self.tools))).places, limit)
        return Plan(sorted(sent), self._all_but(sent))

    def _top_n(self, top: int) -> Plan | None:
        try:
            kept = narrower_of(self.program).kept(self.tools, self.turns, top, self.tool_choice)
        except InputError:  # There is nothing to select by, or too much.
            return None
        return self._plan(self._catalog.always, kept)

    def _cheapest(self) -> PlanRule | None:
        """None if the whole list is as cheap, unless it must be cut."""
        costs = {}
        for rule in self.program.plans:
            core, may_pick = self._core(rule), self.turns and not self.deferred
            if len(core) < min(len(self.tools), self.limit) and (may_pick or not rule.picks):
                overhead = rule.overhead.but(changes=0, fresh_history=0) if self.deferred else rule.overhead
                mean_tool = np.delete(self._sizes, core).mean()
                costs[rule] = bill.expected_cost(overhead, self._prefix(core), mean_tool, self.cache_price)
        best = min(costs, key=costs.__getitem__, default=None)
        return best if best and (self.top or self._is_far_over or costs[best] < _WORTHWHILE * self._whole) else None

    def _followed(self, rule: PlanRule) -> Plan | None:
        """The core, and then picks and called tools in the order in which they came.

        A conversation may be unlike the rows. So where the list has to change again, and the changes have cost more
        than they will soon save, it gives None from there on: the whole list is in the cache, and never changes.
        """
        core, replay, may_go_whole = self._core(rule), bill.Replay(), not (self.top or self._is_over)
        sent, prefix, extra, history, key = dict.fromkeys(core), self._prefix(core), 0.0, 0.0, 0
        picks_left = 0 if not rule.picks else _PICKING_TURNS if rule.every_turn else 1
        for end, turn in enumerate(self.turns, 1):
            ends_request, key = end == len(self.turns) or self.turns[end].role == "assistant", chained(key, turn)
            added = [self._called[call.name] for call in turn.calls if call.name in self._called]
            if picks_left and ends_request and turn.role == "user":
                added = self._picks(rule, key, Conversation(turn.content, tuple(self.turns[: end - 1][-KEPT_TURNS:])))
                picks_left -= 1
            if new := [place for place in dict.fromkeys(added) if place not in sent]:
                if turn.calls:
                    replay.search(FOUND * self._sizes.mean(), history)
                sent |= dict.fromkeys(new)
                extra += self._sizes[new].sum()
            history += bill.turn_tokens(turn)
            if ends_request and replay.request(extra, history) and replay.requests > 1 and may_go_whole:
                so_far = replay.requests * bill.expected_cost(replay.overhead, prefix, 1, self.cache_price)
                soon = _PATIENCE * self.cache_price * (prefix + extra)
                if so_far + soon > (replay.requests + _PATIENCE) * self._whole:
                    return None
        return self._plan(core, list(sent))

    def _past_limit(self) -> Plan:
        """For a list that the upstream would refuse, and that no stored plan fits."""
        catalog, in_cores = self._catalog, {name for rule in self.program.plans for name in rule.core}
        used = {place for place, name in catalog.known.items() if name in in_cores}
        if not used and self._is_far_over and (plan := self._top_n(_PICKS_PAST_LIMIT)):
            return plan
        # One list for all conversations, with room for what a search finds. It holds back the tools that the system
        # prompt speaks of least and, of those, the largest.
        first, told = {*catalog.always, *used}, _stems(self.instructions or "")
        unspoken = [len(words - told) / max(1, len(words)) for words in (_stems(tool.name) for tool in catalog.tools)]
        order = sorted(range(len(self.tools)), key=lambda i: (i not in first, unspoken[i], self._sizes[i]))
        core = sorted({*catalog.always, *order[: max(0, int(self.limit) - 1 - FOUND)]})
        return self._plan(core, [*core, *self._called.values()])

    def _plan(self, core: list[int], wanted: list[int]) -> Plan:
        """`core` is what every request is sent. There must be room left for the search tool."""
        # A tool that was found keeps its place once it is called, so that the provider's cache holds.
        sent = list(dict.fromkeys([*(i for i in wanted if i not in self._found), *self._found, *self._forced]))
        if len(sent) == len(self.tools) and not self._is_over:
            return Plan.whole(self.tools)
        if len(sent) >= self.limit:
            sent = self._cut(sent, int(self.limit) - 1)
        return Plan(sent, self._all_but(sent), self._all_but(list(set(core) & set(sent))))

    def _cut(self, sent: list[int], room: int) -> list[int]:
        """The list's start stays as it is, except to make room for what must be sent."""
        used = reversed([*self._called.values(), *self._found])
        by_need = dict.fromkeys([*self._forced, *self._catalog.always, *used, *sent])
        kept = set(list(by_need)[:room])
        return [place for place in dict.fromkeys([*sent, *by_need]) if place in kept]

    def _picks(self, rule: PlanRule, key: int, conversation: Conversation) -> list[int]:
        known = np.array(list(self._catalog.known), int)
        scores = narrower_of(self.program).known_scores(self._catalog, key, conversation)
        return sorted(known[picked(rule, scores, ~np.isin(known, self._core(rule)))].tolist())

    def _core(self, rule: PlanRule) -> list[int]:
        """Nothing is known of how often an unknown tool is needed, so it is always sent."""
        catalog, names = self._catalog, set(rule.core)
        return sorted({*catalog.always, *catalog.unknown, *(i for i, name in catalog.known.items() if name in names)})

    def _all_but(self, places: list[int]) -> list[int]:
        return sorted(set(range(len(self.tools))).difference(places))

    def _prefix(self, sent: list[int]) -> float:
        return self._sizes[sent].sum() + SEARCH_TOOL_TOKENS + self._told_tokens

    @property
    def _whole(self) -> float:
        """What the whole list costs, with the instructions, once it is in the cache."""
        return self.cache_price * (self._sizes.sum() + self._told_tokens)

    @property
    def _forced(self) -> list[int]:
        return [*for_output(self._catalog, self.tool_choice), *chosen_in(self._catalog, self.tool_choice)]

    @cached_property
    def _found(self) -> list[int]:
        return [self._catalog.places[name] for name in self.found if name in self._catalog.places]

    @cached_property
    def _called(self) -> dict[str, int]:
        """The place of each tool that was called, in the order of the calls."""
        names = [call.name for turn in self.turns for call in turn.calls]
        places = self._catalog.called(names)
        return {name: places[name] for name in names if name in places}

    @cached_property
    def _catalog(self) -> MatchedTools:
        return catalogs_of(self.program)(self.tools)

    @property
    @cached(LRUCache(16), key=lambda self: self._catalog.key, lock=threading.Lock())
    def _sizes(self) -> np.ndarray:
        return np.array(list(map(bill.tool_tokens, self.tools)))


def _opening(turns: Sequence[Turn]) -> list[Turn]:
    """The turns before the first reply to the user."""
    spoken = next((place for place, turn in enumerate(turns) if turn.role == "user"), 0)
    return [*turns[:spoken], *takewhile(lambda turn: turn.role == "user", turns[spoken:])]


def _stems(text: str) -> set[str]:
    return {word.removesuffix("s") for word in words_in(text)}


def picked(rule: PlanRule, scores: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Which of these scores' tools a turn picks. `outside` marks those that are not in the core."""
    passing = np.flatnonzero(outside & (scores >= rule.cut))
    return passing[np.argsort(-scores[passing], kind="stable")[: rule.picks]]
