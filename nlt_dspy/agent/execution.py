"""Running calls: in parallel, once each, never raising, and never forgotten."""

import asyncio
import inspect
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from nlt_dspy.concurrency import blocking, in_thread, off_loop, stop_if_abandoned, together
from nlt_dspy.errors import InputError, ToolError, without_passwords
from nlt_dspy.tools.tool import Call, Tool, as_text

Status = Literal["ok", "failed", "timeout", "denied", "declined", "missing", "invalid", "unavailable"]
_MOST_HUNG = 4
_UNSURE = "It may or may not have been done."
_log = logging.getLogger(__name__)
Approve = Callable[[Call], bool | Awaitable[bool]]


@dataclass(frozen=True)
class Result:
    """What became of a call. `result` is the text that the Response step sees."""

    name: str
    arguments: dict[str, Any]
    status: Status
    result: str


class CallRecord:
    """The calls that have begun. Each counts as timed out until it has a result."""

    def __init__(self) -> None:
        self.results: dict[object, Result] = {}

    @property
    def calls(self) -> list[Result]:
        return list(self.results.values())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Notes the calls of this block, and puts them on whatever ends it, a cancellation included."""
        token = _RECORDS.set((*_RECORDS.get(), self))
        try:
            yield
        except BaseException as error:
            vars(error)["calls"] = self.calls  # An exception's class may be frozen.
            raise
        finally:
            _RECORDS.reset(token)


_RECORDS: ContextVar[tuple[CallRecord, ...]] = ContextVar("nlt_call_records", default=())


class Executor:
    def __init__(self, approve: Approve | None, timeout: float, max_result_chars: int) -> None:
        if not 0 < timeout < math.inf or max_result_chars < 1:
            raise InputError("timeout and max_result_chars must be above zero.")
        self.approve, self.timeout, self.max_result_chars = approve, timeout, max_result_chars
        self._running: dict[object, tuple[str, float]] = {}  # Tools, and when they began.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executor":
        return self  # `approve` may hold a connection.

    def run(self, planned: Sequence[Call | Result], tools: Mapping[str, Tool]) -> list[Result]:
        # One question at a time, since a person may be answering, and all before anything runs.
        if approve := self.approve:
            planned = [_cleared(it, finished(approve(it))) if isinstance(it, Call) else it for it in planned]
        stop_if_abandoned()
        return blocking(together(self._outcome(item, tools, on_callers_loop=False) for item in planned))

    async def arun(self, planned: Sequence[Call | Result], tools: Mapping[str, Tool]) -> list[Result]:
        if approve := self.approve:
            planned = [_cleared(it, await _ainvoke(approve, it)) if isinstance(it, Call) else it for it in planned]
        return await together(self._outcome(item, tools, on_callers_loop=True) for item in planned)

    async def _outcome(self, item: Call | Result, tools: Mapping[str, Tool], on_callers_loop: bool) -> Result:
        if isinstance(item, Result):
            return item
        _note(key := object(), Result(*item, "timeout", f"No result yet. {_UNSURE}"))
        try:
            async with asyncio.timeout(self.timeout):
                status, text = await self._attempt(item, tools[item.name].function, on_callers_loop)
        except TimeoutError:
            status, text = "timeout", f"No result after {self.timeout:g} s. {_UNSURE}"
        if (extra := len(text) - self.max_result_chars) > 0:
            text = f"{text[: self.max_result_chars]} [cut: {extra:,} more characters]"
        _note(key, result := Result(*item, status, text))
        return result

    async def _attempt(self, call: Call, function: Any, on_callers_loop: bool) -> tuple[Status, str]:
        """For a blocking caller, an async tool gets a loop of its own, so that it cannot hold up calls to models."""
        try:
            if not on_callers_loop:
                value = await off_loop(lambda: finished(self._watched(call, function), self.timeout + 0.1))
            elif inspect.iscoroutinefunction(function):
                value = await function(**call.arguments)
            else:
                value = await _ainvoke(self._watched, call, function)
            return "ok", as_text(value)
        except ToolError as error:
            return "failed", as_text(f"Failed: {error}")
        except (Exception, SystemExit) as error:  # Its text may hold a secret, and the model may tell the user.
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = without_passwords("".join(traceback.format_exception_only(error))).strip()
            _log.error("The tool %r failed at %s, line %s: %s", call.name, place.filename, place.lineno, cause)
            return "failed", f"Failed: the tool had an error ({type(error).__name__})."

    def _watched(self, call: Call, function: Any) -> Any:
        """A thread cannot be stopped, so a tool with many hung calls gets no more until one returns."""
        now, key = time.monotonic(), object()
        hung = sum(name == call.name and now - began > self.timeout for name, began in list(self._running.values()))
        if hung >= _MOST_HUNG:
            raise ToolError(f"{hung} earlier calls have not returned, so this one was not made.")
        self._running[key] = call.name, now
        try:
            return function(**call.arguments)
        finally:
            del self._running[key]


def _note(key: object, result: Result) -> None:
    for record in _RECORDS.get():
        record.results[key] = result


def _cleared(call: Call, verdict: Any) -> Call | Result:
    """Only True approves, since text such as "Not allowed" is truthy."""
    if verdict is True:
        return call
    if verdict is not False:
        _log.warning("approve gave a %s for %r, which denies it. Return True or False.", type(verdict), call.name)
    return Result(*call, "denied", "Not done: this action was not approved.")


def finished(value: Any, timeout: float | None = None) -> Any:
    """What a user's function gave, which may be async, for blocking code."""
    if not inspect.isawaitable(value):
        return value
    # In a thread, because the caller may be inside a running loop, as in a notebook.
    return in_thread(lambda: asyncio.run(asyncio.wait_for(value, timeout))).result()


async def _ainvoke(function: Any, *args: Any) -> Any:
    value = function(*args) if inspect.iscoroutinefunction(function) else await off_loop(lambda: function(*args))
    return await value if inspect.isawaitable(value) else value
