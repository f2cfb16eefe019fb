"""`Idempotency-Key`: a request that is sent again gets the first one's reply, and no tool runs twice."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

from cachetools import TTLCache
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nlt_dspy.serve.bodies import busy

_KEPT_SECONDS = 24 * 3600
_KEPT_KEYS = 100_000
_KEPT_BYTES = 64 * 2**20

Work = Callable[[], Awaitable[tuple[Response, bool]]]  # Gives a reply, and whether a retry may run it again.


class Replies:
    """Keys and bodies are held as hashes. A key outlives a large reply, so that it still stops a second run."""

    def __init__(self, most_running: int, kept_bytes: int = _KEPT_BYTES) -> None:
        self._most_running = most_running
        self._running: dict[bytes, asyncio.Task[Response]] = {}
        self._bodies: TTLCache[bytes, bytes] = TTLCache(_KEPT_KEYS, _KEPT_SECONDS)
        self._replies: TTLCache[bytes, Response] = TTLCache(kept_bytes, _KEPT_SECONDS, getsizeof=_size)

    async def once(self, key: str, body: str, work: Work) -> Response:
        if not (key := key.strip(' "')):  # The standard puts a key in quotes, and few clients do.
            raise HTTPException(422, "Idempotency-Key is empty. Send a new random text for each new request.")
        known_as, asked = (hashlib.sha256(text.encode()).digest() for text in (key, body))
        if known_as not in self._bodies and known_as not in self._running:
            if len(self._running) >= self._most_running:  # Work whose client has gone is no longer in the queue.
                raise busy()
            self._bodies[known_as], self._running[known_as] = asked, asyncio.create_task(self._run(known_as, work))
        if self._bodies.get(known_as, asked) != asked:
            raise HTTPException(422, "This Idempotency-Key was used with another body. Send a new key.")
        if task := self._running.get(known_as):
            return await asyncio.shield(task)  # It goes on if the client hangs up, so that a retry finds its reply.
        if reply := self._replies.get(known_as):
            return reply
        raise HTTPException(410, "This request was already carried out, and its reply is no longer kept.")

    async def _run(self, known_as: bytes, work: Work) -> Response:
        try:
            reply, may_repeat = await work()
        finally:
            del self._running[known_as]
        if may_repeat:
            self._bodies.pop(known_as, None)
        elif _size(reply) <= self._replies.maxsize:
            self._replies[known_as] = reply
        return reply


def _size(reply: Response) -> int:
    return len(reply.body) + 1000  # About what its headers and its objects take.
