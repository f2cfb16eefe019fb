"""The Selector: screen, LM and decision, joined as one DSPy module."""

import asyncio
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import dspy
import numpy as np
from dspy.clients.model_metadata import apreload

from nlt_dspy.concurrency import blocking, off_loop
from nlt_dspy.conversation.conversation import Conversation, check_message
from nlt_dspy.conversation.turns import turns_of_request
from nlt_dspy.errors import InputError, ModelError, ReplyError, StaleWarning
from nlt_dspy.lm.capabilities import capabilities, preload
from nlt_dspy.lm.faults import LateError
from nlt_dspy.lm.models import NO_MODEL, ModelChoice
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import NltModule, Predictor, ToolPredictor
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.program import Decision, Program
from nlt_dspy.program.task import Task
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.narrowing import narrower_of
from nlt_dspy.screen.screen import Screened, screen_of
from nlt_dspy.screen.search import catalogs_of
from nlt_dspy.signatures import field_names
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.sources import read_tools
from nlt_dspy.tools.tool import Call, Tool

T = TypeVar("T")
Source = Literal["lm", "screen", "both", "fallback"]


class Selection(dspy.Prediction):
    """The tools that a message needs, and why."""

    tools: list[str]  # In catalog order.
    scores: dict[str, float]
    thinking: str
    reasons: dict[str, str]
    source: Source  # Who answered. "fallback" is the screen, because the LM was down.
    basis: str | None  # What the LM's scores rest on: "probabilities", "scale" or "verdict".
    calls: list[Call | Incomplete] | None  # Only from styles that write arguments.
    usage: Usage


@dataclass
class Reading:
    """What the LM said of the tools that it was shown, before calibration."""

    scores: dict[str, float]
    basis: Basis | None  # None when a gate answered for the model.
    thinking: str = ""
    reasons: dict[str, str] = field(default_factory=dict)
    calls: list[Call | Incomplete] | None = None


async def ask_lm(
    choice: ToolPredictor, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage, spent: float = 0
) -> Reading:
    """`spent` seconds of the task's deadline are already gone."""
    if (deadline := choice.task.deadline) is None:
        if capabilities(lm).listed_as:
            await apreload()  # It may be fetched, which must not hold up the event loop.
        return await _predict(choice, lm, conversation, tools, usage)
    await off_loop(lambda: preload(lm))  # Loading a model is no part of a selection.
    try:
        return await asyncio.wait_for(_predict(choice, lm, conversation, tools, usage), deadline - spent)
    except TimeoutError:
        late = LateError(
            f"{lm.model} gave no answer within the deadline of {deadline:g} s. Check the server, or raise --deadline."
        )
        capabilities(lm).health.failed(late)
        raise late from None


async def _predict(
    choice: ToolPredictor, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage
) -> Reading:
    inputs, demos = conversation.inputs, await choice.ademos_for(conversation.message)
    if choice.gate and not choice.task.min_tools and capabilities(lm).writes:
        with choice.gate.adapter_for(tools).bound(usage):
            first = await choice.gate.acall(lm=choice.gate.lm or lm, demos=demos, **inputs)
        if not first.use_any_tool_needed.is_yes:
            return Reading({tool.name: 0.0 for tool in tools}, None, first.thinking)
        inputs["notes"] = first.thinking
    with choice.adapter(lm).bound(usage):
        said = await choice.acall(signature=choice.signature_for(tools), lm=lm, demos=demos, **inputs)
    fields = field_names(choice.task)
    verdicts = {tool.name: said[fields[tool.name]] for tool in tools}
    return Reading(
        scores={name: verdict.score for name, verdict in verdicts.items()},
        # With a request for each tool, some may come without probabilities.
        basis=min((verdict.basis for verdict in verdicts.values()), key=lambda basis: basis == "probabilities"),
        thinking=said.get("thinking", ""),
        reasons=said.get("reasons", {}),
        calls=said.calls.written if "calls" in said else None,
    )


def by_screen(program: Program, screen: np.ndarray, source: Source, usage: Usage) -> Selection:
    selection = by_lm(program, program.decide_by_screen(screen), Reading({}, None), usage)
    selection.source = source
    return selection


def by_lm(program: Program, decision: Decision, reading: Reading, usage: Usage) -> Selection:
    offered = {scored: name for name, scored in program.scored_names.items()} if reading.basis else {}
    calls = [call._replace(name=offered[call.name]) for call in reading.calls or () if call.name in offered]
    return Selection(
        tools=decision.tools,
        scores=decision.scores,
        thinking=reading.thinking,
        reasons={offered[name]: reason for name, reason in reading.reasons.items() if name in offered},
        source=decision.route,
        basis=reading.basis,
        calls=None if reading.calls is None else [call for call in calls if call.name in decision.tools],
        usage=usage,
    )


def as_row(conversation: Conversation, selection: Selection) -> dict[str, Any]:
    """A decision as a line of a data file."""
    message, history = conversation.inputs.values()
    row = {"message": message, "tools": selection.tools, "scores": selection.scores, "source": selection.source}
    optional = {"history": history, "thinking": selection.thinking, "reasons": selection.reasons}
    return row | {key: value for key, value in optional.items() if value}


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
            tools = tools.with_settings(task, "Selector")
        else:
            tools = Program(task=Task.parse({"name": "Assistant", **task, "tools": read_tools(tools)}, "Selector"))
        self.choice, self._checked = ToolPredictor(tools, ModelChoice(lm, api_base)), tools.fitted_for
        if task and tools.fitted_for:
            self.check("Selector")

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
        return self.program.thresholds((self.choice.lm or self.choice.chosen_lm()) is not None)

    @property
    def gate(self) -> Predictor | None:
        return self.choice.gate

    def forward(self, message: str, history: Any = None) -> Selection:
        conversation = Conversation.of(message, history)
        screen, spent = self._timed_screen(conversation)
        return self._by_screen(conversation, screen) or blocking(self._by_lm(conversation, screen, spent))

    async def aforward(self, message: str, history: Any = None) -> Selection:
        conversation = Conversation.of(message, history)
        screen, spent = await off_loop(lambda: self._timed_screen(conversation))
        return self._by_screen(conversation, screen) or await self._by_lm(conversation, screen, spent)

    def messages(self, message: str, history: Any = None) -> list[dict[str, Any]]:
        """The prompt as OpenAI-style chat messages, for those who call the model themselves."""
        conversation, program = Conversation.of(message, history), self.program
        screen = self._screen(conversation) if program.scored_task.shortlist else None
        tools = program.shown(screen.relevance if screen else None)
        lm = self.choice.lm or self.choice.chosen_lm()
        return self.choice.messages(conversation, tools, self.choice.demos_for(conversation.message), lm)

    def narrow(self, tools: Sequence[T], messages: Any, top: int | None = None, *, tool_choice: Any = None) -> list[T]:
        """Those of the caller's tool objects that are worth sending with these messages. It calls no model.

        One turn adds at most `top`. If selection fails, it warns and gives them all.
        """
        if top is not None and top < 1:
            raise InputError(f"top must be 1 or more, not {top}.")
        tools = list(tools)
        try:
            kept = narrower_of(self.program).kept(tools, turns_of_request(messages), top, tool_choice)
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
        return self.choice.current_lm()

    def save(self, path: str | Path) -> None:
        """Write the program, atomically."""
        self.program.save(path)

    def load(self, path: str | Path) -> None:
        """Replace the program, and keep the model that this selector was given."""
        self.choice.adopt(open_program(path))
        self.check(path)

    def check(self, where: str | Path) -> None:
        """Warn if the thresholds were fitted for another model, prompt or tools."""
        program = self.program
        self._checked = program.fitted_for
        _warn_if_stale(self.choice, getattr(self.choice.lm, "model", self.choice.model.name(program.task.model)), where)

    def _screen(self, conversation: Conversation) -> Screened | None:
        program = self.program
        return screen_of(program).judge([conversation])[0] if program.screen or self.get_lm() is None else None

    def _timed_screen(self, conversation: Conversation) -> tuple[Screened | None, float]:
        """With the seconds that it took, loading aside."""
        if self.program.screen:
            screen_of(self.program)
        started = time.monotonic()
        return self._screen(conversation), time.monotonic() - started

    def _by_screen(self, conversation: Conversation, screen: Screened | None) -> Selection | None:
        if (program := self.program).fitted_for is not self._checked:  # A parent module has loaded another.
            self.check("saved state")
        if screen is None:
            return None
        alone = self.get_lm() is None or (
            not screen.doubtful and program.may_be_sure(conversation) and program.is_sure(screen.scores)
        )
        return by_screen(program, screen.scores, "screen", Usage()) if alone else None

    async def _by_lm(self, conversation: Conversation, screened: Screened | None, spent: float) -> Selection:
        program, lm, usage = self.program, self.get_lm(), Usage()
        screen, relevance = (screened.scores, screened.relevance) if screened else (None, None)
        ask, health = partial(ask_lm, self.choice, lm, conversation, program.shown(relevance)), capabilities(lm).health
        spare = screen if program.task.screen.fallback else None
        if spare is not None and health.is_down(lambda: ask(Usage())):
            return by_screen(program, spare, "fallback", usage)
        try:
            reading = await ask(usage, spent)
            basis = _trusted_basis(program, getattr(lm, "model", ""), reading.basis)
        except ModelError as error:
            error.usage = usage  # type: ignore[attr-defined]
            if spare is None or (isinstance(error, ReplyError) and not isinstance(error, LateError)):
                raise
            return by_screen(program, spare, "fallback", usage)
        return by_lm(program, program.decide(reading.scores, basis, screen), reading, usage)


def warm_up(selector: Selector, narrows: bool = False) -> None:
    """Load the embedder and an in-process model now, rather than at the first message. Narrowing needs no model."""
    lm, program = None if narrows else selector.get_lm(), selector.program
    if program.task.tools and (lm is None or program.screen):
        screen_of(program).judge([Conversation("Hello")])
    elif narrows:
        open_encoder(program.task.screen.embedder)
    if lm is not None:
        selector.choice.demos_for("Hello")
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
    selector.check(program)
    return selector


def _warn_if_stale(choice: ToolPredictor, model: str, where: str | Path) -> None:
    program, causes = choice.program, []
    if (fitted := program.fitted_for) is None:
        return
    if model.lower() not in (NO_MODEL, fitted.model.lower()):
        causes.append(f"they were fitted for {fitted.model}, not {model}")
    if unfitted := [d.subject for d in program.scored_task.demands if fitted.demands.get(d.subject) != d.setting]:
        causes.append(f"there is a new max_false_calls, min_recall or min_precision: {', '.join(unfitted)}")
    if program.changed_tools:
        causes.append(f"these tools were added or reworded: {', '.join(program.changed_tools)}")
    elif program.lm_route in program.calibration and fitted.prompt != choice.prompt_hash:
        causes.append("the prompt has changed")
    if causes:
        warnings.warn(f"{where}: the thresholds are stale: {'; '.join(causes)}. Compile again.", StaleWarning, 4)


def _trusted_basis(program: Program, model: str, basis: Basis | None) -> Basis | None:
    """None if the calibration was fitted on scores of another kind."""
    fitted = program.fitted_for
    if program.lm_route not in program.calibration or fitted is None or basis in (None, fitted.basis):
        return basis
    if fitted.basis == "probabilities" and model == fitted.model:
        raise ModelError(
            f"The thresholds were fitted on token probabilities, and the server of {model} now gives no "
            "logprobs. Use a server that does, or compile again against this one."
        )
    warnings.warn(
        f"The thresholds are stale: they were fitted on {fitted.basis} scores, and {model} gives "
        f"{basis} scores. Its own verdicts are used. Compile again.",
        StaleWarning,
        stacklevel=2,
    )
    return None
