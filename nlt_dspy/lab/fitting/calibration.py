"""Calibration and thresholds for one route, chosen by cross-validation, and the threshold for narrowing."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from nlt_dspy.lab.data.scores import Counts, DecisionTable, ScoreTable
from nlt_dspy.lab.data.splits import folds, label_matrix, unknown_matrix
from nlt_dspy.lab.fitting.demands import demanded_cuts
from nlt_dspy.lab.fitting.linear import Logistic, fit_pooled, where_known
from nlt_dspy.program.decision import Calibration, Decider, Fit, sigmoid
from nlt_dspy.program.row import BUILT_IN, LOGGED, WRITTEN, Row
from nlt_dspy.program.task import Task

# All set by hand.
# How far a tool's bias and slopes may stray from the pool.
_SPREADS = ((0.0, 0.0), (1.0, 0.0), (3.0, 0.5))
_FOLDS = 5
_CLEARLY = 2.0  # Standard errors.
_CUTS = np.linspace(0.05, 0.95, 37)
_HALF_TRUST_ROWS = 20  # With this many positive rows, a tool's own best cut counts half.
_NEAR_BEST_F1 = 0.01
_ENOUGH_OWN = 30  # From so many rows of the user's own, those that a model labelled are left out.
_EASIER = 0.5  # In logits: how much higher a needed tool scores on a written row than on a real message.
_NARROWING_RISK = 0.1  # The chance that new rows fall short of `narrow_recall`.


class Calibrated(NamedTuple):
    calibration: Calibration | None
    table: DecisionTable  # Out of fold.


def calibrate(task: Task, rows: Sequence[Row], features: np.ndarray, seed: int) -> Calibrated | None:
    """None when the rows are too few to hold both classes in every fold."""
    if sum(not row.by_model and row.origin != BUILT_IN for row in rows) >= _ENOUGH_OWN:
        by_user = [not row.by_model for row in rows]
        rows, features = list(compress(rows, by_user)), features[by_user]
    truth, fold = label_matrix(rows, task.names), folds(rows, _FOLDS, seed)
    features = where_known(features, unknown_matrix(rows, task.names))
    tried = [(spread, _out_of_fold(features, truth, fold, spread)) for spread in _SPREADS]
    usable = [(spread, scores) for spread, scores in tried if scores is not None]
    if not usable:
        return None
    # The simplest model within one standard error of the best: a tool's own terms mostly learn its share of the rows.
    losses = [_row_losses(scores, truth) for _, scores in usable]
    gaps = [loss - min(losses, key=np.sum) for loss in losses]
    near = (gap.sum() <= gap.std() * len(gap) ** 0.5 for gap in gaps)
    spread, scores = next(compress(usable, near))
    if (model := fit_pooled(_of_tools_with_rows(features, truth), truth, *spread)) is None:
        return None
    table = ScoreTable(list(rows), task.names, scores)
    cuts = _thresholds(scores, truth, fold)
    if share := written_share(rows):
        cuts = sigmoid(np.log(cuts / (1 - cuts)) - _EASIER * share)
    if task.min_tools and task.max_tools == 1:
        cuts[:] = cuts[-1]  # A tool's own cut could only put it ahead of a likelier one.
    free, demanded = (_laid_out(task, model, found) for found in (cuts, demanded_cuts(task, table, cuts)))
    chosen = (Decider(task, calibration).choose(scores) for calibration in (demanded, free))
    return Calibrated(demanded, DecisionTable(table.rows, task.names, scores, *chosen))


def comparable(table: ScoreTable, features: np.ndarray, seed: int) -> np.ndarray | None:
    """Out-of-fold probabilities from one fixed model, which is all that a comparison of prompts needs."""
    return _out_of_fold(where_known(features, table.unknown), table.truth, folds(table.rows, _FOLDS, seed), _SPREADS[1])


def uncalibrated(task: Task, table: ScoreTable) -> DecisionTable:
    chosen = Decider(task, None).choose(table.scores)
    return DecisionTable(table.rows, table.names, table.scores, chosen, chosen)


def tells_rows_apart(table: ScoreTable) -> bool:
    """Whether a tool scores clearly higher where it is needed. If not, only its base rate can be learned."""
    scores, truth = (values - values.mean(axis=0) for values in (np.nan_to_num(table.judged), table.truth * 1.0))
    by_chance = np.sqrt(((scores**2).sum(axis=0) * (truth**2).sum(axis=0)).sum() / len(scores))
    return bool((scores * truth).sum() > _CLEARLY * by_chance + 1e-6)


def log_loss(table: ScoreTable) -> float:
    return float(_row_losses(table.judged, table.truth).mean())


def _laid_out(task: Task, model: Logistic, cuts: np.ndarray) -> Calibration:
    *fits, pooled = (
        Fit(weights=tuple(weights), bias=bias, threshold=cut)
        for weights, bias, cut in zip(model.weights.tolist(), model.bias.tolist(), cuts.tolist(), strict=True)
    )
    return Calibration(pooled=pooled, tools=dict(zip(task.names, fits, strict=True)))


def _of_tools_with_rows(features: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """A tool that no row needs is left out of a fit, which would learn that it is never needed."""
    needed = truth.any(axis=0)
    return features if needed.all() or not needed.any() else np.where(np.asarray(needed)[:, None], features, np.nan)


def _row_losses(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return -np.nansum(np.log(np.maximum(np.where(truth, scores, 1 - scores), 1e-6)), axis=1)


def _out_of_fold(
    features: np.ndarray, truth: np.ndarray, fold: np.ndarray, spread: tuple[float, float]
) -> np.ndarray | None:
    scores, known = np.full(truth.shape, np.nan), _of_tools_with_rows(features, truth)
    for part in np.unique(fold):
        if (model := fit_pooled(known[fold != part], truth[fold != part], *spread)) is None:
            return None
        scores[fold == part] = sigmoid(model.logits(features[fold == part]))
    return scores


def _thresholds(scores: np.ndarray, truth: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """A cut for each tool, then the pooled one. Own cuts are kept only if they win across folds."""
    parts = [(scores[fold == part], truth[fold == part]) for part in np.unique(fold)]
    tallies = np.array([[Counts.of(given >= cut, needed) for cut in _CUTS] for given, needed in parts])
    pooled = own = np.zeros((3, truth.shape[1]))
    for (given, needed), tally in zip(parts, tallies, strict=True):
        cuts = _best_cuts(tallies.sum(axis=0) - tally)
        pooled, own = pooled + Counts.of(given >= cuts[-1], needed), own + Counts.of(given >= cuts[:-1], needed)
    cuts = _best_cuts(tallies.sum(axis=0))
    return cuts if Counts(*own).pooled.f1 > Counts(*pooled).pooled.f1 else np.full_like(cuts, cuts[-1])


def _best_cuts(tallies: np.ndarray) -> np.ndarray:
    """From the `Counts` at each cut."""
    counts, support = Counts(*tallies.transpose(1, 0, 2)), tallies[0, 2]
    pooled, own = _peak(counts.pooled.f1), _peak(counts.f1.T)
    return np.append(pooled + support / (support + _HALF_TRUST_ROWS) * (own - pooled), pooled)


def _peak(f1: np.ndarray) -> np.ndarray:
    """The centre of the cuts that come near the best F1. The very best one is mostly noise."""
    merit = np.exp((f1 - f1.max(axis=-1, keepdims=True)) / _NEAR_BEST_F1)
    return (merit * _CUTS).sum(axis=-1) / merit.sum(axis=-1)


def written_share(rows: Sequence[Row]) -> float:
    counted = [row.origin == WRITTEN for row in rows if row.origin != BUILT_IN]
    return sum(counted) / max(len(counted), 1)


def fit_narrowing(task: Task, table: ScoreTable) -> tuple[float | None, list[str]]:
    """The highest cut that keeps `narrow_recall` of the needed tools, or none if too few real rows can show that."""
    scores = _so_far(table := table.take([row for row in table.of_user.rows if row.origin != WRITTEN]))
    distinct = list({row.key: index for index, row in enumerate(table.rows)}.values())
    needed = np.sort(scores[distinct][table.truth[distinct]])
    if (1 - task.narrow_recall) * (len(needed) + 1) < 1:
        return None, []
    # A cut that only just reached the recall on these rows would miss it on new ones half of the time.
    cut = float(needed[max(int(binom.ppf(_NARROWING_RISK, len(needed), 1 - task.narrow_recall)) - 1, 0)])
    return cut, [
        f"Top-N narrowing is fitted to keep {task.narrow_recall:.1%} of the needed ones. "
        f"It holds about {(scores >= cut).sum(axis=1).mean():.0f} of the {len(task.tools)}."
    ]


def _so_far(table: ScoreTable) -> np.ndarray:
    """In a conversation, a tool stays in the list once it has passed or been called."""
    scores, best = table.scores.copy(), dict[str, np.ndarray]()
    for index, row in enumerate(table.rows):
        if row.group and row.group.startswith(LOGGED):
            scores[index] = np.maximum(scores[index], best.get(row.group, 0))
            best[row.group] = np.maximum(scores[index], table.truth[index])
    return scores
