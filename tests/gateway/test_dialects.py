"""What each wire format reads and writes, with no server."""

import json

import pytest

from nlt_dspy.errors import InputError
from nlt_dspy.gateway.dialects import AnthropicDialect, ChatDialect, ResponsesDialect
from nlt_dspy.gateway.events import read_reply

HELLO = [{"role": "user", "content": "Hello"}]
MARK = {"cache_control": {"type": "ephemeral"}}


def request(dialect, **body):
    return dialect(json.dumps({"model": "m", dialect.messages_key: HELLO} | body).encode())


@pytest.mark.parametrize(
    ("dialect", "host", "model", "defers"),
    [
        (AnthropicDialect, "api.anthropic.com", "claude-sonnet-4-5-20250929", True),
        (AnthropicDialect, "api.anthropic.com", "claude-3-haiku-20240307", False),
        (AnthropicDialect, "127.0.0.1", "claude-sonnet-4-5", False),
        (ResponsesDialect, "api.openai.com", "gpt-5.4-mini", True),
        (AnthropicDialect, "api.anthropic.com", "claude-sonnet-4-20250514", False),
        (AnthropicDialect, "api.anthropic.com", "claude-opus-6", True),
        (ResponsesDialect, "api.openai.com", "gpt-6-luna", True),
        (ResponsesDialect, "api.openai.com", "gpt-6.3-astra", True),
        (ResponsesDialect, "api.openai.com", "gpt-5-mini", False),
        (ResponsesDialect, "api.openai.com", "gpt-5.4-nano", False),
        (ResponsesDialect, "api.openai.com", "gpt-4.1", False),
        (ResponsesDialect, "127.0.0.1", "gpt-5.4", False),
        (ChatDialect, "api.openai.com", "gpt-5.4", False),
    ],
)
def test_deferred_tools_are_known_by_host_and_model(dialect, host, model, defers):
    assert request(dialect, model=model).defers_at(host) == defers


def test_anthropic_is_sent_every_tool_and_the_mark_stays_in_the_prefix():
    asked = request(AnthropicDialect, tools=[{"name": "a"}, {"name": "b"} | MARK])
    body = asked.with_deferred([1])
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert body["tools"] == [{"name": "a"}, {"name": "b", "defer_loading": True}, search | MARK]


def test_responses_defers_inside_a_namespace_and_tells_like_names_apart():
    tool = {"type": "function", "name": "search"}
    spaces = [{"type": "namespace", "name": name, "tools": [tool]} for name in ("crm", "docs")]
    call = {"type": "function_call", "name": "search", "namespace": "docs", "call_id": "1", "arguments": "{}"}
    asked = request(ResponsesDialect, tools=spaces, input=[*HELLO, call])
    assert [tool["name"] for tool in asked.tools] == ["crm__search", "docs__search"]
    assert asked.turns[-1].calls[0].name == "docs__search"
    deferred = spaces[1] | {"tools": [tool | {"defer_loading": True}]}
    assert asked.with_deferred([1])["tools"] == [spaces[0], deferred, {"type": "tool_search"}]
    assert request(ResponsesDialect, tools=[deferred]).defers_itself


@pytest.mark.parametrize(
    ("dialect", "item"),
    [
        (ResponsesDialect, {"type": "compaction", "encrypted_content": "x"}),
        (AnthropicDialect, {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}]}),
    ],
)
def test_a_compacted_conversation_is_not_taken_for_the_whole(dialect, item):
    with pytest.raises(InputError, match="compaction"):
        _ = request(dialect, **{dialect.messages_key: [item, *HELLO]}).turns


@pytest.mark.parametrize("fields", [lambda _: {"id": ""}, lambda name: {"id": name, "index": 0}])
def test_geminis_streamed_calls_are_told_apart_and_keep_their_signature(fields):
    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    calls = [fields(name) | {"function": {"name": name, "arguments": "{}"}} for name in ("find_tools", "a", "b")]
    events = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in (calls[0] | signed, *calls[1:])]
    events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    asked = request(ChatDialect)
    reply = read_reply(asked, "".join(map(asked.write_event, events)).encode())
    assert [call.name for call in asked.turns_in(reply.answer)[0].calls] == ["find_tools", "a", "b"]
    rounds = asked.rounds(asked.body, "find_tools", False)
    rounds.begin(last=False)
    deltas = [shown["choices"][0]["delta"] for event in events for shown in rounds.passed(event)]
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    assert [(part["index"], part["function"]["name"]) for part in parts] == [(0, "a"), (1, "b")]
    assert parts[0]["extra_content"] == signed["extra_content"] and not rounds.goes_on


def test_text_is_passed_on_with_the_event_that_brings_it():
    opening = {"type": "response.created", "response": {"id": "r"}}
    cases = {
        ChatDialect: [{"choices": [{"delta": {"content": "Hi"}}]}],
        ResponsesDialect: [opening, {"type": "response.output_text.delta", "delta": "Hi"}],
        AnthropicDialect: [{"type": "content_block_start", "index": 0, "content_block": {"text": "Hi"}}],
    }
    for dialect, events in cases.items():
        rounds = dialect.rounds(request(dialect).body, "find_tools", False)
        rounds.begin(last=False)
        assert "Hi" in str([rounds.passed(event) for event in events][-1])


def test_a_picture_is_not_billed_by_its_bytes():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    asked = request(ChatDialect, messages=[{"role": "user", "content": [picture]}])
    assert len(asked.blocks(asked.body)[-1]) < 5000


def test_a_search_whose_arguments_come_as_an_object_is_still_hidden():
    call = {"id": "1", "type": "function", "function": {"name": "find_tools", "arguments": {"query": "rain"}}}
    rounds = ChatDialect.rounds(request(ChatDialect).body, "find_tools", False)
    rounds.begin(last=False)
    rounds.whole({"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]})
    assert rounds.goes_on and rounds.searches[0]["function"]["arguments"] == '{"query":"rain"}'


def streamed(*choices):
    return "".join(ChatDialect.write_event({"choices": [choice]}) for choice in choices) + "data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (json.dumps({"choices": [{"message": {"content": [{"type": "text", "text": "Hi"}]}}]}), ["Hi"]),
        (streamed(*({"index": n, "delta": {"content": f"Hi {n}"}, "finish_reason": "stop"} for n in (0, 1))), ["Hi 0"]),
        (streamed({"delta": {"content": "It broke o"}}), []),
    ],
)
def test_the_logs_get_the_first_choice_of_a_reply_that_finished(reply, said):
    asked = request(ChatDialect)
    assert [turn.content for turn in asked.turns_in(read_reply(asked, reply.encode()).answer)] == said
