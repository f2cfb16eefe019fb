"""Fitting the screen: a ridge head for each tool, then shared models over out-of-fold signals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge

from nlt_dspy.lab.data.scores import ScoreTable, micro_f1
from nlt_dspy.lab.data.splits import folds, label_matrix, sample
from nlt_dspy.lab.fitting.logistic import Logistic, fit_pooled
from nlt_dspy.models.encoder import Encoder, open_encoder, unit
from nlt_dspy.program.row import BUILT_IN, Row
from nlt_dspy.program.task import Task
from nlt_dspy.program.weights import PEAKS, PRIOR_SIGNALS, Blend, Packed, ScreenWeights
from nlt_dspy.selector.screen import signals
from nlt_dspy.selector.screen.small_talk import CLOSERS, OFF_TOPIC
from nlt_dspy.selector.screen.terms import Vocabulary
from nlt_dspy.selector.screen.views import Views, look_at, peaks

_SCORED_ROWS, _SCORED_CELLS = 3000, 600_000  # Enough out-of-fold scores; further folds would only cost time.
_CHUNK = 256
_FEWEST_POSITIVES = 8
_CURVE_ROWS = range(40, 600)  # Past this, fitting twice more would be felt.


class FittedScreen(NamedTuple):
    weights: ScreenWeights
    table: ScoreTable  # Out of fold. With very many rows, only for some of them.


def small_talk_for(task: Task, rows: Sequence[Row]) -> list[Row]:
    """Rows that need no tool, for data that has almost none. Lines that resemble a tool or its rows are left out."""
    if task.min_tools or sum(not row.tools for row in rows) >= min(0.05 * len(rows), 30):
        return []
    encoder, lines = open_encoder(task.screen.embedder), [*CLOSERS, *OFF_TOPIC]
    known = [text for tool in task.tools for text in signals.texts_about(tool)]
    known += [row.message for row in rows[:: max(1, len(rows) // 500)] if row.tools]
    nearest = encoder.likeness(encoder.embed(lines) @ encoder.embed(known).T).max(axis=1)
    return [
        Row(message=line, origin=BUILT_IN, place="built-in small talk")
        for line, near in zip(lines, nearest, strict=True)
        if near < 0.48
    ]


def fit_screen(task: Task, rows: Sequence[Row], seed: int) -> FittedScreen:
    encoder, truth = open_encoder(task.screen.embedder), label_matrix(rows, task.names)
    fold = folds(rows, 10 if len(rows) < 600 else 5, seed)
    enough = min(_SCORED_ROWS, _SCORED_CELLS / len(task.tools))
    scored = np.flatnonzero(fold <= np.searchsorted(np.cumsum(np.bincount(fold)), enough)).tolist()
    table, views = _Design.of(task, rows, encoder, set(scored))
    measured: dict[int, np.ndarray] = {}
    for part in np.unique(fold[scored]):
        probes = table.probes(fold != part)
        measured |= {i: np.array([probes.signals(view) for view in views[i].all]) for i in scored if fold[i] == part}
    counts = truth.sum(axis=0)
    blend, bias = _fit_blend(np.array([measured[i][0] for i in scored]), truth[scored], counts)
    logits = [signals.own_logits(measured[i], blend, bias, counts) for i in scored]
    # Where a message has one tool, its other sentences are mostly background.
    blend = blend.but(sentence_penalty=0.0 if (truth.sum(axis=1) > 1).mean() > 0.02 else 1.0)
    scores = np.array([signals.join_views(own, views[i], blend) for own, i in zip(logits, scored, strict=True)])
    probes = table.probes(np.ones(len(rows), bool))
    arrays = {"idf": probes.vocabulary.idf, "centre": probes.centre, "about": probes.about, "bias": bias}
    arrays |= {"centroids": probes.centroids, "heads": probes.heads.T}
    weights = ScreenWeights(
        embedder=task.screen.embedder,
        fingerprint=encoder.fingerprint,
        tools=tuple(task.names),
        rows=tuple(counts.tolist()),
        blend=blend,
        vocabulary="\n".join(probes.vocabulary.terms),
        **{name: Packed.of(array) for name, array in arrays.items()},
    )
    return FittedScreen(weights, ScoreTable([rows[i] for i in scored], task.names, scores))


def learning_curve(task: Task, screen: FittedScreen, seed: int) -> tuple[tuple[int, float], ...]:
    """Out-of-fold micro F1 with a quarter, half and all of the rows."""
    rows = screen.table.of_user.rows
    if len(rows) not in _CURVE_ROWS:
        return ()
    built_in = [row for row in screen.table.rows if row.origin == BUILT_IN]
    fits = [*(fit_screen(task, sample(rows, len(rows) // part, seed) + built_in, seed) for part in (4, 2)), screen]
    tables = [fit.table.of_user for fit in fits]
    return tuple((len(table.rows), micro_f1(table.scores >= 0.5, table.truth)) for table in tables)


@dataclass(frozen=True)
class _Design:
    """Features and labels of the rows, followed by those of the tools' own texts, which every fold learns from."""

    vocabulary: Vocabulary
    centre: np.ndarray
    about: np.ndarray
    terms: np.ndarray
    dense: np.ndarray
    lexical: sparse.csr_array
    truth: np.ndarray

    @classmethod
    def of(
        cls, task: Task, rows: Sequence[Row], encoder: Encoder, scored: set[int]
    ) -> tuple["_Design", dict[int, Views]]:
        own = [
            Row.model_construct(message=t, tools=(tool.name,)) for tool in task.tools for t in signals.texts_about(tool)
        ]
        everything, dense = [*rows, *own], []
        views: dict[int, Views] = {}
        for start in range(0, len(everything), _CHUNK):
            chunk = look_at(encoder, [row.conversation for row in everything[start : start + _CHUNK]])
            dense += [np.concatenate([seen.whole.vector, peaks(seen.whole)]) for seen in chunk]
            views |= {index: seen for index, seen in enumerate(chunk, start) if index in scored}
        features = np.array(dense)
        centre = features[:, -PEAKS:].mean(axis=0).astype(np.float16).astype(np.float32)
        features[:, -PEAKS:] = unit(features[:, -PEAKS:] - centre)
        # The artifact grows with terms times tools, and memory with terms times rows.
        size = max(1000, min(12_000, 6_000_000 // len(task.tools), 80_000_000 // len(everything)))
        vocabulary = Vocabulary.of((row.message for row in [*own, *rows]), size)
        indices, weights = zip(*(vocabulary.encode(row.message) for row in everything), strict=True)
        starts = np.cumsum([0, *map(len, indices)])
        shape = (len(everything), len(vocabulary.terms))
        lexical = sparse.csr_array((np.concatenate(weights), np.concatenate(indices), starts), shape)
        about, terms = signals.vectors_about(encoder, task.tools), signals.terms_about(vocabulary, task.tools)
        return cls(vocabulary, centre, about, terms, features, lexical, label_matrix(everything, task.names)), views

    def probes(self, included: np.ndarray) -> signals.Probes:
        keep = np.flatnonzero(np.concatenate([included, np.ones(len(self.truth) - len(included), bool)]))
        design = np.hstack([self.dense[keep], self.lexical[keep].toarray()])
        truth = self.truth[keep].astype(np.float32)
        ridge = Ridge(alpha=1.0, copy_X=False, solver="cholesky").fit(design, truth)
        heads = np.vstack([ridge.coef_.reshape(truth.shape[1], -1).T, np.reshape(ridge.intercept_, (1, -1))])
        real = keep[: included.sum()]
        centroids = unit(self.truth[real].T @ self.dense[real, :-PEAKS] + 2 * self.about[:, 0])
        return signals.Probes(
            self.vocabulary, self.centre, self.about, self.terms, centroids, np.ascontiguousarray(heads)
        )


def _fit_blend(measured: np.ndarray, truth: np.ndarray, counts: np.ndarray) -> tuple[Blend, np.ndarray]:
    default = signals.DEFAULT_BLEND
    # A tool without rows is never right in these rows, which says nothing about its signals.
    known = np.where(counts > 0, 1, np.nan)[:, None]
    prior = fit_pooled(signals.with_baselines(measured[:, :PRIOR_SIGNALS]) * known, truth)
    full = fit_pooled(signals.with_baselines(measured) * known, truth, own_bias=0.5)
    if prior is None or full is None or truth.sum() < _FEWEST_POSITIVES:
        own, baseline = np.pad(
            np.reshape(default.prior[:-1], (2, -1)), ((0, 0), (0, measured.shape[1] - PRIOR_SIGNALS))
        )
        return default.but(full=(*own.tolist(), *baseline.tolist(), default.prior[-1])), np.zeros(len(counts))
    blend, bias = Blend(prior=_shared(prior), full=_shared(full)), full.bias[:-1] - full.bias[-1]
    logits = signals.own_logits(measured, blend, bias, counts)
    rivalry = fit_pooled(np.stack([logits, signals.lead_over_rivals(logits)], axis=-1) * known, truth)
    return (blend.but(rivalry=_shared(rivalry)) if rivalry else blend), bias


def _shared(model: Logistic) -> tuple[float, ...]:
    return (*model.weights[-1].tolist(), float(model.bias[-1]))
