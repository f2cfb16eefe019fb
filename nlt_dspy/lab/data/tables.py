"""A file or a dataset as records, by the reader for its kind."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import read_bytes, read_text
from nlt_dspy.lab.data import rasa
from nlt_dspy.lab.data.columns import Columns
from nlt_dspy.lab.data.delimited import from_delimited
from nlt_dspy.lab.data.json_rows import from_json
from nlt_dspy.lab.data.records import Record, from_objects, read_as

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
HUB = "hf:"


def from_path(source: str | Path, columns: Columns) -> Iterator[Record]:
    path = Path(source)
    suffix = path.suffix.lower()
    if str(source).startswith(HUB) or path.is_dir() or suffix == ".parquet":
        return from_objects(_dataset(str(source)), str(source))
    if suffix in (".xlsx", ".xlsm"):
        require("lab")
        from nlt_dspy.lab.data.workbooks import from_workbook

        return from_workbook(path, columns)
    if suffix in rasa.SUFFIXES:
        return rasa.from_rasa(path)
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this kind of spreadsheet is not read. Save it as .xlsx or .csv.")
    return from_text(read_text(path), str(path), columns)


def from_text(text: str, where: str, columns: Columns) -> Iterator[Record]:
    is_json = Path(where).suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    return from_json(text, where) if is_json else from_delimited(text, where, columns)


def _dataset(source: str) -> Any:
    require("lab")
    import datasets
    import pyarrow.parquet

    with read_as(source, "a dataset", "Name a file of rows, or hf:NAME[:CONFIGURATION]:SPLIT."):
        if source.startswith(HUB):
            name, *parts = source.removeprefix(HUB).split(":", 2)
            if len(parts) == 2 and "[" in parts[0]:  # A slice, as in train[:100].
                parts = [":".join(parts)]
            *configuration, split = parts or [""]
            found = datasets.load_dataset(name, *configuration, split=split or "train")
        elif Path(source).is_dir():
            found = datasets.load_from_disk(source)
        else:
            file = pyarrow.parquet.ParquetFile(io.BytesIO(read_bytes(Path(source))))
            limits.at_most(file.metadata.num_rows, limits.ROWS, f"{source}: number of rows", "Use a sample.")
            found = datasets.Dataset(file.read())
    if isinstance(found, dict):
        raise InputError(f"{source}: it holds the splits {', '.join(found)}. Name the folder of one.")
    return found
