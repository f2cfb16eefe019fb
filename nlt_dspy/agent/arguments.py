"""Filling in the arguments of the selected tools."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Request, Response

from nlt_dspy.agent.argument_prompts import for_one, for_several
from nlt_dspy.agent.demos import nearest, values_in
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import current_day, date_note, takes_dates
from nlt_dspy.conversation.transcript import DEMO_BUDGET, HISTORY_BUDGET, briefing, transcript
from nlt_dspy.errors import InputError, InvalidCallError, ReplyError, suggest
from nlt_dspy.lm.adapter import Fields, NltAdapter, asking_instead, whole_text
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.replies import json_values, visible
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import Predictor, message_of
from nlt_dspy.program.privacy import borrowed, grounded
from nlt_dspy.program.row import Demo
from nlt_dspy.signatures import Calls, FindValues
from nlt_dspy.styles.action import read_actions
from nlt_dspy.styles.json import as_call
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.schema import conform, kinds_of
from nlt_dspy.tools.tool import Call, NameIndex, Tool

_MOST_CALLS = 8  # A small model held to a list can otherwise repeat itself to the token limit.
_REPLY_TOKENS = 256
_NO_CALL = re.compile(r"(?:^|:)[ \t`]*+\[\s*+\](?![\s,]*+[})])", re.M)  # Not an argument's empty list.


class ArgumentPredictor(Predictor):
    """Called on its own, it finds the tool of that name, and its model, through the agent's `tools` and `lm`."""

    def __init__(self, tools: Callable[[], Mapping[str, Tool]] = dict, lm: Callable[[], Any] | None = None) -> None:
        super().__init__(FindValues)
        self._tools, self._lm = tools, lm

    def default_lm(self) -> dspy.BaseLM | None:
        return self._lm() if self._lm else dspy.settings.lm

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        tools, given = self._tools(), str(inputs.get("tool"))
        if (name := NameIndex(tools).get(given)) is None:
            raise InputError(f"tool: there is no tool called {given!r}. {suggest(given, list(tools))}")
        return _Values(tools[name], False, "", False)

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        if not example.get("calls"):
            return None
        kept = {key: example.get(key) for key in ("history", "calls", "today")}
        return Demo.parse(kept | {"message": message_of(example)}, "demo")

    async def fill(
        self,
        tool: Tool,
        conversation: Conversation,
        lm: Any,
        usage: Usage,
        forced: bool = False,
        system: str = "",
        asked: bool = True,
        others: Sequence[str] = (),
    ) -> list[Call | Incomplete]:
        """The calls, or none unless the tool is known to be `asked` for. Raises ReplyError if one repair fails.

        `others` are the other tools that were selected.
        """
        if not tool.properties and not tool.required:
            return [Call(tool.name, {})]
        with _Values(tool, forced, system, asked, others).bound(usage):
            return (await self.acall(lm=self.lm or lm, tool=tool.name, **conversation.inputs)).calls.written

    async def fill_together(
        self, tools: Sequence[Tool], conversation: Conversation, lm: Any, usage: Usage, system: str = ""
    ) -> list[Call]:
        """In one request, for the tools that have no demos. Asked alone, each tends to take the others' values.

        A tool that gets no call here is left to `fill`.
        """
        demos, lm = self.shown, self.lm or lm
        tools = [tool for tool in tools if tool.properties and not any(values_in(demo, tool) for demo in demos)]
        if len(tools) < 2 or conversation.steps:
            return []
        inputs = conversation.inputs | {"tool": ", ".join(tool.name for tool in tools)}
        try:
            with _Together(tools, system).bound(usage):
                return (await self.acall(lm=lm, **inputs)).calls.written
        except ReplyError:
            return []


class _Values(NltAdapter):
    def __init__(self, tool: Tool, forced: bool, system: str, asked: bool, others: Sequence[str] = ()) -> None:
        super().__init__()
        self._asked, self._others, self.forced = asked, others, forced
        self.tool, self._system = tool, system

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        tool, conversation = self.tool, Conversation.of(inputs["message"], inputs.get("history"))
        told = briefing(self._system) + _told([tool], conversation, current_day(self._system), HISTORY_BUDGET)
        self._conversation = conversation
        self._shown = nearest(tool, demos, conversation)
        shown = [
            (
                _told([tool], demo.conversation, demo.today, DEMO_BUDGET),
                json.dumps(values_in(demo, tool), ensure_ascii=False),
            )
            for demo in self._shown
        ]
        self.keeps_demos = sum(bool(values_in(demo, tool)) for demo in demos) <= 1
        return for_one(signature.instructions, tool, told, shown, self._others, bool(conversation.steps))

    def second_try(self, request: Request, response: Response, error: ReplyError) -> Request:
        keys = f" Use no other keys than {', '.join(self.tool.properties)}." * bool(self.tool.properties)
        again = f"An earlier reply cannot be used: {error}. Reply with only the JSON list.{keys}"
        return asking_instead(request, f"{request.messages[-1].text}\n\n{again}")

    def plan(self) -> ReplyPlan:
        tool = self.tool
        required = {name: {"anyOf": [tool.properties.get(name, {}), {"type": "null"}]} for name in tool.required}
        optional = {name: schema for name, schema in tool.properties.items() if name not in required}
        one = {
            "type": "object",
            "properties": required | optional,
            "required": tool.required,
            "additionalProperties": False,
        }
        definitions: dict[str, Any] = {
            key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters
        }
        return {
            "schema": {
                "type": "array",
                "items": one,
                "minItems": int(self._asked),
                "maxItems": _MOST_CALLS,
                **definitions,
            },
            "max_tokens": _REPLY_TOKENS,
        }

    def tokens_after_timeout(self) -> int:
        return _REPLY_TOKENS

    def parse(self, signature: Any, completion: Response) -> Fields:
        return {"calls": Calls(self._calls_in(completion))}

    def _calls_in(self, response: Response) -> list[Call | Incomplete]:
        if self.forced:
            values = self._written(visible(whole_text(response)))[0]
            given = {name: value for name, value in values.items() if value is not None or self._takes_null(name)}
            taken = borrowed(self.tool, given, self._conversation, self._shown, self._system)
            given = self.tool.completed({name: value for name, value in given.items() if name not in taken})
            schema = self.tool.parameters | {"required": [name for name in self.tool.required if name in given]}
            return [Call(self.tool.name, conform(self.tool.name, given, schema))]
        return _grounded(
            self.tool, self._written(visible(whole_text(response))), self._conversation, self._shown, self._system
        )

    def _takes_null(self, name: str) -> bool:
        return isinstance(own := self.tool.properties.get(name), dict) and "null" in kinds_of(own, self.tool.parameters)

    def _written(self, text: str) -> list[dict[str, Any]]:
        if actions := read_actions(text, [self.tool])[0]:
            return [arguments for _, arguments in actions]
        values = list(json_values(text))
        items = next((value for value in reversed(values) if isinstance(value, list)), values)
        if values == [[]] and _NO_CALL.search(text):
            if self._asked:
                raise InvalidCallError("this tool is needed, so the list must hold an object")
            return []
        if not items or not all(isinstance(item, dict) for item in items):
            raise InvalidCallError("the reply holds no JSON list of objects")
        wrapped = "arguments" not in self.tool.properties
        return [as_call({"name": "", **item}).arguments if wrapped and "arguments" in item else item for item in items]


class _Together(NltAdapter):
    """It gets no second try, since asking about each tool alone is one."""

    def __init__(self, tools: Sequence[Tool], system: str) -> None:
        super().__init__()
        self._tools, self._system = tools, system
        self._most_tokens = _REPLY_TOKENS // 2 * len(tools)

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        self._conversation = Conversation.of(inputs["message"], inputs.get("history"))
        told = _told(self._tools, self._conversation, current_day(self._system), HISTORY_BUDGET)
        return for_several(signature.instructions, self._tools, briefing(self._system) + told)

    def plan(self) -> ReplyPlan:
        return {"max_tokens": self._most_tokens}

    def tokens_after_timeout(self) -> int:
        return self._most_tokens

    def parse(self, signature: Any, completion: Response) -> Fields:
        try:
            written = read_actions(visible(whole_text(completion)), self._tools)[0]
        except ReplyError:
            written = []
        return {"calls": Calls([call for tool in self._tools for call in self._sound_calls(tool, written)])}

    def _sound_calls(self, tool: Tool, written: list[tuple[Tool, dict[str, Any]]]) -> list[Call]:
        """All the tool's calls, or none if any is empty, incomplete or invalid."""
        own = [values for called, values in written if called.name == tool.name]
        try:
            calls = (
                _grounded(tool, own, self._conversation, [], self._system)
                if all(own) and len(own) <= _MOST_CALLS
                else []
            )
        except InvalidCallError:
            return []
        whole = [call for call in calls if isinstance(call, Call)]
        return whole if len(whole) == len(calls) else []


def _told(tools: Sequence[Tool], conversation: Conversation, today: date | None, budget: int) -> str:
    return transcript(conversation, budget) + (date_note(today, conversation) if any(map(takes_dates, tools)) else "")


def _grounded(
    tool: Tool, written: list[dict[str, Any]], conversation: Conversation, demos: list[Demo], system: str
) -> list[Call | Incomplete]:
    calls = [grounded(tool, values, conversation, demos, system) for values in written]
    return list({json.dumps(call, sort_keys=True): call for call in calls}.values())
