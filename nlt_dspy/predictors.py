"""The `dspy.Predict` and the `dspy.Module` that every step builds on."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import dspy

from nlt_dspy.concurrency import blocking, off_loop
from nlt_dspy.conversation.conversation import check_message
from nlt_dspy.errors import InputError
from nlt_dspy.lm.adapter import NltAdapter
from nlt_dspy.lm.history import trim_trace
from nlt_dspy.program.program import Learned
from nlt_dspy.program.row import Demo
from nlt_dspy.signatures import descriptions


class Predictor(dspy.Predict):
    """A `dspy.Predict` with a default model and adapter of its own, and a saved state that is safe to share.

    DSPy's own state would hold the LM's settings, and demos with their secrets.
    """

    demo_keys: tuple[str, ...] = ()  # What a demo keeps beside the message and the history. The first is the output.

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
        if not self.demo_keys or not example.get(self.demo_keys[0]):
            return None
        kept = {key: example.get(key) for key in ("history", *self.demo_keys)}
        return Demo.parse(kept | {"message": message_of(example)}, "demo")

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
        self.demos = as_examples(learned)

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
        declared, of_tools = descriptions(self._declared), self._tool_fields()
        now = {name: text for name, text in descriptions(signature).items() if name not in of_tools}
        if added := now.keys() - declared.keys():
            raise InputError(f"signature: the field {min(added)!r} was added, and this step cannot fill it. Remove it.")
        notes = {f"{name}: ": text for name, text in now.items() if text is not None and text != declared[name]}
        # Saving makes these lines part of the instructions, so a later description replaces its field's line.
        first, *others = signature.instructions.split("\n")
        kept = [line for line in others if not line.startswith(tuple(notes))]
        return "\n".join([first, *kept, *(label + text for label, text in notes.items())])

    def _tool_fields(self) -> set[str]:
        return set()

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


def as_examples(learned: Learned) -> list[dspy.Example]:
    return [dspy.Example(**d.model_dump(exclude_defaults=True) | {"tools": list(d.tools)}) for d in learned.demos]


class NltModule(dspy.Module):
    """The base of the Selector, the Responder and the Agent."""

    def __init_subclass__(cls) -> None:
        # A subclass that changes `forward` alone expects `acall` and streaming to change with it.
        if "forward" in vars(cls) and "aforward" not in vars(cls):

            async def aforward(self: NltModule, *args: Any, **kwargs: Any) -> Any:
                return await off_loop(lambda: cls.forward(self, *args, **kwargs))

            cls.aforward = aforward

    @property
    def _compiled(self) -> bool:
        return False  # A parent's `save` skips children that are marked as compiled.

    @_compiled.setter
    def _compiled(self, value: bool) -> None:
        pass
