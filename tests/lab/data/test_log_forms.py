"""Logs in the forms that frameworks export, and what a log does not teach."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.command import nlt

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.fitting.linear import FoldRidge
from nlt_dspy.lab.optimizers.demos import with_demos
from nlt_dspy.lab.tracking.runs import program_files
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task

ASKED, ARGS = "Where is parcel 7?", {"number": 7}
CALL = {"name": "track", "arguments": ARGS}
SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, schema=SCHEMA):
    return {"type": "function", "function": {"name": name, "description": f"Can {name}.", "parameters": schema}}


def calling(name="track", key="a"):
    function = {"name": name, "arguments": json.dumps(ARGS)}
    return said("assistant", None, tool_calls=[{"id": key, "type": "function", "function": function}])


def log(*lines):
    Path("log.jsonl").write_text("".join(json.dumps(line, default=str) + "\n" for line in lines))
    return "log.jsonl"


def labels(path):
    return [(row.message, row.tools) for row in lab.read_data(path)]


def assert_tracks(path):
    assert [(row.message, row.calls) for row in lab.read_data(path)] == [(ASKED, [CALL])]


USER, DONE, RESULT = said("user", ASKED), said("assistant", "In Leeds."), said("tool", "Leeds", tool_call_id="a")
ITEM = {"type": "function_call", "call_id": "a", "name": "track", "arguments": json.dumps(ARGS)}
REPLIES = {
    "anthropic-mcp": [said("assistant", [{"type": "mcp_tool_use", "id": "a", "name": "track", "input": ARGS}])],
    "ai-sdk": [said("assistant", [{"type": "tool-call", "toolCallId": "a", "toolName": "track", "input": ARGS}])],
    "ai-sdk-ui": [{"role": "assistant", "parts": [{"type": "tool-track", "toolCallId": "a", "input": ARGS}]}],
    "bedrock": [said("assistant", [{"toolUse": {"toolUseId": "a", "name": "track", "input": ARGS}}])],
    "gemini": [{"role": "model", "parts": [{"functionCall": {"name": "track", "args": ARGS}}]}],
    "gemini-signed": [{"role": "model", "parts": [{"thoughtSignature": "c2ln"}, {"functionCall": CALL}]}],
    "swift": [said("tool_call", f"<think>Hm.</think>{json.dumps(CALL)}"), said("tool_response", "Leeds")],
    "hermes": [said("assistant", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>")],
    "responses": [{"type": "web_search_call", "id": "w"}, ITEM, {"type": "function_call_output", "call_id": "a"}],
    "sharegpt": [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "Leeds"}],
}
LINES = {name: {"messages": [USER, *reply]} for name, reply in REPLIES.items()} | {
    "other-key": {"reward": 1, "traj": [USER, calling(), RESULT, DONE], "info": {"actions": [{"name": "other"}]}},
    "pair": {"request": {"messages": [USER]}, "response": {"choices": [{"message": calling()}]}},
    "responses-pair": {"input": ASKED, "output": [ITEM]},
    "bedrock-invocation": {
        "input": {"inputBodyJson": {"messages": [said("user", [{"guardContent": {"text": {"text": ASKED}}}])]}},
        "output": {"outputBodyJson": {"output": {"message": REPLIES["bedrock"][0]}, "stopReason": "tool_use"}},
    },
    "gemini-pair": {
        "request": {"contents": [{"parts": [{"text": ASKED}]}]},
        "response": {"candidates": [{"content": REPLIES["gemini"][0], "finishReason": "STOP"}]},
    },
    "gemini-sdk": {
        "contents": ASKED,
        "config": {"tool_config": {"function_calling_config": {"mode": "MODE_UNSPECIFIED"}}},
        "response": {"candidates": [{"content": REPLIES["gemini"][0]}]},
    },
    "langfuse-responses": {"type": "GENERATION", "input": ASKED, "output": ITEM},
    "langfuse": {"type": "GENERATION", "input": json.dumps([USER, said("tool", tool("track"))]), "output": calling()},
}


@pytest.mark.parametrize("form", LINES)
def test_a_form_is_read_from_lines_and_by_init_from_a_list(form):
    assert_tracks(log(LINES[form]))
    Path("log.json").write_text(json.dumps([LINES[form]], indent=1))
    assert nlt("init", "desk", "--from", "log.json").code == 0
    assert nlt_dspy.load("desk", "none").program.task.names == ["track"]


def test_langchains_own_dumps():
    from langchain_core.load import dumpd
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

    use = {"type": "tool_use", "id": "a", "name": "track", "input": ARGS}
    reply = AIMessage([use], tool_calls=[{"name": "track", "args": ARGS, "id": "a"}])
    end = AIMessage("In Leeds.", response_metadata={"model_name": "m", "finish_reason": "stop"})
    messages = [HumanMessage(ASKED), reply, ToolMessage("Leeds", tool_call_id="a"), end]
    for dumped in (messages_to_dict(messages), dumpd(messages), [own.model_dump() for own in messages]):
        assert_tracks(log({"messages": dumped}))


def test_pydantic_ais_messages_and_its_opentelemetry_spans():
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.instrumented import InstrumentationSettings

    def track(number: int) -> str:
        return "Leeds"

    def answer(messages, _):
        return ModelResponse([ToolCallPart("track", ARGS) if len(messages) == 1 else TextPart("In Leeds.")])

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    agent = Agent(FunctionModel(answer), tools=[track])
    agent.instrument = InstrumentationSettings(tracer_provider=provider)
    assert_tracks(log({"messages": json.loads(agent.run_sync(ASKED).all_messages_json())}))
    spans = exporter.get_finished_spans()
    assert_tracks(log(*(json.loads(span.to_json()) for span in spans)))
    assert lab.read_data("log.jsonl")[0].offered == ("track",)
    data = TracesData()
    scope = data.resource_spans.add().scope_spans.add()
    for span in spans:
        own = scope.spans.add(name=span.name, trace_id=b"t" * 16, span_id=span.context.span_id.to_bytes(8))
        for key, value in span.attributes.items():
            own.attributes.add(key=key).value.string_value = str(value)
    assert_tracks(log(MessageToDict(data)))


def test_mlflows_traces(own_tracing):
    import mlflow
    from openai.types.chat import ChatCompletion

    @mlflow.trace(span_type="CHAT_MODEL")
    def complete(messages, tools):
        choice = {"index": 0, "finish_reason": "stop", "message": calling() if len(messages) == 1 else DONE}
        return ChatCompletion(id="c", created=0, model="m", object="chat.completion", choices=[choice])

    @mlflow.trace(span_type="AGENT")
    def agent(messages):
        complete(messages, [tool("track")])
        mlflow.trace(lambda: "Leeds", name="track", span_type="TOOL")()
        return complete([*messages, calling(), RESULT], [tool("track")]).choices[0].message.content

    agent([USER])
    trace = mlflow.get_trace(mlflow.get_last_active_trace_id(), flush=True)
    Path("trace.json").write_text(trace.to_json(pretty=True))
    assert_tracks("trace.json")
    assert_tracks(log(trace.to_dict()))
    assert_tracks(log(trace.to_pandas_dataframe_row()))


@pytest.mark.parametrize(
    ("reply", "field"),
    [
        ([said("assistant", [{"type": "text", "text": "Wait."}, {"type": "errand", "do": "x"}])], r"content\[1\]"),
        ([said("assistant", "Wait.", actions=["track"])], "actions"),
        ([said("assistant", "Wait.", steps=[{"op": "track", "with": {"city": "Leeds"}}])], "steps"),
        ([said("assistant", "Wait.", metadata={"next": CALL})], "metadata.next"),
        ([said("assistant", {"text": "Wait.", "tool_calls": [CALL]})], "content.tool_calls"),
        ([said("assistant", "Wait.", op="track", args=ARGS)], "args"),
        ([said("assistant", "", plan=["track"])], "plan"),
        ([said("assistant", "Wait.", tool_calls=[{"op": "track"}])], "tool_calls"),
        ([said("assistant", "Wait.", finish_reason="tool_calls")], r"\[1\]"),
        ([said("assistant", '<function=track>{"number": 7}</function>')], "content"),
        ([said("assistant", json.dumps(CALL))], "content"),
        ([said("assistant", "Wait."), RESULT], r"messages\[2\]"),
        ([said("planner", "track"), DONE], "planner"),
        ([{"type": "errand_call", "name": "track"}, DONE], "errand_call"),
    ],
)
def test_a_call_in_an_unknown_form_is_refused_by_line_and_field(reply, field):
    with pytest.raises(InputError, match=f"line 2, .*{field}"):
        lab.read_data(log({"messages": [USER, DONE]}, {"messages": [USER, *reply]}))


@pytest.mark.parametrize("key", ["steps", "tools"])
def test_a_call_beside_the_messages_is_refused(key):
    with pytest.raises(InputError, match=key):
        lab.read_data(log({"messages": [USER, DONE], key: [CALL]}))


@pytest.mark.parametrize(
    "rest",
    [
        {"response": {"message": DONE, "tool_calls": [CALL]}},
        {"response": {"message": DONE, "tools": ["track"]}},
        {"response": {"output": {"message": DONE}, "stopReason": "tool_use"}},
        {"response": {"candidates": [{"content": DONE}], "automatic_function_calling_history": REPLIES["gemini"]}},
        {"response": [{"candidates": [{"content": own}]} for own in (DONE, *REPLIES["gemini"])]},
        {"response": f"data: {json.dumps({'choices': [{'delta': calling()}]})}"},
        {"response": str(calling())},
        {"response": f"I will look.\n```json\n{json.dumps(CALL)}\n```"},
        {"response": "Thought: look it up.\nAction: track[7]"},
        {"response": "Code:\n```py\nfound = track(number=7)\n```"},
        {"response": "<start_function_call>call:track{number:7}<end_function_call>"},
        {"response": DONE, "skills_used": ["track"]},
        {"response": DONE, "action": "track"},
        {"response": DONE, "events": [{"type": "tool_call", "name": "other"}]},
        {"response": calling(), "log": [CALL, {"name": "other", "arguments": ARGS}]},
    ],
)
def test_a_call_in_or_around_a_reply_is_refused(rest):
    with pytest.raises(InputError, match="line 2, "):
        lab.read_data(log(LINES["pair"], {"messages": [USER], "tools": [tool("track")], **rest}))


@pytest.mark.parametrize(
    "reply", [{"candidates": [{"content": DONE, "finishReason": "MALFORMED_FUNCTION_CALL"}]}, {"spoken": "In Leeds."}]
)
def test_a_reply_that_failed_or_is_not_understood_is_counted_and_makes_no_row(reply):
    with pytest.warns(UserWarning, match="1 have a reply that failed"):
        assert labels(log({"messages": [USER], "response": reply}, LINES["pair"])) == [(ASKED, ["track"])]


def test_a_loggers_own_fields_are_no_calls():
    chat, logger = {"messages": [said("user", "hi"), DONE]}, {"function_name": "handler"}
    assert labels(log(chat | {"action": "chat.done", "tools": [tool("track")]})) == [("hi", [])]
    with pytest.raises(InputError, match="function_name"):  # This may be how the log names its calls.
        lab.read_data(log(chat | logger, chat | logger))


def test_geminis_schemas_are_read():
    shouted = {"type": "OBJECT", "properties": {"number": {"type": "INTEGER"}}}
    declared = [{"name": "find", "parametersJsonSchema": SCHEMA}, {"name": "track", "parameters": shouted}]
    line = LINES["gemini"] | {"tools": [{"functionDeclarations": declared}]}
    assert nlt("init", "desk", "--from", log(line)).code == 0
    assert [own.properties for own in nlt_dspy.load("desk", "none").task.tools] == [SCHEMA["properties"]] * 2


def test_harmless_fields_are_read():
    extras = {"id": "m", "name": "helper", "tool_calls": None, "usage": {"tool_calls": 0}, "annotations": []}
    reply = said("assistant", "Use `<tool_call>` tags.", metadata={"model": "m", "user": {"plan": "pro"}}, **extras)
    line = {"messages": [USER, reply], "parallel_tool_calls": True, "tool_choice": "auto", "tags": ["live"]}
    assert labels(log(line | {"tool_schemas": [tool("track")], "turns": 2})) == [(ASKED, [])]


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        ({"tools": []}, [DONE]),
        ({"tool_choice": "none"}, [DONE]),
        ({"tool_choice": {"type": "function", "function": {"name": "track"}}}, [calling()]),
        ({"tool_choice": {"type": "tool", "name": "track"}}, [calling(), RESULT, DONE]),
        ({}, [{"type": "web_search_call"}, DONE]),
    ],
)
def test_a_request_with_no_choice_makes_no_row(settings, reply):
    free = {"messages": [said("user", "hi"), DONE]}
    with pytest.warns(UserWarning, match="teach nothing"):
        assert labels(log({"messages": [USER, *reply], **settings}, free)) == [("hi", [])]


def test_each_turn_keeps_the_offer_of_its_own_request():
    first = {"messages": [USER, DONE] * 2, "tools": [tool("refund"), tool("other")]}
    second = {"messages": [*first["messages"], USER, calling()], "tools": [tool("track"), tool("refund")]}
    task = Task.parse({"name": "desk", "tools": [{"name": "track"}, {"name": "refund"}]}, "task")
    assert [row.offered for row in rows_for(task, log(first, second))] == [("refund",), ("refund",), None]


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    "head",
    [[], [said("user", "They asked about parcels.")], [said("user", "Summary: parcels."), said("assistant", "OK.")]],
)
def test_a_trimmed_history_counts_each_turn_once(head, newest_first):
    turns = [said(role, f"{role} {number}") for number in range(8) for role in ("user", "assistant")]
    lines = [{"messages": head * (end > 6) + turns[max(end - 6, 0) : end]} for end in range(2, 17, 2)]
    rows = lab.read_data(log(*(lines[::-1] if newest_first else lines)))
    assert ([row.message for row in rows], len({row.group for row in rows})) == ([f"user {n}" for n in range(8)], 1)


def test_conversations_that_only_end_alike_stay_apart():
    ending = [said("assistant", "Sure?"), said("user", "yes"), DONE]
    lines = [[said("user", "Stop 7"), *ending], [said("user", "Stop 8"), *ending, USER, DONE]]
    assert len(labels(log(*({"messages": own} for own in lines)))) == 5


def test_an_odd_schema_does_not_refuse_the_log():
    tools = [tool("track", {"type": "object", "properties": {"number": {"type": "whole"}}}), tool("refund")]
    assert nlt("init", "desk", "--from", log({"messages": [USER, calling()], "tools": tools})).code == 0
    assert [list(own.properties) for own in nlt_dspy.load("desk", "none").program.task.tools] == [["number"]] * 2


@pytest.mark.parametrize("text", ["text,tools,intent\nhi,,\nWhere,,track", "text,tools,track\nhi,,0\nWhere,,1"])
def test_an_empty_tools_column_yields(text):
    Path("rows.csv").write_text(text)
    assert labels("rows.csv") == [("hi", []), ("Where", ["track"])]


@pytest.mark.parametrize("width", [5, 80])
def test_a_head_is_fitted_on_its_known_rows_alone(width):
    random = np.random.default_rng(0)
    dense, targets = random.normal(size=(40, width)).astype("f4"), random.random((40, 2)) < 0.5
    unknown = np.column_stack([np.arange(40) < 15, np.zeros(40, bool)])
    heads = FoldRidge(dense, None, targets, 1.0, unknown).heads(np.ones(40, bool))
    for column in range(2):
        alone = FoldRidge(dense, None, targets, 1.0).heads(~unknown[:, column])
        assert heads[:, column] == pytest.approx(alone[:, column], abs=0.01)


@pytest.mark.model
def test_a_tool_that_was_not_offered_is_neither_learned_nor_measured_as_no():
    places = [f"{thing} {number}" for thing in ("parcel", "order") for number in range(30)]
    both, lines = [tool("track"), tool("refund")], []
    for number, place in enumerate(places):
        reply, tools = (calling(), both) if number % 4 == 0 else (DONE, both[1:])
        lines.append({"messages": [said("user", f"Where is my {place}?"), reply], "tools": tools})
        lines.append({"messages": [said("user", f"Pay me back for {place}"), calling("refund")], "tools": both})
    assert nlt("init", "desk", "--from", log(*lines)).code == 0
    selector = lab.compile(nlt_dspy.load("desk", "none"), "log.jsonl", track=False, progress=False)
    assert selector("Where is my parcel 99?").tools == ["track"]
    assert all(outcome.exact for outcome in lab.evaluate(selector, "log.jsonl", track=False).outcomes)


@pytest.mark.parametrize("style", ["grid", "names", "ask"])
def test_a_demo_does_not_teach_that_a_tool_which_was_not_offered_is_not_needed(style):
    program = nlt_dspy.Selector([tool("track"), tool("refund")], lm="none", style=style).program

    def prompt(*offered):
        return program_files(with_demos(program, [Row(message=ASKED, offered=offered)]))["prompt.txt"]

    assert "Not available for this message: track" in prompt("refund")
    assert "Not available" not in prompt("refund", "track")


@pytest.mark.model
def test_a_dialogue_that_lacked_the_tool_does_not_teach_that_no_call_is_due():
    both, lines = [tool("track"), tool("refund")], []
    for number in range(60):
        opening = [said("user", f"Hello, this is customer {number}"), said("assistant", "How can I help?")]
        tracked, tools = (calling(), both) if number % 5 == 0 else (DONE, both[1:])
        turns = [(f"Where is my parcel {number}?", tracked, tools)]
        if number % 3 == 0:
            turns += [(f"Pay me back for order {number}", calling("refund"), both)]
            turns += [(f"Nothing, have a nice day {number}", DONE, both)]
        lines += [{"messages": [*opening, said("user", text), reply], "tools": own} for text, reply, own in turns]
    assert nlt("init", "desk", "--from", log(*lines)).code == 0
    selector = lab.compile(nlt_dspy.load("desk", "none"), "log.jsonl", track=False, progress=False)
    assert selector.program.screen.dialogue is not None
    assert selector("Where is my parcel 99?", history=opening).scores["track"] > 0.5
    assert selector("Nothing, have a nice day", history=opening).tools == []
