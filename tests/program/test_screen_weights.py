"""The screen's weights by name, and those that older formats stored by position."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from support.command import SHOP

import nlt_dspy as nlt
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.program.migrate import migrated
from nlt_dspy.program.opening import parse_program
from nlt_dspy.screen import features
from nlt_dspy.screen.encoder import Encoder, Window
from nlt_dspy.screen.screen import screen_of
from nlt_dspy.screen.views import look_at

FORMATS = Path(__file__).parents[1] / "formats"
PARCEL = Conversation("Where is my parcel?")


def stored(version, name="screen"):
    return json.loads((FORMATS / f"{version}/pinned/{name}.json").read_text("utf-8"))


def scores(data):
    return screen_of(parse_program(data, "shop.json")).relevance(PARCEL)


@pytest.mark.parametrize(("version", "name"), [(1, "screen"), (2, "dialogue"), (2, "resaved-both")])
def test_migrated_weights_leave_the_input_alone_and_survive_a_save(version, name):
    data = stored(version, name)
    before = copy.deepcopy(data)
    migrated(version, data, "shop.json")
    assert data == before
    program = parse_program(data, "shop.json")
    assert parse_program(json.loads(program.to_text()), "again.json") == program


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("key", ["blend", "about", "heads", "centroids", "bias", "centre"])
@pytest.mark.parametrize("junk", [None, "text", [], {"shape": [1], "data": "AAA="}], ids=repr)
def test_damaged_old_weights_are_refused(version, key, junk):
    data = stored(version)
    data["screen"][key] = junk
    with pytest.raises(nlt.InputError, match=r"shop\.json: screen"):
        parse_program(data, "shop.json")


@pytest.mark.model
def test_a_format_1_screen_keeps_its_embedder_file_and_asks_for_a_new_compile():
    with pytest.warns(nlt.StaleWarning, match="older version"):
        selector = nlt.load(FORMATS / "1/pinned/screen.json", "none")
    assert selector(PARCEL.message).scores == pytest.approx(stored(1, "screen.expected")["plain"]["scores"], abs=0.05)


@pytest.mark.model
def test_a_feature_with_no_weight_is_not_computed(monkeypatch):
    def later(view, catalog):
        return catalog.by_tool["not stored"]

    before = scores(stored(2))
    monkeypatch.setattr(features, "FEATURES", (*features.FEATURES, later))
    assert np.array_equal(scores(stored(2)), before)


@pytest.mark.model
def test_a_weight_for_an_unknown_feature_is_refused():
    data = parse_program(stored(2), "shop.json").to_json()
    data["screen"]["model"]["fitted"]["mystery"] = 1
    with pytest.raises(nlt.InputError, match="mystery"):
        scores(data)


def test_any_encoder_gives_views_with_their_tokens_in_order():
    class Letters(Encoder):
        def __init__(self):
            self.name = "letters"

        def windows(self, texts):
            tokens = (np.eye(128)[list(text.encode())] for text in texts)
            return [[Window(own.sum(axis=0), own)] for own in tokens]

    (views,) = look_at(Letters(), [Conversation("Please call me. Please text me.")])
    assert [view.text for view in views.sentences] == ["Please call me.", "Please text me."]
    assert bytes(views.whole.tokens.argmax(axis=1).tolist()) == b"Please call me.Please text me."


@pytest.mark.model
def test_a_migrated_dialogue_model_still_reads_answers_to_offers():
    selector = nlt.load(FORMATS / "3/released/dialogue.json", "none")
    rows = map(json.loads, (SHOP / "confirmations.jsonl").read_text("utf-8").splitlines())
    assert sum(set(selector(row["message"], row["history"]).tools) == set(row["tools"]) for row in rows) >= 41  # Of 48.
