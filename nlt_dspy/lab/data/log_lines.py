"""Where a line of a log keeps its conversation, the reply, and the tools that were offered."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from nlt_dspy.conversation.dates import read_date
from nlt_dspy.conversation.messages import decoded, first_of, is_message, name_and_arguments, read_message
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.lab.data.columns import Columns, Record
from nlt_dspy.lab.data.log_calls import STOP_KEYS, has_text, is_call_shaped, possible_calls, refusal
from nlt_dspy.lab.data.log_messages import lists_tool, read_logged
from nlt_dspy.tools.definitions import GROUP_KEYS, name_in, ungrouped, unwrapped
from nlt_dspy.tools.tool import name_key

EXPECTED = "expected_tool_calls"  # MLflow's name for the calls that a person says were right.
# Keys are compared by `name_key`.
_REPLY_KEYS = ("response", "output", "outputs", "completion", "choices", "reply", "result", "responsebody")
_ALTERNATIVES = ("choices", "candidates", "generations")
_REPLY_WRAPPERS = (*_ALTERNATIVES, "message", "messages", "output", "outputBodyJson", "body", "response")
_BROKEN_CALLS = ("malformedfunctioncall", "unexpectedtoolcall", "malformedtooluse")
_TOOL_KEYS = ("tools", "functions", "tooldefinitions", "availabletools", "offeredtools", "enabledtools")
_CHOICE_KEYS = ("toolchoice", "functioncall", "functioncallingconfig")
_SETTINGS = ("toolconfig", "config", "modelparameters", "invocationparams", "extra", "optionalparams", "kwargs")
_NOT_WHAT_HAPPENED = re.compile("info$|expected|groundtruth|reference|gold|rejected|system|instructions")
_EARLIER = re.compile("(?:chat|messages?|conversation)?history")
_ABOUT_THE_LINE = re.compile("meta|tags|label|attributes|properties")  # A topic there may be named like a tool.
_LOGGERS_KEYS = ("function", "functionname", "functionarn", "action")
_OBJECT_AS_TEXT = re.compile(r"<.* at 0x[0-9a-fA-F]+>")  # What a logger writes for a stream that it did not read.
_DEPTH = 3  # Of a conversation under a line's keys.

Messages = list[tuple[str, Any]]  # Each with its path in the line.
Fields = dict[str, tuple[str, Any]]  # By path, each field's key and value.
Expected = list[tuple[str, dict[str, Any] | None]]  # Names, with arguments where those were given.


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


class _LoggedRequest(NamedTuple):
    holders: list[tuple[str, Mapping[str, Any]]]  # From the line itself, to the object that has the conversation.
    key: str
    conversations: list[Messages]  # Nearly always one.


def conversation_key(record: Record) -> str | None:
    """The record's own key under which it has a conversation, if it has one."""
    if (request := _request_in(record)) is None:
        return None
    return request.holders[1][0].removesuffix(".") if len(request.holders) > 1 else request.key


def expected_calls(given: Any, where: str) -> Expected | None:
    if given is None:
        return None
    calls = given if isinstance(given := decoded(given), list) else [given]
    found = [name_and_arguments(call) if isinstance(call, Mapping) else (call, None) for call in calls]
    if not all(isinstance(name, str) and isinstance(decoded(arguments), dict | None) for name, arguments in found):
        raise InputError(f'{where}, {EXPECTED}: write it as [{{"name": TOOL, "arguments": {{...}}}}].')
    return [(name, decoded(arguments)) for name, arguments in found]


def read_lines(records: Sequence[Record]) -> list[Line]:
    """A logger's `function` or `action` is no call if it never changes, and the messages have the calls."""
    first = records[0].cells if len(records) > 1 else {}
    named = (key for key, value in first.items() if name_key(key) in _LOGGERS_KEYS and isinstance(value, str))
    if constant := {key for key in named if all(record.cells.get(key) == first[key] for record in records)}:
        lines = [line for record in records for line in _lines_in(_without(record, constant))]
        if any(turn.calls for line in lines for turn in line.turns):
            return lines
    return [line for record in records for line in _lines_in(record)]


def _without(record: Record, keys: set[str]) -> Record:
    return record._replace(cells={key: cell for key, cell in record.cells.items() if key not in keys})


def _lines_in(record: Record) -> list[Line]:
    if (request := _request_in(record)) is None:
        raise InputError(f"{record.where}: it holds no conversation. Give it a list of `messages`.")
    fields, (messages, *others) = _other_fields(request), request.conversations
    tools = _definitions(_taken(fields, _TOOL_KEYS), messages)
    offer = _offer(tools, _taken(fields, _CHOICE_KEYS))
    names = frozenset(offer.tools or ())
    has_reply = any(key in _REPLY_KEYS and has_text(value) for key, value in fields.values())
    reply = [] if others else _reply(fields, messages[-1][1])
    # An agent's output may be the whole conversation again.
    repeats = len(reply) > len(messages) and _texts_of(reply[0][1]) == _texts_of(messages[0][1])
    whole = reply if repeats else messages + reply
    conversations = [read_logged(conversation, record.where, names) for conversation in (whole, *others)]
    _refuse_other_calls(fields, [turn for turns in conversations for turn in turns], names, record.where)
    try:
        today = read_date(_taken(fields, ("today",)))
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None
    expected = expected_calls(record.cells.get(EXPECTED), record.where)
    ids = [value for key, value in fields.values() if key in ("id", "responseid")]
    ids += [message.get("id") for _, message in reply if isinstance(message, Mapping)]
    reply_ids = [key for key in ids if isinstance(key, str)]
    continues = _continued(fields, is_responses=request.key == "input")
    lines = []
    for turns in filter(None, conversations):
        is_unread = has_reply and turns[-1].role == "user" and expected is None
        lines.append(Line(record.where, turns, offer, tools or [], today, expected, is_unread, reply_ids, continues))
    return lines


def _continued(fields: Fields, is_responses: bool) -> str:
    for field in fields.values():
        match field:
            case ("previousresponseid", str(key)) | ("thread", {"previous_message_id": str(key)}):
                return key
            case ("conversation", str(key) | {"id": str(key)}) if is_responses:  # Elsewhere it is a logger's own.
                return key
    return ""


def _request_in(record: Record) -> _LoggedRequest | None:
    cells = record.cells
    for key, cell in cells.items():
        if name_key(key) == "messages" and isinstance(cell, str) and "".join(cell[:40].split()).startswith('[{"'):
            cells = {**cells, key: parse_json(cell, record.where)}
    if Columns().message_in(name for name in cells if name_key(name) != "messages"):
        cells = {key: cell for key, cell in cells.items() if name_key(key) != "history"}  # It belongs to a row.
    level: list[list[tuple[str, Mapping[str, Any]]]] = [[("", cells)]]
    for _ in range(_DEPTH):
        deeper = []
        for holders in level:
            path, holder = holders[-1]
            for key in sorted(holder, key=lambda key: name_key(key) != "messages"):
                if name_key(key) in _REPLY_KEYS:
                    continue
                value = decoded(holder[key])
                if key in ("input", "contents") and isinstance(value, str) and _has_api_reply(holders):
                    value = [{"role": "user", "content": value}]
                if conversations := _conversations_in(value, path + key):
                    return _LoggedRequest(holders, key, conversations)
                if isinstance(value, Mapping):
                    deeper.append([*holders, (f"{path}{key}.", value)])
        level = deeper
    return None


def _conversations_in(value: Any, path: str) -> list[Messages]:
    """In a list of messages, or in a list of such lists."""
    if not isinstance(value, list):
        return []
    if any(map(is_message, value)):
        return [[(f"{path}[{index}]", message) for index, message in enumerate(value)]]
    lists = {f"{path}[{index}]": item for index, item in enumerate(value) if isinstance(item, list)}
    return [found for inner, item in lists.items() for found in _conversations_in(item, inner)]


def _has_api_reply(holders: list[tuple[str, Mapping[str, Any]]]) -> bool:
    """Of the Responses API or of Gemini, which take plain text. A labelled row may have an `input` too."""
    replies = (decoded(holder.get(key)) for _, holder in holders for key in ("response", "output", "outputs"))
    messages = (decoded(message) for reply in replies for _, message in _messages_in(reply, "", {}))
    return any(is_message(message) and ("type" in message or "parts" in message) for message in messages)


def _other_fields(request: _LoggedRequest) -> Fields:
    """Groups of settings are opened."""
    used = {path.removesuffix(".") for path, _ in request.holders} | {request.holders[-1][0] + request.key}
    fields, holders = {}, list(request.holders)
    for path, holder in holders:
        for key, value in holder.items():
            if path + key in used or value is None or value == "":
                continue
            if name_key(key) in _SETTINGS and isinstance(value := decoded(value), Mapping):
                holders.append((f"{path}{key}.", value))
            elif key == "function" and value and _are_definitions(value):
                fields[path + key] = "tools", value
            else:
                fields[path + key] = name_key(key), value
    return fields


def _taken(fields: Fields, keys: tuple[str, ...]) -> Any:
    """The first value under one of these keys, by choice a list. A call that was made is no setting, so it stays."""
    paths = [path for path, (key, value) in fields.items() if key in keys and not _holds_arguments(decoded(value))]
    settings = [decoded(fields.pop(path)[1]) for path in paths]
    return max(settings, key=lambda value: (bool(value), isinstance(value, list)), default=None)


def _holds_arguments(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return is_call_shaped(first) and bool(first.keys() & {"arguments", "args"})


def _definitions(listed: Any, messages: Messages) -> list[Any] | None:
    if isinstance(listed, Mapping) and first_of(listed, GROUP_KEYS):
        listed = [listed]
    elif isinstance(listed, Mapping):  # The AI SDK keys them by name.
        listed = [{**tool, "name": name} for name, tool in listed.items() if isinstance(tool, Mapping)] or None
    if not isinstance(listed, list):
        return [message["content"] for _, message in messages if lists_tool(message)] or None
    return ungrouped(map(decoded, listed))


def _offer(tools: list[Any] | None, choice: Any) -> Offer:
    names = None if tools is None else tuple(dict.fromkeys(filter(None, map(name_in, tools))))
    if tools and not names and not all(isinstance(tool, Mapping) and "type" in tool for tool in tools):
        names = None  # A list in a form that is not known says nothing.
    mode, forced = choice, ""
    if isinstance(choice, Mapping):
        choice = choice["allowed_tools"] if isinstance(choice.get("allowed_tools"), Mapping) else choice
        mode = first_of(choice, ("mode", "type")) or next(iter(choice), "auto")
        forced = name_in(choice) or str(choice.get("toolName") or "")
        if isinstance(allowed := first_of(choice, ("tools", "allowedFunctionNames", "allowed_function_names")), list):
            names = tuple(map(name_in, allowed))
    plain = str(mode or "auto").lower()
    if plain == "none":
        return Offer(())
    if plain in ("required", "any"):
        return Offer(names, names[0] if names and len(names) == 1 else forced)
    return Offer(names, forced or ("" if plain in ("auto", "validated", "mode_unspecified") else str(mode)))


def _reply(fields: Fields, last: Any) -> Messages:
    """The messages that answer the request. Plain text counts only if nothing else answers it.

    In `fields`, the reply gives way to those of its own fields that were not read.
    """
    replies = {path: decoded(value) for path, (key, value) in fields.items() if key in _REPLY_KEYS}
    for path, value in replies.items():
        unread: Fields = {}
        if found := list(_messages_in(value, path, unread)):
            del fields[path]
            fields |= unread
            return [] if [message for _, message in found] == [decoded(last)] else found
    for path, value in replies.items():
        is_text = isinstance(value, str) and not _OBJECT_AS_TEXT.fullmatch(value)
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
    elif isinstance(value, Mapping):
        yield from _messages_under(value, path, unread)


def _messages_under(wrapper: Mapping[str, Any], path: str, unread: Fields) -> Iterator[tuple[str, Any]]:
    stop = first_of(wrapper, STOP_KEYS)
    if name_key(str(stop)) in _BROKEN_CALLS:  # The model wanted a tool, and it is not known which.
        return
    key = next((key for key in _REPLY_WRAPPERS if wrapper.get(key)), None)
    if key is None and is_message(wrapper.get("content")):
        key = "content"
    if key is not None:
        others = (name for name in wrapper if name != key and name_key(name) not in _SETTINGS)
        unread |= {f"{path}.{name}": (name_key(name), wrapper[name]) for name in others}
        for field, message in _messages_in(decoded(wrapper[key]), f"{path}.{key}", unread):
            yield field, {**message, "finish_reason": stop} if stop and isinstance(message, Mapping) else message
    elif wrapper.keys() & {"content", "tool_calls", "toolCalls"}:
        yield path, {"role": "assistant", **wrapper}


def _texts_of(message: Any) -> list[str]:
    return [part.text for part in read_message(message).parts]


def _are_definitions(value: Any) -> bool:
    return isinstance(value, list) and all("description" in unwrapped(tool) for tool in value)


def _is_offer(value: Any) -> bool:
    """Bare names could as well be those of the tools that ran."""
    return isinstance(value, list) and all(isinstance(tool, Mapping) for tool in value) and not _holds_arguments(value)


def _refuse_other_calls(fields: Fields, turns: list[Turn], offered: frozenset[str], where: str) -> None:
    """An item that names a call which was read is taken for a copy of it."""
    called = {call.name for turn in turns for call in turn.calls}
    for path, (key, value) in fields.items():
        value = decoded(value)
        if _NOT_WHAT_HAPPENED.search(key) or _EARLIER.fullmatch(key) or _are_definitions(value):
            continue
        if key in _TOOL_KEYS and _is_offer(value):  # A reply may repeat it.
            continue
        if isinstance(value, str) and offered and not any(name_key(name) in name_key(value) for name in offered):
            continue  # Such as a logger's `function` or `action`.
        if isinstance(value, Mapping):  # Metadata often repeats the offer.
            value = {name: item for name, item in value.items() if name_key(name) not in (*_TOOL_KEYS, *_SETTINGS)}
        names = () if isinstance(value, str) or _ABOUT_THE_LINE.search(key) else offered
        items = {f"{path}[{at}]": item for at, item in enumerate(value)} if isinstance(value, list) else {path: value}
        for field, item in items.items():
            if found := next(possible_calls(key, item, field, names), None):
                text = json.dumps(item, default=str, ensure_ascii=False)
                if not any(name in text for name in called):
                    raise refusal(f"{where}, {found}", "this could hold a call that is not among the messages")
