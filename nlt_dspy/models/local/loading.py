"""Loading a model's weights, in the precision that suits the machine."""

import os
from typing import Any

import torch
import transformers

from nlt_dspy.errors import InputError
from nlt_dspy.models.local.layers import Head, keep_narrow, pack_for_cpu

_WIDEST_MODEL = 2e9  # With more weights than this, float32 takes over 8 GB.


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
