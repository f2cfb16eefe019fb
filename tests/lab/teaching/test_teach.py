import itertools
import json
import re
from pathlib import Path

import pytest
from support import world
from support.command import nlt
from support.scripted import asked, grid_reply, grid_text, prompt_of, scripted_lm
from support.server import ChatServer, Fault

from nlt_dspy import lab, load
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.data.splits import hold_out_test
from nlt_dspy.settings import digest


def written(request):
    """Each reply has a copy, and one for the Human tool has a message that needs another."""
    count, names = int(request.split()[1]), re.findall(r'tool "(\w+)"', request.lower())
    words = " and ".join(names * ("do not need" not in request))
    lines = [f"{words} {digest([request, number])}" for number in range(count - 1)]
    lines.append(f"{lines[0].upper()}!" if words != "human" else f"a parcel {digest(request)}")
    return "Here you are:\n" + "".join(f'{number}. "{line}"\n' for number, line in enumerate(lines, 1))


def teacher():
    return scripted_lm(lambda r: written(asked(r)) if prompt_of(r).startswith("You write") else world.reply(r))


def served(body):
    first, last = (body["messages"][index]["content"] for index in (0, -1))
    return written(last) if first.startswith("You write") else world.served(body)


def teach(server, *more):
    return nlt("teach", "desk", "--teacher", "openai/served", "--teacher-api-base", server.url, *more)


def test_written_rows_vary_and_are_checked():
    rows = lab.teach(world.selector(), lm := teacher(), languages=["de", "Swahili"])
    assert {len(row.tools) for row in rows} == {0, 1, 2}
    assert {row.origin for row in rows} == {"written"}
    assert all(row.tools == [name for name in world.TOOLS if name.lower() in row.message.lower()] for row in rows)
    assert len({row.message.lower().strip("!") for row in rows}) == len(rows)
    orders = [asked(request) for request in lm.engine.requests if asked(request).startswith("Write")]
    assert {order.split()[-1] for order in orders} == {"German.", "Swahili."}


def test_exactly_one_tool_gets_only_such_rows():
    assert {len(row.tools) for row in lab.teach(world.selector(min_tools=1, max_tools=1), teacher())} == {1}


def test_the_users_messages_are_labelled_and_doubts_marked():
    chances = {"sure": 0.99, "unsure": 0.6}
    lm = scripted_lm(lambda r: grid_reply({"Refund": chances[asked(r).split()[-1]], "Parcel": 0.01, "Human": 0.01}))
    rows = lab.teach(world.selector(), lm, messages=["sure", "unsure"])
    assert [(row.tools, row.origin, row.get("doubt")) for row in rows] == [
        (["Refund"], "teacher", None),
        (["Refund"], "teacher", "unsure of Refund"),
    ]


@pytest.mark.model
def test_with_bare_verdicts_the_screen_raises_the_doubt():
    lm = scripted_lm(lambda _: grid_text({"Refund": True, "Parcel": False, "Human": False}))
    rows = lab.teach(world.selector(), lm, messages=["I want a refund", "Who won the football?"])
    assert [row.get("doubt") for row in rows] == [None, "the screen disagrees on Refund"]


@pytest.mark.parametrize("out", ["desk/train.csv", "rows.jsonl"])
def test_a_compile_without_rows_leads_to_teach(out):
    world.task_folder(train=0, test=0)
    Path("desk/train.csv").write_text("message,tools\n")
    ran = nlt("compile", "desk")
    assert (ran.code, "nlt teach desk" in ran.err) == (2, True)
    with ChatServer(served) as server:
        estimate = teach(server, "--dry-run", "--json").json
        assert not server.requests
        assert teach(server, "--out", out).code == 0
        assert estimate["calls"] / 2 < len(server.requests) <= estimate["calls"]
        Path(out).write_text(Path(out).read_text() + "\n")
        assert "has changed since" in teach(server, "--out", out).err
        ran = nlt(
            "compile",
            "desk",
            "--data",
            out,
            "--model",
            "openai/served",
            "--api-base",
            server.url,
            "--optimizer",
            "none",
            "--no-track",
        )
    assert "were written by a model" in ran.out


def test_teaching_resumes_and_keeps_to_its_cap():
    world.task_folder(train=0, test=0)
    with ChatServer(lambda body: Fault(401) if len(server.requests) == 9 else served(body)) as server:
        assert "8 finished calls" in teach(server, "--out", "a.csv", "--threads", 1).err
        capped = teach(server, "--out", "a.csv", "--max-calls", 40, "--json").json
        assert capped["capped"]
        assert len(server.requests) <= 41
        assert 0 < capped["rows"] < teach(server, "--out", "b.csv", "--json").json["rows"]
    paid = [json.dumps(body) for body in server.requests if not body["messages"][0]["content"].startswith("You write")]
    assert len(set(paid)) == len(paid)


def test_the_users_own_rows_come_first():
    task = load(world.task_folder(), world.model()).program.task
    own = [row | {"origin": "our CRM"} for row in world.rows(20)]
    made = [
        row | {"origin": "Written", "tools": ["Human"]} for row in itertools.chain(world.rows(1), world.rows(80, 100))
    ]
    rows = rows_for(task, made + own)
    assert [row.tools for row in rows if row.message == own[0]["message"]] == [("Refund",)]
    train, test = hold_out_test(rows, 0)
    assert (len(train) + len(test), len(test) in (10, 11), any(row.by_model for row in test)) == (100, True, False)


def test_thresholds_from_written_rows_are_lowered_until_the_user_has_enough():
    def threshold(rows):
        return lab.compile(world.selector(), rows, optimizer="none", track=False).thresholds["Parcel"]

    made = [row | {"origin": "written"} for row in world.rows(60)]
    assert threshold(made) < threshold(world.rows(60)) - 0.05
    assert threshold(made + world.rows(60, 100)) == pytest.approx(threshold(world.rows(60, 100)), abs=0.05)
