"""Scores by row and tool, as fitting needs them, and the counts behind every figure.

These tables are dense, and hold whole rows. A run's `Table` is sparse, and holds only what may be stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from nlt_dspy.lab.data.splits import clusters, label_matrix, unknown_matrix
from nlt_dspy.program.row import BUILT_IN, Row


class Counts(NamedTuple):
    """By tool, along the last axis. A share of no cases is zero."""

    hits: np.ndarray
    calls: np.ndarray
    support: np.ndarray

    @classmethod
    def of(cls, chosen: Any, truth: Any, weights: np.ndarray | None = None) -> Self:
        """From dense or sparse marks. Each row of `weights` weighs their rows in another way."""
        matrices = (chosen * truth, chosen, truth)
        return cls(*(marks.sum(axis=0) if weights is None else weights @ marks for marks in matrices))

    @property
    def pooled(self) -> "Counts":
        return Counts(*(count.sum(axis=-1) for count in self))

    @property
    def precision(self) -> np.ndarray:
        return self.hits / np.maximum(self.calls, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.hits / np.maximum(self.support, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / np.maximum(self.calls + self.support, 1)


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """A score is NaN where none was given: for a failed row, a closed gate, or a tool outside the shortlist."""

    rows: list[Row]
    names: list[str]
    scores: np.ndarray

    @cached_property
    def truth(self) -> np.ndarray:
        return label_matrix(self.rows, self.names)

    @cached_property
    def unknown(self) -> np.ndarray:
        return unknown_matrix(self.rows, self.names)

    @cached_property
    def judged(self) -> np.ndarray:
        """The scores, with NaN too where the label is unknown."""
        return np.where(self.unknown, np.nan, self.scores)

    def squared_errors(self, scores: np.ndarray) -> np.ndarray:
        """For each row, over the tools whose label is known."""
        return ((np.nan_to_num(scores) - self.truth) ** 2 * ~self.unknown).sum(axis=1)

    @cached_property
    def clusters(self) -> np.ndarray:
        return clusters(self.rows)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {row.id: index for index, row in enumerate(self.rows)}

    def __contains__(self, row: Row) -> bool:
        return row.id in self._places

    def scores_of(self, row: Row) -> np.ndarray:
        return self.scores[self._places[row.id]]

    def take(self, rows: Sequence[Row]) -> Self:
        """The table for those of these rows that it has."""
        rows = [row for row in rows if row in self]
        places = np.array([self._places[row.id] for row in rows], int)
        columns = {
            f.name: value[places] for f in fields(self) if isinstance(value := getattr(self, f.name), np.ndarray)
        }
        return replace(self, rows=rows, **columns)

    @cached_property
    def of_user(self) -> Self:
        """Without the built-in small talk, which no figure counts."""
        return self.take([row for row in self.rows if row.origin != BUILT_IN])


@dataclass(frozen=True, eq=False)
class DecisionTable(ScoreTable):
    """With the tools that were chosen, and those that would have been if nothing were demanded."""

    chosen: np.ndarray
    undemanded: np.ndarray

    def __post_init__(self) -> None:
        # Choosing a tool that was not offered is neither right nor wrong.
        for name in ("chosen", "undemanded"):
            object.__setattr__(self, name, getattr(self, name) & ~self.unknown)

    @property
    def micro_f1(self) -> float:
        return micro_f1(self.chosen, self.truth)

    def replaced(self, where: np.ndarray, other: "DecisionTable") -> Self:
        """With another table's answers for the rows that `where` marks. It must have those rows."""
        theirs = other.take([row for row, marked in zip(self.rows, where, strict=True) if marked])
        columns = {name: getattr(self, name).copy() for name in ("scores", "chosen", "undemanded")}
        for name, column in columns.items():
            column[where] = getattr(theirs, name)
        return replace(self, **columns)


def micro_f1(chosen: np.ndarray, truth: np.ndarray) -> float:
    return float(Counts.of(chosen, truth).pooled.f1) if chosen.any() or truth.any() else 1.0
