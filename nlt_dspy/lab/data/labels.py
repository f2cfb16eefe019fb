"""Matching rows' labels to a task's tools."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lab.data.columns import LABEL_SEPARATOR, NO_TOOL
from nlt_dspy.lab.data.corrections import Corrections
from nlt_dspy.lab.data.reading import ReadExample, read_data
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.tools.tool import Call, NameIndex, match_names, name_key

_UNKNOWN_LABEL = (
    "Add it to the task or, if it means no tool, give --none-label. A former name goes in `aliases` or `retired`."
)


def rows_for(task: Task, data: Any, corrections: Corrections | None = None) -> list[Row]:
    """Rows whose labels are the tools' own names, in catalog order. By default a file's corrections lie beside it."""
    data_read = _read(data)
    names, order = _Labels(task), {name: index for index, name in enumerate(task.names)}

    def tools_of(row: Row) -> tuple[str, ...]:
        return tuple(sorted(set(names.of(row.tools, row.place)), key=order.__getitem__))

    rows = []
    for row in rows_of(data_read):
        calls = row.calls and tuple(Call(n, c.arguments) for c in row.calls for n in names.of([c.name], row.place))
        rows.append(row.but(tools=tools_of(row), calls=calls, offered=names.offered(row.offered)))
    # A tool's column that holds no marks would otherwise read as a tool that is never needed.
    unused = set(task.names).difference(*(row.tools for row in rows))
    for column in getattr(data_read[0], "columns_unread", ()):
        if names.index.get(column) in unused:
            where = rows[0].place.rpartition(",")[0]
            warnings.warn(f"{where}: no row marks the column {column!r}. Marks are 1, yes, true or x.", stacklevel=3)
    corrections = Corrections.beside(data) if corrections is None else corrections
    rows = [corrections.applied(row, tools_of) for row in rows]
    by_user = {row.key for row in rows if not row.by_model}
    rows = [row for row in rows if not (row.by_model and row.key in by_user)]  # The user's label is trusted first.
    _warn_of_conflicts(rows)
    return rows


def rows_of(data: Any) -> list[Row]:
    """Rows with their labels as written."""
    return [item if isinstance(item, Row) else item.as_row() for item in _read(data)]


def _read(data: Any) -> list[Any]:
    is_read = isinstance(data, list) and data and all(isinstance(item, ReadExample | Row) for item in data)
    return data if is_read else read_data(data)


class _Labels:
    def __init__(self, task: Task) -> None:
        self._task, self._names = task, [*task.names, *task.aliases, *task.retired]
        self.index = NameIndex(self._names)
        compound = filter(LABEL_SEPARATOR.search, reversed(self._names))
        self._by_pieces = {tuple(map(name_key, LABEL_SEPARATOR.split(name))): name for name in compound}
        self._offers: dict[tuple[str, ...], tuple[str, ...] | None] = {}

    def of(self, labels: Sequence[str], where: str) -> Iterator[str]:
        """A former name gives the present one, and a retired name gives none.

        A name such as "Hours, address" was split like a list, so neighbouring pieces are tried together.
        """
        pieces = [piece.strip() for label in labels for piece in LABEL_SEPARATOR.split(label)]
        while pieces:
            fitting = (keys for keys in self._by_pieces if keys == tuple(map(name_key, pieces[: len(keys)])))
            keys = max(fitting, key=len, default=())
            name = self._by_pieces[keys] if keys else self._named(pieces[0], where)
            del pieces[: len(keys) or 1]
            if name and name not in self._task.retired:
                yield self._task.aliases.get(name, name)

    def _named(self, label: str, where: str) -> str | None:
        if (name := self.index.get(label)) or name_key(label) in NO_TOOL:
            return name
        if name := match_names([label], self._names).get(label):
            return name
        fix = suggest(label, self._task.names) or _UNKNOWN_LABEL
        if label.lstrip("-").replace(".", "").isdigit():
            fix = "The labels are numbers. Write the tools' names, or give each tool a column of 1 and 0."
        raise InputError(f"{where}: the label {label[:80]!r} is no tool. {fix}")

    def offered(self, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """The task's tools among these, or None for all of them. A request may offer others too."""
        if given is not None and given not in self._offers:
            found = {self._task.aliases.get(name, name) for name in match_names(given, self._names).values()}
            known = tuple(name for name in self._task.names if name in found)
            self._offers[given] = None if len(known) == len(self._task.names) else known
        return None if given is None else self._offers[given]


def _disagree(first: Row, second: Row) -> bool:
    differing = set(first.tools) ^ set(second.tools)
    return bool(differing - {*first.unknown_among(differing), *second.unknown_among(differing)})


def _warn_of_conflicts(rows: list[Row]) -> None:
    first: dict[str, Row] = {}
    if conflicts := [row for row in rows if _disagree(first.setdefault(row.key, row), row)]:
        row, more = conflicts[0], f" So do {len(conflicts) - 1} more rows." if len(conflicts) > 1 else ""
        warnings.warn(
            f"{row.place}: {row.message[:60]!r} has different labels from the same message at "
            f"{first[row.key].place.rpartition(', ')[2]}.{more} All are kept; correct the wrong ones.",
            stacklevel=4,
        )
