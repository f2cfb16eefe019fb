"""The baseline that uses the API's own `tools=`."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import dspy
from dspy import lm15
from dspy.adapters import Prompt

from nlt_dspy.errors import InputError, InvalidCallError, ModelError
from nlt_dspy.lm.adapter import Fields, whole_text
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.refusals import STRICT, with_config, with_extensions
from nlt_dspy.lm.replies import visible
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.calls import UNKNOWN_VALUES, CallStyle
from nlt_dspy.styles.json import OPENS_A_CALL, leaked_calls, looks_like_a_call, server_calls
from nlt_dspy.tools.tool import Call, Tool

_MOST_TOOLS = 128
_NO_TOOL = "No tool is needed."
# Ollama sends an empty reply in place of a call that it cannot parse.
_DROPPED = (
    "the reply is empty, as when the server drops a broken call. "
    "A call must be valid JSON, name a listed tool, and give each argument's value, not its schema"
)


class Native(CallStyle):
    @cached_property
    def wire_names(self) -> dict[str, str]:
        """Names as providers allow them."""
        names: dict[str, str] = {}
        for index, name in enumerate(self.task.names):
            wire = plain = re.sub(r"^(?=[^A-Za-z_])", "_", re.sub(r"[^A-Za-z0-9_-]", "_", name))[:58]
            numbers = count(index)
            while wire in names:
                wire = f"{plain}_{next(numbers)}"
            names[wire] = name
        return {name: wire for wire, name in names.items()}

    def form(self) -> str:
        # Told only to say so, a model answers the message instead, at length.
        otherwise = f"do not answer the message. Reply only: {_NO_TOOL}"
        return f"Call all the tools that are needed at once. {UNKNOWN_VALUES} If no tool applies, {otherwise}"

    def catalog(self, tools: Sequence[Tool]) -> str:
        return ""

    def prompt(self, instructions: str, demos: Sequence[Demo]) -> Prompt:
        """Demos are turns with tool calls, and not text."""
        prompt = super().prompt(instructions, [])
        turns = [turn for index, demo in enumerate(demos) for turn in self._turns(demo, index)]
        return replace(prompt, messages=(*turns, *prompt.messages))

    def prepare(self, lm: dspy.BaseLM, request: lm15.Request) -> lm15.Request:
        if len(self.tools) > _MOST_TOOLS:
            raise InputError(f"The native style takes at most {_MOST_TOOLS} tools. Compile with the screen on.")
        request = replace(super().prepare(lm, request), tools=tuple(map(self._function, self.tools)))
        if strict := [self.wire_names[tool.name] for tool in self.tools if tool.strict]:
            return with_extensions(request, {STRICT: strict})
        return request

    async def send(self, lm: dspy.BaseLM, request: lm15.Request) -> lm15.Response:
        response = await super().send(lm, request)
        wrote_a_call = response.tool_calls or looks_like_a_call(response.text or "", self.wire_names.values())
        if not (wrote_a_call or capabilities(lm).honours_tools or capabilities(lm).in_process):
            await self._prove_tools_arrive(lm, request, response)
        capabilities(lm).honours_tools = True
        return response

    def read(self, response: lm15.Response) -> Fields:
        if response.tool_calls and response.finish_reason != "length":
            _refuse_repaired_json(response.provider_data or {})
            made, text = server_calls(response), "".join(p.text for p in response.message.parts if p.type == "text")
            if OPENS_A_CALL.search(said := visible(text)):  # The server read only some of the calls.
                made, text = made + [c for c in leaked_calls(said, self.wire_names.values()) if c not in made], ""
        elif _is_empty(response):
            raise InvalidCallError(_DROPPED)
        elif text := visible(whole_text(response)).strip():
            made = leaked_calls(text, self.wire_names.values())
            text = "" if made else text
        else:
            raise InvalidCallError("the reply has reasoning but no answer")
        names = {wire: name for name, wire in self.wire_names.items()}
        return self.call_fields([Call(names.get(name, name), values) for name, values in made], text)

    def _function(self, tool: Tool) -> lm15.FunctionTool:
        examples = f" (for example: {'; '.join(tool.examples[:3])})" if tool.examples else ""
        parameters = {"type": "object", "properties": {}} | tool.parameters
        return lm15.FunctionTool(self.wire_names[tool.name], tool.description + examples or None, parameters)

    def _turns(self, demo: Demo, index: int) -> list[lm15.Message]:
        if (calls := self.calls_of(demo)) is None:
            return []
        asked = lm15.Message.user(self.told(demo))
        parts = [
            lm15.ToolCallPart(f"demo{index:03}{n:02}", self.wire_names[c.name], c.arguments)
            for n, c in enumerate(calls)
        ]
        if not parts:
            return [asked, lm15.Message.assistant(_NO_TOOL)]
        results = lm15.Message.tool([lm15.ToolResultPart(p.id, (lm15.TextPart("done"),), p.name) for p in parts])
        return [asked, lm15.Message.assistant(parts), results, lm15.Message.assistant("Done.")]

    async def _prove_tools_arrive(self, lm: Any, request: lm15.Request, response: lm15.Response) -> None:
        """A server that drops `tools=` looks like a model that never calls one."""
        # Tools that reach the model make the prompt longer.
        longer = (*request.tools[1:], replace(request.tools[0], description="Use this tool. " * 40))
        padded = await super().send(lm, replace(request, tools=longer))
        if padded.tool_calls or padded.usage.input_tokens != response.usage.input_tokens:
            return
        forced = await super().send(lm, with_config(request, tool_choice=lm15.ToolChoice(mode="required")))
        if not forced.tool_calls:
            raise ModelError(f"The server of {lm.model} accepts tools= but ignores it. Use the json style instead.")


def _is_empty(response: lm15.Response) -> bool:
    """Finished with neither text nor reasoning."""
    said = "".join(part.text for part in response.message.parts if part.type in ("text", "thinking"))
    return response.finish_reason != "length" and not said.strip()


def _refuse_repaired_json(body: dict[str, Any]) -> None:
    """DSPy mends broken arguments silently, which could run a call that the model never finished."""
    chat = [
        call["function"] for choice in body.get("choices") or () for call in choice["message"].get("tool_calls") or ()
    ]
    for function in [*chat, *(item for item in body.get("output") or () if isinstance(item, dict))]:
        if isinstance(arguments := function.get("arguments"), str) and arguments.strip():
            try:
                json.loads(arguments)
            except ValueError:
                raise InvalidCallError(f"the arguments of {function.get('name')} are not valid JSON") from None
