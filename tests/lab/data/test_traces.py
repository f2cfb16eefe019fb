"""Traces, MLflow's evaluation datasets, and conversations that a server keeps."""

import json
from pathlib import Path

import pytest
from support.command import ROOT, nlt

from nlt_dspy import InputError, lab, read_tools

CASES = ROOT / "tests" / "cases"
TRACES = CASES / "traces"
ASKED = "Will it rain in Oslo?"
WEATHER = {"name": "get_weather", "arguments": {"city": "Oslo"}}
USER = {"role": "user", "content": ASKED}
SUNNY = {"role": "assistant", "content": "It is sunny."}


def labels(source):
    return [(row.message, row.tools) for row in lab.read_data(source)]


def step(name, **arguments):
    calling = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": name, "arguments": arguments}}]}
    return [calling, {"role": "tool", "tool_call_id": name, "content": "Done"}]


@pytest.mark.parametrize("name", ["responses-text-input.jsonl", "openinference.jsonl"])
def test_a_span_gives_one_row_with_its_call(name):
    assert [(row.message, row.calls) for row in lab.read_data(TRACES / name)] == [(ASKED, [WEATHER])]


def test_a_stream_that_was_not_recorded_makes_no_row():
    with pytest.raises(InputError, match="not recorded, as a stream"):
        lab.read_data(TRACES / "unrecorded-stream.jsonl")


def test_a_span_with_no_reply_is_counted():
    span = json.loads((TRACES / "openinference.jsonl").read_text())
    cut = {"name": "chat", "span_id": "1", "attributes": span["attributes"] | {"output.value": None}}
    with pytest.warns(UserWarning, match="row 2: .* not recorded"):
        assert labels([span, cut]) == [(ASKED, ["get_weather"])]


def test_turns_that_the_server_keeps_are_joined():
    first, second = lab.read_data(TRACES / "responses-kept-on-server.jsonl")
    assert (first.message, second.message, second.tools) == (ASKED, "And the second one?", ["get_weather"])
    assert [turn["content"] for turn in second.history] == [ASKED, "", "sun-result", "It is sunny."]
    assert (second.history[2]["name"], second.group) == ("get_weather", first.group)


@pytest.mark.parametrize(
    "sent",
    [
        {"input": "And then?", "previous_response_id": "resp_0"},
        {"input": "And then?", "conversation": {"id": "conv_0"}},
        {"messages": [{"role": "user", "content": "And then?"}], "thread": {"previous_message_id": "msg_0"}},
    ],
)
def test_a_turn_whose_earlier_ones_are_absent_is_counted_and_left_out(sent):
    lines = [{"request": sent, "response": SUNNY | {"type": "message"}}, {"messages": [USER, SUNNY]}]
    with pytest.warns(UserWarning, match="1 continue a conversation"):
        assert labels(lines) == [(ASKED, [])]


def test_an_expectation_wins_over_the_logged_call_unless_it_was_withdrawn():
    [row] = lab.read_data(TRACES / "with-expectation.jsonl")
    assert (row.tools, row.get("calls")) == (["human_fixed_tool"], None)
    trace = json.loads((TRACES / "with-expectation.jsonl").read_text())
    trace["info"]["assessments"][0]["valid"] = False
    assert labels([trace]) == [(ASKED, ["get_weather"])]


@pytest.mark.parametrize("expected", [[], ["find"], ["find", "get_weather"]])
def test_an_expectation_stands_for_all_steps_of_its_turn(expected):
    messages = [USER, *step("find", town="Oslo"), *step("get_weather"), SUNNY]
    line = {"messages": messages, "expected_tool_calls": [{"name": name} for name in expected]}
    later = {"messages": [*messages, {"role": "user", "content": "Thanks"}, SUNNY]}
    rows = lab.read_data([line, later])
    assert [row.tools for row in rows] == [expected, []]


def test_mlflows_own_traces_and_datasets(own_tracing):
    import mlflow
    from mlflow.genai.datasets import create_dataset

    @mlflow.trace(span_type="CHAT_MODEL")
    def complete(messages):
        return {"choices": [{"message": step("find")[0]}]}

    complete([USER])
    key = mlflow.get_trace(mlflow.get_last_active_trace_id(), flush=True).info.trace_id
    assert labels(mlflow.search_traces(return_type="list")) == [(ASKED, ["find"])]
    mlflow.log_expectation(trace_id=key, name="expected_tool_calls", value=[WEATHER])
    traces = mlflow.search_traces(return_type="list")
    for source in (traces, mlflow.search_traces()):
        assert [(row.message, row.calls) for row in lab.read_data(source)] == [(ASKED, [WEATHER])]

    dataset = create_dataset("weather").merge_records(traces)
    dataset.merge_records([{"inputs": {"question": "Hi"}, "expectations": {"expected_tool_calls": []}}])
    dataset.to_df().to_json("dataset.json", orient="records")
    for source in (dataset, "dataset.json"):
        assert sorted(labels(source)) == [("Hi", []), (ASKED, ["get_weather"])]
    assert nlt("init", "desk", "--from", "dataset.json").code == 0
    dataset.merge_records([{"inputs": {"messages": [USER, SUNNY, USER]}, "outputs": "It is sunny."}])
    with pytest.raises(InputError, match="no labels"):
        lab.read_data(dataset)


def test_a_list_of_conversations_is_a_log():
    ran = nlt("init", "desk", "--from", CASES / "files" / "list-of-requests.json")
    assert "Read 3 rows" in ran.err
    tools = read_tools("desk/task.yaml")
    assert (len(tools), tools[0].description) == (3, "Lists the lockers of a town.")
    assert labels([{"chats": [[USER, SUNNY], [USER | {"content": "Hi"}, SUNNY]]}]) == [(ASKED, []), ("Hi", [])]


def test_a_file_that_holds_nothing_known_says_what_was_looked_for():
    Path("other.json").write_text('{"win": true}')
    said = nlt("init", "desk", "--from", "other.json").err
    assert all(words in said for words in ("no tools were found", "conversation", "rows"))
