"""What narrowing keeps and saves, on MetaTool and on trip-desk's user turns."""

import argparse
from pathlib import Path

from common import header, line
from public_data import metatool, user_turns

import nlt_dspy as nlt
from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds metatool/ and trip-desk/")
parser.add_argument("--split", choices=["dev", "test"], default="test")
args = parser.parse_args()

trips, quiet = args.data / "trip-desk", {"track": False, "progress": False}
header(["Data", "Needed tools kept", "Tools sent", "Tool tokens saved"])
for name, (tools, train, test) in {
    "MetaTool": metatool(args.data / "metatool", args.split),
    "trip-desk": (trips / "tools.json", trips / "train.jsonl", user_turns(trips / f"{args.split}.jsonl")),
}.items():
    selector = lab.compile(nlt.Selector(tools, lm="none"), train, **quiet)
    line(name, *lab.evaluate(selector, test, **quiet).narrowing.values())
