"""Where a line of a log keeps its conversation, the reply, and the tools that were offered."""

import re
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, NamedTuple

from nlt_dspy.conversation.dates import read_date
from nlt_dspy.conversation.messages import decoded, first_of, is_message, name_and_arguments, read_message
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.lab.data.columns import Columns, Record
from nlt_dspy.lab.data.log_messages import STOP_KEYS, has_text, lists_tool, possible_calls, read_logged, refusal
from nlt_dspy.tools.choice import ToolChoice
from nlt_dspy.tools.definitions import GROUP_KEYS, name_in, ungrouped, unwrapped
from nlt_dspy.tools.tool import Call, name_key

EXPECTED = "expected_tool_calls"  # MLflow's name for the calls that a person says were right.
# Keys are compared by `name_key`.
_REPLY_KEYS = ("response", "output", "outputs", "completion", "choices", "reply", "result", "responsebody")
_ALTERNATIVES = ("choices", "candidates", "generations")
_REPLY_WRAPPERS = (*_ALTERNATIVES, "message", "messages", "output", "outputBodyJson", "body", "response")
_BROKEN_CALLS = ("malformedfunctioncall", "unexpectedtoolcall", "malformedtooluse")
_TOOL_KEYS = ("tools", "functions", "tooldefinitions", "availabletools", "offeredtools", "enabledtools")
_CHOICE_KEYS = ("toolchoice", "functioncall", "functioncallingconfig")
_SETTINGS = ("toolconfig", "config", "modelparameters", "invocationparams", "extra", "optionalparams", "kwargs")
_NOT_WHAT_HAPPENED = re.compile(
    "info$|expected|groundtruth|reference|gold|rejected|system|instructions|^(?:chat|messages?|conversation)?history$"
)
_ABOUT_THE_LINE = re.compile("meta|tags|label|attributes|properties")  # A topic there may be named like a tool.
_OBJECT_AS_TEXT = re.compile(r"<.* at 0x[0-9a-fA-F]+>")  # What a logger writes for a stream that it did not read.
_DEPTH = 3  # Of a conversation under a line's keys.

Messages = list[tuple[str, Any]]  # Each with its path in the line.
Fields = dict[str, tuple[str, Any]]  # By path, each field's plain key and its decoded value.
Expected = dict[str, Any]  # A row's `tools` and `calls`.


class Offer(NamedTuple):
    """What a request let the model choose from."""

    tools: tuple[str, ...] | None = None  # None if the line does not say.
    forced: str = ""


class Line(NamedTuple):
    where: str
    turns: list[Turn]
    offer: Offer
    tools: list[Any]  # Their definitions.
    today: date | None
    expected: Expected | None  # In answer to its last user turn.
    is_reply_unread: bool  # It has one, which failed or is in a form that is not known.
    reply_ids: list[str]
    continues: str  # The id of the reply or the conversation, if the server holds its earlier turns.
    group: str  # The user's own, for conversations that belong together.


class _LoggedRequest(NamedTuple):
    path: str  # Of its conversation.
    conversations: list[Messages]  # Nearly always one.
    fields: Fields  # All the others, from the line itself down to the object that has the conversation.


def conversation_key(record: Record) -> str | None:
    """The record's own key under which it has a conversation, if it has one."""
    request = _request_in(record)
    return request.path.partition(".")[0] if request else None


def expected_calls(given: Any, where: str) -> Expected | None:
    if given is None:
        return None
    calls = given if isinstance(given := decoded(given), list) else [given]
    found = [name_and_arguments(call) if isinstance(call, Mapping) else (call, None) for call in calls]
    if not all(isinstance(name, str) and isinstance(decoded(arguments), dict | None) for name, arguments in found):
        raise InputError(f'{where}, {EXPECTED}: write it as [{{"name": TOOL, "arguments": {{...}}}}].')
    made = tuple(Call(name, decoded(arguments)) for name, arguments in found if arguments is not None)
    return {"tools": tuple(name for name, _ in found), "calls": made if len(made) == len(found) else None}


def read_lines(record: Record) -> Iterator[Line]:
    if (request := _request_in(record)) is None:
        raise InputError(f"{record.where}: it holds no conversation. Give it a list of `messages`.")
    path, (messages, *others), fields = request
    tools = _definitions(_taken(fields, _TOOL_KEYS), messages)
    sent = _taken(fields, ("offered",))  # A gateway lists all tools, and names those that the model saw.
    offer = _offer(sent if isinstance(sent, list) else tools, _taken(fields, _CHOICE_KEYS))
    names = frozenset(offer.tools or ())
    has_reply = any(key in _REPLY_KEYS and has_text(value) for key, value in fields.values())
    reply = [] if others else _reply(fields, messages[-1][1])
    # An agent's output may be the whole conversation again.
    repeats = len(reply) > len(messages) and _texts_of(reply[0][1]) == _texts_of(messages[0][1])
    whole = reply if repeats else messages + reply
    conversations = [read_logged(conversation, record.where, names) for conversation in (whole, *others)]
    _refuse_other_calls(fields, [turn for turns in conversations for turn in turns], names, record.where)
    try:
        today = read_date(_taken(fields, ("today",)) or None)
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None
    expected = expected_calls(record.cells.get(EXPECTED), record.where)
    ids = [str(value) for key, value in fields.values() if key in ("id", "responseid")]
    ids += [str(message["id"]) for _, message in reply if isinstance(message, Mapping) and message.get("id")]
    continues = _continued(fields, is_responses=path.endswith("input"))
    group = next((str(cell) for key, cell in record.cells.items() if name_key(key) == "group" and cell is not None), "")
    for turns in filter(None, conversations):
        is_unread = has_reply and turns[-1].role == "user" and expected is None
        yield Line(record.where, turns, offer, tools or [], today, expected, is_unread, ids, continues, group)


def _continued(fields: Fields, is_responses: bool) -> str:
    for field in fields.values():
        match field:
            case ("previousresponseid", str(key)) | ("thread", {"previous_message_id": str(key)}):
                return key
            case ("conversation", str(key) | {"id": str(key)}) if is_responses:  # Elsewhere it is a logger's own.
                return key
    return ""


def _request_in(record: Record) -> _LoggedRequest | None:
    cells = dict(record.cells)
    if isinstance(text := cells.get("messages"), str) and "".join(text[:40].split()).startswith('[{"'):
        cells["messages"] = parse_json(text, record.where)
    if Columns().message_in(name for name in cells if name_key(name) != "messages"):
        cells = {key: cell for key, cell in cells.items() if name_key(key) != "history"}  # It belongs to a row.
    return _request_among(_fields_of(cells, ""), {}, _DEPTH)


def _request_among(fields: Fields, outer: Fields, depth: int) -> _LoggedRequest | None:
    paths, known = [path for path, (key, _) in fields.items() if key not in _REPLY_KEYS], outer | fields
    paths.sort(key=lambda path: fields[path][0] != "messages")
    for path in paths:
        key, value = fields[path]
        if key in ("input", "contents") and isinstance(value, str) and _has_api_reply(known):
            value = [{"role": "user", "content": value}]
        if conversations := _conversations_in(value, path):
            del known[path]
            return _LoggedRequest(path, conversations, known)
    for path in paths:
        inner = _fields_of(fields[path][1], f"{path}.") if depth > 1 else {}
        if inner and (request := _request_among(inner, known, depth - 1)):
            del request.fields[path]
            return request
    return None


def _fields_of(holder: Any, path: str) -> Fields:
    """Groups of settings are opened."""
    fields: Fields = {}
    for key, value in holder.items() if isinstance(holder, Mapping) else ():
        if isinstance(value := decoded(value), Mapping) and name_key(key) in _SETTINGS:
            fields |= _fields_of(value, f"{path}{key}.")
        elif value is not None:
            lists_tools = key == "function" and isinstance(value, list) and all(map(_is_definition, value))
            fields[path + key] = "tools" if lists_tools else name_key(key), value
    return fields


def _conversations_in(value: Any, path: str) -> list[Messages]:
    """In a list of messages, or in a list of such lists."""
    items = [(f"{path}[{index}]", item) for index, item in enumerate(value)] if isinstance(value, list) else []
    if any(is_message(item) for _, item in items):
        return [items]
    return [found for inner, item in items for found in _conversations_in(item, inner)]


def _has_api_reply(fields: Fields) -> bool:
    """Of the Responses API or of Gemini, which take plain text. A labelled row may have an `input` too."""
    replies = (decoded(message) for _, message in _reply(dict(fields), None))
    return any(is_message(message) and ("type" in message or "parts" in message) for message in replies)


def _taken(fields: Fields, keys: tuple[str, ...]) -> Any:
    """The first value under one of these keys, by choice a list. A call that was made is no setting, so it stays."""
    paths = [path for path, (key, value) in fields.items() if key in keys and not _holds_arguments(value)]
    settings = [fields.pop(path)[1] for path in paths]
    return max(settings, key=lambda value: (bool(value), isinstance(value, list)), default=None)


def _holds_arguments(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and not _is_definition(first) and bool(first.keys() & {"arguments", "args"})


def _is_definition(item: Any) -> bool:
    return "description" in unwrapped(item)


def _definitions(listed: Any, messages: Messages) -> list[Any] | None:
    if isinstance(listed, Mapping) and first_of(listed, GROUP_KEYS):
        listed = [listed]
    elif isinstance(listed, Mapping):  # The AI SDK keys them by name.
        listed = [{**tool, "name": name} for name, tool in listed.items() if isinstance(tool, Mapping)] or None
    if not isinstance(listed, list):
        return [message["content"] for _, message in messages if lists_tool(message)] or None
    return ungrouped(map(decoded, listed))


def _offer(tools: list[Any] | None, tool_choice: Any) -> Offer:
    names = None if tools is None else tuple(dict.fromkeys(filter(None, map(name_in, tools))))
    if tools and not names and not all(isinstance(tool, Mapping) and "type" in tool for tool in tools):
        names = None  # A list in a form that is not known says nothing.
    try:
        choice = ToolChoice.of(tool_choice)
    except InputError:  # It may have forced a tool.
        return Offer(names, str(tool_choice))
    if choice.mode == "none":
        return Offer(())
    names = choice.allowed or names
    only = names[0] if choice.requires_a_call and names and len(names) == 1 else ""
    return Offer(names, choice.forced or only)


def _reply(fields: Fields, last: Any) -> Messages:
    """The messages that answer the request. Plain text counts only if nothing else answers it.

    In `fields`, the reply gives way to those of its own fields that were not read.
    """
    replies = {path: value for path, (key, value) in fields.items() if key in _REPLY_KEYS}
    for path, value in replies.items():
        unread: Fields = {}
        if found := list(_messages_in(value, path, unread)):
            del fields[path]
            fields |= unread
            return [] if [message for _, message in found] == [decoded(last)] else found
    for path, value in replies.items():
        is_text = isinstance(value, str) and value and not _OBJECT_AS_TEXT.fullmatch(value)
        if is_text and fields[path][0] != "result" and read_message(last).role != "assistant":
            del fields[path]
            return [(path, {"role": "assistant", "content": value})]
    return []


def _messages_in(value: Any, path: str, unread: Fields) -> Iterator[tuple[str, Any]]:
    """What lies beside the messages is put in `unread`."""
    if is_message(value):
        yield path, value
    elif isinstance(value, list) and any(map(is_message, value)):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, list) and value:
        yield from _messages_in(value[0], f"{path}[0]", unread)
        if not path.endswith(_ALTERNATIVES):  # A client takes the first alternative, but all chunks of a stream.
            unread |= {f"{path}[{index}]": ("", item) for index, item in enumerate(value) if index}
    # After a broken call, the model wanted a tool, and it is not known which.
    elif isinstance(value, Mapping) and name_key(str(stop := first_of(value, STOP_KEYS))) not in _BROKEN_CALLS:
        inner = "content" if is_message(value.get("content")) else None
        if key := next(filter(value.get, _REPLY_WRAPPERS), inner):
            others = (name for name in value if name != key and name_key(name) not in _SETTINGS)
            unread |= {f"{path}.{name}": (name_key(name), decoded(value[name])) for name in others}
            for field, message in _messages_in(decoded(value[key]), f"{path}.{key}", unread):
                yield field, {**message, "finish_reason": stop} if stop and isinstance(message, Mapping) else message
        elif value.keys() & {"content", "tool_calls", "toolCalls"}:
            yield path, {"role": "assistant", **value}


def _texts_of(message: Any) -> list[str]:
    return [part.text for part in read_message(message).parts]


def _refuse_other_calls(fields: Fields, turns: list[Turn], offered: frozenset[str], where: str) -> None:
    """An item that names a call which was read is taken for a copy of it."""
    called = {call.name for turn in turns for call in turn.calls}
    for path, (key, value) in fields.items():
        # Such as a logger's `function` or `action`.
        is_loggers = isinstance(value, str) and offered and not any(name_key(n) in name_key(value) for n in offered)
        if is_loggers or _NOT_WHAT_HAPPENED.search(key):
            continue
        if isinstance(value, Mapping):  # Metadata often repeats the offer.
            value = {name: item for name, item in value.items() if name_key(name) not in (*_TOOL_KEYS, *_SETTINGS)}
        names = () if isinstance(value, str) or _ABOUT_THE_LINE.search(key) else offered
        items = {f"{path}[{at}]": item for at, item in enumerate(value)} if isinstance(value, list) else {path: value}
        for field, item in items.items():
            # So may a reply. Bare names could as well be those of the tools that ran.
            is_offer = key in _TOOL_KEYS and isinstance(item, Mapping) and not _holds_arguments(item)
            if is_offer or (isinstance(value, list) and _is_definition(item)):
                continue
            found = next(possible_calls(key, item, field, names), None)
            if found and not any(name in str(item) for name in called):
                raise refusal(f"{where}, {found}")
