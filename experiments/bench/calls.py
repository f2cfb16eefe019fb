"""Whole calls: select-then-fill beside the same model's native calls, on the same rows.

Each answer is saved as it comes. Run the same command again, or with more --rows, and it goes on from there.
"""

import json
import math
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from scipy.stats import binomtest, norm

import nlt_dspy as nlt
from experiments.bench import call_cases, data
from experiments.bench.call_cases import Case
from experiments.bench.tables import header, line
from nlt_dspy import lab
from nlt_dspy.agent.demos import demos_from
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Learned
from nlt_dspy.program.row import Row

OURS, NATIVE = WAYS = ("Select, then fill", "Native calls")
TODAY = {"bfcl": "2025-07-01", "trip-desk": "2019-03-01"}  # BFCL gives none. A fixed one keeps a run repeatable.
_WAIT_SECONDS = 1800  # A busy CPU takes minutes to read a prompt.
Answers = dict[tuple[str, str], dict[str, Any]]  # By way and case.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--answers", type=Path, required=True, help="a folder for one model's answers")
    parser.add_argument("--model", required=True)
    parser.add_argument("--api-base")
    parser.add_argument("--only", nargs="+", choices=list(TODAY), default=list(TODAY))
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev only")
    parser.add_argument("--rows", type=int, default=60, help="of each set, from the start of a fixed order")
    parser.add_argument("--batch", type=int, default=10, help="rows that one way answers in a run, for the cache")
    parser.add_argument("--program", help="what `dialogue --out` saved: it selects on trip-desk, among all tools")


class Contest:
    """One set's cases, and the two ways to answer them."""

    def __init__(self, name: str, args: Namespace) -> None:
        self.name, self._args, self._learned = name, args, Learned()
        self._compiled, self._tool_is_given = None, False
        if name == "bfcl":
            self.cases = call_cases.bfcl(args.data / name, args.split)
            return
        benchmark = data.chat_logs(args.data / name, args.split)
        tools = list(nlt.Selector(**benchmark.task, lm="none", screen="off").tools)
        train = [Row.parse(row.toDict() | {"today": TODAY[name]}, name) for row in lab.read_data(benchmark.train)]
        self._learned = Learned(demos=demos_from(train, tools))
        if args.program:
            self._compiled = nlt.load(args.program, args.model, api_base=args.api_base, deadline=_WAIT_SECONDS)
            self.cases = call_cases.logged(benchmark.test, tools)
        else:
            self._tool_is_given = True
            self.cases = list(map(_with_needed_tools, call_cases.logged([t for t in benchmark.test if t.tools], tools)))

    def answer(self, way: str, case: Case) -> dict[str, Any]:
        started, usage = time.perf_counter(), Usage()
        try:
            with on_day(TODAY[self.name]):
                made = self._native(case, usage) if way == NATIVE else self._select_then_fill(case, usage)
        except nlt.ReplyError as error:
            made = [error]
        return {
            "calls": [call._asdict() for call in made if isinstance(call, nlt.Call)],
            "not_made": [str(own) for own in made if not isinstance(own, nlt.Call)],
            "failed": any(isinstance(own, nlt.ReplyError) for own in made),
            "tokens": [usage.input_tokens, usage.output_tokens],
            "seconds": round(time.perf_counter() - started, 1),
        }

    def _selector(self, case: Case, **settings: Any) -> nlt.Selector:
        settings["deadline"] = _WAIT_SECONDS
        return nlt.Selector(case.tools, lm=self._args.model, api_base=self._args.api_base, **settings)

    def _native(self, case: Case, usage: Usage) -> list[Any]:
        selection = self._selector(case, style="native")(**case.conversation.inputs)
        usage.add(selection.usage)
        return list(selection.calls or ())

    def _select_then_fill(self, case: Case, usage: Usage) -> list[Any]:
        selector, tools = self._compiled or self._selector(case), case.tools
        if not self._tool_is_given:
            # A small model may finish its grid, and then answer the message at length.
            brief = self._compiled or self._selector(case, reply_tokens=40 + 16 * len(tools))
            selection = brief(**case.conversation.inputs)
            usage.add(selection.usage)
            tools = [tool for tool in tools if tool.name in selection.tools]
        filler = nlt.Agent(selector).arguments
        filler.restore(self._learned)
        return list(
            blocking(Planner(selector.program, filler, selector.get_lm(), usage).plan(tools, case.conversation))
        )


def _with_needed_tools(case: Case) -> Case:
    return case._replace(tools=[tool for tool in case.tools if tool.name in dict(case.calls)])


def run(args: Namespace) -> None:
    args.answers.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        contest = Contest(name, args)
        cases, selects = contest.cases[: args.rows], "-compiled" * bool(args.program and name != "bfcl")
        path = args.answers / f"{name}-{args.split}{selects}.jsonl"
        answers = _saved(path, args.model)
        for start in range(0, len(cases), args.batch):
            batch = sorted(cases[start : start + args.batch], key=lambda case: [tool.name for tool in case.tools])
            for way, case in ((way, case) for way in WAYS for case in batch if (way, case.id) not in answers):
                answers[way, case.id] = {"way": way, "id": case.id, "model": args.model} | contest.answer(way, case)
                with path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps(answers[way, case.id]))
        report(name, cases, answers)


def _saved(path: Path, model: str) -> Answers:
    """An answer begins with a line break, so one that a crash tore spoils no other. It is asked for again."""
    answers = {}
    for text in path.read_text("utf-8").splitlines() if path.exists() else ():
        try:
            answer = json.loads(text)
        except ValueError:
            continue
        if answer["model"] != model:
            raise nlt.InputError(f"{path} holds the answers of {answer['model']}. Name another folder.")
        answers[answer["way"], answer["id"]] = answer
    return answers


def report(name: str, cases: list[Case], answers: Answers) -> None:
    wrong = {way: {case.id: _mistakes(case, answers[way, case.id]) for case in cases} for way in WAYS}

    def both_call_its_tools(case: Case) -> bool:
        return all({call["name"] for call in answers[way, case.id]["calls"]} == set(dict(case.calls)) for way in WAYS)

    groups = {
        "Rows that need calls": [case for case in cases if case.calls],
        "Those in which both call the right tools": [c for c in cases if c.calls and both_call_its_tools(c)],
        "Rows that need no call": [case for case in cases if not case.calls],
    }
    header(f"{name}: wholly right", *WAYS, "Difference, in points")
    for title, group in groups.items():
        if group:
            ours, native = ([not wrong[way][case.id] for case in group] for way in WAYS)
            line(title, share(ours), share(native), difference(ours, native))
    counts = {way: Counter(kind for kinds in wrong[way].values() for kind in kinds) for way in WAYS}
    header(f"{name}: rows with this mistake", *WAYS)
    for kind, _ in (counts[OURS] + counts[NATIVE]).most_common():
        line(kind, *(counts[way][kind] for way in WAYS))


def _mistakes(case: Case, answer: dict[str, Any]) -> set[str]:
    if answer["failed"]:
        return {"No usable reply"}
    return call_cases.mistakes(case, [nlt.Call(**call) for call in answer["calls"]])


def share(right: list[bool]) -> str:
    """With Wilson's 95% interval."""
    low, high = binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    return f"{sum(right)} of {len(right)}, {sum(right) / len(right):.0%} ({100 * low:.0f}-{100 * high:.0f})"


def difference(first: list[bool], second: list[bool]) -> str:
    """With Bonett and Price's 95% interval for pairs, which holds for few rows, where a bootstrap's is too narrow."""
    pairs, size = Counter(zip(first, second, strict=True)), len(first) + 2
    wins, losses = (pairs[True, False] + 1) / size, (pairs[False, True] + 1) / size
    margin = norm.ppf(0.975) * math.sqrt((wins + losses - (wins - losses) ** 2) / size)
    low, high = max(wins - losses - margin, -1), min(wins - losses + margin, 1)
    return f"{100 * (sum(first) - sum(second)) / len(first):+.0f} ({100 * low:+.0f} to {100 * high:+.0f})"
