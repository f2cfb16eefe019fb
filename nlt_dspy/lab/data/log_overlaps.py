"""Which line of a log continues which, where a client trims or summarises its history."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.settings import digest

_NEAREST = 8  # Of the lines that end alike, those compared on each side.
_COMPARED_TURNS = 200
_UNIQUE_ID_CHARS = 12
_SUMMARY = re.compile(r"summar|recap|so far|(?:previous|earlier|prior) (?:conversation|messages|turns|context)", re.I)


def mark_of(turn: Turn) -> str:
    """Clients clear old results, so a result's text does not count."""
    return digest([turn.role, "" if turn.role == "tool" else turn.content, turn.calls])


def chains(lines: Sequence[Sequence[Turn]], marks: Sequence[list[str]]) -> Iterator[list[tuple[int, int]]]:
    """Each conversation, as its lines, each with the number of its turns that the line before has too."""
    endings = defaultdict(list)
    for index, line in enumerate(marks):
        endings[tuple(line[-2:])].append(index)
    following: dict[int, tuple[int, int]] = {}

    def earlier_line(index: int) -> tuple[int, int] | None:
        for end in range(len(marks[index]) - 1, 1, -1):
            alike = endings.get(tuple(marks[index][end - 2 : end]), [])
            at = bisect_left(alike, index)
            for other in [*alike[max(at - _NEAREST, 0) : at][::-1], *alike[at : at + _NEAREST]]:
                is_free = other != index and other not in following
                if is_free and _continues(lines[index], marks[index], end, lines[other], marks[other]):
                    return other, end
        return None

    for index in range(len(lines)):
        if found := earlier_line(index):
            following[found[0]] = index, found[1]
    later, done = {index for index, _ in following.values()}, set[int]()
    for first in sorted(range(len(lines)), key=lambda index: index in later):  # A ring of lines has no first one.
        chain, link = [], (first, 0)
        while link[0] not in done:
            chain.append(link)
            done.add(link[0])
            link = following.get(link[0], link)
        if chain:
            yield chain


def _continues(turns: Sequence[Turn], marks: list[str], end: int, earlier: Sequence[Turn], theirs: list[str]) -> bool:
    """Whether the turns up to `end` are the earlier line's last ones, after at most its first ones and a summary."""
    shared, most = 0, min(end, len(theirs), _COMPARED_TURNS)
    while shared < most and marks[end - shared - 1] == theirs[-shared - 1]:
        shared += 1
    start = end - shared
    ours, others = (
        {key for turn in stretch for key in turn.ids if len(key) >= _UNIQUE_ID_CHARS}
        for stretch in (turns[start:end], earlier[-shared:])
    )
    if ours and others:  # Providers never give two calls one id.
        return bool(ours & others)
    if shared == _COMPARED_TURNS:
        return True
    kept = 0
    while kept < min(start, len(theirs) - shared) and marks[kept] == theirs[kept]:
        kept += 1
    if start - kept > 2 or (start and shared == len(theirs)):
        return False
    # A user's turn that was answered makes it another conversation, which only ends alike.
    answered = [turns[i] for i in range(kept, start) if (turns[i].role, turns[i + 1].role) == ("user", "assistant")]
    return all(_SUMMARY.search(turn.content[:300]) for turn in answered)
