"""Records as examples: the same rows, however the file spells them."""

import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import islice
from os import PathLike
from typing import Any

import dspy

from nlt_dspy import limits
from nlt_dspy.conversation.messages import is_message
from nlt_dspy.conversation.turns import write_turns
from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.lab.data import logs, tables, traces
from nlt_dspy.lab.data.columns import (
    IMPLY_LABELS,
    LABEL_SEPARATOR,
    NO_TOOL,
    YES,
    Columns,
    Record,
    is_blank,
    items_in,
    label_columns,
    mark_in,
    only_column,
    without_total,
)
from nlt_dspy.lab.data.log_lines import conversation_key
from nlt_dspy.program.row import TEACHER, WRITTEN, Row
from nlt_dspy.tools.tool import name_key

_SEPARATORS = {"offered": LABEL_SEPARATOR, "must_mention": re.compile(r"\|")}


class NoRowsError(InputError):
    def __init__(self, where: str) -> None:
        super().__init__(f"{where}: it has no rows. Add some messages.")
        self.where = where


class ReadExample(dspy.Example):
    """An example that knows, outside its fields, where and how it was read."""

    place = "data"
    columns_used = "chat logs"
    columns_unread: Sequence[str] = ()

    def as_row(self) -> Row:
        """From its fields, which its owner may have changed since it was read."""
        fields = {key: self[key] for key in Row.model_fields if key in self}
        return Row.parse(fields | {"place": self.place}, self.place)


def read_data(
    source: Any, *, message_column: str | None = None, label_column: str | None = None, none_label: str | None = None
) -> list[dspy.Example]:
    """Labelled rows as DSPy examples, with `message` and `history` as their inputs.

    `source` is a CSV, TSV, xlsx, JSON, JSONL or Parquet file, a chat log, Rasa's nlu.yml, a `datasets.Dataset`, its
    saved folder, "hf:NAME[:CONFIGURATION]:SPLIT", an evaluation dataset of MLflow's, or a list of dicts, examples or
    MLflow's traces. `none_label` means no tool.
    """
    return _read(source, Columns(message_column, label_column, none_label), True)


def read_messages(source: Any) -> list[dspy.Example]:
    """As `read_data`, with no need for labels."""
    return _read(source, Columns(), False)


def _read(source: Any, columns: Columns, labelled: bool) -> list[dspy.Example]:
    if isinstance(source, str | PathLike):
        return examples_from(tables.from_path(str(source), columns), str(source), columns, labelled)
    if hasattr(source, "to_df"):  # An evaluation dataset of MLflow's.
        source = source.to_df()
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if not isinstance(source, Iterable) or isinstance(source, dict):
        raise InputError("data: give a file's path, one split of a dataset, or a list of rows.")
    return examples_from(tables.from_objects(source, "data"), "data", columns, labelled)


def filled(records: Iterable[Record]) -> list[Record]:
    """Those that are not blank, up to one past the limit."""
    return list(
        islice((record for record in records if not all(map(is_blank, record.cells.values()))), limits.ROWS + 1)
    )


def examples_from(found: Iterable[Record], where: str, columns: Columns, labelled: bool = True) -> list[dspy.Example]:
    records = filled(found)
    if len(records) > limits.ROWS:
        raise InputError(f"{where}: it has over {limits.ROWS:,} rows, which is the limit. Use a sample.")
    if not records:
        raise NoRowsError(where)
    logged, records = logs_and_rows(records, where, columns)
    examples = list(map(as_example, tables.newest(logs.rows_in(logged, labelled), where)))
    if not examples and not records:
        raise InputError(f"{where}: no user turn has an answer after it. Log the assistant's replies too.")
    return examples + (_from_table(records, where, columns, labelled) if records else [])


def logs_and_rows(records: list[Record], where: str, columns: Columns) -> tuple[list[Record], list[Record]]:
    """The records that are conversations, and the others."""
    if is_message(records[0].cells) and not _is_row(records[0], columns) and not conversation_key(records[0]):
        return [Record(where, {"messages": [record.cells for record in records]})], []
    logged, rows = list[Record](), list[Record]()
    for record in traces.with_traces_read(records, where):
        key = conversation_key(record)
        (rows if key is None or _is_row(record, columns, key) else logged).append(record)
    if logged:
        rows = [record for record in rows if record.cells.get("messages") != [] or _is_row(record, columns)]
    return logged, rows


def _is_row(record: Record, columns: Columns, conversation: str = "") -> bool:
    """Whether it has a message of its own, beside any conversation."""
    others = (name for name in record.cells if name != conversation and name_key(name) != "messages")
    texts = [name for name in others if isinstance(record.cells[name], str)]
    return columns.message_in(texts) is not None


def summary(examples: Sequence[Any], where: str, labelled: bool = True) -> str:
    """One line on what was read, in which a misreading shows."""
    quiet = sum(all(name_key(label) in NO_TOOL for label in example.tools) for example in examples)
    used = " and ".join(list(dict.fromkeys(example.columns_used for example in examples))[:2])
    rows = "1 row" if len(examples) == 1 else f"{len(examples):,} rows"
    ending = "; 1 needs no tool." if quiet == 1 else f"; {quiet:,} need no tool."
    return f"Read {rows} from {where} ({used}){ending if labelled else '.'}"


def _from_table(records: list[Record], where: str, columns: Columns, labelled: bool) -> list[dspy.Example]:
    # Records may differ in their keys, as where a dataset joins traces with typed rows.
    headers = {tuple(record.cells): record.where for record in reversed(records)}
    by_header = {header: columns.fields_in(list(header), place) for header, place in reversed(headers.items())}
    names = list(dict.fromkeys(name for header in by_header for name in header))
    fields = {name: field for found in by_header.values() for name, field in found.items()}
    others = [name for name in names if name not in fields]
    message = next(name for name in fields if fields[name] == "message")
    records, used = without_total(records, others), f"messages in {message!r}"
    rows = [_row(record, by_header[tuple(record.cells)]) for record in records]
    if not labelled:
        return [as_example(row, columns_used=used) for row in rows]
    listed, marked = label_columns(records, [name for name in names if fields.get(name) != "message"], columns)
    implying = [name for name in fields if fields[name] in IMPLY_LABELS]
    if not (listed or marked or implying) and (likely := only_column(columns.likely_labels(others), "label", where)):
        listed = [likely]
    if not (shown := marked or listed or ([] if columns.labels else implying)):
        raise InputError(
            f"{where}: no column is called {columns.labels or 'tools'!r} (found {names[:12]}). "
            "Name the labels' column with --label-column, or give each tool a column of 1 and 0."
        )
    if places := [record.where for record in records if record.cells.keys().isdisjoint([*shown, *implying])]:
        more = "".join(f" Nor has {place.rpartition(', ')[2]}." for place in places[1:5])
        raise InputError(
            f"{places[0]}: it has no labels, not even an empty {shown[0]!r}.{more} In a table, use the header's "
            'separator, and end the line with one if it needs no tool. In JSON, write "tools": [] for no tool.'
        )
    rows = [_labelled(row, record.cells, listed, marked) for row, record in zip(rows, records, strict=True)]
    if none := name_key(columns.none or ""):
        if not any(none in map(name_key, row.tools) for row in rows):
            warnings.warn(f"{where}: no row has the label {columns.none!r}. Check --none-label.", stacklevel=2)
        rows = [row.but(tools=tuple(name for name in row.tools if name_key(name) != none)) for row in rows]
    used += f", labels in {', '.join(map(repr, shown[:4]))}{' and more' if len(shown) > 4 else ''}"
    unread = [] if listed else [name for name in others if name not in marked]
    return [as_example(row, columns_used=used, columns_unread=unread) for row in rows]


def as_example(row: Row, **how_read: Any) -> ReadExample:
    values = row.model_dump(mode="json", exclude_defaults=True, exclude={"history", "offered"})
    values |= {"tools": list(row.tools)} | ({} if row.offered is None else {"offered": row.offered})
    values |= {"history": write_turns(row.history)} if row.history else {}  # This way no text is copied.
    example = ReadExample(**values).with_inputs("message", "history")
    vars(example).update(how_read, place=row.place or "data")
    return example


def _row(record: Record, fields: dict[str, str]) -> Row:
    """With no labels yet."""
    where, cells = record
    values = {field: cells[name] for name, field in fields.items() if field != "tools"}
    values = {field: cell for field, cell in values.items() if field == "message" or not is_blank(cell) or cell == []}
    for field, cell in values.items():
        if field == "message" and isinstance(cell, int | float | str):
            values[field] = str(cell).replace("\r\n", "\n").strip()
        elif field in ("history", "calls", "results") and isinstance(cell, str):
            values[field] = parse_json(cell, f"{where}, {field}")
        elif field in _SEPARATORS and isinstance(cell, str):
            values[field] = items_in(cell, _SEPARATORS[field], where)
    origin = next((mark_in(cell) for name, cell in cells.items() if name.strip().lower() == "origin"), None)
    return Row.parse(values | {"place": where, "origin": origin if origin in (WRITTEN, TEACHER) else None}, where)


def _labelled(row: Row, cells: dict[str, Any], listed: list[str], marked: list[str]) -> Row:
    if marked:
        return row.but(tools=tuple(name for name in marked if mark_in(cells.get(name)) in YES))
    if labels := [cells[name] for name in listed if cells.get(name) is not None]:
        return row.but(tools=tuple(item for cell in labels for item in items_in(cell, LABEL_SEPARATOR, row.place)))
    return row.but(tools=tuple([call.name for call in row.calls or ()] or row.results or ()))
