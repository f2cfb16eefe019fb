"""Whether a model's server is down. `send` tells it of each request, and all who need to know ask it."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from itertools import count
from typing import Any, TypeVar

from nlt_dspy.concurrency import in_background
from nlt_dspy.errors import ModelError, NltError, ReplyError
from nlt_dspy.lm.faults import LateError, RejectedError

T = TypeVar("T")
_PAUSE_SECONDS = 1  # Between probes.
_FORGET_SECONDS = 60  # After a quiet spell, an old failure says nothing.
_REFUSALS_IN_A_ROW = 10  # So many are put down to their messages, as with a content filter.
_UNANSWERED_IN_A_ROW = 24  # More than the threads that one slow spell can make late.


class Health:
    def __init__(self) -> None:
        self.has_answered = False
        self._failed_at, self._refusals, self._unanswered = -math.inf, 0, 0
        self._probe: Future[Any] | None = None

    def answered(self) -> None:
        self.has_answered = True
        self._failed_at, self._refusals, self._unanswered = -math.inf, 0, 0

    def failed(self, error: NltError) -> None:
        self._refusals += isinstance(error, RejectedError)
        is_outage = isinstance(error, LateError) or not isinstance(error, ReplyError | RejectedError)
        self._failed_at = time.monotonic() if is_outage else -math.inf

    def abandoned(self) -> None:
        """A caller stopped waiting."""
        self._unanswered += 1

    def is_down(self, probe: Callable[[], Coroutine[Any, Any, Any]]) -> bool:
        """A circuit breaker, for a caller that has a fallback. While it is open, one `probe` at a time is sent."""
        since, probing = time.monotonic() - self._failed_at, self._probe is not None and not self._probe.done()
        if since == math.inf or (since > _FORGET_SECONDS and not probing):
            return False
        if since > _PAUSE_SECONDS and not probing:
            self._probe = in_background(probe())
        return True

    def in_a_batch(self, error: NltError) -> NltError:
        """For a job of many messages: a ReplyError if the job can go on without this one, or else why it cannot."""
        if isinstance(error, RejectedError) and self.has_answered and self._refusals <= _REFUSALS_IN_A_ROW:
            return ReplyError(str(error))
        if isinstance(error, LateError) and self._unanswered >= _UNANSWERED_IN_A_ROW:
            return ModelError(f"{error} That happened {self._unanswered} times in a row.")
        return error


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
