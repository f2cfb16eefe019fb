"""The screen on xSID: trained on English and used in other languages, and trained in each language."""

import argparse
from pathlib import Path

from common import header, line
from public_data import read_jsonl

import nlt_dspy as nlt
from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="xSID, as LANGUAGE-train.jsonl and LANGUAGE-test.jsonl")
parser.add_argument("--embedder", default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
parser.add_argument("--split", choices=["train", "test"], default="test", help="train is for development")
parser.add_argument("--languages", nargs="*", default=["de", "it", "zh"])
args = parser.parse_args()

quiet = {"track": False, "progress": False}
names = sorted({name for path in args.folder.glob("en-*.jsonl") for row in read_jsonl(path) for name in row["tools"]})
tools = {name: name.replace("/", " ").replace("_", " ") for name in names}


def compiled(language, tested):
    seen = {row["message"].strip().lower() for row in tested}
    rows = [
        row for row in read_jsonl(args.folder / f"{language}-train.jsonl") if row["message"].strip().lower() not in seen
    ]
    return lab.compile(nlt.Selector(tools, lm="none", screen={"embedder": args.embedder}), rows, **quiet)


header(["Language", "Trained on English", "Trained in that language"])
english = compiled("en", read_jsonl(args.folder / "en-test.jsonl"))
for language in args.languages:
    rows = read_jsonl(args.folder / f"{language}-{args.split}.jsonl")
    own = lab.evaluate(compiled(language, rows), rows, **quiet).micro_f1 if args.split == "test" else ""
    line(language, lab.evaluate(english, rows, **quiet).micro_f1, own)
