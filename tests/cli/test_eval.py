import json
from pathlib import Path

import pytest
from support import world
from support.command import at, nlt
from support.server import ChatServer, say_grid

from nlt_dspy.lab.measuring.gate import recall_drops
from nlt_dspy.lab.measuring.outcome import Outcome, Table

# The plain task misses "dosh": 3 hits, 1 miss and 1 false call. The hinted one has 4 hits and the false call.
ROWS = "Body,Route\nmy dosh,Refund\na refund,Refund\na parcel,Parcel\na human,Human\nno parcel talk,\n"


def reply(body):
    if "Spare" in str(body):
        return say_grid({"Spare": 0.1} | world.chances("", body["messages"][-1]["content"]))
    return "Hm." if "gibberish" in str(body) else world.served(body)


@pytest.fixture
def evaluate():
    world.task_folder("plain"), world.task_folder("hinted", context=world.HINT)
    world.task_folder("mute", context="gibberish"), world.task_folder("fewer", tools={"Parcel": "a delivery"})
    world.task_folder("more", tools={"Spare": "unused"} | world.TOOLS)
    Path("rows.csv").write_text(ROWS)
    data = "--data", "rows.csv", "--message-column", "body", "--label-column", "route"
    with ChatServer(reply) as server:
        yield lambda program, *arguments, data=data: nlt("eval", program, *at(server), "--no-track", *data, *arguments)


def test_json_holds_the_figures_and_nothing_else_is_on_stdout(evaluate):
    ran = evaluate("plain", "--json", "--run", "run")
    figures = [ran.json[key] for key in ("micro_f1", "macro_f1", "exact_match")]
    assert ran.code == 0 and figures == pytest.approx([3 / 4, 7 / 9, 3 / 5])
    refund = {"precision": 1, "recall": 0.5, "f1": 2 / 3, "threshold": 0.5, "support": 2}
    assert {key: ran.json["per_tool"]["Refund"][key] for key in refund} == pytest.approx(refund)
    assert "run/report.html" in ran.err and Path("run/report.html").exists() and not Path("mlflow.db").exists()


def test_a_person_gets_tables_and_the_wrong_rows(evaluate):
    ran = evaluate("plain")
    assert "0.750" in ran.out and "'my dosh': missed Refund" in ran.out and "Report:" not in ran.out


def test_only_those_who_ask_get_the_bill(evaluate):
    assert "bill" not in evaluate("plain").out
    assert "at a cache price of 0.25" in evaluate("plain", "--cache-price", 0.25).out
    assert evaluate("plain", "--json").json["bill_cache_price"] == 0.1
    with ChatServer(reply) as server:
        compiled = nlt("compile", "plain", *at(server), "--optimizer", "none", "--no-track", "--json")
    assert compiled.json["rows"] == 12 and "bill_without" not in compiled.json


def test_a_task_folder_brings_its_own_test_rows(evaluate):
    assert evaluate("hinted", "--json", data=()).json["rows"] == 12
    ran = evaluate(world.task_folder("bare", test=0), data=())
    assert ran.code == 2 and "--data" in ran.err


@pytest.mark.parametrize(
    ("arguments", "missed"),
    [
        (["plain", "--min-f1", "0.75"], ""),
        (["plain", "--min-f1", "0.76"], "0.7500 is under 0.76"),
        (["hinted", "--against", "plain"], ""),
        (["plain", "--against", "more"], "gone and not `retired`: Spare"),
        (["plain", "--against", "fewer"], ""),
        (["plain", "--against", "hinted"], ""),  # One row may be chance.
        (["plain", "--against", "mute"], "every row failed for mute"),
        (["mute"], "every row failed"),
    ],
)
def test_a_missed_gate_is_exit_1_and_still_gives_the_figures(evaluate, arguments, missed):
    ran = evaluate(*arguments, "--json")
    assert (ran.code, ran.json["passed"]) == ((1, False) if missed else (0, True)) and missed in ran.err


def test_a_clear_loss_misses_the_gate_and_names_the_tool(evaluate):
    data = "--data", "plain/train.jsonl"
    ran = evaluate("plain", "--against", "hinted", data=data)
    assert ran.code == 1 and "clearly worse than hinted" in ran.err
    assert "the recall of Refund fell from 18 of 18 to 6" in ran.err
    assert evaluate("plain", "--against", "hinted", "--tolerance", "0.7", data=data).code == 0


def test_only_shared_tools_are_compared_and_the_others_are_named(evaluate):
    world.task_folder("trimmed", retired=["Spare"])
    ran = evaluate("trimmed", "--against", "more", "--json")
    assert ran.code == 0 and ran.json["not_compared"] == {"added": [], "retired": ["Spare"], "gone": []}
    ran = evaluate("plain", "--against", "fewer", "--json")
    assert ran.json["against"]["micro_f1"]["difference"] == 0 and ran.json["not_compared"]["added"] == [
        "Refund",
        "Human",
    ]


def test_a_tool_that_is_gone_misses_the_gate_though_rows_name_it(evaluate):
    ran = evaluate("fewer", "--against", "plain")
    assert ran.code == 1 and "gone and not `retired`: Refund, Human" in ran.err


def test_a_renamed_tool_is_compared_with_its_former_self(evaluate):
    tools = {"Refund": {"description": world.TOOLS["Refund"], "aliases": ["Repay"]}}
    world.task_folder("renamed", tools=world.TOOLS | tools)
    world.task_folder("former", tools={"Repay": "money", "Parcel": "a delivery", "Human": "a person"})
    rows = [{"message": "a refund", "tools": ["Repay"]}, {"message": "hi", "tools": [], "offered": ["Repay"]}]
    Path("old.jsonl").write_text("\n".join(map(json.dumps, rows)))
    answer = {"Repay": 0.9, "Refund": 0.9, "Parcel": 0.1, "Human": 0.1}
    with ChatServer(lambda body: say_grid({k: v for k, v in answer.items() if k in str(body)})) as server:
        ran = evaluate("renamed", "--against", "former", "--json", *at(server), data=("--data", "old.jsonl"))
    assert ran.code == 0 and not any(ran.json["not_compared"].values())
    assert ran.json["micro_f1"] == pytest.approx(2 / 3) and ran.json["against"]["micro_f1"]["difference"] == 0


def test_one_tools_drop_shows_among_many_tools_and_a_small_one_does_not():
    def outcomes(lost):
        cases = [(f"tool {tool}", row) for tool in range(50) for row in range(17)]
        rows = [
            Outcome(message=f"{name} {row}", expected=[name], tools=[name] * (row >= lost.get(name, 0)), cluster=index)
            for index, (name, row) in enumerate(cases)
        ]
        return Table(rows, [f"tool {tool}" for tool in range(50)])

    drops = recall_drops(outcomes({"tool 1": 9, "tool 2": 3}), outcomes({"tool 1": 1}), 0)
    assert drops == [{"tool": "tool 1", "before": 16, "after": 8, "rows": 17}]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["plain", "--min-f1", "85"], "--min-f1"),
        (["plain", "--against", "missing.json"], "missing.json"),
        (["plain", "--data", "missing.csv"], "missing.csv"),
        (["plain", "--label-column", "tag"], "no column is called 'tag'"),
        (["fewer"], "rows.csv, row 2: the label 'Refund' is no tool"),
    ],
)
def test_bad_input_is_exit_2(evaluate, arguments, said):
    ran = evaluate(*arguments)
    assert (ran.code, ran.out) == (2, "") and said in ran.err
