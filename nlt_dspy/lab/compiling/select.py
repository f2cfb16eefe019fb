"""The second stage: a candidate is kept only on a paired win that allows for how many were tried."""

from collections.abc import Sequence
from typing import NamedTuple

from nlt_dspy.lab.compiling.propose import Proposals
from nlt_dspy.lab.data.splits import apart_from, folds
from nlt_dspy.lab.fitting.comparison import Gains, wins
from nlt_dspy.lab.measuring.scorer import Scored, Scorer
from nlt_dspy.lab.optimizers.race import Candidate
from nlt_dspy.program.row import Row

_FOLDS = 5


class Winner(NamedTuple):
    candidate: Candidate
    notes: list[str]
    # Rows without which another candidate would have been chosen. Its answers for them keep a figure honest.
    stand_ins: Sequence[tuple[Candidate, list[Row]]] = ()


def select(proposals: Proposals, scorer: Scorer, seed: int) -> Winner:
    """Calls no model: it compares on the rows that both sides have already been asked about."""
    incumbent = proposals.incumbent
    challengers = [tried for tried in proposals.tried[1:] if tried.candidate is not incumbent]
    if not challengers:
        return Winner(incumbent, [])
    rows = proposals.tried[0].scored.table.rows
    pairs = [_paired(scorer, tried.candidate, incumbent, rows) for tried in challengers]
    passed = wins([ours.gains_over(theirs) for ours, theirs in pairs], rows)
    finalists = [
        tried.candidate
        for tried, (ours, theirs), won in zip(challengers, pairs, passed, strict=True)
        if won and not tried.dropped and ours.merit >= theirs.merit
    ]
    rival = "the untuned prompt" if incumbent is proposals.tried[0].candidate else "the earlier prompt"
    allowing = f"allowing for the {len(challengers)} tried" if len(challengers) > 1 else "in a paired test"
    if not finalists:
        return Winner(incumbent, [f"Nothing beat {rival} by more than chance, {allowing}, so it is kept."])
    gains = [_gains(scorer, finalist, finalists[0], rows) for finalist in finalists]

    def best_on(judged: list[Row]) -> Candidate:
        totals = [sum(gain.get(row.id, 0) for row in judged) for gain in gains]
        return finalists[totals.index(max(totals))]

    best, fold = best_on(rows), folds(rows, _FOLDS, seed)
    parts = [[row for row, part in zip(rows, fold, strict=True) if part == number] for number in range(_FOLDS)]
    stand_ins = [(other, part) for part in parts if (other := best_on(apart_from(rows, part))) is not best]
    return Winner(best, [f"Kept: {best.name}. It beat {rival} by more than chance, {allowing}."], stand_ins)


def _paired(scorer: Scorer, first: Candidate, second: Candidate, rows: list[Row]) -> tuple[Scored, Scored]:
    rows = apart_from(rows, [*first.used, *second.used])
    rows = scorer.known(first.program, scorer.known(second.program, rows).table.rows).table.rows
    return scorer.known(first.program, rows), scorer.known(second.program, rows)


def _gains(scorer: Scorer, candidate: Candidate, reference: Candidate, rows: list[Row]) -> Gains:
    ours, theirs = _paired(scorer, candidate, reference, rows)
    return ours.gains_over(theirs)
