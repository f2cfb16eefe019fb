"""What cells say: lists of labels, and marks in a column for each tool."""

import re
from collections.abc import Iterable
from typing import Any

from nlt_dspy.catalog.tool import name_key
from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.headers import refuse_unsaved
from nlt_dspy.lab.data.records import Record

LABEL_SEPARATOR = re.compile(r"[|;,\n]")
NO_TOOL = {"", "none", "notool", "notools", "null"}
# The items of a list, as JSON, Python or a person prints it.
_LISTED = re.compile(r"""(?:'(.{0,400}?)'|"(.{0,400}?)")(?=\s*(?:,|$)|\s+['"])|([^,\s][^,]*)""")
YES = {"1", "yes", "y", "true", "x", "✓", "✔"}
_NO = {"", "0", "no", "n", "false", "-"}
_FORMATTED = re.compile(r"([01])(?:[.,]0*)?(?:e[+-]?0+)?")  # 1 and 0, as a spreadsheet may save them.
_TOTAL = {"total", "totals", "grandtotal", "sum"}
_NOT_TOOLS = {"id", "index", "row", "#", "no.", "fold", "split"}


def hold_names(records: list[Record], listed: list[str], columns: Columns) -> bool:
    """Whether the label columns count. An empty one, or one of vectors of 1 and 0, yields to a column for each tool."""
    if columns.labels or any(name_key(name) in ("tool", "tools") for name in listed):
        return True
    cells = (record.cells.get(name) for record in records for name in listed)
    return not all(is_blank(cell) or re.fullmatch(r"\[[01.,\s]+\]", str(cell)) for cell in cells)


def items_in(cell: Any, separator: re.Pattern[str], where: str) -> list[str]:
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        if "\\" in cell and "'" not in cell:
            return items_in(parse_json(cell, where), separator, where)
        cell = ["".join(parts) for parts in _LISTED.findall(cell.strip()[1:-1])]
    if isinstance(cell, dict):
        cell = [name for name, mark in cell.items() if mark_in(mark) not in _NO]
    items = separator.split(cell) if isinstance(cell, str) else cell if isinstance(cell, Iterable) else [cell]
    return [str(item).strip() for item in items if not is_blank(item)]


def tool_columns(records: list[Record], names: list[str], strict: bool = True) -> list[str]:
    """Columns that mostly hold marks. Any other value in one of them is a slip."""
    found = []
    for name in names:
        marks = [(mark_in(record.cells.get(name)), record.where) for record in records]
        odd = [(mark, where) for mark, where in marks if mark not in YES and mark not in _NO]
        ticks = sum(mark != "" for mark, _ in marks) - len(odd)
        if ticks > 0 and strict:
            refuse_unsaved(records, name)
        if name.casefold() in _NOT_TOOLS or ticks <= len(odd) or (odd and not strict):
            continue
        if odd:
            raise InputError(f"{odd[0][1]}, column {name!r}: {odd[0][0][:40]!r} is neither yes nor no. Write 1 or 0.")
        found.append(name)
    return found


def mark_in(cell: Any) -> str:
    mark = "" if cell is None else str(cell).strip().casefold()
    return number[1] if (number := _FORMATTED.fullmatch(mark)) else mark


def without_total(records: list[Record], names: list[str]) -> list[Record]:
    """A last row that adds up the columns of marks is no message."""
    *rows, last = records
    if not any(isinstance(cell, str) and name_key(cell[:40]) in _TOTAL for cell in last.cells.values()):
        return records
    sums = {name: sum(mark_in(row.cells.get(name)) in YES for row in rows) for name in tool_columns(rows, names, False)}
    adds_up = all(re.fullmatch(rf"{count}([.,]0*)?", mark_in(last.cells.get(name))) for name, count in sums.items())
    return rows if sums and adds_up else records


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, list) and not cell)
