"""Tables with a header line: reading CSV and xlsx, and writing CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import read_bytes
from nlt_dspy.lab.data.columns import Columns, Record, read_as
from nlt_dspy.tools.tool import name_key

LINE_END = re.compile(r"\r\n?|\n")
Lines = Iterator[tuple[int, list[str]]]
_TITLE_LINES = 50
_ALSO_VALUES = {"question", "request", "query", "input", "prompt", "sentence", "body"}
_QUOTE_FIX = 'Close the quote, and write a quote inside a cell as "".'
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# A cell with a formula and no value. One of the type "str" has the saved value "".
_UNSAVED_FORMULA = re.compile(
    rb'<(?:\w+:)?c(?= )(?![^>]* t="str")[^>]*? r="([A-Z]+)(\d+)"[^>]*>\s*<(?:\w+:)?f\b[^>]*>[^<]*+'
    rb"(?:</(?:\w+:)?f>\s*)?+(?!<(?:\w+:)?v>[^<])"
)
# A spreadsheet would run such a cell as a formula. The reader takes the added apostrophe off again.
_RUNS_AS_FORMULA = re.compile(r"'*\s*[=+\-@]")


def header_in(lines: Iterable[tuple[int, list[str]]], columns: Columns) -> tuple[int, list[str]]:
    """The line that names the message column. A title can say "Messages" too, so one that also names labels wins."""
    first = [(number, [cell.strip() for cell in cells]) for number, cells in islice(lines, _TITLE_LINES)]
    found = [index for index, (_, cells) in enumerate(first) if columns.message_in(cells)]
    wide = [index for index in found if _filled(first[index][1]) > 1]
    labelled = [index for index in wide if columns.labels_in(first[index][1])]
    # A message may end in "question" too, so a longer name counts only beside labels, and under no line as full.
    likely = [
        index
        for index, (_, cells) in enumerate(first)
        if columns.likely_messages(cells) and (columns.labels_in(cells) or columns.likely_labels(cells))
        if all(_filled(above) < _filled(cells) for _, above in first[:index])
    ]
    sure = sorted([*labelled, *(index for index in likely if columns.sureness(first[index][1]))])
    top = [index for index, (_, cells) in enumerate(first) if any(cells)][:1]  # There, it needs no labels beside it.
    top = [index for index in top if _filled(first[index][1]) > 1 and columns.likely_messages(first[index][1])]
    index = next(iter(sure or likely or wide or found or top), None)
    if index is None:
        return 0, []
    # Right under a line as full as itself, "question" is a row's value, and the header has names that are not known.
    cells = first[index][1]
    is_row = index and _filled(first[index - 1][1]) >= _filled(cells) > 1
    is_value = name_key(columns.message_in(cells) or "") in _ALSO_VALUES or columns.likely_messages(first[0][1])
    is_row = is_row and bool(is_value)
    return first[0] if is_row and not (columns.message or columns.labels_in(cells)) else first[index]


def under_header(lines: Lines, where: str, columns: Columns) -> Iterator[Record]:
    lines = (line for line in lines if any(line[1]))
    if not (first := list(islice(lines, _TITLE_LINES))):
        return
    start, header = header_in(first, columns)
    header = header or [cell.strip() for cell in first[0][1]]
    blank = {name: "" for name, field in columns.fields_in(header, where).items() if field == "message"}
    width = 1 + max(index for index, name in enumerate(header) if name)  # Spreadsheets pad the header with blanks.
    for number, cells in chain(first, lines):
        if number <= start or [cell.strip() for cell in cells] == header:
            continue
        if stray := next((cell for cell in cells[width:] if cell.strip()), None):
            raise InputError(
                f"{where}, row {number}: {stray[:40]!r} is in a column with no header. "
                "Name that column, or put quotes around a cell that holds the separator."
            )
        # A cell that a short line lacks is not an empty one, which would mean no tool.
        named = {name: _as_typed(cell) for name, cell in zip(header, cells, strict=False) if name}
        yield Record(f"{where}, row {number}", blank | named)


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
    if not header:  # The first line will be taken for it.
        separator = max("\0,;\t|", key=text.lstrip().partition("\n")[0].count)
    elif len(header) == 1:
        separator = "\0"  # One column: commas belong to the message.
    return under_header(_checked(text, separator, where), where, columns)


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
        headers = {sheet: header_in(_lines(sheet), columns) for sheet in sheets}
        sureness = {sheet: columns.sureness(header) for sheet, (_, header) in headers.items() if header}
        usable = [sheet for sheet in sureness if sureness[sheet] == max(sureness.values())]
        if len(usable) > 1:
            titles = " and ".join(repr(sheet.title) for sheet in usable)
            raise InputError(f"{path}: the sheets {titles} all hold messages. Save each as a file of its own.")
        # openpyxl tells of merged cells and of formulas beside their values only at 50 times the memory.
        source = archive.read((sheet := (usable or sheets)[0])._worksheet_path)  # noqa: SLF001
        if unsaved := _UNSAVED_FORMULA.search(source):
            raise InputError(
                f"{path}, row {int(unsaved[2])}, column {unsaved[1].decode()}: the formula has no saved value. "
                "Open the workbook in a spreadsheet program, and save it."
            )
        start, rows = headers[sheet][0] or 1, [cells for _, cells in _lines(sheet)]
        width = max(map(len, rows[:start]), default=0)
        # A workbook does not store a row's last cells if they are empty.
        rows = [cells + [""] * (width - len(cells)) for cells in rows]
        for left, top, _, bottom in (range_boundaries(found.decode()) for found in _MERGED.findall(source)):
            for cells in filter(any, rows[top:bottom]) if top > start and left <= width else ():
                cells[left - 1] = rows[top - 1][left - 1]
    return under_header(enumerate(rows, 1), str(path), columns)


def _lines(sheet: Any) -> Lines:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, values in enumerate(sheet.values, 1):
        yield number, ["" if value is None else unescape(str(value)) for value in values]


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
