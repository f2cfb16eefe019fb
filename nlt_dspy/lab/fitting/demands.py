"""Meeting a demand: moving thresholds until a bound holds, and saying what that proves and costs."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv  # scipy.stats takes half a second to import.

from nlt_dspy.lab.data.scores import Counts, DecisionTable, ScoreTable
from nlt_dspy.program.task import Demand, Task
from nlt_dspy.settings import Frozen

CONFIDENCE = 0.95
MEASURES = {"min_recall": "recall", "min_precision": "precision", "max_false_calls": "false-call rate"}
_MOST_CUTS, _ROWS_NAMED = 300, 3


class Promise(Frozen):
    """How far held-out rows back a demand."""

    measure: str
    wanted: float
    observed: float
    bound: float
    more_rows: int | None  # Zero once the bound is reached; None if no number of such rows would reach it.


def lower_bound(right: np.ndarray | float, total: np.ndarray | float) -> np.ndarray:
    """One-sided Clopper-Pearson."""
    right = np.asarray(right)
    return np.where(right > 0, betaincinv(np.maximum(right, 1e-9), total - right + 1, 1 - CONFIDENCE), 0.0)


def as_success(demand: Demand, share: float) -> float:
    """A false-call rate as the share that goes right, and back again. The other measures are that already."""
    return share if demand.tool else 1 - share


def cases(demand: Demand, names: list[str], truth: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows over which the demand's share is taken, and the rows that went right."""
    if demand.tool is None:
        return truth.sum(axis=1) == 0, chosen.sum(axis=1) == 0
    needed, called = truth[:, (column := names.index(demand.tool))], chosen[:, column]
    return needed if demand.key == "min_recall" else called, needed & called


def counts(demand: Demand, table: ScoreTable, chosen: np.ndarray) -> tuple[float, int]:
    """Right cases, and all cases. Duplicates and groups count once, by the share of their cases that went right."""
    counted, right = cases(demand, table.names, table.truth, chosen & ~table.unknown)
    sizes, hits = (np.bincount(table.clusters[counted], weights) for weights in (None, right[counted]))
    return float((hits / np.maximum(sizes, 1)).sum()), int(np.count_nonzero(sizes))


def shortfall(task: Task, table: DecisionTable) -> float:
    """How far the observed shares fall short of the demands, summed."""
    found = ((demand, *counts(demand, table, table.chosen)) for demand in task.demands)
    return sum(max(0, as_success(demand, demand.wanted) - right / total) for demand, right, total in found if total)


def demanded_cuts(task: Task, table: ScoreTable, cuts: np.ndarray) -> np.ndarray:
    """The tools' cuts and the pooled one, each moved just far enough. A `min_recall` wins over `max_false_calls`."""
    cuts, mine = cuts.copy(), table.of_user
    if task.max_false_calls:
        # The built-in small talk stands in only if none of the user's rows needs no tool.
        cuts = np.maximum(cuts, _floor(task, task.demands[-1], table if mine.truth.any(axis=1).all() else mine, cuts))
    for demand in task.demands:
        if demand.tool:
            column = task.names.index(demand.tool)
            cuts[column] = _tool_cut(demand, mine, column, cuts[column])
    return cuts


def _tool_cut(demand: Demand, table: ScoreTable, column: int, cut: float) -> float:
    scores = table.scores[:, column]
    if demand.key == "min_recall":
        moves = np.unique(scores[table.truth[:, column] & (scores < cut)])[::-1] * (1 - 1e-6)
    else:
        moves = np.unique(scores[scores > cut])
    cuts = np.append(cut, moves)
    return _least_move(demand, table, cuts, lambda at: np.broadcast_to(scores[:, None] >= at, table.truth.shape))


def _floor(task: Task, demand: Demand, table: ScoreTable, cuts: np.ndarray) -> float:
    """The least threshold for all tools that keeps enough no-tool messages quiet."""
    tops = np.nan_to_num(table.scores[~table.truth.any(axis=1)]).max(axis=1, initial=0)
    floors = np.append(0, np.minimum(np.unique(tops[tops >= cuts.min()]) * (1 + 1e-6), 1))
    quiet = table.take([row for row in table.rows if not row.tools])
    return _least_move(demand, quiet, floors, lambda at: quiet.scores >= np.maximum(cuts[: len(task.tools)], at))


def _least_move(demand: Demand, table: ScoreTable, cuts: np.ndarray, chosen: Callable[[float], np.ndarray]) -> float:
    """The first cut at which the bound holds or, with too few rows for that, the one that comes nearest."""
    cuts = cuts[np.unique(np.linspace(0, len(cuts) - 1, _MOST_CUTS).astype(int))]
    right, total = np.array([counts(demand, table, chosen(cut)) for cut in cuts]).T
    bounds, wanted = lower_bound(right, total), as_success(demand, demand.wanted)
    merit = bounds >= wanted if bounds.max() >= wanted else bounds + ((right >= wanted * total) & (total > 0))
    return float(cuts[np.argmax(merit)])


def promise(demand: Demand, table: DecisionTable) -> Promise:
    right, total = counts(demand, table, table.chosen)
    share, sizes = right / total if total else 1.0, np.arange(total, total + 20_000)
    enough = np.flatnonzero(lower_bound(share * sizes, sizes) >= as_success(demand, demand.wanted))
    return Promise(
        measure=MEASURES[demand.key],
        wanted=demand.wanted,
        observed=as_success(demand, share if total else 0.0),
        bound=as_success(demand, float(lower_bound(right, total))),
        more_rows=int(enough[0]) if len(enough) else None,
    )


def demand_notes(task: Task, table: DecisionTable) -> list[str]:
    notes = [f"{_proof(demand, table)} {_cost(demand, table)}".strip() for demand in task.demands]
    return notes if task.max_false_calls or task.min_tools else notes + _fewer_false_calls(task, table)


def _proof(demand: Demand, table: DecisionTable) -> str:
    found, opening = promise(demand, table), f"{demand.subject}: {demand.setting}."
    kind = "need this tool" if demand.tool else "need no tool"
    if not counts(demand, table, table.chosen)[1]:
        return f"{opening} No held-out row can show whether it holds. Add rows that {kind}."
    text = (
        f"{opening} Held-out {found.measure} is {found.observed:.2f}, "
        f"with a {CONFIDENCE:.0%} {'lower' if demand.tool else 'upper'} bound of {found.bound:.2f}."
    )
    if found.more_rows is None:
        return f"{text} More rows like these would not reach it: it takes a better description, or finer scores."
    more = f"Proving it takes about {found.more_rows} more labelled rows that {kind}. Duplicates and groups count once."
    return f"{text} {more}" if found.more_rows else text


def _cost(demand: Demand, table: DecisionTable) -> str:
    """What the other measure loses, and the rows whose scores pushed the threshold furthest."""
    columns = [table.names.index(demand.tool)] if demand.tool else slice(None)
    truth, chosen, free = (values[:, columns] for values in (table.truth, table.chosen, table.undemanded))
    lowered = demand.key == "min_recall"
    measure = "precision" if lowered else "recall"
    before, after = (getattr(Counts.of(calls, truth).pooled, measure) for calls in (free, chosen))
    mended = (chosen != free) & (chosen == truth) & (True if demand.tool else ~truth.any(axis=1, keepdims=True))
    if not mended.any():
        return ""
    scores = np.where(mended, np.nan_to_num(table.scores[:, columns]), 0).max(axis=1)
    places = sorted(np.flatnonzero(mended.any(axis=1)), key=lambda place: scores[place] * (1 if lowered else -1))
    rows = {table.rows[place].key: (table.rows[place], scores[place]) for place in places}
    named = [f"{row.message[:60]!r} ({row.place}, score {score:.2f})" for row, score in rows.values()][:_ROWS_NAMED]
    return (
        f"Meeting it takes {measure} from {before:.2f} to {after:.2f}. "
        f"These rows force that, so check their labels: {'; '.join(named)}."
    )


def _fewer_false_calls(task: Task, table: DecisionTable) -> list[str]:
    quiet = ~table.truth.any(axis=1)
    if not quiet.any() or not (rate := float(table.chosen[quiet].any(axis=1).mean())):
        return []
    note = f"Of {quiet.sum()} held-out training rows that need no tool, {rate:.0%} get one."
    demand = Demand(key="max_false_calls", wanted=max(round(rate / 2, 2), 0.01))
    offered = np.where(table.chosen, table.scores, np.nan)
    floor = _floor(task, demand, ScoreTable(table.rows, table.names, offered), np.zeros(len(table.names)))
    before, after = (Counts.of(calls, table.truth).pooled.recall for calls in (table.chosen, offered >= floor))
    if (offered[quiet] >= floor).any(axis=1).mean() > demand.wanted:
        return [note]  # No threshold tells them apart.
    return [f"{note} With `max_false_calls: {demand.wanted:g}`, recall would go from {before:.2f} to {after:.2f}."]
