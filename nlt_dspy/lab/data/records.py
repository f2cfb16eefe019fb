"""A record: what one row holds under each column's name, and where the row is."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy import limits
from nlt_dspy.errors import InputError

LINE_END = re.compile(r"\r\n?|\n")


class Record(NamedTuple):
    where: str
    cells: dict[str, Any]


def from_objects(items: Iterable[Any], where: str) -> Iterator[Record]:
    features = getattr(items, "features", None) or {}
    classes = {name: getattr(getattr(kind, "feature", kind), "names", None) for name, kind in features.items()}
    for number, item in enumerate(items, 1):
        record = record_of(item, getattr(item, "place", None) or f"{where}, row {number}")
        yield record._replace(cells={name: _named(cell, classes.get(name)) for name, cell in record.cells.items()})


def _named(cell: Any, names: list[str] | None) -> Any:
    """Hugging Face stores a class as its number, and -1 for an unlabelled row."""
    if names is None or cell is None:
        return cell
    if isinstance(cell, list):
        return [_named(index, names) for index in cell]
    return names[cell] if 0 <= cell < len(names) else str(cell)


def record_of(item: Any, where: str) -> Record:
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


@contextmanager
def read_as(source: str | Path, kind: str, fix: str) -> Iterator[None]:
    """The libraries raise errors of many kinds for a file that they cannot read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source}: cannot be read as {kind} ({str(error)[:200]}). {fix}") from None
