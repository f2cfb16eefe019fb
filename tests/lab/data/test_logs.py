"""Chat logs as rows."""

import json
from pathlib import Path

import pytest
from support.command import SHOP, nlt
from support.scripted import grid_text, scripted_lm

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.lab.data.labels import rows_for, rows_of
from nlt_dspy.lab.data.splits import apart_from, clusters

QUIET = {"track": False, "progress": False}


def said(role, content):
    return {"role": role, "content": content}


def openai(name, **arguments):
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [said("assistant", None) | {"tool_calls": [call]}, said("tool", "Done") | {"tool_call_id": "a"}]


def anthropic(name, **arguments):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Done"}]}
    return [
        said("assistant", [{"type": "tool_use", "id": "a", "name": name, "input": arguments}]),
        said("user", [result]),
    ]


def chat(form=openai, number=7):
    opening = [said("system", "Help."), said("user", "hi"), said("assistant", "Hello."), said("user", f"Stop {number}")]
    return [*opening, *form("cancel_order", order_id=number), said("assistant", "Stopped."), said("user", "Thanks")]


def log(*chats, **more):
    Path("log.jsonl").write_text("".join(json.dumps({"messages": messages, **more}) + "\n" for messages in chats))
    return "log.jsonl"


@pytest.mark.parametrize("form", [openai, anthropic])
def test_each_answered_user_turn_is_a_row_of_one_group(form):
    first, second = lab.read_data(log(chat(form)))
    assert (first.message, first.tools, first.group) == ("hi", [], second.group)
    assert (second.calls, len(second.history)) == ([{"name": "cancel_order", "arguments": {"order_id": 7}}], 2)


def test_an_agent_with_several_steps_also_has_a_row_after_each_result():
    rows = rows_of(log([said("user", "Stop it"), *openai("find"), *openai("cancel"), said("assistant", "Stopped.")]))
    assert [(row.tools, len(row.conversation.steps)) for row in rows] == [(("find",), 0), (("cancel",), 2), ((), 4)]


def test_a_line_that_a_later_one_continues_is_not_counted_twice():
    assert len(lab.read_data(log(chat()[:3], chat()[:5], chat()))) == 2


def test_a_common_greeting_does_not_tie_conversations_together():
    assert len(set(clusters(rows_of(log(*(chat(number=number) for number in range(9))))))) == 9


def test_rows_of_a_long_conversation_keep_a_bounded_history():
    rows = lab.read_data(log([said(role, f"{n}") for n in range(600) for role in ("user", "assistant")]))
    assert (len(rows), len(rows[-1].history), rows[-1].history[-1]["content"]) == (600, 100, "598")


def test_init_takes_the_listed_tools_and_those_that_are_only_called():
    listed = [{"type": "function", "function": {"name": "track", "description": "where it is"}}]
    assert nlt("init", "desk", "--from", log(chat(), chat(number=8), tools=listed)).code == 0
    task = nlt_dspy.load("desk", "none").program.task
    assert [(tool.name, list(tool.properties)) for tool in task.tools] == [
        ("track", []),
        ("cancel_order", ["order_id"]),
    ]
    assert len(rows_for(task, "desk/train.jsonl")) == 4


@pytest.mark.model
def test_a_screen_that_learned_from_dialogues_follows_a_yes_and_a_no(shop_program):
    selector, history = (
        nlt_dspy.load(shop_program),
        [said("user", "Order 12 is late."), said("assistant", "Shall I cancel it?")],
    )
    assert [selector(reply, history).tools for reply in ("yes please", "no, don't")] == [["Cancel order"], []]


@pytest.mark.model
def test_a_screen_that_saw_only_single_messages_leaves_a_short_reply_to_the_model():
    rows = [row for row in lab.read_data(SHOP / "train.jsonl") if "history" not in row][:60]
    program = lab.compile(nlt_dspy.load(SHOP, "none"), rows, **QUIET).program.but(sure=0.0)
    selector = nlt_dspy.Selector(program, lm=scripted_lm([grid_text(dict.fromkeys(program.task.names, False))]))
    assert selector("Cancel it").source == "screen"
    assert selector("yes please", [said("assistant", "Shall I cancel it?")]).source == "lm"


@pytest.mark.parametrize("tasks", [("a", "a", "b"), (0, 0, 1)])
def test_conversations_of_one_group_stay_on_one_side_of_a_split(tasks):
    lines = [{"messages": chat(number=number)[3:], "group": task} for number, task in enumerate(tasks)]
    rows = rows_of(lines)
    assert clusters(rows).tolist() == [0, 0, 1]
    assert apart_from(rows, rows[:1]) == rows[2:]
    assert len({row.group for row in rows}) == 3  # They are still three conversations.
