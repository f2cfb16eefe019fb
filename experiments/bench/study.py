"""A finished sweep as one table: each trial pooled over the tasks, and paired with a baseline."""

import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path

from experiments.bench.scoring import pooled
from experiments.bench.tables import header, line, points
from nlt_dspy import lab
from nlt_dspy.lab.measuring.outcome import paired_difference
from nlt_dspy.lab.sweep.trial import SweepFolder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, help="the folder that the sweep wrote")
    parser.add_argument("baseline", help="a trial's name, as on the leaderboard")


def run(args: Namespace) -> None:
    by_name = defaultdict(list)
    for trial in SweepFolder(args.sweep).read()[1]:
        by_name[trial.name].append(trial)
    trials = {name: pooled(runs, [own.settings["task"] for own in runs]) for name, runs in by_name.items()}
    if args.baseline not in trials:
        sys.exit(f"{args.sweep} has no trial {args.baseline!r}. It has: {'; '.join(trials)}")
    against, baseline = f"Against {args.baseline}", trials[args.baseline]
    header("Trial", "Micro-F1", against, "Exact", against, "Whole calls", "Failed", "Tokens")
    for name, trial in trials.items():
        figures = trial.metrics
        line(
            name,
            points(trial.micro_f1),
            _difference(trial, baseline, "micro_f1"),
            points(trial.exact_match),
            _difference(trial, baseline, "exact_match"),
            points(figures.get("full_success")),
            figures["failed"],
            f"{figures['input_tokens'] + figures['output_tokens']:,.0f}",
        )


def _difference(trial: lab.Run, baseline: lab.Run, figure: str) -> str:
    if trial is baseline:
        return ""
    paired = paired_difference(trial.table, baseline.table)[figure]
    low, high = paired["interval"]
    return f"{paired['difference']:+.3f} ({low:+.2f} to {high:+.2f})"
