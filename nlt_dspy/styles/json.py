"""The baseline in which the model writes its calls as JSON."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from dspy.lm15 import Response

from nlt_dspy.conversation.messages import name_and_arguments
from nlt_dspy.errors import InvalidCallError
from nlt_dspy.lm.adapter import Fields, whole_text
from nlt_dspy.lm.replies import json_values, thinking_in, visible
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.calls import UNKNOWN_VALUES, CallStyle
from nlt_dspy.tools.tool import Call, Tool, name_key


class Json(CallStyle):
    def form(self) -> str:
        line = '[{"name": "<tool name>", "arguments": {"<parameter>": <value>}}]'
        form = self.reply_form("Reply with a JSON list that has one object for each call, in this form:", line)
        return f"{form}\n{UNKNOWN_VALUES} If no tool applies, reply:\n[]"

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str | None:
        calls = self.calls_of(demo)
        return None if calls is None else json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def read(self, response: Response) -> Fields:
        text = visible(whole_text(response))
        # The empty list may be an argument of a call in the model's own form.
        calls = read_json_calls(text) or ([] if _ENDS_EMPTY.search(text) else leaked_calls(text, self.names))
        return self.call_fields(calls or server_calls(response), thinking_in(re.split(r"[\[{`<]", text, maxsplit=1)[0]))


_ENDS_EMPTY = re.compile(r"(?:^|:)[ \t`]*+\[\s*+\][\s`.]*+\Z", re.M)
_LIST_KEYS = ("calls", "tool_calls", "tools")


def read_json_calls(text: str) -> list[Call]:
    """The last list of calls in the text, or else all its single calls."""
    values = [_unwrapped(value) for value in json_values(text)]
    lists = [v for v in values if isinstance(v, list) and all(isinstance(item, dict | str) for item in v)]
    items = lists[-1] if lists else [value for value in values if isinstance(value, dict)]
    if not lists and not items:
        raise InvalidCallError("the reply holds no valid JSON list")
    return [as_call(item) for item in items]


def server_calls(response: Response) -> list[Call]:
    """Calls that a server took out of the text, though it was given no tools."""
    return [Call(call.name, dict(call.input)) for call in response.tool_calls]


def as_call(item: Any) -> Call:
    if isinstance(item, str):
        return Call(item, {})
    name, arguments = name_and_arguments(item)
    arguments = arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InvalidCallError(f"the arguments of {name} are not valid JSON") from None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise InvalidCallError('each call needs a "name" and an object of "arguments"')
    return Call(name, arguments)


def _unwrapped(value: Any) -> Any:
    return next((value[key] for key in _LIST_KEYS if isinstance(value, dict) and key in value), value)


_MARK = re.compile(
    r"<\W{0,2}(?:start_)?(?:tool.?calls?|function(?:.?calls?)?|python_tag|invoke|start_action)(?![a-z])"
    r"|\[(?:TOOL_CALLS|TOOL_REQUEST|ARGS)\]|```tool_c|to=functions"
    r"""|["']name["']\s*+:\s*+["'][^"'\n]{1,200}+["']\s*+,\s*+["'](?:arguments|parameters)["']\s*+:""",
    re.I,
)
OPENS_A_CALL = re.compile(r"<tool_call>|<function[= ]|<invoke ")
_NAMED = re.compile(r"(?:<function=|\[TOOL_CALLS\]|to=functions\.)\s*+([\w.-]{1,64}+)[^{]{0,60}+(?=\{)")
_WRITTEN = re.compile(
    r"""(?:^|[\[`])\s*+([\w.-]{1,64}+)\s?[({]"""
    r"""|["'](?:name|tool|tool_name|function|action)["']\s*+:\s*+["']([\w .-]{1,200}+)"""
    r"""|(?:\bfunctions\.|^Action: ?)([\w-]{1,64}+)"""
    r"""|(?<![\w-])([\w-]{1,64}+)(?:\{|\((?!s\)))"""
    r"""|<([\w.-]{1,64}+)[ />]|\A\W*+([\w.-]{1,64}+)\W*+\Z""",
    re.M,
)


def looks_like_a_call(text: str, names: Collection[str]) -> bool:
    keys = set(map(name_key, names))
    said = ("".join(found.groups("")).removeprefix("functions.") for found in _WRITTEN.finditer(text))
    return any(name_key(name) in keys for name in said) or bool(_MARK.search(text))


def leaked_calls(text: str, names: Collection[str]) -> list[Call]:
    """Empty for plain prose. Raises InvalidCallError for what looks like a call, and cannot be read."""
    if not looks_like_a_call(text, names):
        return []
    calls = []
    if named := list(_NAMED.finditer(text)):
        for found, end in zip(named, [*(match.start() for match in named[1:]), len(text)], strict=True):
            calls.append(as_call({"name": found[1], "arguments": next(json_values(text[found.end() : end]), "?")}))
    else:
        for value in json_values(text):
            items = value.get("tool_calls", [value]) if isinstance(value, dict) else value
            calls += [as_call(item) for item in (items if isinstance(items, list) else ()) if isinstance(item, dict)]
    if len(calls) < max(1, len(OPENS_A_CALL.findall(text))):
        raise InvalidCallError("the reply holds a tool call as text, and it cannot be read")
    return calls
