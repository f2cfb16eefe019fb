"""A provider on loopback that speaks Chat Completions, Responses and Anthropic's Messages, streamed or not.

It refuses what the real ones refuse. Each rule's source is in the gateway's file for that dialect.
"""

import json
import re
from dataclasses import dataclass, field
from itertools import count, pairwise

from nlt_dspy.settings import digest
from support.server import ChatServer, Fault, _Handler

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 40, 7  # The usage of each pass of the model.
SIGNING = "claude-opus-5-5"  # It always thinks, and signs that over all that came before.
STALE = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
BINDING_BETA = "thinking-binding-controls-2026-08-01"


@dataclass
class Answer:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments). The provider's search first finds a deferred tool.
    thinking: str = ""


def names(body):
    """Of the function tools that a request lists, in any dialect."""
    tools = [tool.get("function", tool) for tool in body.get("tools") or body.get("functions") or ()]
    return [member["name"] for tool in tools for member in tool.get("tools", [tool]) if "name" in member]


def deferred(body):
    return {tool["name"]: tool for tool in body.get("tools", ()) if tool.get("defer_loading")}


class Provider(ChatServer):
    """`reply` is a function of the JSON body, or a list whose last item repeats. It gives `Answer`s or `Fault`s.

    `requests` holds the bodies that kept the rules, and `refusals` the reasons why others did not.
    """

    def __init__(self, reply):
        super().__init__(reply)
        self.RequestHandlerClass, self.ids = _ProviderHandler, count(1)
        self.refusals, self.continued = [], set()


class _ProviderHandler(_Handler):
    def do_POST(self):
        body, route = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path.partition("?")[0]
        self.server.paths.append(self.path)
        broken = self._claudes_rules(body) if "/messages" in route else _openais_rules(body)
        if refusal := next(broken, None):
            self.server.refusals.append(refusal)
            return self._send(400, {"type": "error", "error": {"type": "invalid_request_error", "message": refusal}})
        answer = self.server.reply_to(body, dict(self.headers))
        if isinstance(answer, Fault):
            error = {"error": {"message": answer.body}} if isinstance(answer.body, str) else answer.body
            return self._send(answer.status, error, answer.headers)
        if route.endswith("/count_tokens"):
            return self._send(200, {"input_tokens": len(json.dumps(body)) // 4})
        write = {"completions": _chat, "responses": _responses, "messages": _messages}[route.rpartition("/")[2]]
        whole, events = write(answer, body | {"is_beta": "beta=true" in self.path}, next(self.server.ids))
        if not body.get("stream"):
            return self._send(200, whole)
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            for piece in _halves(data):  # A chunk may end anywhere.
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        return self.wfile.write(b"0\r\n\r\n")

    def _claudes_rules(self, body):
        if any("cache_control" in tool for tool in deferred(body).values()):
            yield "A deferred tool cannot have cache_control."
        if deferred(body) and len(deferred(body)) == len(body["tools"]):
            yield "At least one tool must have defer_loading=false."
        if missing := _referenced(body) - set(names(body)):
            yield f"Tool reference {min(missing)!r} not found in available tools."
        if previous := body.get("thread", {}).get("previous_message_id"):
            if previous in self.server.continued:
                yield "This message has already been continued."
            self.server.continued.add(previous)
        binding = body.get("thinking", {}).get("block_binding", {})
        if binding and (BINDING_BETA not in self.headers.get("anthropic-beta", "") or "type" not in body["thinking"]):
            yield "thinking.block_binding: Extra inputs are not permitted."
        if body["model"] == SIGNING and binding.get("prefix_mismatch_behavior") != "drop_block":
            for place, message in enumerate(body["messages"]):
                blocks = message["content"] if isinstance(message["content"], list) else ()
                if any(block["type"] == "thinking" and block["signature"] != _signed(body, place) for block in blocks):
                    yield STALE


def _signed(body, place):
    loaded = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    return f"signed-{digest([body.get('system'), loaded, body['messages'][:place]])}"


def _referenced(body):
    """The tools that earlier searches have loaded."""
    return set(re.findall(r'"tool_name": "(\w+)"', json.dumps(body["messages"])))


def _openais_rules(body):
    tools = body.get("tools", ())
    if body["model"].startswith("gpt-") and len(tools) > 128 and not deferred(body):
        yield "Invalid 'tools': array too long."
    if any(tool.get("type") == "tool_search" for tool in tools) != ("defer_loading" in json.dumps(tools)):
        yield "tools.tool_search and a deferred tool require each other."
    items = body["input"] if isinstance(body.get("input"), list) else []
    for item, following in pairwise([*items, {}]):
        if item.get("type") == "function_call" and item["name"] in deferred(body) and not item.get("namespace"):
            yield f"Missing namespace for function_call {item['name']!r}. It does not exist in the default namespace."
        number = item.get("id", "").removeprefix("rs_")
        if item.get("type") == "reasoning" and number not in re.findall(r"\d+", _reply_of(following))[:1]:
            yield f"Item {item['id']!r} of type 'reasoning' was provided without its required following item."


def _reply_of(item):
    """An id that holds the number of the reply that wrote this item."""
    return "" if item.get("type") == "function_call_output" else item.get("id") or item.get("call_id") or ""


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _words(text):
    return re.findall(r"\s*\S+", text)


def _chat(answer, body, number):
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    deltas = [{"role": "assistant"}, *({"content": word} for word in _words(answer.text))]
    message = {"role": "assistant", "content": answer.text or None}
    for index, (name, arguments) in enumerate(answer.calls):
        call, text = {"id": f"call_{number}_{index}", "type": "function"}, json.dumps(arguments)
        message.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": text}})
        parts = [call | {"function": {"name": name, "arguments": ""}}]
        parts += [{"function": {"arguments": half}} for half in _halves(text)]
        deltas += [{"tool_calls": [part | {"index": index}]} for part in parts]
    reason = "tool_calls" if answer.calls else "stop"
    if answer.calls and "functions" in body:
        reason, message["function_call"] = "function_call", message.pop("tool_calls")[0]["function"]
        deltas = [{"function_call": d["tool_calls"][0]["function"]} if "tool_calls" in d else d for d in deltas]
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas] + [{"delta": {}, "finish_reason": reason}]
    events = [{"choices": [choice | {"index": 0}]} for choice in choices]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    whole = {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}
    chunks = [head | {"object": "chat.completion.chunk"} | event for event in events]
    return head | {"object": "chat.completion"} | whole, [*chunks, "[DONE]"]


def _responses(answer, body, number):
    items, events = [], []

    def add(item, empty, *steps):
        place = {"output_index": len(items)}
        events.append({"type": "output_item.added", "item": item | empty} | place)
        events.extend(step | place | {"item_id": item["id"]} for step in steps)
        events.append({"type": "output_item.done", "item": item} | place)
        items.append(item)

    if answer.thinking:
        part = {"type": "summary_text", "text": answer.thinking}
        steps = [{"type": "reasoning_summary_part.added", "part": part | {"text": ""}}]
        steps += [{"type": "reasoning_summary_text.delta", "delta": word} for word in _words(answer.thinking)]
        steps += [{"type": "reasoning_summary_text.done", "text": answer.thinking}]
        steps += [{"type": "reasoning_summary_part.done", "part": part}]
        item = {"type": "reasoning", "id": f"rs_{number}", "summary": [part], "encrypted_content": answer.thinking}
        add(item, {"summary": []}, *(step | {"summary_index": 0} for step in steps))
    if answer.text:
        part = {"type": "output_text", "text": answer.text, "annotations": []}
        steps = [{"type": "content_part.added", "part": part | {"text": ""}}]
        steps += [{"type": "output_text.delta", "delta": word, "logprobs": []} for word in _words(answer.text)]
        steps += [{"type": "output_text.done", "text": answer.text, "logprobs": []}]
        steps += [{"type": "content_part.done", "part": part}]
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": [part]}
        add(item, {"content": []}, *(step | {"content_index": 0} for step in steps))
    for index, (name, arguments) in enumerate(answer.calls):
        text, key = json.dumps(arguments), f"{number}_{index}"
        item = {"type": "function_call", "id": f"fc_{key}", "call_id": f"call_{key}", "name": name, "arguments": text}
        if name in deferred(body):
            item["namespace"], search = name, {"call_id": None, "execution": "server", "status": "completed"}
            add(search | {"type": "tool_search_call", "id": f"tsc_{key}", "arguments": {"paths": [name]}}, {})
            add(search | {"type": "tool_search_output", "id": f"tso_{key}", "tools": [deferred(body)[name]]}, {})
        steps = [{"type": "function_call_arguments.delta", "delta": half} for half in _halves(text)]
        add(item, {"arguments": ""}, *steps, {"type": "function_call_arguments.done", "arguments": text, "name": name})
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    usage["input_tokens_details"] = {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": body["model"], "usage": usage}
    whole |= {"status": "completed", "output": items, "tools": body.get("tools", [])}
    whole |= {"tool_choice": "auto", "parallel_tool_calls": True}
    started = {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    events = [started | {"type": "created"}, started | {"type": "in_progress"}, *events]
    events.append({"type": "completed", "response": whole})
    return whole, [e | {"type": f"response.{e['type']}", "sequence_number": n} for n, e in enumerate(events)]


def _messages(answer, body, number):
    blocks, events = [], []

    def add(block, empty, *deltas):
        place = {"index": len(blocks)}
        events.append({"type": "content_block_start", "content_block": block | empty} | place)
        events.extend({"type": "content_block_delta", "delta": delta} | place for delta in deltas)
        events.append({"type": "content_block_stop"} | place)
        blocks.append(block)

    if thinking := answer.thinking or ("Let me see." if body["model"] == SIGNING else ""):
        block = {"type": "thinking", "thinking": thinking, "signature": _signed(body, len(body["messages"]))}
        deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(thinking)]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        add(block, {"thinking": "", "signature": ""}, *deltas)
    if answer.text:
        deltas = [{"type": "text_delta", "text": word} for word in _words(answer.text)]
        add({"type": "text", "text": answer.text}, {"text": ""}, *deltas)
    passes = 1
    for index, (name, arguments) in enumerate(answer.calls):
        if name in deferred(body).keys() - _referenced(body):
            key, query, passes = f"srvtoolu_{number}_{index}", {"query": name}, passes + 1
            search = {"type": "server_tool_use", "id": key, "name": "tool_search_tool_bm25", "input": query}
            add(search, {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(query)})
            found = [{"type": "tool_reference", "tool_name": name}]
            content = {"type": "tool_search_tool_search_result", "tool_references": found}
            add({"type": "tool_search_tool_result", "tool_use_id": key, "content": content}, {})
        block = {"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": arguments}
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(json.dumps(arguments))]
        add(block, {"input": {}}, *deltas)
    usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    stop = {"stop_reason": "tool_use" if answer.calls else "end_turn", "stop_sequence": None}
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"]}
    started = head | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    each = usage | {"output_tokens": OUTPUT_TOKENS}
    summed = {key: passes * tokens for key, tokens in each.items()}
    if body["is_beta"]:
        summed["iterations"] = [each | {"type": "message", "cache_creation_input_tokens": 0}] * passes
    ending = {"type": "message_delta", "delta": stop, "usage": summed}
    events = [{"type": "message_start", "message": started}, {"type": "ping"}, *events, ending]
    return head | stop | {"content": blocks, "usage": summed}, [*events, {"type": "message_stop"}]
