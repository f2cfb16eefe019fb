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

_LONGEST_NAME = 8  # In pieces, for a name that holds separators.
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
    if isinstance(first := data_read[0], ReadExample):
        names.warn_of_unread(first.read_info.unread, first.place.rpartition(",")[0], rows)
    corrections = Corrections.beside(data) if corrections is None else corrections
    rows = corrections.applied(rows, tools_of)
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
        self._index, self._retired = NameIndex(self._names), set(task.retired)
        present_last = [*task.retired, *task.aliases, *task.names]
        self._by_key = {name_key(LABEL_SEPARATOR.sub("", name)): name for name in present_last}
        self._by_key |= {name_key(name): name for name in present_last}
        self._offers: dict[tuple[str, ...], tuple[str, ...] | None] = {}

    def of(self, labels: Sequence[str], where: str) -> Iterator[str]:
        """A former name gives the present one, and a retired name gives none."""
        names = self._as_written(labels, where)
        return (self._task.aliases.get(name, name) for name in names if name not in self._retired)

    def _as_written(self, labels: Sequence[str], where: str) -> Iterator[str]:
        """A name such as "Hours, address" was split like a list, so neighbouring pieces are tried together."""
        pieces = [p for x in labels for p in ([x] if name_key(x) in self._by_key else LABEL_SEPARATOR.split(x))]
        keys, start = list(map(name_key, pieces)), 0
        while start < len(keys):
            ends = range(min(len(keys), start + _LONGEST_NAME), start, -1)
            end = next((end for end in ends if "".join(keys[start:end]) in self._by_key), None)
            if end is not None:
                yield (end == start + 1 and self._index.get(pieces[start])) or self._by_key["".join(keys[start:end])]
            elif served := match_names([pieces[start].strip()], self._names):
                yield from served.values()
            elif keys[start] not in NO_TOOL:
                label = pieces[start].strip()
                fix = suggest(label, self._task.names) or _UNKNOWN_LABEL
                if label.lstrip("-").replace(".", "").isdigit():
                    fix = "The labels are numbers. Write the tools' names, or give each tool a column of 1 and 0."
                raise InputError(f"{where}: the label {label[:80]!r} is no tool. {fix}")
            start = end or start + 1

    def offered(self, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """The task's tools among these, or None for all of them. A request may offer others too."""
        if given is not None and given not in self._offers:
            found = {self._task.aliases.get(name, name) for name in match_names(given, self._names).values()}
            known = tuple(name for name in self._task.names if name in found)
            self._offers[given] = None if len(known) == len(self._task.names) else known
        return None if given is None else self._offers[given]

    def warn_of_unread(self, columns: Sequence[str], where: str, rows: list[Row]) -> None:
        """A tool's column that holds no marks would otherwise read as a tool that is never needed."""
        used = {name for row in rows for name in row.tools}
        for column in columns:
            if (name := self._by_key.get(name_key(column))) in self._task.by_name and name not in used:
                warnings.warn(
                    f"{where}: no row marks the column {column!r}. Marks are 1, yes, true or x.", stacklevel=4
                )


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
