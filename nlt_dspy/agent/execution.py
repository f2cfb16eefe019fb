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
from dataclasses import dataclass, field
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
        self._results: dict[int, Result] = {}
        self._calls: list[Call] = []  # Held, so that no id is used again.

    @property
    def calls(self) -> list[Result]:
        return list(self._results.values())

    def note(self, call: Call, result: Result) -> None:
        self._calls.append(call)
        self._results[id(call)] = result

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


@dataclass(frozen=True)
class Executor:
    approve: Approve | None
    timeout: float
    max_result_chars: int
    # Tools, and when they began.
    _running: dict[object, tuple[str, float]] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf or self.max_result_chars < 1:
            raise InputError("timeout and max_result_chars must be above zero.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executor":
        return self  # `approve` may hold a connection.

    def run(self, planned: Sequence[Call | Result], tools: Mapping[str, Tool]) -> list[Result]:
        # One question at a time, since a person may be answering, and all before anything runs.
        cleared = [_cleared(item, _invoke(self.approve, item)) if self._asks(item) else item for item in planned]
        stop_if_abandoned()
        return blocking(self._run_all(cleared, tools, on_callers_loop=False))

    async def arun(self, planned: Sequence[Call | Result], tools: Mapping[str, Tool]) -> list[Result]:
        cleared = [_cleared(item, await _ainvoke(self.approve, item)) if self._asks(item) else item for item in planned]
        return await self._run_all(cleared, tools, on_callers_loop=True)

    def _asks(self, item: Call | Result) -> bool:
        return self.approve is not None and isinstance(item, Call)

    async def _run_all(
        self, items: list[Call | Result], tools: Mapping[str, Tool], on_callers_loop: bool
    ) -> list[Result]:
        async def outcome(item: Call | Result) -> Result:
            if isinstance(item, Result):
                return item
            try:
                async with asyncio.timeout(self.timeout):
                    return await self._attempt(item, tools[item.name].function, on_callers_loop)
            except TimeoutError:
                return self._result(item, "timeout", f"No result after {self.timeout:g} s. {_UNSURE}")

        for item in items:
            if isinstance(item, Call):
                self._result(item, "timeout", f"No result yet. {_UNSURE}")
        return await together(map(outcome, items))

    async def _attempt(self, call: Call, function: Any, on_callers_loop: bool) -> Result:
        """For a blocking caller, an async tool gets a loop of its own, so that it cannot hold up calls to models."""
        try:
            if not on_callers_loop:
                value = await off_loop(lambda: _finished(self._watched(call, function), self.timeout + 0.1))
            elif inspect.iscoroutinefunction(function):
                value = await function(**call.arguments)
            else:
                value = await _ainvoke(self._watched, call, function)
            return self._result(call, "ok", as_text(value))
        except (Exception, SystemExit) as error:
            return self._failed(call, error)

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

    def _failed(self, call: Call, error: BaseException) -> Result:
        """An exception's text may hold a connection string, and what the model sees the user may be told."""
        if isinstance(error, ToolError):
            return self._result(call, "failed", as_text(f"Failed: {error}"))
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = without_passwords("".join(traceback.format_exception_only(error))).strip()
        _log.error("The tool %r failed at %s, line %s: %s", call.name, place.filename, place.lineno, cause)
        return self._result(call, "failed", f"Failed: the tool had an error ({type(error).__name__}).")

    def _result(self, call: Call, status: Status, text: str) -> Result:
        if (extra := len(text) - self.max_result_chars) > 0:
            text = f"{text[: self.max_result_chars]} [cut: {extra:,} more characters]"
        result = Result(*call, status, text)
        for record in _RECORDS.get():
            record.note(call, result)
        return result


def approved_by_all(*checks: Approve | None) -> Approve:
    """Each check is asked in turn, until one does not approve."""

    def approve(call: Call) -> bool:
        verdicts = (_invoke(check, call) for check in checks if check)
        return next((verdict for verdict in verdicts if verdict is not True), True)

    return approve


def _cleared(item: Call | Result, verdict: Any) -> Call | Result:
    """Only True approves, since text such as "Not allowed" is truthy."""
    if verdict is True:
        return item
    if verdict is not False:
        _log.warning(
            "approve gave a %s for %r, which denies it. Return True or False.", type(verdict).__name__, item.name
        )
    return Result(item.name, item.arguments, "denied", "Not done: this action was not approved.")


def _invoke(function: Any, *args: Any) -> Any:
    return _finished(function(*args), None)


def _finished(value: Any, timeout: float | None) -> Any:
    """What a user's function gave, which may be async, for blocking code."""
    if not inspect.isawaitable(value):
        return value
    # In a thread, because the caller may be inside a running loop, as in a notebook.
    return in_thread(lambda: asyncio.run(asyncio.wait_for(value, timeout))).result()


async def _ainvoke(function: Any, *args: Any) -> Any:
    value = function(*args) if inspect.iscoroutinefunction(function) else await off_loop(lambda: function(*args))
    return await value if inspect.isawaitable(value) else value
