"""The files that commands write. None replaces a file that it did not write, or that has changed since."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from nlt_dspy.errors import InputError
from nlt_dspy.files import check_writable, read_json, write_text

RECORDS = ".nlt-written"  # Beside the files, so that it moves with their folder.
_FIX = "Choose another path, or give --force to replace it."


@dataclass
class Output:
    path: Path
    kind: str  # Only a command that writes this kind may replace the file.
    force: bool = False
    private: bool = False
    _seen: str = field(default="", init=False)  # The checksum of what may be replaced.

    def check(self, may_replace: bool = False) -> None:
        """Call it before the work."""
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name a file.")
        checksum = self._checksum()
        if checksum and not (self.force or may_replace):
            record = self._record()
            if record.get("kind") != self.kind:
                raise InputError(f"{self.path} already exists, and this command did not write it. {_FIX}")
            if record.get("sha256") != checksum:
                raise InputError(f"{self.path} has changed since it was written. {_FIX}")
        check_writable(self.path)
        self._seen = checksum

    @property
    def is_taken(self) -> bool:
        """Whether someone else wrote here during the work."""
        return not self.force and self._checksum() not in ("", self._seen)

    def write(self, text: str | bytes) -> None:
        if self.is_taken:
            raise InputError(f"{self.path} has changed since this command began. {_FIX}")
        write_text(self.path, text, self.private)
        self.remember()

    def remember(self) -> None:
        """Note the file as it is now."""
        self._seen, ignore = self._checksum(), self._record_path.with_name(".gitignore")
        with suppress(InputError):  # The result is saved, and at worst a rerun asks for --force.
            write_text(self._record_path, json.dumps({"kind": self.kind, "sha256": self._seen}))
            if not ignore.exists():
                write_text(ignore, "*\n")

    @property
    def _record_path(self) -> Path:
        return self.path.resolve().parent / RECORDS / f"{self.path.resolve().name}.json"

    def _record(self) -> dict[str, str]:
        with suppress(InputError):
            if isinstance(record := read_json(self._record_path), dict):
                return record
        return {}

    def _checksum(self) -> str:
        if not self.path.is_file() or not self.path.stat().st_size:
            return ""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def report_file(path: Path, force: bool = False) -> Output:
    return Output(path, "report", force, private=True)


def unused(path: Path) -> Path:
    """This path or, if something is there, the first that is free with a number added."""
    numbered = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in count(2))
    return next(free for free in chain([path], numbered) if not free.exists())
