"""Evaluating a selector or an agent."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dspy
import numpy as np

from nlt_dspy.agent.agent import Agent
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import InputError, ReplyError
from nlt_dspy.lab.measuring.bill import simulated_bill
from nlt_dspy.lab.measuring.modules import own_module, program_of, select_with, selector_of
from nlt_dspy.lab.measuring.outcome import Arguments, Outcome, check_calls
from nlt_dspy.lab.measuring.run import BARE_VERDICTS, Run, origin_notes
from nlt_dspy.lab.measuring.workers import attempt, each, threads_for
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.meter import CapReached, Meter, outages_as_errors
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.screen.narrowing import narrower_of
from nlt_dspy.selection import Selection
from nlt_dspy.selector import Selector, warm_up
from nlt_dspy.settings import digest
from nlt_dspy.signatures import default_instructions

UNTUNED, COMPILED, SCREEN, BOTH = LINES = "LM untuned", "LM compiled", "Screen alone", "Both"


def measure(
    module: dspy.Module,
    rows: Sequence[Row],
    compare: bool,
    threads: int | None,
    shown: bool,
    cache_price: float | None = None,
    narrowing: bool = True,
) -> Run:
    """With `compare`, the program's parts answer the same rows too. `narrowing` takes a second pass of the screen."""
    program, lm, meter = program_of(module), selector_of(module).get_lm(), Meter()
    others = other_lines(program) if compare and lm else {}
    with Progress(shown) as progress, outages_as_errors():
        meter.after_call = progress.step
        evaluator = Evaluator(lm, meter, threads, progress, own_module(module))
        run = evaluator.evaluate(program, rows, others, arguments=True, cache_price=cache_price)
    assert run is not None  # Only a cap leaves no run.
    seen = {demo.key for learned in program.steps.values() for demo in learned.demos} & {row.key for row in rows}
    notes = [f"{len(seen)} of these messages are the program's own demos, so the figures flatter it."] if seen else []
    if program.provenance.get("fitted_on") == digest(sorted(row.key for row in rows)):
        notes = ["The program was fitted on these very rows, so the figures flatter it."]
    if program.screen:
        counts = dict(zip(program.screen.tools, program.screen.rows, strict=True))
        training_rows = dict.fromkeys(program.task.names, 0) | program.scored.by_name(counts)
        run = run.but(narrowing=narrowing_figures(program, rows) if narrowing else {}, training_rows=training_rows)
    return run.but(notes=(*run.notes, *notes))


def asks_for_narrowing(task: Task) -> bool:
    """Whether the user has shown an interest in top-N narrowing. Others are not told of it."""
    return task.narrow_recall != Task.model_fields["narrow_recall"].default


def rows_by_tool(task: Task, rows: Sequence[Row]) -> dict[str, int]:
    counts = Counter(name for row in rows for name in row.tools)
    return {name: counts[name] for name in task.names}


class Evaluator:
    """Runs a program on labelled rows, for an eval, a compile's test and a sweep's trial."""

    def __init__(
        self,
        lm: dspy.BaseLM | None,
        meter: Meter,
        threads: int | None,
        progress: Progress,
        module: dspy.Module | None = None,
    ) -> None:
        """`module` is a user's own, which answers on the main line."""
        self._lm, self._threads = lm and meter.wrap(lm), threads_for(lm, threads, timed=True)
        self._progress, self._module = progress, module

    def evaluate(
        self,
        program: Program,
        rows: Sequence[Row],
        others: dict[str, Program],
        arguments: bool,
        cache_price: float | None = None,
    ) -> Run | None:
        """Rows that a cap stopped are left out, and if that is all of them there is no run."""
        self._progress.expect(len(rows) * (1 + len(others)))
        name = main_line(program) if self._lm else SCREEN
        if not rows or (run := self._line(name, program, rows, arguments, self._module)) is None:
            return None
        lines = (self._line(other, variant, rows) for other, variant in others.items())
        return run.but(
            others=tuple(line for line in lines if line and len(line.outcomes) == len(rows)),
            bill=None if cache_price is None else simulated_bill(program, rows, cache_price),
            settings=self.settings(program, rows),
        )

    def settings(self, program: Program, rows: Sequence[Row]) -> dict[str, Any]:
        task, model = program.task, self._lm.model if self._lm else NO_MODEL
        style = {f"style.{key}": value for key, value in task.style.model_dump().items()}
        return {"task": task.name, "model": model, "tools": len(task.tools), "test_hash": digest(rows), **style}

    def _line(
        self, name: str, program: Program, rows: Sequence[Row], arguments: bool = False, module: Any = None
    ) -> Run | None:
        self._progress.stage(f"Testing: {name}")
        lm = None if name == SCREEN else self._lm
        # An outage must stop a measurement, not hand it to the screen.
        program = program.but(task=program.task.but(screen=program.task.screen.but(fallback=False)))
        selector = Selector(program, lm=lm or NO_MODEL)
        select: Callable[..., Selection] = selector
        if module is not None:
            module = module.deepcopy()
            selector, select = selector_of(module), partial(select_with, module)
            selector.adopt(program)
            selector.set_lm(lm)
        agent = Agent(selector) if arguments and lm else None
        warm_up(selector)  # Loading is no part of a message's latency.
        pairs = list(zip(rows, Outcome.unanswered(rows), strict=True))
        found = each(lambda pair: _outcome(select, agent, *pair), pairs, self._threads if lm else 1)
        if not (outcomes := list(filter(None, found))):
            return None
        notes = origin_notes(rows)
        if len(outcomes) < len(rows):
            notes.append(f"{name}: a cap stopped it after {len(outcomes)} of {len(rows)} rows.")
        if any(outcome.is_bare_verdict for outcome in outcomes):
            notes.append(BARE_VERDICTS)
        return run_of(name, program, selector.thresholds, outcomes, notes)


def run_of(name: str, program: Program, thresholds: dict[str, float], outcomes: list[Outcome], notes: list[str]) -> Run:
    blank = tuple(tool.name for tool in program.task.tools if not tool.description.strip())
    demands = tuple(program.task.demands)
    run = Run(name=name, thresholds=thresholds, outcomes=tuple(outcomes), demands=demands, undescribed=blank)
    return run.but(notes=(*notes, *run.demand_notes))


def main_line(program: Program) -> str:
    """Of a program that is run with a language model."""
    if program.sure is not None or "both" in program.calibration:
        return BOTH
    learned, task = program.steps.get("select", Learned()), program.task
    tuned = program.fitted_for or learned.demos or learned.instructions not in (None, default_instructions(task))
    return COMPILED if tuned else UNTUNED


def other_lines(program: Program) -> dict[str, Program]:
    """The program with parts taken away. Where a catalog needs a shortlist, the LM's lines keep it."""
    screen = program.screen if program.task.shortlist else None
    calibration = {route: fit for route, fit in program.calibration.items() if route == "lm"}
    lines = {SCREEN: program} if program.screen else {}
    lines[COMPILED] = program.but(calibration=calibration, sure=None, screen=screen)
    # With the same `fitted_for`, an unchanged prompt makes the same requests, which are paid for once.
    fitted = program.fitted_for if program.first_style == program.task.style else None
    task = program.task.but(style=program.first_style)
    lines[UNTUNED] = Program(task=task, screen=screen).but(fitted_for=fitted)
    return {name: line for name, line in lines.items() if name != main_line(program)}


def side_by_side(run: Run) -> list[Run]:
    return sorted([*run.others, run], key=lambda line: LINES.index(line.name) if line.name in LINES else len(LINES))


def _outcome(select: Callable[..., Selection], agent: Agent | None, row: Row, known: dict[str, Any]) -> Outcome | None:
    """None if a cap stopped it."""

    def ask(row: Row, usage: Usage) -> Selection:
        usage.add((selection := select(**row.conversation.inputs)).usage)
        return selection

    try:
        selection, usage, seconds = attempt(ask, row)
        arguments = _arguments(agent, row, selection) if agent and row.calls is not None else None
    except CapReached:
        return None
    known = known | {"usage": usage, "seconds": seconds, "arguments": arguments}
    if isinstance(selection, ReplyError):
        return Outcome(**known, error=str(selection))
    reasons = [f"{name}: {reason}" for name, reason in selection.reasons.items()]
    return Outcome(
        **known,
        **Outcome.answer(row, selection.tools, selection.scores),
        source=selection.source,
        basis=selection.basis,
        thinking="\n".join(filter(None, [selection.thinking, *reasons])),
    )


def _arguments(agent: Agent, row: Row, selection: Selection | ReplyError) -> Arguments:
    program, failed = agent.selector.program, Arguments(calls=[], right=0, expected=0, success=False)
    if isinstance(selection, ReplyError):
        return failed

    def fill(row: Row, usage: Usage) -> Arguments:
        planner = Planner(program, agent.arguments, agent.get_lm(), usage)
        tools = [program.task.by_name[name] for name in selection.tools]
        made = blocking(planner.plan(tools, row.conversation, selection.calls))
        return check_calls(program.task, row, selection.tools, made)

    checked, usage, seconds = attempt(fill, row)
    return (failed if isinstance(checked, ReplyError) else checked).but(usage=usage, seconds=seconds)


def narrowing_figures(program: Program, rows: Sequence[Row]) -> dict[str, float]:
    """The share of needed tools that are kept, the mean number kept, and the share of the tools' text that is saved."""
    tools = [tool.model_dump(include={"name", "description", "parameters"}) for tool in program.task.tools]
    sizes, kept = np.array([len(json.dumps(tool)) for tool in tools]), []
    for row in rows:
        try:
            kept.append(narrower_of(program).kept(tools, row.conversation.turns, None))
        except InputError:  # The gateway would send such a request on whole.
            kept.append(list(range(len(tools))))
    hits = sum(tools[index]["name"] in row.tools for row, sent in zip(rows, kept, strict=True) for index in sent)
    needed = sum(len(row.tools) for row in rows)
    return {
        "recall": hits / needed if needed else 1.0,
        "tools": float(np.mean(list(map(len, kept)))),
        "saved": float(1 - np.mean([sizes[sent].sum() for sent in kept]) / sizes.sum()),
    }
