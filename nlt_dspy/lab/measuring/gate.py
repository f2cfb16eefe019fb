"""`nlt eval --against`: is a program clearly worse than the one that it would replace?"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nlt_dspy.lab.fitting.comparison import beyond_chance
from nlt_dspy.lab.measuring.outcome import Table, difference_in_words, paired_difference
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.tools.tool import match_names, match_tools

_FALSE_ALARMS = 0.05  # The chance that any tool's recall is said to drop when none did.


class GateResult(NamedTuple):
    figures: dict[str, Any]
    lines: list[str]
    missed: list[str]


class ReleaseGate:
    """A task and its rival's, with their tools matched across renames."""

    def __init__(self, task: Task, rival: Task) -> None:
        self._task, self._rival = task, rival
        self._theirs = match_tools(task.tools, rival.tools)
        self._removed = [tool for tool in rival.tools if tool.name not in self._theirs.values()]

    @property
    def task_for_rows(self) -> Task:
        """Rows may use any name that either program knows."""
        taken = {*self._task.names, *self._task.aliases, *self._task.retired}
        tools = []
        for tool in self._task.tools:
            theirs = self._rival.by_name[self._theirs[tool.name]].all_names if tool.name in self._theirs else ()
            tools.append(tool.but(aliases=(*tool.aliases, *(name for name in theirs if name not in taken))))
        removed = [name for tool in self._removed for name in tool.all_names]
        dropped = [name for name in (*removed, *self._rival.retired) if name not in taken]
        return self._task.but(tools=tuple(tools), retired=(*self._task.retired, *dropped))

    def rows_for_rival(self, rows: Sequence[Row]) -> list[Row]:
        names = self._theirs
        return [
            row.but(tools=_renamed(row.tools, names), offered=row.offered and _renamed(row.offered, names), calls=None)
            for row in rows
        ]

    def judge(self, run: Run, rival: Run, tolerance: float) -> GateResult:
        """On the tools that both have."""
        new = _on_tools(run, {name: name for name in self._theirs})
        old = _on_tools(rival, {theirs: ours for ours, theirs in self._theirs.items()})
        retired = [tool.name for tool in self._removed if match_names(tool.all_names, self._task.retired)]
        gone = [tool.name for tool in self._removed if tool.name not in retired]
        others = {
            "added": [name for name in self._task.names if name not in new.names],
            "retired": retired,
            "gone": gone,
        }
        lines, missed, drops = [], [], recall_drops(new, old, tolerance)
        if paired := paired_difference(new, old, tolerance) if new.names else None:
            difference = difference_in_words(paired)
            lines.append(f"Against {rival.name}, on the {len(new.names)} tools that both have: {difference}.")
            if paired["micro_f1"]["lead"] < 0:
                missed.append(f"it is clearly worse than {rival.name}: {difference}")
        else:
            missed.append(f"it has no tool in common with {rival.name}")
        missed += ["the recall of {tool} fell from {before} of {rows} to {after}".format(**drop) for drop in drops]
        if gone:
            missed.append(f"{rival.name} has tools that are gone and not `retired`: {', '.join(gone)}")
        lines += [f"Not compared, since {kind}: {', '.join(names)}." for kind, names in others.items() if names]
        return GateResult({"against": paired, "not_compared": others, "recall_drops": drops}, lines, missed)


def recall_drops(new: Table, old: Table, tolerance: float) -> list[dict[str, Any]]:
    """A paired test for each tool, between tables of the same rows and tools. Tied rows count once."""
    before, after = old.chosen * new.truth, new.chosen * new.truth
    if not (changed := (before - after).tocoo()).nnz:
        return []
    tied = np.unique([new.outcomes[row].cluster for row in changed.row], return_inverse=True)[1]
    lost = np.zeros((len(new.names), tied.max() + 1))
    np.add.at(lost, (changed.col, tied), changed.data)
    counts = zip(
        new.names, *(marks.sum(axis=0).astype(int).tolist() for marks in (before, after, new.truth)), strict=True
    )
    return [
        {"tool": name, "before": was, "after": now, "rows": rows}
        for name, was, now, rows in compress(counts, beyond_chance(lost, _FALSE_ALARMS))
        if was - now > tolerance * rows
    ]


def _renamed(tools: Sequence[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names[name] for name in tools if name in names)


def _on_tools(run: Run, names: Mapping[str, str]) -> Table:
    """With only these tools, each under the name that is given for it."""
    outcomes = [
        row.but(expected=_renamed(row.expected, names), tools=_renamed(row.tools, names), scores={})
        for row in run.outcomes
    ]
    return Table(outcomes, list(names.values()))
