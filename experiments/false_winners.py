"""How often the default compile keeps a prompt that is no better, and one that is, with a simulated noisy model."""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import header, line

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.noisy import NoisyWorld

from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--rows", type=int, default=200)
args = parser.parse_args()


def compile_once(world):
    """Whether the prompt changed, and the reported micro-F1 less that on 400 new rows."""
    untuned, quiet = world.selector(), {"track": False, "progress": False, "threads": 1}
    tuned = lab.compile(untuned, world.rows(args.rows), seed=world.seed, **quiet)
    truth = lab.evaluate(tuned, world.rows(400, start=10_000), **quiet).micro_f1
    return tuned.messages("Hi") != untuned.messages("Hi"), tuned.program.provenance["out_of_fold"]["micro_f1"] - truth


header(["Scores", "True gain", "Kept", "Reported less true, points"])
for probabilities in (False, True):
    for gain in (0.0, 0.1):
        worlds = [NoisyWorld(3 + seed % 6, seed, probabilities, gain) for seed in range(args.seeds)]
        kept, errors = zip(*map(compile_once, worlds), strict=True)
        kind = "probabilities" if probabilities else "bare verdicts"
        line(kind, f"{100 * gain:.0f}", f"{sum(kept)} of {len(kept)}", f"{100 * np.mean(errors):+.1f}")
