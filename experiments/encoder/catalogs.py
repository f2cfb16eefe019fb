"""Reading the written catalogs of this folder, and the public ones."""

import gzip
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy.conversation.turns import Turn, read_turns

HERE = Path(__file__).parent


class About(NamedTuple):
    name: str
    description: str
    changes: bool = False


class Line(NamedTuple):
    kind: str
    message: str
    asked: tuple[About, ...] = ()
    mentioned: tuple[About, ...] = ()
    history: tuple[Turn, ...] = ()
    unsure: tuple[About, ...] = ()  # Neither right nor wrong.
    due: tuple[About, ...] | None = None  # The calls that were made at this turn, where the source says.


class Catalog(NamedTuple):
    name: str
    tools: list[About]
    lines: list[Line]


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8").splitlines() if line.strip() and line[:2] != "//"]


def written(folder: str) -> list[Catalog]:
    """The format is in the model card."""
    found: list[Catalog] = []
    for path in sorted((HERE / folder).glob("*.txt")):
        for text in lines_of(path):
            if text.startswith("# "):
                found.append(Catalog(text[2:], [], []))
            elif text.startswith(("@ ", "@* ")):
                name, _, description = text.partition(" ")[2].partition(": ")
                found[-1].tools.append(About(name.rstrip(":"), description, changes=text[1] != "*"))
            else:
                try:
                    found[-1].lines.append(_line(text, {tool.name: tool for tool in found[-1].tools}))
                except (KeyError, ValueError):
                    raise SystemExit(f"{path}: this row needs four cells, and its catalog's tools: {text}") from None
    return found


def _line(text: str, tools: dict[str, About]) -> Line:
    kind, said, *labels = (cell.strip() for cell in text.split("|"))
    asked, mentioned = (tuple(tools[name.strip()] for name in cell.split(",") if name.strip()) for cell in labels)
    *earlier, last = said.split(" >> ")
    history = tuple(turn for own in earlier for turn in turns_of(own[0], own[3:]))
    return Line(kind, last.removeprefix("U: ").replace("\\n", "\n"), asked, mentioned, history)


def turns_of(speaker: str, text: str) -> tuple[Turn, ...]:
    """The speaker is U for the user, A for the assistant, or C for a call to the tool that the text names."""
    if speaker != "C":
        return (Turn("user" if speaker == "U" else "assistant", text),)
    call = {"id": "1", "type": "function", "function": {"name": text, "arguments": "{}"}}
    return read_turns([{"role": "assistant", "content": "", "tool_calls": [call]}])


def _records(path: Path) -> list[Any]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _tools(folder: Path, source: str) -> tuple[dict[str, About], dict[str, str]]:
    records = _records(folder / f"{source}.tools.jsonl.gz")
    tools = {own["id"]: About(own["name"], own["description"] or "") for own in records}
    return tools, {own["id"]: str(own.get("group")) for own in records}


def public(folder: Path, source: str) -> list[Catalog]:
    """A catalog for each group of the source's tools."""
    tools, groups = _tools(folder, source)
    found: dict[str, Catalog] = defaultdict(lambda: Catalog(source, [], []))
    for key, tool in tools.items():
        found[groups[key]].tools.append(tool)
    for row in _records(folder / f"{source}.rows.jsonl.gz"):
        if row["tools"]:
            found[groups[row["tools"][0]]].lines.append(
                Line("public", row["message"], tuple(map(tools.get, row["tools"])))
            )
    return [catalog for catalog in found.values() if catalog.lines]


def dialogues(folder: Path) -> list[Catalog]:
    """The turns of `sgd`, with a catalog for each set of services."""
    tools, groups = _tools(folder, "sgd")
    found: dict[frozenset[str], Catalog] = {}
    for turns in _records(folder / "sgd.dialogues.jsonl.gz"):
        services = frozenset(groups[key] for turn in turns for key in turn["active"] + turn["calls"])
        offered = [tool for key, tool in tools.items() if groups[key] in services]
        catalog, history = found.setdefault(services, Catalog("sgd", offered, [])), ()
        for turn in turns:
            wanted = turn["asked"] + turn["calls"] + turn["active"] * turn["gives_value"]
            asked, refused, active, due = (
                tuple(tools[key] for key in dict.fromkeys(keys))
                for keys in (wanted, turn["refused"], turn["active"], turn["calls"])
            )
            refused = tuple(tool for tool in refused if tool not in asked)
            kind = "dialogue" if history else "public"
            catalog.lines.append(Line(kind, turn["user"], asked, refused, history[-6:], active, due))
            history += turns_of("U", turn["user"])
            history += tuple(call for tool in due for call in turns_of("C", tool.name))
            history += turns_of("A", turn["assistant"] or "")
    return [catalog for catalog in found.values() if catalog.tools]
