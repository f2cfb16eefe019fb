"""Weighing tools against a reading: whether each is spoken of, in what way, and whether its call is due."""

import hashlib
import sqlite3
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from nlt_dspy import limits
from nlt_dspy.encoder.reading import MODEL, Reading, reader, unit
from nlt_dspy.tokenizer import encodable

STANCES = ("asked", "questioned", "refused", "mentioned")
EXAMPLES_WEIGHT, HALF_TAUGHT = 1.5, 2  # As in training.
_TOOL_CHARS = 400
_NO_DISK = OSError, sqlite3.Error
_on_disk: list[Any] = []


class ToolVectors(NamedTuple):
    vectors: np.ndarray
    taught: np.ndarray  # How far each comes from examples.


class Verdicts(NamedTuple):
    """Each has a row for each tool."""

    spoken: np.ndarray  # A logit.
    stances: np.ndarray  # The chance of each of `STANCES`, if the tool is spoken of.
    due: np.ndarray  # The chance that its call is due now, if it is asked for.

    @property
    def called(self) -> np.ndarray:
        """The chance that it is spoken of, asked for, and due."""
        return self.stances[:, 0] * self.due / (1 + np.exp(-self.spoken.clip(-30, 30)))


def weigh(reading: Reading, tools: ToolVectors) -> Verdicts:
    """Each tool takes the window that comes nearest to asking for it."""
    given = {"tools": tools.vectors, "taught": tools.taught}
    best, *others = (reader().heads.run(None, window._asdict() | given)[0] for window in reading.passes)
    for other in others:
        best = np.where(_claim(other) > _claim(best), other, best)
    return Verdicts(best[:, 0], best[:, 1:-1], best[:, -1])


def _claim(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts[:, 1:2] + 0.1) / (1 + np.exp(-verdicts[:, :1]))


def with_examples(described: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> ToolVectors:
    """From the gist of each tool's description, and the sum and the count of those of its examples."""
    vectors = unit(described + EXAMPLES_WEIGHT * sums / (counts[:, None] + HALF_TAUGHT))
    return ToolVectors(vectors.astype(np.float32), (counts / (counts + HALF_TAUGHT)).astype(np.float32))


@cached(LRUCache(4 * limits.TOOLS), condition=threading.Condition())
def gist_of(text: str) -> tuple[np.ndarray, bool]:
    """Of a text about a tool, with whether it is foreign. Lists of tools change, but their texts come again."""
    text = encodable(text[:_TOOL_CHARS])
    if not _on_disk:
        return reader().gist(text)
    key = hashlib.sha256(f"{_version()}{text}".encode()).hexdigest()
    if kept := _on_disk[0].get(key):
        return np.frombuffer(kept[1:], np.float32), bool(kept[0])
    gist, foreign = reader().gist(text)
    with suppress(*_NO_DISK):
        _on_disk[0].set(key, bytes([foreign]) + gist.tobytes())
    return gist, foreign


def keep_gists_in(folder: Path) -> None:
    """So that the next process need not read the same tools again. Without a disk, it only starts more slowly."""
    import diskcache

    with suppress(*_NO_DISK):
        _on_disk[:] = [diskcache.Cache(folder, size_limit=200_000_000)]


@cache
def _version() -> str:
    return hashlib.sha256((MODEL / "heads.onnx").read_bytes()).hexdigest()
