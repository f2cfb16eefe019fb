"""Embedders other than the default, and languages that one cannot read."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers
from support import world
from support.command import nlt
from support.embedder import tiny_embedder

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.lab.compiling import language
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.screen.encoder import open_encoder

pytestmark = pytest.mark.model


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_a_converted_embedder_keeps_its_pooling_and_prefix(pooling, tmp_path):
    model = tiny_embedder(tmp_path / "own", pooling)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="own/tokenizer.json")
    tokens = model(tokenizer("query: where is it?", return_tensors="pt")["input_ids"]).last_hidden_state[0].detach()
    expected = (tokens[0] if pooling == "cls_token" else tokens.mean(0)).numpy()
    found = open_encoder(str(tmp_path / "own")).embed(["where is it?", "a much longer text stands beside it"])[0]
    assert found == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)


def test_an_embedders_folder_is_relative_to_the_task_and_moves_with_the_artifact():
    Path("project").mkdir()
    tiny_embedder(world.task_folder("project/desk", screen={"embedder": "own"}) / "own", "mean_tokens")
    assert nlt("compile", "project/desk", "--model", "none", "--no-track", "--out", "project/desk.json").code == 0
    before = nlt_dspy.load("project/desk.json")("a parcel").scores
    Path("project").rename("moved")
    assert nlt_dspy.load("moved/desk.json")("a parcel").scores == before


def test_a_vector_does_not_depend_on_its_batch():
    texts, encoder = (
        [row["message"] * (1 + number % 3) for number, row in enumerate(world.rows(12))],
        open_encoder(DEFAULT_EMBEDDER),
    )
    assert np.array_equal(encoder.embed(texts), np.vstack([encoder.embed([text]) for text in texts]))


@pytest.mark.parametrize("message", ["我的包裹在哪里？", "Wo bleibt eigentlich meine Lieferung?", "Где моя посылка?"])
def test_a_language_that_the_embedder_cannot_read_is_named(message, capsys):
    with pytest.warns(UserWarning, match="paraphrase-multilingual"):
        nlt_dspy.Selector(world.TOOLS, lm="none")(message)
    rows = [row | {"message": f"{message} {number}"} for number, row in enumerate(world.rows(20))]
    with warnings.catch_warnings(action="ignore"):
        tuned = lab.compile(
            nlt_dspy.Selector(world.TOOLS, lm="none", screen={"embedder": DEFAULT_EMBEDDER}), rows, track=False
        )
    assert "paraphrase-multilingual" in capsys.readouterr().err
    assert tuned.task.screen.embedder == DEFAULT_EMBEDDER


@pytest.mark.parametrize(("foreign", "at_hand", "switches"), [(30, True, True), (4, True, False), (30, False, False)])
def test_a_compile_chooses_an_embedder_for_the_rows(foreign, at_hand, switches, tmp_path, monkeypatch):
    other = tmp_path / "multilingual"
    other.mkdir()
    if at_hand:
        tiny_embedder(other, "mean_tokens")
    monkeypatch.setattr(language, "MULTILINGUAL_EMBEDDER", str(other))
    rows = world.rows(30)
    for number, row in enumerate(rows):
        said = "Wo bleibt eigentlich meine Lieferung" if number < foreign else "wher is my pacrel, it hasnt arived"
        row["message"] = f"{said} {number}"
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ran = nlt("compile", world.task_folder(), "--data", "rows.jsonl", "--model", "none", "--screen", "on", "--no-track")
    assert nlt_dspy.load("desk.json").program.screen.embedder == (str(other) if switches else DEFAULT_EMBEDDER)
    assert ("not in English" in ran.out) == (foreign == 30)


@pytest.mark.parametrize(
    ("messages", "foreign"),
    [
        (["kubectl rollout restart nginx ingress", "refill atorvastatin and metformin prescription"], False),
        (["¿Dónde está mi pedido?", "Quiero devolver unos zapatos", "gracias"], True),
        (["请帮我把这台服务器重新启动一下 server", "Где моя посылка?"], True),
    ],
)
def test_jargon_is_not_taken_for_another_language(messages, foreign):
    rows = [Row(message=text) for text in messages]
    assert (language.unreadable_share(open_encoder(DEFAULT_EMBEDDER), rows) > 0.25) == foreign


@pytest.mark.filterwarnings("error")
def test_with_no_rows_each_need_of_a_request_is_served():
    tools = {f"tool_{word}": f"questions about {word}" for word in ["weather", "recipes", "trains", "stocks", "films"]}
    selector = nlt_dspy.Selector(tools, lm="none")
    assert selector("What is the weather today and which trains go to Rome?").tools == ["tool_weather", "tool_trains"]
