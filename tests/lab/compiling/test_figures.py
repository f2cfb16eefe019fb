"""Ways in which a compile could flatter itself, or break a promise."""

import json
import random
from pathlib import Path

import dspy
import pytest
from dspy import lm15
from support import world
from support.scripted import asked, grid_reply, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab

QUIET = {"track": False, "progress": False}


def demanding(**demand):
    return world.TOOLS | {"Refund": {"description": "getting money back", **demand}}


def noisy(request):
    """Scores that overlap, so that a threshold must trade recall for precision."""
    if request.system is None:
        return "I cannot write a prompt."
    message = asked(request)
    draw = random.Random(message).random()
    scores = world.chances("", message) | {"Refund": 0.3 + 0.69 * draw if "dosh" in message else 0.01 + 0.6 * draw}
    if "Tools: <the names" in request.system:
        return f"Tools: {', '.join(name for name in scores if scores[name] > 0.61) or 'none'}"
    return grid_reply(scores)


def provenance(program):
    program.save("desk.json")
    return json.loads(Path("desk.json").read_text())["provenance"]


@pytest.mark.slow
def test_min_precision_holds_on_new_rows_when_only_some_rows_are_calibrated_on():
    rows = [row for number, row in enumerate(world.rows(3000)) if number % 10 not in (4, 5)]
    selector = world.selector(scripted_lm(noisy), tools=demanding(min_precision=0.85))
    tuned = lab.compile(selector, rows[:2000], optimizer="none", **QUIET)
    assert lab.evaluate(tuned, rows[2000:], **QUIET).per_tool["Refund"]["precision"] >= 0.8


def test_auto_does_not_trade_a_demanded_recall_for_f1():
    rows = [row for number, row in enumerate(world.rows(120)) if number % 10 != 5]
    tuned = lab.compile(world.selector(scripted_lm(noisy), tools=demanding(min_recall=0.95)), rows, **QUIET)
    assert provenance(tuned)["promises"]["Refund"]["observed"] >= 0.95


def test_a_demand_added_after_the_compile_is_stale():
    lab.compile(world.selector(), world.rows(), optimizer="none", **QUIET).save("desk.json")
    with pytest.warns(nlt.StaleWarning, match="min_recall or min_precision: Refund"):
        nlt.load("desk.json", world.model(), tools=demanding(min_recall=0.9))


@pytest.mark.parametrize("groups", [4, 30])
def test_grouped_rows_are_used_even_if_every_conversation_ends_alike(groups):
    rows = [row | {"group": number // 7 % groups} for number, row in enumerate(world.rows(210))]
    ends = [
        {"message": "Thanks", "tools": [], "group": n, "history": [{"role": "user", "content": str(n)}]}
        for n in range(groups)
    ]
    tuned = lab.compile(world.selector(), rows + ends, optimizer="labeled", **QUIET)
    assert tuned(world.SLANG).tools == ["Refund"]
    assert provenance(tuned)["out_of_fold"]["rows"] > 100


def test_an_earlier_demo_that_is_now_a_test_row_leaves_the_prompt():
    tuned = lab.compile(world.selector(), world.rows(), optimizer="labeled", **QUIET)
    test = [
        row for row in world.rows() if f"Message: {row['message']}" in [t["content"] for t in tuned.messages("Hi")]
    ][:3]
    again = lab.compile(tuned, world.rows(), test=test, optimizer="none", **QUIET)
    assert len(again.messages("Hi")) == len(tuned.messages("Hi")) - 6


def test_unreadable_replies_are_failed_rows_and_are_not_replayed_for_good():
    script = [lambda request: "Hm."]
    selector = world.selector(scripted_lm(lambda request: script[0](request)))
    with pytest.raises(nlt.ModelError):
        lab.compile(selector, world.rows(), optimizer="none", resume="state", **QUIET)
    script[0] = lambda request: (
        "Hm." if "lunch" in asked(request) else grid_reply(world.chances("dosh", asked(request)))
    )
    tuned = lab.compile(selector, world.rows(), optimizer="none", resume="state", **QUIET)
    assert provenance(tuned)["out_of_fold"] == {"micro_f1": 1, "macro_f1": 1, "exact_match": 0.9, "rows": 60}


def test_one_refused_message_is_a_failed_row_and_many_are_an_outage():
    def refusing(word):
        return world.selector(
            scripted_lm(lambda r: lm15.InvalidRequestError("filtered") if word(asked(r)) else world.reply(r))
        )

    assert lab.evaluate(refusing(lambda text: "Note 7:" in text), world.rows(30), **QUIET).metrics["failed"] == 1
    with pytest.raises(nlt.ModelError, match="filtered"):
        lab.evaluate(refusing(lambda text: "Note 0:" not in text), world.rows(30), **QUIET)


def test_a_teacher_in_an_optimizers_settings_is_under_the_cap():
    lm, teacher = world.model(), world.model("scripted/teacher")
    optimizer = dspy.SIMBA(metric=lab.metric, bsize=16, prompt_model=teacher, teacher_settings={"lm": teacher})
    with pytest.warns(UserWarning, match="cap"):
        lab.compile(world.selector(lm), world.rows(), optimizer=optimizer, max_calls=100, **QUIET)
    assert teacher.engine.requests
    assert len(lm.engine.requests) + len(teacher.engine.requests) <= 100


def test_wording_that_was_learned_from_a_row_is_dropped_once_that_row_is_a_test_row():
    rows, quiet = world.rows(90), {"track": False, "progress": False}
    tuned = lab.compile(world.selector(), rows, optimizer="describe", **quiet)
    assert "dosh" in tuned.messages("Hi")[0]["content"]
    again = lab.compile(tuned, rows, test=[row for row in rows if "dosh" in row["message"]], optimizer="none", **quiet)
    assert "dosh" not in str(again.messages("Hi"))


def test_a_subclass_is_measured_with_its_own_forward():
    class Translating(nlt.Selector):
        def forward(self, message, history=None):
            return super().forward(message.replace("dosh", "refund"), history)

    selector = Translating(world.TOOLS, lm=world.model())
    assert lab.evaluate(selector, world.rows(10), track=False, progress=False).micro_f1 == 1


def test_a_bare_name_keeps_the_tools_description_and_threshold():
    world.selector(tools={"Give refund": {"description": "money back", "threshold": 0.99}}).save("desk.json")
    selector = nlt.load("desk.json", world.model(), tools=["give_refund"])
    assert (selector.thresholds, selector.tools[0].description) == ({"give_refund": 0.99}, "money back")


def test_a_gate_cannot_overrule_min_tools():
    assert world.selector(style={"gate": True}, min_tools=1)("a human").tools == ["Human"]


class Desk(dspy.Module):
    def __init__(self, selector, result=lambda tools: dspy.Prediction(tools=tools)):
        super().__init__()
        self.route, self.result = selector, result

    def forward(self, question):
        return self.result([tool.lower() for tool in self.route(question).tools if tool != "Human"])


def test_a_users_own_module_is_compiled_and_measured_through_its_forward():
    desk, rows = Desk(world.selector()), world.rows(20, 1000)
    tuned = lab.compile(desk, world.rows(), test=rows, optimizer="labeled", track=False, progress=False)
    assert (tuned(world.SLANG).tools, desk(world.SLANG).tools) == (["refund"], [])
    run = lab.evaluate(tuned, rows, track=False, progress=False)
    assert [run.per_tool[name]["recall"] for name in world.TOOLS] == [1, 1, 0]
    assert all(outcome.usage.calls == 1 and 0 < outcome.scores["Parcel"] < 1 for outcome in run.outcomes)


@pytest.mark.parametrize(
    ("module", "history", "said"),
    [
        (lambda: dspy.Predict("question -> tools"), [], "holds none"),
        (lambda: Desk([world.selector(), world.selector()]), [], r"several selectors: self.route\[0\]"),
        (lambda: Desk(world.selector(), lambda tools: dspy.Prediction(answer="")), [], "returned no `tools`"),
        (lambda: Desk(world.selector(), lambda tools: dspy.Prediction(tools=["Lunch"])), [], "'Lunch', which is no"),
        (lambda: Desk(world.selector()), [{"role": "user", "content": "Hi"}], "Desk.forward takes none"),
    ],
)
def test_a_module_that_cannot_be_measured_is_refused_with_the_cause(module, history, said):
    with pytest.raises(nlt.InputError, match=said):
        lab.evaluate(module(), [{"message": "a parcel", "tools": [], "history": history}], track=False, progress=False)
