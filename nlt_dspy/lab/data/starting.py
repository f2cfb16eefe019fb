"""A task's tools and training file, from any mix of catalogs, MCP servers, chat logs and labelled rows."""

import json
from collections import Counter, defaultdict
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
from nlt_dspy.settings import digest
from nlt_dspy.tools.mcp import mcp_tools, tools_of_servers, with_server
from nlt_dspy.tools.mcp_config import lists_servers
from nlt_dspy.tools.openapi import is_openapi
from nlt_dspy.tools.sources import NoToolsError, read_tools
from nlt_dspy.tools.tool import Tool, match_names, name_key

_OF_ROWS = (*tables.SUFFIXES, ".log")
_CATALOGS = (".json", ".yaml", ".yml", ".py")


class Sources(NamedTuple):
    """Keyed by each source as it was given. A command or URL may hold a secret, so it is not to be stored."""

    catalogs: dict[str, list[Tool]]
    further: list[Tool]  # Those that only logs and labels have.
    rows: dict[str, list[Any]]
    notes: list[str]  # What was read, and what was renamed.

    @property
    def tools(self) -> list[Tool]:
        return [tool for tools in (*self.catalogs.values(), self.further) for tool in tools]


def read_sources(sources: Sequence[str], columns: Columns) -> Sources:
    """Catalogs and servers define tools. Logs and labels add only the tools that none of them has."""
    sources = list(dict.fromkeys(sources))
    has_flags = columns != Columns()
    with_rows = [source for source in sources if (has_flags and len(sources) == 1) or _holds_rows(source, columns)]
    if has_flags and not with_rows:
        raise InputError("No source holds rows, so the flags for columns and labels have no use. Leave them out.")
    catalogs, renamed = _joined({source: _catalog(source) for source in sources if source not in with_rows})
    notes = [f"Several sources have {name}, so there are now {', '.join(new)}." for name, new in renamed.items()]
    found = Sources(catalogs, [], {}, notes)
    for source in with_rows:
        records = list(tables.from_path(source, columns))
        rows = found.rows[source] = examples_from(records, source, columns)
        logged = logs.tools_in(logs_and_rows(filled(records), source, columns)[0])
        labels = [label for example in rows for label in example.tools]
        further = _further_tools(logged, labels, [tool.name for tool in found.tools], renamed, source)
        notes.append(summary(rows, source))
        if further and catalogs:
            notes.append(f"Added from {source}, since no catalog has them: {', '.join(t.name for t in further)}.")
        found.further.extend(further)
    if with_rows and not found.tools:
        raise InputError(f"{', '.join(with_rows)}: no row names a tool. Label some rows, or give a file of tools.")
    return found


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


def _joined(catalogs: Mapping[str, list[Tool]]) -> tuple[dict[str, list[Tool]], dict[str, list[str]]]:
    """The tools, and the new names of those that clashed. A tool that two sources define alike is kept once."""
    kept, seen, renamed = {}, set[str](), defaultdict(list)
    for source, tools in catalogs.items():
        kept[source] = [tool for tool in tools if digest(tool) not in seen]
        seen.update(map(digest, tools))
    uses = Counter(key for tools in kept.values() for key in {name_key(tool.name) for tool in tools})
    stems = [Path(source).stem if Path(source).is_file() else "server" for source in kept]
    for number, (tools, stem) in enumerate(zip(kept.values(), stems, strict=True), 1):
        prefix = f"{stem}{number}" if stem == "server" or stems.count(stem) > 1 else stem
        for index, tool in enumerate(tools):
            if uses[name_key(tool.name)] > 1:
                tools[index] = tool.but(name=with_server(tool.server or prefix, tool.name))
                renamed[tool.name].append(tools[index].name)
    return kept, dict(renamed)


def _further_tools(
    logged: list[Tool], labels: list[str], known: list[str], renamed: Mapping[str, list[str]], source: str
) -> list[Tool]:
    """Those that a log lists or calls, or a label names, and that are not among the known ones."""
    further = {name_key(tool.name): tool for tool in logged}
    # A name such as "Hours, address" is split like a list.
    compound = filter(LABEL_SEPARATOR.search, [*known, *(tool.name for tool in logged)])
    skipped = NO_TOOL | {name_key(piece) for name in compound for piece in LABEL_SEPARATOR.split(name)}
    for label in dict.fromkeys(piece.strip() for whole in labels for piece in LABEL_SEPARATOR.split(whole)):
        if label.lstrip("-").isdigit():
            raise InputError(f"{source}: the labels are numbers, such as {label}. Write names, or give --label-column.")
        if name_key(label) not in skipped:
            further.setdefault(name_key(label), Tool.parse({"name": label}, source))
    for name, new in renamed.items():
        if name_key(name) in further:
            raise InputError(f"{source}: {name!r} could mean {' or '.join(new)}. Write which, or leave a source out.")
    # One at a time, as a compile matches labels.
    return [tool for tool in further.values() if not match_names([tool.name], known)]


def _holds_rows(source: str, columns: Columns) -> bool:
    path, suffix = Path(source), Path(source).suffix.lower()
    if "://" in source or (" " in source and not path.exists()):  # An MCP server's address or command.
        return False
    if suffix != ".json":
        return source.startswith(tables.HUB) or suffix in _OF_ROWS or path.is_dir() or tables.is_rasa(path)
    with suppress(InputError):  # It may have a JSON value on each line.
        if is_openapi(read_json(path)) or lists_servers(path):
            return False
    with suppress(InputError):  # Tools are JSON too, and one may be called "query".
        for number, record in enumerate(islice(tables.from_path(path, columns), 20)):
            is_row = columns.message_in(record.cells) and (number or columns.labels_in(record.cells))
            is_row = is_row or (number and "name" not in record.cells and columns.likely_messages(record.cells))
            if is_row or conversation_key(record) or is_message(record.cells) or traces.is_trace(record):
                return True
    return False
