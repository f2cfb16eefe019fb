"""Keeping a command's finished work until its result is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from nlt_dspy.cli.printing import tell
from nlt_dspy.errors import ModelError

if TYPE_CHECKING:
    from nlt_dspy.lab.spending.journal import Journal


@contextmanager
def resumable(key: str | None, what: str = "calls") -> Iterator["Journal"]:
    """Without a key nothing is kept."""
    from nlt_dspy.lab.spending.journal import Journal

    with Journal(Path(".nlt", f"{key}.sqlite") if key else None) as journal:
        try:
            yield journal
        except (ModelError, KeyboardInterrupt):
            if key and (kept := len(journal)):
                tell(f"Stopped. The same command resumes, and does not pay again for {kept} finished {what}.")
            raise
        journal.discard()
