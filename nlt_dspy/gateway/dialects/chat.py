"""OpenAI's Chat Completions API."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from nlt_dspy.gateway.bill import compact
from nlt_dspy.gateway.dialects.base import UNREADABLE, Completion, Dialect, without
from nlt_dspy.gateway.dialects.rounds import Json, Rounds

_CALLING = ("tool_calls", "function_call")  # Both a message's fields and reasons to finish. The second is the old one.
# Gemini signs its thinking here, on a reply's first call, and wants that back. Source, also for its calls with no
# index: https://github.com/open-webui/computer/issues/224
_SIGNATURE = "extra_content"
_JOINED = {"content": str, "reasoning_content": str, "reasoning": str, "reasoning_details": list}
_BETWEEN_ROUNDS = "\n\n"


class _Message:
    """An assistant's message, put together from a stream's deltas."""

    def __init__(self) -> None:
        self.calls: list[Json] = []
        self.whole: Json = {"role": "assistant", "content": None, "tool_calls": self.calls}
        self._at_index: dict[Any, int] = {}

    def add(self, delta: Json) -> list[tuple[int, Json]]:
        """Returns the delta's parts of calls, each with its call's place in `calls`."""
        for key, kind in _JOINED.items():
            if isinstance(delta.get(key), kind):
                self.whole[key] = (self.whole.get(key) or kind()) + delta[key]
        old = [{"index": 0, "function": delta["function_call"]}] if delta.get("function_call") else []
        return [(self._add_part(part), part) for part in delta.get("tool_calls") or old]

    def _add_part(self, part: Json) -> int:
        kind = "custom" if part.get("custom") else "function"
        given, place = part.get(kind) or {}, self._at_index.get(part.get("index"))
        if place is None or self._starts_a_call(part, given, self.calls[place]):
            place = self._at_index[part.get("index")] = len(self.calls)
            self.calls.append({"id": "", "type": kind, kind: {"name": ""}})
        call = self.calls[place]
        call |= {key: value for key, value in without(part, "index", kind).items() if value}
        so_far, text = call[call["type"]], "input" if kind == "custom" else "arguments"
        piece = given.get(text) or ""
        so_far["name"] = so_far["name"] or given.get("name") or ""
        so_far[text] = so_far.get(text, "") + (piece if isinstance(piece, str) else compact(piece))
        return place

    @staticmethod
    def _starts_a_call(part: Json, given: Json, latest: Json) -> bool:
        """Gemini gives its calls no index, or all the same one, and at times no id."""
        if not given.get("name") or not _name(latest):
            return False
        return part["id"] != latest["id"] if part.get("id") else part.get("index") is None


class ChatRounds(Rounds):
    call_types = ("function", "custom")
    _said = ""  # In earlier rounds.

    def begin(self, last: bool) -> None:
        super().begin(last)
        self._message, self._spoke = _Message(), False
        self.items = self._message.calls

    def whole(self, reply: Json) -> Json:
        self.count(reply.get("usage"))
        choice = reply["choices"][0]
        calls = choice["message"].get("tool_calls") or []
        numbered = [call | {"index": index} for index, call in enumerate(calls)]
        message = self._visible(choice["message"] | {"tool_calls": numbered})
        self._message.whole["content"] = message.get("content")  # It may be a list of parts.
        reason = self._finish(choice.get("finish_reason") or "stop")
        if self.number == 1 and not self.searches:
            return reply
        if self._said and not self.structured:
            message["content"] = _BETWEEN_ROUNDS.join(filter(None, [self._said, message.get("content")]))
        self._said = message.get("content") or ""
        if "tool_calls" in message:
            message["tool_calls"] = [without(call, "index") for call in message["tool_calls"]]
        return self._with_usage(reply | {"choices": [choice | {"message": message, "finish_reason": reason}]})

    def passed(self, event: Json) -> list[Json]:
        self.count(event.get("usage"))
        self._id = self._id or event.get("id")
        event = event | ({"id": self._id} if event.get("id") else {})
        if not event.get("choices") or event["choices"][0].get("index"):
            return [] if self.goes_on and "error" not in event else [self._with_usage(event)]
        choice = event["choices"][0]
        delta = self._visible(choice.get("delta") or {})
        if self.number > 1:
            delta.pop("role", None)  # Clients join a field's pieces.
        if isinstance(text := delta.get("content"), str) and text:
            delta["content"] = _BETWEEN_ROUNDS + text if self._said and not self._spoke else text
            self._said, self._spoke = text, True
        reason = choice.get("finish_reason") and self._finish(choice["finish_reason"])
        event = event | {"choices": [choice | {"delta": delta, "finish_reason": reason}]}
        return [without(event, "usage") if self.goes_on else self._with_usage(event)]

    def exchange(self, results: list[str]) -> list[Json]:
        message = self._message.whole
        if _is_old(self.request):
            called = without(message, "tool_calls") | {"function_call": message["tool_calls"][0]["function"]}
            return [called, {"role": "function", "name": self.search_name, "content": results[0]}]
        for index, call in enumerate(message["tool_calls"]):
            call["id"] = call["id"] or f"search_{self.number}_{index}"
        answered = zip(message["tool_calls"], results, strict=True)
        return [message, *({"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in answered)]

    def _visible(self, delta: Json) -> Json:
        """A delta or a message without its searches."""
        parts = []
        for place, part in self._message.add(delta):
            call = self.items[place]
            if place in self._shown:
                parts.append(part | {"index": self._shown[place]})
            elif _name(call) not in ("", self.search_name):
                first = self.items[0]
                signed = {_SIGNATURE: first[_SIGNATURE]} if _SIGNATURE in first and not self._shown else {}
                self._shown[place] = len(self._shown)
                parts.append(signed | call | {"index": self._shown[place], call["type"]: dict(call[call["type"]])})
        if parts and delta.get("function_call"):
            return without(delta, *_CALLING) | {"function_call": parts[0]["function"]}
        return without(delta, *_CALLING) | ({"tool_calls": parts} if parts else {})

    def _finish(self, reason: str) -> str | None:
        self._end([self._message.whole], is_complete=reason in ("stop", *_CALLING))
        if self.goes_on:
            return None
        return "stop" if reason in _CALLING and not self._shown else reason

    def _with_usage(self, reply: Json) -> Json:
        return reply | {"usage": self.usage} if reply.get("usage") else reply


class ChatDialect(Dialect):
    route = "/v1/chat/completions"
    title = "OpenAI's Chat Completions"
    rounds = ChatRounds
    end_of_stream = "data: [DONE]\n\n"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.can_hide_a_search = self.body.get("n") in (None, 1)
        if _is_old(self.body):
            self.tools_key, self.tool_choice, self.parallel = "functions", self.body.get("function_call"), False

    def write_tool(self, definition: Json) -> Json:
        return definition if _is_old(self.body) else {"type": "function", "function": definition}

    @property
    def answer_format(self) -> Json:
        asked = self.body.get("response_format") or {}
        return asked | asked.get("json_schema", {})

    def write_reply(self, completion: Completion) -> Json:
        usage, called = completion.usage, {"tool_calls": completion.calls} if completion.calls else {}
        if called and _is_old(self.body):
            called = {"function_call": completion.calls[0]["function"]}
        message = {"role": "assistant", "content": completion.text or None, **called}
        reason = next(iter(called), "length" if completion.cut else "stop")
        return {
            "id": f"chatcmpl-{completion.id}",
            "object": "chat.completion",
            "created": completion.created,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            },
        }

    async def write_events(self, completion: Completion) -> AsyncIterator[Json]:
        head = without(self.write_reply(completion), "usage") | {"object": "chat.completion.chunk"}

        def chunk(delta: Json, finish_reason: str | None = None) -> Json:
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

        yield chunk({"role": "assistant", "content": None if completion.calls else ""})
        async for piece in completion.pieces():
            yield chunk({"content": piece})
        for index, call in enumerate(completion.calls):
            old = {"function_call": call["function"]}
            yield chunk(old if _is_old(self.body) else {"tool_calls": [{"index": index, **call}]})
        reply = self.write_reply(completion)
        yield chunk({}, reply["choices"][0]["finish_reason"])
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield head | {"choices": [], "usage": reply["usage"]}

    def write_error_event(self, body: Json) -> str:
        return self.write_event(body)


def unwrapped(error: bytes) -> bytes:
    """Gemini wraps its error in an array, where OpenAI's client finds no message. Any other stays as it is."""
    with suppress(*UNREADABLE):
        match json.loads(error):
            case [{"error": dict()} as inner]:
                return json.dumps(inner).encode()
    return error


def _is_old(request: Json) -> bool:
    """Whether it gives `functions`, which came before `tools`."""
    return bool(request.get("functions")) and not request.get("tools")


def _name(call: Json) -> str:
    return call[call["type"]]["name"]
