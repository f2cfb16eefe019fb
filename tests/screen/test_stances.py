"""Telling a request from a mention, with the shipped encoder."""

import json

import numpy as np
import pytest
from formats import replay
from support.command import SHOP
from support.scripted import grid_reply, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.screen.screen import Screened, screen_of

pytestmark = pytest.mark.model
QUIET = {"track": False, "progress": False}
TRAIN = [json.loads(line) for line in (SHOP / "train.jsonl").read_text().splitlines()]
CANCEL, STATUS, STOCK = "Cancel order", "Order status", "Stock check"
GYM = [
    {"name": "book_class", "description": "Book a place in a fitness class."},
    {"name": "freeze_membership", "description": "Freeze the membership for some months."},
    {"name": "unsubscribe", "description": "Stop the newsletter and marketing mail."},
    {"name": "replace_card", "description": "Replace an entry card that is lost or broken."},
]


@pytest.fixture(scope="module")
def shop(shop_program):
    return nlt.load(shop_program)


@pytest.fixture(scope="module")
def gym():
    return nlt.Selector(GYM, lm="none")


@pytest.mark.parametrize(
    ("message", "tools"),
    [
        ("Don't cancel my order", []),
        ("What happens if I cancel my order?", []),
        ("i wasnt trying to cancel the order", []),
        ("Thanks, that's all.\n\nKind regards,\nAnn\n\nOh and cancel order 77", [CANCEL]),
        ("Where is my parcel?\n\nThanks,\nAnna\n\nOh and cancel order 77", [STATUS, CANCEL]),
        ("Please cancel order 5. Actually no, leave it.", []),
        ("I don't want a refund, just tell me where my parcel is", [STATUS]),
        ("Last month I cancelled an order and it went fine. Do you have the boots in 42?", [STOCK]),
        ("Don't let it ship, cancel it", [CANCEL]),
        ("My parcel hasn't arrived", [STATUS]),
        ("I want to return the fan, it rattles. And get me a manager.", ["Product return", "Contact an agent"]),
        ("Cancel 5521. Sorry, ignore that. Just tell me where it is.", [STATUS]),
    ],
)
def test_a_compiled_screen_selects_what_is_asked_for(shop, message, tools):
    assert shop(message).tools == tools


def test_a_compile_keeps_a_second_request_beside_a_yes(shop):
    assert set(shop(*replay.CONVERSATIONS["history"]).tools) == {CANCEL, "Contact an agent"}


@pytest.mark.parametrize(
    ("message", "tools"),
    [
        ("Do not freeze my membership", []),
        ("Book me into the yoga class. Actually, never mind.", []),
        ("I already booked the class, thanks", []),
        ("If my knee gets worse I might freeze my membership", []),
        ("My wife thinks I should freeze my membership", []),
        ("Don't freeze my membership, just book me a yoga class", ["book_class"]),
        ("My card doesn't work", ["replace_card"]),
        ("I lost my entry card yesterday", ["replace_card"]),
        ("Stop sending me mail", ["unsubscribe"]),
    ],
)
def test_it_needs_no_rows(gym, message, tools):
    assert gym(message).tools == tools


def test_min_tools_does_not_bring_a_refused_tool_back():
    assert nlt.Selector(GYM, lm="none", min_tools=1)("Do not freeze my membership").tools != ["freeze_membership"]


def test_a_question_about_the_past_changes_nothing(shop):
    assert CANCEL not in shop("Did you cancel my order?").tools


@pytest.mark.parametrize("layout", ["{0} {1}", "{0} {1} {0}", "{1} {0}"])
def test_a_request_is_heard_anywhere_in_a_long_message_and_the_rest_adds_no_tool(shop, layout):
    places = ("Porto", "the lakes", "my aunt's farm", "the coast", "Ghent", "the hills")
    years = range(2005, 2020)
    story = " ".join(f"In {year} we spent a week in {place}, and it rained." for year in years for place in places)
    assert len(story) > 4000
    assert shop(layout.format(story, "Please cancel order 7731.")).tools == [CANCEL]
    assert shop(story).tools == []


def test_narrowing_keeps_a_tool_that_is_only_mentioned(gym):
    message = "If my knee gets worse I might freeze my membership"
    assert gym.narrow(GYM, [{"role": "user", "content": message}], top=1) == [GYM[1]]
    assert screen_of(gym.program).relevance(Conversation(message))[1] > 0.5


def test_a_doubtful_mention_goes_to_the_model(shop, monkeypatch):
    lm = scripted_lm(lambda _: grid_reply(dict.fromkeys(shop.program.task.names, 0.05)))
    selector = nlt.Selector(shop.program.but(sure=0.01), lm=lm)
    assert selector("Don't cancel my order").source == "screen"
    monkeypatch.setattr(Screened, "doubtful", True)
    assert selector("Don't cancel my order").source == "lm"


@pytest.mark.parametrize(("wanted", "doubtful"), [(0.05, False), (0.6, True), (0.99, False)])
def test_only_a_middling_chance_is_doubtful(wanted, doubtful):
    assert Screened(np.array([0.9, 0.1]), np.array([wanted, 0.5])).doubtful == doubtful


def rows_that_count_refusals(count):
    frames = ("Don't {}", "I do not want to {}", "No need to {}", "Please do not {}", "I'd rather not {}")
    acts = {CANCEL: "cancel my order", "Product return": "return the boots", "Contact an agent": "talk to an agent"}
    rows = [{"message": frame.format(act), "tools": [tool]} for frame in frames for tool, act in acts.items()]
    return rows[:count]


@pytest.mark.parametrize(("count", "selected"), [(1, []), (15, [CANCEL])])
def test_labels_that_count_refusals_win_once_there_are_enough(count, selected):
    rows = [row for row in TRAIN if len(row["tools"]) == 1 and "n't" not in row["message"]][:60]
    rows += rows_that_count_refusals(count)
    assert lab.compile(nlt.load(SHOP), rows, **QUIET)("I don't wish to cancel order 12").tools == selected


def test_a_tool_whose_recall_is_demanded_is_not_lowered_with_no_rows():
    tools = [GYM[0], GYM[1] | {"min_recall": 0.9}]
    assert nlt.Selector(tools, lm="none")("Do not freeze my membership").tools == ["freeze_membership"]


def test_rows_that_each_need_one_tool_leave_two_tools_possible():
    compiled = lab.compile(nlt.load(SHOP), [row for row in TRAIN if len(row["tools"]) == 1][:60], **QUIET)
    assert compiled("is the drill in stock and cancel order 4410").tools == [CANCEL, STOCK]
