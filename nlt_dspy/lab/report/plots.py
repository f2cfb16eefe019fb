"""What the report plots. Its template draws them all in one way."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlt_dspy.lab.measuring.outcome import CONTESTED
from nlt_dspy.lab.measuring.run import Run

Points = Sequence[tuple[float, float]]
_CURVE_POINTS = 200


class Series(NamedTuple):
    dots: Points
    line: Points
    mark: int | None = None  # Written beside the dots.
    legend: str = ""


class Plot(NamedTuple):
    """The x axis runs from 0 to `right`, and the y axis from `bottom` to 1."""

    title: str
    x: str
    y: str
    series: list[Series]
    right: float = 1
    bottom: float = 0


def overview(runs: Sequence[Run]) -> list[Plot]:
    """Those that have something to show. Runs carry their number in the leaderboard."""
    tokens, times, repeats = [], [], []
    for number, run in enumerate(runs, 1):
        if len(runs) > 1:
            tokens.append(_at_cost(run, number, run.tokens))
            times.append(_at_cost(run, number, 1000 * run.metrics["latency"]))
        if len(run.repeats) > 1:
            dots = list(zip(number + np.linspace(-0.2, 0.2, len(run.repeats)), run.repeats, strict=True))
            repeats.append(Series(dots, [(number + side, run.exact_match) for side in (-0.35, 0.35)]))
    plots = [
        Plot("Accuracy against tokens", "tokens a message", "micro-F1", tokens),
        Plot("Accuracy against latency", "milliseconds a message", "micro-F1", times),
        Plot("Variance over repeats", "number in the leaderboard", "exact match, and its mean", repeats),
        Plot("Learning curve", "training rows", "micro-F1", _learning(runs)),
    ]
    return [_zoomed(plot) for plot in plots if any(x for series in plot.series for x, _ in series.dots)]


def _at_cost(run: Run, number: int, cost: float) -> Series:
    return Series([(cost, run.micro_f1)], [(cost, end) for end in run.metrics["intervals"]["micro_f1"]], number)


def _learning(runs: Sequence[Run]) -> list[Series]:
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if "series" in run.settings:
            scores[run.settings["series"]][run.settings["train_rows"]].append(run.micro_f1)
        for rows, score in run.curve:
            scores[f"{run.name}: the screen, out of fold"][rows].append(score)
    curves = {name: [(rows, float(np.mean(at[rows]))) for rows in sorted(at)] for name, at in scores.items()}
    return [Series(points, points, legend=name) for name, points in curves.items() if len(points) > 1]


def _zoomed(plot: Plot) -> Plot:
    """To five round steps on each axis, and never so close that noise looks like a trend."""
    x, y = np.array([point for series in plot.series for point in (*series.dots, *series.line)]).T
    unit = 10 ** max(0, math.floor(math.log10(x.max() / 5)))
    return plot._replace(right=5 * unit * math.ceil(x.max() / 5 / unit), bottom=min(y.min() // 0.25 * 0.25, 0.75))


def reliability(run: Run) -> list[Plot]:
    bins = [Series([(score, share)], [], int(count)) for count, score, share in run.table.reliability(CONTESTED).T]
    title, x = f"Reliability of scores above {CONTESTED}", "score, with the number of cases"
    return [Plot(title, x, "share that needed the tool", [Series([], [(0, 0), (1, 1)]), *bins])] if bins[1:] else []


def precision_against_recall(run: Run, tool: str) -> Plot | None:
    """With a dot at the tool's threshold. None if no row that needs the tool has a score for it."""
    if not any(tool in outcome.scores for outcome in run.outcomes if tool in outcome.expected):
        return None
    scores, truth = np.array([(row.scores.get(tool, 0), tool in row.expected) for row in run.outcomes]).T
    cuts, figures = np.unique(scores), run.per_tool[tool]
    passed = scores >= cuts[:: 1 + len(cuts) // _CURVE_POINTS, None]
    recall, precision = np.append(passed @ truth / truth.sum(), 0), passed @ truth / passed.sum(axis=1)
    # In steps, since a slope between two thresholds would show precision that no threshold reaches.
    corners = list(zip(np.repeat(recall, 2)[1:-1], np.repeat(precision, 2), strict=True))
    dots = [(figures["recall"], figures["precision"])] if figures["calls"] else []
    return Plot(tool, "recall", "precision", [Series(dots, corners)])
