"""The Selector: screen, LM and decision, joined as one DSPy module."""

import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import dspy

from nlt_dspy.concurrency import blocking, off_loop
from nlt_dspy.conversation.conversation import Conversation, check_message
from nlt_dspy.conversation.turns import turns_of_request
from nlt_dspy.errors import InputError, ModelError, ReplyError
from nlt_dspy.lm.capabilities import capabilities, preload
from nlt_dspy.lm.faults import LateError
from nlt_dspy.lm.models import ModelChoice
from nlt_dspy.lm.sending import Usage, within
from nlt_dspy.predictors import NltModule, Predictor
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.program import Program
from nlt_dspy.program.task import Task
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.narrowing import narrower_of
from nlt_dspy.screen.screen import Screened, screen_of
from nlt_dspy.screen.search import catalogs_of
from nlt_dspy.selection import LmScores, Selection
from nlt_dspy.signatures import field_names
from nlt_dspy.tool_predictor import ToolPredictor
from nlt_dspy.tools.choice import ToolChoice
from nlt_dspy.tools.sources import read_tools
from nlt_dspy.tools.tool import Tool

T = TypeVar("T")


class Selector(NltModule):
    """Picks the tools that a message needs.

    `tools` is anything that `read_tools` takes, and `api_base` is the server of a model that is given by name. The
    other keywords are the keys of a task file, such as `name`, `context` and `style`.
    """

    def __init__(
        self, tools: Any, *, lm: str | dspy.BaseLM | None = None, api_base: str | None = None, **task: Any
    ) -> None:
        super().__init__()
        if isinstance(tools, Program):
            program = tools.with_settings(task, "Selector")
        else:
            program = Program(task=Task.parse({"name": "Assistant", **task, "tools": read_tools(tools)}, "Selector"))
        self.choice = ToolPredictor(program, ModelChoice(lm, api_base))
        if task:
            self.choice.warn_if_stale("Selector")

    def forward(self, message: str, history: Any = None) -> Selection:
        conversation = Conversation.of(message, history)
        screened, seconds = self._screen(conversation)
        if self._screen_answers(conversation, screened):
            return Selection.of(self.program, screened)
        return blocking(self._with_lm(conversation, screened, seconds))

    async def aforward(self, message: str, history: Any = None) -> Selection:
        conversation = Conversation.of(message, history)
        screened, seconds = await off_loop(lambda: self._screen(conversation))
        if self._screen_answers(conversation, screened):
            return Selection.of(self.program, screened)
        return await self._with_lm(conversation, screened, seconds)

    def _screen(self, conversation: Conversation) -> tuple[Screened | None, float]:
        """With the seconds that it took, loading aside. A program that has a model may have no screen."""
        if not self.program.screen and self.get_lm():
            return None, 0
        screen, started = screen_of(self.program), time.monotonic()
        return screen.judge([conversation])[0], time.monotonic() - started

    def _screen_answers(self, conversation: Conversation, screened: Screened | None) -> bool:
        if screened is None:
            return False
        if self.get_lm() is None:
            return True
        program = self.program
        return not screened.doubtful and program.may_be_sure(conversation) and program.is_sure(screened.scores)

    async def _with_lm(self, conversation: Conversation, screened: Screened | None, seconds: float) -> Selection:
        """With `fallback`, the screen stands in for a model that is down or late."""
        program, lm, usage = self.program, self.get_lm(), Usage()
        ask = partial(self.lm_scores, lm, conversation, program.shown(screened.relevance if screened else None))
        may_fall_back = screened is not None and program.task.screen.fallback
        try:
            if not (may_fall_back and capabilities(lm).health.is_down(lambda: ask(Usage()))):
                return Selection.of(program, screened, await ask(usage, seconds), usage)
        except ModelError as error:
            error.usage = usage  # type: ignore[attr-defined]
            if not may_fall_back or (isinstance(error, ReplyError) and not isinstance(error, LateError)):
                raise
        selection = Selection.of(program, screened, usage=usage)
        selection.source = "fallback"
        return selection

    async def lm_scores(
        self, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage, spent: float = 0
    ) -> LmScores:
        """The LM's scores for these tools, within the task's deadline, of which `spent` seconds are gone."""
        return await within(self.task.deadline, spent, lm, lambda: self._predict(lm, conversation, tools, usage))

    async def _predict(self, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage) -> LmScores:
        prompt = self.choice.prompt
        inputs = conversation.inputs | {"demos": await self.choice.ademos_for(conversation.message)}
        if self.gate and not self.task.min_tools and capabilities(lm).writes:
            with prompt.gate_adapter(tools).bound(usage):
                first = await self.gate.acall(lm=self.gate.lm or lm, **inputs)
            if not first.use_any_tool_needed.is_yes:
                return LmScores({tool.name: 0.0 for tool in tools}, thinking=first.thinking)
            inputs["notes"] = first.thinking
        if len(tools) < len(prompt.task.tools):
            inputs["signature"] = prompt.signature(tools)
        with prompt.adapter(lm).bound(usage):
            said = await self.choice.acall(lm=lm, **inputs)
        return LmScores.of(said, field_names(prompt.task), lm.model)

    @property
    def program(self) -> Program:
        return self.choice.program

    @property
    def task(self) -> Task:
        return self.program.task

    def adopt(self, program: Program) -> None:
        """Replace the program, and keep the model that this selector was given."""
        self.choice.adopt(program)

    @property
    def tools(self) -> list[Tool]:
        return list(self.task.tools)

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that each tool needs, on the main route: with the LM if there is one."""
        return self.program.thresholds(self.choice.chosen_lm() is not None)

    @property
    def gate(self) -> Predictor | None:
        return self.choice.gate

    def named_parameters(self) -> list[tuple[str, Any]]:
        # DSPy does not look inside a predictor.
        return [*super().named_parameters(), *([("gate", self.gate)] if self.gate else [])]

    def messages(self, message: str, history: Any = None) -> list[dict[str, Any]]:
        """The prompt as OpenAI-style chat messages, for those who call the model themselves."""
        conversation, program = Conversation.of(message, history), self.program
        screened = self._screen(conversation)[0] if program.scored.task.shortlist else None
        tools = program.shown(screened.relevance if screened else None)
        return self.choice.prompt.messages(conversation, tools, self.choice.chosen_lm())

    def narrow(self, tools: Sequence[T], messages: Any, top: int | None = None, *, tool_choice: Any = None) -> list[T]:
        """Those of the caller's tool objects that are worth sending with these messages. It calls no model.

        One turn adds at most `top`. If selection fails, it warns and gives them all.
        """
        if top is not None and top < 1:
            raise InputError(f"top must be 1 or more, not {top}.")
        tools = list(tools)
        try:
            kept = narrower_of(self.program).kept(tools, turns_of_request(messages), top, ToolChoice.of(tool_choice))
        except Exception as error:
            warnings.warn(f"The tools were not narrowed. {error}", stacklevel=2)
            return tools
        return [tools[index] for index in kept]

    async def anarrow(
        self, tools: Sequence[T], messages: Any, top: int | None = None, *, tool_choice: Any = None
    ) -> list[T]:
        return await off_loop(lambda: self.narrow(tools, messages, top, tool_choice=tool_choice))

    def search(self, query: str, tools: Sequence[Any] | None = None, top: int = 5) -> list[Any]:
        """The tools that best fit a query, best first: of the caller's tool objects, or else of the selector's own.

        The list is empty if nothing fits. It calls no language model.
        """
        if top < 1:
            raise InputError(f"top must be 1 or more, not {top}.")
        tools = self.tools if tools is None else list(tools)
        ranking = catalogs_of(self.program)(tools).search(check_message(query), tools, range(len(tools)))
        return [tools[index] for index in ranking.found(top)]

    def get_lm(self) -> dspy.BaseLM | None:
        """The LM that a call would use now, or None for the screen alone."""
        return self.choice.default_lm()

    def save(self, path: str | Path) -> None:
        """Write the program, atomically."""
        self.program.save(path)

    def load(self, path: str | Path) -> None:
        """Replace the program, and keep the model that this selector was given."""
        self.choice.adopt(open_program(path))
        self.choice.warn_if_stale(path)


def warm_up(selector: Selector, narrows: bool = False) -> None:
    """Load the embedder and an in-process model now, rather than at the first message. Narrowing needs no model."""
    lm, program = None if narrows else selector.get_lm(), selector.program
    if program.task.tools and (lm is None or program.screen):
        screen_of(program).judge([Conversation("Hello")])
    elif narrows:
        open_encoder(program.task.screen.embedder)
    if lm is not None:
        selector.choice.prompt.demos_for("Hello")
        preload(lm)


def load(
    program: str | Path,
    lm: str | dspy.BaseLM | None = None,
    *,
    api_base: str | None = None,
    tools: Any = None,
    fallback: bool = False,
    temperature: float | None = None,
    reply_tokens: int | None = None,
    reasoning_effort: str | None = None,
    deadline: float | None = None,
) -> Selector:
    """A selector from a task folder, a task file, a compiled program or a `models:/` URI.

    `lm` is a `dspy.LM`, a model's name, or "none" for the screen alone. `tools` replaces the program's catalog,
    keeping what was learned for the tools that are unchanged. With `fallback`, the screen answers when the LM is down.
    The other keywords replace the task's keys of those names.
    """
    settings = {"temperature": temperature, "reply_tokens": reply_tokens, "reasoning_effort": reasoning_effort}
    opened = open_program(program).with_settings(settings | {"deadline": deadline}, str(program))
    if tools is not None:
        opened = opened.with_tools(read_tools(tools), str(program))
    if fallback:
        if opened.screen is None:
            raise InputError(f"{program}: there is no screen to fall back on. Compile it with --screen on.")
        opened = opened.but(task=opened.task.but(screen=opened.task.screen.but(fallback=True)))
    selector = Selector(opened, lm=lm, api_base=api_base)
    if lm is None:  # It may be loaded only to narrow, which needs no server's address.
        selector.choice.chosen_lm()
    else:
        selector.get_lm()  # A bad name fails now rather than at the first message.
    selector.choice.warn_if_stale(program)
    return selector
