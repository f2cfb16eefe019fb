"""Evaluating a selector or an agent."""

from collections.abc import Sequence
from typing import Any

from nlt_dspy.agent.agent import Agent
from nlt_dspy.errors import InputError
from nlt_dspy.lab.measuring.narrowing import narrowing_figures
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.measuring.runner import Runner, main_line, other_lines
from nlt_dspy.lab.measuring.workers import threads_for
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.meter import Meter, outages_as_errors
from nlt_dspy.models.names import NO_MODEL
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.selector.selector import Selector
from nlt_dspy.settings import digest


def selector_of(program: Any) -> Selector:
    selector = program.selector if isinstance(program, Agent) else program
    if not isinstance(selector, Selector):
        raise InputError(f"{program!r:.60} is no Selector or Agent. Open one with nlt_dspy.load(PATH).")
    return selector


def subclassed(module: Selector | Agent) -> Selector | None:
    return None if type(selector := selector_of(module)).forward is Selector.forward else selector


def measure(module: Selector | Agent, rows: Sequence[Row], compare: bool, threads: int | None, shown: bool) -> Run:
    """With `compare`, the program's parts answer the same rows too."""
    program, lm, meter = module.program, selector_of(module).get_lm(), Meter()
    runner = Runner(lm and meter.wrap(lm), threads_for(lm, threads, timed=True), subclassed(module))
    with Progress(shown) as progress, outages_as_errors():
        meter.after_call = progress.step
        progress.expect(len(rows) * (1 + compare))
        run = all_lines(runner, program, other_lines(program, lm is not None) if compare else {}, rows, progress)
    assert run is not None  # Only a cap leaves no run.
    seen = {demo.key for learned in program.steps.values() for demo in learned.demos} & {row.key for row in rows}
    notes = [f"{len(seen)} of these messages are the program's own demos, so the figures flatter it."] * bool(seen)
    if program.provenance.get("fitted_on") == digest(sorted(row.key for row in rows)):
        notes = ["The program was fitted on these very rows, so the figures flatter it."]
    if program.screen:
        run = run.but(narrowing=narrowing_figures(selector_of(module).choice.adopted, rows))
        counts = dict(zip(program.screen.tools, program.screen.rows, strict=True))
        run = run.but(training_rows={name: counts.get(scored, 0) for name, scored in program.scored_names.items()})
    return run.but(
        settings=described(program, lm.model if lm else NO_MODEL, rows), notes=(*run.notes, *notes, *run.demand_notes)
    )


def all_lines(
    runner: Runner,
    program: Program,
    others: dict[str, Program],
    rows: Sequence[Row],
    progress: Progress,
    arguments: bool = True,
) -> Run | None:
    name = main_line(program, runner.lm is not None)
    progress.stage(f"Testing: {name}")
    if (run := runner.run(name, program, rows, arguments)) is None:
        return None
    lines = []
    for other, variant in others.items():
        progress.stage(f"Testing: {other}")
        # A line that a cap cut short is not comparable.
        if (line := runner.run(other, variant, rows)) and len(line.outcomes) == len(rows):
            lines.append(line)
    return run.but(others=tuple(lines))


def described(program: Program, model: str, rows: Sequence[Row]) -> dict[str, Any]:
    task = program.task
    style = {f"style.{key}": value for key, value in task.style.model_dump().items()}
    return {"task": task.name, "model": model, "tools": len(task.tools), "test_hash": digest(rows), **style}
