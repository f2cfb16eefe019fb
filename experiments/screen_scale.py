"""How the screen's fitting grows with rows, and its prompt and artifact with tools."""

import argparse
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import header, line
from public_data import metatool_rows

import nlt_dspy as nlt
from nlt_dspy import lab


def fitted(tools, rows):
    started = time.perf_counter()
    selector = lab.compile(nlt.Selector(tools, lm="none", screen={"shortlist": 12}), rows, track=False, progress=False)
    seconds, megabytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    prompts = [sum(len(turn["content"]) for turn in selector.messages(row["message"])) for row in rows[:200]]
    return (
        round(seconds),
        round(megabytes),
        f"{len(selector.program.to_text()) / 1e6:.1f}",
        sum(prompts) // len(prompts),
    )


def copies(tools, by_tool, count):
    """MetaTool has 199 tools, so a larger catalog repeats them under other names, each with rows of its own."""
    made = [(tool, turn) for turn in range(-(-count // len(tools))) for tool in tools][:count]
    named = [tool.but(name=f"{tool.name} {turn}") for tool, turn in made]
    rows = [
        {"message": row["message"], "tools": [own.name]}
        for own, (tool, turn) in zip(named, made, strict=True)
        for row in by_tool[tool.name][5 * turn : 5 * turn + 5]
    ]
    return named, rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="MetaTool's")
    tools, by_tool = metatool_rows(parser.parse_args().folder)
    rows = [row for own in by_tool.values() for row in own]
    random.Random(0).shuffle(rows)
    cases = [(tools, rows[:size]) for size in (2000, 20_000)] + [copies(tools, by_tool, n) for n in (20, 1000)]
    header(["Tools", "Rows", "Fit, s", "Peak memory, MB", "Program, MB", "Prompt, characters"])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # A process each, for its peak memory.
        for case in cases:
            line(*map(len, case), *pool.submit(fitted, *case).result())
