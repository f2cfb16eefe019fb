"""Crossing between blocking code and asyncio."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_LEFT: contextvars.ContextVar[Future[None] | None] = contextvars.ContextVar("left", default=None)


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
    """A thread cannot be cancelled, so it is told that nobody waits for it any more."""
    left: Future[None] = Future()

    def watched() -> T:
        _LEFT.set(left)
        return work()

    try:
        return await asyncio.wrap_future(in_thread(watched))
    except asyncio.CancelledError:
        left.set_result(None)
        raise


def stop_if_abandoned() -> None:
    if (left := _LEFT.get()) and left.done():
        raise CancelledError


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Calls to a model share one event loop, and so its connections."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def blocking(work: Coroutine[Any, Any, T]) -> T:
    future = in_background(work)
    if left := _LEFT.get():
        left.add_done_callback(lambda _: future.cancel())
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
