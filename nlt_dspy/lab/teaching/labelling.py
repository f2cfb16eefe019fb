"""The teacher's labels for messages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import ReplyError
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.decision import Decider
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Style
from nlt_dspy.selector.choice import Choice
from nlt_dspy.selector.reading import read
from nlt_dspy.selector.screen.screen import screen_of

_SURE = 0.8


class Label(NamedTuple):
    tools: tuple[str, ...]
    doubt: str = ""


class Labeller:
    """Asks with no demos and no thresholds. In a large catalog, the screen picks the tools to ask about."""

    def __init__(self, program: Program, style: Style, lm: Any) -> None:
        self._program, self._lm = program, lm
        self._choice = Choice(Program(task=program.task.but(style=style)))

    def label(self, row: Row) -> Label | None:
        """None if the teacher gave no usable reply."""
        task = self._program.task
        screen = self._screen(row) if task.shortlist else None
        shown = (
            task.names
            if screen is None
            else {*row.tools, *sorted(screen, key=screen.__getitem__)[-(task.shortlist or 0) :]}
        )
        tools = [tool for tool in task.tools if tool.name in shown]
        try:
            reading = blocking(read(self._choice, self._lm, row.conversation, tools, Usage()))
        except ReplyError:
            return None
        scores = np.array([[reading.scores.get(name, np.nan) for name in task.names]])
        chosen = [name for name, yes in zip(task.names, Decider(task, None).choose(scores)[0], strict=True) if yes]
        if row.by_model:
            return Label(tuple(chosen))
        if reading.basis != "verdict":
            unsure = [name for name, score in reading.scores.items() if 1 - _SURE < score < _SURE]
            return Label(tuple(chosen), _doubt("unsure of", unsure))
        # A bare verdict shows no doubt, so the screen gives a second opinion.
        differing = [
            name for name, score in (screen or self._screen(row)).items() if abs(score - (name in chosen)) > _SURE
        ]
        return Label(tuple(chosen), _doubt("the screen disagrees on", differing))

    def _screen(self, row: Row) -> dict[str, float]:
        return self._program.decide_by_screen(screen_of(self._program).scores(row.conversation)).scores


def _doubt(cause: str, names: Sequence[str]) -> str:
    return f"{cause} {', '.join(names)}" if names else ""
