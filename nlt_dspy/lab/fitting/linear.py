"""Linear models: ridge regression that is refitted cheaply for each fold, and logistic regression pooled over tools."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

from nlt_dspy.program.weights import Linear
from nlt_dspy.screen.features import Arrays, Vocabulary

_CHUNK, _MOST_CELLS, _DENSE_COLUMNS = 2048, 30_000, 60  # Bounds on time and memory.
_FILLING_STEPS = 25


class FoldRidge:
    """Features are dense columns, then sparse ones, then a constant. With few rows it solves the dual problem."""

    def __init__(
        self,
        dense: np.ndarray,
        lexical: sparse.csr_array | None,
        targets: np.ndarray,
        alpha: float,
        unknown: np.ndarray | None = None,
    ) -> None:
        self._unknown = unknown if unknown is not None and unknown.any() else None
        self._dense, self._targets, self._alpha = dense, targets.astype(np.float32), alpha
        self._lexical = sparse.csr_array((len(dense), 0), dtype=np.float32) if lexical is None else lexical
        self._dual = len(dense) <= dense.shape[1] + self._lexical.shape[1]
        if self._dual:
            self._gram = dense @ dense.T + (self._lexical @ self._lexical.T).toarray() + 1
        else:
            self._gram, self._moment = self._products(np.arange(len(dense)))

    def heads(self, included: np.ndarray) -> np.ndarray:
        """Features by targets, fitted on the rows that the mask marks."""
        if self._unknown is not None and included.any():
            return self._heads_of_known(included, self._unknown[included])
        if not self._dual:
            gram, moment = self._products(np.flatnonzero(~included))
            return self._solve(self._gram - gram, self._moment - moment)
        duals = np.zeros_like(self._targets)
        if included.any():
            duals[included] = self._solve(self._gram[np.ix_(included, included)], self._targets[included])
        return np.vstack([self._dense.T @ duals, self._lexical.T @ duals, duals.sum(axis=0, keepdims=True)])

    def _heads_of_known(self, included: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        dense, lexical, targets = self._dense[included], self._lexical[included], self._targets[included]

        def summed(values: np.ndarray) -> np.ndarray:
            return np.vstack([dense.T @ values, lexical.T @ values, values.sum(axis=0, keepdims=True)])

        if self._dual:
            gram = self._gram[np.ix_(included, included)]
            return summed(solve_known(gram + self._alpha * np.eye(len(gram), dtype="f4"), targets, unknown))
        gram = self._gram - self._products(np.flatnonzero(~included))[0]
        inverse = self._solve(gram, np.eye(len(gram)))
        filled = _filled(targets, unknown, lambda guess: guess - predict(inverse @ summed(guess), dense, lexical))
        return inverse @ summed(filled)

    def out_of_fold(self, fold: np.ndarray, included: np.ndarray) -> np.ndarray:
        found = np.zeros_like(self._targets)
        for part in np.unique(fold):
            heads, held = self.heads((fold != part) & included), fold == part
            found[held] = predict(heads, self._dense[held], self._lexical[held])
        return found

    def _products(self, rows: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = self._dense.shape[1] + self._lexical.shape[1] + 1
        gram, moment = np.zeros((width, width)), np.zeros((width, self._targets.shape[1]))
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            constant = np.ones((len(chunk), 1), np.float32)
            design = np.hstack([self._dense[chunk], self._lexical[chunk].toarray(), constant])
            gram += design.T @ design
            moment += design.T @ self._targets[chunk]
        return gram, moment

    def _solve(self, gram: np.ndarray, right: np.ndarray) -> np.ndarray:
        gram[np.diag_indices(len(gram))] += self._alpha
        return linalg.cho_solve(linalg.cho_factor(gram, overwrite_a=True), right).astype(np.float32)


def solve_known(gram: np.ndarray, targets: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """The dual weights of ridge regression, where each column is fitted on its known targets alone."""
    solve = partial(linalg.cho_solve, linalg.cho_factor(gram), check_finite=False)
    return solve(_filled(targets.astype(np.float32), unknown, solve)).astype(np.float32)


def _filled(targets: np.ndarray, unknown: np.ndarray, residuals: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """With the unknown targets that leave no residual. Those have no pull on the fit, and all columns share a solve."""
    if not (columns := unknown.any(axis=0)).any():
        return targets
    cells, given = unknown[:, columns], np.where(unknown, 0, targets)[:, columns]

    def pull(values: np.ndarray) -> np.ndarray:
        spread = np.zeros_like(given)
        spread[cells] = values
        return residuals(spread)[cells]

    operator = LinearOperator((cells.sum(), cells.sum()), pull, dtype=np.float32)
    given[cells] = cg(operator, -residuals(given)[cells], rtol=1e-3, maxiter=_FILLING_STEPS)[0]
    filled = targets.copy()
    filled[:, columns] = given
    return filled


def predict(heads: np.ndarray, dense: np.ndarray, lexical: sparse.csr_array | None = None) -> np.ndarray:
    worded = 0 if lexical is None else lexical @ heads[dense.shape[1] : -1]
    return dense @ heads[: dense.shape[1]] + worded + heads[-1]


class Logistic(NamedTuple):
    """Weights are tools by features. The last tool is the pooled model itself."""

    weights: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return (features * self.weights[:-1]).sum(axis=-1) + self.bias[:-1]


def fit_pooled(features: np.ndarray, truth: np.ndarray, own_bias: float = 0, own_slope: float = 0) -> Logistic | None:
    """Features are rows by tools by features, NaN where unknown. None if only one class is there.

    `own_bias` and `own_slope` are the spread allowed to a tool's own terms; at 0 all tools share one model.
    """
    row, tool, weight = _cells(features, truth)
    values, labels, tools, count = features[row, tool], truth[row, tool], truth.shape[1], features.shape[2]
    if len(np.unique(labels)) < 2:
        return None
    spread = np.maximum(np.sqrt(np.cov(values.T, aweights=weight, ddof=0).reshape(count, count).diagonal()), 1e-2)
    centre = np.average(values, axis=0, weights=weight)
    values = (values - centre) / spread
    # A tool with no positive row could only learn never to fire, so it keeps the pooled model.
    has_rows = np.sign(truth.sum(axis=0))[tool, None]
    by_tool = np.hstack([np.full((len(tool), 1), own_bias), values * own_slope]) * has_rows
    kinds = np.flatnonzero([own_bias, *[own_slope] * count])
    entries = np.hstack([values, by_tool[:, kinds]])
    pooled_columns = np.tile(np.arange(count), (len(tool), 1))
    columns = np.hstack([pooled_columns, count + tools * np.arange(len(kinds)) + tool[:, None]])
    starts = np.arange(0, entries.size + 1, entries.shape[1])
    design = sparse.csr_array((entries.ravel(), columns.ravel(), starts), (len(tool), count + tools * len(kinds)))
    design = design.toarray() if design.shape[1] < _DENSE_COLUMNS else design
    solver = "newton-cholesky" if design.shape[1] < 300 else "lbfgs"
    model = LogisticRegression(solver=solver, max_iter=1000, tol=1e-4 * labels.sum() / weight.sum())
    with config_context(assume_finite=True, skip_parameter_validation=True):  # The checks outlast a small fit.
        fitted = model.fit(design, labels, weight).coef_[0]
    weights, bias = np.tile(fitted[:count], (tools + 1, 1)), np.full(tools + 1, model.intercept_[0])
    if own_bias:
        bias[:-1] += own_bias * fitted[count : count + tools]
    if own_slope:
        weights[:-1] += own_slope * fitted[-count * tools :].reshape(count, tools).T
    return Logistic(weights / spread, bias - (weights * centre / spread).sum(axis=1))


def fit_named(
    features: Arrays, truth: np.ndarray, rows: np.ndarray | None = None, unknown: np.ndarray | None = None
) -> Linear:
    """One model for all tools, on the rows that the mask marks. It is empty if only one class is there."""
    rows = np.ones(len(truth), bool) if rows is None else rows
    values = stacked(features) if unknown is None else where_known(stacked(features), unknown)
    return pooled_weights(features, fit_pooled(values[rows], truth[rows]))


def where_known(features: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """With NaN, which a fit passes over, in the cells whose label is unknown."""
    return np.where(unknown[..., None], np.nan, features) if unknown.any() else features


def stacked(features: Arrays) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*features.values()), axis=-1)


def pooled_weights(names: Iterable[str], model: Logistic | None) -> Linear:
    return dict(zip(names, model.weights[-1].tolist(), strict=True), bias=float(model.bias[-1])) if model else {}


def _cells(features: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cells to fit on, with weights. A large table samples the negatives that the first feature finds easy."""
    known = ~np.isnan(features[..., 0])
    if known.sum() <= _MOST_CELLS:
        row, tool = np.nonzero(known)
        return row, tool, np.ones(len(row))
    strength = features[..., 0]
    hard = strength > np.quantile(strength[known], 1 - _MOST_CELLS / 3 / known.sum())
    kind = np.where(truth, 0, np.where(hard, 1, 2))
    rates = np.minimum(1, _MOST_CELLS / 3 / np.maximum(np.bincount(kind[known], minlength=3), 1))[kind]
    row, tool = np.nonzero(known & (np.random.default_rng(0).random(known.shape) < rates))
    return row, tool, 1 / rates[row, tool]


def term_matrix(vocabulary: Vocabulary, texts: Iterable[str]) -> sparse.csr_array:
    indices, weights = zip(*map(vocabulary.encode, texts), strict=True)
    starts, shape = np.cumsum([0, *map(len, indices)]), (len(indices), len(vocabulary.terms))
    return sparse.csr_array((np.concatenate(weights), np.concatenate(indices), starts), shape, np.float32)
