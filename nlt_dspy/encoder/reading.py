"""One pass of the encoder over a message and the turns before it."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nlt_dspy.telemetry import import_onnxruntime
from nlt_dspy.tokenizer import TextTokenizer

MODEL = Path(__file__).with_name("model")
THREADS = min(4, os.cpu_count() or 1)
WINDOW_TOKENS, CONTEXT_TOKENS, TURN_TOKENS, TOOL_TOKENS = 110, 56, 30, 48  # As in training.
LIKELY = 0.5
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|(?<=[。！？])|\n")
_SHORTEST_SENTENCE = 12
_SLACK = 0.6  # A sentence is left out if its chance of being the point falls short of the best by this share.
T = TypeVar("T")


class Pass(NamedTuple):
    """What the heads read of one window."""

    tokens: np.ndarray
    matches: np.ndarray  # The same, as unit vectors.
    gist: np.ndarray  # The whole window, as one.
    context: np.ndarray  # 1 for a token of an earlier turn.


class Sentence(NamedTuple):
    text: str
    tokens: np.ndarray
    point_chance: float  # That it is the person's point, and no background, signature, note or small talk.


class Reading(NamedTuple):
    passes: list[Pass]
    sentences: list[Sentence]  # Only those that may be the point.
    is_whole: bool  # No sentence of the passes was left out.
    foreign: bool  # It is not in English, so nothing else here can be trusted.
    leans: float  # How far it depends on the earlier turns.
    assent: float  # From -1 for a no to 1 for a yes.

    @property
    def point_chance(self) -> float:
        return max(sentence.point_chance for sentence in self.sentences)


class Reader:
    def __init__(self) -> None:
        self.session, self.heads = session_of(MODEL / "reader.onnx"), session_of(MODEL / "heads.onnx")
        self.tokenizer = TextTokenizer((MODEL / "tokenizer.json").read_text("utf-8"))
        self.opening, self.closing = self.tokenizer.frame()

    def read(self, message: str, context: Sequence[int] = ()) -> Reading:
        """`context` has the tokens of the earlier turns. A long message is read in windows."""
        reading = self._read(sentences_in(message), context)
        if len(reading.passes) > 1 and not reading.is_whole:
            # Each window of background is another chance of a false tool, so the rest is read again without it.
            return self._read([sentence.text for sentence in reading.sentences], context)
        return reading

    def _read(self, texts: list[str], context: Sequence[int]) -> Reading:
        windows = each(lambda parts: self._window(parts, context), list(self._windows(texts)))
        best = max(sentence.point_chance for _, sentences, _ in windows for sentence in sentences)
        foreign, leans, assent = next(cues for _, some, cues in windows if any(s.point_chance == best for s in some))
        # The more windows, the more background passes for the point by chance.
        least = 0 if foreign > LIKELY else best * (1 - _SLACK / len(windows) ** 0.5)
        sentences = [sentence for _, some, _ in windows for sentence in some if sentence.point_chance >= least]
        passes = [read for read, _, _ in windows]
        is_whole = len(sentences) == sum(len(some) for _, some, _ in windows)
        return Reading(passes, sentences, is_whole, foreign > LIKELY, leans if context else 0.0, 2 * assent - 1)

    def gist(self, text: str) -> tuple[np.ndarray, bool]:
        """Of a text's opening, as one vector, with whether it is foreign."""
        read, (whole,), (foreign, *_) = self._window([(text, self._tokens(text)[:TOOL_TOKENS])], ())
        # The plain mean keeps words that the learned pooling passes over in a catalog unlike those of training.
        return unit(read.gist[0] + unit(whole.tokens.sum(0))), foreign > LIKELY

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) or self.tokenizer.encode(".")

    def _windows(self, texts: list[str]) -> Iterator[list[tuple[str, list[int]]]]:
        """Whole sentences with their tokens, as many at a time as fit."""
        parts: list[tuple[str, list[int]]] = []
        for sentence in dict.fromkeys(texts):
            ids = self._tokens(sentence)
            for start in range(0, len(ids), WINDOW_TOKENS):
                end = start + WINDOW_TOKENS
                if len(ids[start:end]) + sum(len(earlier) for _, earlier in parts) > WINDOW_TOKENS:
                    yield parts
                    parts = []
                share = slice(len(sentence) * start // len(ids), len(sentence) * end // len(ids))
                parts.append((sentence[share], ids[start:end]))
        yield parts

    def _window(
        self, parts: list[tuple[str, list[int]]], context: Sequence[int]
    ) -> tuple[Pass, list[Sentence], list[float]]:
        ids = [*self.opening, *(token for _, text_ids in parts for token in text_ids), *self.closing]
        types = np.array([[0] * len(ids) + [1] * len(context)], np.int64)
        inputs = {"input_ids": np.array([[*ids, *context]], np.int64), "token_type_ids": types}
        tokens, matches, gist, point_chances, cues = self.session.run(None, inputs)
        sentences, start = [], len(self.opening)
        for text, text_ids in parts:
            span = slice(start, start := start + len(text_ids))
            # A request may share its sentence with much background, so the likelier half of the tokens decides.
            likelier = sorted(point_chances[0, span].tolist())[len(text_ids) // 2 :]
            sentences.append(Sentence(text, tokens[0, span], sum(likelier) / len(likelier)))
        return Pass(tokens, matches, gist, types.astype(np.float32)), sentences, cues[0].tolist()


def reader() -> Reader:
    with _OPENING:
        return _opened()


_OPENING, _opened = threading.Lock(), cache(Reader)


def session_of(path: Path, threads: int = 1, replaced: dict[str, Any] | None = None) -> Any:
    """An ONNX Runtime session. It borrows the memory of the `replaced` weights, so keep those alive."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning starves the language model.
    for name, value in (replaced or {}).items():
        options.add_initializer(name, value)
    # That fusion would merge the graph's own matrices, and so pass over the replaced ones.
    disabled = ["AttentionFusion"] if replaced else None
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"], disabled_optimizers=disabled)


def sentences_in(text: str) -> list[str]:
    """Fragments such as "Hi." or "p.m." join the sentence after them."""
    found = [""]
    for piece in filter(str.strip, _SENTENCE_END.split(text)):
        if len(found[-1]) < _SHORTEST_SENTENCE:
            found[-1] = f"{found[-1]} {piece}".strip()
        else:
            found.append(piece)
    if len(found) > 1 and len(found[-1]) < _SHORTEST_SENTENCE:
        found[-2:] = [" ".join(found[-2:])]
    return found


def each(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Side by side, but never in one batch: an 8-bit network scales by all that is in a run."""
    alone = len(items) < 4 or threading.current_thread().name.startswith(__name__)
    return list((map if alone else _pool(os.getpid()).map)(function, items))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, __name__)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), 1e-9)
