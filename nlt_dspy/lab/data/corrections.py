"""Labels that a person gave in `nlt review`. They lie beside the task, and replace those of rows that say the same."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from nlt_dspy.conversation.turns import write_turns
from nlt_dspy.errors import InputError
from nlt_dspy.files import read_bytes, read_text, write_text
from nlt_dspy.lab.data.tables import from_lines
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.row import TEACHER, Row
from nlt_dspy.redaction import redacted
from nlt_dspy.settings import digest

FILE_NAME = "corrections.jsonl"
_MOST_MARKS = 20_000


def _letters(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


def content_key(row: Row) -> str:
    """Equal in any export: it leaves out case, spacing, ids, the names of calls, and how turns were divided."""
    return digest([_letters(row.message), _letters("".join(turn.content for turn in row.history))])


def message_mark(row: Row) -> str:
    """A short hash, by which a program remembers that it learned from this message."""
    return digest(_letters(redacted(row.message)))[:6]


def message_marks(rows: Sequence[Row]) -> str:
    """Empty for so many rows that the marks would swell the program."""
    return " ".join(sorted(set(map(message_mark, rows)))) if len(rows) <= _MOST_MARKS else ""


class Corrections:
    """The corrections of some files. Where two are for one row, the later wins."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._files = list({file.resolve(): file for file in files}.values())
        self._by_key = {content_key(row): row for file in self._files for row in _rows_in(file)}
        self._matched = self._changed = 0

    @classmethod
    def beside(cls, *sources: Any) -> Self:
        """Those in the folders of these tasks, programs and data files. Sources that are no paths have none."""
        paths = [Path(source) for source in sources if isinstance(source, str | PathLike)]
        folders = [path if path.is_dir() else path.parent for path in paths if path.exists()]
        return cls(folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file())

    def __contains__(self, row: Row) -> bool:
        return bool(self._by_key) and content_key(row) in self._by_key

    def __len__(self) -> int:
        return len(self._by_key)

    def applied(self, row: Row, tools_of: Callable[[Row], tuple[str, ...]]) -> Row:
        """`tools_of` reads a correction's labels as the task's names."""
        if row not in self:
            return row
        self._matched += 1
        tools = tools_of(self._by_key[content_key(row)])
        row = row.but(reviewed=True, origin=None if row.origin == TEACHER else row.origin)
        if tools == row.tools:
            return row
        self._changed += 1
        # Nobody gave the arguments of an added tool, and the answer was written for the wrong ones.
        calls = tuple(call for call in row.calls or () if call.name in tools)
        is_complete = row.calls is not None and {call.name for call in calls} == set(tools)
        return row.but(tools=tools, calls=calls if is_complete else None, results=None, must_mention=())

    @property
    def summary(self) -> str:
        files, rows = " and ".join(map(str, self._files)), "1 row" if self._changed == 1 else f"{self._changed:,} rows"
        return f"Applied {files}: {rows} changed, {self._matched - self._changed:,} confirmed."


def corrected_task(name: str, program: str, data: str | Path) -> Path | None:
    """The folder with this task's corrections: one that holds the data, or lies beside the program or here.

    A program records no path, so the folder is known by its task's name.
    """
    if Path(program).is_dir() or Path(program.removesuffix(".json"), FILE_NAME).exists():
        return None  # It is named already.
    holding = [folder for folder in Path(data).resolve().parents if _corrects(folder, name)]
    near = {file.parent.resolve() for place in (Path(program).parent, Path()) for file in place.glob(f"*/{FILE_NAME}")}
    found = holding[:1] or sorted(folder for folder in {*near, Path.cwd().resolve()} if _corrects(folder, name))
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} hold corrections for {name}. Name one with --task.")
    return found[0] if found else None


def _corrects(folder: Path, name: str) -> bool:
    try:
        return (folder / FILE_NAME).is_file() and open_program(folder).task.name == name
    except (InputError, OSError):  # It is no task's folder, or not ours to read.
        return False


def _rows_in(file: Path) -> list[Row]:
    rows = []
    for place, cells in from_lines(read_text(file), str(file)):
        if not isinstance(cells.get("tools"), list):
            raise InputError(f'{place}: a correction needs "message" and a list of "tools". Correct or remove it.')
        rows.append(Row.parse({key: cells[key] for key in cells if key != "was"} | {"place": place}, place))
    return rows


def line_for(row: Row, tools: Sequence[str]) -> bytes:
    history = {"history": write_turns(row.history)} if row.history else {}
    record = {"message": row.message, **history, "was": list(row.tools), "tools": list(tools)}
    return json.dumps(record, ensure_ascii=False).encode()


def append_line(file: Path, line: bytes) -> None:
    """On disk when this returns. A new file is its owner's alone, since it holds what users wrote."""
    earlier = read_text(file).rstrip("\n") if file.exists() else ""  # An editor may have changed its encoding.
    write_text(file, f"{earlier}\n".lstrip("\n").encode() + line + b"\n", private=True)


def remove_line(file: Path, line: bytes) -> None:
    """Its last occurrence, in one step. All other lines stay as they are."""
    before, found, after = read_bytes(file).rpartition(line + b"\n")
    if not found:
        raise InputError(f"{file} was edited since this answer. Remove its line there.")
    write_text(file, before + after)
