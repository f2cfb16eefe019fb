"""Load on `nlt serve`, from this machine: the screen alone, long messages beside it, and a model that takes 200 ms."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import header, line
from loading import NLT, load, memory, serving, stand_in
from public_data import read_jsonl

import nlt_dspy as nlt

SHOP = Path(__file__).parents[1] / "datasets" / "shop"
MESSAGES = [row["message"] for row in read_jsonl(SHOP / "test.jsonl")]


def asked(count):
    return ({"message": MESSAGES[number % len(MESSAGES)]} for number in range(count))


async def measure(name, port, pid, clients, count):
    before, (rate, errors, seconds) = memory(pid), await load(port, clients, asked(count))
    line(
        name,
        clients,
        count,
        f"{rate:.1f}",
        f"{1000 * np.quantile(seconds, 0.95):.0f}",
        errors,
        f"{before} to {memory(pid)}",
    )


async def long_messages(port, taken):
    while True:
        taken += (await load(port, 1, [{"message": " ".join(MESSAGES * 30)[:100_000]}]))[2]
        await asyncio.sleep(5 - taken[-1])


async def main(program):
    with serving(program) as service:
        await load(service[0], 64, asked(200))
        await measure("Screen alone", *service, 64, 2000)
        await measure("Screen alone", *service, 8, 3000)
        noise = asyncio.create_task(long_messages(service[0], taken := []))
        await measure("With 100,000 characters every 5 s", *service, 8, 3000)
        noise.cancel()
    base = await stand_in("".join(f"{tool.name} – NO\n" for tool in nlt.load(SHOP).tools), 0.2)
    with serving(SHOP, "--model", "hosted_vllm/slow", "--api-base", base) as service:
        await load(service[0], 64, asked(64))
        for clients, count in ((1, 25), (64, 1000)):
            await measure("A model that takes 200 ms", *service, clients, count)
    print(f"\nThe slowest of {len(taken)} long messages took {max(taken):.2f} s.")


header(["Case", "Clients", "Requests", "A second", "95th percentile, ms", "Errors", "Memory, MB"])
with tempfile.TemporaryDirectory() as folder:
    subprocess.run([NLT, "compile", SHOP, "--model", "none", "--no-track"], cwd=folder, check=True, capture_output=True)
    asyncio.run(main(Path(folder, "shop.json")))
