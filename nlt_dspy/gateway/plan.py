"""Which of a request's tools are sent, and which are held back for a search. The gateway and the adapters share it.

A plan is worked out from the request and the program alone, so any number of gateways agree.
"""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.bill import (
    CACHE_PRICE,
    CHARS_A_TOKEN,
    INSTRUCTION_TOKENS,
    Replay,
    expected_cost,
    tool_tokens,
    turn_tokens,
)
from nlt_dspy.gateway.search_tool import FOUND, SEARCH_TOOL_TOKENS, words_in
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.program.program import Program
from nlt_dspy.screen.narrowing import chained, chosen_in, for_output, narrower_of
from nlt_dspy.screen.search import MatchedTools, catalogs_of

TOOL_LIMIT = 128  # OpenAI's.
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


class _Choice(NamedTuple):
    core: Sequence[int]  # What every request is sent.
    sent: list[int]


def plan_for(
    program: Program,
    tools: Sequence[Any],
    turns: Sequence[Turn] | None,
    *,
    top: int | None = None,
    tool_choice: Any = None,
    cache_price: float = CACHE_PRICE,
    limit: int | None = TOOL_LIMIT,
    deferred: bool = False,
    instructions: str | None = None,
) -> Plan:
    """`turns` is None if the request does not hold its conversation. `limit` is the most tools that may be sent.

    With `deferred`, the upstream loads what it finds, and the list stays as it was at the conversation's start: a
    change would lose the cache, and a model that signs its thinking would refuse it. `instructions` is the system
    prompt, if it is known.
    """
    whole, room = Plan.whole(tools), limit or math.inf
    if not tools or (top is None and not program.plans and len(tools) <= room):
        return whole
    chooser, said = _Chooser(program, tools, tool_choice, cache_price, instructions), turns or ()
    choice = None if top is None else chooser.short_list(_opening(said) if deferred else said, top)
    said = () if deferred else said
    if choice is None:
        must = top is not None or len(tools) > _JUST_OVER * room
        rule = chooser.cheapest(room, with_picks=bool(said), must=must, deferred=deferred)
        choice = chooser.followed(rule, said, must or len(tools) > room) if rule else None
    if choice is None and len(tools) > room:
        choice = chooser.past_limit(said, int(room))
    if choice is None or len(choice.sent) == len(tools) <= room:
        return whole
    sent = chooser.cut(choice.sent, said, int(room) - 1) if len(choice.sent) >= room else choice.sent
    return Plan(sent, _all_but(sent, tools), _all_but(set(choice.core).intersection(sent), tools))


def _opening(turns: Sequence[Turn]) -> list[Turn]:
    """The turns before the first reply to the user."""
    spoken = next((place for place, turn in enumerate(turns) if turn.role == "user"), 0)
    return [*turns[:spoken], *takewhile(lambda turn: turn.role == "user", turns[spoken:])]


def _all_but(places: Iterable[int], tools: Sequence[Any]) -> list[int]:
    return sorted(set(range(len(tools))).difference(places))


def best_that_fit(
    program: Program, tools: Sequence[Any], turns: Sequence[Turn], queries: list[str], tool_choice: Any
) -> Plan:
    """For a list past the limit that gets no search: what must be sent, then what fits the queries or the message."""
    query = " ".join(queries) or next((turn.content for turn in reversed(turns) if turn.role == "user"), "")
    ranked = catalogs_of(program)(tools).search(query, tools, range(len(tools))).places
    sent = _Chooser(program, tools, tool_choice, CACHE_PRICE, None).cut(ranked, turns, TOOL_LIMIT)
    return Plan(sorted(sent), _all_but(sent, tools))


class _Chooser:
    def __init__(
        self, program: Program, tools: Sequence[Any], tool_choice: Any, cache_price: float, instructions: str | None
    ) -> None:
        self._program, self._tools, self._tool_choice, self._price = program, tools, tool_choice, cache_price
        self._catalog = catalog = catalogs_of(program)(tools)
        self._sizes = _sizes(catalog, tools)
        self._told = instructions or ""
        tokens = INSTRUCTION_TOKENS if instructions is None else len(instructions) / CHARS_A_TOKEN
        # Rounded up, so that a date or a name in the prompt does not bring another plan, and so another list.
        self._instructions = 2 ** math.ceil(math.log2(max(tokens, 64)))
        self._whole_cost = cache_price * (self._sizes.sum() + self._instructions)
        self._forced = [*for_output(catalog, tool_choice), *chosen_in(catalog, tool_choice)]

    def short_list(self, turns: Sequence[Turn], top: int) -> _Choice | None:
        with suppress(InputError):  # There is nothing to select by, or too much.
            kept = narrower_of(self._program).kept(self._tools, turns, top, self._tool_choice)
            return _Choice(self._catalog.always, kept)
        return None

    def cheapest(self, room: float, with_picks: bool, must: bool, deferred: bool) -> PlanRule | None:
        """None if the whole list is as cheap, unless it `must` be cut."""
        best, lowest = None, math.inf if must else _WORTHWHILE * self._whole_cost
        for rule in self._program.plans:
            core = self._core(rule)
            if (rule.picks and not with_picks) or len(core) == len(self._tools) or len(core) >= room:
                continue
            overhead = rule.overhead.but(changes=0, fresh_history=0) if deferred else rule.overhead
            prefix = self._prefix(core)
            mean_tool = (self._sizes.sum() - self._sizes[core].sum()) / (len(self._tools) - len(core))
            if (cost := expected_cost(overhead, prefix, mean_tool, self._price)) < lowest:
                best, lowest = rule, cost
        return best

    def followed(self, rule: PlanRule, turns: Sequence[Turn], must: bool) -> _Choice | None:
        """The core, and then picks and called tools in the order in which they came.

        A conversation may be unlike the rows. So where the list has to change again, and the changes have cost more
        than they will soon save, it gives None from there on: the whole list is in the cache, and never changes.
        """
        core, replay = self._core(rule), Replay()
        sent, prefix, extra, history = dict.fromkeys(core), self._prefix(core), 0.0, 0.0
        is_request = [turn.role == "assistant" for turn in turns[1:]] + [True]  # Whether one ends with each turn.
        for turn, added, ends_request in zip(turns, self._additions(rule, turns), is_request, strict=False):
            if new := [place for place in dict.fromkeys(added) if place not in sent]:
                if turn.calls:
                    replay.search(FOUND * self._sizes.mean(), history)
                sent |= dict.fromkeys(new)
                extra += self._sizes[new].sum()
            history += turn_tokens(turn)
            if ends_request and replay.request(extra, history) and replay.requests > 1 and not must:
                so_far = replay.requests * expected_cost(replay.overhead, prefix, 1, self._price)
                soon = _PATIENCE * self._price * (prefix + extra)
                if so_far + soon > (replay.requests + _PATIENCE) * self._whole_cost:
                    return None
        return _Choice(core, list(sent | dict.fromkeys(self._forced)))

    def past_limit(self, turns: Sequence[Turn], limit: int) -> _Choice:
        """For a list that the upstream would refuse, and that no stored plan fits."""
        catalog = self._catalog
        cores = [set(rule.core) for rule in self._program.plans if rule.core]
        used = {place for place, name in catalog.known.items() if any(name in core for core in cores)}
        if not used and len(self._tools) > _JUST_OVER * limit and (short := self.short_list(turns, _PICKS_PAST_LIMIT)):
            return short
        # One list for all conversations, with room for what a search finds. It holds back the tools that the system
        # prompt speaks of least and, of those, the largest.
        first, told = {*catalog.always, *used}, _stems(self._told)
        unspoken = [len(words - told) / max(1, len(words)) for words in (_stems(tool.name) for tool in catalog.tools)]
        order = sorted(range(len(self._tools)), key=lambda i: (i not in first, unspoken[i], self._sizes[i]))
        core = sorted({*catalog.always, *order[: max(0, limit - 1 - FOUND)]})
        return _Choice(core, list(dict.fromkeys([*core, *self._called(turns), *self._forced])))

    def cut(self, sent: list[int], turns: Sequence[Turn], room: int) -> list[int]:
        """The list's start stays as it is, except to make room for what must be sent."""
        by_need = dict.fromkeys([*self._forced, *self._catalog.always, *self._called(turns)[::-1], *sent])
        kept = set(list(by_need)[:room])
        return [place for place in dict.fromkeys([*sent, *by_need]) if place in kept]

    def _core(self, rule: PlanRule) -> list[int]:
        """Nothing is known of how often an unknown tool is needed, so it is always sent."""
        catalog, names = self._catalog, set(rule.core)
        return sorted({*catalog.always, *catalog.unknown, *(i for i, name in catalog.known.items() if name in names)})

    def _prefix(self, sent: list[int]) -> float:
        return self._sizes[sent].sum() + SEARCH_TOOL_TOKENS + self._instructions

    def _called(self, turns: Sequence[Turn]) -> list[int]:
        names = [call.name for turn in turns for call in turn.calls]
        called = self._catalog.called(names)
        return [called[name] for name in dict.fromkeys(names) if name in called]

    def _additions(self, rule: PlanRule, turns: Sequence[Turn]) -> Iterator[list[int]]:
        """For each turn, its picks or the tools that it calls."""
        catalog, key = self._catalog, 0
        called = catalog.called([call.name for turn in turns for call in turn.calls])
        left = 0 if not (rule.picks and catalog.known) else _PICKING_TURNS if rule.every_turn else 1
        known = np.array(list(catalog.known), int)
        outside = ~np.isin(known, self._core(rule))
        for index, turn in enumerate(turns):
            key = chained(key, turn) if left else key
            goes_on = index + 1 < len(turns) and turns[index + 1].role == "user"
            if left and turn.role == "user" and not goes_on:
                left -= 1
                conversation = Conversation(turn.content, tuple(turns[max(0, index - KEPT_TURNS) : index]))
                scores = narrower_of(self._program).known_scores(catalog, key, conversation)
                yield sorted(known[picked(rule, scores, outside)].tolist())
            else:
                yield [called[call.name] for call in turn.calls if call.name in called]


def _stems(text: str) -> set[str]:
    return {word.removesuffix("s") for word in words_in(text)}


def picked(rule: PlanRule, scores: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Which of these scores' tools a turn picks. `outside` marks those that are not in the core."""
    passing = np.flatnonzero(outside & (scores >= rule.cut))
    return passing[np.argsort(-scores[passing], kind="stable")[: rule.picks]]


@cached(LRUCache(16), key=lambda catalog, tools: catalog.key, lock=threading.Lock())
def _sizes(catalog: MatchedTools, tools: Sequence[Any]) -> np.ndarray:
    return np.array([tool_tokens(tool) for tool in tools])
