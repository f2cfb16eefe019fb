"""Readers for the sets of docs/benchmarks.md. Each takes a folder of the publisher's files, and "dev" or "test"."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import nlt_dspy as nlt
from nlt_dspy import lab

Rows = list[Any]
SAMPLES = Path(__file__).parents[2] / "datasets"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Benchmark(NamedTuple):
    task: dict[str, Any]  # The keys of a task file.
    train: Rows
    test: Rows

    def screen_alone(self) -> nlt.Selector:
        return lab.compile(
            nlt.Selector(**self.task, lm="none"), self.train, optimizer="none", track=False, progress=False
        )


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def read_jsonl(path: Path) -> Rows:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _by_tool(path: Path, message: str, tool: str) -> dict[str, Rows]:
    by_tool = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_tool[row[tool]].append({"message": row[message], "tools": [row[tool]]})
    return by_tool


def _apart(train: Rows, test: Rows) -> Rows:
    seen = {row["message"].strip().lower() for row in test}
    return [row for row in train if row["message"].strip().lower() not in seen]


def _described(descriptions: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "description": description} for name, description in descriptions.items()]


def nlupp(folder: Path, split: str, domain: str, size: int | None) -> Benchmark:
    """Folds 0-15 are for training, 16-17 for development, and 18-19 for the test."""
    intents = read_json(folder / "ontology.json")["intents"]
    tools = {name: own["description"] for name, own in intents.items() if {"general", domain} & set(own["domain"])}

    def read(folds: range) -> Rows:
        rows = [row for fold in folds for row in read_json(folder / domain / f"fold{fold}.json")]
        return [{"message": row["text"], "tools": row.get("intents", [])} for row in rows]

    test = read(range(18, 20) if split == "test" else range(16, 18))
    return Benchmark({"tools": _described(tools)}, _apart(read(range(16))[:size], test), test)


def metatool_rows(folder: Path) -> tuple[list[dict[str, str]], dict[str, Rows]]:
    return _described(read_json(folder / "plugin_des.json")), _by_tool(folder / "all_clean_data.csv", "Query", "Tool")


def metatool(folder: Path, split: str) -> Benchmark:
    """Each tool's first 5 rows are for training and its last 5 for the test. Development takes up to 8 between."""
    tools, by_tool = metatool_rows(folder)
    train, test = [], []
    for rows in by_tool.values():
        train += rows[:5]
        test += rows[-5:] if split == "test" else rows[5 : -5 : max(1, len(rows) // 8)][:8]
    return Benchmark({"tools": tools}, _apart(train, test), test)


def metatool_pairs(folder: Path, split: str) -> Benchmark:
    """Each split is a different quarter of the requests for two tools."""
    pairs = read_json(folder / "multi_tool_query_golden.json")[1 if split == "test" else 0 :: 4]
    rows = [{"message": pair["query"], "tools": pair["tool"]} for pair in pairs]
    return metatool(folder, split)._replace(test=rows)


def banking77(folder: Path, split: str, each: int = 10) -> Benchmark:
    """An intent's first `each` rows are for training. Development takes its next 10."""
    by_tool = _by_tool(folder / "train.csv", "text", "category")
    train = [row for rows in by_tool.values() for row in rows[:each]]
    if split == "test":
        test = [row for rows in _by_tool(folder / "test.csv", "text", "category").values() for row in rows]
    else:
        test = [row for rows in by_tool.values() for row in rows[each : each + 10]]
    return Benchmark({"tools": list(by_tool), "min_tools": 1, "max_tools": 1}, _apart(train, test), test)


def xsid(folder: Path, split: str, language: str, trained_in: str) -> Benchmark:
    """A language's training rows are the development rows of a screen that was trained in English."""
    english = read_jsonl(folder / "en-train.jsonl") + read_jsonl(folder / "en-test.jsonl")
    names = sorted({name for row in english for name in row["tools"]})
    tools = _described({name: name.replace("/", " ").replace("_", " ") for name in names})
    train = _apart(*(read_jsonl(folder / f"{trained_in}-{part}.jsonl") for part in ("train", "test")))
    test = read_jsonl(folder / f"{language}-{'test' if split == 'test' else 'train'}.jsonl")
    return Benchmark({"tools": tools, "screen": {"embedder": MULTILINGUAL}}, train, test)


def task_folder(folder: Path, split: str) -> Benchmark:
    """Without a dev.jsonl, development takes every fifth training row. Arguments are not scored."""
    task, train = yaml.safe_load((folder / "task.yaml").read_text("utf-8")), read_jsonl(folder / "train.jsonl")
    if split == "dev" and not (folder / "dev.jsonl").exists():
        test = train[::5]
        del train[::5]
    else:
        test = read_jsonl(folder / f"{split}.jsonl")
    return Benchmark(task, train, [{key: row[key] for key in row.keys() - {"calls"}} for row in test])


def split_logs(folder: Path, split: str) -> tuple[Rows, Rows]:
    """Without a dev.jsonl, development takes the training logs of every fourth `group`, in the order of their names."""
    train = read_jsonl(folder / "train.jsonl")
    if split == "dev" and not (folder / "dev.jsonl").exists():
        held = sorted({log["group"] for log in train})[::4]
        return [log for log in train if log["group"] not in held], [log for log in train if log["group"] in held]
    return train, read_jsonl(folder / f"{split}.jsonl")


def chat_logs(folder: Path, split: str) -> Benchmark:
    """User turns are scored, and the points after results are not."""
    train, logs = split_logs(folder, split)
    turns = [row for row in lab.read_data(logs) if row.get("history", [{}])[-1].get("role") != "tool"]
    return Benchmark({"tools": folder / "tools.json"}, train, turns)
