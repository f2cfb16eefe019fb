"""Learning from a team's dialogues when a call is due."""

from itertools import product

import pytest

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.lab.fitting import screen

pytestmark = pytest.mark.model
TOOLS = [{"name": "ship_order", "description": "Ship an order."}, {"name": "refund", "description": "Refund an order."}]
# Each colour is right for one of the questions, so neither the question nor the reply tells anything alone.
RIGHT = {"What colour is the label on box {}?": "red", "Which light is blinking at dock {}?": "green"}


def rows(numbers):
    for number, (question, right), colour in product(numbers, RIGHT.items(), RIGHT.values()):
        history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": question.format(number)}]
        tools = [TOOLS[colour == "red"]["name"]] if colour == right else []
        yield {"message": f"Number {number} is {colour}", "history": history, "tools": tools}


@pytest.mark.parametrize("scored", [120, 80], ids=["all rows scored", "some rows scored"])
def test_what_a_reply_calls_for_depends_on_the_question(scored, monkeypatch):
    monkeypatch.setattr(screen, "_SCORED_ROWS", scored)
    selector = lab.compile(nlt.Selector(TOOLS, lm="none"), list(rows(range(30))), track=False, progress=False)
    for row in rows([41, 57]):
        assert selector(row["message"], row["history"]).tools == row["tools"]
