"""Where the service's work waits, and where it computes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_LONG_CHARS = 2000


class Lanes:
    """More threads than cores would only fight over them. Long messages have a thread apart, and so stall no other."""

    def __init__(self, concurrency: int, threads: int) -> None:
        self.turn = asyncio.Semaphore(concurrency)
        self._short, self._long = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)

    async def run(self, work: Callable[[], T], chars: int = 0) -> T:
        """Work that has not started is dropped if its caller is cancelled."""
        return await asyncio.wrap_future((self._long if chars > _LONG_CHARS else self._short).submit(work))
