"""Where to cut each tool's calibrated score."""

import math

import numpy as np

_CUTS = np.linspace(0.05, 0.95, 37)
_HALF_TRUST_ROWS = 20  # With this many positive rows, a tool's own best cut counts half.


def fit_thresholds(scores: np.ndarray, truth: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """A cut for each tool, then the pooled one. Own cuts are kept only if they win across folds."""
    hits, calls, support = _tallies(scores, truth, fold)
    totals = np.zeros((2, 2))
    for part in range(len(hits)):
        cuts = _best_cuts(*(tally.sum(axis=0) - tally[part] for tally in (hits, calls, support)))
        for kind, cut in enumerate((cuts[-1], cuts[:-1])):
            chosen = scores[fold == part] >= cut
            totals[kind] += 2 * (chosen & truth[fold == part]).sum(), chosen.sum() + support[part].sum()
    pooled, own = totals[:, 0] / np.maximum(totals[:, 1], 1)
    cuts = _best_cuts(hits.sum(axis=0), calls.sum(axis=0), support.sum(axis=0))
    return cuts if own > pooled else np.full_like(cuts, cuts[-1])


def _tallies(scores: np.ndarray, truth: np.ndarray, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By fold and tool: right calls and all calls at each cut, and positive rows."""
    shape = (fold.max() + 1, truth.shape[1], len(_CUTS) + 1)
    passed = np.searchsorted(_CUTS, np.nan_to_num(scores), side="right")
    cell = np.ravel_multi_index((fold[:, None], np.arange(shape[1])[None], passed), shape)
    hits, calls = (
        np.bincount(cells, minlength=math.prod(shape)).reshape(shape) for cells in (cell[truth], cell.ravel())
    )
    return hits[..., ::-1].cumsum(-1)[..., -2::-1], calls[..., ::-1].cumsum(-1)[..., -2::-1], hits.sum(-1)


def _best_cuts(hits: np.ndarray, calls: np.ndarray, support: np.ndarray) -> np.ndarray:
    pooled = _peak(2 * hits.sum(axis=0) / np.maximum(calls.sum(axis=0) + support.sum(), 1))
    own = _peak(2 * hits / np.maximum(calls + support[:, None], 1))
    return np.append(pooled + support / (support + _HALF_TRUST_ROWS) * (own - pooled), pooled)


def _peak(f1: np.ndarray) -> np.ndarray:
    """The centre of the cuts that come near the best F1. The very best one is mostly noise."""
    merit = np.exp((f1 - f1.max(axis=-1, keepdims=True)) / 0.01)
    return (merit * _CUTS).sum(axis=-1) / merit.sum(axis=-1)
