"""The third stage: calibrations and thresholds, whether the screen earns its place, and when it may answer alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlt_dspy.lab.data.scores import DecisionTable, micro_f1
from nlt_dspy.lab.fitting import calibration
from nlt_dspy.lab.fitting.calibration import Calibrated, fit_narrowing, log_loss, uncalibrated, written_share
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.fitting.demands import as_success, counts, lower_bound, shortfall
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.evaluation import asks_for_narrowing
from nlt_dspy.lab.measuring.scorer import Scored, f1_gains
from nlt_dspy.program.decision import Decider, Route, features
from nlt_dspy.program.program import Program
from nlt_dspy.program.task import Task

_FEWEST_ROWS = 30  # To show that the screen helps the LM, or can stand in for it.
_BOUNDS = np.arange(50, 100) / 100  # Below one half, a selection is more likely wrong than right.


class Fitted(NamedTuple):
    """The program, and its out-of-fold answers for the rows that it was fitted on."""

    program: Program
    table: DecisionTable
    left_to_screen: frozenset[str] = frozenset()  # The ids of the rows that the screen would answer alone.
    notes: Sequence[str] = ()


def calibrate(program: Program, scored: Scored | None, screen: FittedScreen | None, seed: int) -> Fitted:
    """From the LM's scores, the screen's, or both."""
    task, notes = program.task, list[str]()
    program = program.but(calibration={}, sure=None, narrow_cut=None, screen=screen.weights if screen else None)
    alone = screen and calibration.calibrate(
        task, screen.table.rows, features("screen", None, screen.table.scores, None), seed
    )
    if scored is None:
        assert screen is not None
        notes += [] if alone else ["There are too few rows to fit thresholds on."]
        fitted = Fitted(_with(program, "screen", alone), alone.table if alone else uncalibrated(task, screen.table))
    else:
        fitted = _with_lm(program, scored.answered, screen, alone, seed, notes)
    if fitted.program.calibration and written_share(fitted.table.rows):
        notes.append("Written rows are easier than real ones, so the thresholds were lowered.")
    if screen and fitted.program.screen:
        cut, told = fit_narrowing(task, screen.relevance)
        fitted = fitted._replace(program=fitted.program.but(narrow_cut=cut))
        notes += told if asks_for_narrowing(task) else []
    return fitted._replace(notes=notes)


def _with_lm(
    program: Program, scored: Scored, screen: FittedScreen | None, alone: Calibrated | None, seed: int, notes: list[str]
) -> Fitted:
    """`alone` is the screen's own calibration."""
    task, fitted = program.task, Fitted(_with(program, "lm", scored.decided), scored.decided.table)
    by_lm, may_combine = fitted, len(fitted.table.rows) >= _FEWEST_ROWS or task.screen.use == "on"
    if screen and may_combine and (both := _combined(scored, screen, seed)):
        fitted = Fitted(_with(fitted.program, "both", both), both.table)
    else:
        notes += scored.notes
    if screen and alone:
        notes += _if_lm_adds_nothing(fitted.table, alone.table)
        fitted = _with_cascade(fitted, alone, screen.doubtful, notes)
    is_needed = task.shortlist or task.screen.use == "on" or task.screen.fallback
    if not screen or is_needed or "both" in fitted.program.calibration or fitted.program.sure is not None:
        return fitted
    notes.append("The screen did not win on held-out rows, so it is left out. To keep it, give --screen on.")
    return by_lm._replace(program=by_lm.program.but(screen=None))


def _with(program: Program, route: Route, found: Calibrated | None) -> Program:
    if found is None or found.calibration is None:
        return program
    return program.but(calibration=program.calibration | {route: found.calibration})


def _combined(scored: Scored, screen: FittedScreen, seed: int) -> Calibrated | None:
    """From the scores of both, if that beats the LM's alone."""
    seen = screen.table.take(scored.table.rows)
    measured = features("both", scored.table.take(seen.rows).scores, seen.scores, scored.basis)
    if (both := calibration.calibrate(scored.task, seen.rows, measured, seed)) is None:
        return None
    lead = _lead(scored.task, both.table, before := scored.decided.table.take(seen.rows))
    return both if lead > 0 or (lead == 0 and log_loss(both.table) <= 0.9 * log_loss(before)) else None


def _if_lm_adds_nothing(with_lm: DecisionTable, alone: DecisionTable) -> list[str]:
    alone = alone.take(with_lm.of_user.rows)
    with_lm = with_lm.take(alone.rows)
    gains = f1_gains(with_lm, alone)
    by_row = dict(zip((row.id for row in alone.rows), gains, strict=True))
    if len(gains) < _FEWEST_ROWS or wins([by_row], alone.rows)[0]:
        return []
    return [
        f"The language model adds nothing to the screen that {len(gains)} held-out rows can show: micro-F1 is "
        f"{with_lm.micro_f1:.3f} with it, and {alone.micro_f1:.3f} without. To ship without it, use --model none, "
        'or nlt.load(PATH, "none").'
    ]


def _with_cascade(fitted: Fitted, alone: Calibrated, doubtful: frozenset[str], notes: list[str]) -> Fitted:
    program, by_screen = _with(fitted.program, "screen", alone), alone.table.take(fitted.table.rows)
    by_lm, bound = fitted.table.take(by_screen.rows), None
    everywhere = zip(
        alone.table.rows, Decider(program.task, alone.calibration).sureness(alone.table.scores), strict=True
    )
    by_row = {
        row.id: sure for row, sure in everywhere if program.may_be_sure(row.conversation) and row.id not in doubtful
    }
    sureness = np.array([by_row.get(row.id, -1) for row in by_screen.rows])
    if len(sureness) >= _FEWEST_ROWS:
        bound = fit_bound(program.task, sureness, by_screen.chosen, by_lm)
    elif len(sureness):  # Too few rows to share the work out, so the better of the two takes all of it.
        bound = 0.0 if _lead(program.task, by_screen, by_lm) > 0 else None
        notes.append(
            f"On the {len(sureness)} held-out rows that the language model answered, its micro-F1 is "
            f"{by_lm.micro_f1:.2f}, and the screen's is {by_screen.micro_f1:.2f}. Sharing the work out takes "
            f"{_FEWEST_ROWS}, so the {'language model' if bound is None else 'screen'} answers."
        )
    if bound is None or not (sureness >= bound).any():
        return Fitted(program, fitted.table)
    left_to_screen = frozenset(row for row, how_sure in by_row.items() if how_sure >= bound)
    return Fitted(program.but(sure=bound), by_lm.replaced(sureness >= bound, by_screen), left_to_screen)


def _lead(task: Task, table: DecisionTable, rival: DecisionTable) -> float:
    """A demand comes before F1.

    This is no paired test, which guards a default against the luckiest of many challengers. Here two fixed ways of
    answering meet once, out of fold, and neither is the default: on few rows a test would keep the worse one.
    """
    return shortfall(task, rival) - shortfall(task, table) or table.micro_f1 - rival.micro_f1


def fit_bound(task: Task, sureness: np.ndarray, by_screen: np.ndarray, by_lm: DecisionTable) -> float | None:
    """The lowest bound at which held-out rows lose little F1, and nothing that is demanded."""
    found = None
    for bound in _BOUNDS[::-1]:
        chosen = np.where((sureness >= bound)[:, None], by_screen, by_lm.chosen)
        loss = by_lm.micro_f1 - micro_f1(chosen & ~by_lm.unknown, by_lm.truth)
        if loss > task.screen.max_loss or not _keeps_demands(task, chosen, by_lm):
            break
        # New rows will lose a little more or less than these, so only half of `max_loss` is spent. One unlucky row on
        # the way is no reason to stop, since the screen may win it back further down.
        if loss <= task.screen.max_loss / 2:
            found = float(bound)
    return found


def _keeps_demands(task: Task, chosen: np.ndarray, by_lm: DecisionTable) -> bool:
    for demand in task.demands:
        now, before = (lower_bound(*counts(demand, by_lm, calls)) for calls in (chosen, by_lm.chosen))
        if now < min(before, as_success(demand, demand.wanted)):
            return False
    return True
