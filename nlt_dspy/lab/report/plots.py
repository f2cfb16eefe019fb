"""The report's plots, each as an SVG in a data URI, or None where the runs have nothing to show."""

import base64
import io
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nlt_dspy.lab.measuring.outcome import CONTESTED
from nlt_dspy.lab.measuring.run import Run

_INK = "#2563a8"
_MOST_CONFUSED = 10
_LEAST_SPAN = 0.2
# Names are drawn as typed: no `$` starts a formula, and the browser supplies the fonts.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "nlt", "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titleweight": "bold", "axes.titlesize": 10}


def _plot(draw: Callable[..., bool]) -> Callable[..., str | None]:
    @wraps(draw)
    def drawn(*args: Any) -> str | None:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Glyphs that matplotlib's own font lacks.
            figure, svg = Figure(figsize=(4.8, 3.5), layout="constrained"), io.BytesIO()
            if not draw(figure.subplots(), *args):
                return None
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return drawn


@_plot
def against_cost(axes: Any, runs: Sequence[Run], latency: bool) -> bool:
    """Points carry their number in the leaderboard."""
    figures = [run.metrics for run in runs]
    costs = [
        1000 * found["latency"] if latency else found["input_tokens"] + found["output_tokens"] for found in figures
    ]
    if len(runs) < 2 or not any(costs):
        return False
    for number, (cost, found) in enumerate(zip(costs, figures, strict=True), 1):
        axes.vlines(cost, *found["intervals"]["micro_f1"], color=_INK, alpha=0.3)
        axes.plot(cost, found["micro_f1"], "o", color=_INK, clip_on=False)
        axes.annotate(str(number), (cost, found["micro_f1"]), xytext=(5, 3), textcoords="offset points")
    axes.set(title=f"Accuracy against {'latency' if latency else 'tokens'}", ylabel="micro-F1")
    axes.set(
        xlabel="milliseconds a message" if latency else "tokens a message", xlim=(-0.03 * max(costs), 1.1 * max(costs))
    )
    _as_shares(axes)
    return True


@_plot
def repeats(axes: Any, runs: Sequence[Run]) -> bool:
    repeated = [(number, run.repeats) for number, run in enumerate(runs, 1) if len(run.repeats) > 1]
    for number, values in repeated:
        axes.plot(number + np.linspace(-0.2, 0.2, len(values)), values, "o", color=_INK, alpha=0.6, markersize=4)
        axes.hlines(np.mean(values), number - 0.35, number + 0.35, color="black")
    axes.set(title="Variance over repeats", xlabel="number in the leaderboard", ylabel="exact match, and its mean")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _as_shares(axes)
    return bool(repeated)


@_plot
def learning(axes: Any, runs: Sequence[Run]) -> bool:
    series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    several = sum(bool(run.curve) for run in runs) > 1
    for run in runs:
        if "series" in run.settings:
            series[run.settings["series"]][run.settings["train_rows"]].append(run.micro_f1)
        for rows, score in run.curve:
            series[f"{run.name}: the screen" if several else "screen alone, out of fold"][rows].append(score)
    curves = {name: points for name, points in series.items() if len(points) > 1}
    if not curves:
        return False
    lines = [axes.plot(sorted(at), [np.mean(at[size]) for size in sorted(at)], "o-")[0] for at in curves.values()]
    axes.legend(lines, map(_short, curves), frameon=False, fontsize=8)
    axes.set(title="Learning curve", xlabel="training rows", ylabel="micro-F1", xlim=(0, None))
    _as_shares(axes)
    return True


@_plot
def reliability(axes: Any, run: Run) -> bool:
    counts, score, share = run.table.reliability(CONTESTED)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.scatter(score, share, s=12 + 25 * np.log2(counts), color=_INK, alpha=0.7, clip_on=False)
    axes.set(title=f"Reliability of scores above {CONTESTED}", ylabel="share that needed the tool")
    axes.set(xlabel="score (larger dots hold more cases)")
    return len(counts) > 1


@_plot
def confusions(axes: Any, run: Run) -> bool:
    answered = [outcome for outcome in run.outcomes if outcome.error is None and not outcome.exact]
    pairs = Counter((a, b) for row in answered for a in row.missed or ["(none)"] for b in row.extra or ["(none)"])
    if not pairs:
        return False
    # The commonest pairs decide, so that no row or column is left empty. Pairs of two tools come first.
    shown = sorted(pairs, key=lambda pair: ("(none)" in pair, -pairs[pair]))[:_MOST_CONFUSED]
    missed, chosen = (list(dict.fromkeys(pair[side] for pair in shown)) for side in (0, 1))
    counts = np.array([[pairs[a, b] for b in chosen] for a in missed])
    axes.imshow(counts, cmap="Blues", vmin=0, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        if count:
            color = "white" if count > counts.max() / 2 else "black"
            axes.text(column, row, count, ha="center", va="center", color=color)
    axes.set_xticks(range(len(chosen)), [_short(name, 28) for name in chosen], rotation=35, ha="right")
    axes.set_yticks(range(len(missed)), [_short(name, 28) for name in missed])
    axes.set(title="Which tools are confused", xlabel="wrongly chosen", ylabel="missed")
    return True


def _as_shares(axes: Any) -> None:
    """In the table's units, and never so close that noise looks like a trend."""
    low, high = axes.get_ylim()
    span = min(max(high - low, _LEAST_SPAN), 1.04)
    top = min(max((low + high + span) / 2, span - 0.02), 1.02)
    axes.set_ylim(top - span, top)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _short(text: str, width: int = 44) -> str:
    text = "".join(filter(str.isprintable, text))
    words = re.match(rf".{{{width // 3},{width - 1}}}(?=[\W_]|(?<=[a-z])[A-Z])", text)
    return text if len(text) <= width else f"{words[0] if words else text[: width - 1]}…"
