"""The screen's weights, as JSON."""

import base64
import math
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from nlt_dspy.settings import Frozen

PEAKS, DIALOGUE_FLAGS = 768, 8  # How many inputs of these two kinds the ridge heads have.
GIST = 384  # The width of the encoder's vectors.
Linear = dict[str, float]  # A weight for each feature by name, and "bias". A missing weight is zero.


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


class Matrix(Frozen):
    """Signed bytes in base64, row by row, and a scale for each column."""

    shape: tuple[PositiveInt, PositiveInt]
    data: str
    scales: Packed

    @classmethod
    def of(cls, array: np.ndarray, levels: int) -> "Matrix":
        """Each column's largest value becomes `levels`."""
        scales = Packed.of(np.maximum(np.abs(array).max(axis=0) / levels, np.finfo("f2").tiny))
        values = np.clip(np.round(array / scales.array), -levels, levels).astype(np.int8)
        return cls(shape=array.shape, data=base64.b64encode(values.tobytes()).decode(), scales=scales)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        size = len(base64.b64decode(self.data, validate=True))
        if size != math.prod(self.shape) or self.scales.shape != self.shape[1:]:
            raise ValueError("these weights are damaged. Restore the file or compile again.")
        return self

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.data), np.int8).reshape(self.shape)


class EmbedderUsage(Frozen):
    """Which of an embedder's files is run, and how."""

    pooling: Literal["mean", "words", "cls", "lasttoken"] = "mean"  # "words" is the mean without the markers.
    prefix: str = ""
    window: PositiveInt = 128  # Tokens. A longer text goes in several windows.
    quantized: bool = False


class ScreenModel(Frozen):
    """Joins a tool's features into one score. All tools share it."""

    fitted: Linear
    wordless: Linear = Field(default={})  # For a message whose words the rows do not have.
    rivalry: Linear = Field(default={"logit": 1.0})
    sentence_penalty: float = 0.0  # In logits: how much less one sentence counts than the whole message.
    trust: float = 1.0  # How far it moves a tool's logit from the encoder's.


class DialogueWeights(Frozen):
    """Ridge heads over a conversation, and the logistic models that turn them into scores."""

    vocabulary: str
    idf: Packed
    axes: Packed  # The main components of the inputs. The heads also read their products.
    heads: Packed  # A row for "a call is due", then one for each of the screen's tools.
    due_model: Linear
    which_model: Linear
    opening_model: Linear  # For a message with no history.


class TunedNetwork(Frozen):
    """What `finetune` trained."""

    matrices: dict[str, Matrix]  # By their names in the embedder's ONNX graph.
    head: Packed  # A row for "a call is due", then one for each of the screen's tools. The last column is the bias.
    probe: Packed  # Its vector for a fixed text, which shows on loading that the matrices took their places.
    rows: tuple[NonNegativeInt, ...]  # How many of its training rows needed each tool.


class TunedWeights(Frozen):
    network: TunedNetwork
    model: Linear  # Joins its logits with the scores of the rest of the screen.


class ScreenWeights(Frozen):
    """The model, and the arrays that its features read, by name."""

    embedder: str
    usage: EmbedderUsage | None = None  # None is what the embedder's own files say.
    fingerprint: str | None = None  # Of the embedder's files and usage.
    tools: tuple[str, ...]
    rows: tuple[NonNegativeInt, ...]
    model: ScreenModel
    vocabulary: str  # One term a line.
    idf: Packed
    by_tool: dict[str, Packed]  # Each has a row for each of `tools`.
    shared: dict[str, Packed]
    dialogue: DialogueWeights | None = None
    tuned: TunedWeights | None = None
    # By the encoder's stances: how far the rows count a tool that is only questioned, refused or mentioned.
    counted: dict[str, float] = Field(default={})
    spared: tuple[str, ...] = ()  # Tools that no stance lowers, so that their `min_recall` holds.

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        found = {name: packed.shape for name, packed in (self.by_tool | self.shared | {"idf": self.idf}).items()}
        tools, terms = len(self.tools), len(self.vocabulary.split("\n"))
        anchors, width = (*found.get("anchors", ()), 0, 0)[:2]
        wanted = {"idf": (terms,), "peak_centre": (PEAKS,), "bias": (tools,), "kernel_weights": (tools, anchors)}
        wanted |= dict.fromkeys(("description", "name", "keyword"), (tools, width))
        wanted["head"] = (tools, width + PEAKS + terms + 1)
        shapes = [(found.get(name), shape) for name, shape in wanted.items()]
        if "vector" in found or "taught" in found:
            shapes += [(found.get("vector"), (tools, GIST)), (found.get("taught"), (tools,))]
        shapes += [(found[name][:1], (tools,)) for name in self.by_tool]
        if dialogue := self.dialogue:
            terms = len(dialogue.vocabulary.split("\n"))
            inputs, axes = 5 * width + 2 * GIST + 4 * tools + DIALOGUE_FLAGS, (*dialogue.axes.shape, 0)[0]
            shapes += [(dialogue.idf.shape, (terms,)), (dialogue.axes.shape, (axes, inputs + 1))]
            shapes += [(dialogue.heads.shape, (1 + tools, inputs + math.comb(axes + 1, 2) + 2 * terms + 1))]
        if network := self.tuned and self.tuned.network:
            shapes += [(network.head.shape, (1 + tools, 2 * width + 1)), (network.probe.shape, (2 * width,))]
            shapes += [((len(network.rows),), (tools,))]
        if len(self.rows) != tools or any(found != shape for found, shape in shapes):
            raise ValueError("the weights do not match its tools and vocabulary. Restore the file or compile again.")
        return self
