"""Loading a model's weights, in the precision that suits the machine."""

import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from nlt_dspy.errors import InputError

_WIDEST_MODEL = 2e9  # With more weights than this, float32 takes over 8 GB.
_ROWS_WIDENED = 512  # So many stay in the processor's cache.
_ROWS_PACKED = 8192
_PAGE_BYTES = 4096
_MADV_PAGEOUT = 21  # From Linux's <sys/mman.h>.


class Head(torch.nn.Module):
    """An output layer that can compute just a few tokens' logits, in full precision."""

    def __init__(self, inner: Any, narrow: bool) -> None:
        super().__init__()
        self.weight, self.bias, self._narrow = inner.weight, inner.bias, narrow
        self._parts: list[_NarrowLinear] = []
        self.vocabulary: list[int] | None = None

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.vocabulary is None and self._narrow:
            # Packed on first use, since scoring never needs it, and in parts, since packing widens them.
            self._parts = self._parts or [_NarrowLinear(rows, None) for rows in self.weight.data.split(_ROWS_PACKED)]
            logits = torch.cat([part(hidden) for part in self._parts], dim=-1)
            _free_heap()
            return logits if self.bias is None else logits + self.bias
        if self.vocabulary is None:
            return _linear(hidden, self.weight, self.bias)
        bias = None if self.bias is None else self.bias[self.vocabulary].float()
        return torch.nn.functional.linear(hidden.float(), self.weight[self.vocabulary].float(), bias)


class _PackedLinear(torch.nn.Module):
    """oneDNN otherwise reorders the weights on every call, which dominates a short pass."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 64), linear.bias  # noqa: SLF001
        if linear.weight.dtype != torch.float32:  # Else it is a widened copy, which is freed.
            _page_out(linear.weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, self.packed, self.bias, "none", [], "")  # noqa: SLF001


class _NarrowLinear(torch.nn.Module):
    """Keeps 16-bit weights, and computes in float32. FBGEMM does that at full speed, on processors that have it."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = weight.data, None if bias is None else bias.data.float()
        self._packed = None
        if "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
            torch.ops.quantized, "linear_prepack_fp16"
        ):
            self._packed = torch.ops.quantized.linear_prepack_fp16(self._weight.float(), self._bias)
            _page_out(self._weight)
            del self._weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._packed is None:
            return _linear(hidden, self._weight, self._bias)
        return torch.ops.quantized.linear_dynamic_fp16(hidden, self._packed)


def pack_for_cpu(model: Any) -> None:
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):  # noqa: SLF001
        return
    if model.dtype != torch.float32 and not torch.cpu._is_avx512_bf16_supported():  # noqa: SLF001
        return
    for parent, name in _projections(model):
        setattr(parent, name, _PackedLinear(getattr(parent, name)))


def keep_narrow(model: Any) -> None:
    """Make a 16-bit model compute in float32, without doubling its large matrices."""
    for parent, name in _projections(model):
        setattr(parent, name, _NarrowLinear(getattr(parent, name).weight, getattr(parent, name).bias))
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, ids, vectors: vectors.float())
    for parameter in model.parameters():
        if parameter is not embedding.weight and parameter is not model.get_output_embeddings().weight:
            parameter.data = parameter.data.float()


def _projections(model: Any) -> Iterator[tuple[Any, str]]:
    # Other layers' code may read `.weight` directly; attention and MLP blocks only call their projections.
    for parent in [module for module in model.modules() if type(module).__name__.endswith(("Attention", "MLP"))]:
        yield from [(parent, name) for name, child in parent.named_children() if type(child) is torch.nn.Linear]


def _linear(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dtype == hidden.dtype:
        return torch.nn.functional.linear(hidden, weight, bias)
    product = torch.cat([hidden @ rows.to(hidden.dtype).T for rows in weight.split(_ROWS_WIDENED)], dim=-1)
    return product if bias is None else product + bias


def _free_heap() -> None:
    """The C library keeps what growing caches have freed, which came to a gigabyte."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _page_out(weight: torch.Tensor) -> None:
    """The weights' file stays mapped, so what was read of it would count as memory beside the packed copy."""
    if sys.platform == "linux":
        start = ctypes.c_void_p(weight.data_ptr() // _PAGE_BYTES * _PAGE_BYTES)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(weight.nbytes), _MADV_PAGEOUT)


def load_model(source: str, device: str | None, dtype: str | None) -> tuple[Any, Head, str]:
    """The model, its output layer and its device."""
    device = device or os.environ.get("NLT_DEVICE") or _best_device()
    dtype = dtype or os.environ.get("NLT_DTYPE") or _best_dtype(device)
    try:
        narrow = device == "cpu" and dtype == "float32" and _is_large(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype="auto" if narrow else dtype, trust_remote_code=False
        )
        model = model.to(device).eval().requires_grad_(False)
    except (OSError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"local/{source} cannot be loaded: {problem} Give a hub id or a folder.") from None
    if narrow:
        keep_narrow(model)
    elif device == "cpu":
        pack_for_cpu(model)
    model.set_output_embeddings(head := Head(model.get_output_embeddings(), narrow))
    return model, head, device


def _is_large(source: str) -> bool:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    return size > _WIDEST_MODEL and config.dtype in (torch.bfloat16, torch.float16)


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def _best_dtype(device: str) -> str:
    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported() else "float32"
    return "bfloat16" if device == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"  # noqa: SLF001
