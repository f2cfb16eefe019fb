"""Remembering that a server is down, so that each message need not wait to find out."""

import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from nlt_dspy.concurrency import in_background
from nlt_dspy.errors import NltError, ReplyError
from nlt_dspy.models.faults import LateError, RejectedError

_PAUSE_SECONDS = 1
_FORGET_SECONDS = 60  # After a quiet spell, an old failure says nothing.


def is_outage(error: BaseException) -> bool:
    return isinstance(error, LateError) or not isinstance(error, ReplyError | RejectedError)


class Health:
    def __init__(self) -> None:
        self._failed_at = -math.inf
        self._probe: Future[None] | None = None

    def note(self, error: BaseException | None) -> None:
        self._failed_at = time.monotonic() if error and is_outage(error) else -math.inf

    def is_down(self, attempt: Callable[[], Coroutine[Any, Any, Any]]) -> bool:
        """While it is, one `attempt` at a time runs in the background, to find out when it is back."""
        since, probing = time.monotonic() - self._failed_at, self._probe is not None and not self._probe.done()
        if since == math.inf or (since > _FORGET_SECONDS and not probing):
            return False
        if since > _PAUSE_SECONDS and not probing:
            self._probe = in_background(self._probed(attempt))
        return True

    async def _probed(self, attempt: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        try:
            await attempt()
        except NltError as error:
            self.note(error)
        else:
            self.note(None)
