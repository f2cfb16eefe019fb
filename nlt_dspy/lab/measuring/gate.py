"""`nlt eval --against`: is a program clearly worse than the one that it would replace?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nlt_dspy.lab.fitting.comparison import beyond_chance
from nlt_dspy.lab.measuring.outcome import Outcome, Table, difference_in_words, leads, paired_difference
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.tools.tool import match_names, match_tools

_FALSE_ALARMS = 0.05  # The chance that any tool's recall is said to drop when none did.


class RecallDrop(NamedTuple):
    tool: str
    before: int
    after: int
    rows: int

    def __str__(self) -> str:
        return f"the recall of {self.tool} fell from {self.before} of {self.rows} to {self.after}"


class GateResult(NamedTuple):
    figures: dict[str, Any]
    lines: list[str]
    missed: list[str]


class ReleaseGate:
    """A task and its rival's, with their tools matched across renames."""

    def __init__(self, task: Task, rival: Task) -> None:
        self._task, self._rival = task, rival
        self._theirs = match_tools(task.tools, rival.tools)
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._added = [name for name in task.names if name not in self._theirs]
        removed = [tool for tool in rival.tools if tool.name not in self._ours]
        self._retired = [tool.name for tool in removed if match_names(tool.all_names, task.retired)]
        self._gone = [tool.name for tool in removed if tool.name not in self._retired]

    @property
    def task_for_rows(self) -> Task:
        """Rows may use any name that either program knows."""
        taken = {*self._task.names, *self._task.aliases, *self._task.retired}
        tools = []
        for tool in self._task.tools:
            theirs = self._rival.by_name[self._theirs[tool.name]].all_names if tool.name in self._theirs else ()
            tools.append(tool.but(aliases=(*tool.aliases, *(name for name in theirs if name not in taken))))
        removed = [name for tool in self._rival.tools if tool.name not in self._ours for name in tool.all_names]
        dropped = [name for name in (*removed, *self._rival.retired) if name not in taken]
        return self._task.but(tools=tuple(tools), retired=(*self._task.retired, *dropped))

    def rows_for_rival(self, rows: Sequence[Row]) -> list[Row]:
        names = self._theirs
        return [
            row.but(tools=_renamed(row.tools, names), offered=row.offered and _renamed(row.offered, names), calls=None)
            for row in rows
        ]

    def in_our_names(self, rival: Run) -> Run:
        names = {name: self._ours.get(name, name) for name in rival.thresholds}
        outcomes = tuple(_on_tools(outcome, names) for outcome in rival.outcomes)
        thresholds = {names[name]: threshold for name, threshold in rival.thresholds.items()}
        demands = tuple(demand.but(tool=demand.tool and names[demand.tool]) for demand in rival.demands)
        return rival.but(outcomes=outcomes, thresholds=thresholds, demands=demands, training_rows={})

    def judge(self, run: Run, rival: Run, tolerance: float) -> GateResult:
        """`rival` is in our names."""
        shared = {name: name for name in self._task.names if name in self._theirs}
        ours, theirs = ([_on_tools(outcome, shared) for outcome in side.outcomes] for side in (run, rival))
        new, old = Table(ours, list(shared)), Table(theirs, list(shared))
        paired = paired_difference(new, old) if shared else None
        drops = recall_drops(ours, theirs, tolerance)
        lines, missed = [], []
        if paired:
            difference = difference_in_words(paired)
            lines.append(f"Against {rival.name}, on the {len(shared)} tools that both have: {difference}.")
            if leads(old, new, tolerance):
                missed.append(f"it is clearly worse than {rival.name}: {difference}")
        else:
            missed.append(f"it has no tool in common with {rival.name}")
        missed += map(str, drops)
        if self._gone:
            missed.append(f"{rival.name} has tools that are gone and not `retired`: {', '.join(self._gone)}")
        others = {"added": self._added, "retired": self._retired, "gone": self._gone}
        lines += [f"Not compared, since {kind}: {', '.join(names)}." for kind, names in others.items() if names]
        figures = {"against": paired, "not_compared": others, "recall_drops": [drop._asdict() for drop in drops]}
        return GateResult(figures, lines, missed)


def recall_drops(ours: Sequence[Outcome], theirs: Sequence[Outcome], tolerance: float) -> list[RecallDrop]:
    """A paired test for each tool, on the rows that only one program got. Tied rows count once."""
    rival = {outcome.key: outcome for outcome in theirs}
    rows, before, after, lost = Counter[str](), Counter[str](), Counter[str](), Counter[tuple[str, int]]()
    for outcome in (outcome for outcome in ours if outcome.key in rival):
        for name in outcome.expected:
            was_found, is_found = name in rival[outcome.key].tools, name in outcome.tools
            rows[name] += 1
            before[name] += was_found
            after[name] += is_found
            if was_found != is_found:
                lost[name, outcome.cluster] += was_found - is_found
    if not lost:
        return []
    names, tied = (sorted(set(side)) for side in zip(*lost, strict=True))
    clear = beyond_chance(np.array([[lost[name, cluster] for cluster in tied] for name in names]), _FALSE_ALARMS)
    drops = (RecallDrop(name, before[name], after[name], rows[name]) for name in compress(names, clear))
    return [drop for drop in drops if (drop.before - drop.after) / drop.rows > tolerance]


def _renamed(tools: Sequence[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names[name] for name in tools if name in names)


def _on_tools(outcome: Outcome, names: Mapping[str, str]) -> Outcome:
    """With only these tools, each under the name that is given for it."""
    scores = {names[name]: score for name, score in outcome.scores.items() if name in names}
    return outcome.but(expected=_renamed(outcome.expected, names), tools=_renamed(outcome.tools, names), scores=scores)
