import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
from support import world
from support.command import at, nlt
from support.server import ChatServer

from nlt_dspy import InputError, lab
from nlt_dspy.lab.data.corrections import Corrections, append_line, corrected_task, line_for, remove_line
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.sweep.spec import plan_trials, read_sweep
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.row import Row

FILE = Path("corrections.jsonl")
ASKED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Shall I refund it?"}]


def correct(message, tools, file=FILE, **fields):
    line = line_for(Row(message=message, **fields), tools)
    append_line(file, line)
    return line


def corrected(*rows, **task):
    return rows_for(world.selector(**task).task, list(rows), Corrections([FILE]))


def labels(*messages, **task):
    return [row.tools for row in corrected(*({"message": message, "tools": []} for message in messages), **task)]


def test_a_correction_survives_a_new_export_and_the_last_one_wins():
    correct("Café bill, twice", ["Human"])
    correct("Café bill, twice", ["Parcel", "Refund"])
    Path("export.csv").write_text('Text;Intent\nHello;\n"CAFE\u0301  bill,\r\ntwice ";Human\n', "utf-8")
    assert [row.tools for row in rows_for(world.selector().task, "export.csv")] == [(), ("Refund", "Parcel")]


def test_a_correction_is_for_its_own_conversation_in_any_form():
    def history(key, result):
        call = {"id": key, "function": {"name": "Parcel", "arguments": "{}"}}
        looked_up = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": key, "content": result},
        ]
        return [ASKED[0], *looked_up, ASKED[1]]

    correct("Yes", ["Refund"], history=history("a", '{"lost": true}'))
    histories = [history("b", '{"lost":true}'), history("b", '{"lost":false}'), []]
    rows = corrected(*({"message": "Yes", "tools": [], "history": own} for own in histories))
    assert [row.tools for row in rows] == [("Refund",), (), ()]


def test_calls_are_kept_only_while_each_tool_has_one():
    calls = [{"name": "Refund", "arguments": {"order": 4}}, {"name": "Parcel"}]
    correct("fewer", ["Refund"])
    correct("other", ["Refund", "Human"])
    fewer, other = corrected({"message": "fewer", "calls": calls}, {"message": "other", "calls": calls})
    assert fewer.calls == (("Refund", {"order": 4}),)
    assert other.calls is None


def test_a_confirmed_teachers_label_is_the_users_own():
    correct("a parcel", ["Parcel"])
    assert not corrected({"message": "a parcel", "tools": ["Parcel"], "origin": "teacher"})[0].by_model


def test_a_line_that_is_torn_anywhere_loses_only_itself():
    correct("first", ["Human"])
    whole, line = FILE.read_bytes(), line_for(Row(message='退货 "x"', history=ASKED, tools=["Human"]), ["Refund"])
    for end in range(1, len(line)):
        FILE.write_bytes(whole + line[:end])
        correct("next", ["Parcel"])
        with pytest.warns(UserWarning, match="skipped line 2"):
            assert labels("first", "next") == [("Human",), ("Parcel",)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "windows-1252"])
def test_a_file_that_an_editor_saved_still_reads_and_takes_answers(encoding):
    FILE.write_text('\r\n{"message": "Café", "tools": ["human"]}\r\n\r\n', encoding, newline="")
    assert labels("Café") == [("Human",)]
    correct("Thé", ["Parcel"])
    assert labels("Café", "Thé") == [("Human",), ("Parcel",)]


@pytest.mark.parametrize("line", ['{"message": "a"}', '{"message": "a", "tools": ["Refun"]}', "a, Human", "[1]"])
def test_a_line_that_is_not_understood_is_refused_by_name(line):
    FILE.write_text(line + "\n")
    with pytest.raises(InputError, match=r"corrections\.jsonl, line 1"):
        labels("a")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_file_is_its_owners_alone_also_after_an_undo():
    kept, undone = correct("a", ["Human"]), correct("b", [])
    remove_line(FILE, undone)
    assert FILE.read_bytes() == kept + b"\n"
    assert stat.S_IMODE(FILE.stat().st_mode) == 0o600


def test_compile_eval_and_sweeps_apply_the_tasks_corrections():
    folder = world.task_folder()
    for row in (world.rows()[1], world.rows(12, 1000)[1]):
        correct(row["message"], ["Human"], folder / FILE)
    Path("exports").mkdir()
    Path("exports/new.jsonl").write_bytes((folder / "test.jsonl").read_bytes())
    with ChatServer(world.served) as server:
        compiled = nlt("compile", folder, *at(server), "--optimizer", "none", "--no-track")
        assert compiled.err.count("corrections.jsonl: 1 row changed") == 2
        Path("exports/v2.json").write_bytes(Path("desk.json").read_bytes())
        for program in (["desk.json"], ["exports/v2.json"], ["exports/v2.json", "--task", "desk"]):
            ran = nlt("eval", *program, "--data", "exports/new.jsonl", *at(server), "--no-track")
            assert "1 row changed" in ran.err
    run = lab.evaluate(world.selector(), folder / "test.jsonl", track=False, progress=False)
    assert list(run.outcomes[1].tools) == ["Parcel"] and not run.outcomes[1].exact
    Path("sweep.yaml").write_text("tasks: [desk]")
    trial = plan_trials(read_sweep(Path("sweep.yaml"), "openai/served"), Path("sweep.yaml"), None)[0]
    assert {row.message: row.tools for row in trial.test}["Note 1001: about a parcel"] == ("Human",)


def test_a_correction_follows_aliases_and_retired_tools():
    correct("a", ["Money back", "Fax"])
    tools = [{"name": "Refund", "aliases": ["Money back"]}, {"name": "Human"}]
    task = world.selector(tools=tools).task.but(retired=("Fax",))
    assert rows_for(task, [{"message": "a", "tools": ["Human"]}], Corrections([FILE]))[0].tools == ("Refund",)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_line_ending_is_read(ending):
    lines = [json.dumps({"message": message, "tools": []}, ensure_ascii=False) for message in ("Hi", "a\u2028b")]
    Path("corrections.jsonl").write_bytes(ending.join(lines).encode())
    assert len(Corrections([Path("corrections.jsonl")])) == 2


def test_a_tasks_corrections_are_found_by_its_name_and_two_are_not_guessed_between():
    folder = world.task_folder().resolve()
    name = open_program(folder).task.name
    correct("a", ["Human"], folder / FILE)
    assert corrected_task(name, "models:/desk@champion", "new.csv") == folder
    assert corrected_task("Another task", "next.json", "new.csv") is None
    far = shutil.copytree(folder, "far/away")
    assert corrected_task(name, "next.json", "far/away/exports/new.csv") == Path(far).resolve()
    with pytest.raises(InputError, match="--task"):
        corrected_task(name, "far/next.json", "new.csv")
