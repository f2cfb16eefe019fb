import csv
import json
from pathlib import Path

import pytest
from support import world
from support.command import SHOP, at, nlt
from support.server import ChatServer, Fault, say_grid

from nlt_dspy import lab

HISTORY = [{"role": "user", "content": "Earlier, in a café"}]


@pytest.fixture
def server():
    def reply(body):
        message = body["messages"][-1]["content"]
        if "unsure" in message:
            return say_grid({"Refund": 0.45, "Parcel": 0.01, "Human": 0.01})
        if "garble" in message:
            return "Hm."
        return Fault(401, "bad key") if "locked" in message else world.served(body)

    with ChatServer(reply) as running:
        yield running


@pytest.fixture
def select(server):
    return lambda *arguments, **options: nlt("select", world.task_folder(), *at(server), *arguments, **options)


def picked(ran):
    return [(row["message"], row["tools"]) for row in map(json.loads, ran.out.splitlines())]


def test_one_message_shows_its_tools_and_who_answered(select):
    assert select("unsure") == (0, "No tool  [lm]\n", "")
    row = select("a parcel", "--json").json
    assert (list(row), row["tools"], row["source"]) == (["message", "tools", "scores", "source"], ["Parcel"], "lm")
    assert row["scores"] == pytest.approx(world.chances("", "a parcel"), abs=0.1)
    assert select("a parcel").out == f"Parcel ({row['scores']['Parcel']:.2f})  [lm]\n"


@pytest.mark.model
def test_the_screen_alone_needs_no_model():
    row = nlt("select", SHOP, "Where is my parcel?", "--model", "none", "--json").json
    assert (row["tools"], row["source"]) == (["Order status"], "screen")


@pytest.mark.model
def test_telling_words_are_printed_without_their_punctuation():
    shown = nlt("select", SHOP, "Refund, please!", "--explain").out
    assert "for: Refund" in shown and not any(mark in shown for mark in (",,", ",;", ",\n", "!"))


def test_each_line_of_stdin_is_a_message_even_if_it_looks_like_a_header(select):
    ran = select(stdin="a parcel, please\n\nHi, question\ntext\r\nNA\n")
    assert picked(ran) == [("a parcel, please", ["Parcel"]), ("Hi, question", []), ("text", []), ("NA", [])]


def test_a_data_file_keeps_its_order_and_history_and_loses_its_labels(select, server):
    rows = [{"Body": f"{n} human" if n % 2 else str(n), "tools": ["Old"], "history": HISTORY} for n in range(20)]
    Path("in.json").write_text(json.dumps(rows))
    ran = select("--input", "in.json", "--message-column", "body")
    assert picked(ran) == [(row["Body"], ["Human"] * (n % 2)) for n, row in enumerate(rows)]
    assert all("in a café" in str(body["messages"]) for body in server.requests)


@pytest.mark.parametrize("out", ["new/out.csv", "out.jsonl"])
def test_the_output_reads_back_as_data(select, out):
    messages = ["=1+1 refund human", "'=2", "@you; +1", "- a parcel", 'two\nlines, "é"', "007", "message"]
    Path("in.json").write_text(json.dumps([{"message": message, "history": HISTORY} for message in messages]))
    assert select("--input", "in.json", "--out", out) == (
        0,
        "",
        f"Read 7 rows from in.json (messages in 'message').\nWrote 7 rows to {out}.\n",
    )
    tools = [["Refund", "Human"], [], [], ["Parcel"], [], [], []]
    assert [(row.message, row.tools, row.history) for row in lab.read_data(out)] == [
        (message, own, HISTORY) for message, own in zip(messages, tools, strict=True)
    ]


def test_a_spreadsheet_gets_no_formula_and_no_broken_text(select):
    select("--out", "out.csv", stdin='{"message": "=HYPERLINK(1)"}\n{"message": "a\\u0000b"}')
    cells = [row[0] for row in csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())]
    assert cells == ["message", "'=HYPERLINK(1)", "ab"]
    assert select("caf\udce9", "--out", "out.jsonl").code == 0
    assert lab.read_data("out.jsonl")[0].message == "caf?"


def test_the_least_certain_messages_can_come_first(select):
    assert picked(select("--uncertain-first", stdin="a parcel\nunsure\nlunch"))[0] == ("unsure", [])


def test_the_prompt_shown_is_the_one_that_is_sent(select, server):
    Path("history.json").write_text(json.dumps(HISTORY))
    asked = "a parcel", "--history", "history.json"
    shown = select(*asked, "--show-prompt", "--json").json
    assert "where a delivery is" in select(*asked, "--show-prompt").out and not server.requests
    select(*asked)
    assert shown == server.requests[0]["messages"] and "in a café" in str(shown)


def test_a_message_without_a_verdict_is_left_out_and_named(select):
    ran = select(stdin="a parcel\ngarble\nlunch")
    assert (ran.code, picked(ran)) == (1, [("a parcel", ["Parcel"]), ("lunch", [])])
    assert "stdin, line 2" in ran.err and "left out: 1" in ran.err


def test_a_model_that_refuses_is_exit_1(select):
    ran = select("locked")
    assert (ran.code, ran.out) == (1, "") and "bad key" in ran.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([" "], "not empty"),
        ([], "stdin: it has no rows"),
        (["hi", "--input", "in.csv"], "not both"),
        (["--input", "missing.csv"], "missing.csv: No such file"),
        (["--input", "in.csv", "--out", "in.csv"], "other than the input"),
        (["--input", "in.csv", "--history", "in.csv"], "--history goes with one message"),
        (["hi", "--out", "out.xlsx"], ".jsonl or .csv"),
        (["hi", "--out", "in.csv/out.csv"], "cannot be written"),
        (["hi", "--history", "in.csv"], "in.csv: not valid JSON"),
        (["hi", "--fallback"], "no screen"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(select, arguments, said):
    Path("in.csv").write_text("message\nhi")
    ran = select(*arguments)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1) and said in ran.err
