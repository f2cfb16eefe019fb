"""What a release stored must open in every later one. The files under formats/ are never edited."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from formats import replay
from support import world
from support.command import nlt

import nlt_dspy
from nlt_dspy.lab.measuring import run
from nlt_dspy.program.opening import parse_program
from nlt_dspy.program.program import FORMAT

VERSIONS = sorted((Path(__file__).parent / "formats").glob("[0-9]*"))
each_version = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_the_newest_format_has_a_sample():
    assert max(int(path.name) for path in VERSIONS) == FORMAT


@pytest.mark.model
@each_version
def test_a_stored_program_gives_the_prompt_and_scores_that_it_gave_then(stored):
    expected = json.loads((stored / "expected.json").read_text("utf-8"))
    with warnings.catch_warnings(action="error", category=nlt_dspy.StaleWarning):
        selector = nlt_dspy.load(stored / "program.json", world.model())
    assert selector.messages("Hi") == expected["prompt"]
    for message, then in expected["selections"].items():
        now = selector(message)
        assert (now.tools, now.source) == (then["tools"], then["source"])
        assert now.scores == pytest.approx(
            then["scores"], abs=1e-3 if stored.name == "1" else 0.03
        )  # 8 bits round by processor.


@each_version
def test_a_stored_agent_loses_nothing_when_saved_again(stored):
    nlt_dspy.Agent(nlt_dspy.load(stored / "program.json", world.model())).save("again.json")
    texts = [path.read_text("utf-8") for path in (Path("again.json"), stored / "program.json")]
    assert parse_program(json.loads(texts[0]), "") == parse_program(json.loads(texts[1]), "")


@each_version
def test_stored_task_and_sweep_files_open(stored):
    assert nlt_dspy.load(stored, world.model())("a parcel").tools == ["Parcel"]
    assert len(nlt("sweep", stored / "sweep.yaml", "--dry-run", "--json").json["trials"]) == 1


@each_version
def test_stored_run_and_sweep_folders_give_reports(stored):
    assert run.read_run(stored / "run").micro_f1 == pytest.approx(0.8)
    for name in ("run", "swept"):
        assert nlt("report", stored / name, "--out", f"{name}.html").code == 0
    assert "Note 0: about my dosh" in Path("run.html").read_text("utf-8")


def pinned(name):
    return json.loads((replay.PINNED / f"{name}.expected.json").read_text("utf-8"))


WITH_EMBEDDER = [pytest.param(name, marks=pytest.mark.model) for name in ("names-knn", "screen", "both")]


@pytest.mark.filterwarnings("error::nlt_dspy.StaleWarning")
@pytest.mark.parametrize("conversation", replay.CONVERSATIONS)
@pytest.mark.parametrize("name", ["grid", "gate", "agent", *WITH_EMBEDDER])
def test_a_format_1_program_sends_its_old_prompts_and_gives_its_old_scores(name, conversation):
    then, now = pinned(name)[conversation], replay.observe(name, conversation)
    assert now.pop("scores") == pytest.approx(then.pop("scores"), rel=2e-3)
    assert now.pop("thresholds") == pytest.approx(then.pop("thresholds"))
    # A call that lacks a value is now asked about again, after the others' results.
    now["requests"] = [request for request in now["requests"] if "Already done for this message" not in str(request)]
    assert now == then


@pytest.mark.model
def test_format_1_programs_keep_the_raw_scores_of_an_in_process_model():
    names = ["local-grid", "local-names"]
    conversations = {key: replay.CONVERSATIONS[key] for key in ("plain", "history")}
    code = """import json, sys, nlt_dspy
conversations = json.load(sys.stdin)
for selector in map(nlt_dspy.load, sys.argv[1:]):
    print(json.dumps({key: selector(*conversation).scores for key, conversation in conversations.items()}))"""
    # In a new process, because this one may already hold the model in bfloat16.
    command = [sys.executable, "-c", code, *(replay.PINNED / f"{name}.json" for name in names)]
    settings = os.environ | {"NLT_DEVICE": "cpu", "NLT_DTYPE": "float32"}
    ran = subprocess.run(command, input=json.dumps(conversations), env=settings, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for name, line in zip(names, ran.stdout.splitlines(), strict=True):
        assert json.loads(line) == {key: pytest.approx(scores, rel=2e-3) for key, scores in pinned(name).items()}
