"""A compile with a model that is wrong by chance."""

import json
import random
import re
from pathlib import Path

import pytest
from support import world
from support.command import at, nlt
from support.noisy import NoisyWorld
from support.scripted import asked, grid_reply, scripted_lm
from support.server import ChatServer

import nlt_dspy
from nlt_dspy import lab

QUIET = {"track": False, "progress": False, "threads": 1}


def keeps_a_candidate(noisy):
    tuned = lab.compile(noisy.selector(), noisy.rows(200), optimizer="labeled,bootstrap", seed=noisy.seed, **QUIET)
    return len(tuned.messages("Hi")) > 2


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.slow
def test_a_true_gain_is_kept_and_a_loss_is_not(probabilities):
    assert [keeps_a_candidate(NoisyWorld(4, 0, probabilities, gain)) for gain in (0.2, -0.05)] == [True, False]


@pytest.mark.parametrize("noise", [0, 0.2])
def test_scores_that_say_nothing_of_the_message_keep_their_verdicts(noise, capsys):
    def blind(request):
        draw = random.Random(asked(request))
        return grid_reply({name: 0.1 + noise * draw.random() for name in world.TOOLS})

    rows = [row for row in world.rows(90) if row["tools"]]
    tuned = lab.compile(world.selector(scripted_lm(blind)), rows, optimizer="none", track=False)
    assert tuned("Thanks!").tools == []
    assert "do not tell messages apart" in capsys.readouterr().err


def test_a_demand_states_its_cost_and_names_the_row_that_forces_it(capsys):
    tools = world.TOOLS | {"Parcel": {"description": "a delivery", "min_recall": 0.95}}
    rows = [*world.rows(100), {"message": "Lovely weather", "tools": ["Parcel"]}]
    lab.compile(world.selector(tools=tools), rows, optimizer="none", track=False)
    said = " ".join(capsys.readouterr().err.split())
    assert "takes precision from 1.00 to 0." in said
    assert "check their labels: 'Lovely weather' (data, row 101" in said


def test_a_demand_that_the_test_rows_miss_is_reported_and_gates_eval():
    folder = world.task_folder(tools=world.TOOLS | {"Parcel": {"description": "a delivery", "min_recall": 0.9}})
    with (folder / "test.jsonl").open("a") as file:
        file.write(json.dumps({"message": "Where is my box?", "tools": ["Parcel"]}) + "\n")
    with ChatServer(world.served) as server:
        flags = [*at(server), "--no-track"]
        assert "Missed: Parcel: min_recall 0.9" in nlt("compile", folder, "--optimizer", "none", *flags).out
        checks = [("test", ()), ("test", ("--check-demands",)), ("train", ("--check-demands",))]
        ran = [nlt("eval", "desk.json", "--data", folder / f"{name}.jsonl", *flags, *more) for name, more in checks]
    assert [result.code for result in ran] == [0, 1, 0]
    assert "Gate missed: Parcel: min_recall 0.9" in ran[1].err


def test_the_false_call_rate_is_printed_with_the_price_of_a_lower_one(capsys):
    noisy = NoisyWorld(3, 0, True, flips=0.1)
    lab.compile(noisy.selector(), noisy.rows(200), optimizer="none", track=False)
    assert "With `max_false_calls: 0." in " ".join(capsys.readouterr().err.split())


def test_the_command_learns_from_the_rows_that_it_set_aside_but_never_from_a_test_file():
    with ChatServer(world.served) as server:
        flags = [*at(server), "--optimizer", "none", "--no-track"]
        aside, given = (
            nlt("compile", world.task_folder(name, test=rows), *flags) for name, rows in (("a", 0), ("b", 12))
        )
        again = nlt("eval", "a.json", "--data", "a/train.jsonl", *at(server), "--no-track")
    assert "refitted on all rows" in aside.out and "refitted" not in given.out
    assert "thresholds were fitted again" in aside.out
    assert re.search(r"False calls on \d+ test rows? needing no tool: ", given.out)
    assert "fitted on these very rows" in again.out


def test_tracking_changes_nothing_that_is_asked_or_learned():
    results = []
    for track in (False, True):
        lm = world.model()
        tuned = lab.compile(
            world.selector(lm), world.rows(), test=world.rows(10, 1000), optimizer="labeled", **QUIET | {"track": track}
        )
        results.append((tuned.program.to_text(), len(lm.engine.requests)))
    assert results[0] == results[1]


@pytest.mark.model
def test_built_in_small_talk_is_in_no_figure():
    rows = [row for row in world.rows() if row["tools"]]
    tuned = lab.compile(nlt_dspy.Selector(world.TOOLS, lm="none"), rows, **QUIET)
    assert tuned.program.provenance["out_of_fold"]["rows"] == len(rows)
    assert tuned("tell me a joke").tools == []


@pytest.mark.model
def test_the_screen_is_refitted_on_every_row():
    assert nlt("compile", world.task_folder(test=0, screen="on"), "--model", "none", "--no-track").code == 0
    assert sum(json.loads(Path("desk.json").read_text())["screen"]["rows"]) == sum(
        len(r["tools"]) for r in world.rows()
    )
