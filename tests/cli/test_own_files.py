"""No command replaces a file that it did not write, or that has changed since."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from support import world
from support.command import ROOT, at, nlt
from support.server import ChatServer

from nlt_dspy import Selector
from nlt_dspy.errors import InputError
from nlt_dspy.files import write_text
from nlt_dspy.gateway.line_log import LineLog
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.program.opening import open_program

SWEEP = "tasks: [desk]\noptimizers: [untuned]\nvalidation_rows: 4\ntest_rows: 4\n"
COMPILE = ["compile", "desk", "--optimizer", "none", "--no-track"]
COMMANDS = {
    "out.json": [*COMPILE, "--out", "out.json"],
    "fix.csv": ["select", "desk", "Where is my parcel?", "--out", "fix.csv"],
    "run/wrong.csv": ["eval", "desk", "--no-track", "--run", "run"],
    "swept/best.json": ["sweep", "sweep.yaml", "--no-track", "--out", "swept"],
    "tools.json": ["export", "desk", "--out", "tools.json"],
    "new/train.csv": ["init", "new", "--from", "given.json"],
}


@pytest.fixture
def server():
    world.task_folder(train=20, test=4)
    Path("sweep.yaml").write_text(SWEEP)
    Path("given.json").write_text(json.dumps([{"name": "refund", "description": "Money back"}]))
    with ChatServer(world.served) as server:
        yield server


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("name", COMMANDS)
def test_only_a_commands_own_unchanged_output_is_replaced_without_force(server, name):
    file, command = Path(name), COMMANDS[name]
    command = command if command[0] in ("export", "init") else [*command, *at(server)]
    write_text(file, '{"mine": 1}')
    refused = nlt(*command)
    assert (refused.code, file.read_text(), len(server.requests)) == (2, '{"mine": 1}', 0)
    assert "--force" in refused.err
    assert nlt(*command, "--force").code == 0
    assert nlt(*command).code == 0
    file.write_text(edited := file.read_text().replace("money", "cash") + "\n")
    asked = len(server.requests)
    assert "has changed since" in nlt(*command).err
    assert (file.read_text(), len(server.requests)) == (edited, asked)


def test_a_program_of_any_format_is_compiled_over_and_what_holds_users_text_is_private(server):
    for number in "123":
        shutil.copyfile(ROOT / "tests" / "formats" / number / "program.json", "desk.json")
        assert nlt(*COMPILE, *at(server), "--run", "run").code == 0
    Path("page.html").write_text("mine")
    assert "--force" in nlt("report", "run", "--out", "page.html").err
    assert nlt("report", "run").code == nlt("report", "run").code == 0
    assert {mode(path) for path in ["report.html", *Path("run").glob("[!.]*")]} == {0o600}
    with Journal(Path("kept", "calls.sqlite")):
        assert (mode("run"), mode("kept"), mode("kept/calls.sqlite")) == (0o700, 0o700, 0o600)


def test_a_pull_replaces_only_an_earlier_pull_or_a_copy(server, monkeypatch):
    assert nlt(*COMPILE, *at(server)).code == 0
    programs = [open_program("desk.json"), open_program("desk"), open_program("desk.json"), open_program("desk")]
    monkeypatch.setattr("nlt_dspy.program.opening._from_registry", lambda _: programs.pop())
    assert "--force" in nlt("registry", "pull", "desk").err
    assert nlt("registry", "pull", "desk").code == nlt("registry", "pull", "desk").code == 0
    Path("desk.json").write_text(Path("desk.json").read_text() + "\n")
    assert "has changed since" in nlt("registry", "pull", "desk").err


@pytest.mark.parametrize("before", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_its_link(before):
    Path("real.json").touch()
    Path("real.json").chmod(before)
    Path("link.json").symlink_to("real.json")
    write_text(Path("link.json"), "new", private=True)
    assert (Path("link.json").is_symlink(), Path("real.json").read_text(), mode("real.json")) == (True, "new", before)


@pytest.mark.parametrize("name", ["out.json", "fix.csv", "run/wrong.csv", "swept/best.json"])
def test_a_file_that_appears_during_the_work_is_kept(server, name):
    def reply(body):
        write_text(Path(name), "mine")
        return world.served(body)

    with ChatServer(reply) as meddling:
        ran = nlt(*COMMANDS[name], *at(meddling))
    assert Path(name).read_text() == "mine"
    if name == "run/wrong.csv":
        assert ran.code == 0 and len(list(Path("runs").glob("*/wrong.csv"))) == 1
    else:
        assert ran.code == 2 and "has changed since this command began" in ran.err
    assert name != "out.json" or open_program("out-2.json").fitted_for


def test_another_tasks_program_and_an_edited_winner_are_not_compiled_over(server):
    Selector(["Weather"], name="Forecasts").save("other.json")
    Path("swept").mkdir()
    Path("swept/calls.sqlite").write_text("mine")
    assert nlt(*COMMANDS["swept/best.json"], *at(server)).code == 0
    assert Path("swept/calls.sqlite").read_text() == "mine"
    Path("swept/best.json").write_text(Path("swept/best.json").read_text().replace("money", "cash"))
    for name in ("other.json", "swept/best.json"):
        assert "--force" in nlt(*COMPILE, *at(server), "--out", name).err
    assert nlt("report", "swept", "--out", "swept/report.html").code == 0


@pytest.mark.parametrize(
    "text", ["message,tools\n", '{"retries": 3}', '{\n  "retries": 3\n}', '{"a": 1,\n"b": 2}', '{"message": "Hi"}\n']
)
def test_a_log_is_not_added_to_a_file_of_another_kind(text):
    Path("mine").write_text(text)
    with pytest.raises(InputError, match="no log"):
        LineLog(Path("mine"), "--log")


@pytest.mark.parametrize("name", ["2/chats.jsonl", "2/decisions.jsonl", "3/chats.jsonl"])
@pytest.mark.parametrize("length", [4, 50, None])
def test_a_log_of_any_release_is_added_to_even_if_it_is_torn(name, length):
    Path("log").write_bytes((ROOT / "tests" / "formats" / name).read_bytes()[:length])
    LineLog(Path("log"), "--log").write(lambda: {"new": 1})
    assert Path("log").read_text().endswith('\n{"new": 1}\n')


def test_a_program_that_shares_a_tools_name_is_still_another_tasks(server):
    Selector(["Refund", "Weather"], name="Forecasts").save("desk.json")
    before = Path("desk.json").read_text()
    assert "another task, Forecasts" in nlt(*COMPILE, *at(server)).err
    assert Path("desk.json").read_text() == before


def test_an_edit_by_hand_is_noticed_after_the_file_has_moved(server):
    assert nlt(*COMPILE, *at(server), "--out", "next.json").code == 0
    Path("next.json").rename("desk.json")
    assert nlt(*COMPILE, *at(server), "--out", "next.json").code == 0
    Path("desk.json").write_text(edited := Path("next.json").read_text().replace("money back", "cash back"))
    assert "has changed since" in nlt(*COMPILE, *at(server)).err
    assert nlt(*COMPILE, *at(server), "--force").code == 0
    assert Path("desk.replaced.json").read_text() == edited


@pytest.mark.model
def test_a_program_whose_model_is_dropped_is_kept_and_the_loss_is_said(server):
    assert nlt("compile", "desk", "--optimizer", "labeled", "--no-track", *at(server)).code == 0
    tuned = Path("desk.json").read_text()
    ran = nlt(*COMPILE, "--model", "none", "--screen", "on")
    assert "was tuned for openai/served" in ran.out and "kept as desk.replaced.json" in ran.out
    assert Path("desk.replaced.json").read_text() == tuned
    assert "kept as" not in nlt(*COMPILE, "--model", "none", "--screen", "on").out
