"""What a selection gives: the language model's scores, and the tools that were decided on."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import dspy

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.program import Program
from nlt_dspy.screen.screen import Screened
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.tool import Call

Source = Literal["lm", "screen", "both", "fallback"]


class LmScores(NamedTuple):
    """What the LM said of the tools that it was shown, before calibration."""

    scores: dict[str, float]
    basis: Basis | None = None  # None when a gate answered for the model.
    thinking: str = ""
    reasons: Mapping[str, str] = {}
    calls: list[Call | Incomplete] | None = None
    model: str = ""

    @classmethod
    def of(cls, said: dspy.Prediction, fields: Mapping[str, str], model: str) -> Self:
        """`fields` has each tool's output field."""
        verdicts = {name: said[field] for name, field in fields.items() if field in said}
        return cls(
            scores={name: verdict.score for name, verdict in verdicts.items()},
            # With a request for each tool, some may come without probabilities.
            basis=min((verdict.basis for verdict in verdicts.values()), key=lambda basis: basis == "probabilities"),
            thinking=said.get("thinking", ""),
            reasons=said.get("reasons", {}),
            calls=said.calls.written if "calls" in said else None,
            model=model,
        )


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

    @classmethod
    def of(
        cls, program: Program, screened: Screened | None, lm: LmScores | None = None, usage: Usage | None = None
    ) -> Self:
        """Every route ends here, in `Program.decide`. The tools have their present names."""
        said, present = lm or LmScores({}), program.scored.present
        basis = program.trusted_basis(said.model, said.basis)
        tools, scores, source = program.decide(screened.scores if screened else None, lm and lm.scores, basis)
        calls = said.calls and [call._replace(name=present.get(call.name, "")) for call in said.calls]
        return cls(
            tools=tools,
            scores=scores,
            thinking=said.thinking,
            reasons=program.scored.by_name(said.reasons),
            source=source,
            basis=said.basis,
            calls=calls and [call for call in calls if call.name in tools],
            usage=usage or Usage(),
        )


def as_row(conversation: Conversation, selection: Selection) -> dict[str, Any]:
    """A decision as a line of a data file."""
    message, history = conversation.inputs.values()
    row = {"message": message, "tools": selection.tools, "scores": selection.scores, "source": selection.source}
    optional = {"history": history, "thinking": selection.thinking, "reasons": selection.reasons}
    return row | {key: value for key, value in optional.items() if value}
