"""A task's tools and training file, from chat logs."""

from pathlib import Path
from typing import NamedTuple

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.errors import InputError
from nlt_dspy.files import read_text
from nlt_dspy.lab.data import logs, tables
from nlt_dspy.lab.data.columns import Columns


class Start(NamedTuple):
    tools: list[Tool]
    file: str
    text: str


def task_from_rows(path: Path) -> Start | None:
    """None for a file that lists tools."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return None
    try:
        records = [record for record in tables.from_path(path, Columns()) if logs.messages_of(record)]
    except InputError:
        return None
    return Start(logs.tools_in(records), f"train{path.suffix.lower()}", read_text(path)) if records else None
