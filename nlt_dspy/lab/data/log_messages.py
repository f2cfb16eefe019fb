"""A log's messages as turns. Whatever was not read, and could hold a call, is refused: it would pass for "no tool"."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from nlt_dspy.conversation.messages import (
    CALL_LISTS,
    CONTENT_KEYS,
    ID_KEYS,
    ROLE_KEYS,
    Message,
    Part,
    calls_in,
    decoded,
    first_of,
    read_message,
)
from nlt_dspy.conversation.turns import Turn, turns_in
from nlt_dspy.lab.data.log_calls import STOP_KEYS, has_text, is_call_shaped, is_written_call, possible_calls, refusal
from nlt_dspy.tools.tool import name_key

BUILT_IN_CALL = Turn("assistant", "", tool="built in")  # Stands for a call to one of the provider's own tools.
# These may well speak of tools, and call none.
_PROSE = ("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks", "annotations")
_READ = {*_PROSE, "citations", "logprobs", "finish_reason", "stop_reason", *CALL_LISTS, *ROLE_KEYS, *CONTENT_KEYS}
_METADATA = re.compile("meta|usage|provider|kwargs|feedback|options|audio|filter|context|chunks", re.I)
_TAGGED = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
_UNKNOWN_FORM = "this could hold a call, in a form that is not known"

Doubts = Iterator[tuple[str, str]]  # Each a path within a message, and what is wrong there.


def read_logged(messages: Sequence[tuple[str, Any]], where: str, offered: Collection[str]) -> list[Turn]:
    """Each message comes with its path in the line."""
    found: list[Message | Turn] = []
    was_called, ids = True, set[str]()  # A trimmed history may begin with results.
    for path, given in messages:
        if lists_tool(given):
            continue
        message = _with_tagged_calls(read_message(given))
        for inner, problem in _doubts(message, offered):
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


def lists_tool(message: Any) -> bool:
    """Langfuse appends each offered tool to the messages."""
    if not isinstance(message, Mapping) or message.get("role") != "tool" or first_of(message, ID_KEYS):
        return False
    tool = message.get("content")
    return isinstance(tool, Mapping) and (tool.get("type") == "function" or "input_schema" in tool)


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


def _doubts(message: Message, offered: Collection[str]) -> Doubts:
    if not message.role:
        yield "", f"this is no message of a known role or type ({first_of(message.fields, ROLE_KEYS)!r:.40})"
    if message.role == "system":
        return
    # Only such a reply would be taken for "no tool". In any other, the text and the metadata may repeat the calls.
    is_plain = message.role == "assistant" and not any(part.kind in ("call", "built-in") for part in message.parts)
    for part in message.parts:
        yield from _doubts_of_part(part, message.role, is_plain, offered)
    extras = message.fields.get("additional_kwargs")
    fields = {**(extras if isinstance(extras, Mapping) else {}), **message.fields, "additional_kwargs": None}
    if is_plain and is_call_shaped(fields):
        yield "", "this message is shaped like a call"
    if is_plain and re.fullmatch("(tool|function)(calls?|use)", name_key(str(first_of(fields, STOP_KEYS))[:60])):
        yield "", "the reply stopped for a call, but none was found in it"
    for key in [key for key in fields if key not in _READ and (key, message.role) != ("tools", "user")]:
        value, is_unknown = fields[key], not _METADATA.search(key)
        is_unknown_data = is_unknown and isinstance(value, list | Mapping)
        if is_plain or is_unknown_data:
            found = possible_calls(key, value, f".{key}", offered, loosely=is_plain and is_unknown)
            yield from ((path, _UNKNOWN_FORM) for path in found)
        if is_plain and key in ("arguments", "args") and value is not None:
            yield f".{key}", "these seem to be the arguments of a call"
        if is_plain and is_unknown_data and has_text(value) and not any(part.text.strip() for part in message.parts):
            yield f".{key}", "the reply has no text, and this field is not known"


def _doubts_of_part(part: Part, role: str, is_plain: bool, offered: Collection[str]) -> Doubts:
    if part.kind == "call" and not part.call.name:
        yield part.path, "no tool's name was found in this call"
    elif part.kind == "unknown" and role == "assistant" and not part.type.startswith("data-"):
        yield part.path, f"the type {part.type or next(iter(part.fields), '')!r:.40} is not known"
    elif part.kind == "text" and is_plain and is_written_call(part.text, offered):
        yield part.path, "the text seems to hold a call, in a form that is not known"
    elif part.kind == "unknown" or (part.kind == "text" and is_plain):
        rest = {key: value for key, value in part.fields.items() if key not in _READ or key in CALL_LISTS}
        unread = part.fields if part.kind == "unknown" else rest
        yield from ((path, _UNKNOWN_FORM) for path in possible_calls("", unread, part.path, offered))
