"""The step that asks the LM which tools apply."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from dspy.adapters.base import prompt_to_openai_messages

from nlt_dspy.catalog.tool import Tool, match_names
from nlt_dspy.models.encoder import Encoder, open_encoder
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo
from nlt_dspy.selector.bridge import ProgramStep, Step
from nlt_dspy.selector.signature import default_instructions, field_name, make_signature
from nlt_dspy.selector.styles.ask import Ask
from nlt_dspy.selector.styles.base import Setting, StyleExchange
from nlt_dspy.selector.styles.calls import Action, Json
from nlt_dspy.selector.styles.format1 import Format1Grid
from nlt_dspy.selector.styles.gate import gate_signature
from nlt_dspy.selector.styles.grid import Grid
from nlt_dspy.selector.styles.names import Names
from nlt_dspy.selector.styles.native import Native
from nlt_dspy.settings import digest

_STYLES: dict[str, Any] = {"grid": Grid, "ask": Ask, "names": Names, "action": Action, "json": Json, "native": Native}
_SEARCHED_CHARS = 10_000
_AFFIRMATIVE = ("YES", "HIGH", "4", "5")


class Choice(ProgramStep):
    def __init__(self, program: Program) -> None:
        super().__init__("message -> tools")
        self.adopt(program)

    def adopt(self, program: Program) -> None:
        learned = program.steps.get("select", Learned())
        self.adopted, self.nearest, self._signature = program, learned.nearest, None
        self._instructions = learned.instructions or default_instructions(program.task)
        self.restore(learned)
        self.gate = Step(gate_signature()) if program.task.style.gate else None
        if self.gate:
            self.gate.restore(program.steps.get("gate", Learned()))

    @property
    def signature(self) -> Any:
        """Built when an optimizer asks for it, since that takes a millisecond a tool."""
        task = self.adopted.tuned_task
        self._signature = self._signature or make_signature(task.tools, task.style, self._instructions)
        return self._signature

    @signature.setter
    def signature(self, signature: Any) -> None:
        self._signature = signature

    @property
    def instructions(self) -> str:
        return self._signature.instructions if self._signature else inspect.cleandoc(self._instructions)

    @property
    def learned(self) -> Learned:
        return super().learned.but(nearest=self.nearest)

    @property
    def prompt_hash(self) -> str:
        tools = self.adopted.shown(np.zeros(len(self.adopted.scored_task.tools)))
        return digest([self.messages(Conversation("?"), tools, []), self.learned])

    def as_demo(self, example: Mapping[str, Any]) -> Demo | None:
        names = self.adopted.scored_task.names
        if "tools" in example:
            given = [example["tools"]] if isinstance(example["tools"], str) else example["tools"]
            labels = set(match_names(given, names).values())
        else:  # Bootstrapped: a verdict for each tool that was shown.
            labels = {name for name in names if example.get(field_name(name)) in _AFFIRMATIVE}
        kept = {key: example[key] for key in ("message", "history", "calls", "thinking", "reasons") if key in example}
        return Demo.parse(kept | {"tools": [name for name in names if name in labels]}, "demo")

    def setting(self, conversation: Conversation, tools: Sequence[Tool]) -> Setting:
        program = self.adopted
        logprobs = not program.fitted_for or program.fitted_for.basis in (None, "probabilities")
        return Setting(program.tuned_task, tools, conversation, "", logprobs, program.layout, bool(self.nearest))

    def style(self, setting: Setting) -> StyleExchange:
        kind = setting.task.style.kind
        return (Format1Grid if (kind, setting.layout) == ("grid", 1) else _STYLES[kind])(setting)

    def messages(self, conversation: Conversation, tools: Sequence[Tool], demos: list[Demo]) -> list[dict[str, Any]]:
        style = self.style(self.setting(conversation, tools))
        return prompt_to_openai_messages(style.prompt(self.instructions, demos))

    def demos_for(self, message: str) -> list[Demo]:
        nearest = self.nearest
        if not nearest or not self.demos:
            return self.shown
        encoder = open_encoder(self.adopted.task.screen.embedder, self.adopted.layout)
        if self.adopted.fitted_for:
            encoder.check(self.adopted.fitted_for.embedder)
        pool = _embedded(encoder, tuple(example["message"] for example in self.demos))
        order = np.argsort(-(pool @ encoder.embed([message[:_SEARCHED_CHARS]])[0]), kind="stable")
        # A message is never its own demo, so scores on training rows stay honest. The nearest goes last.
        found = filter(None, (self.as_demo(self.demos[index]) for index in order[: nearest + 2]))
        key = Demo(message=message).key
        return [demo for demo in found if demo.but(history=()).key != key][:nearest][::-1]


@lru_cache(maxsize=16)
def _embedded(encoder: Encoder, messages: tuple[str, ...]) -> np.ndarray:
    return encoder.embed([message[:_SEARCHED_CHARS] for message in messages])
