"""How often the screen selects a tool that a message only mentions, and how often it still finds the wanted one."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import nlt_dspy as nlt
from experiments.bench import data
from experiments.bench.tables import header, line

DEVELOPMENT = Path(__file__).parents[1] / "encoder" / "dev" / "mentions"
_PLAIN_REFUSAL = re.compile(r"don't|do not|no need|i don't need|i don't want")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="tune on dev only")
    parser.add_argument("--cases", type=Path, help="a folder with shop.jsonl and github.jsonl, for the test")


def run(args: Namespace) -> None:
    header("Cases", "A mentioned tool is selected", "The wanted tool is found")
    if args.split == "dev":
        for path in sorted(DEVELOPMENT.glob("*.jsonl")):
            cases(nlt.Selector(path.with_suffix(".tools.json"), lm="none"), path)
        return
    if args.cases:
        cases(data.task_folder(data.SAMPLES / "shop", "test").screen_alone(), args.cases / "shop.jsonl")
        cases(nlt.Selector(args.data / "github-mcp" / "tools.json", lm="none"), args.cases / "github.jsonl")
    negations(args.data)


def cases(selector: nlt.Selector, path: Path) -> None:
    mentioned, found = [], []
    for row in data.read_jsonl(path):
        chosen = selector(row["message"]).tools
        mentioned += [row["mentioned"] in chosen] if row.get("mentioned") else []
        found += [tool in chosen for tool in row["tools"]]
    line(path.stem, *(f"{sum(own)} of {len(own)}" for own in (mentioned, found)))


def negations(folder: Path) -> None:
    selector = data.banking77(folder / "banking77", "test").screen_alone()
    rows = [row for row in data.read_jsonl(folder / "negations" / "banking77.jsonl") if row["negated"].strip()]
    every = [row["intent"] in selector(row["negated"]).tools for row in rows]
    plain = [own for own, row in zip(every, rows, strict=True) if _PLAIN_REFUSAL.match(row["negated"].lower())]
    for name, selected in (("plain refusals", plain), ("all negations", every)):
        line(f"BANKING77, {name}", f"{sum(selected) / len(selected):.1%} of {len(selected):,}", "")
