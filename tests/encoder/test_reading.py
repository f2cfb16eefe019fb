"""The shipped encoder, and the files that travel with it."""

import numpy as np
import pytest

from nlt_dspy.encoder import heads
from nlt_dspy.encoder.reading import MODEL, WINDOW_TOKENS, Reader, reader

REQUEST = "Please renew my parking permit."


@pytest.mark.parametrize(
    ("text", "foreign"),
    [
        ("Wo bleibt denn meine Bestellung?", True),
        ("Vorrei cambiare la mia prenotazione", True),
        ("我想取消订单", True),
        ("kubectl rollout undo deploy/api", False),
        ("plz cancl ordr 4411 asap thx", False),
    ],
)
def test_it_knows_what_it_cannot_read(text, foreign):
    assert reader().read(text).foreign == foreign


def test_a_signature_is_not_the_point():
    reading = reader().read(f"{REQUEST}\n\nKind regards,\nAnn Lee\nHead of Discounts | Call us on 020 7946 0000")
    assert [sentence.text for sentence in reading.sentences] == [REQUEST]


@pytest.mark.parametrize("text", ["", " ", "\u200b", "x" * 5000, "word " * 3000, "[SEP] [CLS]"], ids=len)
def test_any_text_is_read_in_windows_of_bounded_size(text):
    passes = reader().read(text).passes
    assert passes
    assert max(own.tokens.shape[1] for own in passes) <= WINDOW_TOKENS + 2


@pytest.mark.parametrize("count", [1, 2, 24, 25, 300])
def test_the_heads_weigh_a_catalog_of_any_size(count):
    others = [heads.gist_of(f"ledger {number}: accounts of a branch")[0] for number in range(count - 1)]
    described = np.array([*others, heads.gist_of("renew permit: Renew a parking permit.")[0]])
    verdicts = heads.weigh(reader().read(REQUEST), heads.with_examples(described, 0 * described, np.zeros(count)))
    assert (verdicts.spoken > 0).tolist() == [False] * (count - 1) + [True]
    assert verdicts.stances.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_gists_on_disk_spare_the_next_process_its_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_on_disk", [])
    heads.keep_gists_in(tmp_path / "index")
    first = heads.gist_of.__wrapped__("water plants: Give the plants some water.")
    monkeypatch.setattr(Reader, "gist", None)
    again = heads.gist_of.__wrapped__("water plants: Give the plants some water.")
    assert (again[0].tolist(), again[1]) == (first[0].tolist(), first[1])


def test_the_weights_are_small_and_each_source_has_its_licence_and_its_credit():
    from experiments.encoder.train import SOURCES

    assert sum(path.stat().st_size for path in MODEL.rglob("*")) < 35_000_000
    assert {path.stem for path in (MODEL / "licences").iterdir()} == {*SOURCES, "sgd", "all-MiniLM-L6-v2"}
    assert [name for name in [*SOURCES, "sgd"] if f"`{name}`" not in (MODEL / "README.md").read_text("utf-8")] == []
