"""NLT as the tool calling: the calls, or else the answer, for a request that brings its own tools."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import dspy
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from nlt_dspy import limits
from nlt_dspy.agent.agent import Agent
from nlt_dspy.agent.execution import Result
from nlt_dspy.agent.planning import AgentTurn, Planner
from nlt_dspy.concurrency import off_loop
from nlt_dspy.conversation.conversation import Conversation, check_message
from nlt_dspy.conversation.transcript import briefing
from nlt_dspy.conversation.turns import holds_attachment
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.dialects.base import Completion, Dialect, objects_in
from nlt_dspy.gateway.untuned import steadied_selection
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import with_options
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Program
from nlt_dspy.program.scored import named_as_in
from nlt_dspy.program.task import Temperature
from nlt_dspy.responder import AgentContext
from nlt_dspy.selection import Selection
from nlt_dspy.selector import Selector
from nlt_dspy.settings import explain
from nlt_dspy.signatures import default_instructions
from nlt_dspy.tools.definitions import offered
from nlt_dspy.tools.sources import tools_from
from nlt_dspy.tools.tool import Call, Tool

_CACHED_CATALOGS = 32
_FEW_TOOLS = 20  # The model is shown up to this many without narrowing.
_SHORTLIST = 12  # Of more than that, each turn adds at most this many.
_CALLS_OF_A_TOOL = 3  # For one message. A small model can otherwise reword the same call for ever.
_MAX_TOKENS_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_UNSEEN = "The conversation came with an image or a file, which you cannot see. If the answer depends on it, say so."


class _Options(BaseModel):
    """Fields of a request, under each API's name for them."""

    max_tokens: PositiveInt | None = Field(None, validation_alias=AliasChoices(*_MAX_TOKENS_KEYS))
    temperature: Temperature | None = None
    stop: list[str] = Field([], max_length=100, validation_alias=AliasChoices("stop", "stop_sequences"))
    n: Literal[1] = 1
    stream_options: dict[str, Any] = {}


def _checked(request: Dialect) -> _Options:
    """There is no upstream here to refuse a request that is wrong."""
    if limits.too_deep(request.body):
        raise InputError(f"The body nests deeper than {limits.NESTING} levels. Flatten it.")
    if any(tool.get("type") == "custom" and "input_schema" not in tool for tool in objects_in(request.tools)):
        raise InputError("tools: a custom tool cannot be called here. Give it as a function with one text parameter.")
    try:
        request.answer_format.get("schema")
    except (AttributeError, TypeError):
        raise InputError("The answer's format is not in this route's form. Check its fields.") from None
    if request.choice.requires_a_call and not any(offered(tool).name for tool in request.tools):
        raise InputError("tool_choice: it requires a call, but there are no function tools.")
    given = {key: value for key, value in request.body.items() if value is not None}
    try:
        return _Options.model_validate(
            given | ({"stop": [given["stop"]]} if isinstance(given.get("stop"), str) else {})
        )
    except ValidationError as error:
        raise InputError(explain(error)) from None


class Caller:
    def __init__(self, selector: Selector, top: int | None) -> None:
        self._program, self._lm, self._top = selector.program, selector.get_lm(), top
        self._agent, self._selector_for = Agent(selector), lru_cache(_CACHED_CATALOGS)(self._selector)
        self.can_answer = bool(self._lm and capabilities(self._lm).writes)

    async def complete(self, request: Dialect) -> Completion:
        options = _checked(request)
        if not request.generates:
            return Completion(Usage(), [])
        if self._lm is None or not self.can_answer:
            has = f"{self._lm.model} only answers yes-or-no questions" if self._lm else "this program has no model"
            raise InputError(f"Tool calling must write text, and {has}. Serve with a chat --model, or an --upstream.")
        limits.at_most(len(request.turns), limits.HISTORY_TURNS, "Turns in the conversation", "Send only the latest.")
        if (conversation := Conversation.ending(request.turns)) is None:
            raise InputError("messages: there is no message from the user. Add one.")
        check_message(conversation.message)
        usage, calls, notes = Usage(), list[Call](), list[Result]()
        planner = Planner(self._program, self._agent.arguments, self._lm, usage, request.system, screens=True)
        if request.tools and request.choice.mode != "none":
            calls, notes = await self._calls(request, conversation, planner)
        completion = Completion(usage, calls if request.parallel else calls[:1])
        if not calls:
            pieces = self._answer(request, options, conversation, planner, notes, completion)
            stops = list(filter(None, options.stop))
            await completion.start(_until_stop(pieces, stops, completion) if stops else pieces)
        return completion

    async def _calls(
        self, request: Dialect, conversation: Conversation, planner: Planner
    ) -> tuple[list[Call], list[Result]]:
        named, forced = request.choice.names, request.choice.requires_a_call
        tools = {offered(raw).name: raw for raw in request.tools}
        given = {name: raw for name, raw in tools.items() if name and (not named or name in named)}
        if absent := set(named) - given.keys():
            raise InputError(f"tool_choice: {min(absent)!r} is not among the tools.")
        outputs = [name for name, raw in given.items() if offered(raw).is_for_output]
        likeliest, notes = next(iter(given), None), list[Result]()
        if (usable := [raw for name, raw in given.items() if name not in outputs]) and not (forced and len(given) == 1):
            selector = await off_loop(
                lambda: self._selector_for(json.dumps(self._shortlist(usable, request)), request.system)
            )
            selection = await steadied_selection(selector, conversation)
            planned = await _planned(selector, selection, conversation, planner)
            notes = [item for item in planned if isinstance(item, Result) and item.status != "declined"]
            if calls := [item for item in planned if isinstance(item, Call)]:
                return calls, notes
            # After results, the call that is still required is the one for structured output: by name, or the last.
            done = conversation.steps and list(given)[-1]
            likeliest = next(iter(outputs), done or max(selection.scores, key=selection.scores.__getitem__))
        if not forced or likeliest is None:
            return [], notes
        return [await planner.forced(tools_from([given[likeliest]], "tools")[0], conversation)], notes

    def _shortlist(self, tools: list[Any], request: Dialect) -> list[Any]:
        """A compiled screen shortlists its own tools."""
        names = [offered(tool).name for tool in tools]
        known = len(self._program.task.match(names)) == len(names)
        if self._top is None and (len(tools) <= _FEW_TOOLS or (self._program.screen and known)):
            return tools
        return self._agent.selector.narrow(tools, request.turns, self._top or _SHORTLIST, tool_choice="required")

    def _selector(self, catalog: str, system: str) -> Selector:
        tools, program = tools_from(json.loads(catalog), "tools"), self._program
        if not program.task.match(tool.name for tool in tools):  # Nothing learned applies to these.
            told = f"{default_instructions(program.task)}\n\n{briefing(system)}".strip()
            program = Program(task=program.task.but(instructions=told, screen=program.task.screen.but(fallback=False)))
        return Selector(program.with_tools(tools, "tools"), lm=self._lm)

    async def _answer(
        self, request: Dialect, options: _Options, asked: Conversation, planner: Planner, notes: list, reply: Completion
    ) -> AsyncGenerator[str, None]:
        if schema := request.answer_format.get("schema"):
            answer = {"name": "answer", "description": "the answer to the message", "parameters": schema}
            call = await planner.forced(Tool.parse(answer, "schema"), asked)
            yield json.dumps(call.arguments, ensure_ascii=False)
            return
        task, system = self._program.task, request.system
        if request.answer_format.get("type") == "json_object":
            system += "\n\nReply with a JSON object."
        if holds_attachment(request.messages):
            system += f"\n\n{_UNSEEN}"
        lm = with_options(self._lm, {"max_tokens": options.max_tokens, "temperature": options.temperature})
        host = AgentContext(lm, task.name, task.context, system.strip())
        with dspy.context(nlt_agent=host, disable_history=True, trace=None):
            pieces = self._agent.responder.astream(**asked.inputs, results={n.name: n.result for n in notes})
            piece = await anext(pieces)  # The writing starts here, and keeps this context.
        try:
            while isinstance(piece, str):
                reply.cut = piece.endswith("[…]")
                yield piece.removesuffix(" […]")
                piece = await anext(pieces)
        finally:
            await pieces.aclose()  # type: ignore[union-attr]
        reply.usage.add(piece.usage)


async def _until_stop(pieces: AsyncGenerator[str, None], stops: list[str], reply: Completion) -> AsyncIterator[str]:
    """Cut here, since some models refuse `stop`, and one that reasons could meet it before its answer."""
    held, undecided = "", max(map(len, stops)) - 1
    async with aclosing(pieces):
        async for piece in pieces:
            if reply.stopped_at:
                continue  # The usage comes only at the end.
            held += piece
            if met := [stop for stop in stops if stop in held]:
                reply.stopped_at = min(met, key=lambda stop: held.index(stop) + len(stop))
                held = held[: held.index(reply.stopped_at)]
            elif (sure := len(held) - undecided) > 0:
                yield held[:sure]
                held = held[sure:]
    reply.cut = reply.cut and not reply.stopped_at
    yield held


async def _planned(
    selector: Selector, selection: Selection, conversation: Conversation, planner: Planner
) -> list[Call | Result]:
    """The client runs the calls. One that must wait for their results is selected again when those come back."""
    tools = {tool.name: tool.but(function=_run_by_the_client) for tool in selector.tools}
    work = AgentTurn(named_as_in(selector.task, conversation), replace(planner, program=selector.program), tools, 1)
    selection.tools = [name for name in selection.tools if work.made.unasked_rounds(name) < _CALLS_OF_A_TOOL]
    work.selected(selection)
    return await work.next_calls()


def _run_by_the_client() -> None:
    """Marks a tool as available. The gateway never calls it."""
