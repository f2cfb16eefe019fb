"""From selected tools to calls that are ready to run."""

from dataclasses import dataclass
from typing import Any

from nlt_dspy.agent.arguments import Filler
from nlt_dspy.agent.execution import Result
from nlt_dspy.catalog.grounding import Incomplete
from nlt_dspy.catalog.schema import conform
from nlt_dspy.catalog.tool import Call, Tool
from nlt_dspy.concurrency import together
from nlt_dspy.errors import ReplyError
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.program import Program


@dataclass(frozen=True)
class Planner:
    program: Program
    filler: Filler
    lm: Any
    usage: Usage
    system: str = ""  # The system prompt of the gateway's caller.

    async def plan(self, tools: list[Tool], conversation: Conversation, written: Any = None) -> list[Call | Result]:
        """Valid calls, and a result for each that cannot be made. `written` are those of a style that writes calls."""
        found = await together(self._calls_of(tool, conversation, written or ()) for tool in tools)
        return [item for items in found for item in items]

    async def forced(self, tool: Tool, conversation: Conversation) -> Call:
        """For a caller that demands a call, even if a value has to be guessed."""
        return Call(
            *(await self.filler.fill(tool, conversation, self.lm, self.usage, self.program.layout, True, self.system))[
                0
            ]
        )

    async def _calls_of(self, tool: Tool, conversation: Conversation, written: Any) -> list[Call | Result]:
        # A style's own calls were checked against the task's schema, so they serve only if that is the function's.
        same = tool.parameters == self.program.task.by_name[tool.name].parameters
        calls = [call for call in written if call.name == tool.name and same]
        try:
            calls = calls or await self.filler.fill(
                tool, conversation, self.lm, self.usage, self.program.layout, system=self.system
            )
            for call in calls:
                if isinstance(call, Call):  # A schema may demand values without listing any properties.
                    conform(tool.name, call.arguments, tool.parameters)
        except ReplyError as error:
            return [Result(tool.name, {}, "invalid", f"Not done: the request could not be made valid ({error})")]
        return [asking_for(call) if isinstance(call, Incomplete) else call for call in calls]


def asking_for(call: Incomplete) -> Result:
    needed = " and ".join(name.replace("_", " ") for name in call.missing)
    return Result(call.name, {}, "missing", f"Not done yet. Ask the user for the {needed}.")
