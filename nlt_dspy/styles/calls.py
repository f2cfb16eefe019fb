"""What the styles share in which the model writes whole calls."""

from collections.abc import Sequence

from nlt_dspy.errors import InvalidCallError
from nlt_dspy.lm.adapter import Fields
from nlt_dspy.program.privacy import grounded
from nlt_dspy.program.row import Demo
from nlt_dspy.signatures import Calls
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.tools.tool import Call, NameIndex, Tool

UNKNOWN_VALUES = "Take values from the conversation. For a required value that it does not hold, write null."


class CallStyle(StyleAdapter):
    def calls_of(self, demo: Demo) -> list[Call] | None:
        """None where the row names tools that take arguments but gives no calls."""
        if demo.calls is not None and {call.name for call in demo.calls} == set(demo.tools):
            return list(demo.calls)
        bare = not any(self.task.by_name[name].properties for name in demo.tools)
        return [Call(name, {}) for name in demo.tools] if bare else None

    def call_fields(self, made: Sequence[Call], thinking: str) -> Fields:
        """`made` has the tools' names as the model wrote them."""
        tools = ToolIndex(self.tools)
        written = [(tools[name], arguments) for name, arguments in made]
        for tool, arguments in written:
            if absent := [name for name in tool.required if name not in tool.completed(arguments)]:
                raise InvalidCallError(f"{tool.name}: {', '.join(absent)} is required (write null if it is unknown)")
        calls = [grounded(tool, arguments, self.conversation, self.demos) for tool, arguments in written]
        called = {call.name for call in calls}
        scores = {name: float(name in called) for name in self.names}
        return self.fields(scores, "verdict", thinking) | {"calls": Calls(calls)}


class ToolIndex:
    """Tools by the names that a model may write for them."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._names = NameIndex(self._tools)

    def get(self, name: str) -> Tool | None:
        return self._tools.get(self._names.get(name) or "")

    def __getitem__(self, name: str) -> Tool:
        if (tool := self.get(name)) is None:
            raise InvalidCallError(f"there is no tool called {name[:80].strip()!r}")
        return tool
