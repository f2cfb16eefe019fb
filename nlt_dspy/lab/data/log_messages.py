"""A log's messages as turns. Whatever was not read, and could hold a call, is refused: it would pass for "no tool"."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from nlt_dspy.conversation.messages import (
    ARGUMENT_KEYS,
    CALL_LISTS,
    CONTENT_KEYS,
    ID_KEYS,
    NAME_KEYS,
    ROLE_KEYS,
    Message,
    calls_in,
    decoded,
    first_of,
    read_message,
)
from nlt_dspy.conversation.turns import Turn, turns_in
from nlt_dspy.errors import InputError
from nlt_dspy.tools.tool import name_key

BUILT_IN_CALL = Turn("assistant", "", tool="built in")  # Stands for a call to one of the provider's own tools.
STOP_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason")
# These may well speak of tools, and call none.
_PROSE = ("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks", "annotations")
_READ = {*_PROSE, "citations", "logprobs", *STOP_KEYS, *ROLE_KEYS, *CONTENT_KEYS}
_METADATA = re.compile("meta|usage|provider|kwargs|feedback|options|audio|filter|context|chunks", re.I)
_TAGGED = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
_CALL_KEY = re.compile(r"tool|function|invocation|invoke|plugin|^calls?$|^actions?$|^commands$|^recipient$|apicall")
_CALL_KIND = re.compile(r"(?:tool|function)(?:calls?|use|invocation|start)?")
_ABOUT_CALLS = re.compile(r"(?:ids?|choice|count|config|tokens|details|definitions|signatures?|version|status)$")
_NOT_A_NAME = {"", "all", "none", "auto", "null", "[]", "{}"}
_IDENTIFIER = re.compile(r"[A-Za-z][\w.:/-]{1,63}")
_QUOTED_CODE = re.compile(r"(?<!`)`[^`\n]+`")
_WRITTEN_CALL = re.compile(
    r"<[|｜]?(?:\w{1,12}:)?(?:tool[_▁-]?(?:calls?|use|code)|function_?calls?|function[= ]|invoke |python_tag|use_mcp)"
    r"|\[TOOL_(?:CALLS|REQUEST)\]|```tool_|\bto=functions\.|^Action:.{1,200}\nAction Input:|^Action: \w+[\[(]"
    r"|<\|?start_(?:function_call|action)|\A\s*\[?[a-z_][\w.]*\((?s:\w+ ?=.*|\{.*\})?\)\]?\s*\Z"
    # JSON or a printed Python object, anywhere in the text.
    r"""|\b(?:name|tool|tool_name|action|function)["']: ?["'][\w.-]{1,64}["'],\s{0,40}"""
    r"""["'](?:arguments|args|parameters|tool_input|action_input)["']:"""
    r"""|\b(?:tool_?calls|function_?call|tool_?use)["']: ?\[?\s{0,40}\{|\btype["']: ?["']tool_use["']""",
    re.I | re.M,
)
_CALLED_NAME = re.compile(r"""(?<![\w.])(?<!def )\w{1,64}(?=\((?:["'{]|\w{1,64} ?=))|(?<=<)[\w.-]{1,64}(?=>)""")
_UNKNOWN_FORM = "this could hold a call, in a form that is not known"


def read_logged(messages: Sequence[tuple[str, Any]], where: str, offered: Collection[str]) -> list[Turn]:
    """Each message comes with its path in the line."""
    found: list[Message | Turn] = []
    was_called, ids = True, set[str]()  # A trimmed history may begin with results.
    for path, given in messages:
        if lists_tool(given):
            continue
        message = _with_tagged_calls(read_message(given))
        for inner, problem in _doubts(message, offered) if message.role != "system" else ():
            raise refusal(f"{where}, {path}{inner}", problem)
        for part in message.parts:
            if part.kind in ("call", "built-in"):
                was_called = True
                ids.update(filter(None, [part.id]))
            elif part.kind == "result":  # It shows that there was a call, whatever its form.
                if not was_called and part.id not in ids:
                    raise refusal(f"{where}, {path}", "this is a tool's result, but no call was found before it")
                ids.discard(part.id)
            elif part.kind == "text" and message.role == "user":
                was_called = False
        found += [BUILT_IN_CALL for part in message.parts if part.kind == "built-in"]
        found.append(message)
    return list(turns_in(found, where))


def refusal(where: str, problem: str = _UNKNOWN_FORM) -> InputError:
    return InputError(f"{where}: {problem}. Write calls as OpenAI's `tool_calls`, or remove this if it is no call.")


def lists_tool(message: Any) -> bool:
    """Langfuse appends each offered tool to the messages."""
    match message:
        case {"role": "tool", "content": {"type": "function"} | {"input_schema": _}}:
            return not first_of(message, ID_KEYS)
    return False


def _with_tagged_calls(message: Message) -> Message:
    """Training sets keep calls and results in the text, in the tags of Hermes' chat template."""
    parts, has_calls = [], any(part.kind == "call" for part in message.parts)
    for part in message.parts:
        tagged = list(map(decoded, _TAGGED.findall(part.text))) if part.kind == "text" else []
        if message.role == "assistant" and tagged and not has_calls and all(map(is_call_shaped, tagged)):
            parts += [part._replace(text=_TAGGED.sub("", part.text)), *calls_in(tagged, part.path)]
        elif message.role == "user" and part.text.lstrip().startswith("<tool_response>"):
            parts.append(part._replace(kind="result"))
        else:
            parts.append(part)
    return message._replace(parts=parts)


def _doubts(message: Message, offered: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each a path within the message, and what is wrong there."""
    role, parts, fields = message
    if not role:
        yield "", f"this is no message of a known role or type ({first_of(fields, ROLE_KEYS)!r:.40})"
    # Only such a reply would be taken for "no tool". In any other, the text and the metadata may repeat the calls.
    is_plain = role == "assistant" and not any(part.kind in ("call", "built-in") for part in parts)
    for part in parts:
        if part.kind == "call" and not part.call.name:
            yield part.path, "no tool's name was found in this call"
        elif part.kind == "unknown" and role == "assistant" and not part.type.startswith("data-"):
            yield part.path, f"the type {part.type or next(iter(part.fields), '')!r:.40} is not known"
        elif part.kind == "unknown" or (part.kind == "text" and is_plain):
            unread = {key: value for key, value in part.fields.items() if part.kind == "unknown" or key not in _READ}
            yield from ((path, _UNKNOWN_FORM) for path in possible_calls("", unread, part.path, offered))
            if _is_written_call(part.text, offered):
                yield part.path, _UNKNOWN_FORM
    if is_plain and _CALL_KIND.fullmatch(name_key(str(first_of(fields, STOP_KEYS))[:60])):
        yield "", "the reply stopped for a call, but none was found in it"
    is_silent = is_plain and not any(part.text.strip() for part in parts)
    for key, value in fields.items():
        if key in _READ or key in CALL_LISTS or (key, role) == ("tools", "user"):
            continue
        is_unknown = isinstance(value, list | Mapping) and not _METADATA.search(key)
        if is_plain or is_unknown:
            found = possible_calls(key, value, f".{key}", offered, loosely=is_plain and is_unknown)
            yield from ((path, _UNKNOWN_FORM) for path in found)
        is_arguments = key in ("arguments", "args") or (key in ARGUMENT_KEYS and is_call_shaped(fields))
        if (is_plain and is_arguments and value is not None) or (is_silent and is_unknown and has_text(value)):
            yield f".{key}", _UNKNOWN_FORM


def possible_calls(key: str, value: Any, field: str, offered: Collection[str], loosely: bool = False) -> Iterator[str]:
    """The fields at or under this one that are named like a call, are shaped like one, or name an offered tool.

    `loosely` also counts a name beside an object of values, whatever their keys.
    """
    value, plain = decoded(value), name_key(key)
    if _ABOUT_CALLS.search(plain) or key in _PROSE or not (has_text(value) or (key in offered and value is not None)):
        return
    if _CALL_KEY.search(plain) or key in offered or (isinstance(value, str) and value in offered):
        yield field
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from possible_calls("", item, f"{field}[{index}]", offered, loosely)
    elif isinstance(value, Mapping):
        kind = name_key(str(first_of(value, ("type", "kind", "event")))[:60])
        says_so = _CALL_KIND.fullmatch(kind) and "description" not in value
        if says_so or is_call_shaped(value) or (loosely and _has_name_and_values(value)):
            yield field
        for name, item in value.items():
            yield from possible_calls(str(name), item, f"{field}.{name}", offered, loosely)


def has_text(value: Any) -> bool:
    """Counts and switches cannot name a tool. The key of an object can."""
    if isinstance(value, Mapping):
        return any(isinstance(item, Mapping) or has_text(item) for item in value.values())
    if isinstance(value, list):
        return any(map(has_text, value))
    return isinstance(value, str) and value.strip().lower() not in _NOT_A_NAME


def is_call_shaped(value: Any) -> bool:
    if not isinstance(value, Mapping) or "description" in value:  # That is a tool's definition.
        return False
    return isinstance(first_of(value, (*NAME_KEYS, "function")), str) and any(key in value for key in ARGUMENT_KEYS)


def _has_name_and_values(value: Mapping[str, Any]) -> bool:
    named = any(isinstance(item, str) and _IDENTIFIER.fullmatch(item) for item in value.values())
    return named and any(isinstance(item, Mapping) and has_text(item) for item in value.values())


def _is_written_call(text: str, offered: Collection[str]) -> bool:
    """Whether a reply's text is a call, in the markup of some chat template or prompt."""
    spoken, data = _QUOTED_CODE.sub("", text), decoded(text.strip().removeprefix("```json").strip("`\n "))
    if _WRITTEN_CALL.search(spoken) or any(name in offered for name in _CALLED_NAME.findall(spoken)):
        return True
    return not isinstance(data, str) and any(possible_calls("", data, "text", offered))
