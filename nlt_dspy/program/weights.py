"""The screen's weights, as JSON."""

import base64
import math
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from nlt_dspy.settings import Frozen

PEAKS, DIALOGUE_FLAGS = 768, 8
PRIOR_SIGNALS, SIGNALS = 4, 7


class Packed(Frozen):
    """An array: its shape, and half-precision bytes in base64."""

    shape: tuple[NonNegativeInt, ...]
    data: str

    @classmethod
    def of(cls, array: np.ndarray) -> "Packed":
        return cls(shape=array.shape, data=base64.b64encode(array.astype("<f2").tobytes()).decode())

    @model_validator(mode="after")
    def _whole(self) -> Self:
        values = np.frombuffer(base64.b64decode(self.data, validate=True), "<f2")
        if values.size != math.prod(self.shape) or not np.isfinite(values).all():
            raise ValueError("these weights are damaged. Restore the file or compile again.")
        return self

    @cached_property
    def array(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.data), "<f2").reshape(self.shape).astype(np.float32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and (self.shape, self.data) == (other.shape, other.data)


class Blend(Frozen):
    """The logistic models that turn a tool's signals into one score. They are shared by all tools."""

    prior: tuple[float, ...] = Field(min_length=2 * PRIOR_SIGNALS + 1, max_length=2 * PRIOR_SIGNALS + 1)
    full: tuple[float, ...] = Field(min_length=2 * SIGNALS + 1, max_length=2 * SIGNALS + 1)
    wordless: tuple[float, ...] | None = Field(default=None, min_length=7, max_length=7)
    rivalry: tuple[float, float, float] = (1.0, 0.0, 0.0)
    sentence_penalty: float = 0.0


class DialogueWeights(Frozen):
    """Two linear heads over a conversation's features, and the logistic models that turn them into scores."""

    vocabulary: str
    idf: Packed
    due: Packed
    which: Packed  # A row for each of the screen's tools.
    due_blend: tuple[float, ...] = Field(min_length=7, max_length=7)
    which_blend: tuple[float, ...] = Field(min_length=7, max_length=7)
    opening_blend: tuple[float, float, float]  # For a message with no history.


class ScreenWeights(Frozen):
    """Each array has one row for each of `tools`, except `idf`, `centre` and `anchors`."""

    embedder: str
    fingerprint: str | None = None  # Of the embedder's files. Format 1 has none.
    tools: tuple[str, ...]
    rows: tuple[NonNegativeInt, ...]
    blend: Blend
    vocabulary: str  # One term a line.
    idf: Packed
    centre: Packed
    about: Packed  # Vectors of the tool's description, and of its name.
    centroids: Packed
    heads: Packed
    bias: Packed
    anchors: Packed | None = None
    version: Literal[1, 2] = 1  # Which features it was fitted on.
    dialogue: DialogueWeights | None = None

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        tools, terms = len(self.tools), len(self.vocabulary.split("\n"))
        width = self.about.shape[-1] if self.about.shape else 0
        wanted = {
            "idf": (terms,),
            "centre": (PEAKS,),
            "about": (tools, 2, width),
            "centroids": (
                tools,
                self.anchors.shape[0] if self.anchors and self.anchors.shape[1:] == (width,) else width,
            ),
            "heads": (tools, width + PEAKS + terms + 1),
            "bias": (tools,),
        }
        shapes = [(getattr(self, name).shape, shape) for name, shape in wanted.items()]
        if dialogue := self.dialogue:
            terms = len(dialogue.vocabulary.split("\n"))
            shapes += [(dialogue.idf.shape, (terms,)), (dialogue.which.shape, (tools, 4 * width + 3 * tools + 1))]
            shapes += [(dialogue.due.shape, (3 * width + 2 * tools + DIALOGUE_FLAGS + 2 * terms + 1,))]
        if len(self.rows) != tools or any(found != shape for found, shape in shapes):
            raise ValueError("the weights do not match its tools and vocabulary. Restore the file or compile again.")
        return self
