"""The stage that measures: figures from rows that chose nothing."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.lab.compiling.calibrate import Fitted, calibrate
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.search import Searched
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.bill import simulated_bill
from nlt_dspy.lab.measuring.evaluation import SCREEN, Runner, all_lines, described, other_lines, undescribed
from nlt_dspy.lab.measuring.outcome import Outcome, kept_scores, suspects
from nlt_dspy.lab.measuring.run import HELD_OUT, Run, origin_notes
from nlt_dspy.lab.measuring.workers import threads_for
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import BUILT_IN, Row


def evaluate(
    program: Program, held_out: Run | None, searched: Searched | None, inputs: Inputs, supervisor: Supervisor
) -> Run | None:
    """On the test rows. With none, or with no room for them under a cap, the out-of-fold run stands in."""
    compare = searched.search.sizes.compare if searched else inputs.compare
    if (run := _tested(program, inputs, supervisor, compare) or held_out) is None:
        return None
    counts = Counter(name for row in inputs.train for name in row.tools)
    return run.but(
        settings=described(program, inputs.lm.model if inputs.lm else NO_MODEL, inputs.test) | inputs.settings,
        validation=held_out.table.headlines()[0, 0].item() if held_out else None,
        training_rows={name: counts[name] for name in program.task.names},
        suspects=tuple(suspects(held_out.outcomes if held_out else ())),
        notes=(*run.notes, *run.demand_notes),
    )


def _tested(program: Program, inputs: Inputs, supervisor: Supervisor, compare: bool) -> Run | None:
    supervisor.meter.reserve = Spend()
    if not (rows := inputs.test):
        return None
    writes_calls = program.task.style.writes_calls
    wants_arguments = "arguments" in inputs.recipe.steps and not writes_calls
    fills_arguments = wants_arguments and inputs.recipe.unlimited
    supervisor.progress.expect(len(rows) * (2 if compare else 1))
    runner = Runner(supervisor.lm, threads_for(inputs.lm, inputs.recipe.threads, timed=True), inputs.module)
    lines = other_lines(program, inputs.lm is not None) if inputs.compare else {}
    # The screen calls no model, so a cap always has room for its line.
    others = {name: line for name, line in lines.items() if compare or name == SCREEN}
    if (run := all_lines(runner, program, others, rows, supervisor.progress, writes_calls or fills_arguments)) is None:
        return None
    if wants_arguments and not fills_arguments:
        run = run.but(notes=(*run.notes, "Under a cap, the test leaves arguments out. `nlt eval` measures them."))
    return run.but(bill=simulated_bill(program, rows, CACHE_PRICE))


def out_of_fold(fitted: Fitted, searched: Searched | None, screen: FittedScreen | None, seed: int) -> Run | None:
    """The training rows, each answered by a prompt and a calibration that were chosen without it."""
    table, task = fitted.table.of_user, fitted.program.task
    for candidate, scored, fold in searched.fold_winners if searched else ():
        other = calibrate(candidate.program, scored, screen, seed).table.take(fold)
        table = table.replaced(np.array([row in other for row in table.rows], bool), other)
    errors = searched.scored.errors if searched else {}
    asked: Sequence[Row] = searched.scored.table.rows if searched else ()
    failed = [row for row in asked if row.id in errors and row.origin != BUILT_IN]
    if not (rows := [*failed, *table.rows]):
        return None
    answers = [{"error": errors[row.id]} for row in failed] + [
        {
            "tools": tuple(task.names[index] for index in np.flatnonzero(chosen)),
            "scores": kept_scores(zip(task.names, scores.tolist(), strict=True)),
            "unknown": len(row.unknown_among(task.names)),
        }
        for row, scores, chosen in zip(table.rows, table.judged, table.chosen, strict=True)
    ]
    return Run(
        name=HELD_OUT,
        thresholds=fitted.program.thresholds(searched is not None),
        outcomes=tuple(Outcome(**known, **said) for known, said in zip(Outcome.unanswered(rows), answers, strict=True)),
        demands=tuple(task.demands),
        undescribed=undescribed(fitted.program),
        notes=tuple(origin_notes(table.rows)),
    )
