import errno
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
from support import world
from support.command import NLT, at, nlt
from support.scripted import grid_reply, scripted_lm
from support.server import ChatServer

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.lab.tracking.tracker import Entry, track

KEY = "sk-kept-out-of-the-store"


@pytest.fixture
def server():
    with ChatServer(world.served) as server:
        yield server


@pytest.fixture
def dead_store(monkeypatch):
    with socket.socket() as taken:  # Bound but not listening, so connections are refused.
        taken.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{KEY}@127.0.0.1:{taken.getsockname()[1]}")
        yield


def logged(experiment="Desk"):
    runs = mlflow.search_runs(experiment_names=[experiment], output_format="list", order_by=["start_time ASC"])
    return [run for run in runs if "mlflow.parentRunId" not in run.data.tags], runs


def text_of(run, name):
    return mlflow.artifacts.load_text(f"{run.info.artifact_uri}/{name}")


def stored():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())


def check_record(run, per_tool, model):
    params = run.data.params
    assert (run.info.status, params["model"], params["style.kind"]) == ("FINISHED", model, "grid")
    assert len(params["data_hash"]) == 16
    for tool in world.TOOLS:
        for figure in ("precision", "recall", "threshold"):
            assert run.data.metrics[f"{figure}/{tool}"] == pytest.approx(per_tool[tool][figure])
    assert "getting money back" in text_of(run, "prompt.txt")
    assert json.loads(text_of(run, "program.json"))["task"]["name"] == "Desk"
    assert "Precision and recall by tool" in text_of(run, "report.html")


def check_candidates(parent, runs):
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert (children[0].info.run_name, children[0].data.params["outcome"]) == ("untuned", "did not win")
    [kept] = [run for run in children if run.data.params["outcome"] == "kept"]
    assert kept.data.metrics["held_out/micro_f1"] > children[0].data.metrics["held_out/micro_f1"]
    assert "dosh" in text_of(kept, "prompt.txt")


def test_the_commands_log_a_compile_and_an_eval_without_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    world.task_folder()
    model = at(server, "openai/keyed")
    compiled = nlt("compile", "desk", "--optimizer", "labeled", "--out", "desk.json", "--json", *model)
    scored = nlt("eval", "desk.json", "--data", "desk/test.jsonl", "--json", *model)
    (first, second), runs = logged()
    assert (first.info.run_name, second.info.run_name) == ("compile labeled, keyed", "eval")
    for run, ran in ((first, compiled), (second, scored)):
        check_record(run, ran.json["per_tool"], "openai/keyed")
        assert text_of(run, "program.json") == Path("desk.json").read_text()
        assert run.info.run_id in ran.err
    check_candidates(first, runs)
    assert KEY in str(server.request_headers[0])
    assert KEY.encode() not in stored()


def test_the_library_logs_a_compile_and_an_eval_without_the_key(server):
    selector, test = world.selector(server.lm(api_key=KEY)), world.rows(12, 1000)
    tuned = lab.compile(selector, world.rows(), test=test, optimizer="labeled", progress=False)
    scored = lab.evaluate(tuned, test, progress=False)
    parents, runs = logged()
    assert len(parents) == 2
    for run in parents:
        check_record(run, scored.per_tool, "openai/served")
    check_candidates(parents[0], runs)
    assert KEY.encode() not in stored()


def test_awkward_tool_names_each_keep_their_figures():
    names = ["Q&A (old)", "Q+A (old)", "Ship 📦", "Ship 🚢", "वापसी", "a/../b", "x: 1", "y" * 100]
    lm = scripted_lm(lambda _: grid_reply(dict.fromkeys(names, 0.9)))
    rows = [{"message": f"message {number}", "tools": names[number:]} for number in range(len(names))]
    lab.evaluate(world.selector(lm, tools=dict.fromkeys(names, "a tool")), rows, progress=False)
    [run], _ = logged()
    found = {key: value for key, value in run.data.metrics.items() if key.startswith("precision/")}
    assert sorted(found.values()) == [number / 8 for number in range(1, 9)]
    assert all(name in text_of(run, "tools.csv") for name in names)
    assert any(key.startswith("precision/Q_A") for key in found)
    assert "- वापसी: precision 0.625, recall 1.000" in run.data.tags["mlflow.note.content"]


def test_with_the_store_down_the_artifact_is_saved_and_the_command_succeeds(server, dead_store):
    world.task_folder()
    ran = nlt("compile", "desk", "--optimizer", "none", "--out", "desk.json", *at(server))
    assert ran.code == 0
    assert json.loads(Path("desk.json").read_text())["task"]["name"] == "Desk"
    assert ran.err.count("not recorded in MLflow") == 1
    assert "does not answer" in ran.err  # The health check's words, so MLflow's own retries never began.
    assert KEY not in ran.err


def test_a_deleted_experiment_is_named_in_the_warning():
    mlflow.delete_experiment(mlflow.create_experiment("Desk"))
    with pytest.warns(UserWarning, match="mlflow experiments restore"):
        assert track("Desk", Entry("eval")) is None


def test_no_track_leaves_no_store(server):
    world.task_folder()
    assert nlt("eval", "desk", "--no-track", *at(server)).code == 0
    assert not Path("mlflow.db").exists()


@pytest.mark.slow
def test_tracing_is_opt_in_and_stores_no_key(server):
    world.task_folder()
    assert nlt("select", "desk", "an untraced parcel", *at(server)).code == 0
    assert not Path("mlflow.db").exists()
    # In its own process, since autologging patches DSPy for good.
    command = [NLT, "select", "desk", "a traced parcel", "--trace", *at(server)]
    subprocess.run(command, env=os.environ | {"OPENAI_API_KEY": KEY}, check=True, capture_output=True)
    assert KEY in str(server.request_headers[-1])
    [trace] = mlflow.search_traces(locations=[mlflow.get_experiment_by_name("Desk").experiment_id], return_type="list")
    assert "a traced parcel" in trace.data.request
    assert "Parcel" in trace.data.response
    assert KEY.encode() not in stored()


def test_the_experiment_may_be_given_by_id_and_half_a_surrogate_pair_loses_no_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mlflow.MlflowClient().create_experiment("Chosen"))
    track("Desk", Entry("a \ud83d", {"key": "\ud83d"}, files={"a.txt": "\ud83d"}, note="\ud83d"))
    [run], _ = logged("Chosen")
    assert (run.info.status, text_of(run, "a.txt")) == ("FINISHED", "\\ud83d")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_the_default_store_is_its_owners_alone():
    code = "from nlt_dspy.lab.tracking.tracker import *; assert track('t', Entry('r', files={'a.txt': 'Hi'}))"
    unset = {key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"}
    subprocess.run([sys.executable, "-c", code], env=unset, check=True, umask=0o022)
    assert next(Path("mlruns").rglob("a.txt")).read_text() == "Hi"
    assert [Path(name).stat().st_mode & 0o777 for name in ("mlflow.db", "mlruns")] == [0o600, 0o700]


def test_a_full_disk_leaves_no_half_made_store(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        assert track("Desk", Entry("eval")) is None
    assert not list(Path().iterdir())
    assert track("Desk", Entry("eval"))


def test_an_alias_leads_to_the_compiles_figures_data_and_prompt(server):
    world.task_folder()
    for optimizer in ("none", "labeled"):
        assert nlt("compile", "desk", "--optimizer", optimizer, *at(server)).code == 0
    assert nlt("registry", "push", "desk.json").code == 0
    version = mlflow.MlflowClient().get_model_version_by_alias("desk", "champion")
    model, run = mlflow.get_logged_model(version.source.removeprefix("models:/")), mlflow.get_run(version.run_id)
    recall = next(metric for metric in model.metrics if metric.key == "recall/Refund")
    assert (recall.value, recall.dataset_name, model.params["optimizer"]) == (1, "test: desk/test.jsonl", "labeled")
    assert {found.dataset.name for found in run.inputs.dataset_inputs} == {
        "training: desk/train.jsonl",
        "test: desk/test.jsonl",
    }
    prompts = [mlflow.genai.load_prompt(f"prompts:/desk-prompt/{number}").template for number in (1, 2)]
    assert ["dosh" in prompt for prompt in prompts] == [False, True]
    assert json.loads(model.tags["mlflow.linkedPrompts"]) == [{"name": "desk-prompt", "version": "2"}]
    for uri in ("models:/desk@champion", model.model_uri):
        assert nlt_dspy.load(uri, api_base=server.url).program.to_text() == Path("desk.json").read_text()


def test_a_figure_that_does_not_exist_is_not_logged_and_a_users_run_is_the_parent():
    with mlflow.start_run(experiment_id=mlflow.create_experiment("Mine")) as mine:
        lab.evaluate(world.selector(), [{"message": "a parcel", "tools": ["Refund"]}], progress=False)
    _, [_, ours] = logged("Mine")
    assert ours.data.tags["mlflow.parentRunId"] == mine.info.run_id
    found = {key: value for key, value in ours.data.metrics.items() if key.startswith(("precision/", "recall/"))}
    assert found == {"precision/Parcel": 0, "recall/Refund": 0}
