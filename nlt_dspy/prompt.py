"""What a program tells a language model, in order to select: the signature, the demos and the style's adapter."""

from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import dspy
import numpy as np
from dspy.adapters.base import prompt_to_openai_messages

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.lm.adapter import NltAdapter
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo
from nlt_dspy.program.task import Style, Task
from nlt_dspy.screen.encoder import Encoder, open_encoder
from nlt_dspy.settings import digest
from nlt_dspy.signatures import default_instructions, selection_signature
from nlt_dspy.styles.action import Action
from nlt_dspy.styles.ask import Ask
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.decide import Decide
from nlt_dspy.styles.grid import Gate, Grid
from nlt_dspy.styles.json import Json
from nlt_dspy.styles.names import Names
from nlt_dspy.styles.native import Native
from nlt_dspy.tools.tool import Tool

ADAPTERS: dict[str, type[StyleAdapter]] = {
    "grid": Grid,
    "ask": Ask,
    "names": Names,
    "decide": Decide,
    "action": Action,
    "json": Json,
    "native": Native,
}
_SEARCHED_CHARS = 10_000


def styled_for(task: Task, lm: dspy.BaseLM | None) -> Task:
    """A model that can only decide gets that style, whatever the task's."""
    if lm is None or capabilities(lm).writes or task.style.kind == "decide":
        return task
    return task.but(style=Style(kind="decide", listing=task.style.listing))


class SelectionPrompt:
    def __init__(self, program: Program) -> None:
        self._program, self.task = program, program.scored.tuned
        self.learned = program.steps.get("select", Learned())
        self.instructions = self.learned.instructions or default_instructions(program.task)

    def signature(self, tools: Sequence[Tool]) -> Any:
        """With the fields of these tools alone."""
        return selection_signature(self.task, [self.task.by_name[tool.name] for tool in tools], self.instructions)

    def adapter(self, lm: dspy.BaseLM | None) -> NltAdapter:
        task, fitted = styled_for(self.task, lm), self._program.fitted_for
        logprobs = not fitted or fitted.basis in (None, "probabilities")
        return ADAPTERS[task.style.kind](task, logprobs, keeps_demos=not self.learned.nearest)

    def gate_adapter(self, tools: Sequence[Tool]) -> NltAdapter:
        return Gate(self.task, tools, keeps_demos=not self.learned.nearest)

    def demos_for(self, message: str) -> list[Demo]:
        """All of them or, with `nearest`, the most alike. The nearest goes last."""
        program, demos, nearest = self._program, self.learned.demos, self.learned.nearest
        if not nearest or not demos:
            return list(demos)
        encoder = open_encoder(program.task.screen.embedder)
        if program.fitted_for:
            encoder.check(program.fitted_for.embedder)
        pool = _embedded(encoder, tuple(demo.message for demo in demos))
        order = np.argsort(-(pool @ encoder.embed([message[:_SEARCHED_CHARS]])[0]), kind="stable")
        # A message is never its own demo, so scores on training rows stay unbiased.
        found, key = [demos[index] for index in order[: nearest + 2]], Demo(message=message).key
        return [demo for demo in found if demo.but(history=()).key != key][:nearest][::-1]

    def messages(
        self, conversation: Conversation, tools: Sequence[Tool], lm: dspy.BaseLM | None = None
    ) -> list[dict[str, Any]]:
        return self._written(conversation, tools, self.demos_for(conversation.message), lm)

    @property
    def hash(self) -> str:
        tools = self._program.shown(np.zeros(len(self.task.tools)))
        with on_day(date.min):  # The prompt is the same on every day.
            return digest([self._written(Conversation("?"), tools, [], None), self.learned])

    def stale_causes(self, model: str) -> list[str]:
        """How this model, prompt and tools differ from those that the thresholds were fitted for."""
        program, scored, causes = self._program, self._program.scored, []
        if (fitted := program.fitted_for) is None:
            return []
        if model.lower() not in (NO_MODEL, fitted.model.lower()):
            causes.append(f"they were fitted for {fitted.model}, not {model}")
        if unfitted := [d.subject for d in scored.task.demands if fitted.demands.get(d.subject) != d.setting]:
            causes.append(f"there is a new max_false_calls, min_recall or min_precision: {', '.join(unfitted)}")
        if scored.changed:
            causes.append(f"these tools were added or reworded: {', '.join(scored.changed)}")
        elif program.lm_route in program.calibration and fitted.prompt != self.hash:
            causes.append("the prompt has changed")
        return causes

    def _written(
        self, conversation: Conversation, tools: Sequence[Tool], demos: list[Demo], lm: dspy.BaseLM | None
    ) -> list[dict[str, Any]]:
        return prompt_to_openai_messages(self.adapter(lm).format(self.signature(tools), demos, conversation.inputs))


@lru_cache(maxsize=16)
def _embedded(encoder: Encoder, messages: tuple[str, ...]) -> np.ndarray:
    return encoder.embed([message[:_SEARCHED_CHARS] for message in messages])
