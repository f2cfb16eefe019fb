"""Text to token vectors, by an ONNX sentence embedder."""

import hashlib
import threading
from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from nlt_dspy.encoder.reading import THREADS, each, reader, session_of, unit
from nlt_dspy.errors import ModelError, NltError
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.program.weights import EmbedderUsage, Matrix
from nlt_dspy.screen.embedders import QUANTIZED_SUFFIX, SCALE_SUFFIX, find_embedder
from nlt_dspy.telemetry import import_onnxruntime
from nlt_dspy.tokenizer import TextTokenizer

# Tokens a word, set by hand: an English tokenizer stays under the first for English, and passes the second for others.
_ENGLISH_RATE, _FOREIGN_RATE = 1.5, 2.2
_FOREIGN = "möchte wissen warum vorrei sapere quando quiero cambiar voudrais savoir"
_UNRELATED = (
    "the volcano erupted at dawn",
    "please reset my password",
    "how much flour goes in a pancake?",
    "she plays the cello",
    "interest rates rose again",
    "is there a train to the coast?",
    "my knee hurts when I run",
    "who painted this portrait?",
)


class Window(NamedTuple):
    """As much of a text as the embedder reads at once."""

    pooled: np.ndarray  # One vector, weighted by the window's length.
    tokens: np.ndarray  # A vector for each token, in order, without markers.


class Encoder:
    """The `tuned` matrices replace those of the same names in the graph."""

    def __init__(self, name: str, usage: EmbedderUsage | None, tuned: Mapping[str, Matrix] | None = None) -> None:
        try:
            self.name, self._embedder = name, find_embedder(name, usage)
            self.quantized = self._embedder.usage.quantized
            arrays = _initializers(tuned or {}, self.quantized)
            borrowed = import_onnxruntime().OrtValue.ortvalue_from_numpy
            self._tuned = {key: borrowed(array) for key, array in arrays.items()}
            if name == DEFAULT_EMBEDDER and not tuned:
                self._tokenizer, self._session = reader().tokenizer, reader().session
            else:
                self._tokenizer = TextTokenizer(self._embedder.tokenizer.read_text("utf-8"))
                self._session = session_of(self._embedder.model, 1 if self.quantized else THREADS, self._tuned)
        except NltError:
            raise
        except Exception as error:
            raise ModelError(
                f"The embedder {name!r} cannot be loaded ({str(error).partition(chr(10))[0]}). "
                "It must be the hub id or the folder of a sentence-transformers model, with a tokenizer.json."
            ) from None
        self.tokenize = self._tokenizer.encode
        self._inputs = [spec.name for spec in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name
        opening, self.closing = self._tokenizer.frame()
        self.opening = opening + self.tokenize(self._embedder.usage.prefix.rstrip())
        self._window = self._embedder.usage.window - len(self.opening + self.closing)
        english, foreign = (len(self.tokenize(text)) / len(text.split()) for text in (_UNRELATED[1], _FOREIGN))
        self.knows_only_english = english < _ENGLISH_RATE and foreign > _FOREIGN_RATE

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the vectors would."""
        tokenizer, model, usage = self._embedder
        # Converting gives other bytes on another machine, so a converted file stands for the weights that it came from.
        source = model.with_name("source.sha256")
        hashed = hashlib.sha256(repr(tuple(dict(usage).values())).encode())
        for path in (tokenizer, source if source.exists() else model):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: hashed)
        return hashed.hexdigest()[:16]

    def embed(self, texts: list[str]) -> np.ndarray:
        """One unit vector a text."""
        return unit(np.array([sum(window.pooled for window in windows) for windows in self.windows(texts)]))

    def check(self, fingerprint: str | None, width: int | None = None) -> None:
        if (fingerprint and fingerprint != self.fingerprint) or (width and width != self.width):
            raise ModelError(
                f"{self.name} is not the embedder that the program was fitted with: its files have changed. "
                "Restore them, or compile again."
            )

    @cached_property
    def width(self) -> int:
        return self.embed(["a"]).shape[1]

    @cached_property
    def baseline(self) -> float:
        """The cosine between unrelated texts, which is near 0 for some embedders and 0.7 for others."""
        vectors = self.embed(list(_UNRELATED))
        return float((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean())

    def likeness(self, cosines: np.ndarray) -> np.ndarray:
        """Cosines on a scale from 0 for unrelated texts to 1 for the same text, whatever the embedder."""
        return (cosines - self.baseline) / (1 - self.baseline)

    def windows(self, texts: list[str]) -> list[list[Window]]:
        """For each text, at least one window. Together they cover all of it."""
        owners, rows = [], []
        for index, ids in enumerate(map(self.tokenize, texts)):
            for start in range(0, max(len(ids), 1), self._window):
                owners.append(index)
                rows.append(self.opening + ids[start : start + self._window] + self.closing)
        found: list[list[Window]] = [[] for _ in texts]
        for index, tokens in zip(owners, each(self.token_vectors, rows), strict=True):
            pooling, words = self._embedder.usage.pooling, tokens[len(self.opening) : len(tokens) - len(self.closing)]
            words = words if len(words) else tokens
            pooled = {"mean": tokens, "words": words, "cls": tokens[:1], "lasttoken": tokens[-1:]}[pooling]
            found[index].append(Window(pooled.mean(0) * len(words if pooling == "words" else tokens), words))
        return found

    def token_vectors(self, row: list[int]) -> np.ndarray:
        ids = np.array([row], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self._session.run([self._output], {name: feeds[name] for name in self._inputs})[0][0]


def _initializers(matrices: Mapping[str, Matrix], quantized: bool) -> dict[str, np.ndarray]:
    if not quantized:
        return {name: matrix.values * matrix.scales.array for name, matrix in matrices.items()}
    values = {name + QUANTIZED_SUFFIX: matrix.values for name, matrix in matrices.items()}
    return values | {name + SCALE_SUFFIX: matrix.scales.array for name, matrix in matrices.items()}


def open_encoder(name: str, usage: EmbedderUsage | None = None) -> Encoder:
    with _OPENING:
        return _opened(name, usage)


_OPENING, _opened = threading.Lock(), cache(Encoder)
