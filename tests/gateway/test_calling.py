"""Tool-calling mode: Anthropic's API, the other places for tools, and the statuses of a model's faults."""

import asyncio
import json

import anthropic
import openai
import pytest
from support import world
from support.command import at
from support.decider import DecisionServer
from support.scripted import grid_text, scripted_lm
from support.server import ChatServer, Fault
from support.serving import in_process, serving

import nlt_dspy as nlt
from nlt_dspy.gateway.calling import Caller
from nlt_dspy.gateway.dialects import DIALECTS
from nlt_dspy.serve.service import Served, Service

pytestmark = [pytest.mark.slow, pytest.mark.model]
ASKED = [{"role": "user", "content": "What is the weather in Porto?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city.", "parameters": SCHEMA}
TOOL = {"type": "custom", "name": "get_weather", "description": "The weather in a city.", "input_schema": SCHEMA}


def geminis(status, text, code):
    return Fault(status, [{"error": {"code": status, "message": text, "status": code}}])


FAULTS = {
    "overflow": (Fault(400, "This model's maximum context length is 8192 tokens."), 400, "context_length_exceeded"),
    "filtered": (Fault(400, "The prompt was flagged by the content filter."), 400, "content_filter"),
    "limited": (Fault(429, "Rate limit reached.", {"Retry-After": 90}), 429, "rate_limit_exceeded"),
    "spent": (
        Fault(429, {"error": {"message": "No credit.", "code": "insufficient_quota"}}),
        429,
        "insufficient_quota",
    ),
    "gemini-long": (
        geminis(400, "The input token count (9) exceeds the maximum number of tokens allowed (8).", "INVALID_ARGUMENT"),
        400,
        "context_length_exceeded",
    ),
    "gemini-busy": (
        geminis(429, "You exceeded your current quota. Please retry in 90s.", "RESOURCE_EXHAUSTED"),
        429,
        "rate_limit_exceeded",
    ),
}


def model(body):
    system, asked = body["messages"][0]["content"], body["messages"][-1]["content"]
    if fault := next((fault for name, (fault, *_) in FAULTS.items() if f"fault {name}" in asked), None):
        return fault
    if system.startswith("You choose tools"):
        return grid_text({"get_weather": "Sunny" not in asked})
    return '[{"city": "Porto"}]' if "Tool: " in asked else f"Told: {system.splitlines()[-1]}"


@pytest.fixture(scope="module")
def gateway():
    with ChatServer(model) as server, serving(*at(server)) as client:
        client.openai = openai.OpenAI(base_url=client.api, api_key="none", max_retries=0)
        client.anthropic = anthropic.Anthropic(base_url=str(client.base_url), api_key="none", max_retries=0)
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_gets_a_call_and_then_an_answer(gateway, stream):
    def reply_to(messages):
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        asked = {"model": "m", "max_tokens": 99, "system": system, "tools": [TOOL], "messages": messages}
        if not stream:
            return gateway.anthropic.messages.create(**asked, tool_choice={"type": "auto"})
        with gateway.anthropic.messages.stream(**asked) as events:
            return events.get_final_message()

    first = reply_to(ASKED)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Porto"})
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    last = reply_to([*ASKED, {"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}])
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Told: Be brief.") and last.usage.input_tokens


def test_tokens_are_counted(gateway):
    count = gateway.anthropic.messages.count_tokens
    bare = count(model="m", messages=ASKED).input_tokens
    assert 0 < bare < count(model="m", messages=ASKED, tools=[TOOL]).input_tokens


def test_calls_come_back_in_the_form_that_their_tools_came_in(gateway):
    [choice] = gateway.openai.chat.completions.create(model="m", messages=ASKED, functions=[FUNCTION]).choices
    assert choice.finish_reason == "function_call"
    assert json.loads(choice.message.function_call.arguments) == {"city": "Porto"}
    space = {"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", **FUNCTION}]}
    [call] = gateway.openai.responses.create(model="m", input=ASKED, tools=[space]).output
    assert (call.namespace, call.name) == ("sky", "get_weather")


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("tools", [False, True], ids=["answering", "selecting"])
def test_a_models_fault_keeps_its_meaning(gateway, name, tools):
    _, status, code = FAULTS[name]
    asked = {"model": "m", "messages": [{"role": "user", "content": f"fault {name}"}]}
    with pytest.raises(openai.APIStatusError) as failed:
        gateway.openai.chat.completions.create(**asked, tools=[{"type": "function", "function": FUNCTION}] * tools)
    assert (failed.value.status_code, failed.value.code) == (status, code)
    assert failed.value.response.headers.get("retry-after") == ("90" if code == "rate_limit_exceeded" else None)
    with pytest.raises(anthropic.APIStatusError) as failed:
        gateway.anthropic.messages.create(**asked, max_tokens=9, tools=[TOOL] * tools, stream=True)
    assert (failed.value.status_code, failed.value.body["type"]) == (status, "error")


def reply_with(model, tools, messages):
    """The calls that a gateway with no program makes."""
    lm = scripted_lm(model)
    request = DIALECTS["/v1/chat/completions"](json.dumps({"tools": tools, "messages": messages}).encode())
    return asyncio.run(Caller(nlt.Selector(["Other"], lm=lm), None).complete(request)).calls


def picking(name, values):
    def reply(request):
        if request.system.startswith("You choose tools"):
            return grid_text({name: True})
        return values if "JSON" in request.system else "Yes"

    return reply


@pytest.mark.parametrize("strict", [True, False])
def test_a_call_has_its_defaults_its_nulls_and_its_empty_text(strict):
    properties = {"note": {"type": "string"}, "tag": {"type": ["string", "null"]}, "size": {"default": 2}}
    schema = {"type": "object", "properties": properties, "required": ["note", "size"]}
    tool = {"type": "function", "function": {"name": "set_note", "strict": strict, "parameters": schema}}
    [call] = reply_with(picking("set_note", '[{"note": ""}]'), [tool], [{"role": "user", "content": "Clear the note"}])
    assert json.loads(call["function"]["arguments"]) == {"note": "", "size": 2} | ({"tag": None} if strict else {})


@pytest.mark.parametrize(("ending", "calls"), [(", and run them again", 1), ("", 0)])
def test_a_call_is_repeated_only_if_the_message_says_so(ending, calls):
    messages = [{"role": "user", "content": f"Run the tests, fix the file{ending}"}]
    for name in ("run_tests", "fix_file"):
        call = {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": "1"},
        ]
    tool = {"type": "function", "function": {"name": "run_tests"}}
    assert len(reply_with(picking("run_tests", "[{}]"), [tool], messages)) == calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stops", "text", "met"),
    [(["four", "e tw"], "Told: on", "e tw"), (["Told"], "", "Told"), (["four!"], "Told: one two four", None)],
)
def test_an_answer_ends_at_a_stop_sequence(gateway, stream, stops, text, met):
    told = [{"role": "system", "content": "one two four"}, *ASKED]
    reply = gateway.openai.chat.completions.create(model="m", messages=told, stop=stops, stream=stream)
    pieces = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(piece.content or "" for piece in pieces) == text
    asked = {"model": "m", "max_tokens": 99, "system": "one two four", "messages": ASKED, "stop_sequences": stops}
    if stream:
        with gateway.anthropic.messages.stream(**asked) as events:
            reply = events.get_final_message()
    else:
        reply = gateway.anthropic.messages.create(**asked)
    assert (reply.content[0].text, reply.stop_sequence) == (text, met)
    assert reply.stop_reason == ("stop_sequence" if met else "end_turn")
    assert reply.usage.input_tokens > 0


def test_a_stop_that_is_no_text_is_refused_by_name(gateway):
    with pytest.raises(openai.BadRequestError, match=r"stop\[1\]: Input should be"):
        gateway.openai.chat.completions.create(model="m", messages=ASKED, stop=[1])


def test_the_model_is_told_of_an_image_that_it_cannot_see(gateway):
    def answer(*parts):
        messages = [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, *parts]}]
        return gateway.openai.chat.completions.create(model="m", messages=messages).choices[0].message.content

    assert "cannot see" in answer({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})
    assert "cannot see" not in answer()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]}
    reply = gateway.anthropic.messages.create(model="m", max_tokens=99, messages=[*ASKED, called, result])
    assert "cannot see" in reply.content[0].text


def test_a_model_that_only_decides_is_refused_by_name_before_it_is_asked():
    with DecisionServer(lambda *_: 0.9) as server:
        client = in_process(Service(Served(world.selector("typesafe/jev", api_base=server.url))))
        reply = client.post("/v1/responses", json={"input": ASKED, "tools": [{"type": "function", **FUNCTION}]})
        assert reply.status_code == 400 and not server.asked
        assert "jev only answers yes-or-no questions. Serve with a chat --model" in reply.text
        assert "/v1/responses" not in client.get("/openapi.json").json()["paths"]
        assert client.post("/select", json={"message": "a parcel"}).json()["tools"]


def test_anthropics_tool_choice_of_none_gets_an_answer(gateway):
    asked = {"model": "m", "max_tokens": 99, "messages": ASKED, "tools": [TOOL], "tool_choice": {"type": "none"}}
    assert gateway.anthropic.messages.create(**asked).stop_reason == "end_turn"
