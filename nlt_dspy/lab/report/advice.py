"""What is most worth fixing, by a run's mistakes."""

from collections import Counter
from typing import NamedTuple

from nlt_dspy.lab.measuring.outcome import Outcome, suspects
from nlt_dspy.lab.measuring.run import Run

ENOUGH_ROWS = 10
_SHOWN = 5


class Advice(NamedTuple):
    confused: list[tuple[str, str, int]]
    scarce: list[tuple[str, int]]  # With its training rows or, where those are not known, its test rows.
    scarce_count: int
    suspects: list[tuple[Outcome, str]]  # With the part of the data that it is in.


def advice_for(run: Run) -> Advice:
    answered = {own.key: own for own in run.outcomes if own.error is None}.values()
    pairs = Counter((min(a, b), max(a, b)) for own in answered for a in own.missed for b in own.extra)
    mistakes = Counter(name for own in answered for name in (*own.missed, *own.extra))
    rows = run.training_rows or {name: own["support"] // len(run.repeats) for name, own in run.per_tool.items()}
    scarce = sorted((name for name in rows if rows[name] < ENOUGH_ROWS), key=lambda name: (-mistakes[name], rows[name]))
    doubted = {own.key: (own, "test") for own in suspects(list(answered))}
    doubted |= {own.key: (own, "training") for own in run.suspects}
    return Advice(
        [(a, b, count) for (a, b), count in pairs.most_common(_SHOWN)],
        [(name, rows[name]) for name in scarce[:_SHOWN]],
        len(scarce),
        sorted(doubted.values(), key=lambda pair: -pair[0].surprise)[:_SHOWN],
    )
