"""The Selector's predictor. It shows a program to DSPy as a signature and demos, and takes DSPy's edits back in."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import dspy

from nlt_dspy.concurrency import off_loop
from nlt_dspy.errors import InputError, StaleWarning, suggest
from nlt_dspy.lm.adapter import NltAdapter
from nlt_dspy.lm.models import NO_MODEL, ModelChoice, check_api_base
from nlt_dspy.predictors import Predictor, as_examples, message_of
from nlt_dspy.program.opening import parse_program
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo
from nlt_dspy.prompt import SelectionPrompt
from nlt_dspy.signatures import AFFIRMATIVE, check_tool_fields, edited_descriptions, field_names
from nlt_dspy.styles.grid import gate_signature


class ToolPredictor(Predictor):
    """Gives a verdict for each tool. It holds the whole program, because a parent module saves only predictors."""

    def __init__(self, program: Program, model: ModelChoice | None = None) -> None:
        super().__init__("message -> tools")
        self.model = model or ModelChoice()
        self.adopt(program)

    def adopt(self, program: Program) -> None:
        prompt = SelectionPrompt(program)
        self._program, self._signature, self._demos = program, None, as_examples(prompt.learned)
        self._declared = prompt.signature(())
        self._seen: list[Any] = []  # What the signatures and demos were when `_program` last took them in.
        self.gate = GatePredictor(self._gate_adapter, self.default_lm) if program.task.style.gate else None
        if self.gate:
            self.gate.restore(program.steps.get("gate", Learned()))

    @property
    def program(self) -> Program:
        """With whatever was done to the signatures and demos."""
        # Optimizers change these in place too, so a setter would not notice.
        signatures = [self._signature or self._declared, *([self.gate.signature] if self.gate else [])]
        now = [*((signature, signature.instructions) for signature in signatures), *self._demos]
        if now != self._seen:
            self._program, self._seen = self._with_edits(self._program, signatures[0]), now
        return self._program

    @property
    def prompt(self) -> SelectionPrompt:
        return SelectionPrompt(self.program)

    @property
    def signature(self) -> Any:
        """Built on first use, since that is slow for a large catalog, and the screen alone never needs it."""
        if self._signature is None:
            self._signature = SelectionPrompt(self._program).signature(self._program.scored.task.tools)
        return self._signature

    @signature.setter
    def signature(self, signature: Any) -> None:
        if hasattr(self, "_program"):  # Else this is `dspy.Predict.__init__`.
            check_tool_fields(signature := dspy.ensure_signature(signature), self._program.scored.task)
        self._signature = signature

    @property
    def demos(self) -> Any:
        return self._demos

    @demos.setter
    def demos(self, demos: Any) -> None:
        if demos and self._model_name == NO_MODEL:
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

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        return self.prompt.adapter(lm)

    def as_demo(self, example: Mapping[str, Any]) -> Demo:
        """From a labelled example, or from a bootstrapped one, which may have only the verdicts."""
        message, task = message_of(example), self._program.scored.task
        fields = field_names(task)
        if "tools" in example:
            labels = set(task.match(_labels(example)).values())
        elif any(field in example for field in fields.values()):
            labels = {name for name, field in fields.items() if example.get(field) in AFFIRMATIVE}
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

    async def ademos_for(self, message: str) -> list[Demo]:
        prompt = self.prompt
        return await off_loop(lambda: prompt.demos_for(message)) if prompt.learned.nearest else [*prompt.learned.demos]

    def default_lm(self) -> dspy.BaseLM | None:
        if not self.lm:
            check_api_base(self.chosen_lm(), self._program.task)
        return self.chosen_lm()

    def chosen_lm(self) -> dspy.BaseLM | None:
        """Not for calling, since it may lack its server's address."""
        return self.lm or self.model.resolve(self._program.task.model, self._program.task.lm_options)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return self.program.to_json()

    def load_state(self, state: dict[str, Any], **_: Any) -> Self:
        self.adopt(parse_program(state, "saved state"))
        self.warn_if_stale("saved state")
        return self

    def warn_if_stale(self, where: str | Path) -> None:
        if causes := self.prompt.stale_causes(self._model_name):
            warnings.warn(f"{where}: the thresholds are stale: {'; '.join(causes)}. Compile again.", StaleWarning, 3)

    @property
    def _model_name(self) -> str:
        return getattr(self.lm, "model", self.model.name(self._program.task.model))

    def _gate_adapter(self) -> NltAdapter:
        return self.prompt.gate_adapter(self.prompt.task.tools)

    def _tool_fields(self) -> set[str]:
        return set(field_names(self._program.scored.task).values())

    def _for_call(self, signature: Any, lm: dspy.BaseLM) -> Any:
        if self._tool_fields().isdisjoint(signature.output_fields):
            raise InputError("signature: it has no tool's field. Start from this predictor's own signature.")
        signature = super()._for_call(signature, lm)
        if lm.supports_decision_requests:  # DSPy refuses any other output for such a model.
            for name in signature.output_fields.keys() - self._tool_fields():
                signature = signature.delete(name)
        return signature

    def _with_edits(self, program: Program, signature: Any) -> Program:
        """The same object if nothing has changed, since its screen is kept with it."""
        before = program.steps.get("select", Learned())
        steps = {"select": before.but(instructions=self._instructions_of(signature), demos=tuple(self.all_demos))}
        if self.gate:
            steps["gate"] = self.gate.learned
        if program.steps | steps != program.steps:
            program = program.but(steps=program.steps | steps)
        return program.with_descriptions(edited_descriptions(signature, program.scored.tuned))


class GatePredictor(Predictor):
    """Says whether a message needs any tool. It uses the tools and the model of the predictor that it guards."""

    def __init__(self, adapter: Callable[[], NltAdapter], lm: Callable[[], Any]) -> None:
        super().__init__(gate_signature(), lm)
        self._adapter = adapter

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        return self._adapter()


def _labels(example: Mapping[str, Any]) -> list[str]:
    labels = example.get("tools") or []
    return [labels] if isinstance(labels, str) else list(labels)
