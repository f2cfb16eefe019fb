"""The screen on chat logs: compile on trip-desk's training logs, and score each user turn of another split."""

import argparse
import time
from pathlib import Path

from common import header, line

import nlt_dspy as nlt
from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="trip-desk, with tools.json and the logs")
parser.add_argument("--split", choices=["dev", "test"], default="test")
args = parser.parse_args()

started, quiet = time.perf_counter(), {"track": False, "progress": False}
selector = lab.compile(nlt.Selector(args.folder / "tools.json", lm="none"), args.folder / "train.jsonl", **quiet)
seconds = time.perf_counter() - started
turns = [
    row
    for row in lab.read_data(args.folder / f"{args.split}.jsonl")
    if row.get("history", [{}])[-1].get("role") != "tool"
]
run = lab.evaluate(selector, turns, **quiet)
header(["Turns", "Micro-F1", "False calls", "Compile, s", "ms"])
line(len(turns), run.micro_f1, run.metrics["false_call_rate"], round(seconds), 1000 * run.metrics["latency"])
