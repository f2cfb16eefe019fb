"""The search loop, through the real clients, in each dialect."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from support.provider import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Answer, Provider, names
from support.server import Fault
from support.serving import gateway_to, in_process, metric, on_loopback

import nlt_dspy as nlt

pytestmark = pytest.mark.model
ABOUT = {
    "track_parcel": "Track where a parcel is.",
    "get_weather": "The weather forecast for a city.",
    **{f"convert_{unit}": f"Convert a length to {unit}." for unit in ("feet", "miles", "yards", "inches", "metres")},
    **{f"play_{kind}": f"Play some {kind} music." for kind in ("jazz", "rock", "folk", "soul", "pop", "dance")},
}
PAST_LIMIT = {f"lamp_{number}": f"Light lamp {number}." for number in range(130)} | ABOUT
SCHEMA = {"type": "object", "properties": {}}
ASKED = [{"role": "user", "content": "Where is my parcel?"}]
SEARCH, WEATHER, TRACK = ("find_tools", {"query": "weather forecast"}), ("get_weather", {"a": 1}), ("track_parcel", {})
streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def functions(about=ABOUT):
    return [{"name": name, "description": text, "parameters": SCHEMA} for name, text in about.items()]


def narrowing(provider, host="127.0.0.1"):
    return gateway_to(provider, nlt.Selector(functions()), host, top=1)


@pytest.fixture(scope="module")
def running():
    script = []
    with Provider(lambda _: script.pop(0)) as provider, on_loopback(narrowing(provider)) as client:
        client.provider, client.script, client.sent = provider, script, provider.requests
        client.openai = openai.OpenAI(base_url=client.api, api_key="none", max_retries=0)
        client.anthropic = anthropic.Anthropic(base_url=str(client.base_url), api_key="none", max_retries=0)
        yield client


@pytest.fixture
def gateway(running):
    running.script.clear()
    running.sent.clear()
    return running


def chat(gateway, stream, about=ABOUT):
    asked = {"model": "m", "messages": ASKED, "tools": [{"type": "function", "function": f} for f in functions(about)]}
    if stream:
        with gateway.openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
            assert len({event.chunk.id for event in events if event.type == "chunk"}) == 1
            reply = events.get_final_completion()
    else:
        reply = gateway.openai.chat.completions.create(**asked)
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert (message.role, reply.choices[0].finish_reason) == ("assistant", "tool_calls" if calls else "stop")
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert reply.usage.total_tokens == sum(usage)
    return SimpleNamespace(text=message.content or "", calls=calls, usage=usage, reply=reply)


def responses(gateway, stream, about=ABOUT, **more):
    asked = {"model": "m", "input": ASKED, "tools": [{"type": "function", **f} for f in functions(about)]} | more
    if stream:
        with gateway.openai.responses.stream(**asked) as events:
            seen, reply = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        added = [(event.output_index, event.item.id) for event in seen if event.type == "response.output_item.added"]
        assert added == list(enumerate(item.id for item in reply.output))
    else:
        reply = gateway.openai.responses.create(**asked)
    assert len(reply.tools) == len(asked["tools"])
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    usage = reply.usage.input_tokens, reply.usage.output_tokens
    assert reply.usage.total_tokens == sum(usage)
    return SimpleNamespace(text=reply.output_text, calls=calls, usage=usage, reply=reply)


def anthropic_tools(about=ABOUT):
    return [{"name": name, "description": text, "input_schema": SCHEMA} for name, text in about.items()]


def messages(gateway, stream, about=ABOUT, **more):
    asked = {"model": "m", "max_tokens": 99, "messages": ASKED, "tools": anthropic_tools(about)} | more
    if stream:
        with gateway.anthropic.messages.stream(**asked) as events:
            kinds, reply = [event.type for event in events], events.get_final_message()
        assert kinds.count("message_start") == kinds.count("message_stop") == 1
    else:
        reply = gateway.anthropic.messages.create(**asked)
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    usage = reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens
    text = "".join(block.text for block in reply.content if block.type == "text")
    return SimpleNamespace(text=text, calls=calls, usage=usage, reply=reply)


each_dialect = pytest.mark.parametrize("ask", [chat, responses, messages])


@each_dialect
@streamed
@pytest.mark.parametrize("said", ["", "One moment."])
def test_a_search_is_answered_and_hidden(gateway, ask, stream, said):
    gateway.script += [Answer(said, [SEARCH], "I lack a tool"), Answer("Here it is.", [WEATHER], "Now I have it")]
    got = ask(gateway, stream)
    assert got.calls == [WEATHER] and got.text.replace("\n", "") == f"{said}Here it is."
    assert got.usage == (INPUT_TOKENS, 2 * OUTPUT_TOKENS)
    first, second = gateway.sent
    assert names(first) == ["track_parcel", "find_tools"] and names(second)[:3] == [*names(first), "get_weather"]
    conversation = str(second.get("messages") or second["input"])
    assert "weather forecast" in conversation and "get_weather" in conversation and said in conversation
    assert ask is chat or "I lack a tool" in conversation
    assert ask is not messages or "signed-" in conversation


@each_dialect
@streamed
def test_a_search_beside_real_calls_is_left_out(gateway, ask, stream):
    gateway.script.append(Answer("Looking.", [SEARCH, TRACK, SEARCH, WEATHER]))
    assert ask(gateway, stream).calls == [TRACK, WEATHER] and len(gateway.sent) == 1


@each_dialect
@streamed
def test_after_the_last_search_the_whole_request_is_sent(gateway, ask, stream):
    gateway.script += [Answer(calls=[SEARCH])] * 3 + [Answer("No luck.", [SEARCH])]
    got = ask(gateway, stream)
    assert (got.text, got.calls, got.usage) == ("No luck.", [], (INPUT_TOKENS, 4 * OUTPUT_TOKENS))
    assert names(gateway.sent[-1]) == list(ABOUT) and "find_tools" not in str(gateway.sent[-1])


@each_dialect
@streamed
def test_a_clients_own_find_tools_is_its_own(gateway, ask, stream):
    gateway.script += [Answer(calls=[("nlt_find_tools", {"query": "weather"})]), Answer(calls=[SEARCH])]
    assert ask(gateway, stream, ABOUT | {"find_tools": "Find hardware in the shed."}).calls == [SEARCH]
    assert names(gateway.sent[0]) == ["track_parcel", "find_tools", "nlt_find_tools"]


@each_dialect
@streamed
def test_a_later_rounds_error_reaches_the_client(gateway, ask, stream):
    error = {"error": {"message": "slow down"}}
    gateway.script += [Answer("One moment.", [SEARCH]), Fault(429, [error] if stream else error)]  # As Gemini's.
    with pytest.raises((openai.APIError, anthropic.APIError), match="slow down"):
        ask(gateway, stream)


@each_dialect
@streamed
def test_if_the_search_is_refused_the_whole_request_is_sent(gateway, ask, stream):
    gateway.script += [Answer(calls=[SEARCH]), Fault(400), Answer(calls=[WEATHER])]
    assert ask(gateway, stream).calls == [WEATHER] and names(gateway.sent[-1]) == list(ABOUT)


@each_dialect
@streamed
def test_a_changed_request_that_is_refused_is_sent_again_as_it_came_and_counted(gateway, ask, stream):
    before = metric(gateway, "nlt_requests_resent_total")
    gateway.script += [Fault(400), Answer(calls=[WEATHER]), Fault(400, "ours"), Fault(400, "its own")]
    assert ask(gateway, stream).calls == [WEATHER] and names(gateway.sent[1]) == list(ABOUT)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="its own"):
        ask(gateway, stream)
    assert metric(gateway, "nlt_requests_resent_total") == before + 2


@streamed
def test_reasoning_that_only_a_search_followed_is_not_shown(gateway, stream):
    gateway.script += [Answer("", [SEARCH], "I lack a tool"), Answer("", [WEATHER], "Now I have it")]
    reply = responses(gateway, stream).reply
    assert [item.type for item in reply.output] == ["reasoning", "function_call"] and "I lack" not in str(reply)


@pytest.mark.parametrize("thread", [{"type": "create"}, {"type": "continue", "previous_message_id": "msg_0"}])
@pytest.mark.parametrize("host", ["127.0.0.1", "api.anthropic.com"])
def test_a_thread_gets_no_search_of_ours_and_no_list_that_depends_on_its_turns(thread, host):
    asked = {"model": "claude-sonnet-4-5", "messages": ASKED, "tools": anthropic_tools(), "thread": thread}
    with Provider([Answer("Hello.")]) as provider, taken_for(host, provider) as client:
        assert client.post("/v1/messages", json=asked).status_code == 200
    assert provider.requests == [asked]


@streamed
@pytest.mark.parametrize("query", ["", "?beta=true"])
def test_after_the_providers_search_the_client_gets_one_pass_and_the_bill_has_both(stream, query):
    asked = {"model": "claude-sonnet-4-5", "messages": ASKED, "tools": anthropic_tools(), "stream": stream}
    with Provider([Answer(calls=[WEATHER])]) as provider, taken_for("api.anthropic.com", provider) as client:
        lines = client.post(f"/v1/messages{query}", json=asked).text.splitlines()
        assert metric(client, "nlt_bill_with_gateway_total") == 2 * (INPUT_TOKENS - 0.9 * CACHED_TOKENS)
    parts = [json.loads(line.removeprefix("data:")) for line in lines if "{" in line]
    [usage] = [part["usage"] for part in parts if "usage" in part]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == INPUT_TOKENS
    assert usage["output_tokens"] == 2 * OUTPUT_TOKENS


def test_a_list_past_the_limit_is_cut_to_what_the_searches_asked_for(gateway):
    gateway.script += [Answer(calls=[SEARCH])] * 3 + [Fault(400, "too many tools"), Answer("No luck.")]
    chat(gateway, False, PAST_LIMIT)
    assert len(names(gateway.sent[-1])) == 128 and "get_weather" in names(gateway.sent[-1])


@streamed
@pytest.mark.parametrize("said", ["", "One moment."])
def test_a_stored_reply_is_continued_from_its_last_round(gateway, stream, said):
    gateway.script += [Answer(said, [SEARCH]), Answer(calls=[SEARCH, WEATHER]), Answer("Sunny.")]
    reply = responses(gateway, stream).reply
    call = reply.output[-1].call_id
    result = {"type": "function_call_output", "call_id": call, "output": "sun"}
    responses(gateway, stream, input=[result], previous_response_id=reply.id)
    number = call.split("_")[1]
    assert gateway.sent[-1]["previous_response_id"] == f"resp_{number}"
    assert [item["call_id"] for item in gateway.sent[-1]["input"]] == [f"call_{number}_0", call]


@streamed
def test_the_old_functions_are_narrowed_and_searched(gateway, stream):
    gateway.script += [Answer(calls=[SEARCH]), Answer(calls=[WEATHER])]
    reply = gateway.openai.chat.completions.create(model="m", messages=ASKED, functions=functions(), stream=stream)
    said = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    parts = [part.function_call for part in said if part.function_call]
    assert "".join((part.name or "") + part.arguments for part in parts) == 'get_weather{"a": 1}'
    assert names(gateway.sent[0]) == ["track_parcel", "find_tools"] and "tools" not in gateway.sent[0]
    assert gateway.sent[1]["messages"][-1]["role"] == "function"


def test_tools_in_namespaces_and_items_are_held_back_and_found_in_place(gateway):
    track, weather, *others = ({"type": "function", **tool} for tool in functions())
    spaces = [
        {"type": "namespace", "name": name, "description": name, "tools": tools}
        for name, tools in (("post", [track, *others[:3]]), ("rest", others[3:]))
    ]
    loading = {"type": "additional_tools", "role": "developer", "tools": [weather]}
    gateway.script += [Answer(calls=[SEARCH]), Answer(calls=[WEATHER])]
    responses(gateway, False, tools=spaces, input=[loading, *ASKED])
    first, second = gateway.sent
    assert first["tools"][:-1] == [spaces[0] | {"tools": [track]}] and first["input"] == ASKED
    assert second["input"][0] == loading


def test_a_client_that_defers_tools_itself_is_left_alone(gateway):
    tools = anthropic_tools()
    tools[3]["defer_loading"] = True
    gateway.script.append(Answer("Hello."))
    messages(gateway, False, tools=tools)
    assert gateway.sent[0]["tools"] == tools


def test_anthropics_named_tool_cache_mark_and_headers_are_kept(gateway):
    tools, mark = anthropic_tools(), {"type": "ephemeral", "ttl": "1h"}
    tools[-1]["cache_control"] = mark
    asked = {"model": "m", "messages": ASKED, "tools": tools, "tool_choice": {"type": "tool", "name": "play_jazz"}}
    gateway.script += [Answer("Hello.")] * 2
    gateway.anthropic.beta.messages.create(**asked, max_tokens=9, betas=["some-beta"], extra_query={"beta": "true"})
    assert gateway.provider.paths[-1] == "/v1/messages?beta=true"
    assert gateway.provider.request_headers[-1]["anthropic-beta"] == "some-beta"
    assert gateway.anthropic.messages.count_tokens(**asked).input_tokens > 0
    sent, counted = gateway.sent
    assert names(sent) == ["track_parcel", "play_jazz", "find_tools"] and counted["tools"] == sent["tools"]
    assert [tool.get("cache_control") for tool in sent["tools"]] == [None, None, mark]


def test_the_saving_counts_every_round_and_may_be_negative(gateway):
    def saved(*script):
        gateway.script += script
        body = {"model": f"m{len(script)}", "messages": ASKED, "tools": anthropic_tools()[:9]}
        return int(gateway.post("/v1/messages", json=body).headers["x-nlt-tokens-saved"])

    assert saved(Answer("Hello.")) > 0 > saved(*[Answer(calls=[SEARCH])] * 3, Answer("Hello."))
    assert "nlt_bill_without_gateway_total 0.0" not in gateway.get("/metrics").text


def taken_for(host, provider):
    return in_process(narrowing(provider, host))


def test_where_the_upstream_defers_tools_all_are_sent_with_its_own_search():
    with Provider([Answer(calls=[WEATHER])]) as provider, taken_for("api.anthropic.com", provider) as client:
        asked = {"model": "claude-sonnet-4-5", "messages": ASKED, "tools": anthropic_tools()}
        reply = client.post("/v1/messages", json=asked)
    [sent] = provider.requests
    assert names(sent) == [*ABOUT, "tool_search_tool_bm25"] and reply.json()["content"][-1]["name"] == "get_weather"
    assert [tool["name"] for tool in sent["tools"][:-1] if not tool.get("defer_loading")] == ["track_parcel"]
    assert reply.headers["x-nlt-tools"] == f"1/{len(ABOUT)}"


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"background": True}])
def test_openais_deferred_tools_have_no_limit_and_need_no_hidden_round(more):
    tools = [{"type": "function", **function} for function in functions(PAST_LIMIT)]
    with Provider([Answer(calls=[WEATHER])]) as provider, taken_for("api.openai.com", provider) as client:
        reply = client.post("/v1/responses", json={"model": "gpt-5.4", "input": ASKED, "tools": tools} | more)
    [sent] = provider.requests
    assert names(sent) == list(PAST_LIMIT) and "get_weather" in reply.text
    loaded = [tool for tool in sent["tools"] if not tool.get("defer_loading")]
    assert [tool.get("name", tool["type"]) for tool in loaded] == ["track_parcel", "tool_search"]


@pytest.mark.parametrize("more", [{"n": 2}, {"background": True}, {"conversation": "conv_1"}])
def test_a_list_that_can_get_no_search_is_cut_only_once_it_is_refused(gateway, more):
    route, key = ("/v1/chat/completions", "messages") if "n" in more else ("/v1/responses", "input")
    tools = [{"type": "function", **({"function": f} if "n" in more else f)} for f in functions(PAST_LIMIT)]
    asked = {"model": "m", key: [{"role": "user", "content": "Play some dance music."}], "tools": tools} | more
    gateway.script += [Answer("Taken."), Fault(400, "too many tools"), Answer("Cut.")]
    taken, cut = gateway.post(route, json=asked), gateway.post(route, json=asked)
    assert gateway.sent[:2] == [asked, asked] and "Taken." in taken.text and "Cut." in cut.text
    assert cut.headers["x-nlt-tools"] == f"128/{len(tools)}" and "find_tools" not in names(gateway.sent[2])
    assert len(names(gateway.sent[2])) == 128 and ("conversation" in more or "play_dance" in names(gateway.sent[2]))


@each_dialect
@streamed
def test_a_first_rounds_error_keeps_its_status_and_loses_geminis_array(gateway, ask, stream):
    geminis = [{"error": {"code": 429, "message": "slow down", "status": "RESOURCE_EXHAUSTED"}}]
    gateway.script.append(Fault(429, geminis, {"retry-after": 7}))
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="slow down") as caught:
        ask(gateway, stream)
    assert caught.value.response.json() == geminis[0] and caught.value.response.headers["retry-after"] == "7"
