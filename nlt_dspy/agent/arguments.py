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
from nlt_dspy.lm.exchange import Exchange, asking_instead, whole_text
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.replies import json_values, visible
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import Predictor
from nlt_dspy.program.privacy import borrowed, grounded
from nlt_dspy.program.row import Demo
from nlt_dspy.signatures import FindValues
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

    def exchange(self, conversation: Conversation, inputs: Mapping[str, Any]) -> Exchange[list[Call | Incomplete]]:
        tools, given = self._tools(), str(inputs.get("tool"))
        if (name := NameIndex(tools).get(given)) is None:
            raise InputError(f"tool: there is no tool called {given!r}. {suggest(given, list(tools))}")
        return _Values(tools[name], conversation, False, "", False)

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        if not example.get("calls"):
            return None
        return Demo.parse({key: example.get(key) for key in ("message", "history", "calls", "today")}, "demo")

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
        exchange = _Values(tool, conversation, forced, system, asked, others)
        inputs = conversation.inputs | {"tool": tool.name}
        return (await self.acall(exchange=exchange, lm=self.lm or lm, usage=usage, **inputs)).result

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
        exchange = _Together(tools, conversation, system)
        inputs = conversation.inputs | {"tool": ", ".join(tool.name for tool in tools)}
        try:
            return (await self.acall(exchange=exchange, lm=lm, usage=usage, **inputs)).result
        except ReplyError:
            return []


class _Values(Exchange[list[Call | Incomplete]]):
    def __init__(
        self, tool: Tool, conversation: Conversation, forced: bool, system: str, asked: bool, others: Sequence[str] = ()
    ) -> None:
        self._asked, self._others, self.forced = asked, others, forced
        self.tool, self._conversation, self._system = tool, conversation, system
        self._shown: list[Demo] = []
        self.transcript = briefing(system) + _told([tool], conversation, current_day(system), HISTORY_BUDGET)

    def prompt(self, instructions: str, demos: list[Demo]) -> Prompt:
        tool, conversation = self.tool, self._conversation
        self._shown = nearest(tool, demos, conversation)
        shown = [
            (
                _told([tool], demo.conversation, demo.today, DEMO_BUDGET),
                json.dumps(values_in(demo, tool), ensure_ascii=False),
            )
            for demo in self._shown
        ]
        self.keeps_demos = sum(bool(values_in(demo, tool)) for demo in demos) <= 1
        return for_one(instructions, tool, self.transcript, shown, self._others, bool(conversation.steps))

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

    def read(self, response: Response) -> list[Call | Incomplete]:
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

    def fields(self, result: list[Call | Incomplete]) -> dict[str, Any]:
        return {"calls": [call._asdict() for call in result if isinstance(call, Call)]}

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


class _Together(Exchange[list[Call]]):
    """It gets no second try, since asking about each tool alone is one."""

    def __init__(self, tools: Sequence[Tool], conversation: Conversation, system: str) -> None:
        self._tools, self._conversation, self._system = tools, conversation, system
        self._most_tokens = _REPLY_TOKENS // 2 * len(tools)
        self._transcript = briefing(system) + _told(tools, conversation, current_day(system), HISTORY_BUDGET)

    def prompt(self, instructions: str, demos: list[Demo]) -> Prompt:
        return for_several(instructions, self._tools, self._transcript)

    def plan(self) -> ReplyPlan:
        return {"max_tokens": self._most_tokens}

    def tokens_after_timeout(self) -> int:
        return self._most_tokens

    def read(self, response: Response) -> list[Call]:
        try:
            written = read_actions(visible(whole_text(response)), self._tools)[0]
        except ReplyError:
            return []
        return [call for tool in self._tools for call in self._sound_calls(tool, written)]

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

    def fields(self, result: list[Call]) -> dict[str, Any]:
        return {"calls": [call._asdict() for call in result]}


def _told(tools: Sequence[Tool], conversation: Conversation, today: date | None, budget: int) -> str:
    return transcript(conversation, budget) + (date_note(today, conversation) if any(map(takes_dates, tools)) else "")


def _grounded(
    tool: Tool, written: list[dict[str, Any]], conversation: Conversation, demos: list[Demo], system: str
) -> list[Call | Incomplete]:
    calls = [grounded(tool, values, conversation, demos, system) for values in written]
    return list({json.dumps(call, sort_keys=True): call for call in calls}.values())
