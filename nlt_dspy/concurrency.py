"""Crossing between blocking code and asyncio."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread with the caller's context: a pool would hold the process open for a hung tool."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work())
        except StopIteration:  # An asyncio future cannot hold this one, and would never finish.
            future.set_exception(RuntimeError("StopIteration was raised"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(settle,), daemon=True).start()
    return future


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_thread(work))


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Wait for calls to a model. They share one event loop, and so its connections."""
    future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork does not take the thread along."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """Results in order. The first failure cancels the rest, and is raised as itself rather than in a group."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
