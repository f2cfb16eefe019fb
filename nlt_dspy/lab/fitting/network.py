"""Training the embedder's matrices and a linear head with PyTorch, for the embedder's ONNX graph to run."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
import transformers
from torch.nn.functional import binary_cross_entropy_with_logits

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.reading import MODEL, unit
from nlt_dspy.errors import ModelError
from nlt_dspy.lab.fitting.descent import DEVICE, Descent, token_vectors
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.program.weights import Matrix, Packed, TunedNetwork
from nlt_dspy.screen.embedders import QUANTIZED_SUFFIX, SCALE_SUFFIX, Embedder, checkpoint_of, find_embedder
from nlt_dspy.screen.encoder import Encoder
from nlt_dspy.screen.passages import Passage
from nlt_dspy.screen.tuned import PROBE, passage_of

# Set on development rows.
_EPOCHS, _BATCH, _RATE, _HEAD_RATE = 4, 16, 2e-4, 5e-3
_FEWEST_STEPS, _MOST_EPOCHS = 200, 12  # Few rows get more epochs, or the head would hardly move.
_RATE_WIDTH = 384  # The width that the rate was set for. A wider embedder gets a lower one.
# Bounds on time and on the program's size. Of a larger embedder, the top layers are tuned.
_MOST_STEPS, _MOST_WEIGHTS = 2000, 24_000_000
_SAME_MATRIX = 0.99  # The cosine between a matrix and its 8-bit form is higher.
_QUANTIZED_LEVELS = 64  # As in the quantized graph: with more, its integer sums overflow on CPUs without VNNI.


class Trained(NamedTuple):
    network: TunedNetwork
    share: float  # Of the planned steps. Under 1 if time ran out.


class Trainer:
    def __init__(self, name: str) -> None:
        self._encoder, embedder = Encoder(name, None), find_embedder(name, None)
        self._levels = _QUANTIZED_LEVELS if self._encoder.quantized else 127
        self._model = (_shipped() if name == DEFAULT_EMBEDDER else _load(name)).requires_grad_(False)
        self._matrices = _matrices(self._model, embedder)
        if not self._matrices:
            raise ModelError(f"The ONNX file of {name} does not hold its PyTorch weights. Use another embedder.")
        self._model.to(DEVICE)

    def train(
        self,
        conversations: Sequence[Conversation],
        truth: np.ndarray,
        seed: int,
        seconds: Callable[[float], float],
        tick: Callable[[float], None],
        unknown: np.ndarray | None = None,
    ) -> Trained:
        """`seconds` gives the time that is left for training, from the time that a row takes."""
        passages = [passage_of(self._encoder, conversation) for conversation in conversations]
        labels = torch.tensor(np.column_stack([truth.any(axis=1), truth]), dtype=torch.float32, device=DEVICE)
        unknown = np.zeros_like(truth) if unknown is None else unknown
        known = torch.tensor(~np.column_stack([unknown.all(axis=1), unknown]), device=DEVICE)
        head, width = self._head(labels), self._encoder.width
        matrices = [matrix.requires_grad_() for matrix in self._matrices.values()]
        descent = Descent((matrices, _RATE * min(1, _RATE_WIDTH / width) ** 2), (list(head.parameters()), _HEAD_RATE))
        steps, done, started = _steps(len(passages)), 0, time.monotonic()
        self._model.train()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            for batch in _batches(len(passages), seed):
                spent = time.monotonic() - started
                left = seconds(spent / max(done, 1) / _BATCH)
                if done == steps or left <= 0:
                    break
                # Under a cap on time, the schedule follows the clock, so that the rate still falls to zero.
                progress = max((done + 0.5) / steps, spent / (spent + left))
                logits = head(self._pooled([passages[index] for index in batch]))
                descent.step(_loss(logits, labels[batch], known[batch]), progress)
                done += 1
                tick(progress)
        return Trained(self._exported(head, truth), done / steps)

    def _head(self, labels: Any) -> Any:
        """It starts at the base rates."""
        head = torch.nn.utils.skip_init(torch.nn.Linear, 2 * self._encoder.width, labels.shape[1], device=DEVICE)
        counts = labels.sum(0)
        rates = (counts + 0.5) / (counts[0] + 1)
        rates[0] = (counts[0] + 0.5) / (len(labels) + 1)
        head.weight.data.zero_()
        head.bias.data.copy_(torch.logit(rates))
        return head

    def _pooled(self, passages: Sequence[Passage]) -> Any:
        """The mean over the message's tokens, and the mean over all."""
        pairs = zip(token_vectors(self._model, [passage.ids for passage in passages]), passages, strict=True)
        return torch.stack([torch.cat([rows[: passage.message_end].mean(0), rows.mean(0)]) for rows, passage in pairs])

    @torch.no_grad()
    def _exported(self, head: Any, truth: np.ndarray) -> TunedNetwork:
        self._model.eval()
        matrices = {name: Matrix.of(m.cpu().numpy().T, self._levels) for name, m in self._matrices.items()}
        for name, matrix in matrices.items():  # So that the probe is that of the rounded weights.
            self._matrices[name].copy_(torch.tensor(matrix.values * matrix.scales.array).T)
        return TunedNetwork(
            matrices=matrices,
            head=Packed.of(torch.column_stack([head.weight, head.bias]).cpu().numpy()),
            probe=Packed.of(self._pooled([passage_of(self._encoder, PROBE)])[0].cpu().numpy()),
            rows=tuple(truth.sum(axis=0).tolist()),
        )


def _steps(rows: int) -> int:
    epoch = math.ceil(rows / _BATCH)
    return min(max(_EPOCHS * epoch, _FEWEST_STEPS), _MOST_EPOCHS * epoch, _MOST_STEPS)


def _loss(logits: Any, labels: Any, known: Any) -> Any:
    """Which tool it would be is learned only where a call is due."""
    losses = binary_cross_entropy_with_logits(logits, labels, reduction="none") * known
    return (losses[:, 0] + labels[:, 0] * losses[:, 1:].sum(1)).sum() / _BATCH


def _batches(rows: int, seed: int) -> Iterator[list[int]]:
    """Epoch after epoch, without end."""
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(rows).tolist()
        yield from (order[start : start + _BATCH] for start in range(0, rows, _BATCH))


def _shipped() -> Any:
    """The built-in encoder's transformer, from its ONNX file, which names the weights as PyTorch does."""
    config = transformers.BertConfig.from_pretrained(MODEL, attention_probs_dropout_prob=0.0)
    model = transformers.BertModel(config, add_pooling_layer=False)
    graph = onnx.load(MODEL / "reader.onnx").graph
    stored = {
        array.name.removeprefix("reader.transformer."): onnx.numpy_helper.to_array(array) for array in graph.initializer
    }
    for name, parameter in model.named_parameters():
        if name not in stored:
            levels = stored[name + QUANTIZED_SUFFIX].astype(np.float32) - stored[f"{name}_zero_point"]
            stored[name] = levels * stored[name + SCALE_SUFFIX]
        parameter.data = torch.tensor(stored[name] if name.startswith("embeddings") else stored[name].T).contiguous()
    return model


def _load(name: str) -> Any:
    source, verbosity = checkpoint_of(name), transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the checkpoint's unused weights.
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.attention_probs_dropout_prob = 0.0  # With it, a CPU cannot use the fused attention kernel.
        return transformers.AutoModel.from_pretrained(source, config=config, dtype="float32", trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"The PyTorch weights of {source} cannot be loaded ({str(error).partition(chr(10))[0]}). "
            "Tuning needs them beside the ONNX file."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _matrices(model: Any, embedder: Embedder) -> dict[str, Any]:
    """The model's matrices, by their names in the ONNX graph. An export renames them, so they are matched by value."""
    graph = onnx.load(embedder.model).graph
    multiplied = {node.input[1] for node in graph.node if node.op_type in ("MatMul", "MatMulInteger")}
    stored = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer if item.name in multiplied}
    found, size = {}, 0
    for matrix in reversed([layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]):
        if (size := size + matrix.numel()) > _MOST_WEIGHTS:
            break
        # A quantized matrix has a scale for each column, which a cosine within one column ignores.
        column = unit(matrix[0].numpy())
        for name, array in stored.items():
            if array.T.shape == matrix.shape and unit(array[:, 0].astype(np.float32)) @ column > _SAME_MATRIX:
                found[name.removesuffix(QUANTIZED_SUFFIX)] = matrix
    return found
