"""The shop sample on answers to an offer: confirmations, refusals and changes of mind."""

import argparse
from pathlib import Path

from common import header, line
from public_data import read_jsonl

import nlt_dspy as nlt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("program", help="the compiled shop sample")
parser.add_argument("--model")
args = parser.parse_args()

selector = nlt.load(args.program, args.model)
rows = read_jsonl(Path(__file__).parents[1] / "datasets" / "shop" / "confirmations.jsonl")
chosen = [set(selector(row["message"], row["history"]).tools) for row in rows]
right = sum(tools == set(row["tools"]) for tools, row in zip(chosen, rows, strict=True))
offers = [[row["offered"]] if isinstance(row["offered"], str) else row["offered"] for row in rows]
refused = sum(
    bool(tools & (set(own) - set(row["tools"]))) for tools, own, row in zip(chosen, offers, rows, strict=True)
)
header(["Rows", "Right", "Selected a refused tool"])
line(len(rows), right, refused)
