"""The third stage: calibrations and thresholds, whether the screen earns its place, and when it may answer alone."""

from typing import NamedTuple

import numpy as np

from nlt_dspy.lab.compiling.notes import FEWEST_ROWS, held_out_note, too_few_note
from nlt_dspy.lab.data.scores import DecisionTable, micro_f1
from nlt_dspy.lab.fitting import calibration
from nlt_dspy.lab.fitting.calibration import fit_narrowing, written_share
from nlt_dspy.lab.fitting.demands import as_success, counts, lower_bound, shortfall
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.evaluation import asks_for_narrowing
from nlt_dspy.lab.measuring.scorer import Scored
from nlt_dspy.program.decision import Decider, Route, features
from nlt_dspy.program.program import Program
from nlt_dspy.program.task import Task

_BOUNDS = np.arange(50, 100) / 100  # Below one half, a selection is more likely wrong than right.


class Fitted(NamedTuple):
    """The program, and its out-of-fold answers for the rows that it was fitted on."""

    program: Program
    table: DecisionTable
    notes: list[str]
    left_to_screen: frozenset[str] = frozenset()  # The ids of the rows that the screen would answer alone.


def calibrate(program: Program, scored: Scored | None, screen: FittedScreen | None, seed: int) -> Fitted:
    """From the LM's scores, the screen's, or both."""
    fitted = _deciding(program.but(calibration={}, sure=None, narrow_cut=None), scored, screen, seed)
    if fitted.program.calibration and written_share(fitted.table.rows):
        fitted = fitted._replace(
            notes=[*fitted.notes, "Written rows are easier than real ones, so the thresholds were lowered."]
        )
    if screen is None or fitted.program.screen is None:
        return fitted
    cut, notes = fit_narrowing(program.task, screen.relevance)
    notes = notes if asks_for_narrowing(program.task) else []
    return fitted._replace(program=fitted.program.but(narrow_cut=cut), notes=[*fitted.notes, *notes])


def _deciding(program: Program, scored: Scored | None, screen: FittedScreen | None, seed: int) -> Fitted:
    task = program.task
    alone = screen and calibration.calibrate(
        task, screen.table.rows, features("screen", None, screen.table.scores, None), seed
    )
    if scored is None:
        assert screen is not None
        program = _with(program.but(screen=screen.weights), "screen", alone)
        table = alone.table if alone else calibration.uncalibrated(task, screen.table)
        return Fitted(program, table, [] if alone else ["There are too few rows to fit thresholds on."])
    by_lm = Fitted(_with(program, "lm", scored.answered.decided), scored.answered.decided.table, scored.answered.notes)
    if screen is None:
        return by_lm
    fitted = by_lm._replace(program=by_lm.program.but(screen=screen.weights))
    if len(by_lm.table.rows) >= FEWEST_ROWS or task.screen.use == "on":
        fitted = _combined(fitted, scored.answered, screen, seed)
    if alone:
        useless = held_out_note(fitted.table, alone.table)
        fitted = _with_cascade(fitted, alone, screen.doubtful)
        if useless:
            fitted = fitted._replace(notes=[*fitted.notes, useless])
    needed = task.shortlist or task.screen.use == "on" or task.screen.fallback
    if needed or "both" in fitted.program.calibration or fitted.program.sure is not None:
        return fitted
    left_out = "The screen did not win on held-out rows, so it is left out. To keep it, give --screen on."
    return fitted._replace(program=by_lm.program.but(screen=None), table=by_lm.table, notes=[*fitted.notes, left_out])


def _with(program: Program, route: Route, found: calibration.Calibrated | None) -> Program:
    if found is None or found.calibration is None:
        return program
    return program.but(calibration=program.calibration | {route: found.calibration})


def _combined(by_lm: Fitted, scored: Scored, screen: FittedScreen, seed: int) -> Fitted:
    task, seen = by_lm.program.task, screen.table.take(scored.table.rows)
    measured = features("both", scored.table.take(seen.rows).scores, seen.scores, scored.basis)
    if (both := calibration.calibrate(task, seen.rows, measured, seed)) is None:
        return by_lm
    before = by_lm.table.take(seen.rows)
    lead = _lead(task, both.table, before)
    if lead < 0 or (lead == 0 and calibration.log_loss(both.table) > 0.9 * calibration.log_loss(before)):
        return by_lm
    return Fitted(_with(by_lm.program, "both", both), both.table, [])


def _with_cascade(fitted: Fitted, alone: calibration.Calibrated, doubtful: frozenset[str]) -> Fitted:
    program, by_screen = _with(fitted.program, "screen", alone), alone.table.take(fitted.table.rows)
    by_lm = fitted.table.take(by_screen.rows)
    may_answer = [program.may_be_sure(row.conversation) and row.id not in doubtful for row in alone.table.rows]
    everywhere = np.where(may_answer, Decider(program.task, alone.calibration).sureness(alone.table.scores), -1)
    by_row = dict(zip((row.id for row in alone.table.rows), everywhere, strict=True))
    sureness = np.array([by_row[row.id] for row in by_screen.rows])
    bound, notes = None, fitted.notes
    if len(sureness) >= FEWEST_ROWS:
        bound = fit_bound(program.task, sureness, by_screen.chosen, by_lm)
    elif len(sureness):  # Too few rows to share the work out, so the better of the two takes all of it.
        bound = 0.0 if _lead(program.task, by_screen, by_lm) > 0 else None
        notes = [*notes, too_few_note(by_lm, by_screen, screen_answers=bound is not None)]
    if bound is None or not (sureness >= bound).any():
        return Fitted(program, fitted.table, notes)
    left_to_screen = frozenset(row for row, how_sure in by_row.items() if how_sure >= bound)
    return Fitted(program.but(sure=bound), by_lm.replaced(sureness >= bound, by_screen), notes, left_to_screen)


def _lead(task: Task, table: DecisionTable, rival: DecisionTable) -> float:
    """A demand comes before F1."""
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
