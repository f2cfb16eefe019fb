"""Readers for public benchmarks. Each takes the folder of the publisher's files: see docs/benchmarks.md."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy import Tool, lab

Rows = list[dict[str, Any]]
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Benchmark(NamedTuple):
    tools: list[Tool]
    train: Rows
    test: Rows


def _apart(train: Rows, test: Rows) -> Rows:
    seen = {row["message"].strip().lower() for row in test}
    return [row for row in train if row["message"].strip().lower() not in seen]


def read_jsonl(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def user_turns(log: Path) -> list[Any]:
    """A chat log's rows, without those for the points after results."""
    return [row for row in lab.read_data(log) if row.get("history", [{}])[-1].get("role") != "tool"]


def nlupp(folder: Path, domain: str, size: int | None, split: str) -> Benchmark:
    """Folds 0-15 train, 16-17 are for development, and 18-19 test."""
    intents = json.loads((folder / "ontology.json").read_text())["intents"]
    tools = [
        Tool(name=n, description=i["description"]) for n, i in intents.items() if {"general", domain} & set(i["domain"])
    ]

    def read(folds: range) -> Rows:
        rows = [row for fold in folds for row in json.loads((folder / domain / f"fold{fold}.json").read_text())]
        return [{"message": row["text"], "tools": row.get("intents", [])} for row in rows]

    test = read(range(18, 20) if split == "test" else range(16, 18))
    return Benchmark(tools, _apart(read(range(16))[:size], test), test)


def metatool_rows(folder: Path) -> tuple[list[Tool], dict[str, Rows]]:
    tools = [Tool(name=n, description=d) for n, d in json.loads((folder / "plugin_des.json").read_text()).items()]
    by_tool = defaultdict(list)
    with (folder / "all_clean_data.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            by_tool[row["Tool"]].append({"message": row["Query"], "tools": [row["Tool"]]})
    return tools, by_tool


def metatool(folder: Path, split: str) -> Benchmark:
    """Each tool's first 5 rows train and its last 5 test. Development takes up to 8 of those between."""
    tools, by_tool = metatool_rows(folder)
    held = [rows[-5:] if split == "test" else rows[5 : -5 : max(1, len(rows) // 8)][:8] for rows in by_tool.values()]
    test = [row for rows in held for row in rows]
    return Benchmark(tools, _apart([row for rows in by_tool.values() for row in rows[:5]], test), test)


def banking77(folder: Path, split: str) -> Benchmark:
    """Each intent's first 10 rows train. Development takes its next 10."""

    def read(name: str) -> Rows:
        with (folder / name).open(newline="", encoding="utf-8") as file:
            return [{"message": row["text"], "tools": [row["category"]]} for row in csv.DictReader(file)]

    by_tool = defaultdict(list)
    for row in read("train.csv"):
        by_tool[row["tools"][0]].append(row)
    test = read("test.csv") if split == "test" else [row for rows in by_tool.values() for row in rows[10:20]]
    train = [row for rows in by_tool.values() for row in rows[:10]]
    return Benchmark([Tool(name=name) for name in by_tool], _apart(train, test), test)


class BfclRow(NamedTuple):
    id: str
    message: str
    tools: list[Tool]
    accepted: list[dict[str, dict[str, list[Any]]]]  # For each call, each argument's accepted values; "" is absent.


def bfcl(folder: Path) -> list[BfclRow]:
    rows = []
    for path in sorted(folder.glob("BFCL_*.json")):
        answers = folder / "possible_answer" / path.name
        accepted = {row["id"]: row["ground_truth"] for row in read_jsonl(answers)} if answers.exists() else {}
        for row in read_jsonl(path):
            tools = [
                Tool(name=f["name"], description=f["description"], parameters=_schema(f["parameters"]))
                for f in row["function"]
            ]
            message = "\n".join(turn["content"] for turn in row["question"][0])
            rows.append(BfclRow(row["id"], message, tools, accepted.get(row["id"], [])))
    return rows


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    """BFCL's Python-like types as JSON Schema."""
    plain = {key: value for key, value in schema.items() if key not in ("type", "optional")}
    if schema.get("type", "any") != "any":
        plain["type"] = _BFCL_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        plain["properties"] = {name: _schema(inner) for name, inner in schema["properties"].items()}
    if "items" in schema:
        plain["items"] = _schema(schema["items"])
    return plain
