"""Anthropic's Messages API."""

import json
import logging
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nlt_dspy.gateway.bill import CHARS_A_TOKEN, Tokens, compact
from nlt_dspy.gateway.dialects.base import ERROR_TYPES, Completion, Dialect, objects_in, without
from nlt_dspy.gateway.dialects.rounds import Json, Rounds

SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_MODEL = re.compile(r"claude-[a-z]+-(\d+)(?:[-.](\d\d?)(?!\d))?")  # Also within a cloud's or a router's name for it.
_STALE_THINKING = "The block is bound to a different conversation"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}


def has_deferred_tools(host: str, model: str) -> bool:
    """Other servers speak this API without them.

    Source: https://platform.claude.com/docs/en/agents-and-tools/tool-use/tool-search-tool
    """
    return host == "api.anthropic.com" and _version(model) >= (4, 5)


@lru_cache(maxsize=64)  # So that it is said once.
def needs_whole_list(model: str) -> bool:
    """For a server that cannot defer tools. From 5.1 on, Claude signs its thinking, and then refuses a conversation
    whose loaded tools or earlier messages have changed, in any API.

    Source: https://platform.claude.com/docs/build-with-claude/preserved-thinking
    """
    if signs := _version(model) >= (5, 1):
        text = "%.100r signs its thinking, and its server cannot defer tools. So it gets them all, even with --top."
        logging.getLogger(__name__).warning(text, model)
    return signs


def dropping_stale(thinking: Json | None, betas: list[str], error: str) -> tuple[Json, list[str]] | None:
    """The `thinking` and betas that get past a refused signature, unless the client chose what that should do.

    Source: the SDK's types/beta/beta_thinking_block_binding_param.py, and pydantic-ai's _thinking_binding.py
    """
    if _STALE_THINKING not in error:
        return None
    thinking = {"type": "adaptive"} | (thinking or {})
    if "block_binding" in thinking or thinking["type"] != "adaptive":
        return None
    return thinking | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}, [*betas, _BINDING_BETA]


def _version(model: str) -> tuple[int, ...]:
    return tuple(map(int, found.groups("0"))) if (found := _MODEL.search(model)) else ()


def _blocks_in(events: list[Json]) -> list[Json]:
    """A message's blocks, put together from a stream's events."""
    blocks: dict[int, Json] = {}
    for event in events:
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event.get("type") == "content_block_delta":
            block, delta = blocks[event["index"]], without(event["delta"], "type")
            block |= {key: (block.get(key) or "") + piece for key, piece in delta.items() if isinstance(piece, str)}
    for block in blocks.values():
        with suppress(ValueError):  # It is no call, or has no arguments, or was cut off.
            block["input"] = json.loads(block.pop("partial_json", ""))
    return list(blocks.values())


class AnthropicRounds(Rounds):
    call_types = ("tool_use",)

    def begin(self, last: bool) -> None:
        super().begin(last)
        self._events: list[Json] = []

    def whole(self, reply: Json) -> Json:
        self.count(reply.get("usage"))
        reason = self._stop(reply["content"], reply.get("stop_reason"))
        content = self._earlier + [block for block in self.items if not self._is_search(block)]
        self._earlier = [] if self.structured else content
        return reply | {"content": content, "stop_reason": reason, "usage": (reply.get("usage") or {}) | self.usage}

    def passed(self, event: Json) -> list[Json]:
        self._events.append(event)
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
            reason = self._stop(_blocks_in(self._events), event["delta"].get("stop_reason"))
            event = event | {"delta": event["delta"] | {"stop_reason": reason}}
            # Its counts are totals, which replace those of `message_start`.
            event |= {"usage": self.usage} if self.number > 1 else {}
        return [] if self.goes_on and kind in ("message_delta", "message_stop") else [event]

    def exchange(self, results: list[str]) -> list[Json]:
        answered = zip(self.searches, results, strict=True)
        answers = [{"type": "tool_result", "tool_use_id": call["id"], "content": text} for call, text in answered]
        return [*self.answer, {"role": "user", "content": answers}]

    def _stop(self, blocks: list[Json], reason: str | None) -> str | None:
        self.items = blocks
        said = [block for block in blocks if block.get("type") != "text" or block["text"].strip()]
        has_calls = self._end([{"role": "assistant", "content": said}], is_complete=reason in ("tool_use", "end_turn"))
        return "end_turn" if reason == "tool_use" and not has_calls else reason


class AnthropicDialect(Dialect):
    route = "/v1/messages"
    title = "Anthropic's Messages"
    rounds = AnthropicRounds
    system_key = "system"
    stored_keys = ("thread",)
    most_tools = sys.maxsize

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._searches = 0  # The provider's own, in the reply so far.
        # A thread is kept on the server, with any search of ours. Source: the SDK's beta/message_create_params.py
        self.can_hide_a_search = not self.body.get("thread")
        if isinstance(self.tool_choice, dict):
            self.parallel = not self.tool_choice.get("disable_parallel_tool_use")

    @property
    def answer_format(self) -> Json:
        return (self.body.get("output_config") or {}).get("format") or self.body.get("output_format") or {}

    @property
    def defers_itself(self) -> bool:
        """pydantic-ai marks a tool as deferred once the provider's search has found it, even a search that we added."""
        blocks = [block for message in objects_in(self.messages) for block in objects_in(message.get("content"))]
        results = (block["content"] for block in blocks if block.get("type") == "tool_search_tool_result")
        found = {reference["tool_name"] for result in results for reference in result.get("tool_references", ())}
        return any(block.get("type") in _TOOL_CHANGES for block in blocks) or any(
            str(tool.get("type")).startswith("tool_search") or (tool.get("defer_loading") and tool["name"] not in found)
            for tool in objects_in(self.tools)
        )

    def defers_at(self, host: str) -> bool:
        return has_deferred_tools(host, self.model)

    def write_tool(self, definition: Json) -> Json:
        return without(definition, "parameters") | {"input_schema": definition["parameters"]}

    def with_deferred(self, held: Sequence[int]) -> Json:
        """A deferred tool is no part of the cached prefix, and may carry no mark.

        Source: pydantic-ai's models/anthropic/__init__.py
        """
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

    def mended(self, body: Json, headers: Mapping[str, str], error: str) -> tuple[Json, dict[str, str]] | None:
        betas = [headers["anthropic-beta"]] if "anthropic-beta" in headers else []
        if dropping := dropping_stale(body.get("thinking"), betas, error):
            return body | {"thinking": dropping[0]}, {"anthropic-beta": ",".join(dropping[1])}
        return None

    def read_usage(self, reply: Rounds) -> list[Tokens]:
        """`input_tokens` leaves out what the cache read or wrote. Source: the SDK's types/message.py"""
        passes = _passes(reply.usage, _searches_in({"content": reply.items}))
        return [Tokens(total, each.get("cache_read_input_tokens")) for each in passes if (total := sum(each.values()))]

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

        reply = self.write_reply(completion)
        yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None, "stop_sequence": None}}
        for index, block in enumerate(reply["content"]):
            empty: Json = {"input": {}} if completion.calls else {"text": ""}
            yield block_event("start", index, content_block=block | empty)
            if completion.calls:
                delta = {"type": "input_json_delta", "partial_json": compact(block["input"])}
                yield block_event("delta", index, delta=delta)
            async for piece in completion.pieces():
                yield block_event("delta", index, delta={"type": "text_delta", "text": piece})
            yield block_event("stop", index)
        reply = self.write_reply(completion)
        stop = {"stop_reason": reply["stop_reason"], "stop_sequence": reply["stop_sequence"]}
        yield {"type": "message_delta", "delta": stop, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    @staticmethod
    def write_error(status: int, text: str, code: str | None = None) -> Json:
        kind = (ERROR_TYPES | _ERROR_TYPES).get(status, "invalid_request_error" if status < 500 else "api_error")
        # There are no codes here: clients know an overflow by these words. Source: langchain_anthropic/chat_models.py
        if code == "context_length_exceeded":
            text = f"prompt is too long: {text}"
        return {"type": "error", "error": {"type": kind, "message": text}}


class TokenCountDialect(AnthropicDialect):
    """An upstream counts the request as the gateway would send it. With no upstream, the count is an estimate."""

    route = "/v1/messages/count_tokens"
    title = "Anthropic's count of a request's tokens"
    generates = False

    def write_reply(self, completion: Completion) -> Json:
        return {"input_tokens": 1 + sum(map(len, self.blocks(self.body))) // CHARS_A_TOKEN}


def _searches_in(part: Json) -> int:
    blocks = objects_in(part.get("content") or [part.get("content_block")])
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
