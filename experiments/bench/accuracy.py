"""Compile on each set's training rows, and score single messages."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from experiments.bench import data, scoring
from experiments.bench.tables import header, line, points
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.screen.screen import screen_of

NLUPP_SIZES = {"nlupp-100": 100, "nlupp-500": 500, "nlupp-all": None}
# The language that is scored, and that of the training rows.
XSID_FROM_ENGLISH = {f"xsid-{language}": (language, "en") for language in ("de", "it", "zh")}
XSID_OWN = {f"xsid-{language}-own": (language, language) for language in ("de", "it", "zh")}
XSID = XSID_FROM_ENGLISH | XSID_OWN
READERS = {
    "banking77": ("banking77", data.banking77),
    "metatool": ("metatool", data.metatool),
    "metatool-pairs": ("metatool", data.metatool_pairs),
    "hotel-desk": ("hotel-desk", data.task_folder),
}
DEFAULT_SETS = [*NLUPP_SIZES, "banking77", "metatool", *XSID_FROM_ENGLISH]
SHORTLIST = 12


def add_arguments(parser: ArgumentParser) -> None:
    scoring.add_data_arguments(parser, [*NLUPP_SIZES, *READERS, *XSID, "shop"], DEFAULT_SETS)
    parser.add_argument("--domains", nargs="+", choices=["banking", "hotels"], default=["banking", "hotels"])
    parser.add_argument("--first", type=int, help="score only so many rows of each set")
    parser.add_argument("--router", action="store_true", help="run the screen beside semantic-router")
    scoring.add_program_arguments(parser)


def run(args: Namespace) -> None:
    if args.split == "dev" and XSID_OWN.keys() & args.only:
        sys.exit("xSID has no development rows for a screen that is trained in the language. Use --split test.")
    if args.router and not find_spec("semantic_router"):
        sys.exit("--router needs: pip install semantic-router==1.1.1")
    sets = {name: [own._replace(test=own.test[: args.first]) for own in read(name, args)] for name in args.only}
    if args.router:
        shortlisted = f"Needed tools among the {SHORTLIST} likeliest"
        header("Data", "The screen", "semantic-router", shortlisted, "The screen's time, as a share of the router's")
    else:
        scoring.score_header()
    for name, domains in sets.items():
        (beside_router if args.router else scoring.score_lines)(name, domains, args)


def read(name: str, args: Namespace) -> list[data.Benchmark]:
    """A benchmark for each of the set's domains."""
    if name in NLUPP_SIZES:
        return [data.nlupp(args.data / "nlupp", args.split, domain, NLUPP_SIZES[name]) for domain in args.domains]
    if name in XSID:
        return [data.xsid(args.data / "xsid", args.split, *XSID[name])]
    if name == "shop":
        return [data.task_folder(data.SAMPLES / "shop", args.split)]
    folder, reader = READERS[name]
    return [reader(args.data / folder, args.split)]


def beside_router(name: str, domains: Sequence[data.Benchmark], args: Namespace) -> None:
    from experiments.bench.router import tuned_router

    needed, by_screen, by_router, shortlisted, seconds = [], [], [], [], []
    for benchmark in domains:
        selector = scoring.build_selector(benchmark, None, args)
        route = tuned_router(selector.tools, benchmark.train)
        for row in benchmark.test:  # In turn, so that the machine's load falls on both.
            started = time.perf_counter()
            selection = selector(row["message"])
            between = time.perf_counter()
            by_router.append(route(row["message"]))
            seconds.append((between - started, time.perf_counter() - between))
            by_screen.append(selection.tools)
            needed.append(row["tools"])
            # As for a model's shortlist, a tool that is only mentioned keeps its place.
            relevance = screen_of(selector.program).relevance(Conversation(row["message"]))
            likeliest = [selector.tools[index].name for index in np.argsort(-relevance)[:SHORTLIST]]
            shortlisted += [tool in likeliest for tool in row["tools"]]
    screen_time, router_time = np.median(seconds, axis=0)
    figures = [points(_micro_f1(chosen, needed)) for chosen in (by_screen, by_router)]
    line(name, *figures, f"{np.mean(shortlisted):.1%}", f"{screen_time / router_time:.2f}")


def _micro_f1(chosen: list[list[str]], needed: list[list[str]]) -> float:
    hits = sum(len(set(own) & set(wanted)) for own, wanted in zip(chosen, needed, strict=True))
    return 2 * hits / sum(map(len, chosen + needed))
