"""`finetune`, run for real on a tiny embedder. Only it can read the turn that says which tool is meant."""

import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import world
from support.command import nlt
from support.embedder import tiny_embedder

import nlt_dspy
from nlt_dspy import extras, lab
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.data.splits import apart_from, label_matrix
from nlt_dspy.lab.fitting.finetune import Finetuned, finetune, with_tuned
from nlt_dspy.lab.fitting.network import Trainer
from nlt_dspy.lab.fitting.screen import fit_screen
from nlt_dspy.program.opening import parse_program
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.screen.encoder import Encoder, open_encoder, unit
from nlt_dspy.screen.screen import Screen
from nlt_dspy.screen.tuned import PROBE, TunedEmbedder, passage_of

pytestmark = pytest.mark.model
QUIET = {"track": False, "progress": False}


def dialogues(count, seed=0, learnable=True):
    rows, draw = [], random.Random(seed)
    for _ in range(count):
        tool, allowed = draw.choice(["Refund", "Parcel"]), draw.random() < 0.5
        code = f"{draw.randrange(99)} {draw.randrange(99)}"
        said = ["hello", "granted granted granted" if allowed else "denied denied denied", code, "and?"]
        history = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        if learnable:  # Every row needs a tool. Otherwise the dialogue's heads would be fitted, and read that turn too.
            message, tools = "a refund or a parcel", ["Refund" if allowed else "Parcel"]
        else:
            message, tools = f"a {tool.lower()}", [tool] * (draw.random() < 0.5)
        rows.append({"message": message, "history": history, "tools": tools})
    return rows


TRAIN, TEST = dialogues(500), dialogues(40, seed=1)
DUE = next(row for row in TEST if row["tools"] == ["Refund"])


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    tiny_embedder(folder := tmp_path_factory.mktemp("embedder"), "mean_tokens")
    return {"embedder": str(folder), "use": "on"}


@pytest.fixture(scope="module")
def tuned(screen):
    return lab.compile(world.selector("none", screen=screen), TRAIN, **QUIET)


def scores(selector):
    return selector(DUE["message"], DUE["history"]).scores


def compiled(screen, rows=TRAIN[:250], lm="none", **settings):
    return lab.compile(world.selector(lm, screen=screen), rows, track=False, **settings)


def test_auto_tunes_the_embedder_on_conversations_and_gains(tuned, screen):
    frozen = compiled(screen, optimizer="none")
    assert frozen.program.screen.tuned is None
    before, after = (lab.evaluate(own, TEST, **QUIET).metrics["micro_f1"] for own in (frozen, tuned))
    assert after > max(before, 0.95)


def test_the_artifact_scores_the_same_without_pytorch(tuned):
    tuned.save("desk.json")
    code = f"""import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "sklearn", "scipy"]))
import nlt_dspy
print(json.dumps(nlt_dspy.load("desk.json")({DUE["message"]!r}, {DUE["history"]!r}).scores))"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == pytest.approx(scores(tuned))


@pytest.mark.filterwarnings("ignore::nlt_dspy.StaleWarning")
def test_tools_may_be_removed_reordered_and_added(tuned):
    tuned.save("desk.json")
    tools = {"Weather": "the forecast", "Parcel": world.TOOLS["Parcel"], "Refund": world.TOOLS["Refund"]}
    found = scores(nlt_dspy.load("desk.json", tools=tools))
    assert list(found) == list(tools)
    assert found["Refund"] > 0.5 > found["Parcel"]


@pytest.mark.parametrize("damage", ["data", "head", "rows"])
def test_damaged_weights_are_refused(tuned, damage):
    body = tuned.program.to_json()
    network = body["screen"]["tuned"]["network"]
    if damage == "data":
        next(iter(network["matrices"].values()))["data"] = "AAAA"
    else:
        network[damage] = {"head": network["probe"], "rows": [1]}[damage]
    with pytest.raises(nlt_dspy.InputError, match=r"desk\.json: screen"):
        parse_program(body, "desk.json")


def test_matrices_that_the_graph_does_not_name_are_noticed(tuned, screen):
    network = tuned.program.screen.tuned.network
    renamed = network.but(matrices={f"other {name}": matrix for name, matrix in network.matrices.items()})
    with pytest.raises(nlt_dspy.ModelError, match="do not fit"):
        TunedEmbedder(screen["embedder"], None, renamed)


def test_thresholds_come_from_rows_that_it_was_not_tuned_on(screen):
    task = world.selector("none", screen=screen).program.task
    rows = rows_for(task, TRAIN[:250])
    attempt = finetune(task, fit_screen(task, rows, 0), rows, 0, lambda: math.inf, lambda _: None)
    held, taught = attempt.screen.table.rows, attempt.kept.taught
    assert len(held) + len(taught) == len(rows) and apart_from(held, taught) == held
    assert sum(attempt.kept.network.rows) == sum(len(row.tools) for row in taught)


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (dialogues(100, learnable=False), {}, "did not win"),
        (dialogues(20), {}, "was not tuned: that takes"),
        (dialogues(100), {"max_time": 0.001}, "--max-time left no room"),
    ],
)
def test_the_compile_says_why_it_is_left_out(screen, rows, settings, words, capsys):
    assert compiled(screen, rows, optimizer="finetune", **settings).program.screen.tuned is None
    assert words in capsys.readouterr().err


def test_training_stops_when_time_runs_out(screen):
    left, shares = iter([9, 9, 9, 0]), []
    conversations, truth = [Conversation("a refund")] * 40, np.ones((40, 1), bool)
    trained = Trainer(screen["embedder"]).train(conversations, truth, 0, lambda _: next(left), shares.append)
    assert len(shares) == 3 and 0 < trained.share < 1


def test_without_the_extra_auto_suggests_it_and_finetune_is_refused(screen, monkeypatch, capsys):
    monkeypatch.setitem(extras._DISTRIBUTIONS, "finetune", ("not-installed",))
    extras.require.cache_clear()
    assert compiled(screen, TRAIN).program.screen.tuned is None
    assert "may help" in capsys.readouterr().err
    with pytest.raises(nlt_dspy.InputError, match=r"pip install .*\[finetune\]"):
        compiled(screen, optimizer="finetune")


def test_it_needs_the_screen():
    with pytest.raises(nlt_dspy.InputError, match="screen is off"):
        lab.compile(world.selector(), world.rows(), optimizer="finetune", **QUIET)


def test_beside_a_model_it_leaves_the_prompt_alone(screen):
    selector = compiled(screen, lm=world.model(), optimizer="finetune")
    assert selector.program.screen.tuned and not selector.program.steps["select"].demos
    assert lab.evaluate(selector, TEST, **QUIET).metrics["micro_f1"] > 0.95


def test_the_command_tunes_once_and_keeps_it_through_the_refit(screen):
    folder = world.task_folder(test=0, screen=screen)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TRAIN[:300]))
    ran = nlt("compile", folder, "--model", "none", "--optimizer", "finetune", "--no-track", "--out", "desk.json")
    assert ran.code == 0 and "Tuning the embedder" in ran.err, ran.err
    assert "its embedder is tuned" in ran.out + ran.err
    assert Path("desk.json").exists() and scores(nlt_dspy.load("desk.json"))["Refund"] > 0.5


def test_a_long_conversation_is_cut_to_its_newest_words():
    encoder = open_encoder(DEFAULT_EMBEDDER)
    history = [{"role": "user", "content": "oldest"}, *[{"role": "assistant", "content": "word " * 900 + "asked"}] * 9]
    ids = passage_of(encoder, Conversation.of(f"first {'word ' * 9000} last", history)).ids
    assert len(ids) <= 64 and encoder.tokenize("oldest")[0] not in ids
    assert set(encoder.tokenize("first last asked")) <= set(ids)


def test_the_default_embedder_runs_the_tuned_matrices_in_its_8_bit_graph():
    conversations, truth = [Conversation("yes"), Conversation("no")] * 4, np.array([[True], [False]] * 4)
    network = Trainer(DEFAULT_EMBEDDER).train(conversations, truth, 0, lambda _: math.inf, lambda _: None).network
    assert len(network.matrices) == 36
    yes, no = TunedEmbedder(DEFAULT_EMBEDDER, None, network).logits(conversations[:2])[:, 0]
    assert yes > 0 > no
    passage = passage_of(open_encoder(DEFAULT_EMBEDDER), PROBE).ids
    untuned, own = (Encoder(DEFAULT_EMBEDDER, None, given).token_vectors(passage) for given in (None, network.matrices))
    expected = unit(network.probe.array[own.shape[1] :])
    assert unit(own.mean(0)) @ expected > max(0.97, unit(untuned.mean(0)) @ expected)


def test_a_refusal_is_still_heard_with_a_tuned_embedder():
    task = world.selector("none", screen={"use": "on"}).program.task
    rows = rows_for(task, world.rows(40))
    conversations, truth = [row.conversation for row in rows[:8]], label_matrix(rows[:8], task.names)
    network = Trainer(DEFAULT_EMBEDDER).train(conversations, truth, 0, lambda _: math.inf, lambda _: None).network
    weights = with_tuned(fit_screen(task, rows, 0), Finetuned(network, rows[:8], task), 0).weights
    asked, refused = Screen(task, weights).judge(
        [Conversation("I want a refund"), Conversation("I don't want a refund")]
    )
    refund = task.names.index("Refund")
    assert asked.scores[refund] > 0.5 and refused.scores[refund] < refused.relevance[refund] / 2
