"""Telling whether something that a log reader does not understand could be a call."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nlt_dspy.conversation.messages import ARGUMENT_KEYS, NAME_KEYS, decoded, first_of
from nlt_dspy.errors import InputError
from nlt_dspy.tools.tool import name_key

STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason")
_CALL_KEY = re.compile(r"tool|function|invocation|invoke|plugin|^calls?$|^actions?$|^commands$|^recipient$|apicall")
_CALL_KIND = re.compile(r"(?:tool|function)(?:call|use|invocation|start)?")
_ABOUT_CALLS = re.compile(r"(?:ids?|choice|count|config|tokens|details|definitions|signatures?|version|status)$")
_NOT_A_NAME = {"", "all", "none", "auto", "null", "[]", "{}"}
_IDENTIFIER = re.compile(r"[A-Za-z][\w.:/-]{1,63}")
_QUOTED_CODE = re.compile(r"`[^`\n]*`")
_WRITTEN_CALL = re.compile(
    r"<[|｜]?(?:\w{1,12}:)?(?:tool[_▁-]?(?:calls?|use|code)|function_?calls?|function[= ]|invoke |python_tag|use_mcp)"
    r"|\[TOOL_(?:CALLS|REQUEST)\]|```tool_|\bto=functions\.|^Action:.{1,200}\nAction Input:|^Action: \w+[\[(]"
    r"|<\|?start_(?:function_call|action)"
    # JSON or a printed Python object, anywhere in the text.
    r"""|\b(?:name|tool|tool_name|action|function)["']: ?["'][\w.-]{1,64}["'],\s{0,40}"""
    r"""["'](?:arguments|args|parameters|tool_input|action_input)["']:"""
    r"""|\b(?:tool_?calls|function_?call|tool_?use)["']: ?\[?\s{0,40}\{|\btype["']: ?["']tool_use["']""",
    re.I | re.M,
)
_CALL_IN_CODE = re.compile(r"""(?<![\w.])(?<!def )(\w{1,64})\((?:["'{]|\w{1,64} ?=)""")
_BARE_CALL = re.compile(r"\[?([A-Za-z_][\w.]*)\((?:\w+ ?=.*|\{.*\})?\)\]?", re.S)


def refusal(where: str, problem: str) -> InputError:
    return InputError(f"{where}: {problem}. Write calls as OpenAI's `tool_calls`, or remove this if it is no call.")


def possible_calls(key: str, value: Any, field: str, offered: Collection[str], loosely: bool = False) -> Iterator[str]:
    """The fields at or under this one that are named like a call, are shaped like one, or name an offered tool.

    `loosely` also counts a name beside an object of values, whatever their keys.
    """
    value, plain = decoded(value), name_key(key)
    # Calls may be keyed by the tool's name, with only numbers as arguments.
    is_keyed = isinstance(value, Mapping) and any(isinstance(item, Mapping) and item for item in value.values())
    if _ABOUT_CALLS.search(plain) or not (has_text(value) or is_keyed or (key in offered and value is not None)):
        return
    if _CALL_KEY.search(plain) or key in offered or (isinstance(value, str) and value in offered):
        yield field
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from possible_calls("", item, f"{field}[{index}]", offered, loosely)
    elif isinstance(value, Mapping):
        if is_call_shaped(value) or _says_it_is_a_call(value) or (loosely and _has_name_and_values(value)):
            yield field
        for name, item in value.items():
            yield from possible_calls(str(name), item, f"{field}.{name}", offered, loosely)


def has_text(value: Any) -> bool:
    """Counts and switches cannot name a tool."""
    if isinstance(value, Mapping):
        return any(item == {} or has_text(item) for item in value.values())
    if isinstance(value, list):
        return any(map(has_text, value))
    return isinstance(value, str) and value.strip().lower() not in _NOT_A_NAME


def is_call_shaped(value: Any) -> bool:
    if not isinstance(value, Mapping) or "description" in value:  # That is a tool's definition.
        return False
    return isinstance(first_of(value, (*NAME_KEYS, "function")), str) and any(key in value for key in ARGUMENT_KEYS)


def _says_it_is_a_call(value: Mapping[str, Any]) -> bool:
    kind = first_of(value, ("type", "kind", "event"))
    return isinstance(kind, str) and "description" not in value and bool(_CALL_KIND.fullmatch(name_key(kind[:60])))


def _has_name_and_values(value: Mapping[str, Any]) -> bool:
    named = any(isinstance(item, str) and _IDENTIFIER.fullmatch(item) for item in value.values())
    return named and any(isinstance(item, Mapping) and has_text(item) for item in value.values())


def is_written_call(text: str, offered: Collection[str]) -> bool:
    """Whether a reply's text is a call, in the markup of some chat template or prompt."""
    if _WRITTEN_CALL.search(text) and _WRITTEN_CALL.search(_QUOTED_CODE.sub("", text.replace("```tool_", "<tool_"))):
        return True
    if offered and any(name in offered for name in _CALL_IN_CODE.findall(_QUOTED_CODE.sub("", text))):
        return True
    bare = text.strip().removeprefix("```json").strip("`\n ")
    if call := _BARE_CALL.fullmatch(bare):
        return call[1] in offered or bare.startswith("[") or (not offered and "`" not in text)
    if not isinstance(data := decoded(bare), str):
        return any(possible_calls("", data, "text", offered))
    return "<" in text and any(f"<{name}>" in text for name in offered)
