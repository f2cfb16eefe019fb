"""Reading and editing an upstream's reply, be it one JSON body or a stream of server-sent events."""

import json
from collections.abc import AsyncIterator, Callable

from nlt_dspy.gateway.dialects.base import UNREADABLE, Dialect
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.upstream import UpstreamReply

Edit = Callable[[Json], list[Json]]  # From one event to those that the client gets for it.


def parts_of(data: bytes | bytearray) -> list[Json]:
    """A whole reply's one body, or its events."""
    if is_body(data):
        return [json.loads(data)]
    lines = (line for line in data.splitlines() if line.startswith(b"data:") and b"{" in line[:7])
    return [json.loads(line.removeprefix(b"data:")) for line in lines]


def is_body(data: bytes | bytearray) -> bool:
    return data.lstrip().startswith(b"{")


async def edited(reply: UpstreamReply, edit: Callable[[Json], Json]) -> UpstreamReply:
    """With its body, or each of its events, put through `edit`."""
    if not reply.is_stream:
        return reply.holding(edited_body(await reply.read(), edit))

    async def chunks() -> AsyncIterator[bytes]:
        async for events in events_in(reply.chunks):
            yield b"".join(edited_event(lines, lambda event: [edit(event)]) for lines in events)

    return reply.streaming(chunks())


def edited_body(data: bytes, edit: Callable[[Json], Json]) -> bytes:
    """What cannot be read, or is not changed, keeps its bytes."""
    try:
        shown = edit(body := json.loads(data))
    except UNREADABLE:
        return data
    return data if shown == body else json.dumps(shown).encode()


def edited_event(lines: list[bytes], edit: Edit) -> bytes:
    as_it_came = b"\n".join(lines) + b"\n\n"
    try:
        shown = edit(event := json.loads(data_in(lines)))
    except UNREADABLE:  # Such as a comment that keeps the connection alive.
        return as_it_came
    return as_it_came if shown == [event] else "".join(map(Dialect.write_event, shown)).encode()


def data_in(lines: list[bytes]) -> bytes:
    return b"\n".join(line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")).strip()


async def events_in(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[list[bytes]]]:
    """For each chunk, the server-sent events that it completes, each as its lines."""
    unfinished, lines = bytearray(), list[bytes]()
    async for chunk in chunks:
        events = []
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            if line := bytes(unfinished + end).removesuffix(b"\r"):
                lines.append(line)
            elif lines:
                events.append(lines)
                lines = []
            unfinished.clear()
        unfinished += rest
        yield events
    if lines or unfinished:
        yield [[*lines, bytes(unfinished)] if unfinished else lines]
