"""A file of JSON lines that rotates, and that several processes may share with no lock.

Each line is one appending write, to whatever file is then at the path. A full file is renamed to a name of its own, so
nothing is ever overwritten.
"""

import codecs
import glob
import json
import logging
import os
import re
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any

from nlt_dspy.errors import InputError
from nlt_dspy.files import OWNER_ONLY, make_folder

MEGABYTES = 100
_STAMP = r"\.\d{8}T\d{12}Z-[0-9a-f]{4}"
_MARK_BYTES = 100  # Enough of a line's start to hold its id.
_FIRST_LINE_BYTES = 1_000_000
# Of the gateway's lines, of decisions, and of conversations. A file of labelled rows has none of these keys.
_LOG_KEYS = {"nlt_log", "scores", "messages"}
_LINE_STARTS = (b'{"nlt_log"', b'{"message')


def files_of(path: Path) -> list[Path]:
    """A log's rotated files, oldest first, and then the file itself."""
    name = re.compile(re.escape(path.stem) + _STAMP + re.escape(path.suffix))
    beside = path.parent.glob(f"{glob.escape(path.stem)}.*")
    return [*sorted(file for file in beside if name.fullmatch(file.name)), path]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _may_be_log(path: Path) -> bool:
    """Goes by the first line, which a crash may have cut short."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        line = file.read(_FIRST_LINE_BYTES).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
    try:
        first = json.loads(line)
    except (ValueError, RecursionError):
        return line != b"{" and any(line[: len(start)] == start[: len(line)] for start in _LINE_STARTS)
    return isinstance(first, dict) and bool(first.keys() & _LOG_KEYS)


class LineLog:
    def __init__(self, path: Path, flag: str, megabytes: float = MEGABYTES) -> None:
        self._path, self._most_bytes, self._lock = path.absolute(), megabytes * 1e6, threading.Lock()
        self._mark: tuple[int, bytes] | None = None  # Where the last line starts, and how.
        try:
            if not _may_be_log(path):
                raise InputError(f"{flag} {path}: this file is no log, and adding to it would spoil it. Name another.")
            self._pipe = self._open()  # Its reader would take it to have ended if it were closed between lines.
        except OSError as error:
            raise InputError(f"{flag} {path}: {error.strerror}. Choose another path.") from None
        if self._pipe.seekable():
            self._pipe.close()

    def write(self, row: Callable[[], dict[str, Any]]) -> None:
        """`row` is called once it is known whether the file still has the earlier lines."""
        try:
            with self._lock, self._open() as file:
                if not self._take_mark(file):
                    self._start_afresh()
                line = json.dumps(row(), ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
                data = b"\n" + line if _is_torn(file) else line
                if file.write(data) != len(data):
                    raise OSError("only a part of a line fitted")
                self._mark = file.tell() - len(line) if file.seekable() else 0, line[:_MARK_BYTES]
        except OSError as error:  # A full disk must not cost the caller an answer.
            logging.getLogger(__name__).error("%s cannot be written: %s", self._path, error)

    def _start_afresh(self) -> None:
        """Called when no line may refer to an earlier one, as in a new file."""

    def _open(self) -> FileIO:
        with suppress(OSError):  # Another process was quicker, or the folder is not ours.
            if self._path.is_file() and self._path.lstat().st_size >= self._most_bytes:  # A link itself never grows.
                stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{uuid.uuid4().hex[:4]}"
                self._path.rename(self._path.with_stem(f"{self._path.stem}.{stamp}"))
        make_folder(self._path.parent, private=True)
        return FileIO(self._path, "a+", opener=lambda path, flags: os.open(path, flags, OWNER_ONLY))

    def _take_mark(self, file: FileIO) -> bool:
        """Whether the last line is still where it was put. It is forgotten, in case the next write fails."""
        mark, self._mark = self._mark, None
        if mark is None or not file.seekable():
            return mark is not None
        place, start = mark
        file.seek(place)
        return file.read(len(start)) == start


def _is_torn(file: FileIO) -> bool:
    """Whether a crash or a full disk left the last line unfinished."""
    if not file.seekable() or not file.seek(0, os.SEEK_END):
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"
