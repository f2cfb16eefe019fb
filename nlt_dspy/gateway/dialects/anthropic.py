"""Anthropic's Messages API."""

import json
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from nlt_dspy.conversation.turns import Turn, turns_of_request
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.bill import CHARS_A_TOKEN, Tokens, turn_tokens
from nlt_dspy.gateway.dialects.base import Completion, Dialect, compact, without
from nlt_dspy.gateway.dialects.rounds import Json, Rounds, Search

SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_MODEL = re.compile(r"claude-[a-z]+-(\d+)(?:[-.](\d\d?)(?!\d))?")  # Also within a cloud's or a router's name for it.
_STALE_THINKING = b"The block is bound to a different conversation"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def has_deferred_tools(host: str, model: str) -> bool:
    """Other servers speak this API without them.

    Source: https://platform.claude.com/docs/en/agents-and-tools/tool-use/tool-search-tool
    """
    return host == "api.anthropic.com" and _version(model) >= (4, 5)


def signs_thinking(model: str) -> bool:
    """Such a model refuses a conversation once its loaded tools or an earlier message have changed, in any API.

    Source: https://platform.claude.com/docs/build-with-claude/preserved-thinking
    """
    return _version(model) >= (5, 1)


@lru_cache(maxsize=64)
def warn_of_signing(model: str) -> None:
    """Once for each model."""
    text = "%r signs its thinking, and its server cannot defer tools. So it gets them all, even with --top."
    logging.getLogger(__name__).warning(text, model)


def _version(model: str) -> tuple[int, ...]:
    return tuple(map(int, found.groups("0"))) if (found := _MODEL.search(model)) else ()


class _Content:
    """A message's blocks, put together from a stream's events."""

    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def add(self, event: Json) -> None:
        if event.get("type") == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif event.get("type") == "content_block_delta":
            for key, piece in without(event["delta"], "type").items():
                if isinstance(piece, str):
                    self._pieces.setdefault((event["index"], key), []).append(piece)

    def blocks(self) -> list[Json]:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, key), pieces in self._pieces.items():
            if key != "partial_json":
                blocks[index][key] = (blocks[index].get(key) or "") + "".join(pieces)
                continue
            with suppress(ValueError):  # A call with no arguments, or one that was cut off.
                blocks[index]["input"] = json.loads("".join(pieces))
        return list(blocks.values())


class AnthropicRounds(Rounds):
    def __init__(self, request: Json, search_name: str, structured: bool) -> None:
        super().__init__(request, search_name, structured)
        self._earlier: list[Json] = []
        self._indexes = count()

    def begin(self, last: bool) -> None:
        super().begin(last)
        self._content = _Content()
        self._blocks: list[Json] = []
        self._shown: dict[int, int] = {}

    @property
    def searches(self) -> list[Search]:
        return [Search.of(block.get("id"), block.get("input")) for block in self._blocks if self._is_search(block)]

    def whole(self, reply: Json) -> Json:
        self.count(reply.get("usage"))
        reason = self._stop(reply["content"], reply.get("stop_reason"))
        content = self._earlier + [block for block in self._blocks if not self._is_search(block)]
        self._earlier = [] if self.structured else content
        return reply | {"content": content, "stop_reason": reason, "usage": (reply.get("usage") or {}) | self.usage}

    def passed(self, event: Json) -> list[Json]:
        self._content.add(event)
        kind = event.get("type")
        if kind == "message_start":
            self.count(event["message"].get("usage"))
            return [event] if self.number == 1 else []
        if kind == "content_block_start" and not self._is_search(event["content_block"]):
            self._shown[event["index"]] = next(self._indexes)
        if "index" in event:
            return [event | {"index": self._shown[event["index"]]}] if event["index"] in self._shown else []
        if kind == "message_delta":
            self.count(event.get("usage"))
            reason = self._stop(self._content.blocks(), event["delta"].get("stop_reason"))
            event = event | {"delta": event["delta"] | {"stop_reason": reason}}
            # Its counts are totals, which replace those of `message_start`.
            event |= {"usage": self.usage} if self.number > 1 else {}
        return [] if self.goes_on and kind in ("message_delta", "message_stop") else [event]

    def exchange(self, results: list[str]) -> list[Json]:
        said = [block for block in self._blocks if block.get("type") != "text" or block["text"].strip()]
        answered = zip(self.searches, results, strict=True)
        answers = [{"type": "tool_result", "tool_use_id": search.id, "content": text} for search, text in answered]
        return [{"role": "assistant", "content": said}, {"role": "user", "content": answers}]

    def _is_search(self, block: Json) -> bool:
        return block.get("type") == "tool_use" and block.get("name") == self.search_name

    def _stop(self, blocks: list[Json], reason: str | None) -> str | None:
        self._blocks = blocks
        has_calls = any(block.get("type") == "tool_use" and not self._is_search(block) for block in blocks)
        self.end(complete=reason in ("tool_use", "end_turn"), has_calls=has_calls)
        return "end_turn" if reason == "tool_use" and not has_calls else reason


class AnthropicDialect(Dialect):
    route = "/v1/messages"
    title = "Anthropic's Messages"
    rounds = AnthropicRounds
    messages_key = "messages"
    max_tokens_key = "max_tokens"
    stop_key = "stop_sequences"
    most_tools = None

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._searches = 0  # The provider's own, in the reply so far.
        if isinstance(choice := self.tool_choice, dict):
            self.parallel = not choice.get("disable_parallel_tool_use")
            if choice.get("type") != "tool":
                self.tool_choice = "required" if choice.get("type") == "any" else choice.get("type")

    def _takes_free_text(self, tool: Any) -> bool:
        return False  # Here `custom` is the type of any tool with a schema.

    @property
    def system(self) -> str:
        told = turns_of_request([{"role": "user", "content": self.body.get("system")}])
        return "\n\n".join(filter(None, [*(turn.content for turn in told), super().system]))

    @property
    def answer_format(self) -> Json:
        return (self.body.get("output_config") or {}).get("format") or self.body.get("output_format") or {}

    @property
    def defers_itself(self) -> bool:
        """pydantic-ai marks a tool as deferred once the provider's search has found it, even a search that we added."""
        blocks = [block for message in _objects(self.messages) for block in _objects(message.get("content"))]
        results = (block["content"] for block in blocks if block.get("type") == "tool_search_tool_result")
        found = {reference["tool_name"] for result in results for reference in result.get("tool_references", ())}
        return any(block.get("type") in _TOOL_CHANGES for block in blocks) or any(
            str(tool.get("type")).startswith("tool_search") or (tool.get("defer_loading") and tool["name"] not in found)
            for tool in _objects(self.tools)
        )

    @cached_property
    def turns(self) -> list[Turn]:
        if "previous_message_id" in (self.body.get("thread") or ()):
            raise InputError("thread: this server keeps no conversations. Send the whole of it as messages.")
        return turns_of_request(self.messages)

    @property
    def is_sent_whole_again(self) -> bool:
        """A `thread` is kept on the server. Source: `thread` in the SDK's types/beta/message_create_params.py"""
        return not self.body.get("thread")

    @property
    def can_hide_a_search(self) -> bool:
        return self.is_sent_whole_again  # A thread would keep the search, and a message is continued only once.

    def defers_at(self, host: str) -> bool:
        return has_deferred_tools(host, str(self.model))

    def write_tool(self, definition: Json) -> Json:
        return without(definition, "parameters") | {"input_schema": definition["parameters"]}

    def with_deferred(self, held: Sequence[int]) -> Json:
        """A deferred tool is no part of the cached prefix, and may carry no mark."""
        loaded = set(range(len(self.tools))) - set(held)
        tools = [
            tool if place in loaded else without(tool, "cache_control") | {"defer_loading": True}
            for place, tool in enumerate(self.tools)
        ]
        return self.body | {"tools": self._marked([*tools, SEARCH_TOOL], loaded)}

    def undeferred(self, part: Json) -> Json:
        """Clients take the input for the size of the context, so they get that of the last pass alone."""
        self._searches += _searches_in(part)
        if not (self._searches and part.get("usage")):
            return part
        return part | {"usage": without(part["usage"], "cache_creation") | _passes(part["usage"], self._searches)[-1]}

    def mended(self, body: Json, headers: Mapping[str, str], error: bytes) -> tuple[Json, dict[str, str]] | None:
        """Has stale thinking dropped, unless the client chose otherwise. Only adaptive thinking takes that setting.

        Source: the SDK's types/beta/beta_thinking_block_binding_param.py, and pydantic-ai's _thinking_binding.py
        """
        if _STALE_THINKING not in error:
            return None
        given = body.get("thinking") or {}
        if "block_binding" in given or given.get("type", "adaptive") != "adaptive":
            return None
        thinking = {"type": "adaptive", **given, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        betas = ",".join(filter(None, [headers.get("anthropic-beta"), _BINDING_BETA]))
        return body | {"thinking": thinking}, {"anthropic-beta": betas}

    def read_reply(self, body: Json) -> list[Turn]:
        return turns_of_request([{"role": "assistant", "content": body["content"]}])

    def read_stream(self, events: list[Json]) -> list[Turn]:
        content = _Content()
        for event in events:
            content.add(event)
        finished = any(event.get("type") == "message_stop" for event in events)
        return self.read_reply({"content": content.blocks()}) if finished else []

    def read_usage(self, replies: list[Json]) -> list[Tokens]:
        """`input_tokens` leaves out what the cache read or wrote."""
        counts: Json = {}
        for reply in replies:
            given = (reply.get("message") or reply).get("usage") or {}
            counts |= {key: value for key, value in given.items() if value is not None}
        passes = filter(lambda each: any(each.values()), _passes(counts, sum(map(_searches_in, replies))))
        return [Tokens(sum(each.values()), each.get("cache_read_input_tokens")) for each in passes]

    def write_reply(self, completion: Completion) -> Json:
        usage, ending = completion.usage, "stop_sequence" if completion.stopped_at else "end_turn"
        return {
            "id": f"msg_{completion.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_tool_use(call) for call in completion.calls] or [{"type": "text", "text": completion.text}],
            "stop_reason": "tool_use" if completion.calls else "max_tokens" if completion.cut else ending,
            "stop_sequence": completion.stopped_at,
            "usage": {
                "input_tokens": max(usage.input_tokens - usage.cached_tokens, 0),
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.output_tokens,
            },
        }

    async def write_events(self, completion: Completion) -> AsyncIterator[Json]:
        def block_event(kind: str, index: int, **fields: Any) -> Json:
            return {"type": f"content_block_{kind}", "index": index, **fields}

        unwritten: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self.write_reply(completion) | unwritten}
        for index, call in enumerate(completion.calls):
            delta = {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}
            yield block_event("start", index, content_block=_tool_use(call) | {"input": {}})
            yield block_event("delta", index, delta=delta)
            yield block_event("stop", index)
        if not completion.calls:
            yield block_event("start", 0, content_block={"type": "text", "text": ""})
            async for piece in completion.pieces():
                yield block_event("delta", 0, delta={"type": "text_delta", "text": piece})
            yield block_event("stop", 0)
        reply = self.write_reply(completion)
        stop = {"stop_reason": reply["stop_reason"], "stop_sequence": reply["stop_sequence"]}
        yield {"type": "message_delta", "delta": stop, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    def write_error_event(self, body: Json) -> str:
        return self.write_event(body | {"type": "error"})

    @staticmethod
    def write_error(status: int, text: str, code: str | None = None) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        if code == "context_length_exceeded":  # There are no codes here: clients know an overflow by these words.
            text = f"prompt is too long: {text}"
        return {"type": "error", "error": {"type": kind, "message": text}}


class TokenCountDialect(AnthropicDialect):
    """An upstream counts the request as the gateway would send it. With no upstream, the count is an estimate."""

    route = "/v1/messages/count_tokens"
    title = "Anthropic's count of a request's tokens"
    generates = False

    def write_reply(self, completion: Completion) -> Json:
        fixed = (len(self.system) + len(compact(self.tools))) / CHARS_A_TOKEN
        return {"input_tokens": 1 + int(fixed + sum(map(turn_tokens, self.turns)))}


def _searches_in(part: Json) -> int:
    blocks = _objects(part.get("content") or [part.get("content_block")])
    return sum(block.get("type") == "tool_search_tool_result" for block in blocks)


def _passes(usage: Json, searches: int) -> list[Json]:
    """The input of each pass of the model. Usage sums them, and only the beta API lists them, so else they are even.

    Source: `iterations` in the SDK's types/beta/beta_usage.py
    """
    listed = [each for each in usage.get("iterations") or () if each.get("type") == "message"]
    passes, shares = (listed, 1) if listed and searches else ([usage] * (searches + 1), searches + 1)
    return [{key: each[key] // shares for key in _INPUT_COUNTS if each.get(key) is not None} for each in passes]


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"].replace("call_", "toolu_"), "name": name, "input": arguments}


def _objects(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
