"""Reading a grid: one verdict for each tool.

An entry is a tool's name, a separator and a verdict. It must open its line, or belong to a line of several entries.
Entries form grids, and a tool named again starts a new one. The last grid counts; after the end marker, only a whole
one does.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lm.replies import SECOND_THOUGHT, visible
from nlt_dspy.program.task import SCALES
from nlt_dspy.tools.tool import NameIndex

# One character for another, so that offsets hold.
_PLAIN = str.maketrans("‐‑‒–—―−’：，；（）\u200b\u200c\u200d\ufe0f\ufeff", "-------':,;()     ")
_NAME_END = re.compile(r"[^\W_]+|[^\s_*`-]")
_WORD = re.compile(r"[^\W_]+")
_BULLET = re.compile(r"[\W_]{0,24}+(?:\d{1,4} ?[.)|:\]-][\W_]{0,12}+)?")
_CLAUSE_END = re.compile(r"\([^()]*\)|([,;.|!:。、])[^\w(]{0,12}+(?=\w)")
_SEPARATOR = re.compile(r"[-:=>|→⇒➜➔⟶?.]")
_AFTER_NAME = re.compile(
    # A description may be echoed in brackets. One word there is more likely part of another tool's name.
    rf"(?:[\s*_`]*+\((?:[^()\s]++\s){{2}}[^()]*+\)(?=[\s*_`]*+{_SEPARATOR.pattern}))?"
    r"(?P<gap>[\W_]*+(?:(?:confidence|verdict|answer|score|rating|decision|relevance|needed)[\W_]++)?)"
    r"(?P<word>[^\W_]*+)(?P<of_five>\s?/\s?5\b| out of 5\b)?[*_`]*+",
    re.I,
)
_SYNONYMS = {"TRUE": "YES", "FALSE": "NO", "MED": "MEDIUM", "MODERATE": "MEDIUM"}
_ANOTHER_NUMBER = re.compile(r"[/.,-]\d|\s*%")  # After the digit, as in 3.5 or 4/10.
_MINUS = re.compile(r"[-:=>|?][\s*_`]++-\Z")
_RUNS_ON = re.compile(r"-|\s*+(?!because\b|confidence\b)[^\W_]", re.I)  # As in "no-show" or "No idea".
_MARKER = re.compile(r"\W{0,8}assessment\W{1,3}(?:is )?(?:complete|finished|done)\W*\Z", re.I)


class Entry(NamedTuple):
    tool: str
    verdict: str | None  # None where the line is there but says nothing definite.
    start: int  # Offsets in the reply: of the entry, of its verdict, and of what follows that.
    at: int
    end: int


class NameFinder:
    """Finds tools' names in a text, however they are spaced, cased or marked up."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text = text.translate(_PLAIN)
        self._names = {name.translate(_PLAIN): name for name in names}
        self._index, self._reach = NameIndex(self._names), 2 * max(map(len, names), default=0) + 8

    def at(self, start: int, stop: int) -> list[tuple[str, int]]:
        """Those that begin at `start`, longest first, each with the offset of its end."""
        ends = [word.end() for word in _NAME_END.finditer(self.text, start, min(stop, start + self._reach))]
        return [(self._names[name], end) for end in reversed(ends) if (name := self._index.get(self.text[start:end]))]


def parse_grid(reply: str, tool_names: Sequence[str], scale: str = "yes_no") -> dict[str, str | None]:
    """Each tool's verdict, such as "YES", "HIGH" or "4", or None where none can be read."""
    if scale not in SCALES:
        raise InputError(f"scale: {scale!r} is unknown. {suggest(str(scale), SCALES)}")
    entries = read_grid(visible(reply or ""), tool_names, scale)
    return {name: entries[name].verdict if name in entries else None for name in tool_names}


def read_grid(text: str, tool_names: Sequence[str], scale: str, marker: str | None = None) -> dict[str, Entry]:
    final: dict[str, Entry] = {}
    tools = len(set(tool_names))
    for after, grid in _grids(NameFinder(text, tool_names), scale, marker):
        readable = sum(entry.verdict is not None for entry in grid.values())
        if readable == tools or not any(entry.verdict for entry in final.values()):
            final = grid
        elif after == "marker" or not readable:
            continue
        elif final.keys().isdisjoint(grid) or (len(final) == tools and len(grid) == 1 and after == "prose"):
            final.update(grid)  # The same grid after an aside, or one corrected line.
        else:
            final = grid  # A new grid, perhaps cut off: a draft must not fill its gaps.
    return final


def is_marker(line: str, marker: str | None) -> bool:
    return bool(_MARKER.fullmatch(line.strip()[:400])) or _words(line) == _words(marker or "") != []


def has_ended(text: str, marker: str | None) -> bool:
    """Whether the text has the end marker, with no second thought after it."""
    lines = text.splitlines()
    ends = [number for number, line in enumerate(lines) if is_marker(line, marker)]
    return bool(ends) and not any(map(SECOND_THOUGHT.search, lines[ends[-1] + 1 :]))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _grids(names: NameFinder, scale: str, marker: str | None) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Runs of entries, each with what came before it: the "marker", other "prose", or a "repeat" of a tool."""
    grid: dict[str, Entry] = {}
    after, ending = "prose", _words(marker or "")
    for line in re.finditer(r"[^\n\r]+", names.text):
        entries, words = _entries(names, *line.span(), scale), _words(line[0])
        for entry in entries:
            if entry.tool in grid:
                yield after, grid
                grid, after = {}, "marker" if after == "marker" else "repeat"
            grid[entry.tool] = entry
        ended = _MARKER.search(line[0][-40:]) or (ending and words[-len(ending) :] == ending)
        if grid and (ended or (words and not entries)):
            yield after, grid
            grid, after = {}, "marker" if after == "marker" else "prose"
        if ended and (entries or len(words) <= max(3, len(ending))):
            after = "marker"
    if grid:
        yield after, grid


def _entries(names: NameFinder, start: int, stop: int, scale: str) -> list[Entry]:
    """Those of one line. One entry in the middle of a sentence is a thought, not a verdict."""
    opening = _entry(names, start, stop, scale)
    entries = [opening] if opening else []
    for clause in _CLAUSE_END.finditer(names.text, opening.end if opening else start, stop):
        if clause[1] and not (entries and clause.start() < entries[-1].end):
            entry = _entry(names, clause.end(1), stop, scale)
            if entry and entry.verdict and not names.text[entry.end : min(stop, entry.end + 4)].lstrip()[:1].isalnum():
                entries.append(entry)
    return entries if opening or len(entries) > 1 else []


def _entry(names: NameFinder, start: int, stop: int, scale: str) -> Entry | None:
    text, undecided = names.text, None
    first_word = bullet.end() if (bullet := _BULLET.match(text, start, stop)) else start
    for place in sorted({start, max(first_word - 1, start), first_word}):  # A name may begin with a symbol or a number.
        for tool, end in names.at(place, stop):
            if said := _AFTER_NAME.match(text, end, stop):
                verdict, is_separated = _verdict(said, scale), _SEPARATOR.search(said["gap"])
                if verdict and (is_separated or not (verdict.isdigit() or text[said.end() : stop].strip())):
                    return Entry(tool, verdict, start, said.start("word"), said.end())
                if is_separated:
                    undecided = undecided or Entry(tool, None, start, start, said.end())
    return undecided


def _verdict(said: re.Match[str], scale: str) -> str | None:
    word, rest = said["word"], said.string[said.end() : min(said.endpos, said.end() + 60)]
    if (verdict := _SYNONYMS.get(word.upper(), word.upper())) not in SCALES[scale]:
        return None
    if word.isdigit() and said["of_five"]:
        return verdict
    if word.isdigit() and (_ANOTHER_NUMBER.match(rest) or _MINUS.search(said["gap"])):
        return None
    # A verdict in capitals may run on into its reason.
    is_unclear = (
        rest.startswith("?") or _alternative(scale).match(rest) or (_RUNS_ON.match(rest) and not word.isupper())
    )
    return None if is_unclear else verdict


@cache
def _alternative(scale: str) -> re.Pattern[str]:
    """A second verdict after the first, as where the form is echoed. One that opens a reason is none."""
    level = rf"[\s*_`]*+(?:{'|'.join([*SCALES[scale], *_SYNONYMS])})\b"
    joined = rf"(?:/|or|to|and){level}|[,|-]{level}(?!\s*+(?!or\b)\w)"
    return re.compile(rf"\s*+(?:\([^()]{{0,24}}\)\s*+)?(?:{joined})", re.I)
