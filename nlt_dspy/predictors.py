"""The `dspy.Predict` that every step builds on, and the Selector's own."""

import asyncio
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import dspy
import numpy as np
from dspy.adapters.base import prompt_to_openai_messages
from dspy.clients.model_metadata import apreload

from nlt_dspy.concurrency import blocking, off_loop
from nlt_dspy.conversation.conversation import Conversation, check_message
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.errors import InputError, StaleWarning, suggest
from nlt_dspy.lm.adapter import NltAdapter
from nlt_dspy.lm.capabilities import capabilities, preload
from nlt_dspy.lm.faults import LateError
from nlt_dspy.lm.history import trim_trace
from nlt_dspy.lm.models import NO_MODEL, ModelChoice, check_api_base
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.opening import parse_program
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo
from nlt_dspy.program.task import Task
from nlt_dspy.screen.encoder import Encoder, open_encoder
from nlt_dspy.settings import digest
from nlt_dspy.signatures import (
    AFFIRMATIVE,
    default_instructions,
    descriptions,
    edited_descriptions,
    field_names,
    selection_signature,
    verdict_type,
)
from nlt_dspy.styles.by_kind import ADAPTERS, styled_for
from nlt_dspy.styles.grid import Gate, gate_signature
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.tool import Call, Tool

_SEARCHED_CHARS = 10_000


class Predictor(dspy.Predict):
    """A `dspy.Predict` with a default model and adapter of its own. Its saved state holds no LM, and so no key."""

    def __init__(self, signature: Any, lm: Callable[[], Any] | None = None) -> None:
        super().__init__(signature)
        self._declared: Any = self.signature
        self._owners_lm = lm

    def default_lm(self) -> dspy.BaseLM | None:
        return self._owners_lm() if self._owners_lm else dspy.settings.lm

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        """For a call that has not bound one."""
        raise NotImplementedError

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        """A labelled or bootstrapped example in the one form that is saved; None if it does not serve this step."""
        return None

    def forward(self, **arguments: Any) -> dspy.Prediction:
        return blocking(self.aforward(**arguments))

    async def aforward(
        self, lm: Any = None, demos: Any = None, config: Any = None, signature: Any = None, **inputs: Any
    ) -> dspy.Prediction:
        if (lm := lm or self.lm or self.default_lm()) is None:
            raise InputError("This step needs a model, and the screen alone has none. Name one, such as local.")
        signature = self._for_call(dspy.ensure_signature(signature or self.signature), lm)
        if unknown := inputs.keys() - signature.input_fields.keys():
            raise InputError(f"{min(unknown)}: is no input. Give {', '.join(signature.input_fields)}.")
        inputs = dict.fromkeys(signature.input_fields) | inputs
        demos = await self.ademos_for(check_message(inputs.get("message"))) if demos is None else self._as_demos(demos)
        bound = dspy.settings.adapter
        adapter = bound if isinstance(bound, NltAdapter) else self.adapter(lm, inputs)
        # A history has many forms, and DSPy's warning about them would put the user's text in a log.
        with dspy.context(adapter=adapter, warn_on_type_mismatch=False):
            prediction = await super().aforward(lm=lm, demos=demos, config=config or {}, signature=signature, **inputs)
        trim_trace(prediction)
        return prediction

    async def ademos_for(self, message: str) -> list[Demo]:
        return self.all_demos

    @property
    def all_demos(self) -> list[Demo]:
        return self._as_demos(self.demos)

    @property
    def learned(self) -> Learned:
        return Learned(instructions=self._instructions_of(self.signature), demos=tuple(self.all_demos))

    def restore(self, learned: Learned) -> None:
        if learned.instructions and learned.instructions != self._instructions_of(self.signature):
            self.signature: Any = self._declared.with_instructions(learned.instructions)
        self.demos = _examples(learned)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return self.learned.redacted().model_dump(mode="json", exclude_defaults=True)

    def load_state(self, state: dict[str, Any], **_: Any) -> Self:
        self.restore(Learned.parse(state, "saved state"))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets a signature of its own, since `dspy.InferRules` edits it in place."""
        super().__setstate__(state)
        for key in ("signature", "_signature"):
            if signature := state.get(key):
                self.__dict__[key] = signature.with_instructions(signature.instructions)

    def _for_call(self, signature: Any, lm: dspy.BaseLM) -> Any:
        instructions = self._instructions_of(signature)
        return signature if instructions == signature.instructions else signature.with_instructions(instructions)

    def _instructions_of(self, signature: Any) -> str:
        """With a line for each field that was described anew. The prompt's frame covers the others."""
        declared, of_tools = descriptions(self._declared), set(self._tool_fields().values())
        now = {name: text for name, text in descriptions(signature).items() if name not in of_tools}
        if added := now.keys() - declared.keys():
            raise InputError(f"signature: the field {min(added)!r} was added, and this step cannot fill it. Remove it.")
        notes = {f"{name}: ": text for name, text in now.items() if text is not None and text != declared[name]}
        # Saving makes these lines part of the instructions, so a later description replaces its field's line.
        first, *others = signature.instructions.split("\n")
        kept = [line for line in others if not line.startswith(tuple(notes))]
        return "\n".join([first, *kept, *(label + text for label, text in notes.items())])

    def _tool_fields(self) -> dict[str, str]:
        return {}

    def _as_demos(self, examples: Any) -> list[Demo]:
        demos = (example if isinstance(example, Demo) else self.as_demo(example) for example in examples)
        return [demo for demo in demos if demo is not None]


def message_of(example: Any) -> Any:
    """An optimizer gives each predictor the examples of the whole module, whose input may have another name."""
    if "message" in example:
        return example["message"]
    inputs = example.inputs() if getattr(example, "_input_keys", None) else example
    texts = {key: value for key, value in inputs.items() if isinstance(value, str) and key != "tools"}
    if len(texts) != 1:
        raise InputError(
            f"A demo has {', '.join(texts) or 'no text'}, and it is not clear which is the `message`. Add it."
        )
    return next(iter(texts.values()))


def _examples(learned: Learned) -> list[dspy.Example]:
    return [dspy.Example(**d.model_dump(exclude_defaults=True) | {"tools": list(d.tools)}) for d in learned.demos]


class LmScores(NamedTuple):
    """What the LM said of the tools that it was shown, before calibration."""

    scores: dict[str, float]
    basis: Basis | None = None  # None when a gate answered for the model.
    thinking: str = ""
    reasons: Mapping[str, str] = {}
    calls: list[Call | Incomplete] | None = None
    model: str = ""


class ToolPredictor(Predictor):
    """Gives a verdict for each tool. It holds the whole program, because a parent module saves only predictors.

    The signature and the demos are the program as DSPy's optimizers see it. `program` has whatever they did to them.
    """

    def __init__(self, program: Program, model: ModelChoice | None = None) -> None:
        super().__init__("message -> tools")
        self.model = model or ModelChoice()
        self.adopt(program)

    async def ask(
        self, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage, spent: float = 0
    ) -> LmScores:
        """About these tools, within the task's deadline, of which `spent` seconds are gone."""
        if deadline := self.task.deadline:
            await off_loop(lambda: preload(lm))  # Loading a model is no part of a selection.
        elif capabilities(lm).listed_as:
            await apreload()  # DSPy's list of models may be fetched, which must not hold up the event loop.
        try:
            return await asyncio.wait_for(self._read(lm, conversation, tools, usage), deadline and deadline - spent)
        except TimeoutError:
            late = f"{lm.model} gave no answer within the deadline of {deadline:g} s."
            capabilities(lm).health.failed(error := LateError(f"{late} Check the server, or raise --deadline."))
            raise error from None

    async def _read(self, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage) -> LmScores:
        inputs = conversation.inputs | {"demos": await self.ademos_for(conversation.message)}
        if self.gate and not self.task.min_tools and capabilities(lm).writes:
            with self._gate_adapter(tools).bound(usage):
                first = await self.gate.acall(lm=self.gate.lm or lm, **inputs)
            if not first.use_any_tool_needed.is_yes:
                return LmScores({tool.name: 0.0 for tool in tools}, thinking=first.thinking)
            inputs["notes"] = first.thinking
        with self.adapter(lm).bound(usage):
            said = await self.acall(signature=self._signature_for(tools), lm=lm, **inputs)
        fields = self._tool_fields()
        verdicts = {tool.name: said[fields[tool.name]] for tool in tools}
        return LmScores(
            scores={name: verdict.score for name, verdict in verdicts.items()},
            # With a request for each tool, some may come without probabilities.
            basis=min((verdict.basis for verdict in verdicts.values()), key=lambda basis: basis == "probabilities"),
            thinking=said.get("thinking", ""),
            reasons=said.get("reasons", {}),
            calls=said.calls.written if "calls" in said else None,
            model=lm.model,
        )

    def adopt(self, program: Program) -> None:
        learned = program.steps.get("select", Learned())
        self._program, self._signature, self._demos = program, None, _examples(learned)
        self._seen: list[Any] = []  # What the signatures and demos were when `_program` last took them in.
        instructions = learned.instructions or default_instructions(program.task)
        self._declared = selection_signature(program.task, (), instructions)
        self.gate = GatePredictor(self._gate_adapter, self.default_lm) if program.task.style.gate else None
        if self.gate:
            self.gate.restore(program.steps.get("gate", Learned()))

    @property
    def program(self) -> Program:
        # Optimizers change these in place too, so a setter would not notice.
        signatures = [self._signature or self._declared, *([self.gate.signature] if self.gate else [])]
        now = [*((signature, signature.instructions) for signature in signatures), *self._demos]
        if now != self._seen:
            self._program, self._seen = self._with_edits(self._program, signatures[0]), now
        return self._program

    @property
    def task(self) -> Task:
        """The tools as the model is told of them."""
        return self.program.scored.tuned

    @property
    def signature(self) -> Any:
        """Built on first use, since a large catalog is only ever asked about by shortlist."""
        if self._signature is None:
            task = self._program.scored.tuned
            self._signature = selection_signature(task, task.tools, self._declared.instructions)
        return self._signature

    @signature.setter
    def signature(self, signature: Any) -> None:
        """Refuses what a program cannot hold, since a save would lose it."""
        if hasattr(self, "_program"):  # Else this is `dspy.Predict.__init__`.
            signature = dspy.ensure_signature(signature)
            fields, verdict = signature.output_fields, verdict_type(self._program.task.style)
            for name in self._tool_fields().values():
                if name not in fields:
                    fix = "To drop a tool, load the program with tools=."
                    raise InputError(f"signature: the field {name!r} is missing. {fix}")
                if fields[name].annotation != verdict:
                    fix = "For other verdicts, set the style's scale."
                    raise InputError(f"signature: the field {name!r} must keep its type. {fix}")
        self._signature = signature

    def _signature_for(self, tools: Sequence[Tool]) -> Any:
        """With the fields of these tools alone."""
        task = self.task
        if len(tools) == len(task.tools):
            return self.signature
        return selection_signature(task, [task.by_name[tool.name] for tool in tools], self.learned.instructions or "")

    @property
    def demos(self) -> Any:
        return self._demos

    @demos.setter
    def demos(self, demos: Any) -> None:
        if demos and not self.lm and self.model.name(self._program.task.model) == NO_MODEL:
            warnings.warn(
                "This selector has no model, so demos can never act. Give it a model, or use lab.compile, which "
                "fits the screen on the rows.",
                stacklevel=2,
            )
        for demo in demos:
            labels, task = _labels(demo), self._program.scored.task
            if unknown := set(labels) - task.match(labels).keys():
                hint = suggest(min(unknown), task.names)
                raise InputError(f"A demo names {min(unknown)!r}, which is no tool. {hint}")
        self._demos = demos

    @property
    def learned(self) -> Learned:
        return self.program.steps["select"]

    @property
    def all_demos(self) -> list[Demo]:
        return list(self.learned.demos)

    async def ademos_for(self, message: str) -> list[Demo]:
        return await off_loop(lambda: self.demos_for(message)) if self.learned.nearest else self.all_demos

    def demos_for(self, message: str) -> list[Demo]:
        program, demos, nearest = self.program, self.all_demos, self.learned.nearest
        if not nearest or not demos:
            return demos
        encoder = open_encoder(program.task.screen.embedder)
        if program.fitted_for:
            encoder.check(program.fitted_for.embedder)
        pool = _embedded(encoder, tuple(demo.message for demo in demos))
        order = np.argsort(-(pool @ encoder.embed([message[:_SEARCHED_CHARS]])[0]), kind="stable")
        # A message is never its own demo, so scores on training rows stay unbiased. The nearest goes last.
        found, key = [demos[index] for index in order[: nearest + 2]], Demo(message=message).key
        return [demo for demo in found if demo.but(history=()).key != key][:nearest][::-1]

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        task, message = self._program.scored.task, message_of(example)
        if "tools" in example:
            labels = set(task.match(_labels(example)).values())
        elif any(field in example for field in self._tool_fields().values()):
            labels = {name for name, field in self._tool_fields().items() if example.get(field) in AFFIRMATIVE}
        else:
            raise InputError(f"The demo {message!r:.60} has no label. Give it `tools`, a list of names.")
        kept = {key: example[key] for key in ("history", "calls", "today", "thinking", "reasons") if key in example}
        if example.get("augmented") and task.style.thinking == "none":  # A bootstrapped reply's stray words.
            kept.pop("thinking", None)
        if example.get("offered") is not None:
            offered = set(task.match(example["offered"]).values())
            if offered != set(task.names):
                kept["offered"] = [name for name in task.names if name in offered]
        return Demo.parse(kept | {"message": message, "tools": [name for name in task.names if name in labels]}, "demo")

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any] | None = None) -> NltAdapter:
        task, fitted = styled_for(self.task, lm), self.program.fitted_for
        logprobs = not fitted or fitted.basis in (None, "probabilities")
        return ADAPTERS[task.style.kind](task, logprobs, keeps_demos=not self.learned.nearest)

    def messages(
        self, conversation: Conversation, tools: Sequence[Tool], demos: list[Demo], lm: dspy.BaseLM | None = None
    ) -> list[dict[str, Any]]:
        signature = self._signature_for(tools).with_instructions(self.learned.instructions)
        return prompt_to_openai_messages(self.adapter(lm).format(signature, demos, conversation.inputs))

    @property
    def prompt_hash(self) -> str:
        tools = self.program.shown(np.zeros(len(self.task.tools)))
        with on_day(date.min):  # The prompt is the same on every day.
            return digest([self.messages(Conversation("?"), tools, []), self.learned])

    def warn_if_stale(self, where: str | Path) -> None:
        """If the thresholds were fitted for another model, prompt or tools."""
        program, causes = self._program, []
        if (fitted := program.fitted_for) is None:
            return
        model, scored = getattr(self.lm, "model", self.model.name(program.task.model)), program.scored
        if model.lower() not in (NO_MODEL, fitted.model.lower()):
            causes.append(f"they were fitted for {fitted.model}, not {model}")
        if unfitted := [d.subject for d in scored.task.demands if fitted.demands.get(d.subject) != d.setting]:
            causes.append(f"there is a new max_false_calls, min_recall or min_precision: {', '.join(unfitted)}")
        if scored.changed:
            causes.append(f"these tools were added or reworded: {', '.join(scored.changed)}")
        elif program.lm_route in program.calibration and fitted.prompt != self.prompt_hash:
            causes.append("the prompt has changed")
        if causes:
            warnings.warn(f"{where}: the thresholds are stale: {'; '.join(causes)}. Compile again.", StaleWarning, 3)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return self.program.to_json()

    def load_state(self, state: dict[str, Any], **_: Any) -> Self:
        self.adopt(parse_program(state, "saved state"))
        self.warn_if_stale("saved state")
        return self

    def default_lm(self) -> dspy.BaseLM | None:
        if not self.lm:
            check_api_base(self.chosen_lm(), self._program.task)
        return self.chosen_lm()

    def chosen_lm(self) -> dspy.BaseLM | None:
        """Not for calling, since it may lack its server's address."""
        return self.lm or self.model.resolve(self._program.task.model, self._program.task.lm_options)

    def _tool_fields(self) -> dict[str, str]:
        return field_names(self._program.scored.task)

    def _with_edits(self, program: Program, signature: Any) -> Program:
        """The same object if nothing has changed, since its screen is kept with it."""
        demos = tuple(self._as_demos(self._demos))
        before = program.steps.get("select", Learned())
        steps = {"select": before.but(instructions=self._instructions_of(signature), demos=demos)}
        if self.gate:
            steps["gate"] = self.gate.learned
        if program.steps | steps != program.steps:
            program = program.but(steps=program.steps | steps)
        return program.with_descriptions(edited_descriptions(signature, program.scored.tuned))

    def _for_call(self, signature: Any, lm: dspy.BaseLM) -> Any:
        if signature.output_fields.keys().isdisjoint(self._tool_fields().values()):
            raise InputError("signature: it has no tool's field. Start from this predictor's own signature.")
        signature = super()._for_call(signature, lm)
        if lm.supports_decision_requests:  # DSPy refuses any other output for such a model.
            for name in signature.output_fields.keys() - self._tool_fields().values():
                signature = signature.delete(name)
        return signature

    def _gate_adapter(self, tools: Sequence[Tool] | None = None) -> NltAdapter:
        return Gate(self.task, tools or self.task.tools, keeps_demos=not self.learned.nearest)


def _labels(example: Mapping[str, Any]) -> list[str]:
    labels = example.get("tools") or []
    return [labels] if isinstance(labels, str) else list(labels)


@lru_cache(maxsize=16)
def _embedded(encoder: Encoder, messages: tuple[str, ...]) -> np.ndarray:
    return encoder.embed([message[:_SEARCHED_CHARS] for message in messages])


class GatePredictor(Predictor):
    """Says whether a message needs any tool. It uses the tools and the model of the predictor that it guards."""

    def __init__(self, adapter: Callable[[], NltAdapter], lm: Callable[[], Any]) -> None:
        super().__init__(gate_signature(), lm)
        self._adapter = adapter

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        return self._adapter()


class NltModule(dspy.Module):
    """The base of the Selector, the Responder and the Agent."""

    def __init_subclass__(cls) -> None:
        # A subclass that changes `forward` alone expects `acall` and streaming to change with it.
        if "forward" in vars(cls) and "aforward" not in vars(cls):

            async def aforward(self: NltModule, *args: Any, **kwargs: Any) -> Any:
                return await off_loop(lambda: cls.forward(self, *args, **kwargs))

            cls.aforward = aforward

    def named_parameters(self) -> list[tuple[str, Any]]:
        # DSPy does not look inside a predictor.
        gates = [("gate", step.gate) for step in vars(self).values() if isinstance(step, ToolPredictor) and step.gate]
        return [*super().named_parameters(), *gates]

    @property
    def _compiled(self) -> bool:
        return False  # A parent's `save` skips children that are marked as compiled.

    @_compiled.setter
    def _compiled(self, value: bool) -> None:
        pass
