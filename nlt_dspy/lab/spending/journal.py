"""Finished work, kept so that an interrupted job does not pay for it again."""

import glob
import sqlite3
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from nlt_dspy.errors import InputError, ModelError
from nlt_dspy.files import OWNER_ONLY, make_folder


class Journal:
    """Holds answers under hashes of their questions, each with the seconds that it took.

    Without a path it lasts as long as the object. A file serves one job at a time, since the first to end deletes it.
    A second job gets a file beside it.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._path: Path | None
        self.wanted = False  # The job ended early, and may be taken further.
        try:
            self._path, self._store = _claimed(path) if path else (None, _opened(":memory:"))
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"{path}: finished calls cannot be kept here ({error}). Delete it and retry.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._store.close()

    def __len__(self) -> int:
        with self._lock:
            return self._store.execute("SELECT count(*) FROM calls").fetchone()[0]

    def get(self, key: str) -> tuple[str, float] | None:
        with self._lock:
            return self._store.execute("SELECT reply, seconds FROM calls WHERE key = ?", (key,)).fetchone()

    def put(self, key: str, text: str, seconds: float = 0) -> None:
        with self._lock, self._store:
            self._store.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", (key, text, seconds))

    def clear(self) -> None:
        with self._lock, self._store:
            self._store.execute("DELETE FROM calls")

    def discard(self) -> None:
        """Once the job's result is safe."""
        self.__exit__()
        if self._path and not self.wanted:
            self._path.unlink(missing_ok=True)


@contextmanager
def resumable(file: Path | None, say: Callable[[str], None], what: str = "calls") -> Iterator[Journal]:
    """A journal that is kept until the block has saved its result."""
    with Journal(file) as journal:
        try:
            yield journal
        except (ModelError, KeyboardInterrupt):
            if file and (kept := len(journal)):
                say(f"Stopped. The same command resumes, and does not pay again for {kept} finished {what}.")
            raise
        journal.discard()


def _claimed(path: Path) -> tuple[Path, sqlite3.Connection]:
    """The fullest file that no running job holds, or else a new one."""
    make_folder(path.parent, private=True)
    left = [*path.parent.glob(glob.escape(path.name)), *path.parent.glob(f"{glob.escape(path.stem)}.*{path.suffix}")]
    for file in sorted(left, key=lambda file: -file.stat().st_size) or [path]:
        try:
            return file, _opened(file)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
    file = path.with_suffix(f".{uuid.uuid4().hex[:8]}{path.suffix}")
    return file, _opened(file)


def _opened(path: Path | str) -> sqlite3.Connection:
    if isinstance(path, Path) and not path.exists():  # Closing a file that is in use would release its lock.
        path.touch(OWNER_ONLY)
    store = sqlite3.connect(path, timeout=0, check_same_thread=False)
    # The work must outlive the process, not the machine.
    store.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; BEGIN EXCLUSIVE;"
        "CREATE TABLE IF NOT EXISTS calls (key TEXT PRIMARY KEY, reply TEXT, seconds REAL); COMMIT;"
    )
    return store
