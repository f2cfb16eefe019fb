"""Logged calls as demos for the argument step: which a program keeps, and which a request is shown."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.transcript import newest
from nlt_dspy.program.privacy import by_any_name, storable
from nlt_dspy.program.row import Demo, Row
from nlt_dspy.tools.tool import Tool, name_key

SHOWN = 3
KEPT_FOR_A_TOOL = 24
KEPT_CHARS = 300_000  # For all tools together, so that a program stays small.
_HISTORY_CHARS = 500
_DEMO_CHARS = 3000
_COMPARED_TURNS = 3
_COMPARED_CHARS = 1000


def values_in(row: Row, tool: Tool) -> list[dict[str, Any]]:
    """The arguments of each of the row's calls of this tool."""
    keys = set(map(name_key, tool.all_names))
    return [call.arguments for call in row.calls or () if name_key(call.name) in keys]


def nearest(tool: Tool, demos: Iterable[Demo], conversation: Conversation) -> list[Demo]:
    """The tool's demos that are worded most like the conversation's end. The nearest comes last.

    Letters are compared, and not meanings: a like wording is what shows how a value is written.
    """
    asked = _trigrams(conversation)

    def likeness(demo: Demo) -> float:
        worded = _trigrams(demo.conversation)
        return len(asked & worded) / max(len(asked | worded), 1)

    ranked = sorted((demo for demo in demos if values_in(demo, tool)), key=likeness, reverse=True)
    shown = ranked[:SHOWN]
    if not any(map(_is_mixed, shown)):
        shown[SHOWN - 1 :] = [demo for demo in ranked if _is_mixed(demo)][:1] or shown[SHOWN - 1 :]
    return shown[::-1]


def _is_mixed(row: Row) -> bool:
    """A demo with calls of several tools shows what to leave to the others."""
    return len({call.name for call in row.calls or ()}) > 1


def demos_from(rows: Sequence[Row], tools: Sequence[Tool]) -> tuple[Demo, ...]:
    """Short demos of each tool that has parameters. The tools take turns, until the room in a program is used up."""
    kept, room, known = dict[str, Demo](), KEPT_CHARS, by_any_name(tools)
    for demos in zip_longest(*(_best_of(tool, rows, known) for tool in tools if tool.properties)):
        for demo in demos:
            if demo and demo.id not in kept and (size := _size(demo)) <= room:
                kept[demo.id], room = demo, room - size
    return tuple(kept.values())


def _best_of(tool: Tool, rows: Sequence[Row], tools: Mapping[str, Tool]) -> list[Demo]:
    """A demo whose values stood in a system prompt, or in turns that were cut, would teach a model to invent them."""
    best: dict[str, Demo] = {}
    calling = [row for row in rows if values_in(row, tool)]
    for row in [*[row for row in calling if _is_mixed(row)][:SHOWN], *calling]:
        short = (storable(demo, tools) for demo in _shortened(row) if _size(demo) <= _DEMO_CHARS)
        if found := next((demo for demo in short if demo.calls), None):
            best.setdefault(found.key, found)
        if len(best) == KEPT_FOR_A_TOOL:
            break
    return list(best.values())


def _shortened(row: Row) -> Iterator[Demo]:
    """With the latest spoken turns, and then with calls and results too. What was done for the message stays."""
    conversation = row.conversation
    since = conversation.history[len(conversation.earlier) :]
    spoken = Conversation(row.message, conversation.earlier).spoken
    for earlier in (newest(spoken, _HISTORY_CHARS), newest(conversation.earlier, 2 * _HISTORY_CHARS)):
        while earlier and earlier[0].role == "tool":
            del earlier[0]
        yield Demo(message=row.message, history=(*earlier, *since), calls=row.calls, today=row.today)


def _size(demo: Demo) -> int:
    return len(json.dumps(demo.model_dump(mode="json", exclude_defaults=True), ensure_ascii=False))


def _trigrams(conversation: Conversation) -> set[str]:
    spoken = [turn.content for turn in conversation.turns if turn.role != "tool" and turn.content]
    text = " ".join(spoken[-_COMPARED_TURNS:])[-_COMPARED_CHARS:].casefold()
    return {text[start : start + 3] for start in range(len(text) - 2)}
