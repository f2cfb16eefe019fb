"""How fast the screen selects, serves and compiles, and how fast a model in this process writes."""

import asyncio
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from dspy import lm15

import nlt_dspy as nlt
from experiments.bench import data, traffic
from experiments.bench.tables import header, line
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.screen.embedders import QUANTIZED
from nlt_dspy.screen.encoder import open_encoder

# Runs in each checkout. It answers a line of JSON with the seconds that its selection took.
_TIMER = """
import json, sys, time, nlt_dspy
selector = nlt_dspy.load(sys.argv[1])
selector("Hello")
for line in sys.stdin:
    started = time.perf_counter()
    selector(json.loads(line)["message"])
    print(time.perf_counter() - started, flush=True)
"""
_SUBJECTS = "owls tides glass bread maps snow bees trains salt paper whales clocks tea wool rivers stars"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=["selection"], help="by default selection")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="for selection: another checkout to time")
    parser.add_argument("--first", type=int, help="use only so many messages, replies or cases")
    parser.add_argument("--model", default="local/HuggingFaceTB/SmolLM3-3B", help="for generation")
    parser.add_argument("--alone", type=int, default=3, help="for generation: the replies to time one by one")


def run(args: Namespace) -> None:
    if args.against and not (args.against / "nlt_dspy").is_dir():
        sys.exit(f"{args.against} holds no nlt_dspy folder. Give the root of a checkout.")
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            TABLES[name](args, Path(folder))


def selection(args: Namespace, folder: Path) -> None:
    """Each checkout compiles its own screen, on 500 rows of NLU++ banking."""
    benchmark = data.nlupp(args.data / "nlupp", "dev", "banking", None)
    messages = [{"message": row["message"]} for row in benchmark.train[: args.first]]
    files = {"task": {"name": "Desk", **benchmark.task}, "train": benchmark.train[:500], "messages": messages}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    checkouts = [traffic.THIS_CHECKOUT, *([args.against] if args.against else [])]
    programs = [(checkout, folder / f"program-{number}.json") for number, checkout in enumerate(checkouts)]
    compiles, batches, served = [], [], []
    for checkout, program in programs:
        where = {"checkout": checkout, "cwd": folder}
        command = ["compile", "task.json", "--model", "none", "--no-track", "--out", program]
        compiles.append(traffic.timed_nlt(*command, **where))
        batches.append(traffic.timed_nlt("select", program, "--input", "messages.json", **where))
        with traffic.serving(program, **where) as service:
            sent = asyncio.run(traffic.send(service.port, 64, messages))
        if sent.errors:
            sys.exit(f"The service of {checkout} failed {sent.errors} requests.")
        served.append(1000 / sent.rate)
    header("Time", "This checkout", *(["The other", "Ratio"] if args.against else []))
    for name, times in {
        "A selection, median ms": _selection_ms(programs, messages),
        "The service with 64 clients, ms a request": served,
        f"`nlt select --input` on {len(messages):,} messages, s": batches,
        "`nlt compile`, s": compiles,
    }.items():
        ratio = [times[0] / times[1]] if args.against else []
        line(name, *(f"{figure:.2f}" for figure in [*times, *ratio]))


def beside_a_pass(args: Namespace, folder: Path) -> None:
    """The mean CPU time of a selection, beside one pass of the stock 8-bit MiniLM over the same message."""
    benchmark, stock = data.nlupp(args.data / "nlupp", "dev", "banking", 500), open_encoder(QUANTIZED)
    header("Program", "A selection, ms", "One pass, ms", "Ratio")
    selectors = {"No rows": nlt.Selector(**benchmark.task, lm="none"), "500 rows": benchmark.screen_alone()}
    for name, selector in selectors.items():
        selector("Hello")
        seconds = []
        for row in benchmark.test[: args.first]:
            started = time.process_time()
            selector(row["message"])
            between = time.process_time()
            stock.embed([row["message"]])
            seconds.append((between - started, time.process_time() - between))
        selecting, passing = 1000 * np.mean(seconds, axis=0)
        line(name, f"{selecting:.2f}", f"{passing:.2f}", f"{selecting / passing:.1f}")


def _selection_ms(programs: list[tuple[Path, Path]], messages: data.Rows) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        timers = [
            stack.enter_context(traffic.python(_TIMER, program, checkout=checkout, **pipes))
            for checkout, program in programs
        ]
        seconds = {timer: [] for timer in timers}
        for message in messages:
            for timer in timers:  # In turn, so that the machine's load falls on both.
                print(json.dumps(message), file=timer.stdin, flush=True)
                seconds[timer].append(float(timer.stdout.readline()))
    return [1000 * float(np.median(own)) for own in seconds.values()]


def long_messages(args: Namespace, folder: Path) -> None:
    """Whether a message of 100,000 characters every 5 s holds up 8 other clients."""
    shop, program = data.task_folder(data.SAMPLES / "shop", "test"), folder / "shop.json"
    shop.screen_alone().save(program)
    texts, long_seconds = [row["message"] for row in shop.test], []
    bodies = [{"message": text} for text in islice(cycle(texts), args.first or 3000)]

    async def disturb(port: int) -> None:
        while True:
            sent = await traffic.send(port, 1, [{"message": " ".join(texts * 30)[:100_000]}])
            long_seconds.extend(sent.seconds)
            await asyncio.sleep(5 - long_seconds[-1])

    async def measure(port: int) -> float:
        await traffic.send(port, 64, bodies[:200])
        usual = await traffic.send(port, 8, bodies)
        disturbing = asyncio.create_task(disturb(port))
        disturbed = await traffic.send(port, 8, bodies)
        while not long_seconds and not disturbing.done():
            await asyncio.sleep(0.1)
        disturbing.cancel()
        return np.quantile(disturbed.seconds, 0.95) / np.quantile(usual.seconds, 0.95)

    with traffic.serving(program) as service:
        ratio = asyncio.run(measure(service.port))
    header("The 95th-percentile time, beside the usual", "The slowest long message")
    line(f"{ratio:.1f} times", f"{max(long_seconds):.1f} s")


def generation(args: Namespace, folder: Path) -> None:
    """Replies of 48 tokens, one by one and together."""
    lm, subjects = nlt.Selector(["Any"], lm=args.model).get_lm(), _SUBJECTS.split()[: args.first]

    def write(subject: str) -> None:
        asked = {"system": "Write a paragraph on the subject.", "messages": [lm15.Message.user(subject)]}
        lm(lm15.Request(model=lm.model, config=lm15.Config(max_tokens=48, temperature=0), **asked), cache=False)

    def seconds_a_reply(subjects: list[str], threads: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, subjects))
        return (time.perf_counter() - started) / len(subjects)

    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)  # Each reply is cut short on purpose.
    write("cats")
    alone, together = seconds_a_reply(subjects[: args.alone], 1), seconds_a_reply(subjects, len(subjects))
    header("Seconds a reply, one by one", f"{len(subjects)} together", "Times as fast", "Peak memory")
    line(f"{alone:.2f}", f"{together:.2f}", f"{alone / together:.1f}", _peak_memory())


def logs(args: Namespace, folder: Path) -> None:
    """`nlt compile` on chat logs, with its start-up, test and refit, beside embedding each distinct turn once."""
    header("Logs", "Embedding, CPU seconds", "`nlt compile`, CPU seconds", "Ratio")
    for name in ["airline", "trip-desk"][: args.first]:
        source = (args.data / name).resolve()
        chats = data.read_jsonl(source / "train.jsonl")
        texts = list({turn["content"] for chat in chats for turn in chat["messages"] if turn.get("content")})
        encoder, started = open_encoder(DEFAULT_EMBEDDER), time.process_time()
        for start in range(0, len(texts), 64):
            encoder.embed(texts[start : start + 64])
        embedding = time.process_time() - started

        task = {"name": "Desk", "tools": data.read_json(source / "tools.json")}
        (folder / "task.json").write_text(json.dumps(task))
        flags = ["--model", "none", "--optimizer", "none", "--no-track", "--out", f"{name}.json"]
        started = _seconds_of_children()
        traffic.timed_nlt("compile", "task.json", "--data", source / "train.jsonl", *flags, cwd=folder)
        compiling = _seconds_of_children() - started
        line(name, f"{embedding:.0f}", f"{compiling:.0f}", f"{compiling / embedding:.1f}")


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def scale(args: Namespace, folder: Path) -> None:
    """Compile the screen for large cases, each in a process of its own so that it has its own peak memory."""
    cases = list(islice(_large_cases(args.data / "metatool"), args.first))
    header("Tools", "Rows", "Characters in a row", "Time, beside the first line's", "Peak memory", "The program's size")
    program, first_seconds = folder / "program.json", None
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in cases:
            seconds, memory = pool.submit(_compile, case, program).result()
            first_seconds = first_seconds or seconds
            characters = sum(len(row["message"]) for row in case.train) // len(case.train)
            sizes = [f"{size:,}" for size in (len(case.task["tools"]), len(case.train), characters)]
            line(*sizes, round(seconds / first_seconds), memory, f"{program.stat().st_size / 1e6:.1f} MB")


def _compile(case: data.Benchmark, program: Path) -> tuple[float, str]:
    started = time.perf_counter()
    selector = case.screen_alone()
    seconds, memory = time.perf_counter() - started, _peak_memory()
    selector.save(program)
    return seconds, memory


def _peak_memory() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"


def _large_cases(folder: Path) -> Iterator[data.Benchmark]:
    tools, by_tool = data.metatool_rows(folder)
    for count in (20, 1000):  # Past MetaTool's 199, its tools repeat under other names, each with rows of its own.
        copies, train = [], []
        for number, tool in enumerate(islice(cycle(tools), count)):
            copy = number // len(tools)
            copies.append(tool | {"name": f"{tool['name']} {copy}"})
            train += [row | {"tools": [copies[-1]["name"]]} for row in by_tool[tool["name"]][5 * copy : 5 * copy + 5]]
        yield data.Benchmark({"tools": copies}, train, [])

    rows = [row for own in by_tool.values() for row in own]
    random.Random(0).shuffle(rows)
    many = [row | {"message": f"{row['message'][:150]} ({number})"} for number in range(3) for row in rows]
    yield data.Benchmark({"tools": tools}, many[:50_000], [])

    draw, long = random.Random(0), []
    for row in rows[:5000]:
        joined = " ".join(draw.choice(by_tool[row["tools"][0]])["message"] for _ in range(40))
        long.append(row | {"message": joined[:2000]})
    yield data.Benchmark({"tools": tools}, long, [])


TABLES = {
    "selection": selection,
    "pass": beside_a_pass,
    "long-messages": long_messages,
    "generation": generation,
    "logs": logs,
    "scale": scale,
}
