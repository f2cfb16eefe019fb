"""Passing an answer on as it is written."""

import asyncio
import queue
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from nlt_dspy.concurrency import in_thread
from nlt_dspy.lm.replies import visible

_HALF_A_TAG = re.compile(r"[<\[◁][a-zA-Z]{0,9}")


class Sink:
    """What DSPy sends a model's chunks to."""

    def __init__(self, put: Callable[[str], Any]) -> None:
        self._put, self._held, self._sent = put, "", ""

    @property
    def started(self) -> bool:
        return bool(self._sent)

    async def send(self, chunk: Any) -> None:
        text = chunk.choices[0].delta.content or ""
        if not self.started:  # Private reasoning comes first, and is not for the user.
            self._held += text
            text = visible(self._held).lstrip()
        if text and (self.started or not _HALF_A_TAG.fullmatch(text)):
            self._sent += text
            self._put(text)

    def finish(self, answer: str) -> None:
        """Pass on what was not streamed: all of the answer, or the mark that it was cut off."""
        if answer.startswith(sent := self._sent.rstrip()) and (rest := answer[len(sent) :]):
            self._put(rest)


# Only the Response step reads this, so that the other steps' replies are never streamed to a user.
SINK: ContextVar[Sink | None] = ContextVar("nlt_sink", default=None)


def unstreamed(responder: Any, **inputs: Any) -> Any:
    """For a draft, which may be thrown away. Call it in a thread or a task of its own."""
    SINK.set(None)
    return responder(**inputs)


@contextmanager
def drafted(responder: Any, inputs: dict[str, Any], wanted: bool) -> Iterator[asyncio.Task[Any] | None]:
    """The answer for "no tool", written in the background until the block ends."""
    if not wanted:
        yield None
        return
    context = copy_context()
    context.run(SINK.set, None)
    task = asyncio.create_task(responder.acall(**inputs, results={}), context=context)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # An unused result is no fault.
    try:
        yield task
    finally:
        task.cancel()


async def _produce(module: Any, inputs: dict[str, Any], put: Callable[[Any], Any]) -> None:
    sink = Sink(put)
    SINK.set(sink)
    try:
        prediction = await module.acall(**inputs)
        sink.finish(prediction.text)
        put(prediction)
    except Exception as error:
        put(error)


async def astream(module: Any, **inputs: Any) -> AsyncGenerator[Any, None]:
    items: asyncio.Queue[Any] = asyncio.Queue()
    # A subclass's `forward` writes from another thread.
    loop = asyncio.get_running_loop()
    task = loop.create_task(_produce(module, inputs, lambda item: loop.call_soon_threadsafe(items.put_nowait, item)))
    try:
        while isinstance(item := await items.get(), str):
            yield item
    finally:
        task.cancel()
    if isinstance(item, Exception):
        raise item
    yield item


def stream(module: Any, **inputs: Any) -> Iterator[Any]:
    items: queue.SimpleQueue[Any] = queue.SimpleQueue()
    in_thread(lambda: asyncio.run(_produce(module, inputs, items.put)))
    while isinstance(item := items.get(), str):
        yield item
    if isinstance(item, Exception):
        raise item
    yield item
