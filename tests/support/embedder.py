"""An embedder that is small enough to convert and to train in a test."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from nlt_dspy.encoder.reading import MODEL


def tiny_embedder(folder, pooling):
    """A sentence-transformers folder with random weights, and no ONNX file."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.3)).eval()
    model.save_pretrained(folder)
    shutil.copy(MODEL / "tokenizer.json", folder)
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    Path(folder, "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "query: "}}))
    return model
