"""What demos, GEPA and both gain on five BANKING77 intents about transfers, which a model confuses.

The tools start with only their names. There is no screen, so the language model answers every row.
"""

import random
from argparse import ArgumentParser, Namespace
from pathlib import Path

import nlt_dspy as nlt
from experiments.bench import data
from experiments.bench.tables import header, line, micro_f1
from nlt_dspy import lab
from nlt_dspy.lab.compiling.pipeline import Compiled
from nlt_dspy.lab.measuring.outcome import paired_difference
from nlt_dspy.lm.models import open_lm

INTENTS = [
    "balance_not_updated_after_bank_transfer",
    "failed_transfer",
    "pending_transfer",
    "transfer_not_received_by_recipient",
    "transfer_timing",
]
OPTIMIZERS = ["none", "labeled", "gepa", "labeled,gepa", "gepa,labeled"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--model", required=True, help="the student")
    parser.add_argument("--api-base")
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--teacher-api-base")
    parser.add_argument("--train", type=int, default=100, help="training rows for each intent")
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev only")
    parser.add_argument("--style", default="names")
    parser.add_argument("--budget", choices=["light", "medium", "heavy"], default="light")


def transfers(args: Namespace) -> data.Benchmark:
    """Training rows are drawn at random, since the file keeps similar messages together."""
    whole, train, dev = data.banking77(args.data / "banking77", "test", each=1000), [], []
    for intent in INTENTS:
        rows = [row for row in whole.train if row["tools"] == [intent]]
        random.Random(0).shuffle(rows)
        train += rows[: args.train]
        dev += rows[args.train :][:40]
    test = dev if args.split == "dev" else [row for row in whole.test if row["tools"][0] in INTENTS]
    return data.Benchmark(whole.task | {"tools": INTENTS, "style": args.style, "screen": "off"}, train, test)


def run(args: Namespace) -> None:
    task, train, test = transfers(args)
    untuned = nlt.Selector(**task, lm=open_lm(args.model, args.api_base))
    settings = {"teacher": open_lm(args.teacher, args.teacher_api_base), "budget": args.budget, "track": False}
    runs, compiles = dict[str, lab.Run](), list[Compiled]()
    for name in OPTIMIZERS:
        tuned = lab.compile(untuned, train, optimizer=name, on_result=compiles.append, **settings)
        print(f"\n{name}", compiles[-1].summary, *compiles[-1].notes, sep="\n", flush=True)
        runs[name] = lab.evaluate(tuned, test, track=False)
    header("Optimizer", "Kept", "Micro-F1", "Against `none`", "Against `labeled`", "Failed")
    for (name, tested), compiled in zip(runs.items(), compiles, strict=True):
        gains = (gain(tested, runs[rival]) for rival in ("none", "labeled"))
        line(f"`{name}`", compiled.winner.name, micro_f1(tested), *gains, tested.metrics["failed"])


def gain(tested: lab.Run, rival: lab.Run) -> str:
    """In micro-F1, with its paired 95% interval."""
    if tested is rival:
        return ""
    paired = paired_difference(tested.table, rival.table)["micro_f1"]
    low, high = paired["interval"]
    return f"{paired['difference']:+.3f} ({low:+.2f} to {high:+.2f})"
