"""Running another library's optimizer: quietly, behind the meter, and without letting it end the compile."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import dspy

from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.meter import Meter, Outage

_lock, _streams = threading.Lock(), ExitStack()
_inside: set[object] = set()


@dataclass(frozen=True)
class Supervisor:
    lm: Any
    threads: int
    meter: Meter
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def run(self, name: str, work: Callable[[], Any]) -> Any:
        """The work's result. An optimizer that the models cannot drive costs a note, and gives None."""
        self.progress.stage(f"Running {name}")
        settings = {"lm": self.lm, "num_threads": self.threads, "max_errors": 10**9, "disable_history": True}
        over = threading.Event()  # DSPy leaves queued work running, which would spend what is kept back.
        try:
            with _quietly(), dspy.context(**settings, adapter=None, nlt_optimizer_over=over):
                result = work()
        except Exception as error:
            result, cause = None, " ".join(str(error).split())[:120]
            self.notes.append(f"{name} gave no candidate ({type(error).__name__}: {cause}). Try a stronger teacher.")
        finally:
            over.set()
        if self.meter.failure:
            raise Outage(self.meter.failure)
        return result


@contextmanager
def _quietly() -> Iterator[None]:
    """Optimizers print to stdout, where results go. The streams come back when the last thread leaves."""
    visit = object()
    with _lock:
        if not _inside:
            sys.stdout.flush()
            _streams.enter_context(redirect_stdout(_nowhere()))
            _streams.enter_context(redirect_stderr(_nowhere()))
        _inside.add(visit)
    try:
        yield
    finally:
        with _lock:
            _inside.remove(visit)
            if not _inside:
                _streams.close()


@cache
def _nowhere() -> TextIO:
    return Path(os.devnull).open("w", encoding="utf-8")  # Never closed, since a log handler may keep it.
