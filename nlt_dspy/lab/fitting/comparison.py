"""Paired comparisons: is one way of answering better than another on the same rows, or only luckier?"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nlt_dspy.lab.data.splits import clusters
from nlt_dspy.program.row import Row

Gains = Mapping[str, float]  # By row id: how much better the challenger did.
FALSE_WINS = 0.1  # The chance that any challenger wins when none is better.
_FLIPS = 4000
_FEWEST_CLUSTERS = 8


def lead(gains: Gains, rows: Sequence[Row]) -> float:
    """The total gain, in standard errors."""
    return float(_standardized(_by_cluster([gains], rows)).sum())


def wins(challengers: Sequence[Gains], rows: Sequence[Row]) -> list[bool]:
    return beyond_chance(_by_cluster(challengers, rows), FALSE_WINS) if challengers else []


def beyond_chance(gains: np.ndarray, level: float) -> list[bool]:
    """The one paired test. `gains` has a row for each challenger, and a column for each independent case.

    A challenger passes if it leads by more than the luckiest of them would, were each case's sign a toss of a coin.
    `level` is the chance that any passes when none is better.
    """
    gains = _standardized(gains[:, gains.any(axis=0)])
    signs = np.random.default_rng(0).integers(0, 2, (_FLIPS, gains.shape[1]), np.int8) * 2 - 1
    luckiest = (signs @ gains.T).max(axis=1)
    return [bool((luckiest >= total - 1e-9).mean() <= level) for total in gains.sum(axis=1)]


def parts_in_f1(chosen: Any, truth: Any, level: float) -> np.ndarray:
    """For each row of dense or sparse marks. These sum to more than zero just when micro-F1 is above `level`."""
    return 2 * (chosen * truth).sum(axis=1) - level * (chosen.sum(axis=1) + truth.sum(axis=1))


def _by_cluster(challengers: Sequence[Gains], rows: Sequence[Row]) -> np.ndarray:
    rows = list({row.id: row for row in rows}.values())
    # A handful of large groups could never show a win, so there only duplicates are tied.
    if len(set(tied := clusters(rows))) < _FEWEST_CLUSTERS:
        tied = clusters([row.but(group=None) for row in rows])
    return np.array([np.bincount(tied, [gains.get(row.id, 0.0) for row in rows]) for gains in challengers])


def _standardized(gains: np.ndarray) -> np.ndarray:
    return gains / np.maximum(np.linalg.norm(gains, axis=1, keepdims=True), 1e-6)
