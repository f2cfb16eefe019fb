"""One reader serves a history, a request and a log."""

import pytest

from nlt_dspy import InputError, lab
from nlt_dspy.conversation.turns import holds_attachment, read_turns, turns_of_request

ARGUMENTS = {"number": 7}
CALL = {"name": "track", "args": ARGUMENTS}
PICTURE = {"type": "image", "source": {}}


def said(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def pydantic_ai():
    from pydantic_ai import messages as m

    return [
        m.ModelRequest([m.SystemPromptPart("Help."), m.UserPromptPart(["Where?", m.CachePoint()])]),
        m.ModelResponse([m.ThinkingPart("Hm."), m.ToolCallPart("track", ARGUMENTS, "a")]),
        m.ModelRequest([m.ToolReturnPart("track", "Leeds", "a")]),
    ]


def langchain():
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    streamed = {"type": "tool_use", "id": "a", "name": "track", "input": {}}
    return [
        HumanMessage("Where?"),
        AIMessage([streamed], tool_calls=[CALL | {"id": "a"}]),
        ToolMessage("Leeds", tool_call_id="a"),
    ]


def gemini():
    return [
        said("user", {"text": "Where?"}, key="parts"),
        said(
            "model", {"text": "Hm.", "thought": True}, {"thoughtSignature": "c2ln", "functionCall": CALL}, key="parts"
        ),
        said("user", {"functionResponse": {"name": "track", "response": "Leeds"}}, key="parts"),
    ]


def ai_sdk():
    call = {"type": "tool-track", "toolCallId": "a", "input": ARGUMENTS, "output": "Leeds"}
    return [said("user", {"type": "text", "text": "Where?"}, key="parts"), said("assistant", call, key="parts")]


@pytest.mark.parametrize("messages", [pydantic_ai, langchain, gemini, ai_sdk])
def test_a_format_reads_the_same_wherever_it_is_given(messages):
    turns = read_turns(messages())
    assert [(turn.role, turn.content, turn.calls, turn.tool) for turn in turns] == [
        ("user", "Where?", (), ""),
        ("assistant", "", (("track", ARGUMENTS),), ""),
        ("tool", "Leeds", (), "track"),
    ]
    assert tuple(turns_of_request(messages())) == turns
    assert [(row.message, row.tools) for row in lab.read_data([messages()])] == [("Where?", ["track"])]


@pytest.mark.parametrize(
    "message", ["Hi", {"role": "narrator", "content": "Hi"}, {"role": "user", "content": {"a": 1}}]
)
def test_what_is_no_message_is_refused_in_a_history(message):
    with pytest.raises(InputError, match="turn 1"):
        read_turns([message])


def test_a_request_may_hold_new_types_and_the_providers_own_calls():
    hosted = [{"type": "mcp_tool_use", "id": "a", "name": "find"}, {"type": "mcp_tool_result", "tool_use_id": "a"}]
    messages = [said("user", "Hi", {"type": "new"}), {"type": "new_call"}, said("assistant", *hosted, "Found.")]
    assert [turn[:3] for turn in turns_of_request(messages)] == [("user", "Hi", ()), ("assistant", "Found.", ())]


def test_a_picture_is_found_in_a_message_or_a_result():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [PICTURE]}
    assert [holds_attachment([said("user", part)]) for part in ("Hi", PICTURE, result)] == [False, True, True]
