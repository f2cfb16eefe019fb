import json
import subprocess
import sys
import threading
from pathlib import Path

import mlflow
import pytest
import yaml
from support import world
from support.command import NLT, ROOT, at, nlt
from support.server import HANG, ChatServer, Fault, say_grid

import nlt_dspy
from nlt_dspy.lab.sweep.spec import plan_trials, read_sweep
from nlt_dspy.lab.sweep.trial import Trial

SMALL = {"tasks": ["desk"], "optimizers": ["untuned"], "validation_rows": 4, "test_rows": 6}
CALLS_A_TRIAL = 4 + 6


@pytest.fixture(autouse=True)
def desk(own_folder):
    return world.task_folder()


@pytest.fixture
def server():
    with ChatServer(world.served) as server:
        yield server


def write(path="sweep.yaml", **keys):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(yaml.safe_dump(SMALL | keys, sort_keys=False))
    return Path(path)


def plan(api_base=None, **keys):
    return plan_trials(read_sweep(file := write(**{"models": ["x/a"]} | keys), None), file, api_base)


def keys_of(**keys):
    return [trial.key for trial in plan(**keys)]


def sweep(*options):
    return nlt("sweep", "sweep.yaml", "--out", "out", "--json", "--no-track", *options)


def counts(ran):
    return [ran.json[key] for key in ("ran", "reused", "failed")]


def test_every_axis_is_crossed(desk):
    reworded = {"name": "Desk", "tools": {name: f"about {text}" for name, text in world.TOOLS.items()}}
    (desk / "reworded.yaml").write_text(yaml.safe_dump(reworded, sort_keys=False))
    world.task_folder("other", name="Other")
    axes = {"models": ["x/a", "x/b"], "styles": ["grid", "json"], "optimizers": ["none", "labeled"]}
    planned = plan(tasks=["desk", "other"], **axes, sizes=[20, "all"], seeds=[0, 1])
    assert len({(trial.labels["task"], trial.name) for trial in planned}) == len(planned) == 64
    assert planned[0].name == "a, grid, none, 20 rows, seed 0"
    last = planned[-1]
    assert (last.task.name, last.model, last.task.style.kind, last.optimizer) == ("Other", "x/b", "json", "labeled")
    assert (len(last.train), last.recipe["seed"]) == (56, 1)
    described = [trial.task.tools[0].description for trial in plan(wordings=["original", "reworded"])]
    assert described == ["getting money back", "about getting money back"]


def test_trials_share_validation_and_test_rows_and_train_on_neither():
    trials = plan(sizes=[20, "all"], seeds=[0, 1])
    assert len({(messages(trial.validation), messages(trial.test)) for trial in trials}) == 1
    for trial in trials:
        assert not messages(trial.train) & (messages(trial.validation) | messages(trial.test))


def messages(rows):
    return frozenset(row.message for row in rows)


def test_points_that_come_to_one_trial_run_once():
    planned = plan(
        models=["none"], screen="on", styles=["grid", "json"], optimizers=["none", "gepa"], sizes=[500, "all"]
    )
    assert [trial.name for trial in planned] == ["screen alone, 56 rows"]


def test_the_screen_alone_is_tried_with_and_without_finetune():
    planned = plan(models=["none"], screen="on", optimizers=["auto", "gepa", "finetune", "finetune,labeled"])
    named = [(trial.name, trial.optimizer) for trial in planned]
    assert named == [("screen alone", "none"), ("screen alone, finetune", "finetune")]


def test_models_and_tasks_of_one_name_are_told_apart():
    world.task_folder("other", train=50)
    planned = plan(tasks=["desk", "other"], models=["openai/m", "azure/m"])
    assert [(trial.labels["task"], trial.name) for trial in planned] == [
        (task, model) for task in ("Desk", "Desk (other)") for model in ("openai/m", "azure/m")
    ]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "weights").mkdir()
    file = write("plans/sweep.yaml", tasks=["../desk"], models=["local/../weights"])
    [trial] = plan_trials(read_sweep(file, None), file, None)
    assert (trial.task.name, trial.model) == ("Desk", f"local/{tmp_path.resolve() / 'weights'}")


def test_the_hash_ignores_labels_and_places():
    world.task_folder("moved")
    assert keys_of(styles={"one": "grid"}) == keys_of(name="other", tasks=["moved"], styles={"two": "grid"})


def test_the_hash_follows_whatever_affects_the_result():
    changes = [{}, {"models": "x/b"}, {"styles": "json"}, {"optimizers": "none"}, {"sizes": 20}, {"seeds": 1}]
    changes += [{"repeats": 2}, {"temperature": 0.5}, {"max_calls": 9}, {"api_base": "http://127.0.0.1:1/v1"}]
    keys = [keys_of(**{"models": "x/a"} | change)[0] for change in changes]
    world.task_folder(train=61)
    keys += keys_of(models="x/a")
    for order in ("ab", "ba"):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in order}}
        world.task_folder(tools=[{"name": name, "description": name, "parameters": schema} for name in world.TOOLS])
        keys += keys_of(models="x/a")
    assert len(set(keys)) == len(changes) + 3


def test_a_dry_run_lists_trials_and_costs_and_does_nothing(server):
    write(optimizers=["untuned", "fixed-demos"], repeats=2)
    listed = sweep("--dry-run", *at(server, "openai/gpt-4.1-mini")).json
    assert [(trial["name"], trial["calls"]) for trial in listed["trials"]] == [("untuned", 16), ("fixed-demos", 16)]
    assert listed["calls"] == 32
    assert 0 < listed["trials"][0]["cost"] < listed["trials"][1]["cost"]
    assert "2 trials would take" in nlt("sweep", "sweep.yaml", "--dry-run", *at(server)).out
    assert not server.requests
    assert not Path("out").exists()


def test_model_and_api_base_replace_the_files_models(server):
    write(models=["local/absent", "x/b"])
    assert counts(sweep(*at(server, "openai/mine"))) == [1, 0, 0]
    assert [body["model"] for body in server.requests] == ["mine"] * CALLS_A_TRIAL


def test_running_again_runs_only_what_is_new_or_damaged(server):
    write(seeds=[0, 1])
    keys = [trial["trial"] for trial in sweep(*at(server)).json["trials"]]
    assert sorted(path.name for path in Path("out/trials").iterdir()) == sorted(keys)
    assert counts(sweep(*at(server))) == [0, 2, 0]
    assert len(server.requests) == 2 * CALLS_A_TRIAL
    write(seeds=[0, 1, 2])
    Path("out/trials", keys[0], "run.json").write_text("{")
    Path("out/trials", keys[1], "program.json").write_text("{")
    assert counts(sweep(*at(server))) == [3, 0, 0]


@pytest.mark.slow
def test_a_killed_sweep_resumes():
    write(models=["openai/first", "openai/second"])
    stuck, resumed = threading.Event(), threading.Event()

    def reply(body):
        if body["model"] == "second" and not resumed.is_set():
            stuck.set()
            return HANG
        return world.served(body)

    with ChatServer(reply) as server:
        command = [NLT, "sweep", "sweep.yaml", "--out", "out", "--no-track", "--api-base", server.url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("first: validation" in line for line in process.stderr)
                assert stuck.wait(120)
            finally:
                process.kill()
        resumed.set()
        assert counts(sweep("--api-base", server.url)) == [1, 1, 0]
    assert sum(body["model"] == "first" for body in server.requests) == CALLS_A_TRIAL


def test_a_failed_trial_is_recorded_stops_nothing_and_is_tried_again():
    write(models=["openai/down", "openai/up"])
    down = {"down"}
    with ChatServer(
        lambda body: Fault(404, "no such model") if body["model"] in down else world.served(body)
    ) as server:
        first = sweep("--api-base", server.url, "--workers", 1)
        assert (first.code, counts(first)) == (1, [1, 0, 1])
        [error] = Path("out/trials").glob("*/error.txt")
        assert "no such model" in error.read_text()
        assert "no such model" in Path("out/report.html").read_text()
        down.clear()
        second = sweep("--api-base", server.url)
    assert (second.code, counts(second), error.exists()) == (0, [1, 1, 0], False)


def test_a_sweep_in_which_every_trial_fails_says_so():
    write()
    with ChatServer([Fault(404, "no such model")]) as server:
        ran = nlt("sweep", "sweep.yaml", "--no-track", *at(server))
    assert ran.code == 1
    assert "0 ran, 0 reused, 1 failed" in ran.out


def test_a_worker_that_exits_fails_its_trial_rather_than_hanging(monkeypatch):
    monkeypatch.setattr(Trial, "run", lambda *_: sys.exit(3))
    write(models=["x/a", "x/b"])
    assert sweep().json["notes"][-2:] == [f"Failed: Desk: {name}. SystemExit: 3" for name in "ab"]


def test_one_thread_never_overlaps_calls_and_its_trials_are_reused():
    write(optimizers=["labeled"])
    slot, overlapped = threading.Lock(), threading.Event()

    def reply(body):
        if slot.acquire(blocking=False):
            overlapped.wait(0.01)  # Long enough for another thread's call to arrive.
            slot.release()
        else:
            overlapped.set()
        return world.served(body)

    with ChatServer(reply) as server:
        assert counts(sweep(*at(server), "--threads", 1)) == [1, 0, 0]
        assert counts(sweep(*at(server))) == [0, 1, 0]
    assert not overlapped.is_set()


def test_each_repeat_reaches_the_server(server):
    write(repeats=3, temperature=0.7)
    [trial] = sweep(*at(server)).json["trials"]
    assert [body["temperature"] for body in server.requests] == [0.7] * (4 + 3 * 6)
    assert trial["repeat_variance"] == pytest.approx(0)


def test_the_winner_is_chosen_on_validation_even_when_test_disagrees():
    write(models=["openai/tests-well", "openai/validates-well"], validation_rows=10, test_rows=12)

    def reply(body):
        message = body["messages"][-1]["content"]
        in_test = any(row["message"] in message for row in world.rows(12, 1000))
        knows = in_test == (body["model"] == "tests-well")
        return say_grid(world.chances("dosh", message if knows else ""))

    with ChatServer(reply) as server:
        swept = sweep("--api-base", server.url).json
        assert [(trial["validation"], trial["micro_f1"]) for trial in swept["trials"]] == [(0, 1), (1, 0)]
        assert swept["winners"]["Desk"]["trial"] == swept["trials"][1]["trial"]
        assert nlt_dspy.load(swept["winners"]["Desk"]["program"], api_base=server.url)("a parcel").tools == ["Parcel"]
    assert server.requests[-1]["model"] == "validates-well"


def test_a_smaller_size_never_wins_however_well_it_validates(server, monkeypatch):
    figures = {"untuned, 20 rows": 1.0, "untuned, 56 rows": 0.5, "fixed-demos, 56 rows": 0.6}
    real = Trial.run

    def run(trial, journal):
        found, program = real(trial, journal)
        return found.but(validation=figures.get(trial.name, 0.9)), program

    monkeypatch.setattr(Trial, "run", run)
    write(optimizers=["untuned", "fixed-demos"], sizes=[20, "all"])
    swept = sweep(*at(server)).json
    [winner] = [trial for trial in swept["trials"] if trial["trial"] == swept["winners"]["Desk"]["trial"]]
    assert winner["name"] == "fixed-demos, 56 rows"
    assert Path("out/best.json").read_text() == Path("out/trials", winner["trial"], "program.json").read_text()
    write(sizes=[20, "all"])
    ran = nlt("sweep", "sweep.yaml", "--out", "out", "--no-track", *at(server))
    assert "“56 rows” is the winner, as the only trial with that many training rows." in ran.out


def test_a_compiled_winner_keeps_what_it_learned(server):
    write(optimizers=["untuned", "labeled"], styles=["grid"], validation_rows=10)
    swept = sweep(*at(server)).json
    assert swept["winners"]["Desk"]["trial"] == swept["trials"][1]["trial"]
    assert nlt_dspy.load("out/best.json", api_base=server.url)(world.SLANG).tools == ["Refund"]
    assert not list(Path("out").rglob("*.sqlite"))
    assert nlt("report", "out", "--out", "again.html").code == 0
    assert Path("again.html").read_text() == Path("out/report.html").read_text()


@pytest.mark.model
def test_native_tools_are_not_measured_for_a_template_without_them():
    write(models=["local/HuggingFaceTB/SmolLM2-135M-Instruct"], styles=["native"])
    ran = sweep()
    assert counts(ran) == [0, 0, 0]
    assert "Not measured" in ran.json["notes"][0]


@pytest.mark.parametrize("rows", [4, 20])
def test_a_winner_chosen_on_few_rows_comes_with_a_warning(server, desk, rows):
    (desk / "dev.jsonl").write_text("".join(json.dumps({"message": f"Hi {n}", "tools": []}) + "\n" for n in range(20)))
    write(validation_rows=rows)
    notes = " ".join(sweep(*at(server)).json["notes"])
    assert (f"Too few validation rows ({rows})" in notes) == (rows == 4)


def test_mlflow_gets_a_parent_with_a_child_per_trial():
    write(name="two", models=["openai/down", "openai/up"])
    with ChatServer(lambda body: Fault(404) if body["model"] == "down" else world.served(body)) as server:
        swept = nlt("sweep", "sweep.yaml", "--json", "--api-base", server.url).json
    runs = {run.info.run_name: run for run in mlflow.search_runs(experiment_names=["two"], output_format="list")}
    assert {name: run.info.status for name, run in runs.items()} == {
        "sweep two": "FINISHED",
        "up": "FINISHED",
        "down": "FAILED",
    }
    parent = runs.pop("sweep two")
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert runs["up"].data.metrics["micro_f1"] == swept["trials"][0]["micro_f1"]
    logged = mlflow.artifacts.load_text(f"{parent.info.artifact_uri}/report.html")
    assert logged == Path("runs/two/report.html").read_text()


@pytest.mark.model
def test_the_quick_sweep_runs_without_an_lm():
    ran = nlt("sweep", ROOT / "experiments/quick.yaml", "--json", "--no-track")
    assert (ran.code, counts(ran)) == (0, [4, 0, 0])
    assert ran.json["trials"][-1]["micro_f1"] > 0.75
    assert ran.json["winners"]["Shop Support"]["trial"] == ran.json["trials"][-1]["trial"]
    assert nlt_dspy.load("runs/quick/best.json")("Where is my parcel?").tools == ["Order status"]
    assert len(json.loads(Path("runs/quick/sweep.json").read_text())["trials"]) == 4


@pytest.mark.parametrize("file", sorted((ROOT / "experiments").rglob("*.yaml")), ids=lambda file: file.stem)
@pytest.mark.model
def test_each_ready_made_sweep_plans(file):
    assert len(nlt("sweep", file, "--dry-run", "--json").json["trials"]) >= 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"optimiser": "none"}, "optimizers"),
        ({"optimizers": ["gepaa"]}, "gepa"),
        ({"optimizers": ["untuned,gepa"]}, "untuned"),
        ({"tasks": []}, "tasks"),
        ({"tasks": ["absent"]}, "absent"),
        ({"styles": ["grdi"]}, "grdi"),
        ({"sizes": [0]}, "sizes"),
        ({"repeats": 0}, "repeats"),
        ({"wordings": ["absent"]}, "absent.yaml"),
        ({"wordings": ["fewer"]}, "same tools"),
        ({"seeds": list(range(1000)), "sizes": list(range(1, 1000))}, "number of trials"),
        ({"calls_only": True}, "calls_only"),
        ({"models": ["none"]}, "screen"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_runs(desk, keys, words):
    (desk / "fewer.yaml").write_text("name: Desk\ntools: {Refund: money}\n")
    write(**{"models": "x/a"} | keys)
    ran = sweep()
    assert (ran.code, Path("out").exists()) == (2, False)
    assert words in ran.err


def test_an_api_base_that_no_model_uses_is_refused():
    write(models=["local/absent"])
    ran = sweep("--api-base", "http://127.0.0.1:1/v1")
    assert ran.code == 2
    assert "--model" in ran.err


def test_caps_and_the_estimate_cover_the_validation_and_the_test(server):
    write(optimizers=["labeled", "untuned"], repeats=3, max_calls=60)
    estimated = sweep("--dry-run", *at(server)).json["trials"]
    assert counts(sweep(*at(server))) == [2, 0, 0]
    assert [trial["calls"] <= 60 for trial in estimated] == [True, True] and estimated[1]["calls"] == 4 + 3 * 6
    assert len(server.requests) <= 60 + 4 + 3 * 6


def test_a_cap_that_the_test_alone_would_pass_is_refused_before_any_call(server):
    write(repeats=20, max_calls=60)
    ran = sweep(*at(server))
    assert (ran.code, server.requests) == (2, []) and "validation and test alone take about 124 calls" in ran.err


def test_styles_with_no_language_model_are_refused():
    write(styles=["grid", "json"], screen="on")
    assert "styles need a language model" in sweep().err


def test_the_estimate_counts_the_calls_that_fill_in_arguments_and_advice_counts_training_rows(server):
    takes_id = {"description": "a delivery", "parameters": {"type": "object", "properties": {"id": {"type": "string"}}}}
    folder = world.task_folder(tools=world.TOOLS | {"Parcel": takes_id})
    rows = [{"message": f"parcel {number}", "calls": [{"name": "Parcel"}]} for number in range(6)]
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write()
    assert sweep("--dry-run", *at(server)).json["calls"] == CALLS_A_TRIAL + 6
    assert counts(sweep(*at(server))) == [1, 0, 0]
    assert "Under 10 training rows: Parcel<" in Path("out/report.html").read_text()
