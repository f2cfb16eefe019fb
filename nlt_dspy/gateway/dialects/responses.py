"""OpenAI's Responses API."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from cachetools import LRUCache

from nlt_dspy.conversation.turns import Turn, turns_of_request
from nlt_dspy.gateway.dialects.base import Completion, Dialect, listed_in, without
from nlt_dspy.gateway.dialects.rounds import Json, Rounds

_MODEL = re.compile(r"gpt-(\d+)(?:\.(\d+))?")
_CALLS = ("function_call", "custom_tool_call")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_NOT_SEARCHED = "Not run. Search again if you still need a tool."
_REMEMBERED_REPLIES = 100_000


class _Stored(NamedTuple):
    """What the upstream stored for a reply that the client knows otherwise, and may name as `previous_response_id`."""

    id: str
    unanswered: list[str]  # Searches that were hidden beside real calls.


# By id alone, since a caller's key may be renewed within a conversation. The upstream checks whose reply it is.
_stored, _stored_lock = LRUCache[str, _Stored](_REMEMBERED_REPLIES), threading.Lock()


class _Listed(NamedTuple):
    """A tool, and where the request has it."""

    tool: Any
    namespace: Json | None
    item: int | None  # The place in `input` of its `additional_tools`.


class ResponsesRounds(Rounds):
    """A round that only reasons and searches is left out whole. So a stream's opening events wait for the first
    that shows something: the reply then has the id of the round that the upstream can continue from.

    Reasoning waits too, with its summary, since OpenAI refuses a replayed reasoning item that lacks its following item.
    Source: https://github.com/openai/openai-node/issues/1567
    """

    call_types = (
        *_CALLS,
        "computer_call",
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
        "mcp_approval_request",
    )

    def begin(self, last: bool) -> None:
        super().begin(last)
        self._waiting: list[Json] = []
        self._hidden: set[int] = set()

    def whole(self, reply: Json) -> Json:
        self._ended(reply, keeps_text=not self.structured)
        return reply if self.goes_on else self._final(reply)

    def passed(self, event: Json) -> list[Json]:
        kind, item = event.get("type", ""), event.get("item") or {}
        if kind in _ENDS:
            return self._closed(event)
        if kind == "response.output_item.done":
            self.items.append(item)
        if kind == "response.output_item.added":
            self._hidden.discard(event["output_index"])
        if self._is_search(item):
            self._hidden.add(event["output_index"])
        if event.get("output_index") in self._hidden:
            return []
        if "response" in event and self._id:
            return []  # A later round's opening.
        self._waiting.append(event)
        is_reasoning = item.get("type") == "reasoning" or kind.startswith("response.reasoning")
        return [] if "response" in event or (is_reasoning and not self.last) else self._released()

    def exchange(self, results: list[str]) -> list[Json]:
        items = self.items
        if self.request.get("store") is False:  # The upstream cannot look up an id, nor reasoning that is only an id.
            kept = [item for item in items if item.get("type") != "reasoning" or item.get("encrypted_content")]
            items = [item if item.get("type") == "reasoning" else without(item, "id") for item in kept]
        return [*items, *(_output(call["call_id"], text) for call, text in zip(self.searches, results, strict=True))]

    def _visible(self) -> list[Json]:
        """This round's items without its searches, and without reasoning that only they follow."""
        items = [item for item in self.items if not self._is_search(item)]
        while self.searches and items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _ended(self, reply: Json, keeps_text: bool = True) -> None:
        self.count(reply.get("usage"))
        self.items = reply.get("output") or self.items
        if reply.get("status", "completed") == "completed":
            self._end(self.items, is_complete=True)
        if self.goes_on and keeps_text:
            self._earlier += self._visible()

    def _closed(self, event: Json) -> list[Json]:
        self._ended(event["response"])
        if self.goes_on:
            return []
        if self.searches:
            self._waiting = [waiting for waiting in self._waiting if "response" in waiting]
        released, reply = self._released(), self._final(event["response"])
        return [*released, event | {"response": reply, "sequence_number": next(self._numbers)}]

    def _released(self) -> list[Json]:
        events, self._waiting = [dict(event) for event in self._waiting], []
        for event in events:
            event["sequence_number"] = next(self._numbers)
            if "response" in event:
                self._id, event["response"] = event["response"].get("id"), self._as_asked(event["response"])
            if (index := event.get("output_index")) is not None:
                if event["type"] == "response.output_item.added" or index not in self._shown:
                    self._shown[index] = next(self._indexes)
                event["output_index"] = self._shown[index]
        return events

    def _final(self, reply: Json) -> Json:
        stored = _Stored(reply.get("id", ""), [call["call_id"] for call in self.searches])
        known_as = self._id or stored.id
        if self.request.get("store") is not False and (stored.unanswered or self.number > 1):
            with _stored_lock:
                _stored[known_as] = stored
        usage = {"usage": self.usage} if self.usage else {}
        return self._as_asked(reply) | {"id": known_as, "output": [*self._earlier, *self._visible()], **usage}

    def _as_asked(self, reply: Json) -> Json:
        """A reply repeats the request's tools."""
        return reply | {"tools": self.request.get("tools", [])} if "tools" in reply else reply


class ResponsesDialect(Dialect):
    route = "/v1/responses"
    title = "OpenAI's Responses"
    rounds = ResponsesRounds
    messages_key = "input"
    stored_keys = ("previous_response_id", "conversation")

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        # The upstream would write a search into a stored conversation, and a background reply is fetched past us.
        # Source, also for `store`: the SDK's types/responses/response_create_params.py
        self.can_hide_a_search = not (self.body.get("conversation") or self.body.get("background"))
        self._deferred: set[str] = set()  # Those of the tools outside any namespace that the gateway deferred.
        with _stored_lock:
            stored = _stored.get(str(self.body.get("previous_response_id")))
        if stored:
            given = self.continued(self.body, [])["input"]
            answers = [_output(key, _NOT_SEARCHED) for key in stored.unanswered]
            self.body |= {"previous_response_id": stored.id, "input": [*answers, *given]}
            self.messages, self.amended = self.body["input"], True

    @cached_property
    def _listed(self) -> list[_Listed]:
        lists: list[tuple[int | None, Json]] = [(None, self.body)]
        if isinstance(self.messages, list):
            lists += [(place, item) for place, item in enumerate(self.messages) if _kind(item) == "additional_tools"]
        listed = []
        for item, holder in lists:
            for tool in listed_in(holder, "tools"):
                if _kind(tool) == "namespace":
                    listed += [_Listed(member, tool, item) for member in listed_in(tool, "tools")]
                else:
                    listed.append(_Listed(tool, None, item))
        return listed

    @cached_property
    def _namespaced(self) -> dict[str, tuple[str, str]]:
        """The namespace and name behind each name in `tools`. A shared name has its namespace in front."""
        named = [entry for entry in self._listed if isinstance(entry.tool, dict)]
        uses = Counter(str(entry.tool.get("name")) for entry in named)
        pairs = [(str(entry.namespace.get("name")), str(entry.tool.get("name"))) for entry in named if entry.namespace]
        return {f"{space}__{name}" if uses[name] > 1 else name: (space, name) for space, name in pairs}

    def _flat(self, fields: Any, namespace: Any) -> Any:
        """A tool or a call, under its name in `tools`."""
        name = f"{namespace}__{fields.get('name')}" if namespace and isinstance(fields, dict) else None
        return fields | {"name": name} if name and name in self._namespaced else fields

    @cached_property
    def tools(self) -> list[Any]:
        return [self._flat(entry.tool, entry.namespace and entry.namespace.get("name")) for entry in self._listed]

    def turns_in(self, messages: Any) -> list[Turn]:
        if isinstance(messages, list):
            messages = [self._flat(item, isinstance(item, dict) and item.get("namespace")) for item in messages]
        return turns_of_request(messages)

    def defers_at(self, host: str) -> bool:
        """Source: the gate for `supports_tool_search` in pydantic-ai's profiles/openai.py"""
        found = _MODEL.match(self.model)
        version = tuple(map(int, found.groups("0"))) if found else ()
        return host == "api.openai.com" and version >= (5, 4) and not self.model.startswith("gpt-5.4-nano")

    def write_tool(self, definition: Json) -> Json:
        return {"type": "function", **definition, "strict": False}

    def with_tools(self, places: Sequence[int], search: Json | None = None, found: Sequence[int] = ()) -> Json:
        added = [_Listed(self.write_tool(search), None, None)] if search else []
        return self._holding([self._listed[at] for at in places] + added + [self._listed[at] for at in found])

    def with_deferred(self, held: Sequence[int]) -> Json:
        listed = list(self._listed)
        for place in held:
            if listed[place].item is None:  # An `additional_tools` item is there to load its tools.
                listed[place] = listed[place]._replace(tool=listed[place].tool | {"defer_loading": True})
        if listed == self._listed:
            return self.body  # The search tool is refused where nothing is deferred. Source: the Agents SDK's tool.py
        body = self._holding([*listed, _Listed({"type": "tool_search"}, None, None)])
        self._deferred = {tool["name"] for tool in body["tools"] if tool.get("defer_loading")}
        if isinstance(self.messages, list):
            body["input"] = [i | {"namespace": i["name"]} if self._calls_deferred(i) else i for i in body["input"]]
        return body

    def undeferred(self, part: Json) -> Json:
        """OpenAI gives a deferred function a namespace of its own name, and refuses a replayed call without it. The
        Agents SDK finds no tool for such a call. So it is taken out here, and put back in `with_deferred`.

        Source: the Agents SDK's _tool_identity.py, and https://github.com/vercel/ai/pull/15193
        """
        if self._calls_deferred(part):
            return without(part, "namespace")
        inner: Json = {key: self.undeferred(part[key]) for key in ("item", "response") if part.get(key)}
        if part.get("object") == "response":
            inner |= {"output": list(map(self.undeferred, part["output"])), "tools": self.body.get("tools") or []}
        return part | inner

    def _calls_deferred(self, item: Any) -> bool:
        name = item.get("name") if _kind(item) in _CALLS else None
        return name in self._deferred and item.get("namespace") in (None, name)

    def _holding(self, listed: list[_Listed]) -> Json:
        """The body with each of these tools where it came from. A namespace or an item that is left empty goes."""
        lists = defaultdict[int | None, dict[int, Any]](dict)  # Each list's entries, by their identity.
        for tool, namespace, item in listed:
            if namespace:
                lists[item].setdefault(id(namespace), namespace | {"tools": []})["tools"].append(tool)
            else:
                lists[item][id(tool)] = tool
        body = self.body | {"tools": list(lists[None].values())}
        if isinstance(self.messages, list):
            body["input"] = [
                item | {"tools": list(lists[place].values())} if place in lists else item
                for place, item in enumerate(self.messages)
                if place in lists or _kind(item) != "additional_tools"
            ]
        return body

    @property
    def answer_format(self) -> Json:
        return (self.body.get("text") or {}).get("format") or {}

    def write_reply(self, completion: Completion) -> Json:
        usage, cut = completion.usage, completion.cut
        counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        head = {"id": f"resp_{completion.id}", "object": "response", "created_at": completion.created}
        return head | {
            "model": self.model,
            "status": "incomplete" if cut else "completed",
            "error": None,
            "output": self._items(completion),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "tools": self.body.get("tools") or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel,
            "usage": {
                **counts,
                "total_tokens": sum(counts.values()),
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    async def write_events(self, completion: Completion) -> AsyncIterator[Json]:
        numbers = count()

        def event(kind: str, **fields: Any) -> Json:
            return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

        started: Json = self.write_reply(completion) | {"status": "in_progress", "output": [], "usage": None}
        yield event("created", response=started)
        yield event("in_progress", response=started)
        for index, item in enumerate(self._items(completion)):
            place = {"item_id": item["id"], "output_index": index}
            empty: Json = {"arguments": ""} if completion.calls else {"content": []}
            yield event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"})
            if completion.calls:
                yield event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield event("function_call_arguments.done", **place, arguments=item["arguments"], name=item["name"])
            else:
                yield event("content_part.added", **place, content_index=0, part=_part(""))
                async for piece in completion.pieces():
                    yield event("output_text.delta", **place, content_index=0, delta=piece, logprobs=[])
                yield event("output_text.done", **place, content_index=0, text=completion.text, logprobs=[])
                yield event("content_part.done", **place, content_index=0, part=_part(completion.text))
            yield event("output_item.done", output_index=index, item=self._items(completion)[index])
        reply = self.write_reply(completion)
        yield event(reply["status"], response=reply)

    def _items(self, completion: Completion) -> list[Json]:
        calls = []
        for call in completion.calls:
            item = {"type": "function_call", "id": call["id"].replace("call_", "fc_"), "call_id": call["id"]}
            item |= call["function"]
            if item["name"] in self._namespaced:
                item["namespace"], item["name"] = self._namespaced[item["name"]]
            calls.append(item)
        message = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant"}
        return [item | {"status": "completed"} for item in calls or [message | {"content": [_part(completion.text)]}]]


def _kind(item: Any) -> Any:
    return item.get("type") if isinstance(item, dict) else None


def _output(call_id: str, text: str) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": text}


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
