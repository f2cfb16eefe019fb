"""Rows as the requests that an agent would send, for working out a bill."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.gateway.bill import turn_tokens
from nlt_dspy.program.row import LOGGED, Row
from nlt_dspy.tools.tool import Call

# All set by hand. Rows that are not from logs say nothing of how long a conversation is, so they are joined.
FEWEST_LOGS = 20
JOINED_ROWS = 3
_REPLY_TOKENS = 100
_RESULT_TOKENS = 300


class Request(NamedTuple):
    turns: tuple[Turn, ...]
    tokens: float  # Of its conversation.
    tools: tuple[str, ...]  # Those that its reply calls.
    row: Row | None  # None where it only brings results.


def is_logged(row: Row) -> bool:
    return (row.group or "").startswith(LOGGED)


def conversations_in(rows: Sequence[Row]) -> list[list[Request]]:
    """The logged ones, if there are enough or nothing else. Otherwise rows are joined at random."""
    logs = defaultdict[str | None, dict[str, Row]](dict)
    for row in filter(is_logged, rows):
        logs[row.group][row.id] = row
    if len(logs) >= FEWEST_LOGS or all(map(is_logged, rows)):
        return [list(_logged(list(log.values()))) for log in logs.values()]
    mixed = random.Random(0).sample(list(rows), len(rows))
    return [list(_joined(mixed[start : start + JOINED_ROWS])) for start in range(0, len(mixed), JOINED_ROWS)]


def _logged(rows: list[Row]) -> Iterator[Request]:
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        turns = row.conversation.turns
        tokens = sum(map(turn_tokens, turns))
        yield Request(turns, tokens, row.tools, None if row.conversation.steps else row)
        if row.tools and not (following and following.conversation.steps):
            yield Request((*turns, *_calling(row)), tokens + _RESULT_TOKENS, (), None)


def _joined(rows: list[Row]) -> Iterator[Request]:
    turns, tokens = tuple[Turn, ...](), 0.0
    for row in rows:
        turns += row.conversation.turns
        tokens += sum(map(turn_tokens, row.conversation.turns))
        yield Request(turns, tokens, row.tools, row)
        if row.tools:
            turns, tokens = (*turns, *_calling(row)), tokens + _RESULT_TOKENS
            yield Request(turns, tokens, (), None)
        turns, tokens = (*turns, Turn("assistant", "")), tokens + _REPLY_TOKENS


def _calling(row: Row) -> tuple[Turn, Turn]:
    calls = tuple(Call(name, {}) for name in row.tools)
    return Turn("assistant", "", calls, row.tools), Turn("tool", "", (), row.tools[:1])
