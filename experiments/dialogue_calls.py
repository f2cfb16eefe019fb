"""Tools and arguments on trip-desk's test turns, beside the same model's native calls.

Half of the turns need a call, since only those show anything about arguments.
"""

import argparse
import random
from pathlib import Path

from common import header, line
from public_data import user_turns

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.cli.results import with_interval

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="trip-desk, with tools.json and the logs")
parser.add_argument("program", help="what dialogues.py saved with --out")
parser.add_argument("--turns", type=int, default=40)
args = parser.parse_args()

turns, draw = user_turns(args.folder / "test.jsonl"), random.Random(0)
kinds = [[index for index, row in enumerate(turns) if bool(row.tools) == due] for due in (True, False)]
# In the log's order, so that turns of one dialogue find their opening cached.
turns = [turns[index] for index in sorted(index for kind in kinds for index in draw.sample(kind, args.turns // 2))]
compiled = nlt.load(args.program)
native = nlt.Selector(args.folder / "tools.json", lm=compiled.get_lm(), style="native", screen="off")

header(["Way", "Micro-F1 (95%)", "False calls", "Calls with every argument right", "Turns wholly right", "Failed"])
for name, selector in {"Compiled": compiled, "Native calls": native}.items():
    run = lab.evaluate(nlt.Agent(selector), turns, threads=8, track=False)
    checked = [outcome.arguments for outcome in run.outcomes]
    line(
        name,
        with_interval(run, "micro_f1"),
        run.metrics["false_call_rate"],
        f"{sum(own.right for own in checked)} of {sum(own.expected for own in checked)}",
        f"{sum(own.success for own in checked)} of {len(checked)}",
        run.metrics["failed"],
    )
