"""A wrapper for every LM that the lab calls: it counts, caps and journals the calls."""

import asyncio
import copy
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import dspy
from dspy.clients.requests import CLIENT_KEYS, build_request
from dspy.lm15 import Request, Response

from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import InputError, ModelError, NltError, ReplyError
from nlt_dspy.lab.spending.budget import CHARS_A_TOKEN, Budget, Spend, one_call, price_of
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lm.cache import dump_response, load_response, request_key
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.faults import LateError, PassingError
from nlt_dspy.lm.models import api_base_of
from nlt_dspy.lm.replies import without_thinking
from nlt_dspy.lm.sending import deliver

_HUNG_TIMES = 5  # A call is hung when it takes that many times as long as any before it.


class CapReached(BaseException):
    """Not an Exception, which DSPy's optimizers would score as a wrong answer."""

    @property
    def flag(self) -> str:
        return f"--{self.args[0].replace('_', '-')}" if self.args[0] else "too little is left for the next optimizer"


class Outage(BaseException):
    """Carries an NltError out through an optimizer."""


@contextmanager
def outages_as_errors() -> Iterator[None]:
    try:
        yield
    except Outage as outage:
        raise outage.args[0] from None


class Meter:
    """`reserve` is kept back from the caps, for work that must still be done."""

    def __init__(self, budget: Budget | None = None, journal: Journal | None = None) -> None:
        self.budget, self.reserve = budget or Budget(), Spend()
        self.journal = Journal() if journal is None else journal
        self.resumed, self.capped = Spend(), False
        self.after_call: Callable[[], None] = lambda: None
        self.failure: NltError | None = None
        self.trouble: NltError | None = None  # Why calls fail now, until one works again.
        self._spent, self._started, self._lock = Spend(), time.monotonic(), threading.RLock()
        self._asked: Counter[str] = Counter()

    @property
    def spent(self) -> Spend:
        return replace(self._spent, seconds=time.monotonic() - self._started)

    def wrap(self, lm: dspy.BaseLM, proposes: bool = False) -> dspy.BaseLM:
        """A request that was made before gets the same reply, unless the model `proposes` and so must vary."""
        engine = _Engine(self, lm.engine.metered_lm if isinstance(lm, _MeteredLM) else lm, proposes)
        if self.budget.max_cost and engine.price is None:
            raise InputError(f"max_cost: the price of {lm.model} is not known. Cap calls or tokens instead.")
        metered = _MeteredLM(lm.model, engine=engine, cache=False, num_retries=0)
        metered.kwargs = {key: value for key, value in lm.kwargs.items() if key not in CLIENT_KEYS}
        return metered

    def admit(self, expected: Spend) -> None:
        """Charge a call before it is made, so that threads cannot pass a cap together."""
        with self._lock:
            if self.failure:
                raise Outage(self.failure)
            if (over := dspy.settings.get("nlt_optimizer_over")) and over.is_set():
                raise CapReached(None)
            if cap := self.budget.broken_by(self.spent + self.reserve + expected):
                self.capped = True
                raise CapReached(cap)
            self._spent += expected

    def seconds_left(self, reserved: bool) -> float:
        left = (self.budget.max_time or math.inf) - self.spent.seconds
        return left - self.reserve.seconds if reserved else left

    def check_outage(self) -> None:
        """A cap that was used up by a failing server has found nothing worth saving."""
        if self.capped and self.trouble:
            raise ModelError(f"The cap was reached while the server was failing. {self.trouble}")

    def resume(self, paid: Spend, seconds: float) -> None:
        with self._lock:
            self.admit(paid)
            self.resumed += replace(paid, seconds=seconds)

    def adjust(self, change: Spend) -> None:
        with self._lock:
            self._spent += change

    def times_asked(self, key: str) -> int:
        with self._lock:
            self._asked[key] += 1
            return self._asked[key]


class _MeteredLM(dspy.LM):
    def _build_adapter_request(self, prompt: Any, options: dict[str, Any] | None) -> Request:
        # The real LM builds the request, since it knows its provider's spelling of each option.
        return build_request(self.engine.metered_lm, prompt, self.kwargs | (options or {}))


class _Engine:
    def __init__(self, meter: Meter, lm: dspy.BaseLM, proposes: bool) -> None:
        self.meter, self.price, self._proposes = meter, price_of(lm), proposes
        self.metered_lm = copy.copy(lm)  # So that each job finds out afresh whether the server is up.
        self._health = capabilities(self.metered_lm).health
        self._usual_temperature = 0 if proposes else lm.kwargs.get("temperature")
        self._endpoint = str([lm.model, api_base_of(lm), lm.kwargs.get("base_url")])
        self._tokens_a_char = 1 / CHARS_A_TOKEN
        self._longest_reply = self._slowest_seconds = 0.0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def complete(self, request: Request) -> Response:
        """DSPy's own modules, such as an optimizer's proposer, call the LM here."""
        return blocking(self.send(request, None))

    async def send(self, request: Request, tokens: int | None) -> Response:
        meter, key = self.meter, request_key(self._endpoint, request)
        if request.config.temperature != self._usual_temperature:  # An optimizer is drawing samples.
            key = f"{key}.{meter.times_asked(key)}"
        if found := meter.journal.get(key):
            response, seconds = load_response(found[0]), found[1]
            if meter.times_asked(f"paid {key}") == 1:  # Paid for before an interruption, so it still counts.
                self._health.answered()
                meter.resume(self._settled(request, response), seconds)
            response = replace(response, provider_data={**(response.provider_data or {}), "replayed_seconds": seconds})
        else:
            started = time.perf_counter()
            response = await self._paid(request, tokens)
            meter.times_asked(f"paid {key}")
            meter.journal.put(key, dump_response(response), time.perf_counter() - started)
            meter.after_call()
        return without_thinking(response) if self._proposes else response

    def _before_retry(self, seconds: float, fault: NltError) -> None:
        if isinstance(fault, PassingError):
            self.meter.trouble = fault
        if seconds and seconds > self.meter.seconds_left(reserved=True):
            raise TimeoutError
        self.meter.admit(Spend(calls=1))

    async def _paid(self, request: Request, tokens: int | None) -> Response:
        meter, model = self.meter, self.metered_lm.model
        expected = one_call(self.price, _chars(request) * self._tokens_a_char, self._longest_reply or 256)
        meter.admit(expected)
        try:
            response = await self._in_time(request, tokens)
        except NltError as error:
            meter.adjust(replace(expected * -1, calls=0))
            if isinstance(cause := self._health.in_a_batch(error), ReplyError):  # That is this row's result.
                raise cause from None
            meter.failure = cause if isinstance(cause, ModelError | InputError) else ModelError(str(cause))
            raise Outage(meter.failure) from None
        except asyncio.CancelledError:  # By the selection's deadline.
            cause = self._health.in_a_batch(LateError(f"{model} missed the deadline. Check the server."))
            if not isinstance(cause, ReplyError):
                meter.failure = cause
            raise
        meter.adjust(self._settled(request, response) + expected * -1)
        return response

    async def _in_time(self, request: Request, tokens: int | None) -> Response:
        """A proposer's call must leave the time that is kept back for calibration and the test."""
        meter, lm, started = self.meter, self.metered_lm, time.monotonic()
        left = meter.seconds_left(reserved=self._proposes)
        try:
            async with asyncio.timeout(left if left < math.inf else None):
                response = await deliver(lm, request, tokens, self._before_retry)
        except TimeoutError:
            waited, meter.capped = time.monotonic() - started, True
            hung = not capabilities(lm).in_process and waited > max(_HUNG_TIMES * self._slowest_seconds, 1)
            if hung and not self._proposes:
                meter.trouble = meter.trouble or ModelError(f"{lm.model} gave no answer in {waited:.0f} s.")
            raise CapReached("max_time") from None
        meter.trouble, self._slowest_seconds = None, max(self._slowest_seconds, time.monotonic() - started)
        return response

    def _settled(self, request: Request, response: Response) -> Spend:
        """What a call cost. Where a server reports no usage, it is estimated."""
        read = response.usage.input_tokens or _chars(request) / CHARS_A_TOKEN
        written = response.usage.output_tokens
        written = len(response.text or "") / CHARS_A_TOKEN if written is None else written
        self._tokens_a_char, self._longest_reply = read / _chars(request), max(self._longest_reply, written, 1)
        cached, stored = response.usage.cache_read_tokens or 0, response.usage.cache_write_tokens or 0
        return one_call(self.price, read, written, cached, stored)


def _chars(request: Request) -> int:
    texts = [request.system or "", *(message.text or "" for message in request.messages), *map(str, request.tools)]
    return 1 + sum(map(len, texts)) + len(str(request.config.response_format or ""))
