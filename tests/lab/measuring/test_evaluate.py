import pytest
from support import world
from support.scripted import PERSON, RETURN, STATUS, TOOLS, asked, grid_for, grid_reply, scripted_lm
from support.server import ChatServer, Fault

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.lab.measuring.outcome import paired_difference


def evaluated(replies, rows, tools=TOOLS, **task):
    lm = scripted_lm(lambda request: next(reply for key, reply in replies.items() if key in asked(request)))
    return lab.evaluate(nlt.Selector(tools, lm=lm, **task), rows, track=False, progress=False)


def test_the_figures_are_those_worked_out_by_hand():
    replies = {
        "aaa": grid_for(RETURN),
        "bbb": grid_for(RETURN),
        "ccc": grid_for(STATUS),
        "ddd": grid_for(),
        "eee": "Hm.",
    }
    labels = {"aaa": [RETURN], "bbb": [RETURN, STATUS], "ccc": [], "ddd": [], "eee": [PERSON]}
    run = evaluated(replies, [{"message": message, "tools": tools} for message, tools in labels.items()])
    assert (run.micro_f1, run.macro_f1, run.exact_match) == pytest.approx((4 / 7, 1 / 3, 2 / 5))
    assert run.per_tool[RETURN] == {"precision": 1, "recall": 1, "f1": 1, "support": 2, "calls": 2, "threshold": 0.5}
    counts = {key: run.metrics[key] for key in ("failed", "malformed", "retried", "false_call_rate", "input_tokens")}
    assert counts == {"failed": 1, "malformed": 2, "retried": 1, "false_call_rate": 0.5, "input_tokens": 12}
    assert [row.message for row in run.wrong] == ["bbb", "ccc", "eee"]
    assert "no threshold to tune" in run.notes[0]


def test_a_failed_row_is_wrong_even_if_it_needs_no_tool():
    assert evaluated({"": "Hm."}, [{"message": "hello", "tools": []}]).exact_match == 0


def test_calibration_error_is_the_gap_between_scores_and_shares():
    rows = [{"message": str(number), "tools": [RETURN] * (number < 5)} for number in range(10)]
    run = evaluated({"": grid_reply({RETURN: 0.8, STATUS: 0, PERSON: 0})}, rows)
    assert run.metrics["calibration_error"] == pytest.approx(0.3 / 3, abs=1e-4)


def test_one_tool_is_not_read_as_a_binary_problem():
    selector = nlt.Selector(["Only"], lm=scripted_lm(lambda _: "Only – YES"))
    run = lab.evaluate(selector, [{"message": "a", "tools": ["Only"]}, {"message": "b", "tools": []}], track=False)
    assert (run.per_tool["Only"]["precision"], run.per_tool["Only"]["recall"]) == (0.5, 1)


def test_intervals_narrow_with_rows_but_not_with_copies():
    def width(rows):
        low, high = lab.evaluate(world.selector(), rows, track=False, progress=False).metrics["intervals"][
            "exact_match"
        ]
        assert low < 0.8 < high
        return high - low

    assert width(world.rows(20) * 8) == pytest.approx(width(world.rows(20)))
    assert width(world.rows(160)) < width(world.rows(20)) / 2


def test_a_paired_difference_uses_the_shared_rows():
    before = lab.evaluate(world.selector(), world.rows(60), track=False, progress=False)
    after = lab.evaluate(world.selector(instructions=world.HINT), world.rows(50)[::-1], track=False, progress=False)
    paired = paired_difference(after.table, before.table)["exact_match"]
    assert paired["difference"] == pytest.approx(0.2)
    assert 0 < paired["interval"][0] < 0.2 < paired["interval"][1]


def test_arguments_are_checked_for_rows_with_calls():
    def row(message, name, **arguments):
        return {"message": message, "calls": [{"name": name, "arguments": arguments}]}

    replies = {
        "order 41": f'ACTION: {STATUS}(order_id="#41")',
        "boots": f'ACTION: {RETURN}(item="laces")',
        "my order": f"ACTION: {STATUS}(order_id=null)",
        "human": "ACTION: none",
    }
    rows = [
        row("order 41", STATUS, order_id=41),
        row("boots", RETURN, item="boots"),
        row("my order", STATUS),
        row("human", PERSON),
    ]
    never_declined = [tool | {"read_only": True} for tool in TOOLS]
    run = evaluated(replies, rows, never_declined, style="action")
    assert (run.exact_match, run.metrics["argument_accuracy"], run.metrics["full_success"]) == (0.75, 2 / 3, 0.5)


def test_an_outage_is_an_error_and_not_a_score():
    with ChatServer([Fault(401)]) as server, pytest.raises(nlt.ModelError, match="key was refused"):
        lab.evaluate(world.selector(server.lm()), world.rows(20), track=False)
    assert len(server.requests) == 1
