"""What a wire format must provide."""

import json
import math
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from nlt_dspy.conversation.turns import Turn, turns_of_request, write_call
from nlt_dspy.errors import InputError, ModelError, NltError
from nlt_dspy.gateway.bill import Tokens, compact
from nlt_dspy.gateway.dialects.rounds import Json, Rounds
from nlt_dspy.lm import faults
from nlt_dspy.lm.sending import Usage
from nlt_dspy.tools.choice import ToolChoice
from nlt_dspy.tools.tool import Call

# OpenAI's, which servers that copy its API often copy. Source: https://github.com/zed-industries/zed/issues/32946
TOOL_LIMIT = 128
MALFORMED = (400, 422)  # Statuses for a request that might be taken in another form.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # JSON of an unforeseen shape.


class SilenceError(ModelError):
    """The upstream sent nothing for too long."""


ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Clients retry a 502, and know these by their status and code.
_FAILURES: dict[type[Exception], tuple[int, str | None]] = {
    InputError: (400, None),
    faults.ContextError: (400, "context_length_exceeded"),
    faults.FilteredError: (400, "content_filter"),
    faults.RateLimitError: (429, "rate_limit_exceeded"),
    faults.QuotaError: (429, "insufficient_quota"),
    SilenceError: (504, None),
}
# A picture or a file in base64 costs about as many tokens as this much text, whatever its size.
_FILE_CHARS = 4000
_ENCODED = re.compile(rf'([",][A-Za-z0-9+/]{{{_FILE_CHARS}}})[A-Za-z0-9+/=]*')
_MARK = "cache_control"


class Completion:
    """A reply that is written here: calls, or else text. Its fields are final after `pieces()`."""

    def __init__(self, usage: Usage, calls: list[Call]) -> None:
        self.id, self.created, self.usage = uuid.uuid4().hex[:24], int(time.time()), usage
        self.calls = [write_call(f"call_{uuid.uuid4().hex[:24]}", call) for call in calls]
        self.text, self.cut = "", False
        self.stopped_at: str | None = None  # The request's stop sequence that ended the text.
        self._rest: AsyncIterator[str] | None = None

    async def start(self, pieces: AsyncIterator[str]) -> None:
        """Wait for the first piece, so that an early failure still gets its HTTP status."""
        self.text, self._rest = await anext(pieces), pieces

    async def pieces(self) -> AsyncIterator[str]:
        if self._rest:
            yield self.text
            async for piece in self._rest:
                self.text += piece
                yield piece


class Dialect(ABC):
    """One request in a wire format, and its reply. The defaults are what OpenAI's two APIs have in common."""

    route: str
    title: str
    rounds: type[Rounds]
    messages_key, tools_key, system_key = "messages", "tools", "instructions"
    end_of_stream = ""
    most_tools = TOOL_LIMIT
    generates = True  # False for a request that only asks for a count of its tokens.
    amended = False  # Whether `body` must go on in place of what the client sent, even with all its tools.
    can_hide_a_search = True  # Whether the gateway could answer one and ask again, without the client seeing it.
    stored_keys: tuple[str, ...] = ()  # With one of these, the upstream keeps the conversation.

    def __init__(self, data: bytes) -> None:
        try:
            self.body = json.loads(data)
            self.model, self.tool_choice = str(self.body.get("model") or "nlt"), self.body.get("tool_choice")
        except (ValueError, RecursionError, AttributeError):
            raise InputError("The body is no JSON object. Send a request in this route's form.") from None
        self.messages: Any = self.body.get(self.messages_key)
        self.parallel = self.body.get("parallel_tool_calls") is not False

    @cached_property
    def tools(self) -> list[Any]:
        """Every tool of the request, in one flat list. A plan speaks of places in it."""
        return listed_in(self.body, self.tools_key)

    @cached_property
    def choice(self) -> ToolChoice:
        return ToolChoice.of(self.tool_choice)

    @property
    def defers_itself(self) -> bool:
        """Whether the client has its own way to load tools, which a plan would disturb."""
        return any(tool.get("defer_loading") or tool.get("type") == "tool_search" for tool in objects_in(self.tools))

    def defers_at(self, host: str) -> bool:
        """Whether that upstream is known to have deferred tools for this model. Others serve the same routes."""
        return False

    @cached_property
    def turns(self) -> list[Turn]:
        """Raises InputError if the request does not hold its whole conversation."""
        if key := next(filter(self.body.get, self.stored_keys), None):
            raise InputError(f"{key}: this server keeps no conversations. Send the whole of it as {self.messages_key}.")
        return self.turns_in(self.messages)

    def turns_in(self, messages: Any) -> list[Turn]:
        return turns_of_request(messages)

    @property
    def system(self) -> str:
        told = [message for message in objects_in(self.messages) if message.get("role") in ("system", "developer")]
        told = [message | {"role": "user"} for message in [{"content": self.body.get(self.system_key)}, *told]]
        return "\n\n".join(turn.content for turn in turns_of_request(told) if turn.content)

    @property
    @abstractmethod
    def answer_format(self) -> Json:
        """The `type` and `schema` that the request asks of the answer, if any."""

    @abstractmethod
    def write_tool(self, definition: Json) -> Json:
        """A function's name, description and parameters as one of this format's tools."""

    def with_tools(self, places: Sequence[int], search: Json | None = None, found: Sequence[int] = ()) -> Json:
        """The body with only these tools. What a search found comes last, so that the prefix before it holds."""
        tools = [self.tools[place] for place in places] + ([self.write_tool(search)] if search else [])
        tools += [self.tools[place] for place in found]
        return self.body | {self.tools_key: self._marked(tools, {*places, *found})}

    def with_deferred(self, held: Sequence[int]) -> Json:
        """The body with these tools left to the upstream's own search. Only for where `defers_at` holds."""
        raise NotImplementedError

    def undeferred(self, part: Json) -> Json:
        """The reply to that body, or one of its events, without what would mislead a client that deferred nothing."""
        return part

    def mended(self, body: Json, headers: Mapping[str, str], error: str) -> tuple[Json, dict[str, str]] | None:
        """A body and further headers, if an earlier plan may have caused this refusal, and there is a way past it."""
        return None

    def _marked(self, tools: list[Any], loaded: set[int]) -> list[Any]:
        """A cache mark covers all before it. So the last tool takes that of a tool that is gone, or that was last."""
        for place, tool in reversed(list(enumerate(self.tools))):
            if isinstance(tool, dict) and tool.get(_MARK) and (place not in loaded or tool is self.tools[-1]):
                tools = [without(other, _MARK) if other is tool else other for other in tools]
                return [*tools[:-1], {_MARK: tool[_MARK]} | tools[-1]]
        return tools

    def continued(self, body: Json, messages: list[Json]) -> Json:
        """That body with further messages."""
        given = body.get(self.messages_key) or []
        before = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return body | {self.messages_key: [*before, *messages]}

    def blocks(self, body: Json) -> list[str]:
        """A body's prompt, in the order in which a provider caches it."""
        parts = [body.get(self.tools_key), body.get(self.system_key), *self.continued(body, [])[self.messages_key]]
        return [self.model, *map(_billed, parts)]

    def read_usage(self, reply: Rounds) -> list[Tokens]:
        """The input that the upstream reports for each pass of its model."""
        usage = reply.usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        total, cached = usage.get("prompt_tokens") or usage.get("input_tokens"), details.get("cached_tokens")
        return [Tokens(float(total), cached and float(cached))] if total else []

    @abstractmethod
    def write_reply(self, completion: Completion) -> Json:
        """The reply's body, with its usage."""

    @abstractmethod
    def write_events(self, completion: Completion) -> AsyncIterator[Json]:
        """The same as a stream's events."""

    async def write_stream(self, completion: Completion) -> AsyncIterator[str]:
        try:
            async for event in self.write_events(completion):
                yield self.write_event(event)
        except NltError as error:
            yield self.write_error_event(self.failure(error)[0])
        yield self.end_of_stream

    @staticmethod
    def write_event(event: Json) -> str:
        """As a server-sent event. One that has a `type` is named after it."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    def write_error_event(self, body: Json) -> str:
        """An error's body, for a stream that has already begun."""
        said = {key: body["error"].get(key) for key in ("message", "code", "param")}
        return self.write_event({"type": "error", **said, **body})

    @classmethod
    def read_error(cls, status: int, data: bytes) -> Json:
        """An upstream's error, in this format's shape."""
        with suppress(*UNREADABLE):
            if isinstance((body := json.loads(data))["error"], dict):
                return body
        return cls.write_error(status, f"The upstream answered {status}: {data[:500].decode(errors='replace')}")

    @staticmethod
    def write_error(status: int, text: str, code: str | None = None) -> Json:
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": text, "type": kind, "param": None, "code": code}}

    @classmethod
    def failure(cls, error: Exception) -> tuple[Json, int, dict[str, str]]:
        """A reply's body, status and headers."""
        status, code = next((answer for kind, answer in _FAILURES.items() if isinstance(error, kind)), (502, None))
        headers = {"x-should-retry": "false"} if isinstance(error, faults.QuotaError) else {}
        if isinstance(error, faults.RateLimitError):
            headers["retry-after"] = str(math.ceil(error.seconds or 1))
        return cls.write_error(status, str(error), code), status, headers


def _billed(message: Any) -> str:
    """Without its cache marks: a client moves them to the newest message, and that loses no cache."""
    if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
        message = message | {"content": [without(part, _MARK) if isinstance(part, dict) else part for part in parts]}
    text = compact(message)
    return _ENCODED.sub(r"\1", text) if len(text) > _FILE_CHARS else text


def listed_in(fields: Json, key: str) -> list[Any]:
    if not isinstance(items := fields.get(key) or [], list):
        raise InputError(f"{key}: should be a list.")
    return items


def objects_in(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}
