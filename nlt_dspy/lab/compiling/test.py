"""The last stage: figures from rows that chose nothing."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.conversation.turns import write_turns
from nlt_dspy.lab.compiling.calibrate import Fitted
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.data.scores import DecisionTable
from nlt_dspy.lab.measuring.evaluation import SCREEN, Runner, all_lines, other_lines
from nlt_dspy.lab.measuring.outcome import Outcome, kept_scores
from nlt_dspy.lab.measuring.run import Run, origin_notes
from nlt_dspy.lab.measuring.scorer import Scored
from nlt_dspy.lab.progress import Progress
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import BUILT_IN

HELD_OUT = "Out of fold"


def test(program: Program, inputs: Inputs, runner: Runner, progress: Progress, compare: bool) -> Run | None:
    """None without test rows, or if a cap left room for none."""
    rows, free = inputs.test, program.task.style.writes_calls
    if not rows:
        return None
    wanted = "arguments" in inputs.recipe.steps and not free
    filling = wanted and inputs.recipe.unlimited
    progress.expect(len(rows) * (1 + compare) + filling * sum(bool(row.calls) for row in rows))
    lines = other_lines(program, runner.lm is not None) if inputs.compare else {}
    # The screen calls no model, so a cap always has room for its line.
    others = {name: line for name, line in lines.items() if compare or name == SCREEN}
    run = all_lines(runner, program, others, rows, progress, free or filling)
    left_out = ["Under a cap, the test leaves arguments out. `nlt eval` measures them."] * (wanted and not filling)
    return run and run.but(notes=(*run.notes, *left_out))


def out_of_fold(fitted: Fitted, scored: Scored | None, fold_winners: Sequence[DecisionTable]) -> Run | None:
    """The training rows, each answered by a prompt and a calibration that were chosen without it."""
    table, task = fitted.table.of_user, fitted.program.task
    for other in fold_winners:
        table = table.replaced(np.array([row in other for row in table.rows], bool), other)
    failed = [
        Outcome(message=row.message, expected=row.tools, error=scored.errors[row.id])
        for row in (scored.table.rows if scored else ())
        if scored and row.id in scored.errors and row.origin != BUILT_IN
    ]
    answered = [
        Outcome(
            message=row.message,
            history=write_turns(row.history),
            expected=row.tools,
            tools=tuple(task.names[index] for index in np.flatnonzero(chosen)),
            scores=kept_scores(zip(task.names, scores.tolist(), strict=True)),
            unknown=len(row.unknown_among(task.names)),
            cluster=cluster,
            reviewed=row.reviewed,
        )
        for row, scores, chosen, cluster in zip(
            table.rows, table.judged, table.chosen, table.clusters.tolist(), strict=True
        )
    ]
    if not (outcomes := (*failed, *answered)):
        return None
    thresholds = fitted.program.thresholds(scored is not None)
    return Run(
        name=HELD_OUT,
        thresholds=thresholds,
        outcomes=outcomes,
        demands=tuple(task.demands),
        notes=tuple(origin_notes(table.rows)),
    )
