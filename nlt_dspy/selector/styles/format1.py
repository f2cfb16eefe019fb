"""The grid as a program of format 1 asks and scores it, since its thresholds were fitted on that."""

from collections.abc import Sequence

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.models.local.plan import Plan
from nlt_dspy.selector.styles.base import StyleExchange
from nlt_dspy.selector.styles.grid import Grid


class Format1Grid(Grid):
    """The form has one line, and each line is scored as if it came first."""

    def form(self) -> str:
        line = self.blank_line("<tool name>")
        return self.layout("Reply in this form only, with one line for every tool:", line, *self.marker())

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        return StyleExchange.question(self, conversation, tools)

    def plan(self) -> Plan:
        return {**super().plan(), "in_turn": False}
