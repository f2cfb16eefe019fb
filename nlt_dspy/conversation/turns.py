"""The turns of a conversation, from a history or a request, and back as messages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from nlt_dspy import limits
from nlt_dspy.conversation.hearing import heard, is_caption, may_be_notes, untagged
from nlt_dspy.conversation.messages import Message, Part, read_message
from nlt_dspy.errors import InputError
from nlt_dspy.tokenizer import encodable
from nlt_dspy.tools.tool import Call

Role = Literal["user", "assistant", "tool"]
ATTACHMENT = "[attachment]"  # Stands for a user turn that has no text.
_RELAYED = "\n[sent with this result] "
_HEARD_RESULT_CHARS = 20_000
_COMPACTED = ("content", "provider_details")


class Turn(NamedTuple):
    """Something said, calls made by the assistant, or one call's result."""

    role: Role
    content: str
    calls: tuple[Call, ...] = ()
    ids: tuple[str, ...] = ()  # Of its calls or, for a result, of the call that it answers.
    tool: str = ""  # Whose result it is.


def read_turns(history: Any) -> tuple[Turn, ...]:
    if isinstance(history, Mapping) and "messages" in history:  # An answer, a request, or a line of a chat log.
        history = history["messages"]
    elif hasattr(history, "messages"):
        history = [message for entry in history.messages for message in _from_fields(entry)]
    if not isinstance(history := history or (), list | tuple):
        raise InputError('history must be a list such as [{"role": "user", "content": "Hi"}].')
    limits.at_most(len(history), limits.HISTORY_TURNS, "Turns in the history", "Send only the latest.")
    turns = tuple(turns_in(history, "history"))
    size = sum(len(turn.content) for turn in turns if turn.role != "tool")
    limits.at_most(size, limits.HISTORY_CHARS, "Characters in the history", "Send only the latest turns.")
    return turns


def turns_in(messages: Sequence[Any], where: str) -> Iterator[Turn]:
    """With each result named after its call. A user turn that only relays a result's picture, or a harness's notes on
    it, is joined to that result."""
    called, turns, relayed = dict[str, Call](), list[Turn](), dict[int, list[str]]()
    for number, message in enumerate(messages, 1):
        for turn, attached in [(message, False)] if isinstance(message, Turn) else _turns_of(message, where, number):
            if turn.calls:
                called.update(zip(turn.ids, turn.calls, strict=False))
            if turn.role == "tool":
                call = None if turn.tool else called.get(turn.ids[0])
                turns.append(Turn("tool", turn.content, (), turn.ids, call.name) if call else turn)
            elif not turns or not _relays(turn, attached, turns[-1]):
                turns.append(turn)
            elif text := turn.content.removeprefix(ATTACHMENT).strip():
                relayed.setdefault(len(turns) - 1, []).append(text)
    for index, turn in enumerate(turns):
        yield turn._replace(content=_RELAYED.join([turn.content, *relayed[index]])) if index in relayed else turn


def _relays(turn: Turn, attached: bool, before: Turn) -> bool:
    if turn.role != "user" or before.role != "tool":
        return False
    if attached or turn.content == ATTACHMENT:
        return is_caption(turn.content.removeprefix(ATTACHMENT))
    return may_be_notes(turn.content)


def heard_turns(turns: Sequence[Turn]) -> list[Turn]:
    """As the screen weighs them: without a harness's notes, be they in a turn or a turn of their own."""
    found = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "user":
            texts = [turn.content for turn in run]
            spoken = [text for text in texts if not may_be_notes(text)] or ["\n".join(texts)]
            run = [Turn("user", heard(text)) for text in spoken]
        elif role == "tool":
            run = [_without_notes(turn) for turn in run]
        found += run
    return found


def _without_notes(result: Turn) -> Turn:
    text = untagged(result.content[:_HEARD_RESULT_CHARS].partition(_RELAYED)[0])
    return result if text == result.content else result._replace(content=text)


def turns_of_request(messages: Any) -> list[Turn]:
    """Of a request to a provider, which may hold kinds of item that say nothing here. Raises InputError if it does not
    hold the whole conversation as text."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(messages, list | tuple):
        raise InputError("messages: should be a list of messages.")
    kept = []
    for given in messages:
        message = read_message(given)
        if not message.role and isinstance(given, Mapping):
            if (given.get("role") or given.get("type", "item_reference")) == "item_reference":
                raise InputError("input: it refers to an item that is stored elsewhere. Send the whole conversation.")
            message = Message("system", [])
        for part in message.parts[:]:
            # Anthropic's compaction has no content if it failed, and then replaces nothing.
            if part.type == "compaction" and (part.fields is given or any(map(part.fields.get, _COMPACTED))):
                raise InputError(
                    "messages: a compaction stands for turns that are not here. Send the whole conversation."
                )
            if part.type.startswith("mcp"):  # The provider calls these itself, and they are none of the request's.
                message.parts.remove(part)
        kept.append(message)
    return list(turns_in(kept, "messages"))


def holds_attachment(messages: Any) -> bool:
    """Whether these messages, or a tool's result in them, have a picture, a sound or a file."""
    parts = [part for message in messages for part in read_message(message).parts] if isinstance(messages, list) else []
    results = [part.fields.get("content", part.fields.get("output")) for part in parts if part.kind == "result"]
    parts += read_message({"role": "user", "content": [items for items in results if isinstance(items, list)]}).parts
    return any(part.kind == "attachment" for part in parts)


def write_turns(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """As OpenAI's chat messages."""
    messages = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if turn.role == "tool":
            message |= {"tool_call_id": turn.ids[0]} | ({"name": turn.tool} if turn.tool else {})
        elif turn.calls:
            message["tool_calls"] = [write_call(*pair) for pair in zip(turn.ids, turn.calls, strict=True)]
        messages.append(message)
    return messages


def write_call(key: str, call: Call) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
    return {"id": key, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _from_fields(entry: Mapping[str, Any]) -> list[Any]:
    """A `dspy.History` entry holds a signature's fields: its input first, and its output last."""
    texts = [value for value in entry.values() if isinstance(value, str)]
    if "role" in entry or not texts:
        return [entry]
    return [{"role": "user", "content": texts[0]}, *({"role": "assistant", "content": text} for text in texts[1:][-1:])]


def _turns_of(given: Any, where: str, number: int) -> list[tuple[Turn, bool]]:
    """Each with whether it came with a picture or a file. An assistant's parts share a turn until a result comes
    between them, and a user's words follow the results that they came with."""
    role, parts, _ = given if isinstance(given, Message) else read_message(given)
    found, run, is_known = list[tuple[Turn, bool]](), list[Part](), bool(role)
    for part in parts:
        if part.kind == "result":
            if run and role != "user":
                found, run = found + _said(role, run), []
            found.append((Turn("tool", encodable(part.text), (), (part.id,), part.call.name), False))
        else:
            run.append(part)
            is_known &= part.kind != "unknown" or bool(part.type)  # Providers add types all the time.
    if not is_known:
        raise InputError(f'{where}, turn {number}: write it as {{"role": "user" or "assistant", "content": TEXT}}.')
    return found + _said(role, run) if run else found


def _said(role: str, parts: list[Part]) -> list[tuple[Turn, bool]]:
    texts, calls, ids, attached = [], [], [], False
    for part in parts:
        if part.kind == "text":
            texts.append(part.text)
        elif part.kind == "call" and part.call.name:
            calls.append(part.call)
            ids.append(part.id)
        elif part.kind == "attachment":
            attached = role == "user"
    text = encodable("\n".join(texts))
    if attached and not heard(text).strip():
        text = f"{ATTACHMENT}\n{text}".strip()
    turn = Turn("user" if role == "user" else "assistant", text, tuple(calls), tuple(ids))
    return [(turn, attached)] if calls or text.strip() else []
