"""Cutting a request's tools to a short list, whatever the bill. `--top` and `selector.narrow` come through here.

The list is replayed from the conversation's turns, and each turn adds to its end, so no state is needed.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from cachetools import LRUCache

from nlt_dspy import limits
from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import ATTACHMENT, Turn, heard_turns
from nlt_dspy.errors import InputError
from nlt_dspy.program.program import Program
from nlt_dspy.screen.screen import Screen, once_per_program
from nlt_dspy.screen.search import MatchedTools, catalogs_of
from nlt_dspy.tools.choice import FREE_CHOICE, ToolChoice

# Set by hand: how many tools pass where no cut was fitted, and how many unknown tools are all kept.
_LIKELIEST, _MANY_UNKNOWN = 30, 20
_CLASS, _MOST_CLASSES = re.compile(r"[A-Z][A-Za-z0-9]*"), 5
_CACHED_SCORES = 1_000_000
# At most twice this many model calls of a conversation are replayed, which bounds the work for one request. The
# oldest are left out a batch at a time, so that the list seldom shrinks.
_BATCH = 32


class Narrower:
    def __init__(self, program: Program) -> None:
        self._cut, self._follows = program.narrow_cut, bool(program.screen and program.screen.dialogue)
        self._scores = LRUCache[Any, np.ndarray](_CACHED_SCORES, lambda scores: len(scores) + 200)
        self._lock, self._catalog_of = threading.Lock(), catalogs_of(program)

    def kept(
        self, tools: Sequence[Any], turns: Sequence[Turn], top: int | None, choice: ToolChoice = FREE_CHOICE
    ) -> list[int]:
        """Places in `tools`, in the order in which to send them."""
        limits.at_most(len(turns), limits.HISTORY_TURNS, "Turns in the conversation", "Send only the latest.")
        catalog, turns = self._catalog_of(tools), heard_turns(turns)
        if not any(turn.role == "user" and turn.content for turn in turns):
            raise InputError("messages: there is no text from the user to select by.")
        unknown = catalog.unknown if len(catalog.unknown) > _MANY_UNKNOWN else []
        always = {*catalog.always, *for_output(catalog, choice), *([] if unknown else catalog.unknown)}
        called = catalog.called([call.name for turn in turns for call in turn.calls])
        kept, forced = dict[int, None](), choice.requires_a_call
        points = list(self._points(turns))
        forgotten = max(0, (sum(bool(conversation) for _, _, conversation in points) - 1) // _BATCH - 1) * _BATCH
        for turn, key, conversation in points:
            if len(kept) == len(catalog.tools):
                break
            if conversation and forgotten:
                forgotten -= 1
            elif conversation and conversation.message == ATTACHMENT:  # An image alone may need any tool.
                kept |= dict.fromkeys(range(len(catalog.tools)))
            elif conversation:
                ranked, passed = self._ranked(catalog, unknown, key, conversation)
                wanted = ranked[passed][:top].tolist() or ranked[: int(forced)].tolist()
                kept |= dict.fromkeys(sorted({*always, *wanted}))
            kept |= dict.fromkeys(called[call.name] for call in turn.calls if call.name in called)
        return list(kept | dict.fromkeys(chosen_in(catalog, choice)))

    def known_scores(self, catalog: MatchedTools, key: Any, conversation: Conversation) -> np.ndarray:
        """For the catalog's known tools. `key` stands for the conversation, which comes again with each new turn."""
        return self._scored(catalog.screen, key, conversation)[catalog.columns] if catalog.known else np.zeros(0)

    def _points(self, turns: Sequence[Turn]) -> Iterator[tuple[Turn, int, Conversation | None]]:
        """Each turn, a hash of all up to it, and the conversation so far if a model was called there."""
        key, message = 0, ""
        for index, turn in enumerate(turns):
            key = chained(key, turn)
            spoke = turn.role == "user" and bool(turn.content)
            message = turn.content if spoke else message
            more_results = index + 1 < len(turns) and turns[index + 1].role == "tool"
            resumes = self._follows and turn.role == "tool" and not more_results
            if message and (spoke or resumes):
                yield turn, key, Conversation(message, tuple(turns[max(0, index - KEPT_TURNS) : index + resumes]))
            else:
                yield turn, key, None

    def _ranked(
        self, catalog: MatchedTools, places: list[int], key: int, conversation: Conversation
    ) -> tuple[np.ndarray, np.ndarray]:
        """Places with the likeliest first, and which of them pass. `places` are those of the unknown tools to rank."""
        scores = self.known_scores(catalog, key, conversation)
        passed = _among_likeliest(scores) if self._cut is None else scores >= self._cut
        if places:
            unknown = self._scored(catalog.by_description(places), (key, catalog.key), conversation)
            scores, passed = np.concatenate([scores, unknown]), np.concatenate([passed, _among_likeliest(unknown)])
        order = (-scores).argsort(kind="stable")
        return np.array([*catalog.known, *places], int)[order], passed[order]

    def _scored(self, screen: Screen, key: Any, conversation: Conversation) -> np.ndarray:
        with self._lock:
            scores = self._scores.get(key)
        if scores is None:
            scores = screen.relevance(conversation)
            with self._lock:
                self._scores[key] = scores
        return scores


narrower_of = once_per_program(Narrower)


def chained(key: int, turn: Turn) -> int:
    """A hash of a conversation, from that of the turns before this one."""
    return hash((key, turn.role, turn.content, *(call.name for call in turn.calls)))


def chosen_in(catalog: MatchedTools, choice: ToolChoice) -> list[int]:
    return [catalog.places[name] for name in choice.names if name in catalog.places]


def for_output(catalog: MatchedTools, choice: ToolChoice) -> list[int]:
    """LangChain asks for structured output by requiring a call, with tools at the list's end that are classes."""
    if not catalog.tools or not choice.requires_a_call or choice.names:
        return []
    from_end = range(len(catalog.tools))[::-1][:_MOST_CLASSES]
    return [from_end[0], *takewhile(lambda place: _CLASS.fullmatch(catalog.tools[place].name), from_end)]


def _among_likeliest(scores: np.ndarray) -> np.ndarray:
    among = np.zeros(len(scores), bool)
    among[(-scores).argsort(kind="stable")[:_LIKELIEST]] = True
    return among
