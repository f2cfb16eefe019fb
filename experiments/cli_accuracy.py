"""The screen as a user gets it: `nlt compile --model none` on the training rows, then `nlt eval` on the others."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import header, line
from public_data import banking77, metatool, nlupp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds nlupp/, banking77/ and metatool/")
parser.add_argument("--split", choices=["dev", "test"], default="test")
parser.add_argument("--only", default="", help="run the lines whose name holds this")
args = parser.parse_args()


def outcomes(benchmark, **task):
    with tempfile.TemporaryDirectory() as folder:
        tools = [tool.model_dump(exclude_defaults=True) for tool in benchmark.tools]
        for name, content in {
            "task": {"name": "Desk", "tools": tools, **task},
            "train": benchmark.train,
            "rows": benchmark.test,
        }.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content))
        for command in ("compile task.json --model none --out desk.json", "eval desk.json --data rows.json --run run"):
            nlt = [str(Path(sys.executable).with_name("nlt")), *command.split(), "--no-track"]
            subprocess.run(nlt, cwd=folder, check=True, capture_output=True)
        return json.loads(Path(folder, "run", "run.json").read_text())["outcomes"]


def measure(name, benchmarks, **task):
    if args.only in name:
        pairs = [(set(row["expected"]), set(row.get("tools", ()))) for b in benchmarks for row in outcomes(b, **task)]
        f1 = 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)
        line(name, len(pairs), f1, sum(a == b for a, b in pairs) / len(pairs))


header(["Data", "Rows", "Micro-F1", "Exact"])
for size in (100, 500, None):
    domains = [nlupp(args.data / "nlupp", domain, size, args.split) for domain in ("banking", "hotels")]
    measure(f"NLU++, {size or 'all'} rows", domains)
measure("BANKING77, exactly one tool", [banking77(args.data / "banking77", args.split)], min_tools=1, max_tools=1)
measure("MetaTool", [metatool(args.data / "metatool", args.split)])
