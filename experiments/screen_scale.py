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
    cases = [copies(tools, by_tool, count) for count in (20, 1000)]
    draw = random.Random(0).choice
    short = [row | {"message": f"{row['message'][:150]} ({number})"} for number in range(3) for row in rows][:50_000]
    long = [
        row | {"message": " ".join(draw(by_tool[row["tools"][0]])["message"] for _ in range(40))[:2000]}
        for row in rows[:5000]
    ]
    cases += [(tools, short), (tools, long)]
    header(["Tools", "Rows", "Characters a row", "Fit, s", "Peak memory, MB", "Program, MB", "Prompt, characters"])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # A process each, for its peak memory.
        for case in cases:
            line(
                *map(len, case),
                sum(len(row["message"]) for row in case[1]) // len(case[1]),
                *pool.submit(fitted, *case).result(),
            )
