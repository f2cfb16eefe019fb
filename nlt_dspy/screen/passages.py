"""A conversation as one run of tokens: the message first, and then the earlier turns, newest first."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.screen.features import in_words

Tokenize = Callable[[str], list[int]]
CHARS_A_TOKEN = 12  # Generous. It spares tokenizing all of a long turn.


class Passage(NamedTuple):
    ids: list[int]
    message_end: int  # The tokens from here on are context.


def context_of(tokenize: Tokenize, earlier: Sequence[Turn], closing: list[int], room: int, each: int) -> list[int]:
    """At most `room` tokens, with `each` for one turn. So it is the oldest turns that are cut."""
    ids: list[int] = []
    for part in _parts(tokenize, earlier[::-1], each):
        if (left := room - len(ids) - len(closing)) <= 0:
            break
        ids += part[:left] + closing
    return ids


def _parts(tokenize: Tokenize, newest_first: Sequence[Turn], each: int) -> Iterator[list[int]]:
    if last := next((turn.calls[-1] for turn in newest_first if turn.calls), None):
        yield tokenize(f"after {in_words(last.name)}")
    for turn in newest_first:
        if turn.role != "tool" and turn.content.strip():
            yield tokenize(turn.role) + ends(tokenize, turn.content, each // 3, each - each // 3)


def ends(tokenize: Tokenize, text: str, first: int, last: int) -> list[int]:
    """The first and the last tokens of a text."""
    chars = (first + last) * CHARS_A_TOKEN
    ids = tokenize(text if len(text) <= 2 * chars else f"{text[:chars]} {text[-chars:]}")
    return ids if len(ids) <= first + last else ids[:first] + ids[-last:]
