"""Reading a request's body: within its limit, unpacked, and with only so many bytes of large ones held at once."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import zstandard
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from nlt_dspy import limits

_ARRIVAL_SECONDS = 30
_WAIT_SECONDS = 60


class Body(NamedTuple):
    data: bytes
    encoding: str = ""  # That of a body which could not be unpacked, and is as it came.


class ByteLimit:
    """Bounds the large bodies held at once. One that does not fit waits unread, and so stays with its sender."""

    def __init__(self, places: int, queue: int, size: int = limits.BYTES_IN_FLIGHT) -> None:
        self._places, self._queue, self._size, self._waiting = places, queue, size, 0
        self._shares: dict[object, int] = {}
        self._freed = asyncio.Event()

    async def take(self, holder: object, size: int) -> None:
        if holder in self._shares:
            return
        if not self._fits(size):
            await self._wait(size)
        self._shares[holder] = size

    def keep(self, holder: object, size: int) -> None:
        """Gives back all of a share but `size`."""
        if self._shares.pop(holder, None) is not None:
            if size:
                self._shares[holder] = size
            self._freed.set()
            self._freed.clear()

    def _fits(self, size: int) -> bool:
        # None takes more than half of what is free, so that the largest always leave room for smaller ones.
        return len(self._shares) < self._places and 2 * size <= self._size - sum(self._shares.values())

    async def _wait(self, size: int) -> None:
        full = HTTPException(503, "Too many large requests are in progress. Try again shortly.", {"retry-after": "1"})
        if self._waiting >= self._queue:
            raise full
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while not self._fits(size):
                    await self._freed.wait()
        except TimeoutError:
            raise full from None
        finally:
            self._waiting -= 1


@asynccontextmanager
async def held_body(headers: Headers, receive: Receive, limit: int, large: ByteLimit) -> AsyncIterator[Body]:
    arrival = _Arrival(headers, receive, limit, large)
    try:
        body = await arrival.body()
        large.keep(arrival, len(body.data))
        yield body
    finally:
        large.keep(arrival, 0)


class _Arrival:
    """Each step is first tried at a small size, which the limit on large bodies does not count."""

    def __init__(self, headers: Headers, receive: Receive, limit: int, large: ByteLimit) -> None:
        self._receive, self._limit, self._large = receive, limit, large
        self._announced = int(headers.get("content-length", 0))
        self._encoding = headers.get("content-encoding", "").strip().lower().removeprefix("identity")
        self._more = True

    async def body(self) -> Body:
        data = await self._arrived()
        if not self._encoding:
            return Body(data)
        try:
            plain = await asyncio.to_thread(_unpacked, data, self._encoding, limits.LARGE_BODY_BYTES)
            if len(plain) > limits.LARGE_BODY_BYTES:
                await self._large.take(self, self._limit)
                plain = await asyncio.to_thread(_unpacked, data, self._encoding, self._limit)
        except (ValueError, OSError, EOFError, zlib.error, zstandard.ZstdError):
            return Body(data, self._encoding)
        self._check(len(plain))
        return Body(plain)

    async def _arrived(self) -> bytes:
        self._check(self._announced)
        data = io.BytesIO()
        await self._read(data, limits.LARGE_BODY_BYTES)
        if data.tell() > limits.LARGE_BODY_BYTES:
            is_known = self._announced and not self._encoding
            await self._large.take(self, self._announced if is_known else self._limit)
            await self._read(data, self._limit)
        self._check(data.tell())
        return data.getvalue()

    async def _read(self, data: io.BytesIO, most: int) -> None:
        try:
            async with asyncio.timeout(_ARRIVAL_SECONDS):
                while self._more and data.tell() <= most:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    data.write(message.get("body", b""))
                    self._more = message.get("more_body", False)
        except TimeoutError:
            raise HTTPException(408, f"The body did not arrive within {_ARRIVAL_SECONDS} s.") from None

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"The body is over the limit of {self._limit:,} bytes. Send less history.")


def _unpacked(data: bytes, encoding: str, most: int) -> bytes:
    """It stops one byte past `most`."""
    if encoding in ("gzip", "x-gzip"):
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most + 1)
    if encoding != "zstd":
        raise ValueError(encoding)
    plain = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(most + 1)
    if len(plain) <= most:
        # The reader takes a frame that was cut short for a whole one.
        frame = zstandard.ZstdDecompressor().decompressobj()
        frame.decompress(data)
        if not frame.eof:
            raise EOFError
    return plain
