"""The adapter of each style."""

import dspy

from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.program.task import Style, Task
from nlt_dspy.styles.action import Action
from nlt_dspy.styles.ask import Ask
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.decide import Decide
from nlt_dspy.styles.grid import Grid
from nlt_dspy.styles.json import Json
from nlt_dspy.styles.names import Names
from nlt_dspy.styles.native import Native

ADAPTERS: dict[str, type[StyleAdapter]] = {
    "grid": Grid,
    "ask": Ask,
    "names": Names,
    "decide": Decide,
    "action": Action,
    "json": Json,
    "native": Native,
}


def styled_for(task: Task, lm: dspy.BaseLM | None) -> Task:
    """A model that can only decide gets that style, whatever the task's."""
    if lm is None or capabilities(lm).writes or task.style.kind == "decide":
        return task
    return task.but(style=Style(kind="decide", listing=task.style.listing))
