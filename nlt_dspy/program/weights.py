"""The screen's weights, as JSON."""

import base64
import math
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from nlt_dspy.settings import Frozen

PEAKS = 768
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
    rivalry: tuple[float, float, float] = (1.0, 0.0, 0.0)
    sentence_penalty: float = 0.0


class ScreenWeights(Frozen):
    """Each array has one row for each of `tools`, except `idf` and `centre`."""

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

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        tools, terms = len(self.tools), len(self.vocabulary.split("\n"))
        width = self.about.shape[-1] if self.about.shape else 0
        wanted = {
            "idf": (terms,),
            "centre": (PEAKS,),
            "about": (tools, 2, width),
            "centroids": (tools, width),
            "heads": (tools, width + PEAKS + terms + 1),
            "bias": (tools,),
        }
        if len(self.rows) != tools or any(getattr(self, name).shape != shape for name, shape in wanted.items()):
            raise ValueError("the weights do not match its tools and vocabulary. Restore the file or compile again.")
        return self
