"""The work on one message: which calls may run now, which must wait for results, and when to select again."""

import json
import uuid
from contextlib import suppress
from typing import Any

from nlt_dspy.agent.execution import Result
from nlt_dspy.agent.ids import IsId
from nlt_dspy.agent.planning import Planner, asking_for
from nlt_dspy.catalog.grounding import Incomplete, plain_ids
from nlt_dspy.catalog.tool import Call, Tool
from nlt_dspy.errors import ReplyError
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.turns import Turn
from nlt_dspy.selector.selection import Selection


class Work:
    """The caller selects while `wants_selection`, and runs and records `next_calls` until there are none."""

    def __init__(self, conversation: Conversation, planner: Planner, tools: dict[str, Tool], max_steps: int) -> None:
        self.turns, self.planner, self._tools = list(conversation.turns), planner, tools
        self.selections: list[Selection] = []
        self.conversation, self._max_steps, self._progressed = conversation, max_steps, True
        self._results: list[tuple[int, Result]] = []
        self._pending: list[str] = []
        self._written: Any = None
        self._made = {_key(call) for turn in conversation.steps for call in turn.calls}
        self._is_id: dict[tuple[str, str], bool] = {}

    @property
    def wants_selection(self) -> bool:
        return self._progressed and len(self.selections) < self._max_steps

    @property
    def results(self) -> list[Result]:
        """By step, and then in catalog order. A call that lacked a value, and was made later, counts once."""
        order, latest = list(self._tools), {result.name: step for step, result in self._results}
        kept = [(s, r) for s, r in self._results if r.status not in ("missing", "invalid") or latest[r.name] == s]
        return [result for _, result in sorted(kept, key=lambda pair: (pair[0], order.index(pair[1].name)))]

    def selected(self, selection: Selection) -> None:
        self.selections.append(selection)
        self.planner.usage.add(selection.usage)
        unavailable = {result.name for _, result in self._results if result.status == "unavailable"}
        self._pending = [name for name in selection.tools if name not in unavailable]
        self._written, self._progressed = selection.calls, False

    async def next_calls(self) -> list[Call | Result]:
        """Calls that are ready. One that lacks a value or an id waits, and is filled in from the others' results."""
        tools, self._pending = [self._tools[name] for name in self._pending], []
        absent = [Result(tool.name, {}, "unavailable", "Not available here.") for tool in tools if not tool.function]
        planned = await self.planner.plan([tool for tool in tools if tool.function], self.conversation, self._written)
        planned, self._written = self._fresh(planned), None
        if not any(isinstance(item, Call) and not self._doubts(item) for item in planned):
            planned = self._fresh([await self._settled(item) for item in planned])
        waiting = [item for item in planned if self._doubts(item) or getattr(item, "status", "") == "missing"]
        ready = [item for item in planned if item not in waiting]
        if any(isinstance(item, Call) for item in ready):
            planned, self._pending = ready, list(dict.fromkeys(item.name for item in waiting))
        self._made |= {_key(item) for item in planned if isinstance(item, Call)}
        return [*planned, *absent]

    def record(self, results: list[Result]) -> None:
        ids = tuple(f"call_{uuid.uuid4().hex[:16]}" for _ in results)
        self.turns.append(Turn("assistant", "", tuple(Call(r.name, r.arguments) for r in results), ids))
        self.turns += [Turn("tool", r.result, (), (key,), r.name) for key, r in zip(ids, results, strict=True)]
        self.conversation = Conversation(self.conversation.message, tuple(self.turns))
        self._results += [(len(self.selections), result) for result in results]
        self._progressed |= any(result.status in ("ok", "failed", "timeout") for result in results)

    def _fresh(self, planned: list[Call | Result]) -> list[Call | Result]:
        return [item for item in planned if isinstance(item, Result) or _key(item) not in self._made]

    def _doubts(self, item: Call | Result) -> dict[str, str]:
        typed = "\n".join(turn.content for turn in self.turns if turn.role == "user")
        words = plain_ids(self._tools[item.name], item, typed) if isinstance(item, Call) else {}
        return {name: word for name, word in words.items() if not self._is_id.get((name, word))}

    async def _settled(self, item: Call | Result) -> Call | Result:
        """The model is asked once about each word. One that only describes an id is as good as not given."""
        for key in self._doubts(item).items() - self._is_id.keys():
            self._is_id[key] = False
            with suppress(ReplyError):
                question = IsId(self.conversation.message, *key)
                self._is_id[key] = await question.run(self.planner.lm, "", [], {}, self.planner.usage)
        if not (vague := self._doubts(item)):
            return item
        if missing := tuple(name for name in self._tools[item.name].required if name in vague):
            return asking_for(Incomplete(item.name, missing))
        return Call(item.name, {name: value for name, value in item.arguments.items() if name not in vague})


def _key(call: Call) -> str:
    return json.dumps(call, sort_keys=True, default=str)
