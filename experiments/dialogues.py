"""Chat logs: compile on trip-desk's training logs, and score each user turn of another split."""

import argparse
import random
import time
from pathlib import Path

from common import header, line
from public_data import user_turns

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.cli.results import with_interval

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="trip-desk, with tools.json and the logs")
parser.add_argument("--split", choices=["dev", "test"], default="test")
parser.add_argument("--model", default="none", help="a model to ask beside the screen")
parser.add_argument("--max-calls", type=int)
parser.add_argument("--turns", type=int, help="score a random sample of this size")
parser.add_argument("--resume", type=Path)
parser.add_argument("--out", type=Path, help="save the program here")
args = parser.parse_args()

started = time.perf_counter()
selector = nlt.Selector(args.folder / "tools.json", lm=args.model, style="ask", screen={"use": "on", "shortlist": 3})
settings = {"optimizer": "none", "max_calls": args.max_calls, "resume": args.resume}
selector = lab.compile(selector, args.folder / "train.jsonl", track=False, **settings)
if args.out:
    selector.save(args.out)
seconds, turns = time.perf_counter() - started, user_turns(args.folder / f"{args.split}.jsonl")
turns = [row.without("calls") for row in random.Random(0).sample(turns, args.turns or len(turns))]
header(["Model", "Turns", "Micro-F1 (95%)", "False calls", "LM calls", "Compile, s", "ms"])
for model in dict.fromkeys(["none", args.model]):
    run = lab.evaluate(nlt.Selector(selector.program, lm=model), turns, track=False)
    figures = run.metrics["false_call_rate"], run.metrics["lm_share"], round(seconds), 1000 * run.metrics["latency"]
    line(model, len(turns), with_interval(run, "micro_f1"), *figures)
