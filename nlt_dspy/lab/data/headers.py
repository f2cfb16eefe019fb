"""Finding a table's header, and the records under it."""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice

from nlt_dspy.catalog.tool import name_key
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.records import Record
from nlt_dspy.lab.data.writing import FORMULA

Lines = Iterator[tuple[int, list[str]]]
UNSAVED = "\0formula"  # Stands for a workbook's formula whose value was never saved.
_TITLE_LINES = 50
_ALSO_VALUES = {"question", "request", "query", "input", "prompt", "sentence", "body"}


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
    fields, short = columns.fields_in(header, where), []
    width = 1 + max(index for index, name in enumerate(header) if name)  # Spreadsheets pad the header with blanks.
    for number, cells in read():
        if number <= start or [cell.strip() for cell in cells] == header:
            continue
        if stray := next((cell for cell in cells[width:] if cell.strip()), None):
            raise InputError(
                f"{where}, row {number}: {stray[:40]!r} is in a column with no header. "
                "Name that column, or put quotes around a cell that holds the separator."
            )
        if (
            0 < len(cells) < width
            and fields.get(header[len(cells) - 1]) != "tools"
            and re.search(r"[;\t|,]", cells[-1])
        ):
            short.append(number)
        padded = [*map(_as_typed, cells), *[""] * (len(header) - len(cells))]
        named = {name: cell for name, cell in zip(header, padded, strict=False) if name}
        record = Record(f"{where}, row {number}", named)
        for name in fields:
            refuse_unsaved([record], name)
        yield record
    if short:
        warnings.warn(
            f"{where}: too few cells on line {', line '.join(map(str, short[:10]))}, which may use another separator "
            "than the header. The missing cells are read as empty. Use one separator throughout.",
            stacklevel=2,
        )


def refuse_unsaved(records: list[Record], column: str) -> None:
    for record in records:
        if record.cells.get(column) == UNSAVED:
            raise InputError(
                f"{record.where}, column {column!r}: the formula has no saved value. "
                "Open the workbook in a spreadsheet program, and save it."
            )


def _as_typed(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
