"""Calling a model for many rows."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Generic, NamedTuple, TypeVar

import dspy

from nlt_dspy.concurrency import in_thread
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.row import Row

T = TypeVar("T")
R = TypeVar("R")
_THREADS, _BATCH = 8, 16


class Attempt(NamedTuple, Generic[R]):
    result: R | ReplyError
    usage: Usage
    seconds: float  # With the time that replayed calls first took.


def attempt(ask: Callable[[Row, Usage], R], row: Row) -> Attempt[R]:
    """How every labelled row is asked, in a search and in a test. An unusable reply is that row's result."""
    usage, started = Usage(), time.perf_counter()
    try:
        with on_day(row.today):
            result: R | ReplyError = ask(row, usage)
    except ReplyError as error:
        result, usage = error, getattr(error, "usage", usage)
    return Attempt(result, usage, time.perf_counter() - started + usage.replayed_seconds)


def threads_for(lm: dspy.BaseLM | None, asked: int | None, timed: bool = False) -> int:
    """Batching would inflate each message's time where that is `timed`."""
    batches = lm is not None and capabilities(lm).in_process
    return asked or (1 if lm is None or (batches and timed) else _BATCH if batches else _THREADS)


def each(work: Callable[[T], R], items: Sequence[T], threads: int, probe: bool = True) -> list[R]:
    """With `probe` the first item goes alone, so that a wrong key or address costs one call and its size is known."""
    with dspy.context(disable_history=True, trace=None):
        if threads == 1 or len(items) < 2:
            return [work(item) for item in items]
        results = {0: work(items[0])} if probe else {}
        waiting = iter(range(len(results), len(items)))

        def drain() -> None:
            try:
                for index in waiting:
                    results[index] = work(items[index])
            finally:
                list(waiting)  # After a failure, no further item starts.

        workers = [in_thread(drain) for _ in range(min(threads, len(items)))]
        try:
            wait(workers)  # Calls in flight are paid for, so they may finish. Only Ctrl-C leaves them.
        finally:
            list(waiting)
        for worker in workers:
            worker.result()
        return [results[index] for index in range(len(items))]
