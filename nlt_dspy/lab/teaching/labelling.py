"""The teacher's labels for messages."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import dspy
import numpy as np

from nlt_dspy.concurrency import blocking
from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.decision import Decider
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import TEACHER, Row
from nlt_dspy.program.task import Style
from nlt_dspy.prompt import styled_for
from nlt_dspy.screen.screen import screen_of
from nlt_dspy.selector import Selector
from nlt_dspy.tools.tool import Tool

_SURE = 0.8


def for_labelling(program: Program, lm: Any) -> Program:
    """With no demos and no thresholds. On a server, `ask` would take a request for each tool."""
    style = Style(kind="ask" if capabilities(lm).follows_plans else "grid")
    return Program(task=styled_for(program.task.but(style=style), lm))


class Labeller:
    """Its methods raise ReplyError where the teacher gives no usable reply."""

    def __init__(self, program: Program, lm: Any) -> None:
        self._program, self._lm, self._selector = program, lm, Selector(for_labelling(program, lm))

    def label(self, row: Row) -> dspy.Example:
        """With a `doubt`, if there is cause for one."""
        task, reading = self._program.task, self._read(row := row.but(tools=(), calls=None, origin=TEACHER))
        scores = np.array([[reading.scores.get(name, np.nan) for name in task.names]])
        chosen = tuple(compress(task.names, Decider(task, None).choose(scores)[0]))
        if reading.basis == "verdict":  # A bare verdict shows no doubt, so the screen gives a second opinion.
            cause, names = "the screen disagrees on", _contradicted(self._screen(row), chosen)
        else:
            cause, names = "unsure of", [name for name, score in reading.scores.items() if 1 - _SURE < score < _SURE]
        example = as_example(row.but(tools=chosen))
        if names:
            example.doubt = f"{cause} {', '.join(names)}"
        return example

    def agrees(self, row: Row) -> bool:
        """Whether the row's labels stand. Doubt is not enough to drop it, or only the easiest rows would be left."""
        if not capabilities(self._lm).follows_plans:
            return not _contradicted(self._read(row).scores, row.tools)
        # Here each question takes time, so another tool is asked about only where the screen suspects it.
        screen = self._screen(row)
        rival = max(screen.keys() - set(row.tools), key=lambda name: (screen[name], name), default=None)
        names = [*row.tools, *([rival] if rival and (screen[rival] >= 0.5 or not row.tools) else [])]
        tools = [tool for tool in self._program.task.tools if tool.name in names]
        return not _contradicted(self._read(row, tools).scores, row.tools)

    def _read(self, row: Row, tools: Sequence[Tool] = ()) -> Any:
        return blocking(self._selector.lm_scores(self._lm, row.conversation, tools or self._shown(row), Usage()))

    def _shown(self, row: Row) -> Sequence[Tool]:
        """In a large catalog, the screen picks the tools."""
        task = self._program.task
        if task.shortlist is None:
            return task.tools
        screen = self._screen(row)
        shown = {*row.tools, *sorted(screen, key=screen.__getitem__)[-task.shortlist :]}
        return [tool for tool in task.tools if tool.name in shown]

    def _screen(self, row: Row) -> dict[str, float]:
        return self._program.decide(screen_of(self._program).judge([row.conversation])[0].scores).scores


def _contradicted(scores: dict[str, float], tools: Sequence[str]) -> list[str]:
    return [name for name, score in scores.items() if abs(score - (name in tools)) > _SURE]
