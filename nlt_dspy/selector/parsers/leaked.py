"""Reading native calls that a server left in the reply's text."""

import re
from collections.abc import Collection

from nlt_dspy.catalog.tool import Call, name_key
from nlt_dspy.errors import InvalidCallError
from nlt_dspy.selector.parsers.json_calls import as_call
from nlt_dspy.selector.parsers.reply import json_values

_MARK = re.compile(
    r"<\W{0,2}(?:tool.?calls?|function(?:.?calls?)?|python_tag|invoke)\b|\[TOOL_(?:CALLS|REQUEST)\]|```tool_c|to=functions",
    re.I,
)
_OPENS_A_CALL = re.compile(r"<tool_call>|<function[= ]|<invoke ")
_NAMED = re.compile(r"(?:<function=|\[TOOL_CALLS\]|to=functions\.)\s*+([\w.-]{1,64}+)[^{]{0,60}+(?=\{)")
_WRITTEN = re.compile(
    r"""(?:^|[\[`])\s*+([\w.-]{1,64}+)\s?[({]|["'](?:name|tool)["']\s*+:\s*+["']([\w .-]{1,200}+)""", re.M
)


def leaked_calls(text: str, names: Collection[str]) -> list[Call]:
    """Empty for plain prose. Raises InvalidCallError for what looks like a call, and cannot be read."""
    keys, calls = set(map(name_key, names)), list[Call]()
    written = any(name_key(found[1] or found[2]) in keys for found in _WRITTEN.finditer(text))
    if not (written or _MARK.search(text)):
        return []
    if named := list(_NAMED.finditer(text)):
        for found, end in zip(named, [*(match.start() for match in named[1:]), len(text)], strict=True):
            calls.append(as_call({"name": found[1], "arguments": next(json_values(text[found.end() : end]), "?")}))
    else:
        for value in json_values(text):
            items = value.get("tool_calls", [value]) if isinstance(value, dict) else value
            calls += [as_call(item) for item in (items if isinstance(items, list) else ()) if isinstance(item, dict)]
    if len(calls) < max(1, len(_OPENS_A_CALL.findall(text))):
        raise InvalidCallError("the reply holds a tool call as text, and it cannot be read")
    return calls
