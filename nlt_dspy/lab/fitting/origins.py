"""Allowing for rows that a model wrote or labelled."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.program.decision import sigmoid
from nlt_dspy.program.row import BUILT_IN, WRITTEN, Row

_ENOUGH_OWN = 30
_EASIER = 0.5  # In logits: how much higher a needed tool scores on a written row than on a real message.


def trusted(rows: Sequence[Row]) -> list[int]:
    """The rows to fit thresholds on: the user's own, where they are enough."""
    enough = sum(not row.by_model and row.origin != BUILT_IN for row in rows) >= _ENOUGH_OWN
    return [index for index, row in enumerate(rows) if not (enough and row.by_model)]


def written_share(rows: Sequence[Row]) -> float:
    counted = [row.origin == WRITTEN for row in rows if row.origin != BUILT_IN]
    return sum(counted) / max(len(counted), 1)


def for_real_messages(cuts: np.ndarray, rows: Sequence[Row]) -> np.ndarray:
    share = written_share(rows)
    return sigmoid(np.log(cuts / (1 - cuts)) - _EASIER * share) if share else cuts
