"""A model with no labels, no demos and no screen, in each of some styles."""

import argparse
from pathlib import Path

from common import LARGE, header, line
from public_data import read_jsonl

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.cli.results import with_interval

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", type=Path)
parser.add_argument("styles", nargs="+")
parser.add_argument("--model", default=LARGE)
parser.add_argument("--api-base")
parser.add_argument("--split", default="test")
parser.add_argument("--first", type=int, help="score only so many rows")
parser.add_argument("--threads", type=int)
args = parser.parse_args()

program, rows = nlt.load(args.task, "none").program, read_jsonl(args.task / f"{args.split}.jsonl")[: args.first]
rows = [{key: value for key, value in row.items() if key != "calls"} for row in rows]  # Arguments are not scored.
header(["Style", "Rows", "Micro-F1 (95%)", "Failed", "Seconds a message"])
for kind in args.styles:
    styled = program.but(task=program.task.but(style=program.task.style.but(kind=kind)))
    selector = nlt.Selector(styled, lm=args.model, api_base=args.api_base)
    run = lab.evaluate(selector, rows, threads=args.threads, track=False)
    line(kind, len(rows), with_interval(run, "micro_f1"), run.metrics["failed"], run.metrics["latency"])
