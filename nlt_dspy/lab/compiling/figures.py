"""The stage that measures: figures from rows that chose nothing."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.lab.compiling.calibrate import Fitted
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.search import Searched
from nlt_dspy.lab.measuring.evaluation import SCREEN, Evaluator, other_lines, rows_by_tool, run_of
from nlt_dspy.lab.measuring.outcome import Outcome, kept_scores, suspects
from nlt_dspy.lab.measuring.run import HELD_OUT, Run, origin_notes
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import BUILT_IN, Row


def evaluate(
    program: Program, held_out: Run | None, searched: Searched | None, inputs: Inputs, supervisor: Supervisor
) -> Run | None:
    """On the test rows. With none, or with no room for them under a cap, the out-of-fold run stands in."""
    supervisor.meter.reserve = Spend()
    evaluator = Evaluator(inputs.lm, supervisor.meter, inputs.recipe.threads, supervisor.progress, inputs.module)
    others = other_lines(program, inputs.lm is not None) if inputs.compare else {}
    if searched and not searched.search.sizes.compare:  # The screen calls no model, so a cap has room for its line.
        others = {name: line for name, line in others.items() if name == SCREEN}
    arguments = program.task.style.writes_calls or ("arguments" in inputs.recipe.steps and inputs.recipe.unlimited)
    if "arguments" in inputs.recipe.steps and not arguments:
        supervisor.notes.append("Under a cap, the test leaves arguments out. `nlt eval` measures them.")
    if (run := evaluator.evaluate(program, inputs.test, others, arguments, CACHE_PRICE) or held_out) is None:
        return None
    return run.but(
        settings=evaluator.settings(program, inputs.test) | inputs.settings,
        validation=held_out.table.headlines()[0, 0].item() if held_out else None,
        training_rows=rows_by_tool(program.task, inputs.train),
        suspects=tuple(suspects(held_out.outcomes if held_out else ())),
    )


def out_of_fold(fitted: Fitted, searched: Searched | None) -> Run | None:
    """The training rows, each answered by a calibration that was fitted without it."""
    table, task = fitted.table.of_user, fitted.program.task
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
    outcomes = [Outcome(**known, **said) for known, said in zip(Outcome.unanswered(rows), answers, strict=True)]
    notes = origin_notes(table.rows)
    if searched and searched.winner is not searched.search.untuned:
        notes.append("These rows also chose the prompt, which flatters it a little. Test rows would not.")
    return run_of(HELD_OUT, fitted.program, fitted.program.thresholds(searched is not None), outcomes, notes)
