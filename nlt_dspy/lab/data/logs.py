"""Chat logs as rows: each user turn, labelled with the calls that answer it."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any

from nlt_dspy import limits
from nlt_dspy.conversation.conversation import KEPT_TURNS
from nlt_dspy.conversation.hearing import heard, may_be_notes
from nlt_dspy.conversation.turns import ATTACHMENT, Turn, turns_in
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.columns import Record
from nlt_dspy.lab.data.log_lines import Line, Offer, read_lines
from nlt_dspy.lab.data.log_messages import BUILT_IN_CALL
from nlt_dspy.lab.data.log_overlaps import chains, mark_of
from nlt_dspy.program.row import LOGGED, Row
from nlt_dspy.settings import digest
from nlt_dspy.tools.definitions import name_in, unwrapped
from nlt_dspy.tools.schema import JSON_TYPES
from nlt_dspy.tools.sources import tools_from
from nlt_dspy.tools.tool import Call, Tool

_KEPT_CHARS = 100_000
# Why a request makes no row.
_NO_TOOLS = "offered no tools"
_FORCED = "forced a tool"
_BUILT_IN = "were answered by the provider's own tools"
_UNREAD = "have a reply that failed, is in a form that is not known, or was not recorded, as a stream may not be"
_ON_SERVER = "continue a conversation that the server keeps, and whose earlier turns are not in the log"

Logged = list[tuple[Turn, Line]]  # Each turn, and its line with the place, offer and expectation of that turn.


def rows_in(records: Sequence[Record], labelled: bool) -> list[Row]:
    read = [line for record in records for line in read_lines(record)]
    lines = _with_earlier_turns(read)
    # Only an agent that takes several steps has anything to decide after results.
    said = (line.turns for line in lines)
    multi_step = any(turn.role == "tool" and _calls_after(turns, i) for turns in said for i, turn in enumerate(turns))
    rows, left_out = [], Counter({_ON_SERVER: len(read) - len(lines)})
    for logged, group in _conversations(lines):
        for row, reason in _rows(logged, group, multi_step, labelled):
            if reason and labelled:
                left_out[reason] += 1
            else:
                rows.append(row)
    if labelled:
        left_out[_UNREAD] = sum(line.is_reply_unread for line in lines)
    if counts := ", ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count):
        note = f"{read[0].where.partition(', ')[0]}: some requests teach nothing about choosing a tool ({counts})."
        if not rows:
            raise InputError(f"{note} No other is there. Log whole requests that leave the choice to the model.")
        warnings.warn(f"{note} They are left out.", stacklevel=2)
    return rows


def tools_in(records: Sequence[Record]) -> list[Tool]:
    """Those that the lines list, in their latest wording. A tool that is only called is made from its calls."""
    latest, called = dict[str, tuple[Any, str]](), dict[str, dict[str, Any]]()
    for line in (line for record in records for line in read_lines(record)):
        for tool in line.tools:
            if (name := name_in(tool)) and (isinstance(tool, Mapping) or name not in latest):
                latest[name] = tool, line.where
        for call in (call for turn in line.turns for call in turn.calls):
            kinds = {name: {"type": JSON_TYPES[type(v)]} for name, v in call.arguments.items() if type(v) in JSON_TYPES}
            called.setdefault(call.name, {"type": "object", "properties": {}})["properties"].update(kinds)
    latest |= {name: (name, "calls") for name in called if name not in latest}
    return [_defined(given, called.get(name, {}), where) for name, (given, where) in latest.items()]


def _defined(given: Any, from_calls: dict[str, Any], where: str) -> Tool:
    """A definition that cannot be read keeps its name and description."""
    fields = {key: value for key, value in unwrapped(given).items() if value is not None}
    plain = {"name": name_in(given), "description": str(fields.get("description", "")), "parameters": from_calls}
    try:
        return tools_from([{"function": fields} if isinstance(given, Mapping) else plain], where)[0]
    except InputError as error:
        warnings.warn(f"{error} For now, {plain['name']!r} takes the arguments that its calls show.", stacklevel=2)
        return Tool.parse(plain, where)


def _with_earlier_turns(lines: list[Line]) -> list[Line]:
    """Where the server keeps a conversation, a request holds only its new turns, and names the reply before them."""
    whole: list[Line] = []
    waiting = defaultdict[str, list[Line]](list)
    for line in lines:
        # A framework may log the whole conversation, though it sent only the end.
        is_whole = any(turn.role == "assistant" for turn in line.turns[: _last_request(line.turns)])
        (waiting[line.continues] if line.continues and not is_whole else whole).append(line)
    for earlier in whole:  # It grows as lines are joined.
        for line in (line for key in earlier.reply_ids for line in waiting.pop(key, ())):
            whole.append(line._replace(turns=list(turns_in([*earlier.turns, *line.turns], line.where))))
    return whole


def _conversations(lines: list[Line]) -> Iterator[tuple[Logged, str]]:
    """Each with its group. A client sends a conversation again with each request, so lines are joined."""
    marks = [list(map(mark_of, line.turns)) for line in lines]
    # For each turn of each line, a hash of the conversation up to there.
    prefixes = [list(accumulate(line, lambda before, mark: digest([before, mark]))) for line in marks]
    continued = {prefix for hashes in prefixes for prefix in hashes[:-1]}
    offers, expected = {}, {}
    for line, hashes in zip(lines, prefixes, strict=True):
        # A line's settings hold for its last request. Those of an earlier request are on the line that ended with it.
        if hashes[-1] in continued:
            offers[hashes[min(_last_request(line.turns) + 1, len(hashes) - 1)]] = line.offer
        asked = [prefix for prefix, turn in zip(hashes, line.turns, strict=True) if turn.role == "user"]
        if asked and line.expected is not None:
            expected[asked[-1]] = line.expected
    kept = [index for index, hashes in enumerate(prefixes) if hashes[-1] not in continued]
    for chain in chains([lines[index].turns for index in kept], [marks[index] for index in kept]):
        logged = []
        for place, start in chain:
            line, hashes = lines[kept[place]], prefixes[kept[place]]
            offered = _offers(line, hashes, offers)
            for at in range(start, len(hashes)):
                where, wanted = f"{line.where}, turn {at + 1}", expected.get(hashes[at])
                logged.append((line.turns[at], line._replace(where=where, offer=offered[at], expected=wanted)))
        yield logged, f"{LOGGED}{hashes[-1]} {line.group}".strip()


def _last_request(turns: list[Turn]) -> int:
    return next((index for index in reversed(range(len(turns))) if turns[index].role != "assistant"), 0)


def _offers(line: Line, hashes: list[str], known: Mapping[str, Offer]) -> list[Offer]:
    """For each turn. A request with no line of its own takes the next one's offer, unless a reply contradicts that."""
    turns, last = line.turns, _last_request(line.turns)
    first_call = next((index for index, turn in enumerate(turns) if turn.calls), len(turns))
    found, (tools, forced), since = [line.offer] * len(turns), line.offer, len(turns)
    for index in reversed(range(last)):
        offer = known.get(hashes[index + 1]) or known.get(hashes[index])
        if offer and turns[index].role != "assistant":
            found[index], since = offer, index
            tools, forced = offer
        else:
            was_forced = forced in (call.name for call in _calls_after(turns, index))
            found[index] = Offer(None if first_call < since and not tools else tools, forced if was_forced else "")
    return found


def _replies(turns: list[Turn], index: int) -> Iterator[Turn]:
    return takewhile(lambda turn: turn.role == "assistant", (turns[i] for i in range(index + 1, len(turns))))


def _calls_after(turns: list[Turn], index: int) -> list[Call]:
    """The calls that the assistant makes right after this turn."""
    return [call for turn in _replies(turns, index) for call in turn.calls] if turns[index].role != "assistant" else []


def _rows(logged: Logged, group: str, multi_step: bool, labelled: bool) -> Iterator[tuple[Row, str]]:
    """Each with the reason, if any, why its label teaches nothing."""
    turns = [turn for turn, _ in logged]
    message, said, start, size, is_corrected = "", "", 0, 0, False
    for index, (turn, line) in enumerate(logged):
        place, offer, expected = line.where, line.offer, line.expected
        if turn.role == "user":
            message = turn.content.strip()
            if not (said and turns[index - 1].role == "user" and may_be_notes(message)):
                said = heard(message)
            is_corrected = expected is not None
        # Rows share their turns, and keep a bounded number, so memory grows only with the file.
        while index - start > KEPT_TURNS or (size > _KEPT_CHARS and start < index - 1):
            size, start = size - len(turns[start].content), start + 1
        size += len(turn.content)
        answered = turns[index + 1].role == "assistant" if index + 1 < len(turns) else not labelled
        # A person's expectation covers the whole turn, and its logged steps may be the ones that were wrong.
        decides = turn.role == "user" or (turn.role == "tool" and multi_step and not is_corrected)
        if said in ("", ATTACHMENT) or not decides or not (answered or expected is not None):
            continue
        if len(message) > limits.MESSAGE_CHARS:
            warnings.warn(f"{place}: skipped, as it is over {limits.MESSAGE_CHARS:,} characters.", stacklevel=2)
            continue
        calls = tuple(_calls_after(turns, index))
        end = index + 1 if turn.role == "tool" else index
        row = Row.model_construct(
            message=message,
            tools=tuple(call.name for call in calls),
            history=tuple(earlier for earlier in turns[start:end] if earlier is not BUILT_IN_CALL),
            calls=calls,
            group=group,
            place=place,
            offered=offer.tools or None,
            today=line.today,
        )
        if expected is not None:
            yield row.but(**expected), ""
        elif offer.forced or (offer.tools == () and not calls):
            yield row, _FORCED if offer.forced else _NO_TOOLS
        else:
            yield row, _BUILT_IN if not calls and BUILT_IN_CALL in _replies(turns, index) else ""
