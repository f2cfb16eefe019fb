"""What a program records of its compile, and keeping what it learned from apart from a later test."""

from importlib.metadata import version
from typing import Any

from nlt_dspy.lab.compiling.calibrate import Fitted
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.search import Searched
from nlt_dspy.lab.data.corrections import message_marks
from nlt_dspy.lab.fitting.demands import promise
from nlt_dspy.lab.measuring.outcome import HEADLINES
from nlt_dspy.lab.measuring.run import HELD_OUT, Run
from nlt_dspy.lab.optimizers.demos import is_reworded
from nlt_dspy.lm.models import NO_MODEL, has_api_base
from nlt_dspy.predictors import ToolPredictor
from nlt_dspy.program.program import FittedFor, Program
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.settings import digest


def stamp(program: Program, searched: Searched | None, inputs: Inputs) -> Program:
    """With what its thresholds were fitted for, so that a change is noticed when it is loaded."""
    model, style = inputs.lm.model if inputs.lm else NO_MODEL, inputs.program.first_style
    program = program.redacted()  # A teacher may make up a card number, and the hash must be of what is saved.
    program = program.but(task=program.task.but(model=model, needs_api_base=has_api_base(inputs.lm)))
    finds_demos = program.steps["select"].nearest
    fitted_for = FittedFor(
        model=model,
        prompt=ToolPredictor(program).prompt_hash,
        basis=searched.scored.basis if searched else None,
        tools={tool.name: tool.wording for tool in program.task.tools},
        demands={demand.subject: demand.setting for demand in program.task.demands},
        routes=tuple(program.calibration),
        embedder=open_encoder(program.task.screen.embedder).fingerprint if finds_demos else None,
    )
    return program.but(fitted_for=fitted_for, provenance={"first_style": style.kind, "first_scale": style.scale})


def provenance(run: Run | None, fitted: Fitted | None, searched: Searched | None, inputs: Inputs) -> dict[str, Any]:
    record = inputs.settings | {"versions": {name: version(name) for name in ("nlt-dspy", "dspy", "scikit-learn")}}
    if run:
        figures = {name: round(run.metrics[name], 4) for name in (*HEADLINES, "rows")}
        record["out_of_fold" if run.name == HELD_OUT else "test"] = figures
        if run.missed_demands:
            record["missed_demands"] = run.missed_demands
    if searched and is_reworded(searched.search, searched.winner):
        # An earlier wording may have been kept, with rows behind it that this compile was not given.
        earlier = _worded_from(inputs.previous or inputs.program) - {row.key for row in [*inputs.rows, *inputs.test]}
        record["worded_from"] = " ".join(sorted(earlier | {row.key for row in searched.winner.used}))
    if fitted:
        record["fitted_on"] = digest(sorted(row.key for row in inputs.final_rows))
        record["learned_from"] = message_marks(inputs.final_rows)
        if demands := inputs.program.task.demands:
            record["promises"] = {d.tool or d.key: promise(d, fitted.table.of_user).model_dump() for d in demands}
    return record


def without_test_rows(program: Program, inputs: Inputs, notes: list[str]) -> Program:
    """The test rows may have been drawn afresh since an earlier compile chose its demos and its wording."""
    barred = {row.key for row in [*inputs.test, *inputs.rows]} - {row.key for row in inputs.train}
    for name, learned in program.steps.items():
        kept = tuple(demo for demo in learned.demos if demo.key not in barred)
        if name.replace("gate", "select") in inputs.recipe.steps:
            program = program.with_step(name, learned.but(demos=kept))
        elif len(kept) < len(learned.demos):
            notes.append(f"Some test rows are demos of the {name} step, so the figures flatter it.")
    if "select" in inputs.recipe.steps and barred & _worded_from(program):
        notes.append("The earlier wording was learned from rows that are now in the test, so it is dropped.")
        program = program.but(descriptions={}).with_step("select", program.steps["select"].but(instructions=None))
    if not inputs.tunes_selection and program.fitted_for and inputs.refit:
        notes.append("The program was fitted earlier, perhaps on these test rows, which would flatter it.")
    return program


def _worded_from(program: Program) -> set[str]:
    return set(program.provenance.get("worded_from", "").split())
