"""Replies that look like "no tool", and are not."""

import pytest
from support.scripted import NAMES, STATUS, TOOLS, grid_for, response, scripted_lm

import nlt_dspy as nlt
from nlt_dspy.errors import InvalidCallError
from nlt_dspy.styles.json import leaked_calls

TAGGED = '<tool_call>\n{"name": "Order_status", "arguments": {"order_id": "41"}}\n</tool_call>'


def select(style, reply):
    return nlt.Selector(TOOLS, lm=scripted_lm(lambda _: reply), style=style)("Where is order 41?")


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("ask", "No, wait"),
        ("ask", "No. Actually"),
        ("ask", "No,"),
        ("ask", "No, but"),
        ("names", "Tools: none"),
        ("grid", f"{grid_for()}\nNo, wait"),
        ("json", "[]\nNo, wait"),
        ("action", "ACTION: none\nNo, wait"),
    ],
)
def test_a_reply_cut_off_in_a_second_thought_is_no_verdict(style, text):
    with pytest.raises(nlt.ReplyError, match="cut off"):
        select(style, response(text, finish_reason="length"))


@pytest.mark.parametrize(("style", "text"), [("ask", "No. The message is"), ("grid", f"{grid_for()}\nI hope that")])
def test_a_verdict_that_only_runs_on_to_the_limit_counts(style, text):
    assert select(style, response(text, finish_reason="length")).tools == []


@pytest.mark.parametrize("style", ["action", "json"])
@pytest.mark.parametrize("before", ["", "ACTION: none\n"])
def test_a_native_call_left_as_text_is_read_in_other_styles(style, before):
    assert select(style, before + TAGGED).calls == [nlt.Call(STATUS, {"order_id": "41"})]


@pytest.mark.parametrize("style", ["action", "json"])
def test_one_that_cannot_be_read_is_an_error(style):
    with pytest.raises(nlt.ReplyError):
        select(style, "<|python_tag|>Order_status(order_id=[])")


@pytest.mark.parametrize("text", ["Order_status", "<Order_status><order_id>41</order_id></Order_status>"])
def test_a_bare_name_or_tag_is_not_prose(text):
    with pytest.raises(InvalidCallError):
        leaked_calls(text, NAMES)


def test_a_call_of_an_invented_tool_is_not_prose():
    assert leaked_calls('{"name": "track", "arguments": {}}', NAMES) == [nlt.Call("track", {})]
