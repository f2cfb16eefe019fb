"""Short replies to offers, and typos, with the shipped encoder and no rows. The cases are model-written."""

import json
import warnings
from functools import cache
from pathlib import Path

import pytest
from support.command import SHOP

import nlt_dspy as nlt
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.screen.screen import screen_of

pytestmark = pytest.mark.model
TESTS = Path(__file__).parents[1]
OFFERS = [json.loads(line) for line in (TESTS / "cases/offers.jsonl").read_text("utf-8").splitlines()]


@cache
def selector(domain):
    return nlt.Selector(TESTS.parent / f"experiments/encoder/dev/mentions/{domain}.tools.json", lm="none")


def offering(message, offer):
    return [{"role": "user", "content": message}, {"role": "assistant", "content": offer}]


def selected(kind):
    """For each reply of this kind: its case, the reply, and the tools."""
    return [(case, own, selector(case["domain"])(own, case["history"]).tools) for case in OFFERS for own in case[kind]]


# The encoder is learned, and misreads a few. These bounds leave it one or two more on another processor.
def test_a_yes_selects_what_was_offered():
    assert sum(tools == [case["offered"]] for case, _, tools in selected("agreements")) >= 57  # Of 60.


def test_a_no_does_not():
    assert sum(case["offered"] not in tools for case, _, tools in selected("refusals")) >= 62  # Of 67.


def test_a_change_of_mind_selects_the_other_tool():
    changes = selected("changes")
    assert not any(case["offered"] in tools for case, _, tools in changes)
    assert sum(case["changes"][reply] in tools for case, reply, tools in changes) >= 11  # Of 13.


@pytest.mark.parametrize("reply", ["Yes, and pay my fine too", "Yes. I want to pay my fine", "ok, can I pay my fine?"])
def test_a_yes_may_bring_a_second_request(reply):
    history = offering("Emma is due tomorrow", "Shall I renew the loan for you?")
    assert {"renew_loan", "pay_fine"} <= set(selector("library")(reply, history).tools)


def test_a_no_leaves_the_tool_for_narrowing():
    conversation = Conversation.of("no, don't renew the loan yet", offering("Hello", "Shall I renew the loan?"))
    program = selector("library").program
    assert screen_of(program).relevance(conversation)[program.task.names.index("renew_loan")] > 0.5


def test_a_yes_to_what_no_tool_does_selects_nothing():
    assert selector("ci")("yes please", offering("Good morning", "Would you like to hear a poem?")).tools == []


@pytest.mark.parametrize(
    ("message", "tool"),
    [("plz cancl order 4411 asap thx", "Cancel order"), ("wher is my parcle", "Order status")],
)
def test_typos_are_understood_with_no_warning(message, tool):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A message is")
        assert nlt.Selector(SHOP / "task.yaml", lm="none")(message).tools == [tool]
