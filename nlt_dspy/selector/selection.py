"""What a selector gives back."""

from typing import Any, Literal

import dspy
import numpy as np

from nlt_dspy.catalog.grounding import Incomplete
from nlt_dspy.catalog.tool import Call
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.program import Decision, Program
from nlt_dspy.selector.styles.base import Reading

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
