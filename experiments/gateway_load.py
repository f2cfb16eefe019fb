"""What the gateway adds to a request with GitHub's 117 tools. The upstream is a stand-in that answers at once."""

import argparse
import asyncio
import json
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from common import header, line
from loading import load, memory, post, serving, stand_in

import nlt_dspy as nlt
from nlt_dspy import lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tools", type=Path, help="a JSON file of tools")
tools, CHAT = nlt.read_tools(parser.parse_args().tools), "/v1/chat/completions"
functions = [
    {"type": "function", "function": t.model_dump(include={"name", "description", "parameters"})} for t in tools
]
offered = json.dumps(functions).encode()


def message(number):
    """No two are alike, so that no score is cached."""
    return f"Could you {tools[number % len(tools)].name.replace('_', ' ')} for ticket {number}?"


def bodies(numbers, more=b""):
    for number in numbers:
        turns = json.dumps([{"role": "user", "content": message(number)}]).encode()
        yield b'{"model": "m", %s"messages": %s, "tools": %s}' % (more, turns, offered)


async def chunk_delays(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    post(writer, CHAT, next(bodies([0], b'"stream": true, ')))
    delays = []
    while len(delays) < 10:
        delays += [time.time() - float(sent) for sent in re.findall(rb"data: ([\d.]+)", await reader.readline())]
    writer.close()
    return delays


async def main(program):
    rows = [
        {"message": message(number), "tools": [tools[number % len(tools)].name]} for number in range(5 * len(tools))
    ]
    selector = lab.compile(nlt.Selector(tools, lm="none"), rows, track=False, progress=False)
    selector.save(program)
    base, screen, direct, through = await stand_in("Done."), [], [], []
    with serving(program, "--upstream", base) as (port, pid):
        await load(port, 64, bodies(range(1000)), CHAT)
        for start in range(1000, 1500, 50):  # In turn, so that the machine's ups and downs fall on all three.
            for number in (numbers := range(start, start + 50)):
                began = time.perf_counter()
                selector(message(number))
                screen.append(time.perf_counter() - began)
            direct += (await load(int(re.findall(r":(\d+)", base)[0]), 1, bodies(numbers), CHAT))[2]
            through += (await load(port, 1, bodies(numbers), CHAT))[2]
        own, alone, whole = 1000 * np.median([screen, direct, through], axis=1)
        line("ms: the screen / the upstream / through the gateway", f"{own:.1f} / {alone:.1f} / {whole:.1f}")
        line("ms that the gateway adds to the screen's time", f"{whole - alone - own:.1f}")
        line("Longest delay of a chunk, ms (they are 100 ms apart)", f"{1000 * max(await chunk_delays(port)):.1f}")
        before, (rate, errors, _) = memory(pid), await load(port, 64, bodies(range(2000, 12_000)), CHAT)
        line("10,000 requests from 64 clients", f"{rate:.0f} a second, {errors} errors, {before} to {memory(pid)} MB")


header(["Measure", "Result"])
with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder, "program.json")))
