"""Faster stand-ins for a model's linear layers."""

from typing import Any

import torch


class Head(torch.nn.Module):
    """An output layer that can compute just a few tokens' logits, in full precision."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.weight, self.bias = inner.weight, inner.bias
        self.vocabulary: list[int] | None = None

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.vocabulary is None:
            return torch.nn.functional.linear(hidden, self.weight, self.bias)
        bias = None if self.bias is None else self.bias[self.vocabulary].float()
        return torch.nn.functional.linear(hidden.float(), self.weight[self.vocabulary].float(), bias)


class _PackedLinear(torch.nn.Module):
    """oneDNN otherwise reorders the weights on every call, which dominates a short pass."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 64), linear.bias  # noqa: SLF001

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")  # noqa: SLF001


def pack_for_cpu(model: Any) -> None:
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):  # noqa: SLF001
        return
    if model.dtype != torch.float32 and not torch.cpu._is_avx512_bf16_supported():  # noqa: SLF001
        return
    for parent in [module for module in model.modules() if any(module.children())]:
        # Other layers' code may read `.weight` directly; attention and MLP blocks only call their projections.
        if type(parent).__name__.endswith(("Attention", "MLP")):
            for name in [name for name, child in parent.named_children() if type(child) is torch.nn.Linear]:
                setattr(parent, name, _PackedLinear(getattr(parent, name)))
