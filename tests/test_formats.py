"""What a release stored must open in every later one. The files under formats/ are never edited."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
from formats import prompts, replay
from support import world
from support.command import nlt

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.lab.measuring import run
from nlt_dspy.program.opening import open_program, parse_program
from nlt_dspy.program.program import FORMAT

FORMATS = Path(__file__).parent / "formats"
VERSIONS = sorted(FORMATS.glob("[0-9]*"))
pytestmark = pytest.mark.filterwarnings("ignore::nlt_dspy.StaleWarning")
each_version = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_the_newest_format_has_a_sample():
    assert max(int(path.name) for path in VERSIONS) == FORMAT


@pytest.mark.model
@each_version
def test_a_stored_program_gives_the_prompt_and_selections_that_it_gave_then(stored):
    expected = json.loads((stored / "expected.json").read_text("utf-8"))
    selector = nlt_dspy.load(stored / "program.json", world.model())
    if stored.name != "1":  # Format 1 had another prompt.
        assert selector.messages("Hi") == expected["prompt"]
    for message, then in expected["selections"].items():
        assert selector(message).tools == then["tools"]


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


# Version 0.3.0 wrote those in `released`, from the shop's rows.
PINNED = [*sorted(FORMATS.glob("*/pinned/*.json")), *sorted(FORMATS.glob("*/released/*.json"))]
each_pinned = pytest.mark.parametrize(
    "path", [path for path in PINNED if "expected" not in path.name], ids=lambda path: "-".join(path.parts[-3:])
)


def selections_then(path):
    if path.parts[-3] != "1":
        return json.loads(path.with_name("expected.json").read_text("utf-8"))[path.stem]
    then = json.loads(path.with_suffix(".expected.json").read_text("utf-8"))
    return {name: found["tools"] for name, found in then.items()}


@each_pinned
def test_a_stored_program_keeps_all_that_it_learned(path):
    stored = json.loads(path.read_text("utf-8"))
    opened = open_program(path).model_dump(mode="json", exclude_defaults=True)  # Saving would add stand-ins.
    for key in ("steps", "descriptions", "calibration", "sure", "narrow_cut", "provenance"):
        assert opened.get(key) == stored.get(key)
    assert ("screen" in opened) == ("screen" in stored)


@pytest.mark.model
@each_pinned
def test_a_stored_program_selects_as_it_did(path):
    if path.stem.startswith("local-"):  # Only scores were kept for these, and a model's scores follow its prompt.
        assert set(nlt_dspy.load(path)("Where is my parcel?").scores) == set(replay.WORDS)
        return
    selector = nlt_dspy.load(path, "none" if path.stem in ("screen", "dialogue") else replay.model())
    now, then = {name: selector(*said).tools for name, said in replay.CONVERSATIONS.items()}, selections_then(path)
    if selector.program.screen:
        # A screen's scores may move. The follow-up has no one right answer, and the long message's end was often lost.
        assert set(now.pop("follow-up")) <= {*then.pop("follow-up"), "Order status", "Cancel order"}
        assert {"Cancel order"} <= set(now.pop("long")) <= {*then.pop("long"), "Cancel order", "Discounts"}
    assert now == then


@pytest.mark.model
@pytest.mark.parametrize("stored", ["screen.json", "dialogue.json"])
def test_a_stored_screen_selects_no_refused_tool(stored):
    selector = nlt_dspy.load(FORMATS / "3/released" / stored, "none")
    for message in ("Please do not cancel my order.", "I already cancelled the order myself, thanks."):
        assert "Cancel order" not in selector(message).tools


def test_a_format_1_agent_makes_the_calls_that_it_made():
    then = json.loads((FORMATS / "1/pinned/agent.expected.json").read_text("utf-8"))
    agent = nlt_dspy.Agent(nlt_dspy.load(FORMATS / "1/pinned/agent.json", replay.model()), replay.FUNCTIONS)
    for name, said in replay.CONVERSATIONS.items():
        assert list(map(asdict, agent(*said).calls)) == then[name]["calls"]


def test_format_3_has_samples_with_a_dialogue_model_and_with_argument_demos():
    assert json.loads((FORMATS / "3/released/dialogue.json").read_text("utf-8"))["screen"]["dialogue"]
    demos = open_program(FORMATS / "3/released/arguments.json").steps["arguments"].demos
    assert ("Cancel order", {"order_id": "70412"}) in [call for demo in demos for call in demo.calls]


@pytest.mark.parametrize("style", prompts.STYLES)
def test_each_style_sends_the_requests_that_thresholds_were_fitted_on(style):
    assert prompts.requests_hash(style) == json.loads((FORMATS / "3/prompts.json").read_text("utf-8"))[style]


def test_a_rotated_chat_log_gives_each_turn_once():
    assert [(row.message, row.tools) for row in lab.read_data(FORMATS / "3" / "chats.jsonl")] == [
        ("Where is order 41?", ["order_status"]),
        ("Then cancel it, please.", ["cancel_order"]),
        ("Thank you.", []),
    ]


@pytest.mark.parametrize("log", ["chats.jsonl", "decisions.jsonl"])
def test_stored_logs_are_read_as_rows(log):
    assert len(lab.read_data(FORMATS / "2" / log)) >= 2
