"""Reading native calls that a server left in the reply's text."""

import re
from collections.abc import Collection

from nlt_dspy.catalog.tool import Call, name_key
from nlt_dspy.errors import InvalidCallError
from nlt_dspy.selector.parsers.json_calls import as_call
from nlt_dspy.selector.parsers.reply import json_values

_MARK = re.compile(
    r"<\W{0,2}(?:start_)?(?:tool.?calls?|function(?:.?calls?)?|python_tag|invoke|start_action)(?![a-z])"
    r"|\[(?:TOOL_CALLS|TOOL_REQUEST|ARGS)\]|```tool_c|to=functions",
    re.I,
)
_OPENS_A_CALL = re.compile(r"<tool_call>|<function[= ]|<invoke ")
_NAMED = re.compile(r"(?:<function=|\[TOOL_CALLS\]|to=functions\.)\s*+([\w.-]{1,64}+)[^{]{0,60}+(?=\{)")
_WRITTEN = re.compile(
    r"""(?:^|[\[`])\s*+([\w.-]{1,64}+)\s?[({]"""
    r"""|["'](?:name|tool|tool_name|function|action)["']\s*+:\s*+["']([\w .-]{1,200}+)"""
    r"""|(?:\bfunctions\.|^Action: ?)([\w-]{1,64}+)"""
    r"""|(?<![\w-])([\w-]{1,64}+)(?:\{|\((?!s\)))""",
    re.M,
)


def leaked_calls(text: str, names: Collection[str]) -> list[Call]:
    """Empty for plain prose. Raises InvalidCallError for what looks like a call, and cannot be read."""
    keys, calls = set(map(name_key, names)), list[Call]()
    said = ("".join(found.groups("")).removeprefix("functions.") for found in _WRITTEN.finditer(text))
    written = any(name_key(name) in keys for name in said)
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
