"""Ridge regression for many folds of the same rows. The costly products are computed once, not once for each fold."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse

_CHUNK = 2048


class FoldRidge:
    """Features are dense columns, then sparse ones, then a constant. With few rows it solves the dual problem."""

    def __init__(self, dense: np.ndarray, lexical: sparse.csr_array | None, targets: np.ndarray, alpha: float) -> None:
        self._dense, self._targets, self._alpha = dense, targets.astype(np.float32), alpha
        self._lexical = sparse.csr_array((len(dense), 0), dtype=np.float32) if lexical is None else lexical
        self._dual = len(dense) <= dense.shape[1] + self._lexical.shape[1]
        if self._dual:
            self._gram = dense @ dense.T + (self._lexical @ self._lexical.T).toarray() + 1
        else:
            self._gram, self._moment = self._products(np.arange(len(dense)))

    def heads(self, included: np.ndarray) -> np.ndarray:
        """Features by targets, fitted on the rows that the mask marks."""
        if not self._dual:
            gram, moment = self._products(np.flatnonzero(~included))
            return self._solve(self._gram - gram, self._moment - moment)
        duals = np.zeros_like(self._targets)
        if included.any():
            duals[included] = self._solve(self._gram[np.ix_(included, included)], self._targets[included])
        return np.vstack([self._dense.T @ duals, self._lexical.T @ duals, duals.sum(axis=0, keepdims=True)])

    def out_of_fold(self, fold: np.ndarray, included: np.ndarray) -> np.ndarray:
        found = np.zeros_like(self._targets)
        for part in np.unique(fold):
            found[fold == part] = predict(
                self.heads((fold != part) & included), self._dense[fold == part], self._lexical[fold == part]
            )
        return found

    def _products(self, rows: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = self._dense.shape[1] + self._lexical.shape[1] + 1
        gram, moment = np.zeros((width, width)), np.zeros((width, self._targets.shape[1]))
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            design = np.hstack(
                [self._dense[chunk], self._lexical[chunk].toarray(), np.ones((len(chunk), 1), np.float32)]
            )
            gram += design.T @ design
            moment += design.T @ self._targets[chunk]
        return gram, moment

    def _solve(self, gram: np.ndarray, right: np.ndarray) -> np.ndarray:
        gram[np.diag_indices(len(gram))] += self._alpha
        return linalg.cho_solve(linalg.cho_factor(gram, overwrite_a=True), right).astype(np.float32)


def predict(heads: np.ndarray, dense: np.ndarray, lexical: sparse.csr_array | None = None) -> np.ndarray:
    worded = 0 if lexical is None else lexical @ heads[dense.shape[1] : -1]
    return dense @ heads[: dense.shape[1]] + worded + heads[-1]
