"""Rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

# A spreadsheet would run such a cell as a formula. The reader takes the added apostrophe off again.
FORMULA = re.compile(r"'*\s*[=+\-@]")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, row) for row in (header, *rows)])
    # Without the mark, Excel misreads UTF-8.
    return "\ufeff" + text.getvalue()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "")  # With a NUL, no reader takes the file for text.
    return f"'{cell}" if FORMULA.match(cell) else cell
