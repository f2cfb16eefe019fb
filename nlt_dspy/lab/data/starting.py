"""A task's tools and training file, from any mix of catalogs, MCP servers, chat logs and labelled rows."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy import limits
from nlt_dspy.conversation.messages import is_message
from nlt_dspy.errors import InputError
from nlt_dspy.files import read_bytes, read_json
from nlt_dspy.gateway.line_log import files_of
from nlt_dspy.lab.data import logs, tables, traces
from nlt_dspy.lab.data.columns import LABEL_SEPARATOR, NO_TOOL, Columns
from nlt_dspy.lab.data.log_lines import conversation_key
from nlt_dspy.lab.data.reading import examples_from, filled, logs_and_rows, summary
from nlt_dspy.tools.mcp import mcp_tools, tools_of_servers, with_server
from nlt_dspy.tools.mcp_config import lists_servers
from nlt_dspy.tools.openapi import is_openapi
from nlt_dspy.tools.sources import NoToolsError, read_tools
from nlt_dspy.tools.tool import Tool, match_names, name_key

_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")
_CATALOGS = (".json", ".yaml", ".yml", ".py")


class SourcedTool(NamedTuple):
    tool: Tool
    source: str  # As it was given. A command or URL may hold a secret, so it is not to be stored.


class Sources(NamedTuple):
    tools: list[SourcedTool]
    rows: dict[str, list[Any]]  # The examples of each source that holds some.
    notes: list[str]  # What was read, and what was renamed.


def read_sources(sources: Sequence[str], columns: Columns) -> Sources:
    """Catalogs and servers define tools. Logs and labels add only the tools that none of them has."""
    sources = list(dict.fromkeys(sources))
    has_flags = columns != Columns()
    with_rows = [source for source in sources if _holds_rows(source, columns, insist=has_flags and len(sources) == 1)]
    if has_flags and not with_rows:
        raise InputError("No source holds rows, so the flags for columns and labels have no use. Leave them out.")
    tools, renamed = _joined({source: _catalog(source) for source in sources if source not in with_rows})
    notes = [f"Several sources have {name}, so there are now {', '.join(new)}." for name, new in renamed.items()]
    rows = {}
    for source in with_rows:
        records = list(tables.from_path(source, columns))
        rows[source] = examples_from(records, source, columns)
        logged = logs.tools_in(logs_and_rows(filled(records), source, columns)[0])
        labels = [label for example in rows[source] for label in example.tools]
        further = _further_tools(logged, labels, [sourced.tool.name for sourced in tools], renamed, source)
        notes.append(summary(rows[source], source))
        if further and len(with_rows) < len(sources):
            notes.append(f"Added from {source}, since no catalog has them: {', '.join(t.name for t in further)}.")
        tools += [SourcedTool(tool, source) for tool in further]
    if with_rows and not tools:
        raise InputError(
            f"{', '.join(with_rows)}: no row names a tool. Label some rows, or start from a file of tools."
        )
    limits.at_most(len(tools), limits.TOOLS, "number of tools", "Give fewer sources.")
    return Sources(tools, rows, notes)


def training_file(rows: Mapping[str, list[Any]], columns: Columns) -> tuple[str, str | bytes]:
    """Its name and content: a copy of the user's one file if it can be, or else all rows, which need no flags."""
    path = Path(next(iter(rows)))
    examples = [example for read in rows.values() for example in read]
    is_plain = path.is_file() and path.suffix.lower() in (*tables.SUFFIXES, *tables.RASA_SUFFIXES)
    if len(rows) == 1 and is_plain and columns == Columns() and len(examples) < limits.ROWS:
        return f"train{path.suffix.lower()}", b"\n".join(map(read_bytes, files_of(path)))
    return "train.jsonl", "".join(json.dumps(example.toDict(), ensure_ascii=False) + "\n" for example in examples)


def _catalog(source: str) -> list[Tool]:
    path = Path(source)
    if "://" not in source and (path.is_file() or (path.suffix.lower() in _CATALOGS and not {" ", ":"} & set(source))):
        if lists_servers(path):
            return tools_of_servers(path)
        try:
            return read_tools(path)
        except NoToolsError as error:
            raise InputError(
                f"{error} Nor were a conversation (a list of messages with roles) or rows (each with a message) found."
            ) from None
    with mcp_tools(source) as tools:
        return [tool.but(function=None) for tool in tools]


def _joined(catalogs: Mapping[str, list[Tool]]) -> tuple[list[SourcedTool], dict[str, list[str]]]:
    """The tools, and the new names of those that clashed. A tool that two sources define alike is kept once."""
    by_name: dict[str, list[SourcedTool]] = defaultdict(list)
    found = []
    for source, tools in catalogs.items():
        for tool in tools:
            rivals = by_name[name_key(tool.name)]
            if not any(rival.source != source and rival.tool.model_dump() == tool.model_dump() for rival in rivals):
                rivals.append(SourcedTool(tool, source))
                found.append(rivals[-1])
    prefixes, joined, renamed = _prefixes(list(catalogs)), [], defaultdict(list)
    for tool, source in found:
        name = tool.name
        if any(rival.source != source for rival in by_name[name_key(name)]):
            name = with_server(tool.server or prefixes[source], name)
            renamed[tool.name].append(name)
        joined.append(SourcedTool(tool.but(name=name), source))
    return joined, dict(renamed)


def _prefixes(sources: list[str]) -> dict[str, str]:
    """A file's name, with its place among the sources where that is not enough. A server has only its place."""
    stems = [Path(source).stem if Path(source).is_file() else "server" for source in sources]
    return {
        source: f"{stem}{number}" if stem == "server" or stems.count(stem) > 1 else stem
        for number, (source, stem) in enumerate(zip(sources, stems, strict=True), 1)
    }


def _further_tools(
    logged: list[Tool], labels: list[str], known: list[str], renamed: Mapping[str, list[str]], source: str
) -> list[Tool]:
    """Those that a log lists or calls, or a label names, and that are not among the known ones."""
    further = {name_key(tool.name): tool for tool in logged}
    whole = {*further, *map(name_key, known)}
    # A name such as "Hours, address" was split like a list.
    split_names = (LABEL_SEPARATOR.split(name) for name in known)
    parts = {name_key(piece) for pieces in split_names if len(pieces) > 1 for piece in pieces}
    for label in dict.fromkeys(labels):
        for piece in map(str.strip, [label] if name_key(label) in whole else LABEL_SEPARATOR.split(label)):
            if piece.lstrip("-").isdigit():
                raise InputError(
                    f"{source}: the labels are numbers, such as {piece}. Write names, or give --label-column."
                )
            if name_key(piece) not in NO_TOOL and name_key(piece) not in parts and name_key(piece) not in further:
                further[name_key(piece)] = Tool.parse({"name": piece}, source)
    for name, new in renamed.items():
        if name_key(name) in further:
            raise InputError(f"{source}: {name!r} could mean {' or '.join(new)}. Write which, or leave a source out.")
    # One at a time, as a compile matches labels.
    return [tool for tool in further.values() if not match_names([tool.name], known)]


def _holds_rows(source: str, columns: Columns, insist: bool) -> bool:
    path, suffix = Path(source), Path(source).suffix.lower()
    if "://" in source:
        return False
    if source.startswith(tables.HUB) or suffix in (*_TABLES, ".jsonl", ".ndjson", ".txt") or insist:
        return " " not in source or path.exists()  # Otherwise it is an MCP server's command.
    if path.is_file() and suffix == ".log":
        return True
    if not path.is_file() or suffix != ".json":
        return path.is_dir() or (path.is_file() and tables.is_rasa(path))
    with suppress(InputError):  # It may have a JSON value on each line.
        if is_openapi(read_json(path)) or lists_servers(path):
            return False
    try:
        records = list(islice(tables.from_path(path, columns), 20))
    except InputError as error:
        return isinstance(error, tables.UnsupportedError)
    if any(conversation_key(record) or is_message(record.cells) or traces.is_trace(record) for record in records):
        return True
    try:  # Tools are JSON too, and one may be called "query".
        return any(example.tools for example in examples_from(records, source, columns)) or len(records) > 1
    except InputError:
        return len(records) > 1 and columns.message_in(records[0].cells) is not None
