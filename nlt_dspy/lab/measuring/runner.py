"""Running a program over labelled rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nlt_dspy.agent.agent import Agent
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import ReplyError
from nlt_dspy.lab.data.splits import clusters
from nlt_dspy.lab.measuring.calls import check_calls
from nlt_dspy.lab.measuring.outcome import Arguments, Outcome, kept_scores
from nlt_dspy.lab.measuring.run import BARE_VERDICTS, Run, origin_notes
from nlt_dspy.lab.measuring.workers import each
from nlt_dspy.lab.spending.meter import CapReached
from nlt_dspy.models.names import NO_MODEL
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.selector.selection import Selection
from nlt_dspy.selector.selector import Selector, warm_up
from nlt_dspy.selector.signature import default_instructions

UNTUNED, COMPILED, SCREEN, BOTH = LINES = "LM untuned", "LM compiled", "Screen alone", "Both"


@dataclass(frozen=True)
class Runner:
    lm: Any  # None for the screen alone.
    threads: int
    subclassed: Selector | None = None  # A user's own kind of Selector, which answers on the main line.

    def run(self, name: str, program: Program, rows: Sequence[Row], arguments: bool = False) -> Run | None:
        """Rows that a cap stopped are left out, and if that is all of them there is no run."""
        lm = None if name == SCREEN else self.lm
        # An outage must stop a measurement, not hand it to the screen.
        task = program.task.but(screen=program.task.screen.but(fallback=False))
        selector = Selector(program.but(task=task), lm=lm or NO_MODEL)
        if self.subclassed and name == main_line(program, self.lm is not None):
            selector = self.subclassed.deepcopy()
            selector.choice.adopt(program.but(task=task))
            selector.choice.lm = lm
        agent = Agent(selector) if arguments and lm else None
        warm_up(selector)  # Loading is no part of a message's latency.
        pairs = list(zip(rows, clusters(rows).tolist(), strict=True))
        found = each(lambda pair: _outcome(selector, agent, *pair), pairs, self.threads if lm else 1)
        if not (outcomes := tuple(filter(None, found))):
            return None
        notes = [f"{name}: a cap stopped it after {len(outcomes)} of {len(rows)} rows."] * (len(outcomes) < len(rows))
        notes += [BARE_VERDICTS] * any(outcome.basis == "verdict" and outcome.source == "lm" for outcome in outcomes)
        # An older program may lack a tool that the rows need, and then misses it.
        lacking = {tool: 1.0 for row in rows for tool in row.tools if tool not in task.by_name}
        thresholds, demands = selector.thresholds | lacking, tuple(task.demands)
        return Run(
            name=name, thresholds=thresholds, outcomes=outcomes, demands=demands, notes=(*notes, *origin_notes(rows))
        )


def main_line(program: Program, has_lm: bool) -> str:
    if not has_lm:
        return SCREEN
    if program.sure is not None or "both" in program.calibration:
        return BOTH
    learned, task = program.steps["select"], program.task
    tuned = program.fitted_for or learned.demos or learned.instructions != default_instructions(task)
    return COMPILED if tuned else UNTUNED


def other_lines(program: Program, has_lm: bool) -> dict[str, Program]:
    """The program with parts taken away. Where a catalog needs a shortlist, the LM's lines keep it."""
    if not has_lm:
        return {}
    screen = program.screen if program.task.shortlist else None
    calibration = {route: fit for route, fit in program.calibration.items() if route == "lm"}
    lines = {SCREEN: program} if program.screen else {}
    lines[COMPILED] = program.but(calibration=calibration, sure=None, screen=screen)
    # With the same `fitted_for`, an unchanged prompt makes the same requests, which are paid for once.
    fitted = program.fitted_for if program.first_style == program.task.style else None
    task = program.task.but(style=program.first_style)
    lines[UNTUNED] = Program(layout=program.layout, task=task, screen=screen).but(fitted_for=fitted)
    return {name: line for name, line in lines.items() if name != main_line(program, has_lm)}


def side_by_side(run: Run) -> list[Run]:
    return sorted([*run.others, run], key=lambda line: LINES.index(line.name) if line.name in LINES else len(LINES))


def _outcome(selector: Selector, agent: Agent | None, row: Row, cluster: int) -> Outcome | None:
    known: dict[str, Any] = row.conversation.inputs | {"expected": row.tools, "cluster": cluster}
    checked, started = agent is not None and row.calls is not None, time.perf_counter()
    try:
        selection = selector(**row.conversation.inputs)
        seconds = time.perf_counter() - started + selection.usage.replayed_seconds
        arguments = _arguments(agent, row, selection) if agent and checked else None
    except CapReached:
        return None
    except ReplyError as error:
        usage = getattr(error, "usage", Usage())
        seconds = time.perf_counter() - started + usage.replayed_seconds
        arguments = Arguments(calls=[], right=0, expected=0, success=False) if checked else None
        return Outcome(**known, error=str(error), usage=usage, seconds=seconds, arguments=arguments)
    reasons = [f"{name}: {reason}" for name, reason in selection.reasons.items()]
    return Outcome(
        **known,
        tools=tuple(selection.tools),
        scores=kept_scores(selection.scores.items()),
        source=selection.source,
        basis=selection.basis,
        thinking="\n".join(filter(None, [selection.thinking, *reasons])),
        usage=selection.usage,
        seconds=seconds,
        arguments=arguments,
    )


def _arguments(agent: Agent, row: Row, selection: Selection) -> Arguments:
    usage, started = Usage(), time.perf_counter()
    program = agent.selector.choice.adopted
    planner, tools = Planner(program, agent.arguments, agent.get_lm(), usage), program.task.by_name
    made = blocking(planner.plan([tools[name] for name in selection.tools], row.conversation, selection.calls))
    checked = check_calls(program.task, row, selection.tools, made)
    return checked.but(usage=usage, seconds=time.perf_counter() - started + usage.replayed_seconds)
