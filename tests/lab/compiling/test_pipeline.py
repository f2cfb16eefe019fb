import json
from pathlib import Path

import datasets
import dspy
import pytest
from support import world
from support.command import at, nlt
from support.scripted import asked, grid_reply, grid_text, prompt_of, scripted_lm
from support.server import ChatServer, Say

import nlt_dspy
from nlt_dspy import lab

QUIET = {"track": False, "progress": False}


def saved(program):
    program.save("saved.json")
    return json.loads(Path("saved.json").read_text())


def test_thresholds_alone_correct_a_model_that_leans_to_yes():
    def eager(request):
        return grid_reply({name: 0.6 + 0.39 * chance for name, chance in world.chances("dosh", asked(request)).items()})

    selector = world.selector(scripted_lm(eager))
    tuned = lab.compile(selector, datasets.Dataset.from_list(world.rows()), optimizer="none", **QUIET)
    assert selector("a parcel").tools == list(world.TOOLS)
    assert tuned("a parcel").tools == ["Parcel"]
    assert tuned.messages("Hi") == selector.messages("Hi")


def test_test_rows_are_scored_last_and_choose_nothing():
    lm, test = world.model(), world.rows(10, 1000)
    tuned = saved(lab.compile(world.selector(lm), world.rows() + test[:2], test=test, **QUIET))
    tested = ["Note 100" in prompt_of(request) for request in lm.engine.requests]
    assert tested == sorted(tested)
    assert sum(tested) == 20  # By the compiled prompt, and by the untuned one.
    other = saved(lab.compile(world.selector(), world.rows(), test=[row | {"tools": []} for row in test], **QUIET))
    assert tuned.pop("provenance")["test"]["micro_f1"] == 1
    assert other.pop("provenance")["test"]["micro_f1"] == 0
    assert tuned | {"checksum": ""} == other | {"checksum": ""}


def test_a_demo_is_never_scored_with_itself_in_the_prompt():
    lm = world.model()
    lab.compile(world.selector(lm), world.rows(), optimizer="labeled", **QUIET)
    assert all(prompt_of(request).count(asked(request)) == 1 for request in lm.engine.requests)


def test_the_same_seed_gives_the_same_artifact():
    first, again, other = (saved(lab.compile(world.selector(), world.rows(), seed=seed, **QUIET)) for seed in (1, 1, 2))
    assert first == again
    assert first["steps"] != other["steps"]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_a_handful_of_rows_still_compiles(count):
    tuned = lab.compile(world.selector(), world.rows(count), **QUIET)
    assert tuned("a human").tools == ["Human"]


@pytest.mark.parametrize("style", [{"gate": True}, {"kind": "action"}, {"kind": "json"}, {"scale": "five_point"}])
def test_every_style_compiles_and_reloads(style):
    def reply(request):
        prompt, message = prompt_of(request), asked(request)
        needed = [name for name, chance in world.chances(prompt.removesuffix(message), message).items() if chance > 0.5]
        if "Any tool needed" in request.system:
            return f"Thinking: so.\nAny tool needed – {'YES' if needed else 'NO'}"
        return {
            "gate": grid_reply({name: 0.9 if name in needed else 0.1 for name in world.TOOLS}),
            "action": "\n".join(f"ACTION: {name}()" for name in needed) or "ACTION: none",
            "json": json.dumps([{"name": name, "arguments": {}} for name in needed]),
            "five_point": "\n".join(f"{name} – {4 if name in needed else 2}" for name in world.TOOLS),
        }[style.get("kind") or style.get("scale") or "gate"]

    lab.compile(world.selector(scripted_lm(reply), style=style), world.rows(), optimizer="bootstrap", **QUIET).save(
        "a.json"
    )
    loaded = nlt_dspy.load("a.json", scripted_lm(reply))
    assert [loaded(message).tools for message in (world.SLANG, "the weather")] == [["Refund"], []]


def test_native_compiles_through_the_meter():
    def reply(body):
        needed = world.chances(str(body["messages"][:-1]), body["messages"][-1]["content"])
        calls = [(name, {}) for name, chance in needed.items() if chance > 0.5]
        return Say(calls=calls) if calls else "No tool."

    with ChatServer(reply) as server:
        tuned = lab.compile(world.selector(server.lm(), style="native"), world.rows(), optimizer="labeled", **QUIET)
        assert tuned(world.SLANG).tools == ["Refund"]


def test_bare_verdicts_get_no_thresholds_and_a_note(capsys):
    lm = scripted_lm(lambda request: grid_text(world.chances("dosh", asked(request))))
    tuned = lab.compile(world.selector(lm), world.rows(), optimizer="none", track=False)
    assert set(tuned.thresholds.values()) == {0.5}
    assert "no threshold to tune" in capsys.readouterr().err


def test_a_model_that_never_answers_is_an_error():
    with pytest.raises(nlt_dspy.ModelError, match="No message got a usable reply"):
        lab.compile(world.selector(scripted_lm(lambda _: "Hm.")), world.rows(), **QUIET)


def test_a_demand_is_reported_with_its_bound(capsys):
    tools = world.TOOLS | {"Parcel": {"description": "a delivery", "min_recall": 0.95}}
    tuned = lab.compile(world.selector(tools=tools), world.rows(), optimizer="none", track=False)
    assert saved(tuned)["provenance"]["promises"]["Parcel"]["more_rows"] == 53
    assert "lower bound of 0.61. Proving it takes about 53 more" in capsys.readouterr().err


def test_a_compiled_selector_survives_its_parents_save():
    class Desk(dspy.Module):
        def __init__(self, selector):
            self.selector = selector

    tuned, fresh = lab.compile(world.selector(), world.rows(), **QUIET), Desk(world.selector())
    Desk(tuned).save("parent.json")
    fresh.load("parent.json")
    assert fresh.selector(world.SLANG).scores == tuned(world.SLANG).scores


def test_the_command_prints_what_changed_and_both_tables():
    with ChatServer(world.served) as server:
        ran = nlt("compile", world.task_folder(test=0), *at(server), "--no-track")
    lines = [line.split() for line in ran.out.splitlines()]
    assert ["LM", "compiled", "1.000"] in [line[:3] for line in lines]
    assert ["LM", "untuned"] in [line[:2] for line in lines]
    assert ["Refund", "1.000", "1.000", "1.000"] in [line[:4] for line in lines]
    assert "+ demo: Note" in ran.out
    assert "47 rows, 13 to test" in ran.err
    assert " left)" in ran.err
    assert server.url not in Path("desk.json").read_text()
    assert len(list(Path("runs").glob("*/report.html"))) == 1


def test_after_a_tool_is_added_what_was_learned_for_the_others_is_kept():
    def reply(body):
        said = world.served(body)
        return said if isinstance(said, str) else Say(grid_text({"Gift": 0})[:-20] + said.text)

    with ChatServer(reply) as server:
        assert nlt("compile", world.task_folder(), *at(server), "--optimizer", "describe", "--no-track").code == 0
        before = json.loads(Path("desk.json").read_text())["descriptions"]
        world.task_folder(tools={"Gift": "wrapping"} | world.TOOLS)
        ran = nlt("compile", "desk", *at(server), "--optimizer", "none", "--no-track")
    assert json.loads(Path("desk.json").read_text())["descriptions"] == before != {}
    assert "stale" in ran.out
    assert "Added or reworded, so fitted afresh: Gift" in ran.out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--out", "desk.txt"], "ends in .json"),
        (["--out", "desk/task.yaml/x.json"], "cannot be written"),
        (["--out", "tools.json"], "did not write it"),
        (["--data", "nowhere.csv"], "nowhere.csv"),
        (["--data", "desk/test.jsonl"], "Every training row"),
        (["--style", "grd"], "--style"),
        (["--max-calls", "0"], "max_calls"),
        (["--model", "none"], "screen off"),
    ],
)
def test_a_mistake_is_named_before_any_call(flags, said):
    Path("tools.json").write_text('[{"name": "Refund"}]')
    with ChatServer(world.served) as server:
        ran = nlt("compile", world.task_folder(), *at(server), *flags)
    assert (ran.code, server.requests) == (2, [])
    assert said in ran.err


def test_python_can_set_a_test_aside_and_get_the_figures_as_the_command_does():
    results = []
    lab.compile(world.selector(), world.rows(), hold_out=True, optimizer="labeled", on_result=results.append, **QUIET)
    [result] = results
    assert (result.run.name, len(result.run.outcomes), result.run.micro_f1) == ("LM compiled", 13, 1)
    assert "labeled demos" in result.summary and any("refitted on all rows" in note for note in result.notes)
