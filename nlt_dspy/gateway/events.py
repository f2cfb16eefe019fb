"""Reading and editing an upstream's reply, be it one JSON body or a stream of server-sent events."""

import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from nlt_dspy.gateway.dialects.base import UNREADABLE, Dialect
from nlt_dspy.gateway.dialects.rounds import Json, Rounds
from nlt_dspy.gateway.upstream import UpstreamReply

_BLANK_LINE = re.compile(rb"\n\r?\n")
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


def read_reply(request: Dialect, data: bytes | bytearray) -> Rounds:
    """As a round of its own, in which nothing is a search."""
    rounds = request.rounds(request.body, None, False)
    rounds.begin(last=True)
    if data.lstrip().startswith(b"{"):
        rounds.whole(json.loads(data))
    for line in _DATA.findall(data):
        with suppress(*UNREADABLE):
            rounds.passed(json.loads(line))
    return rounds


async def edited(
    reply: UpstreamReply, edit_body: Callable[[Json], Json], edit_event: Callable[[Json], list[Json]]
) -> UpstreamReply:
    """What cannot be read, such as a comment that keeps the connection alive, or is not changed, keeps its bytes."""
    if not reply.is_stream:
        data = await reply.read()
        with suppress(*UNREADABLE):
            if (shown := edit_body(body := json.loads(data))) != body:
                data = json.dumps(shown).encode()
        return reply.holding(data)

    def passed(lines: bytes | bytearray) -> bytes:
        with suppress(*UNREADABLE):
            if (events := edit_event(event := json.loads(b"".join(_DATA.findall(lines))))) != [event]:
                return "".join(map(Dialect.write_event, events)).encode()
        return bytes(lines) + b"\n\n"

    async def chunks() -> AsyncIterator[bytes]:
        unfinished = bytearray()
        async for chunk in reply.chunks:
            unfinished += chunk
            if b"\n" in chunk:  # So that a long line, such as an image, is searched only once.
                *finished, unfinished[:] = _BLANK_LINE.split(bytes(unfinished))
                yield b"".join(map(passed, finished))
        if unfinished:
            yield passed(unfinished)

    return reply.streaming(chunks())
