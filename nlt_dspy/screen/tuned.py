"""A tuned copy of the embedder, which reads the conversation as one text. Its logits join the screen's scores."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.reading import each, unit
from nlt_dspy.errors import ModelError
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.weights import EmbedderUsage, TunedNetwork, TunedWeights
from nlt_dspy.screen.encoder import Encoder
from nlt_dspy.screen.features import Arrays, in_words
from nlt_dspy.screen.model import weighted
from nlt_dspy.screen.passages import CHARS_A_TOKEN, Passage, context_of, ends

# In tokens, set on development rows. Training time grows with the first.
_TEXT, _MESSAGE, _TURN, _RESULT = 64, 32, 24, 20
PROBE = Conversation("Yes, please go ahead and book it.")
_SAME = 0.9999  # The cosine between the probe's vectors on two machines.


def passage_of(encoder: Encoder, conversation: Conversation) -> Passage:
    """The newest comes first, so the message keeps its positions and the oldest turns are cut."""
    ids, steps = list(encoder.opening), conversation.steps
    if called := [in_words(call.name) for turn in reversed(steps) for call in turn.calls]:
        result = f"result of {', '.join(dict.fromkeys(called))}: {steps[-1].content[: _RESULT * CHARS_A_TOKEN]}"
        ids += encoder.tokenize(result)[:_RESULT] + encoder.closing
    ids += ends(encoder.tokenize, conversation.message, _MESSAGE // 2, _MESSAGE // 2) + encoder.closing
    context = context_of(encoder.tokenize, conversation.earlier, encoder.closing, _TEXT - len(ids), _TURN)
    return Passage(ids + context, len(ids))


class TunedEmbedder:
    """Runs the embedder's own ONNX graph with the tuned matrices in place of its own."""

    def __init__(self, name: str, usage: EmbedderUsage | None, network: TunedNetwork) -> None:
        self._encoder, self._head = Encoder(name, usage, network.matrices), network.head.array
        # A file that was converted on another machine may name its matrices otherwise. The quantized one cannot differ.
        if not self._encoder.quantized and unit(self._pooled(PROBE)) @ unit(network.probe.array) < _SAME:
            raise ModelError(
                f"The tuned weights do not fit this ONNX file of {name}. "
                "Copy the file from the machine that compiled the program, or compile again."
            )

    def logits(self, conversations: Sequence[Conversation]) -> np.ndarray:
        """A row for each: whether a call is due, and then whether it would be each tool."""
        return np.array(each(self._pooled, conversations)) @ self._head[:, :-1].T + self._head[:, -1]

    def _pooled(self, conversation: Conversation) -> np.ndarray:
        passage = passage_of(self._encoder, conversation)
        tokens = self._encoder.token_vectors(passage.ids)
        return np.append(tokens[: passage.message_end].mean(0), tokens.mean(0))


def tuned_features(logits: np.ndarray, scores: np.ndarray) -> Arrays:
    """From the tuned embedder's logits, and the scores of the rest of the screen."""
    return {"tuned": logit(sigmoid(logits[:, :1]) * sigmoid(logits[:, 1:])), "screen": logit(scores)}


def tuned_scores(weights: TunedWeights, logits: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A tool that no training row needed keeps its score."""
    joined = sigmoid(weighted(weights.model, tuned_features(logits, scores)))
    return np.where(np.array(weights.network.rows) > 0, joined, scores)
