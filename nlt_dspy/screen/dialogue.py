"""Following a dialogue. One head says whether a call is due now, others which tool it would be, and they multiply."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.encoder.reading import unit
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.weights import DialogueWeights, Linear
from nlt_dspy.screen.encoder import Encoder
from nlt_dspy.screen.features import Arrays, Vocabulary
from nlt_dspy.screen.model import lead_over_rivals, weighted
from nlt_dspy.screen.views import Seen, look_at
from nlt_dspy.tools.tool import match_names

_TURNS_READ, _TURN_CHARS, _DECAY, _PRODUCTS_SCALE = 8, 300, 0.7, 2  # Set by hand on development rows.


class DialogueInputs(NamedTuple):
    """One point in a conversation, as the heads read it."""

    dense: np.ndarray
    texts: tuple[str, str]  # The message, and what it answers.
    due: np.ndarray  # The encoder's own chance that each tool's call is due.
    assent: float
    opening: bool


def dialogue_inputs(
    embedder: Encoder, conversation: Conversation, seen: Seen, due: np.ndarray, tools: Sequence[str]
) -> DialogueInputs:
    message, window = seen.whole.vector, seen.reading.passes[0]
    earlier, steps, nothing = conversation.history[-KEPT_TURNS:], conversation.steps, np.zeros_like(message)
    earlier = earlier[: max(0, len(earlier) - len(steps) - bool(steps))]
    spoken = [(i, turn) for i, turn in enumerate(earlier) if turn.role != "tool" and turn.content.strip()]
    spoken = spoken[-_TURNS_READ:]
    vectors = {index: _vector_of(embedder, turn.content[-_TURN_CHARS:]) for index, turn in spoken}
    latest = {turn.role: index for index, turn in spoken}
    said, before = (vectors.get(latest.get(role, -1), nothing) for role in ("assistant", "user"))
    recent = unit(sum((v * _DECAY ** (1 + age) for age, v in enumerate(reversed(vectors.values()))), message))
    last_call = max((index for index, turn in enumerate(earlier) if turn.calls), default=-1)
    since_call = [vectors[index] for index, turn in spoken if turn.role == "user" and index > last_call]
    answered = earlier[latest["assistant"]].content[-_TURN_CHARS:] if "assistant" in latest and not steps else ""
    if results := [turn.content[:_TURN_CHARS] for turn in steps if turn.role == "tool"]:
        said = _vector_of(embedder, results[-1])
    turns_since_call = [min(len(since_call), 3) == count for count in range(4)]
    # In their stored order. The scales were set on development rows: the ridge penalty holds back a small input more.
    inputs = [
        message,
        said,
        before,
        0.4 * _called(earlier[max(last_call, 0) :], tools),
        _called(steps, tools),
        0.5 * np.array([*turns_since_call, not earlier, _is_question(answered), _is_question(conversation.message)]),
        2 * np.array([bool(steps)]),
        2 * recent,
        unit(sum(since_call, message)),
        0.3 * _called(earlier, tools),
        unit(window.tokens[0, 0]),
        unit(window.context[0] @ window.tokens[0]),  # The earlier turns, as read in the light of the message.
        due,
    ]
    dense, texts = np.concatenate(inputs, dtype=np.float32), (conversation.message[-_TURN_CHARS:], answered)
    return DialogueInputs(dense, texts, due, seen.reading.assent, not conversation.history)


@lru_cache(maxsize=8192)
def _vector_of(embedder: Encoder, text: str) -> np.ndarray:
    """A conversation's earlier turns come again with each new one."""
    return look_at(embedder, [Conversation(text)])[0].whole.vector


def _is_question(text: str) -> bool:
    return "?" in text or "？" in text


def _called(turns: Sequence[Turn], tools: Sequence[str]) -> np.ndarray:
    names = set(match_names(dict.fromkeys(call.name for turn in turns for call in turn.calls), tools).values())
    return np.array([tool in names for tool in tools], np.float32)


def with_products(dense: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Adds the products of each pair of a row's main components, since what a reply means depends on the question."""
    parts = unit(dense @ axes[:, :-1].T + axes[:, -1])
    first, second = np.triu_indices(len(axes))
    return np.hstack([dense, _PRODUCTS_SCALE * parts[:, first] * parts[:, second]])


def dialogue_features(heads: np.ndarray, alone: np.ndarray, by_row: Sequence[DialogueInputs]) -> tuple[Arrays, Arrays]:
    """For whether a call is due, and for which tool. `alone` has the scores of the rest of the screen."""
    assent = np.array([[inputs.assent] for inputs in by_row])
    asked = np.array([[_is_question(inputs.texts[1])] for inputs in by_row])
    screened = {"alone": alone, "encoder": logit(np.array([inputs.due for inputs in by_row]), 1e-3)}
    best = {name: values.max(axis=1, keepdims=True) for name, values in screened.items()}
    due = {"head": heads[:, :1], "asked": asked, "assent_if_asked": assent * asked}
    # Tools compete only where the message leaves it open. Turns that each need one tool say nothing about two.
    lead = lead_over_rivals(heads[:, 1:]) * (1 - alone)
    return due | best, {"head": heads[:, 1:], "lead": lead} | screened


def multiplied(due: Arrays, which: Arrays, due_model: Linear, which_model: Linear) -> np.ndarray:
    return sigmoid(weighted(due_model, due)) * sigmoid(weighted(which_model, which))


def opening_features(scores: np.ndarray, alone: np.ndarray) -> Arrays:
    return {"dialogue": logit(scores), "alone": logit(alone)}


class Dialogue:
    """Scores the tools that it was fitted with, in their saved order."""

    def __init__(self, weights: DialogueWeights) -> None:
        self._weights, self._vocabulary = weights, Vocabulary(weights.vocabulary.split("\n"), weights.idf.array)

    def scores(self, inputs: DialogueInputs, alone: np.ndarray) -> np.ndarray:
        weights, values = self._weights, with_products(inputs.dense[None], self._weights.axes.array)
        dense, terms, bias = np.split(weights.heads.array, [values.size, -1], axis=1)
        heads = values @ dense.T + sum(map(self._vocabulary.dot, inputs.texts, np.hsplit(terms, 2))) + bias.T
        scores = multiplied(*dialogue_features(heads, alone[None], [inputs]), weights.due_model, weights.which_model)[0]
        return sigmoid(weighted(weights.opening_model, opening_features(scores, alone))) if inputs.opening else scores
