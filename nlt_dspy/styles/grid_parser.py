"""Reading a grid: one verdict for each tool.

An entry is a tool's name, a separator and a verdict. It must open its line, or belong to a line of several entries.
Entries form grids, and a tool named again starts a new one. The last grid counts; after the end marker, only a whole
one does.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lm.replies import SECOND_THOUGHT, json_values, thinking_in, visible
from nlt_dspy.program.task import SCALES
from nlt_dspy.styles.words import NameTrie, Word, names_trie, words

_SYNONYMS = {"true": "YES", "false": "NO", "med": "MEDIUM", "moderate": "MEDIUM"}
_LABELS = {"confidence", "verdict", "answer", "score", "rating", "decision", "relevance", "needed"}
_SEPARATORS = set("-:=>|→⇒➜➔⟶?")
_CLAUSE_ENDS = set(",;.|!。、")
_MARKER = re.compile(r"\W{0,8}assessment\W{1,3}(?:is )?(?:complete|finished|done)\W*\Z", re.I)
_LOOKAHEAD = 12


class Entry(NamedTuple):
    tool: str
    verdict: str | None  # None where the line is there but says nothing definite.
    start: int  # Offsets in the reply: of the name, and of the verdict.
    at: int
    reason: str


class Verdicts(NamedTuple):
    entries: dict[str, Entry]
    thinking: str


def parse_grid(reply: str, tool_names: Sequence[str], scale: str = "yes_no") -> dict[str, str | None]:
    """Each tool's verdict, such as "YES", "HIGH" or "4", or None where none can be read."""
    if scale not in SCALES:
        raise InputError(f"scale: {scale!r} is unknown. {suggest(str(scale), SCALES)}")
    entries = read_grid(reply or "", tool_names, scale).entries
    return {name: entries[name].verdict if name in entries else None for name in tool_names}


def read_grid(reply: str, tool_names: Sequence[str], scale: str, marker: str | None = None) -> Verdicts:
    text, names = visible(reply), names_trie(tuple(tool_names))
    entries = _final(_grids(text, names, SCALES[scale], marker), len(set(tool_names)))
    start = min((entry.start for entry in entries.values()), default=len(text))
    from_lines = Verdicts(entries, thinking_in(text[:start].rstrip("-*•|`#. ")))
    if "{" not in text or _readable(entries) == len(tool_names):
        return from_lines
    from_json = [_from_json(value, names, SCALES[scale]) for value in json_values(text)]
    return max([from_lines, *reversed(from_json)], key=lambda grid: _readable(grid.entries))


def is_marker(line: str, marker: str | None) -> bool:
    said, ending = ([word.text for word in words(text) if word.text.isalnum()] for text in (line[:400], marker or ""))
    return bool(_MARKER.fullmatch(line.strip()[:400]) or (ending and said == ending))


def has_ended(reply: str, offset: int, marker: str | None) -> bool:
    """Whether the end marker follows this offset, with no second thought after it."""
    lines = visible(reply)[max(offset, 0) :].splitlines()
    ends = [number for number, line in enumerate(lines) if is_marker(line, marker)]
    return bool(ends) and not any(map(SECOND_THOUGHT.search, lines[ends[-1] + 1 :]))


def _readable(entries: dict[str, Entry]) -> int:
    return sum(entry.verdict is not None for entry in entries.values())


def _grids(
    text: str, names: NameTrie, scale: tuple[str, ...], marker: str | None
) -> Iterator[tuple[str, dict[str, Entry]]]:
    """Runs of entries, each with what came before it: the "marker", other "prose", or a "repeat" of a tool."""
    grid: dict[str, Entry] = {}
    after, ending = "prose", [word.text for word in words(marker or "") if word.text.isalnum()]
    for match in re.finditer(r"[^\n\r]+", text):
        line = words(match[0], match.start())
        entries = _line_entries(line, text, names, scale)
        for entry in entries:
            if entry.tool in grid:
                yield after, grid
                grid, after = {}, "marker" if after == "marker" else "repeat"
            grid[entry.tool] = entry
        spoken = [word.text for word in line if word.text.isalnum()]
        ended = _MARKER.search(match[0][-40:]) or (ending and spoken[-len(ending) :] == ending)
        if grid and (ended or (spoken and not entries)):
            yield after, grid
            grid, after = {}, "marker" if after == "marker" else "prose"
        if ended and (entries or len(spoken) <= max(3, len(ending))):
            after = "marker"
    if grid:
        yield after, grid


def _final(grids: Iterator[tuple[str, dict[str, Entry]]], tools: int) -> dict[str, Entry]:
    final: dict[str, Entry] = {}
    for after, grid in grids:
        readable = _readable(grid)
        if readable == tools or not _readable(final):
            final = grid
        elif after == "marker" or not readable:
            continue
        elif not any(tool in final for tool in grid) or (len(final) == tools and len(grid) == 1 and after == "prose"):
            final.update(grid)  # The same grid after an aside, or one corrected line.
        else:
            final = grid  # A new grid, perhaps cut off: a draft must not fill its gaps.
    return final


def _line_entries(line: list[Word], text: str, names: NameTrie, scale: tuple[str, ...]) -> list[Entry]:
    entries: list[Entry] = []
    first = _past_bullet(line, names)
    index, depth, opens_line = 0, 0, False
    while index < len(line):
        follows_clause = index > 0 and not depth and line[index - 1].text in _CLAUSE_ENDS | {":"}
        found = _entry_at(line, index, text, names, scale) if index == first or follows_clause else None
        if found and (index == first or (found[0].verdict and _ends_clause(line, found[1]))):
            if entries:  # The one before shares this line, so its reason stops here.
                entries[-1] = entries[-1]._replace(reason="")
            opens_line |= index == first
            entries.append(found[0])
            index = max(found[1], index + 1)
            continue
        depth = max(0, depth + (line[index].text in "([") - (line[index].text in ")]")) if entries else 0
        index += 1
    if not opens_line and len(entries) < 2:
        return []  # One entry in the middle of a sentence is a thought, not a verdict.
    if entries and entries[-1].verdict:
        said = text[entries[-1].at : line[-1].end].split(None, 1)[1:]
        entries[-1] = entries[-1]._replace(reason="".join(said).strip(" \t-–—:,|()*"))
    return entries


def _past_bullet(line: list[Word], names: NameTrie) -> int:
    for index, word in enumerate(line[:_LOOKAHEAD]):
        numbering = word.text.isdigit() and index + 1 < len(line) and line[index + 1].text in ".)|:]-"
        if names.at(line, index) or (word.text.isalnum() and not numbering):
            return index
    return len(line)


def _ends_clause(line: list[Word], index: int) -> bool:
    return index >= len(line) or not line[index].text.isalnum()


def _entry_at(
    line: list[Word], start: int, text: str, names: NameTrie, scale: tuple[str, ...]
) -> tuple[Entry, int] | None:
    undecided = None
    for tool, index in names.at(line, start):
        separated, label = False, False
        for _ in range(_LOOKAHEAD):
            if index >= len(line):
                break
            word = line[index].text
            if word.isalnum() and (word not in _LABELS or label):
                break
            if word == "(" and not separated and (aside := _past_aside(line, index)):
                index = aside
                continue
            if word == "-" and separated and _is_sign(line, index):
                break
            label |= word in _LABELS
            separated |= word in _SEPARATORS or word == "."  # A row of dots leads the eye too.
            index += 1
        verdict, end = _verdict_at(line, index, text, scale)
        if verdict and (separated or (end >= len(line) and not verdict.isdigit())):
            return Entry(tool, verdict, line[start].start, line[index].start, ""), end
        if separated and undecided is None:
            undecided = Entry(tool, None, line[start].start, line[start].start, ""), end
    return undecided


def _past_aside(line: list[Word], start: int) -> int | None:
    """Past a description echoed in brackets after the name. One word there is more likely another tool's name."""
    close = next((i for i in range(start, min(len(line) - 1, start + 40)) if line[i].text == ")"), None)
    return close + 1 if close and close - start > 3 and line[close + 1].text in _SEPARATORS else None


def _is_sign(line: list[Word], index: int) -> bool:
    attached = index + 1 < len(line) and line[index].end == line[index + 1].start and line[index + 1].text.isdigit()
    return attached and line[index - 1].end < line[index].start


def _verdict_at(line: list[Word], index: int, text: str, scale: tuple[str, ...]) -> tuple[str | None, int]:
    verdict = _as_verdict(line[index].text, scale) if index < len(line) else None
    if verdict is None:
        return None, index
    rest = [word.text for word in line[index + 1 : index + _LOOKAHEAD]] + [""] * _LOOKAHEAD
    glued = index + 1 < len(line) and line[index].end == line[index + 1].start
    if verdict.isdigit():
        if rest[:2] == ["/", "5"] or rest[:3] == ["out", "of", "5"]:
            return verdict, index + (3 if rest[0] == "/" else 4)
        if rest[:2] == ["out", "of"] or rest[0] == "%" or (glued and rest[0] in "/.,-" and rest[1].isdigit()):
            return None, index
    if rest[0] == "(" and ")" in rest[:4]:
        rest = rest[rest.index(")") + 1 :]
    if (
        rest[0] in ("/", "or", "|", "to", "and")
        and _as_verdict(rest[1], scale)
        and not (rest[0] == "|" and rest[2].isalnum())
    ):
        return None, index  # The template, echoed.
    if rest[0] in (",", "-") and _as_verdict(rest[1], scale) and (not rest[2].isalnum() or rest[2] == "or"):
        return None, index
    # "No idea" and "no-show" are words; a verdict in capitals may run on into its reason.
    runs_on = (rest[0].isalnum() and rest[0] not in ("because", "confidence")) or (glued and rest[0] in ("-", "?"))
    if runs_on and not (text[line[index].start : line[index].end].isupper() and rest[0] != "?"):
        return None, index
    return verdict, index + 1


def _as_verdict(word: str, scale: tuple[str, ...]) -> str | None:
    verdict = _SYNONYMS.get(word, word.upper())
    return verdict if verdict in scale else None


def _from_json(value: Any, names: NameTrie, scale: tuple[str, ...]) -> Verdicts:
    entries, pairs = {}, list(value.items()) if isinstance(value, dict) else []
    pairs += [pair for _, inner in pairs if isinstance(inner, dict) for pair in inner.items()]
    for key, said in pairs:
        key_words, text = words(key), str(said) if isinstance(said, str | int) else ""
        for tool, end in names.at(key_words, 0):
            if end == len(key_words):
                entries[tool] = Entry(tool, _verdict_at(words(text), 0, text, scale)[0], -1, -1, "")
    return Verdicts(entries, next((str(said) for key, said in pairs if key.lower() in ("thinking", "reasoning")), ""))
