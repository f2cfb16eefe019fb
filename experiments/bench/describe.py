"""What a teacher's descriptions gain on eight BANKING77 intents about transfers, which a model confuses."""

from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path

import dspy

import nlt_dspy as nlt
from experiments.bench import data
from experiments.bench.tables import header, line, micro_f1, points
from nlt_dspy import lab
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.measuring.outcome import paired_difference
from nlt_dspy.lab.measuring.scorer import Scorer
from nlt_dspy.lab.optimizers.candidates import reworded
from nlt_dspy.lab.optimizers.confusions import answers_in, confusions_in
from nlt_dspy.lab.optimizers.teacher import Teacher
from nlt_dspy.lm.models import open_lm

INTENTS = [
    "balance_not_updated_after_bank_transfer",
    "cancel_transfer",
    "declined_transfer",
    "failed_transfer",
    "pending_transfer",
    "transfer_into_account",
    "transfer_not_received_by_recipient",
    "transfer_timing",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--model", required=True, help="the student")
    parser.add_argument("--api-base")
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--teacher-api-base")
    parser.add_argument("--train", type=int, default=80, help="training rows, at most 80")
    parser.add_argument("--test", type=int, default=80, help="rows that are scored")
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev only")
    parser.add_argument("--style", default="names")
    parser.add_argument("--optimizer", default="describe", help="or gepa, or both with a comma")
    parser.add_argument("--threads", type=int, default=1, help="the student's calls at once")
    parser.add_argument("--one-round", action="store_true", help="test the first descriptions, with no compile")


def evenly(rows: data.Rows, count: int) -> data.Rows:
    """The first rows of each intent, in turn."""
    by_intent = [[row for row in rows if row["tools"] == [intent]] for intent in INTENTS]
    return list(chain.from_iterable(zip(*by_intent, strict=False)))[:count]


def run(args: Namespace) -> None:
    benchmark = data.banking77(args.data / "banking77", args.split)
    train, test = evenly(benchmark.train, args.train), evenly(benchmark.test, args.test)
    task = benchmark.task | {"tools": INTENTS, "style": args.style, "screen": "off"}
    untuned = nlt.Selector(**task, lm=open_lm(args.model, args.api_base))
    teacher = open_lm(args.teacher, args.teacher_api_base)
    if args.one_round:
        tuned = after_one_round(untuned, teacher, train, evenly(benchmark.train, len(benchmark.train)), args)
    else:
        settings = {"threads": args.threads, "track": False}
        tuned = lab.compile(untuned, train, optimizer=args.optimizer, teacher=teacher, **settings)
        untuned = lab.compile(untuned, train, optimizer="none", **settings)
    for name, text in tuned.program.descriptions.items():
        print(f"- {name}: {text}", flush=True)
    header("Prompt", "Micro-F1", "Exact", "Failed", "Gain in micro-F1, paired")
    before = lab.evaluate(untuned, test, threads=args.threads, track=False)
    line("Untuned", micro_f1(before), points(before.exact_match), before.metrics["failed"], "")
    after = lab.evaluate(tuned, test, threads=args.threads, track=False)
    paired = paired_difference(after.table, before.table)["micro_f1"]
    low, high = paired["interval"]
    gain = f"{100 * paired['difference']:+.1f} ({100 * low:+.0f} to {100 * high:+.0f})"
    line("Tuned", micro_f1(after), points(after.exact_match), after.metrics["failed"], gain)


def after_one_round(
    selector: nlt.Selector, teacher: dspy.BaseLM, asked: data.Rows, train: data.Rows, args: Namespace
) -> nlt.Selector:
    """The student's mistakes come from `asked`. As in a compile, the teacher also sees other training rows."""
    program, lm = selector.program, selector.get_lm()
    scored = Scorer(lm, args.threads, None, seed=0).ask(program, rows_for(program.task, asked))
    confusions, rows = confusions_in(answers_in(scored, scored.decided.calibration)), rows_for(program.task, train)
    texts = {confusion.tool: Teacher(teacher).description(program, confusion, rows) for confusion in confusions}
    return nlt.Selector(reworded(program, texts), lm=lm)
