"""Keeping one user's values out of another's calls: what a demo may store, and what a call may not take from one.

A value is identifying if it is text or a long number, and is no date or time. One that the tool's definition holds,
such as a choice or a default, is nobody's own.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.program.row import Demo, Row
from nlt_dspy.tools.grounding import Incomplete, ground, holds
from nlt_dspy.tools.tool import Call, Tool, name_key

_LONG_NUMBER_DIGITS = 4  # A shorter number is a count or an amount, which is often given in words.
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_TIME = r"\d\d?(?::\d\d){1,2}(?:\.\d+)? ?(?:[ap]m|z|[-+]\d\d:?\d\d)?|\d\d? ?[ap]m"
# A year alone may as well be an order's number, and 20-31-12 a bank's.
_DATE = r"(?:19|20)\d\d[-/.][01]?\d(?:[-/.][0-3]?\d)?|[0-3]?\d[-/.][0-3]?\d[-/.](?:19|20)\d\d"
_DATE_OR_TIME = re.compile(rf"(?:{_DATE})(?:[t ](?:{_TIME}))?|{_TIME}", re.I)


def grounded(
    tool: Tool, arguments: dict[str, Any], conversation: Conversation, demos: Sequence[Demo], system: str = ""
) -> Call | Incomplete:
    """The call that a model wrote after seeing these demos, or the values that the user must still give."""
    taken = borrowed(tool, arguments, conversation, demos, system)
    return ground(tool, arguments, f"{conversation.words}\n{system}", taken)


def borrowed(
    tool: Tool, arguments: dict[str, Any], conversation: Conversation, demos: Sequence[Demo], system: str = ""
) -> list[str]:
    """The parameters with an identifying value that stands in a demo, and not in this conversation."""
    if not demos:
        return []
    own = "\n".join([conversation.words, system, _definition(tool), *_values_of(_earlier_calls(conversation))])
    values = _values_of(call for demo in demos for call in [*_earlier_calls(demo.conversation), *(demo.calls or ())])
    shown = "\n".join([*(demo.conversation.words for demo in demos), *values])
    # Inside a longer text, one plain word is no sign of copying.
    telling = [value for value in values if not value.isalpha() and not holds(own, value)]

    def is_borrowed(value: str) -> bool:
        return (holds(shown, value) and not holds(own, value)) or any(holds(value, part) for part in telling)

    return [name for name, argument in arguments.items() if any(map(is_borrowed, _identifying(argument)))]


def holds_its_values(row: Row, tools: Mapping[str, Tool]) -> bool:
    """Whether each identifying value of the row's calls stands in its own turns. `tools` is from `by_any_name`."""
    return not any(_unheld(call, row.conversation, tools) for call in row.calls or ())


def storable(demo: Demo, tools: Mapping[str, Tool]) -> Demo:
    """Without the values that came from elsewhere, such as a system prompt. It loses its calls if they have one."""

    def without_unheld(call: Call) -> Call:
        unheld = _unheld(call, demo.conversation, tools)
        return Call(call.name, {name: value for name, value in call.arguments.items() if name not in unheld})

    history = tuple(turn._replace(calls=tuple(map(without_unheld, turn.calls))) for turn in demo.history)
    calls = demo.calls if holds_its_values(demo, tools) else None
    return demo if (history, calls) == (demo.history, demo.calls) else demo.but(history=history, calls=calls)


def without_long_numbers(text: str) -> str:
    """For a text that a teacher may quote in a prompt, where every user would get it. A number keeps its shape."""
    words = re.split(r"(\s)", text)
    return "".join(re.sub(r"\d", "#", w) if sum(map(str.isdigit, w)) >= _LONG_NUMBER_DIGITS else w for w in words)


def by_any_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {name_key(name): tool for tool in tools for name in tool.all_names}


def _unheld(call: Call, conversation: Conversation, tools: Mapping[str, Tool]) -> list[str]:
    tool = tools.get(name_key(call.name))
    own = f"{conversation.words}\n{_definition(tool)}" if tool else conversation.words
    return [name for name, value in call.arguments.items() if not all(holds(own, text) for text in _identifying(value))]


def _identifying(value: Any) -> Iterator[str]:
    """At any depth, as text. A key counts too, unless it could be a parameter's name."""
    if isinstance(value, dict):
        value = [*(key for key in value if not str(key).isidentifier()), *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _identifying(item)
    elif not isinstance(value, bool | None):
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        is_short_number = _NUMBER.fullmatch(text) and sum(map(str.isdigit, text)) < _LONG_NUMBER_DIGITS
        if any(map(str.isalnum, text)) and not is_short_number and not _DATE_OR_TIME.fullmatch(text):
            yield text


def _values_of(calls: Iterable[Call]) -> list[str]:
    return list(_identifying([list(call.arguments.values()) for call in calls]))


def _earlier_calls(conversation: Conversation) -> list[Call]:
    return [call for turn in conversation.history for call in turn.calls]


def _definition(tool: Tool) -> str:
    return f"{tool.description}\n{json.dumps(tool.parameters, ensure_ascii=False, default=str)}"
