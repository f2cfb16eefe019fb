"""What a program records of its compile, what changed in it, and keeping its rows apart from a later test."""

import difflib
from importlib.metadata import version
from typing import Any

from nlt_dspy.lab.compiling.calibrate import Fitted
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.data.corrections import message_marks
from nlt_dspy.lab.fitting.demands import promise
from nlt_dspy.lab.measuring.outcome import HEADLINES
from nlt_dspy.lab.measuring.run import HELD_OUT, Run
from nlt_dspy.lab.optimizers.candidates import PromptSearch
from nlt_dspy.lm.models import NO_MODEL, has_api_base
from nlt_dspy.program.program import FittedFor, Learned, Program
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.settings import digest
from nlt_dspy.tool_predictor import ToolPredictor

_DEMOS_LISTED = 40


def stamp(program: Program, search: PromptSearch | None, inputs: Inputs) -> Program:
    """With what its thresholds were fitted for, so that a change is noticed when it is loaded."""
    model, style = inputs.lm.model if inputs.lm else NO_MODEL, inputs.program.first_style
    program = program.redacted()  # A teacher may make up a card number, and the hash must be of what is saved.
    program = program.but(task=program.task.but(model=model, needs_api_base=has_api_base(inputs.lm)))
    finds_demos = program.steps["select"].nearest
    fitted_for = FittedFor(
        model=model,
        prompt=ToolPredictor(program).prompt.hash,
        basis=search.scored.basis if search else None,
        tools={tool.name: tool.wording for tool in program.task.tools},
        demands={demand.subject: demand.setting for demand in program.task.demands},
        routes=tuple(program.calibration),
        embedder=open_encoder(program.task.screen.embedder).fingerprint if finds_demos else None,
    )
    return program.but(fitted_for=fitted_for, provenance={"first_style": style.kind, "first_scale": style.scale})


def provenance(run: Run | None, fitted: Fitted | None, search: PromptSearch | None, inputs: Inputs) -> dict[str, Any]:
    record = inputs.settings | {"versions": {name: version(name) for name in ("nlt-dspy", "dspy", "scikit-learn")}}
    if run:
        figures = {name: round(run.metrics[name], 4) for name in (*HEADLINES, "rows")}
        record["out_of_fold" if run.name == HELD_OUT else "test"] = figures
        if run.missed_demands:
            record["missed_demands"] = run.missed_demands
    if search and search.is_reworded(search.winner):
        # An earlier wording may have been kept, with rows behind it that this compile was not given.
        earlier = _worded_from(inputs.previous or inputs.program) - {row.key for row in [*inputs.rows, *inputs.test]}
        record["worded_from"] = " ".join(sorted(earlier | {row.key for row in search.winner.used}))
    if fitted:
        record["fitted_on"] = digest(sorted(row.key for row in inputs.final_rows))
        record["learned_from"] = message_marks(inputs.final_rows)
        if demands := inputs.program.task.demands:
            record["promises"] = {d.tool or d.key: promise(d, fitted.table.of_user).model_dump() for d in demands}
    return record


def changes(before: Program, after: Program) -> list[str]:
    """Lines that begin with - or +."""
    lines = difflib.unified_diff(_told(before, after), _told(after, before), n=0, lineterm="")
    return [f"{line[0]} {line[1:]}" for line in list(lines)[2:] if not line.startswith("@@")]


def _told(program: Program, other: Program) -> list[str]:
    task, style = program.scored.tuned, program.task.style
    lines = [] if task.model in (None, NO_MODEL) else [f"language model: {task.model}"]
    lines.append(f"style: {style.kind}" if style.scale == "yes_no" else f"style: {style.kind}, {style.scale}")
    lines += [f"{tool.name}: {' '.join(tool.description.split())}" for tool in task.tools]
    for step, learned in sorted(program.steps.items()):
        prefix = "" if step == "select" else f"{step} "
        if step in other.steps:
            lines += [f"{prefix}instructions: {line}" for line in (learned.instructions or "").splitlines() if line]
        if step != "arguments":
            lines += [prefix + line for line in _demos(learned)]
        elif learned.demos:  # There are many, and a request sees only the nearest few.
            lines.append(f"arguments: demos from {len(learned.demos)} rows' calls")
    parts = {
        "screen: shortlists tools" if task.shortlist else "screen: scores every tool": program.screen,
        "screen: its embedder is tuned": program.screen and program.screen.tuned,
        "screen: its scores are combined with the language model's": "both" in program.calibration,
        "screen: answers alone where it is sure": program.sure is not None,
        "scores and thresholds: calibrated": program.calibration,
    }
    return lines + [line for line, is_there in parts.items() if is_there]


def _demos(learned: Learned) -> list[str]:
    if learned.nearest:
        return [f"demos: the {learned.nearest} nearest of {len(learned.demos)} rows, chosen for each message"]
    pairs = ((demo.message, demo.text or ", ".join(demo.tools) or "no tool") for demo in learned.demos[:_DEMOS_LISTED])
    return ["demo: {:.60} -> {:.60}".format(*(" ".join(text.split()) for text in pair)) for pair in pairs]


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
