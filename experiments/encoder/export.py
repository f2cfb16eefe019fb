"""Turns a checkpoint into the two ONNX files that the package ships, calibrated on the development catalogs.

python -m experiments.encoder.export FOLDER
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from experiments.encoder.catalogs import written
from experiments.encoder.model import BASE, WEIGHED_TOOLS, Heads, Reader, affinity
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.heads import weigh, with_examples
from nlt_dspy.encoder.reading import MODEL
from nlt_dspy.screen.features import gists_about
from nlt_dspy.screen.views import read
from nlt_dspy.tools.tool import Tool

_TAIL_SLOPE = 25  # Logits for each unit of affinity, below the tools that the heads weigh.


class OneText(nn.Module):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, ids: Tensor, types: Tensor) -> tuple[Tensor, ...]:
        network = self.reader.transformer
        tokens = network.encoder(network.embeddings(input_ids=ids, token_type_ids=types))[0]
        matches, gist, own, cues = self.reader.digest(tokens, torch.ones_like(types).float(), types.float())
        return tokens, matches, gist, own.sigmoid(), cues.sigmoid()


class OneCatalog(nn.Module):
    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads

    def forward(
        self, tokens: Tensor, matches: Tensor, gist: Tensor, context: Tensor, tools: Tensor, taught: Tensor
    ) -> Tensor:
        """A row for each tool. One that is not weighed ranks by its affinity, and takes the others' mean stance."""
        present = torch.ones_like(context)
        near = affinity(matches, gist, present, tools)[0]
        least, chosen = near.topk(torch.minimum(torch.tensor(WEIGHED_TOOLS), torch.as_tensor(near.shape[0])))
        given = tools[chosen][None], taught[chosen][None], torch.ones_like(least)[None]
        logits = self.heads(tokens, matches, gist, present, context, *given)[0]
        weighed = torch.cat([logits[:, :1], logits[:, 1:5].softmax(-1), logits[:, 5:].sigmoid()], 1)
        tail = (logits[:, 0].min() + _TAIL_SLOPE * (near - least[-1]))[:, None]
        usual = (logits[:, 0].softmax(0) @ weighed[:, 1:]).expand(near.shape[0], -1)
        return torch.cat([tail, usual], 1).scatter(0, chosen[:, None].expand(-1, 6), weighed)


def _export(module: nn.Module, inputs: dict[str, Tensor], axes: dict[str, int], outputs: list[str], path: Path) -> None:
    dynamic = {name: {axis: "tools" if axis == 0 else "tokens"} for name, axis in axes.items()}
    options = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": dynamic, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), tuple(inputs.values()), str(path), dynamo=False, **options)


def export_reader(reader: Reader) -> None:
    reader.transformer.set_attn_implementation("eager")
    inputs = {"input_ids": torch.full((1, 5), 2000), "token_type_ids": torch.tensor([[0, 0, 0, 1, 1]])}
    outputs = ["tokens", "matches", "gist", "own", "cues"]
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "reader.onnx")
        _export(OneText(reader), inputs, dict.fromkeys([*inputs, "tokens", "matches", "own"], 1), outputs, whole)
        model = onnx.load(whole)
        _name_matrices(model.graph, reader)
        large = [node.name for node in model.graph.node if any(".transformer." in name for name in node.input)]
        # With the full range of 8 bits, the integer sums overflow on CPUs without VNNI.
        options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul", "Gather"]}
        quantize_dynamic(model, MODEL / whole.name, nodes_to_quantize=large, **options)


def _name_matrices(graph: onnx.GraphProto, reader: Reader) -> None:
    """An export transposes and renames them. `finetune` needs their own names, to build the network again."""
    known = {own.detach().T.numpy().tobytes(): name for name, own in reader.named_parameters() if own.ndim == 2}
    for stored in graph.initializer:
        if name := known.get(stored.raw_data):
            for node in graph.node:
                node.input[:] = [f"reader.{name}" if own == stored.name else own for own in node.input]
            stored.name = f"reader.{name}"


def export_heads(heads: Heads) -> None:
    tokens = torch.randn(1, 5, 384)
    inputs = {"tokens": tokens, "matches": tokens + 1, "gist": tokens[:, 0], "context": torch.zeros(1, 5)}
    inputs |= {"tools": torch.randn(30, 384), "taught": torch.zeros(30)}
    axes = {"tokens": 1, "matches": 1, "context": 1, "tools": 0, "taught": 0, "verdicts": 0}
    _export(OneCatalog(heads), inputs, axes, ["verdicts"], MODEL / "heads.onnx")


def calibration() -> tuple[float, float]:
    """The network is too sure of itself on catalogs that it has not seen."""
    logits, truth = [], []
    for catalog in written("dev"):
        tools = with_examples(*gists_about([Tool(name=t.name, description=t.description) for t in catalog.tools]))
        for line in (line for line in catalog.lines if line.kind != "train"):
            logits += weigh(read(Conversation(line.message, line.history)), tools).spoken.tolist()
            truth += [tool in line.asked + line.mentioned for tool in catalog.tools]
    fitted = LogisticRegression().fit(np.array(logits)[:, None], truth)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    networks = nn.ModuleDict({"reader": Reader(), "heads": Heads()})
    networks.load_state_dict(torch.load(parser.parse_args().folder / "checkpoint.pt", "cpu")["weights"])
    for name in ("tokenizer.json", "config.json"):
        shutil.copyfile(hf_hub_download(BASE, name), MODEL / name)
    export_reader(networks["reader"])
    export_heads(networks["heads"])
    networks["heads"].calibration = torch.tensor(found := calibration())
    export_heads(networks["heads"])
    print("calibration", found)


if __name__ == "__main__":
    main()
