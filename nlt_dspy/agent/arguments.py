"""Filling in the arguments of the selected tools."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
from nlt_dspy.predictors import Predictor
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

    demo_keys = ("calls", "today")

    def __init__(self, tools: Callable[[], Mapping[str, Tool]] = dict, lm: Callable[[], Any] | None = None) -> None:
        super().__init__(FindValues, lm)
        self._tools = tools

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        tools, given = self._tools(), str(inputs.get("tool"))
        if (name := NameIndex(tools).get(given)) is None:
            raise InputError(f"tool: there is no tool called {given!r}. {suggest(given, list(tools))}")
        return Values(tools[name], asked=False)

    async def fill(
        self, adapter: "_Filling", conversation: Conversation, lm: Any, usage: Usage
    ) -> list[Call | Incomplete]:
        """The calls that the adapter asks for. Raises ReplyError if one repair fails."""
        if not any(tool.properties or tool.required for tool in adapter.tools):
            # A schema may demand values without listing any properties.
            return [Call(tool.name, conform(tool.name, {}, tool.parameters)) for tool in adapter.tools]
        names = ", ".join(tool.name for tool in adapter.tools)
        with adapter.bound(usage):
            return (await self.acall(lm=self.lm or lm, tool=names, **conversation.inputs)).calls.written

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        """For a parent module's `save`. It keeps no more of a demo than a program does."""
        learned = self.learned.redacted_for(self._tools().values(), needs_calls=True)
        return learned.model_dump(mode="json", exclude_defaults=True)

    def without_demos(self, tools: Sequence[Tool]) -> list[Tool]:
        """Of the tools that have parameters."""
        demos = self.all_demos
        return [tool for tool in tools if tool.properties and not any(values_in(demo, tool) for demo in demos)]


class _Filling(NltAdapter):
    """`system` is the system prompt of the gateway's caller, which may hold values too."""

    def __init__(self, tools: Sequence[Tool], system: str, most_tokens: int) -> None:
        super().__init__()
        self.tools, self._system, self._most_tokens = tools, system, most_tokens
        self._shown: list[Demo] = []

    def plan(self) -> ReplyPlan:
        return {"max_tokens": self._most_tokens}

    def tokens_after_timeout(self) -> int:
        return self._most_tokens

    def _read_inputs(self, inputs: Fields) -> str:
        """Notes the conversation, and gives it as the prompt tells it."""
        self._conversation = Conversation.of(inputs["message"], inputs.get("history"))
        return briefing(self._system) + self._told(self._conversation, current_day(self._system), HISTORY_BUDGET)

    def _told(self, conversation: Conversation, today: date | None, budget: int) -> str:
        note = date_note(today, conversation) if any(map(takes_dates, self.tools)) else ""
        return transcript(conversation, budget) + note

    def _calls(self, tool: Tool, written: list[dict[str, Any]]) -> list[Call | Incomplete]:
        calls = [grounded(tool, values, self._conversation, self._shown, self._system) for values in written]
        return list({json.dumps(call, sort_keys=True): call for call in calls}.values())


class Values(_Filling):
    """One tool's calls. There may be none, unless it is known to be `asked` for. `others` were selected too."""

    def __init__(self, tool: Tool, system: str = "", asked: bool = True, others: Sequence[str] = ()) -> None:
        super().__init__([tool], system, _REPLY_TOKENS)
        self._tool, self._asked, self._others = tool, asked, others

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        tool, told = self._tool, self._read_inputs(inputs)
        self._shown = nearest(tool, demos, self._conversation)
        self.keeps_demos = len(self._shown) <= 1
        examples = [
            (
                self._told(demo.conversation, demo.today, DEMO_BUDGET),
                json.dumps(values_in(demo, tool), ensure_ascii=False),
            )
            for demo in self._shown
        ]
        return for_one(signature.instructions, tool, told, examples, self._others, bool(self._conversation.steps))

    def second_try(self, request: Request, response: Response, error: ReplyError) -> Request:
        again = f"An earlier reply cannot be used: {error}. Reply with only the JSON list."
        if self._tool.properties:
            again += f" Use no other keys than {', '.join(self._tool.properties)}."
        return asking_instead(request, f"{request.messages[-1].text}\n\n{again}")

    def plan(self) -> ReplyPlan:
        tool = self._tool
        required = {name: {"anyOf": [tool.properties.get(name, {}), {"type": "null"}]} for name in tool.required}
        properties = required | {name: schema for name, schema in tool.properties.items() if name not in required}
        call = {"type": "object", "properties": properties, "required": tool.required, "additionalProperties": False}
        calls = {"type": "array", "items": call, "minItems": int(self._asked), "maxItems": _MOST_CALLS}
        definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
        return {"schema": calls | definitions, "max_tokens": self._most_tokens}

    def parse(self, signature: Any, completion: Response) -> Fields:
        return {"calls": Calls(self._calls(self._tool, self._written(visible(whole_text(completion)))))}

    def _written(self, text: str) -> list[dict[str, Any]]:
        if actions := read_actions(text, self.tools)[0]:
            return [arguments for _, arguments in actions]
        values = list(json_values(text))
        items = next((value for value in reversed(values) if isinstance(value, list)), values)
        if values == [[]] and _NO_CALL.search(text):
            if self._asked:
                raise InvalidCallError("this tool is needed, so the list must hold an object")
            return []
        if not items or not all(isinstance(item, dict) for item in items):
            raise InvalidCallError("the reply holds no JSON list of objects")
        wrapped = "arguments" not in self._tool.properties
        return [as_call({"name": "", **item}).arguments if wrapped and "arguments" in item else item for item in items]


class ForcedValues(Values):
    """One call, for a caller that demands it. A value may be guessed or left out, but never taken from a demo."""

    def _calls(self, tool: Tool, written: list[dict[str, Any]]) -> list[Call | Incomplete]:
        taken = borrowed(tool, written[0], self._conversation, self._shown, self._system)
        nullable = [name for name, schema in tool.properties.items() if "null" in kinds_of(schema, tool.parameters)]
        given = {name: value for name, value in written[0].items() if value is not None or name in nullable}
        given = tool.completed({name: value for name, value in given.items() if name not in taken})
        schema = tool.parameters | {"required": [name for name in tool.required if name in given]}
        return [Call(tool.name, conform(tool.name, given, schema))]


class JointValues(_Filling):
    """Several tools' calls in one request. It gets no second try, since asking about each tool alone is one."""

    def __init__(self, tools: Sequence[Tool], system: str) -> None:
        super().__init__(tools, system, _REPLY_TOKENS // 2 * len(tools))

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        return for_several(signature.instructions, self.tools, self._read_inputs(inputs))

    def parse(self, signature: Any, completion: Response) -> Fields:
        """Of each tool, all its calls, or none if any is empty, incomplete or invalid."""
        calls: list[Call | Incomplete] = []
        for tool in self.tools:
            with suppress(ReplyError):
                actions = read_actions(visible(whole_text(completion)), self.tools)[0]
                written = [values for called, values in actions if called.name == tool.name]
                found = self._calls(tool, written) if all(written) and len(written) <= _MOST_CALLS else []
                calls += found if all(isinstance(call, Call) for call in found) else []
        return {"calls": Calls(calls)}
