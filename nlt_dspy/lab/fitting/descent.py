"""Gradient descent on a transformer, for `finetune` and for training the shipped encoder."""

from collections.abc import Sequence
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ROW_TOKENS, _WARM_UP = 96, 0.08


class Descent:
    """AdamW, with rates that rise and then fall to zero. Each group is some parameters and their highest rate."""

    def __init__(self, *groups: tuple[Sequence[Any], float]) -> None:
        self._rates = [rate for _, rate in groups]
        self.optimizer = torch.optim.AdamW([{"params": parameters} for parameters, _ in groups], fused=True)

    def step(self, loss: Any, progress: float) -> None:
        loss.backward()
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
            torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def token_vectors(model: Any, texts: Sequence[list[int]], context_starts: Sequence[int] | None = None) -> list[Any]:
    """A tensor for each text. Texts are packed side by side into rows, since padding would double the time."""
    width = max(_ROW_TOKENS, *map(len, texts))
    used: list[int] = []
    places = {}
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        row = next((row for row, size in enumerate(used) if size + len(texts[index]) <= width), len(used))
        if row == len(used):
            used.append(0)
        places[index] = row, used[row]
        used[row] += len(texts[index])
    ids, positions, types, owners = torch.zeros((4, len(used), width), dtype=torch.long)
    # RoBERTa and its kin count positions from after the padding token.
    first = getattr(model.embeddings, "padding_idx", -1) + 1
    for index, (row, start) in places.items():
        span = row, slice(start, start + len(texts[index]))
        ids[span], owners[span] = torch.tensor(texts[index]), index + 1
        positions[span] = first + torch.arange(len(texts[index]))
        if context_starts:
            types[span][context_starts[index] :] = 1
    apart = owners[:, None, :, None] != owners[:, None, None, :]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": apart * torch.finfo().min}
    inputs |= {"token_type_ids": types} if context_starts else {}
    vectors = model(**{name: value.to(DEVICE) for name, value in inputs.items()}).last_hidden_state.flatten(0, 1)
    taken = [row * width + start + at for i, (row, start) in sorted(places.items()) for at in range(len(texts[i]))]
    return list(vectors[taken].split([len(text) for text in texts]))
