"""Tables with a header line: reading CSV and xlsx, and writing CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import read_bytes
from nlt_dspy.lab.data.columns import UNSAVED, Columns, Record, read_as, refuse_unsaved
from nlt_dspy.tools.tool import name_key

LINE_END = re.compile(r"\r\n?|\n")
Lines = Iterator[tuple[int, list[str]]]
_TITLE_LINES = 50
_ALSO_VALUES = {"question", "request", "query", "input", "prompt", "sentence", "body"}
_QUOTE_FIX = 'Close the quote, and write a quote inside a cell as "".'
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
# A spreadsheet would run such a cell as a formula. The reader takes the added apostrophe off again.
_RUNS_AS_FORMULA = re.compile(r"'*\s*[=+\-@]")


def header_in(lines: Lines, columns: Columns) -> tuple[int, list[str]]:
    """The line that names the message column. A title can say "Messages" too, so one that also names labels wins."""
    first = [(number, [cell.strip() for cell in cells]) for number, cells in islice(lines, _TITLE_LINES)]
    found = [index for index, (_, cells) in enumerate(first) if columns.message_in(cells)]
    wide = [index for index in found if _filled(first[index][1]) > 1]
    index = next(iter([i for i in wide if columns.labels_in(first[i][1])] or wide or found), None)
    if index is None:
        return 0, []
    # Right under a line as full as itself, "question" is a row's value, and the header has names that are not known.
    cells = first[index][1]
    is_row = index and _filled(first[index - 1][1]) >= _filled(cells) > 1
    is_row = is_row and name_key(columns.message_in(cells) or "") in _ALSO_VALUES
    return first[0] if is_row and not (columns.message or columns.labels_in(cells)) else first[index]


def under_header(read: Callable[[], Lines], where: str, columns: Columns) -> Iterator[Record]:
    start, header = header_in(read(), columns)
    if not header:
        if (first := next((cells for _, cells in read() if any(cells)), None)) is None:
            return
        header = [cell[:40] for cell in first]
    fields = columns.fields_in(header, where)
    message = next(name for name, field in fields.items() if field == "message")
    width = 1 + max(index for index, name in enumerate(header) if name)  # Spreadsheets pad the header with blanks.
    for number, cells in read():
        if number <= start or [cell.strip() for cell in cells] == header:
            continue
        if stray := next((cell for cell in cells[width:] if cell.strip()), None):
            raise InputError(
                f"{where}, row {number}: {stray[:40]!r} is in a column with no header. "
                "Name that column, or put quotes around a cell that holds the separator."
            )
        # A cell that a short line lacks is not an empty one, which would mean no tool.
        named = {name: _as_typed(cell) for name, cell in zip(header, cells, strict=False) if name}
        record = Record(f"{where}, row {number}", {message: ""} | named)
        for name in fields:
            refuse_unsaved([record], name)
        yield record


def _as_typed(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _RUNS_AS_FORMULA.match(cell) else cell


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def from_delimited(text: str, where: str, columns: Columns) -> Iterator[Record]:
    """A table with a header or, in a .txt file or a pipe, one message a line."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.HISTORY_CHARS))
    # The separator is the one under which a header appears with the most columns.
    headers = {mark: header_in(_loosely(text, mark), columns) for mark in ",;\t|"}
    separator = max(headers, key=lambda mark: len(headers[mark][1]))
    start, header = headers[separator]
    # Further down a list of messages, "Hi, question" is a message and no header.
    headed = (start == 1 and columns.message_in(header)) or columns.message or columns.labels_in(header)
    if Path(where).suffix.lower() in ("", ".txt") and not headed:
        return (Record(f"{where}, line {n}", {"message": line}) for n, line in enumerate(LINE_END.split(text), 1))
    if not header:  # So that the error lists the columns.
        separator = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    elif len(header) == 1:
        separator = "\0"  # One column: commas belong to the message.
    return under_header(lambda: _checked(text, separator, where), where, columns)


def _loosely(text: str, separator: str) -> Lines:
    reader, start = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        return


def _checked(text: str, separator: str, where: str) -> Lines:
    """An unclosed quote swallows the rows after it, so a cell that spans lines must be well formed."""
    text += "\n\n"  # So that a quote left open on the last line spans lines too.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    start, lines = 1, LINE_END.split(text)
    endings = {line.rpartition(separator)[2].strip() for line in lines if '"' not in line and separator in line} - {""}
    try:
        for cells in reader:
            spanned = lines[start - 1 : reader.line_num]
            if len(spanned) > 1:
                list(csv.reader(spanned, reader.dialect, strict=True))
                *others, last = spanned[0].split(separator)
                if len(others) == len(cells) - 1 > 0 and '"' not in last and (separator == "\t" or last in endings):
                    raise csv.Error(f"a quote opens on line {start}, and runs on to line {reader.line_num}")
            yield start, _with_quotes(spanned[0], separator) if len(spanned) == 1 and '"' in spanned[0] else cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{where}, row {start}: {error}. {_QUOTE_FIX}") from None


def _with_quotes(line: str, separator: str) -> list[str]:
    """Quotation marks that do not enclose a whole cell are its text. The csv module would drop them."""
    mark = re.escape(separator)
    cells = re.finditer(f' *+(?:"((?:[^"]|"")*+)" *+|([^{mark}]*+)){mark}', line + separator)
    return [cell[2] if cell[1] is None else cell[1].replace('""', '"') for cell in cells]


def from_workbook(path: Path, columns: Columns) -> Iterator[Record]:
    require("lab")
    import openpyxl
    from openpyxl.utils import range_boundaries

    data = io.BytesIO(read_bytes(path))
    with read_as(path, "an xlsx workbook", "Save it again as .xlsx or .csv."):
        archive = zipfile.ZipFile(data)
        size = sum(part.file_size for part in archive.infolist())
        limits.at_most(size, limits.FILE_BYTES, f"{path}: unpacked size in bytes", "Use a smaller file.")
        sheets = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
        headers = {sheet: header_in(_lines(sheet), columns)[1] for sheet in sheets}
        usable = [sheet for sheet in sheets if columns.message_in(headers[sheet])]
        usable = [s for s in usable if name_key(columns.message_in(headers[s]) or "") != "body"] or usable
        if len(usable) > 1:
            titles = " and ".join(repr(sheet.title) for sheet in usable)
            raise InputError(f"{path}: the sheets {titles} all hold messages. Save each as a file of its own.")
        # openpyxl tells of merged cells only when it holds the whole sheet, at 50 times the size.
        source = archive.read((sheet := (usable or sheets)[0])._worksheet_path)  # noqa: SLF001
        merged = [range_boundaries(found.decode()) for found in _MERGED.findall(source)]
        formulas = openpyxl.load_workbook(data, read_only=True)[sheet.title] if _FORMULA.search(source) else None
        start, header = header_in(_lines(sheet), columns)
        spans = [(left - 1, top, bottom) for left, top, _, bottom in merged if top > start and left <= len(header)]
        yield from under_header(lambda: _filled_in(_lines(sheet, formulas), spans, len(header)), str(path), columns)


def _lines(sheet: Any, formulas: Any = None) -> Lines:
    from openpyxl.utils.escape import unescape

    for view in filter(None, [sheet, formulas]):
        view.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    typed = formulas.iter_rows() if formulas else repeat(())
    for number, (cells, sources) in enumerate(zip(sheet.iter_rows(), typed, strict=False), 1):
        texts = ["" if cell.value is None else unescape(str(cell.value)) for cell in cells]
        for index, (cell, source) in enumerate(zip(cells, sources, strict=False)):
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":  # That is a saved "".
                texts[index] = UNSAVED
        yield number, texts


def _filled_in(lines: Lines, spans: list[tuple[int, int, int]], width: int) -> Lines:
    """With the empty cells that a workbook does not store, and a merged cell's value in each row that it spans.

    A span is a column, its first row and its last.
    """
    starting, held = defaultdict(list), dict[int, tuple[int, str]]()
    for column, top, bottom in spans:
        starting[top].append((column, bottom))
    for number, cells in lines:
        cells += [""] * (width - len(cells))
        held = {column: span for column, span in held.items() if span[0] >= number}
        for column, (_, value) in held.items() if any(cells) else ():
            cells[column] = value
        held |= {column: (bottom, cells[column]) for column, bottom in starting.get(number, ())}
        yield number, cells


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, row) for row in (header, *rows)])
    # Without the mark, Excel misreads UTF-8.
    return "\ufeff" + text.getvalue()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "")  # With a NUL, no reader takes the file for text.
    return f"'{cell}" if _RUNS_AS_FORMULA.match(cell) else cell
