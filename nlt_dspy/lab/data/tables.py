"""A file or a dataset as records: what each row holds under each column's name, and where the row is."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import parse_json, read_bytes, read_text
from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.writing import FORMULA

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
HUB = "hf:"
_TITLE_LINES = 50
_LINE_END = re.compile(r"\r\n?|\n")
Lines = Iterator[tuple[int, list[str]]]


class Record(NamedTuple):
    where: str
    cells: dict[str, Any]


def from_path(source: str | Path, columns: Columns) -> Iterator[Record]:
    path = Path(source)
    suffix = path.suffix.lower()
    if str(source).startswith(HUB) or path.is_dir() or suffix == ".parquet":
        return from_objects(_dataset(str(source)), str(source))
    if suffix in (".xlsx", ".xlsm"):
        return _from_workbook(path, columns)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this kind of spreadsheet is not read. Save it as .xlsx or .csv.")
    return from_text(read_text(path), str(path), columns)


def from_text(text: str, where: str, columns: Columns) -> Iterator[Record]:
    """JSON, JSON lines, a table with a header or, in a .txt file or a pipe, one message a line."""
    suffix = Path(where).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(text, where)
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.HISTORY_CHARS))
    # The separator is the one under which a header appears with the most columns.
    headers = {mark: _header_in(_split(text, mark, where, False), columns) for mark in ",;\t|"}
    separator = max(headers, key=lambda mark: len(headers[mark][1]))
    start, header = headers[separator]
    # Further down a list of messages, "Hi, question" is a message and no header.
    if suffix in ("", ".txt") and start != 1 and not (columns.message or columns.labels_in(header)):
        lines = enumerate(_LINE_END.split(text), 1)
        return (Record(f"{where}, line {number}", {"message": line}) for number, line in lines)
    if len(header) <= 1:
        separator = "\0"  # One column: commas belong to the message.
    return _under_header(lambda: _split(text, separator, where, True), where, columns)


def from_objects(items: Iterable[Any], where: str) -> Iterator[Record]:
    features = getattr(items, "features", None) or {}
    classes = {name: getattr(getattr(kind, "feature", kind), "names", None) for name, kind in features.items()}
    for number, item in enumerate(items, 1):
        record = _record(item, getattr(item, "place", None) or f"{where}, row {number}")
        yield record._replace(cells={name: _named(cell, classes.get(name)) for name, cell in record.cells.items()})


def _named(cell: Any, names: list[str] | None) -> Any:
    """Hugging Face stores a class as its number, and -1 for an unlabelled row."""
    if names is None or cell is None:
        return cell
    if isinstance(cell, list):
        return [_named(index, names) for index in cell]
    return names[cell] if 0 <= cell < len(names) else str(cell)


def _record(item: Any, where: str) -> Record:
    if isinstance(item, str):
        return Record(where, {"message": item})
    if isinstance(item, list) and item and isinstance(item[0], Mapping) and "role" in item[0]:
        item = {"messages": item}
    if hasattr(item, "model_dump"):
        item = item.model_dump(exclude_defaults=True) | {"tools": list(getattr(item, "tools", ()))}
    if not hasattr(item, "items") or limits.too_deep(cells := {str(key): cell for key, cell in item.items()}):
        raise InputError(f'{where}: write a row as {{"message": TEXT, "tools": [NAMES]}}.')
    # pandas writes an empty cell as NaN.
    return Record(where, {key: None if isinstance(c, float) and math.isnan(c) else c for key, c in cells.items()})


def _from_json(text: str, where: str) -> Iterator[Record]:
    lines = [(number, line) for number, line in enumerate(_LINE_END.split(text), 1) if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"(\{.*\}|\[.+\])\s*,?", lines[0][1].strip()):
        places = ((f"{where}, line {number}", line) for number, line in lines)
        return (_record(parse_json(line.rstrip().removesuffix(","), place), place) for place, line in places)
    data = parse_json(text, where) if lines else []
    if isinstance(data, Mapping):
        tables = [cell for cell in data.values() if isinstance(cell, list) and cell and isinstance(cell[0], Mapping)]
        data = tables[0] if len(tables) == 1 and Columns().message_in(data) is None else [data]
    return from_objects(data if isinstance(data, list) else [data], where)


def _split(text: str, separator: str, where: str, strict: bool) -> Lines:
    text += "\n\n"  # So that a quote left open on the last line spans lines too.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    start, lines = 1, _LINE_END.split(text) if strict else []
    try:
        for cells in reader:
            # An unclosed quote swallows the rows after it, so a cell that spans lines must be well formed.
            if strict and reader.line_num > start:
                list(csv.reader(lines[start - 1 : reader.line_num], reader.dialect, strict=True))
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f'{where}, row {start}: {error}. Close the quote, and write a quote inside a cell as "".'
            ) from None


def _header_in(lines: Lines, columns: Columns) -> tuple[int, list[str]]:
    """The line that names the message column. A title can say "Messages" too, so one that also names labels wins."""
    found = [(n, [cell.strip() for cell in cells]) for n, cells in islice(lines, _TITLE_LINES)]
    found = [(number, cells) for number, cells in found if columns.message_in(cells)]
    wide = [line for line in found if sum(map(bool, line[1])) > 1]
    labelled = [line for line in wide if columns.labels_in(line[1])]
    return (labelled or wide or found or [(0, [])])[0]


def _under_header(read: Callable[[], Lines], where: str, columns: Columns) -> Iterator[Record]:
    start, header = _header_in(read(), columns)
    if not header:
        first = next((cells for _, cells in read() if any(cells)), None)
        if first is None:
            return
        header = [cell[:40] for cell in first]
    columns.fields_in(header, where)
    width = 1 + max(index for index, name in enumerate(header) if name)  # Spreadsheets pad the header with blanks.
    for number, cells in read():
        if number <= start or [cell.strip() for cell in cells] == header:
            continue
        if stray := next((cell for cell in cells[width:] if cell.strip()), None):
            raise InputError(
                f"{where}, row {number}: {stray[:40]!r} is in a column with no header. "
                "Name that column, or put quotes around a cell that holds the separator."
            )
        padded = [
            *(cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell for cell in cells),
            *[""] * (len(header) - len(cells)),
        ]
        yield Record(f"{where}, row {number}", {n: cell for n, cell in zip(header, padded, strict=False) if n})


def _from_workbook(path: Path, columns: Columns) -> Iterator[Record]:
    require("lab")
    import openpyxl

    data = io.BytesIO(read_bytes(path))
    with _read_as(path, "an xlsx workbook", "Save it again as .xlsx or .csv."):
        size = sum(part.file_size for part in zipfile.ZipFile(data).infolist())
        limits.at_most(size, limits.FILE_BYTES, f"{path}: unpacked size in bytes", "Use a smaller file.")
        sheets = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
        usable = [sheet for sheet in sheets if _header_in(_lines_of(sheet), columns)[1]]
        if len(usable) > 1:
            titles = " and ".join(repr(sheet.title) for sheet in usable)
            raise InputError(f"{path}: the sheets {titles} all hold messages. Save each as a file of its own.")
        yield from _under_header(lambda: _lines_of((usable or sheets)[0]), str(path), columns)


def _lines_of(sheet: Any) -> Lines:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if cell is None else str(cell) for cell in cells]


@contextmanager
def _read_as(source: str | Path, kind: str, fix: str) -> Iterator[None]:
    """The libraries raise errors of many kinds for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source}: cannot be read as {kind} ({str(error)[:200]}). {fix}") from None


def _dataset(source: str) -> Any:
    require("lab")
    import datasets
    import pyarrow.parquet

    with _read_as(source, "a dataset", "Name a file of rows."):
        if source.startswith(HUB):
            name, _, split = source.removeprefix(HUB).partition(":")
            found = datasets.load_dataset(name, split=split or "train")
        elif Path(source).is_dir():
            found = datasets.load_from_disk(source)
        else:
            file = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(Path(source))))
            limits.at_most(file.metadata.num_rows, limits.ROWS, f"{source}: number of rows", "Use a sample.")
            found = datasets.Dataset(file.read())
    if isinstance(found, dict):
        raise InputError(f"{source}: it holds the splits {', '.join(found)}. Name the folder of one.")
    return found
