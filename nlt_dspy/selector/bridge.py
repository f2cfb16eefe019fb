"""The bridge to DSPy: the only file that knows how it traces, saves and copies predictors."""

from collections.abc import Mapping
from typing import Any

import dspy

from nlt_dspy.concurrency import blocking, off_loop
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.opening import parse_program
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo
from nlt_dspy.selector.exchange import Exchange


class Step(dspy.Predict):
    """A predictor that talks through an `Exchange` in place of the global adapter, which optimizers' own prompts need.

    Its saved state holds no LM, and so no key or endpoint.
    """

    def forward(self, **arguments: Any) -> dspy.Prediction:
        return blocking(self.aforward(**arguments))

    async def aforward(
        self, exchange: Exchange[Any], lm: dspy.BaseLM, usage: Usage, demos: list[Demo], **inputs: Any
    ) -> dspy.Prediction:
        """The prediction's `result` is the exchange's. Only the signature's fields reach the trace."""
        with self._stream_context():
            result = await exchange.run(self.lm or lm, self.instructions, demos, self.config, usage)
        self._forward_postprocess([exchange.fields(result)], None, inputs)
        return dspy.Prediction(result=result)

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        """A labelled or bootstrapped example in the one form that is saved; None if it does not serve this step."""
        return None

    @property
    def instructions(self) -> str:
        return self.signature.instructions

    @property
    def shown(self) -> list[Demo]:
        return [demo for example in self.demos if (demo := self.as_demo(example)) is not None]

    @property
    def learned(self) -> Learned:
        return Learned(instructions=self.instructions, demos=tuple(self.shown))

    def restore(self, learned: Learned) -> None:
        if learned.instructions and learned.instructions != self.instructions:
            self.signature: Any = self.signature.with_instructions(learned.instructions)
        self.demos = [
            dspy.Example(**demo.model_dump(exclude_defaults=True) | {"tools": list(demo.tools)})
            for demo in learned.demos
        ]

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return self.learned.model_dump(mode="json", exclude_defaults=True)

    def load_state(self, state: dict[str, Any], **_: Any) -> "Step":
        self.restore(Learned.parse(state, "saved state"))
        return self


class ProgramStep(Step):
    """Carries the whole program, because a parent module saves only predictors, and their fields by position."""

    adopted: Program
    gate: Step | None = None  # Held here, so that loading can add one.

    def adopt(self, program: Program) -> None:
        raise NotImplementedError

    @property
    def program(self) -> Program:
        """The adopted program, with whatever an optimizer has since done to this predictor and its gate."""
        program = self.adopted.with_step("select", self.learned)
        return program.with_step("gate", self.gate.learned) if self.gate else program

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return self.program.to_json()

    def load_state(self, state: dict[str, Any], **_: Any) -> "ProgramStep":
        self.adopt(parse_program(state, "saved state"))
        return self


class Part(dspy.Module):
    """The base of the product's modules."""

    def __init_subclass__(cls) -> None:
        # A subclass that changes `forward` alone expects `acall` and streaming to change with it.
        if "forward" in vars(cls) and "aforward" not in vars(cls):

            async def aforward(self: Part, *args: Any, **kwargs: Any) -> Any:
                return await off_loop(lambda: cls.forward(self, *args, **kwargs))

            cls.aforward = aforward

    def named_parameters(self) -> list[tuple[str, Any]]:
        # DSPy does not look inside a predictor.
        gates = [("gate", step.gate) for step in vars(self).values() if isinstance(step, ProgramStep) and step.gate]
        return [*super().named_parameters(), *gates]

    @property
    def _compiled(self) -> bool:
        return False  # A parent's `save` skips children that are marked as compiled.

    @_compiled.setter
    def _compiled(self, value: bool) -> None:
        pass
