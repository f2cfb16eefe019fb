"""Text to vectors, with an ONNX sentence embedder from the Hugging Face hub or a folder."""

import hashlib
import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nlt_dspy.errors import ModelError
from nlt_dspy.models.tokenizer import TextTokenizer

_WINDOW = 128  # Sentence embedders are trained on texts about this long; longer ones go in windows.
_BATCH_TOKENS = 2048
_MODEL_FILES = ("onnx/model.onnx", "model.onnx")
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
    """Part of a text: which text, and a vector for each of its tokens."""

    text: int
    tokens: np.ndarray


class Encoder:
    def __init__(self, name: str) -> None:
        import onnxruntime

        self.name = name
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning starves the LM.
        options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        try:
            self._files = _find(name, ("tokenizer.json",)), _find(name, _MODEL_FILES)
            self._tokenizer = TextTokenizer(Path(self._files[0]).read_text("utf-8"))
            self._session = onnxruntime.InferenceSession(self._files[1], options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ModelError(
                f"The embedder {name!r} cannot be loaded ({str(error).splitlines()[0]}). "
                "It must be a hub id or a folder with tokenizer.json and onnx/model.onnx."
            ) from None
        self._inputs = [spec.name for spec in self._session.get_inputs()]
        self._opening, self._closing = self._tokenizer.frame()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its files."""
        hashed = hashlib.sha256()
        for path in self._files:
            with Path(path).open("rb") as file:
                hashlib.file_digest(file, lambda: hashed)
        return hashed.hexdigest()[:16]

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

    def windows(self, texts: list[str]) -> list[Window]:
        """Token vectors for the whole of each text, in order."""
        pieces = []
        for index, text in enumerate(texts):
            ids = self._tokenizer.encode(text)
            for start in range(0, max(len(ids), 1), _WINDOW):
                pieces.append((index, self._opening + ids[start : start + _WINDOW] + self._closing))
        order = sorted(range(len(pieces)), key=lambda i: -len(pieces[i][1]))
        found: dict[int, np.ndarray] = {}
        while len(found) < len(order):
            batch = order[len(found) :][: max(1, _BATCH_TOKENS // len(pieces[order[len(found)]][1]))]
            found.update(zip(batch, self._run([pieces[i][1] for i in batch]), strict=True))
        return [Window(index, found[i]) for i, (index, _) in enumerate(pieces)]

    def embed(self, texts: list[str]) -> np.ndarray:
        """One unit vector a text."""
        windows = self.windows(texts)
        sums = np.zeros((len(texts), windows[0].tokens.shape[1]), np.float32)
        for window in windows:
            sums[window.text] += window.tokens.sum(0)
        return unit(sums)

    def _run(self, rows: list[list[int]]) -> list[np.ndarray]:
        ids = np.zeros((len(rows), len(rows[0])), np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        feeds: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        vectors = self._session.run(None, {name: feeds[name] for name in self._inputs})[0]
        return [vectors[index, : len(row)] for index, row in enumerate(rows)]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), 1e-9)


def _find(name: str, files: tuple[str, ...]) -> str:
    if Path(name).is_dir():
        return str(next((Path(name, file) for file in files if Path(name, file).exists()), Path(name, files[0])))
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache comes first: a start-up must not wait for the network, nor change its embedder unasked.
    for file in files:
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return cached
    return hf_hub_download(name, files[0])


@cache
def open_encoder(name: str) -> Encoder:
    return Encoder(name)
