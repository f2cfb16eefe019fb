"""Following a dialogue. One head says whether a call is due now, another which tool it would be, and they multiply."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.encoder.heads import Verdicts
from nlt_dspy.encoder.reading import unit
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.weights import DialogueWeights, Linear
from nlt_dspy.screen.encoder import Encoder
from nlt_dspy.screen.features import Arrays, Vocabulary
from nlt_dspy.screen.model import lead_over_rivals, weighted
from nlt_dspy.screen.views import look_at
from nlt_dspy.tools.tool import match_names

Embedded = Callable[[str], np.ndarray]
# All set by hand on development rows.
_TURNS_READ, _TURN_CHARS, _DECAY = 8, 300, 0.7
_LEAST_TOP_SCORE = 0.1
# Each head's inputs in their stored order, with scales. The ridge penalty holds back an input of small scale more.
_DUE_INPUTS = {"message": 1, "said": 1, "before": 1, "last_called": 0.4, "just_called": 1, "flags": 0.5, "resumed": 2}
_WHICH_INPUTS = {"message": 0.5, "said": 1, "recent": 2, "since_call": 1}
_WHICH_INPUTS |= {"last_called": 0.5, "ever_called": 0.3, "just_called": 1}


class DialogueInputs(NamedTuple):
    """One point in a conversation, as the two heads read it."""

    due: np.ndarray
    which: np.ndarray
    texts: tuple[str, str]  # The message, and what it answers.
    assent: float
    opening: bool


def answered_in(conversation: Conversation) -> str:
    """The end of what the assistant last said, if the message answers that."""
    said = (turn.content for turn in reversed(conversation.history[-_TURNS_READ:]) if turn.role == "assistant")
    return "" if conversation.steps else next(filter(str.strip, said), "")[-_TURN_CHARS:]


def dialogue_inputs(
    conversation: Conversation, message: np.ndarray, assent: float, tools: Sequence[str], embedded: Embedded
) -> DialogueInputs:
    """`message` is a vector, and `embedded` gives that of another text."""
    earlier, steps, nothing = conversation.history[-KEPT_TURNS:], conversation.steps, np.zeros_like(message)
    earlier = earlier[: max(0, len(earlier) - len(steps) - bool(steps))]
    spoken = [(i, turn) for i, turn in enumerate(earlier) if turn.role != "tool" and turn.content.strip()]
    spoken = spoken[-_TURNS_READ:]
    vectors = {index: embedded(turn.content[-_TURN_CHARS:]) for index, turn in spoken}
    latest = {turn.role: index for index, turn in spoken}
    said, before = (vectors.get(latest.get(role, -1), nothing) for role in ("assistant", "user"))
    recent = unit(sum((v * _DECAY ** (1 + age) for age, v in enumerate(reversed(vectors.values()))), message))
    last_call = max((index for index, turn in enumerate(earlier) if turn.calls), default=-1)
    since = [vectors[index] for index, turn in spoken if turn.role == "user" and index > last_call]
    if results := [turn.content[:_TURN_CHARS] for turn in steps if turn.role == "tool"]:
        said = embedded(results[-1])
    answered = answered_in(conversation)
    asking = map(_is_question, (answered, conversation.message))
    inputs = {
        "message": message,
        "said": said,
        "before": before,
        "recent": recent,
        "since_call": unit(sum(since, message)),
        "last_called": _called(earlier[max(last_call, 0) :], tools),
        "ever_called": _called(earlier, tools),
        "just_called": _called(steps, tools),
        "flags": np.array([*(min(len(since), 3) == count for count in range(4)), not earlier, *asking]),
        "resumed": np.array([bool(steps)]),
    }
    due, which = (
        np.concatenate([scale * inputs[name] for name, scale in scales.items()], dtype=np.float32)
        for scales in (_DUE_INPUTS, _WHICH_INPUTS)
    )
    texts = conversation.message[-_TURN_CHARS:], answered
    return DialogueInputs(due, which, texts, assent, not conversation.history)


@lru_cache(maxsize=8192)
def vector_of(encoder: Encoder, text: str) -> np.ndarray:
    """A conversation's earlier turns come again with each new one."""
    return look_at(encoder, [Conversation(text)])[0].whole.vector


class Screening(NamedTuple):
    """What the rest of the screen made of some conversations. Each array is conversations by tools."""

    alone: np.ndarray  # Its scores for the message.
    offered: np.ndarray  # Its scores for the turn that the message answers.
    due: np.ndarray  # The encoder's own chance that the tool's call is due.


def encoder_due(verdicts: Verdicts) -> np.ndarray:
    return sigmoid(verdicts.spoken) * verdicts.stances[:, 0] * verdicts.due


def due_features(head: np.ndarray, given: Screening, by_row: Sequence[DialogueInputs]) -> Arrays:
    assent = np.array([[inputs.assent] for inputs in by_row])
    asked = np.array([[_is_question(inputs.texts[1])] for inputs in by_row])
    # "No, just track it" needs a call.
    other = (given.alone * (1 - _leading(given.offered))).max(axis=1, keepdims=True)
    replies = {"asked": asked, "assent_if_asked": assent * asked, "other_tool_if_assent": other * assent}
    return {"head": head, "other_tool": other, "encoder": logit(given.due.max(axis=1, keepdims=True), 1e-3), **replies}


def which_features(heads: np.ndarray, given: Screening, by_row: Sequence[DialogueInputs]) -> Arrays:
    """What was offered counts for a yes, and against after a no."""
    silent, top = 1 - given.alone.max(axis=1, keepdims=True), _leading(given.offered)
    offers = {"offer_if_silent": silent * given.offered, "top_offer_if_silent": silent * top}
    offers["top_offer_if_assent"] = np.array([[inputs.assent] for inputs in by_row]) * top
    screened = {"alone": given.alone, "encoder": logit(given.due, 1e-3)}
    return {"head": heads, "lead": lead_over_rivals(heads), **screened, **offers}


def opening_features(scores: np.ndarray, alone: np.ndarray) -> Arrays:
    return {"dialogue": logit(scores), "alone": logit(alone)}


def _leading(scores: np.ndarray) -> np.ndarray:
    return scores / np.maximum(scores.max(axis=1, keepdims=True), _LEAST_TOP_SCORE)


def _is_question(text: str) -> bool:
    return "?" in text or "？" in text


def multiplied(due: Arrays, which: Arrays, due_model: Linear, which_model: Linear) -> np.ndarray:
    """Squares P(call due), to penalise false calls: acting on a refusal does more harm than asking again."""
    return sigmoid(weighted(due_model, due)) ** 2 * sigmoid(weighted(which_model, which))


class Dialogue:
    """Scores the tools that it was fitted with, in their saved order."""

    def __init__(self, weights: DialogueWeights, tools: Sequence[str]) -> None:
        self.tools, self._weights = tools, weights
        self._vocabulary = Vocabulary(weights.vocabulary.split("\n"), weights.idf.array)

    def scores(self, inputs: DialogueInputs, given: Screening) -> np.ndarray:
        weights = self._weights
        dense, terms, bias = np.split(weights.due.array, [len(inputs.due), -1])
        head = inputs.due @ dense + bias + sum(map(self._vocabulary.dot, inputs.texts, terms.reshape(2, -1)))
        heads = weights.which.array @ np.append(inputs.which, np.float32(1))
        due, which = due_features(head[None], given, [inputs]), which_features(heads[None], given, [inputs])
        scores = multiplied(due, which, weights.due_model, weights.which_model)[0]
        if inputs.opening:
            return sigmoid(weighted(weights.opening_model, opening_features(scores, given.alone[0])))
        return scores


def _called(turns: Sequence[Turn], tools: Sequence[str]) -> np.ndarray:
    names = set(match_names(dict.fromkeys(call.name for turn in turns for call in turn.calls), tools).values())
    return np.array([tool in names for tool in tools], np.float32)
