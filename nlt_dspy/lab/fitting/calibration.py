"""Calibration and thresholds for one route, chosen by cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlt_dspy.lab.data.scores import DecisionTable, ScoreTable
from nlt_dspy.lab.data.splits import folds, label_matrix
from nlt_dspy.lab.fitting.demands import demanded_cuts
from nlt_dspy.lab.fitting.logistic import Logistic, fit_pooled
from nlt_dspy.lab.fitting.origins import for_real_messages, trusted
from nlt_dspy.lab.fitting.thresholds import fit_thresholds
from nlt_dspy.program.decision import Calibration, Decider, Fit, sigmoid
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task

# How far a tool's bias and slopes may stray from the pool.
_SPREADS = ((0.0, 0.0), (1.0, 0.0), (3.0, 0.5))
_FOLDS = 5
_CLEARLY = 2.0  # Standard errors.


class Calibrated(NamedTuple):
    calibration: Calibration | None
    table: DecisionTable  # Out of fold.


def calibrate(task: Task, rows: Sequence[Row], features: np.ndarray, seed: int) -> Calibrated | None:
    """None when the rows are too few to hold both classes in every fold."""
    if len(kept := trusted(rows)) < len(rows):
        rows, features = [rows[index] for index in kept], features[kept]
    truth, fold = label_matrix(rows, task.names), folds(rows, _FOLDS, seed)
    tried = [(spread, _out_of_fold(features, truth, fold, spread)) for spread in _SPREADS]
    usable = [(spread, scores) for spread, scores in tried if scores is not None]
    if not usable:
        return None
    # The simplest model within one standard error of the best: a tool's own terms mostly learn its share of the rows.
    losses = [_row_losses(scores, truth) for _, scores in usable]
    gaps = [loss - min(losses, key=np.sum) for loss in losses]
    spread, scores = next(
        pair for pair, gap in zip(usable, gaps, strict=True) if gap.sum() <= gap.std() * len(gap) ** 0.5
    )
    if (model := fit_pooled(_of_tools_with_rows(features, truth), truth, *spread)) is None:
        return None
    table, cuts = (
        ScoreTable(list(rows), task.names, scores),
        for_real_messages(fit_thresholds(scores, truth, fold), rows),
    )
    if task.min_tools and task.max_tools == 1:
        cuts[:] = cuts[-1]  # A tool's own cut could only put it ahead of a likelier one.
    free, demanded = (_laid_out(task, model, found) for found in (cuts, demanded_cuts(task, table, cuts)))
    chosen = (Decider(task, calibration).choose(scores) for calibration in (demanded, free))
    return Calibrated(demanded, DecisionTable(table.rows, task.names, scores, *chosen))


def comparable(table: ScoreTable, features: np.ndarray, seed: int) -> np.ndarray | None:
    """Out-of-fold probabilities from one fixed model, which is all that a comparison of prompts needs."""
    return _out_of_fold(features, table.truth, folds(table.rows, _FOLDS, seed), _SPREADS[1])


def uncalibrated(task: Task, table: ScoreTable) -> DecisionTable:
    chosen = Decider(task, None).choose(table.scores)
    return DecisionTable(table.rows, table.names, table.scores, chosen, chosen)


def tells_rows_apart(table: ScoreTable) -> bool:
    """Whether a tool scores clearly higher where it is needed. If not, only its base rate can be learned."""
    scores, truth = (values - values.mean(axis=0) for values in (np.nan_to_num(table.scores), table.truth * 1.0))
    by_chance = np.sqrt(((scores**2).sum(axis=0) * (truth**2).sum(axis=0)).sum() / len(scores))
    return bool((scores * truth).sum() > _CLEARLY * by_chance + 1e-6)


def log_loss(table: ScoreTable) -> float:
    return float(_row_losses(table.scores, table.truth).mean())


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
