"""From selected tools to calls that are ready to run."""

import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nlt_dspy.agent.arguments import ArgumentPredictor, ForcedValues, JointValues, Values
from nlt_dspy.agent.consent import Consent, YesOrNo
from nlt_dspy.agent.execution import Result
from nlt_dspy.concurrency import together
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.transcript import one_line
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Program
from nlt_dspy.selection import Selection
from nlt_dspy.tools.grounding import Incomplete, plain_ids
from nlt_dspy.tools.repeats import Repeats
from nlt_dspy.tools.tool import Call, Tool

_NOT_MADE = ("missing", "invalid", "declined")
_DECLINED = "Not done, since the user did not ask for it."
_IS_ID = (
    "A word of a message was taken for an id. Reply Yes if that word is the id itself, such as a name or a code. "
    "Reply No if it only describes which one is meant, so that the id must still be looked up."
)


def _question(message: str, parameter: str, word: str) -> str:
    return f'Message: {one_line(message[:2000])}\nIs "{word}" the {parameter} itself?'


_IS_ID_DEMOS = [
    (_question("Close the oldest ticket", "ticket_id", "oldest"), "No"),
    (_question("Show the profile of marta", "account_id", "marta"), "Yes"),
    (_question("Restart the broken server", "server_id", "broken server"), "No"),
    (_question("Check me in, my reference is QXWPLM", "booking_id", "QXWPLM"), "Yes"),
]


@dataclass(frozen=True)
class Planner:
    program: Program
    filler: ArgumentPredictor
    lm: Any
    usage: Usage
    system: str = ""  # The system prompt of the gateway's caller.
    screens: bool = False  # Whether a screen that was not compiled has a say too.

    async def plan(
        self, tools: list[Tool], conversation: Conversation, written: Any = None, asked: Collection[str] = ()
    ) -> list[Call | Result]:
        """Valid calls, and a result for each that cannot be made, or that the user did not ask for.

        `written` are the calls of a style that writes them. The tools in `asked` are never declined.
        """
        consent = Consent(self.program, conversation, self.lm, self.usage, self.system, self.screens)
        # A style's own calls were checked against the task's schema, so they serve only if that is the function's.
        same = {tool.name for tool in tools if tool.parameters == self.program.task.by_name[tool.name].parameters}
        written = [call for call in written or () if call.name in same]
        unwritten = [tool for tool in tools if not any(call.name == tool.name for call in written)]
        joint = await self._joint(unwritten, conversation)

        async def calls_of(tool: Tool, is_asked: bool) -> list[Call | Result]:
            """Empty if the user did not ask for the tool."""
            calls = [call for call in (*written, *joint) if call.name == tool.name]
            skips_arguments = tool not in unwritten or not (tool.properties or tool.required)
            try:
                if not is_asked and (skips_arguments or await consent.in_doubt(tool)):
                    if not await consent.is_wanted(tool):
                        return []
                    is_asked = True
                alone = Values(tool, self.system, is_asked, [other.name for other in tools if other is not tool])
                calls = calls or await self.filler.fill(alone, conversation, self.lm, self.usage)
            except ReplyError as error:
                return [Result(tool.name, {}, "invalid", f"Not done: the request could not be made valid ({error})")]
            return [asking_for(call) if isinstance(call, Incomplete) else call for call in calls]

        found = await together(calls_of(tool, tool.read_only or tool.name in asked) for tool in tools)
        lacking = [tool.name for tool, items in zip(tools, found, strict=True) if _lack(tool, items, conversation)]
        planned: list[Call | Result] = []
        for tool, items in zip(tools, found, strict=True):
            spared = await calls_of(tool, True) if not items and await consent.spares(tool, lacking) else []
            planned += items or spared or [Result(tool.name, {}, "declined", _DECLINED)]
        return planned

    async def forced(self, tool: Tool, conversation: Conversation) -> Call:
        """For a caller that demands a call, even if a value has to be guessed."""
        return Call(*(await self.filler.fill(ForcedValues(tool, self.system), conversation, self.lm, self.usage))[0])

    async def _joint(self, tools: list[Tool], conversation: Conversation) -> list[Call | Incomplete]:
        """Asked about alone, a tool with no demos tends to take the others' values."""
        if len(tools := self.filler.without_demos(tools)) > 1 and not conversation.steps:
            with suppress(ReplyError):
                return await self.filler.fill(JointValues(tools, self.system), conversation, self.lm, self.usage)
        return []


def _lack(tool: Tool, items: list[Call | Result], conversation: Conversation) -> bool:
    """Whether a call lacks a value, or has a plain word for an id."""
    return any(
        item.status == "missing" if isinstance(item, Result) else plain_ids(tool, item, conversation.message)
        for item in items
    )


def asking_for(call: Incomplete) -> Result:
    needed = " and ".join(name.replace("_", " ") for name in call.missing)
    return Result(call.name, {}, "missing", f"Not done yet. Ask the user for the {needed}.")


class AgentTurn:
    """The caller selects while `wants_selection`, and runs and records `next_calls` until there are none."""

    def __init__(self, conversation: Conversation, planner: Planner, tools: dict[str, Tool], max_steps: int) -> None:
        self.turns, self.planner, self.tools = list(conversation.turns), planner, tools
        self.selections: list[Selection] = []
        self.conversation, self._max_steps, self._progressed = conversation, max_steps, True
        self._results: list[tuple[int, Result]] = []
        self._pending: list[str] = []
        self._written: Any = None
        self._asked: set[str] = set()  # A call that waits is not checked a second time.
        self.made = Repeats(conversation.message, tools, (turn.calls for turn in conversation.steps))
        self._is_id: dict[tuple[str, str], bool] = {}

    @property
    def wants_selection(self) -> bool:
        return self._progressed and len(self.selections) < self._max_steps

    @property
    def results(self) -> list[Result]:
        """By step, and then in catalog order. A call that lacked a value, and was made later, counts once."""
        order, latest = list(self.tools), {result.name: step for step, result in self._results}
        kept = [(step, r) for step, r in self._results if r.status not in _NOT_MADE or latest[r.name] == step]
        return [result for _, result in sorted(kept, key=lambda pair: (pair[0], order.index(pair[1].name)))]

    def selected(self, selection: Selection) -> None:
        self.selections.append(selection)
        self.planner.usage.add(selection.usage)
        unavailable = {result.name for _, result in self._results if result.status == "unavailable"}
        self._pending = [name for name in selection.tools if name not in unavailable]
        self._written, self._progressed, self._asked = selection.calls, False, set()

    async def next_calls(self) -> list[Call | Result]:
        """Calls that are ready. One that lacks a value or an id waits, and is filled in from the others' results."""
        tools, self._pending = [self.tools[name] for name in self._pending], []
        absent = [Result(tool.name, {}, "unavailable", "Not available here.") for tool in tools if not tool.function]
        present = [tool for tool in tools if tool.function]
        planned = await self.planner.plan(present, self.conversation, self._written, self._asked)
        self._asked = {item.name for item in planned if getattr(item, "status", "") != "declined"}
        planned, self._written = self._fresh(planned), None
        if not any(isinstance(item, Call) and not self._doubts(item) for item in planned):
            planned = self._fresh([await self._settled(item) for item in planned])
        waiting = list(filter(self._waits, planned))
        ready = [item for item in planned if item not in waiting]
        if any(isinstance(item, Call) for item in ready):
            planned, self._pending = ready, list(dict.fromkeys(item.name for item in waiting))
        self.made.rounds.append([item for item in planned if isinstance(item, Call)])
        return [*planned, *absent]

    def record(self, results: list[Result]) -> None:
        ids = tuple(f"call_{uuid.uuid4().hex[:16]}" for _ in results)
        self.turns.append(Turn("assistant", "", tuple(Call(r.name, r.arguments) for r in results), ids))
        self.turns += [Turn("tool", r.result, (), (key,), r.name) for key, r in zip(ids, results, strict=True)]
        self.conversation = Conversation(self.conversation.message, tuple(self.turns))
        self._results += [(len(self.selections), result) for result in results]
        self._progressed |= any(result.status in ("ok", "failed", "timeout") for result in results)

    def _fresh(self, planned: list[Call | Result]) -> list[Call | Result]:
        fresh: list[Call | Result] = []
        reported = {result.name for _, result in self._results}
        for item in planned:
            if isinstance(item, Call):
                is_new = self.made.allows(item, (call for call in fresh if isinstance(call, Call)))
            else:  # "Not done" beside an earlier step's result would deny what was done.
                is_new = item.status != "declined" or item.name not in reported
            if is_new:
                fresh.append(item)
        return fresh

    def _waits(self, item: Call | Result) -> bool:
        """A repeat waits too, since it is there to see what the other calls change."""
        if isinstance(item, Result):
            return item.status == "missing"
        return bool(self._doubts(item)) or self.made.was_made(item)

    def _doubts(self, item: Call | Result) -> dict[str, str]:
        typed = "\n".join(turn.content for turn in self.turns if turn.role == "user")
        words = plain_ids(self.tools[item.name], item, typed) if isinstance(item, Call) else {}
        return {name: word for name, word in words.items() if not self._is_id.get((name, word))}

    async def _settled(self, item: Call | Result) -> Call | Result:
        """The model is asked once about each word. One that only describes an id is as good as not given."""
        for key in self._doubts(item).items() - self._is_id.keys():
            self._is_id[key] = False
            question = YesOrNo(_IS_ID, _IS_ID_DEMOS, _question(self.conversation.message, *key))
            with suppress(ReplyError):
                self._is_id[key] = await question.chance(self.planner.lm, self.planner.usage) > 0.5
        if not (vague := self._doubts(item)):
            return item
        if missing := tuple(name for name in self.tools[item.name].required if name in vague):
            return asking_for(Incomplete(item.name, missing))
        return Call(item.name, {name: value for name, value in item.arguments.items() if name not in vague})
