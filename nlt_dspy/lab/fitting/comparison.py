"""Paired comparisons: is one way of answering better than another on the same rows, or only luckier?"""

from collections.abc import Mapping, Sequence

import numpy as np

from nlt_dspy.lab.data.splits import clusters
from nlt_dspy.program.row import Row

Gains = Mapping[str, float]  # By row id: how much better the challenger did.
FALSE_WINS = 0.1  # The chance that any challenger wins when none is better.
_FLIPS, _FEWEST_CLUSTERS = 4000, 8


def lead(gains: Gains, rows: Sequence[Row]) -> float:
    """The total gain, in standard errors."""
    return float(_standardized([gains], rows).sum())


def wins(challengers: Sequence[Gains], rows: Sequence[Row]) -> list[bool]:
    """Which challengers lead by more than the luckiest of them would, if each gain's sign were a toss of a coin."""
    if not challengers:
        return []
    gains = _standardized(challengers, rows)
    luckiest = (np.random.default_rng(0).choice([-1, 1], (_FLIPS, gains.shape[1])) @ gains.T).max(axis=1)
    return [bool((luckiest >= total - 1e-9).mean() <= FALSE_WINS) for total in gains.sum(axis=1)]


def _standardized(challengers: Sequence[Gains], rows: Sequence[Row]) -> np.ndarray:
    rows = list({row.id: row for row in rows}.values())
    # A handful of large groups could never show a win, so there only duplicates are tied.
    if len(set(tied := clusters(rows))) < _FEWEST_CLUSTERS:
        tied = clusters([row.but(group=None) for row in rows])
    sums = np.array([np.bincount(tied, [gains.get(row.id, 0.0) for row in rows]) for gains in challengers])
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)
