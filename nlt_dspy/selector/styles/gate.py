"""The question before the choice: is any tool needed at all?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.program.row import Demo
from nlt_dspy.program.task import Style
from nlt_dspy.selector.signature import make_signature
from nlt_dspy.selector.styles.base import Setting, StyleExchange
from nlt_dspy.selector.styles.grid import Grid

ANY_TOOL = Tool(name="Any tool needed", description="the message needs at least one of the tools")
_STYLE = Style(thinking="brief", marker=None)


def gate_signature() -> Any:
    return make_signature([ANY_TOOL], _STYLE, "Decide whether the latest message needs any tool at all.")


class Gate(Grid):
    """A grid of one line, under the real list of tools."""

    def __init__(self, setting: Setting) -> None:
        style = _STYLE.but(listing=setting.task.style.listing, generate=setting.task.style.generate)
        super().__init__(replace(setting, task=setting.task.but(style=style), logprobs=False))
        self.names = [ANY_TOOL.name]

    def form(self) -> str:
        return self.layout("Reply in this form only:", f"{ANY_TOOL.name} – <YES or NO>")

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        return StyleExchange.question(self, conversation, tools)

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        return f"{ANY_TOOL.name} – {'YES' if demo.tools else 'NO'}"
