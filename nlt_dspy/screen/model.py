"""From the encoder's verdicts and the features from rows to one score a tool. Fitting and serving share it all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlt_dspy.encoder.heads import STANCES, ToolVectors, Verdicts, weigh
from nlt_dspy.errors import InputError
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.weights import Linear, ScreenModel
from nlt_dspy.screen.features import FEATURES, Arrays, Feature, ToolIndex, measure
from nlt_dspy.screen.views import Seen

# It stands in for the encoder in other languages: a logistic regression on the samples in datasets/, with no rows.
_OWN = {"description": 12.0, "name_token": 3.8, "description_terms": 6.5, "name_terms": -3.9}
_MEANS = {"mean_description": -12.2, "mean_name_token": 2.1, "mean_description_terms": 4.5, "mean_name_terms": -1.8}
_BY_LIKENESS = _OWN | _MEANS | {"bias": -4.4}

# The rest were set by hand on development rows.
_HALF_TRUST_ROWS = 0.5  # A tool with this many rows gets half of the trust.
_FOREIGN_COVERAGE = 0.3  # Terms count for nothing where this share of the words is known, and fully from twice that.
# By likeness alone, a tool must be within scale / tools ** decay logits of the top one. Its logit falls by the slope.
_MARGIN_SCALE, _MARGIN_DECAY, _MARGIN_SLOPE = 24, 0.8, 3
_UNSEEN_MARGIN = 2.0  # In logits.
_LEAST_LOGIT = -12.0  # As a feature. Lower ones say no more.


class Evidence(NamedTuple):
    """All that is measured of one conversation."""

    verdicts: Verdicts
    features: Arrays  # Views by tools.
    seen: Seen
    coverage: float  # The share of its words that the rows have.


def evidence_of(seen: Seen, catalog: ToolIndex, foreign: bool, features: Sequence[Feature] = FEATURES) -> Evidence:
    """`foreign` says that the encoder cannot read the tools."""
    measured = measure(seen.views, catalog, features)
    if foreign or seen.reading.foreign:
        verdicts = _by_likeness(measured, seen)
    else:
        verdicts = weigh(seen.reading, ToolVectors(catalog.by_tool["vector"], catalog.by_tool["taught"]))
    measured["encoder"] = np.maximum(verdicts.spoken, _LEAST_LOGIT)[None].repeat(len(seen.views), axis=0)
    return Evidence(verdicts, measured, seen, catalog.vocabulary.coverage(seen.whole.text))


def spoken_of(model: ScreenModel, evidence: Evidence, catalog: ToolIndex) -> np.ndarray:
    """The chance that each tool is spoken of. Rows move it from the encoder's as far as they give evidence."""
    shipped, seen = evidence.verdicts.spoken, evidence.seen
    if not model.fitted:
        return sigmoid(shipped)
    rows = catalog.by_tool["rows"]
    by_view = weighted(model.rivalry, with_lead(own_logits(model, evidence.features, catalog, evidence.coverage)))
    fitted = _of_best_view(by_view, seen, model.sentence_penalty)
    if not seen.reading.is_whole:  # The heads read it all, and may have heard a request in what was left out.
        fitted = np.maximum(fitted, shipped - _UNSEEN_MARGIN)
    # Rows know the message alone, and "yes please" says nothing of its tool.
    trust = rows / (rows + _HALF_TRUST_ROWS) * model.trust * (1 - seen.reading.leans)
    if seen.reading.foreign:  # Likeness alone knows less than the fit does, even of a tool with no rows.
        trust = catalog.by_tool["fitted"]
    return sigmoid(shipped + trust * (fitted - shipped))


def wanted(stances: np.ndarray, counted: dict[str, float], spared: np.ndarray | bool = False) -> np.ndarray:
    """The chance that a tool which is spoken of is to be selected."""
    return np.where(spared, 1, stances @ np.array([1, *(counted.get(name, 0) for name in STANCES[1:])], np.float32))


def own_logits(model: ScreenModel, features: Arrays, catalog: ToolIndex, coverage: float = 1) -> np.ndarray:
    """Nearer the wordless model where few of the message's words are known."""
    features = with_means(features)
    fitted = weighted(model.fitted, features) + catalog.by_tool["bias"]
    if model.wordless and (foreign := min(1, 2 - coverage / _FOREIGN_COVERAGE)) > 0:
        fitted += foreign * (weighted(model.wordless, features) - fitted)
    return fitted


def weighted(weights: Linear, features: Arrays) -> np.ndarray:
    """The logit of a linear model."""
    try:
        return np.asarray(sum(weight * (1 if name == "bias" else features[name]) for name, weight in weights.items()))
    except KeyError as name:
        raise InputError(f"screen: there is no feature {name}. Restore the file, or upgrade nlt-dspy.") from None


def with_means(features: Arrays) -> Arrays:
    """Adds each feature's mean over the tools, since some messages resemble all of them."""
    return features | {f"mean_{name}": x.sum(axis=1, keepdims=True) / x.shape[1] for name, x in features.items()}


def with_lead(logits: np.ndarray) -> Arrays:
    return {"logit": logits, "lead": lead_over_rivals(logits)}


def lead_over_rivals(logits: np.ndarray) -> np.ndarray:
    """How far each tool is ahead of the best other one. It earns weight where messages have one tool each."""
    if logits.shape[1] < 2:
        return np.zeros_like(logits)
    top = np.partition(logits, -2, axis=1)[:, -2:]
    return logits - np.where(logits >= top[:, 1:], top[:, :1], top[:, 1:])


def _by_likeness(features: Arrays, seen: Seen) -> Verdicts:
    """The larger the catalog, the more tools resemble a message by chance, so the nearer the top one a tool must be."""
    logits = weighted(_BY_LIKENESS, with_means(features))
    margin = _MARGIN_SCALE / logits.shape[1] ** _MARGIN_DECAY
    logits = np.minimum(logits, _MARGIN_SLOPE * (logits - logits.max(axis=1, keepdims=True) + margin))
    asked = np.eye(len(STANCES), dtype=np.float32)[[0] * logits.shape[1]]
    return Verdicts(_of_best_view(logits, seen, 0), asked, asked[:, 0])


def _of_best_view(logits: np.ndarray, seen: Seen, sentence_penalty: float) -> np.ndarray:
    best = logits[0]
    if seen.sentences:
        best = np.maximum(best, logits[1 : 1 + len(seen.sentences)].max(axis=0) - sentence_penalty)
    if seen.context:  # The turns before a message count as far as the message alone says nothing.
        best = np.maximum(best, logit(seen.carry * (1 - sigmoid(best.max())) * sigmoid(logits[-1])))
    return best
