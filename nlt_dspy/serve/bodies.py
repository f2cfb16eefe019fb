"""Reading a request's body: within its limit, unpacked, and with only so many bytes of large ones held at once."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import zstandard
from starlette.exceptions import HTTPException
from starlette.requests import Request

from nlt_dspy import limits

_ARRIVAL_SECONDS = 30
_WAIT_SECONDS = 60


def busy(reason: str = "The queue is full") -> HTTPException:
    return HTTPException(503, f"{reason}. Try again shortly.", {"retry-after": "1"})


class ByteLimit:
    """Bounds the large bodies held at once. One that does not fit waits unread, and so stays with its sender."""

    def __init__(self, places: int, queue: int, size: int = limits.BYTES_IN_FLIGHT) -> None:
        self._places, self._queue, self._size, self._waiting = places, queue, size, 0
        self._shares: dict[object, int] = {}
        self._freed = asyncio.Event()

    async def take(self, holder: object, size: int) -> None:
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_SECONDS if self._waiting <= self._queue else 0):
                while holder not in self._shares and not self._fits(size):
                    await self._freed.wait()
        except TimeoutError:
            raise busy("Too many large requests are in progress") from None
        finally:
            self._waiting -= 1
        self._shares[holder] = size

    def keep(self, holder: object, size: int) -> None:
        """Gives back all of a share but `size`."""
        if self._shares.pop(holder, None) is not None:
            self._shares |= {holder: size} if size else {}
            self._freed.set()
            self._freed.clear()

    def _fits(self, size: int) -> bool:
        # None takes more than half of what is free, so that the largest always leave room for smaller ones.
        return len(self._shares) < self._places and 2 * size <= self._size - sum(self._shares.values())


@asynccontextmanager
async def held_body(request: Request, limit: int, large: ByteLimit) -> AsyncIterator[tuple[bytes, str]]:
    """The body, and its encoding if it could not be unpacked."""
    announced, holder = int(request.headers.get("content-length", 0)), object()
    encoding = request.headers.get("content-encoding", "").strip().lower().removeprefix("identity")
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less history.")

    async def bounded(read: Callable[[int], Awaitable[bytes]]) -> bytes:
        """It is first tried at a small size, which the limit on large bodies does not count."""
        if len(data := await read(limits.LARGE_BODY_BYTES)) > limits.LARGE_BODY_BYTES:
            await large.take(holder, announced if announced and not encoding else limit)
            data = await read(limit)
        if len(data) > limit:
            raise too_large
        return data

    if announced > limit:
        raise too_large
    try:
        body = await bounded(partial(_arrived, request.stream(), io.BytesIO()))
        if encoding in ("gzip", "x-gzip", "zstd"):
            with suppress(OSError, EOFError, zlib.error, zstandard.ZstdError):
                body, encoding = await bounded(partial(_unpacked, body, encoding)), ""
        large.keep(holder, len(body))
        yield body, encoding
    finally:
        large.keep(holder, 0)


async def _arrived(pieces: AsyncIterator[bytes], so_far: io.BytesIO, most: int) -> bytes:
    """It stops once it has more than `most` bytes."""
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            while so_far.tell() <= most and (piece := await anext(pieces, b"")):
                so_far.write(piece)
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {_ARRIVAL_SECONDS} s.") from None
    return so_far.getvalue()


async def _unpacked(data: bytes, encoding: str, most: int) -> bytes:
    if encoding == "zstd":
        reader: Any = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    else:
        reader = gzip.GzipFile(fileobj=io.BytesIO(data))
    return await asyncio.to_thread(reader.read, most + 1)
