"""Progress on stderr: a live bar on a terminal, and a line now and then in a log."""

import sys
import time
from typing import Any, Self

from rich import progress
from rich.console import Console

_LOG_SECONDS = 10


class Progress:
    """Counts model calls against the number still expected."""

    def __init__(self, shown: bool) -> None:
        self._console = Console(file=sys.stderr, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
        self._bar = progress.Progress(
            *columns,
            progress.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=None, left="")
        self._title, self._said, self._done, self._total = "", "", 0, 0
        self._first = self._logged = 0.0

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def expect(self, steps_left: float) -> None:
        self._total = self._done + int(steps_left)

    def stage(self, title: str) -> None:
        self._title, self._logged = title, 0.0
        self._show()

    def begin(self, title: str, steps: int) -> None:
        """A stage with a pace of its own."""
        self._done, self._total, self._first = 0, steps, 0.0
        self.stage(title)

    def share(self, done: float) -> None:
        """For a stage that calls no model."""
        self._show(f"{done:.0%}")

    def step(self) -> None:
        self._done += 1
        self._first = self._first or time.monotonic()  # The first call includes loading the model.
        self._show()

    def _show(self, left: str = "") -> None:
        now = time.monotonic()
        if not left and max(2, self._total / 10) < self._done < self._total:  # Earlier, a batch misleads.
            seconds = round((self._total - self._done) * (now - self._first) / (self._done - 1))
            left = f"about {seconds // 60}:{seconds % 60:02} left"
        self._bar.update(
            self._task, description=self._title, completed=self._done, total=self._total or None, left=left
        )
        line = f"{self._title} ({left})" if left else self._title
        if self._bar.disable and now - self._logged > _LOG_SECONDS and line != self._said:
            self._logged, self._said = now, line
            self.say(line)
