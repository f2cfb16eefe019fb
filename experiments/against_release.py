"""Messages a second with the screen alone, beside another install of nlt-dspy. Each compiles its own program."""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path

from common import header, line
from loading import NLT, load, serving
from public_data import nlupp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="NLU++'s")
parser.add_argument("other", help="the path of the other install's nlt command")
args = parser.parse_args()

tools, train, _ = nlupp(args.folder, "banking", 500, "test")
messages = [{"message": row["message"]} for row in nlupp(args.folder, "banking", None, "test").train]


def rates(nlt, folder):
    def seconds(command):
        started = time.perf_counter()
        subprocess.run([nlt, *command.split()], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started

    task = {"name": "Desk", "tools": [tool.model_dump(exclude_defaults=True) for tool in tools]}
    for name, content in {"task": task, "train": train, "few": messages[:2], "many": messages}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    seconds("compile task.json --model none --out desk.json --no-track")
    batch = len(messages) / (
        seconds("select desk.json --input many.json") - seconds("select desk.json --input few.json")
    )
    with serving(Path(folder, "desk.json"), nlt=nlt) as (port, _):
        return batch, asyncio.run(load(port, 64, messages))[0]


with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
    ours, theirs = rates(NLT, first), rates(args.other, second)
header(["Way", "This install", "The other", "Ratio"])
for name, own, other in zip(
    ["`nlt select --input`, start-up aside", "The service, 64 clients"], ours, theirs, strict=True
):
    line(name, round(own), round(other), own / other)
