"""Reading rows for a command, and saying what was read."""

import sys
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.cli.printing import tell
from nlt_dspy.errors import InputError


def labelled(source: str | Path, **columns: str | None) -> list[Any]:
    from nlt_dspy.lab.data.reading import read_data, summary

    examples = read_data(source, **columns)
    tell(summary(examples, str(source)))
    return examples


def unlabelled(source: str | None, column: str | None) -> list[Any]:
    """From stdin where `source` is None or "-"."""
    from nlt_dspy.files import decode
    from nlt_dspy.lab.data import tables
    from nlt_dspy.lab.data.columns import Columns
    from nlt_dspy.lab.data.reading import examples_from, summary

    columns = Columns(column)
    if source not in (None, "-"):
        records = tables.from_path(str(source), columns)
    elif sys.stdin.isatty():
        raise InputError("There is no message. Give one, or --input FILE.")
    else:
        source, data = "stdin", sys.stdin.buffer.read(limits.FILE_BYTES + 1)
        limits.at_most(len(data), limits.FILE_BYTES, "stdin: size in bytes", "Send less.")
        records = tables.from_text(decode(data, source), source, columns)
    examples = examples_from(records, str(source), columns, labelled=False)
    tell(summary(examples, str(source), labelled=False))
    return examples
