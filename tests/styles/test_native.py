import re

import dspy
import pytest
from support.scripted import PERSON, STATUS, TOOLS
from support.server import ChatServer, Fault, Say

import nlt_dspy as nlt

GOOD = Say(calls=[("Order_status", {"order_id": 41})])


def native(server, tools=TOOLS):
    return nlt.Selector(tools, lm=server.lm(), style="native")


def test_tools_reach_a_model_that_dspy_does_not_know():
    with ChatServer([GOOD]) as server:
        selection = native(server)("Where is order 41?")
    assert (selection.tools, selection.calls) == ([STATUS], [nlt.Call(STATUS, {"order_id": "41"})])
    sent = [tool["function"] for tool in server.requests[0]["tools"]]
    assert [tool["description"] for tool in sent] == [tool["description"] for tool in TOOLS]
    assert sent[1]["parameters"] == TOOLS[1]["parameters"]


def test_names_are_made_legal_and_distinct_and_read_back():
    names = ["退货", "查询", "2nd opinion", "a.b_3", "a.b", "a/b", "a+b_7", "a+b", "x" * 100]
    with ChatServer(lambda body: Say(calls=[(tool["function"]["name"], {}) for tool in body["tools"]])) as server:
        assert native(server, names)("All of them").tools == names
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", t["function"]["name"], re.A) for t in server.requests[0]["tools"])


@pytest.mark.parametrize(
    "call", [("Teleport", {}), ("Order_status", '{"order_id": "41'), ("Order_status", {"order_id": ["41"]})]
)
def test_an_invented_broken_or_invalid_call_gets_the_one_retry(call):
    with ChatServer([Say(calls=[call]), GOOD]) as server:
        selection = native(server)("Where is order 41?")
    assert (selection.tools, selection.usage.retried) == ([STATUS], 1)


@pytest.mark.parametrize(
    ("parameters", "kept"),
    [
        ({}, {}),
        ({"type": "object", "properties": {}, "additionalProperties": False}, {}),
        ({"type": "object", "additionalProperties": True}, {"why": "upset"}),
        ({"type": "object", "additionalProperties": {}}, {"why": "upset"}),
    ],
)
def test_arguments_are_dropped_only_for_a_tool_that_takes_none(parameters, kept):
    with ChatServer([Say(calls=[("Escalate", {"why": "upset"})])]) as server:
        selection = native(server, [{"name": "Escalate", "parameters": parameters}])("A human, please")
    assert (selection.calls, selection.usage.retried) == ([nlt.Call("Escalate", kept)], 0)


@pytest.mark.parametrize("empty", [None, "", "\n"])
def test_a_call_that_the_server_dropped_is_asked_for_again_with_that_cause(empty):
    with ChatServer([GOOD, Say(empty), GOOD]) as server:
        selector = native(server)
        selector("Where is order 41?")  # Shows that the server takes tools, so that it is not probed.
        assert selector("Where is order 41?").tools == [STATUS]
    again = server.requests[-1]["messages"][-1]["content"]
    assert "drops a broken call" in again
    assert "max_tokens" not in again


def test_a_reply_with_only_reasoning_is_not_taken_for_a_dropped_call():
    message = {"role": "assistant", "content": None, "reasoning_content": "No tool fits."}
    thought = Fault(200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
    with ChatServer([GOOD, thought]) as server:
        selector = native(server)
        selector("Where is order 41?")
        with pytest.raises(nlt.ReplyError, match="has no text"):
            selector("Hello")


def test_a_server_that_ignores_tools_fails_loudly():
    with ChatServer([Say("Hello!", prompt_tokens=34)]) as server, pytest.raises(nlt.ModelError, match="ignores it"):
        native(server)("Where is order 41?")


def test_a_server_that_honours_tools_may_call_none_and_is_probed_once():
    with ChatServer(["Hello!"]) as server:
        selector = native(server)
        assert selector("Hello").tools == []
        assert selector("Hello").usage.calls == 1


def test_demos_are_shown_as_tool_calls():
    with ChatServer([GOOD]) as server:
        selector = native(server)
        selector.choice.demos = [dspy.Example(message="A human, please", tools=[PERSON])]
        selector("Where is order 41?")
    for messages in (server.requests[0]["messages"], selector.messages("Where is order 41?")):
        assert messages[2]["tool_calls"][0]["function"]["name"] == "Contact_an_agent"


def test_more_tools_than_an_api_takes_are_refused_before_sending():
    with ChatServer([GOOD]) as server, pytest.raises(nlt.InputError, match="128"):
        native(server, [f"tool {number}" for number in range(129)])("Hello")
    assert not server.requests
