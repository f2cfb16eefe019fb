"""Whether the LM helps the screen on NLU++. The domains are pooled."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import LARGE, header, line
from public_data import nlupp

import nlt_dspy as nlt
from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="NLU++'s")
parser.add_argument("--model", default=LARGE)
parser.add_argument("--rows", type=int, default=100)
parser.add_argument("--domains", nargs="+", default=["banking", "hotels"])
parser.add_argument("--optimizer", default="none")
parser.add_argument("--resume", type=Path)
args = parser.parse_args()

lines = defaultdict(list)
for domain in args.domains:
    tools, train, test = nlupp(args.folder, domain, args.rows, "test")
    selector = nlt.Selector(tools, lm=args.model, style="ask", screen={"shortlist": 10})
    tuned = lab.compile(selector, train, optimizer=args.optimizer, resume=args.resume, track=False)
    lines["Screen and LM"] += lab.evaluate(tuned, test, track=False).outcomes
    alone = nlt.Selector(tuned.program, lm="none")
    lines["Screen alone"] += lab.evaluate(alone, test, track=False).outcomes

header(["Line", "Micro-F1", "LM calls", "ms"])
for name, outcomes in lines.items():
    hits = sum(len(set(own.tools) & set(own.expected)) for own in outcomes)
    f1 = 2 * hits / sum(len(own.tools) + len(own.expected) for own in outcomes)
    share, seconds = np.mean([(own.source != "screen", own.seconds) for own in outcomes], axis=0)
    line(name, f1, f"{share:.0%}", round(1000 * seconds))
