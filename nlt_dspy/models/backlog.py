"""Timing a request from when its turn may have come.

A small server answers one request at a time. If the wait behind our own requests counted, all would time out, and so
would their retries.
"""

import asyncio
import time
from collections.abc import Coroutine
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


class Backlog:
    """The requests that one server has yet to answer, from any thread."""

    def __init__(self) -> None:
        self._numbers = count()
        self._clocks: dict[int, list[float]] = {}

    async def wait_for(self, sending: Coroutine[Any, Any, T], seconds: float) -> T:
        """Raises TimeoutError. Only a reply to an earlier request restarts the clock, so every wait has an end."""
        number, clock, task = next(self._numbers), [time.monotonic()], asyncio.ensure_future(sending)
        self._clocks[number] = clock
        try:
            while not task.done():
                if (left := clock[0] + seconds - time.monotonic()) <= 0:
                    raise TimeoutError
                await asyncio.wait([task], timeout=left)
            reply = task.result()
        finally:
            del self._clocks[number]
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)  # Its connection must close before a retry.
        for other, later in self._clocks.copy().items():
            if other > number:
                later[0] = time.monotonic()
        return reply
