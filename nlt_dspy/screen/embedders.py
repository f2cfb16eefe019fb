"""Finding an embedder's files, in a folder or on the Hugging Face hub, and how it is meant to be used."""

import hashlib
import json
import re
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy.encoder.reading import MODEL
from nlt_dspy.extras import require
from nlt_dspy.files import write_text
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.program.weights import EmbedderUsage

# Its 8-bit file was measured to lose next to nothing. Other embedders run in full precision.
QUANTIZED = "Xenova/all-MiniLM-L6-v2"
_QUANTIZED_FROM = "sentence-transformers/all-MiniLM-L6-v2"
QUANTIZED_SUFFIX, SCALE_SUFFIX = "_quantized", "_scale"  # What ONNX Runtime's quantizer adds to a matrix's name.
_MODEL_FILES = ("onnx/model.onnx", "model.onnx")
_GRAPH_BYTES = 5_000_000  # A smaller file keeps its weights in a second one.


class Embedder(NamedTuple):
    tokenizer: Path
    model: Path
    usage: EmbedderUsage


def find_embedder(name: str, usage: EmbedderUsage | None) -> Embedder:
    if name == DEFAULT_EMBEDDER:
        return Embedder(MODEL / "tokenizer.json", MODEL / "reader.onnx", EmbedderUsage(pooling="words", quantized=True))
    tokenizer = _file(name, "tokenizer.json")
    usage = usage or (EmbedderUsage(quantized=True) if name == QUANTIZED else EmbedderUsage(**_settings(name)))
    return Embedder(tokenizer, _file(name, "onnx/model_quantized.onnx") if usage.quantized else _model(name), usage)


def checkpoint_of(name: str) -> str:
    """Where the embedder's PyTorch weights are."""
    return _QUANTIZED_FROM if name == QUANTIZED else name


def needs_converting(name: str) -> bool:
    """On another machine, which does not have this one's cache. A folder keeps its converted file."""
    if name in (DEFAULT_EMBEDDER, QUANTIZED) or Path(name).is_dir():
        return False
    return _optional(name, _MODEL_FILES[0]) is None


def _model(name: str) -> Path:
    converted = _own_folder(name) / "model.onnx"
    for found in (*(_at_hand(name, file) for file in _MODEL_FILES), converted):
        if found and found.exists():
            return found
    if (found := _optional(name, _MODEL_FILES[0])) is not None:
        if found.stat().st_size < _GRAPH_BYTES:
            _optional(name, f"{_MODEL_FILES[0]}_data")
        return found
    require("convert", f"{name} has no ONNX file, and must be converted once.")
    _convert(name, converted)
    return converted


def _convert(name: str, target: Path) -> None:
    """To ONNX, so that using the model needs no PyTorch."""
    import torch
    import transformers

    class TokenVectors(torch.nn.Sequential):
        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self[0](input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    options = {"dtype": "float32", "attn_implementation": "eager", "trust_remote_code": False}
    model, hashed = transformers.AutoModel.from_pretrained(name, **options).eval(), hashlib.sha256()
    for key, weights in sorted(model.state_dict().items()):
        if not key.startswith("pooler"):  # Unused, and random where the checkpoint has none.
            hashed.update(weights.numpy().tobytes())
    # With padding in the example, the trace keeps the code for it.
    example = torch.full((2, 4), 5), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    names = ["input_ids", "attention_mask"]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, warnings.catch_warnings(action="ignore"):
        axes = {key: {0: "texts", 1: "tokens"} for key in [*names, "vectors"]}
        spec = {"input_names": names, "output_names": ["vectors"], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(TokenVectors(model).eval(), example, str(Path(folder, target.name)), **spec)
        Path(folder, "source.sha256").write_text(hashed.hexdigest())
        for path in sorted(Path(folder).iterdir(), key=lambda path: path.name == target.name):  # The model goes last.
            path.replace(target.parent / path.name)


def _settings(name: str) -> dict[str, Any]:
    """From the sentence-transformers files. They are kept, so that a start-up never asks the hub for a missing one."""
    if (kept := _own_folder(name) / "settings.json").exists():
        return json.loads(kept.read_text("utf-8"))
    files = ("1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json")
    found: list[Any] = [json.loads(path.read_text("utf-8")) if (path := _optional(name, f)) else {} for f in files]
    pooling, sizes, usage = found
    modes = [mode for mode in ("cls", "lasttoken") if any(mode in f"{k} {v}" and v for k, v in pooling.items())]
    prompts = usage.get("prompts") or {}
    # The E5 models state their prefix only in their descriptions.
    usual = "query: " if re.search(r"(^|[/-])e5-", Path(name).name.lower()) else ""
    settings = {
        "pooling": next(iter(modes), "mean"),
        "prefix": prompts.get(usage.get("default_prompt_name") or "query") or usual,
        "window": min(sizes.get("max_seq_length") or 128, 512),
    }
    if pooling and not Path(name).is_dir():
        write_text(kept, json.dumps(settings))
    return settings


def _own_folder(name: str) -> Path:
    from huggingface_hub import constants

    cached = Path(constants.HF_ASSETS_CACHE, "nlt-dspy", name.replace("/", "--"))
    return Path(name, "onnx") if Path(name).is_dir() else cached


def _at_hand(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).exists() else None
    from huggingface_hub import try_to_load_from_cache

    return Path(cached) if isinstance(cached := try_to_load_from_cache(name, file), str) else None


def _file(name: str, file: str) -> Path:
    """The cache comes first: a start-up must not wait for the network, nor change its embedder unasked."""
    if (found := _at_hand(name, file)) or Path(name).is_dir():
        return found or Path(name, file)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def _optional(name: str, file: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError, OSError):
        return path if (path := _file(name, file)).exists() else None
    return None
