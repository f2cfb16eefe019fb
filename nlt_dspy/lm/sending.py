"""One request to an LM: metering it, retrying transient faults, and leaving out what its server refuses."""

import asyncio
import copy
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import dspy
from dspy.clients.model_metadata import apreload
from dspy.lm15 import Request, Response

from nlt_dspy.concurrency import off_loop
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.lm import faults
from nlt_dspy.lm.capabilities import capabilities, preload
from nlt_dspy.lm.decisions import is_decision
from nlt_dspy.lm.history import trim_history
from nlt_dspy.lm.http import post
from nlt_dspy.lm.refusals import blamed, with_config, without

T = TypeVar("T")
Meter = Callable[[float, NltError], None]  # Told of each retry, with its wait and its cause. It may raise.
_LONGEST_QUEUE_SECONDS = 3600
_PATIENT_RETRIES = 7  # About half a minute: for a long job, once its server has shown that it works.
_AFTER_TIMEOUT = 1 / 3  # So all the retries together wait less than half as long as the first try.


@dataclass
class Usage:
    """What one result cost. `replayed_seconds` is the original time of calls answered from a journal."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    malformed: int = 0
    retried: int = 0
    short: int = 0  # Grids that had only their YES lines.
    cached_tokens: int = 0  # Those of the input tokens that a prompt cache served.
    replayed_seconds: float = 0.0

    def count(self, response: Response) -> None:
        self.calls += 1
        self.input_tokens += response.usage.input_tokens or 0
        self.cached_tokens += response.usage.cache_read_tokens or 0
        self.output_tokens += response.usage.output_tokens or 0
        self.replayed_seconds += (response.provider_data or {}).get("replayed_seconds", 0.0)

    def add(self, other: "Usage") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))


async def within(deadline: float | None, spent: float, lm: dspy.BaseLM, work: Callable[[], Awaitable[T]]) -> T:
    """Work that calls this model, and has `deadline` seconds, of which `spent` are gone."""
    if deadline:
        await off_loop(lambda: preload(lm))  # Loading a model does not count.
    elif capabilities(lm).listed_as:
        await apreload()  # DSPy's list of models may be fetched, which must not hold up the event loop.
    try:
        return await asyncio.wait_for(work(), deadline and deadline - spent)
    except TimeoutError:
        late = f"{lm.model} gave no answer within the deadline of {deadline:g} s."
        capabilities(lm).health.failed(error := faults.LateError(f"{late} Check the server, or raise --deadline."))
        raise error from None


async def send(lm: dspy.BaseLM, request: Request, tokens_after_timeout: int | None = None) -> Response:
    """The reply. The first try has no token limit, so that a model can reason. One that writes on and on would time
    out at every try, so later ones have `tokens_after_timeout`."""
    if hasattr(lm.engine, "metered_lm"):  # It counts and caps the request, and then delivers it.
        return await lm.engine.send(request, tokens_after_timeout)
    return await deliver(lm, request, tokens_after_timeout)


async def deliver(lm: dspy.BaseLM, request: Request, tokens: int | None, meter: Meter | None = None) -> Response:
    if not (capabilities(lm).writes or is_decision(request)):
        raise InputError(
            f"{lm.model} only answers yes-or-no questions, and this step needs text. Name a second model for it: "
            "--teacher in a compile, and --answer-model or Responder(lm) in an agent."
        )
    health = capabilities(lm).health
    try:
        response = await _with_retries(lm, request, tokens, meter)
    except NltError as error:
        health.failed(error)
        raise
    except asyncio.CancelledError:
        health.abandoned()
        raise
    health.answered()
    return response


async def _with_retries(lm: dspy.BaseLM, request: Request, tokens: int | None, meter: Meter | None) -> Response:
    """A feature counts as refused once the request has worked without it."""
    found, seconds, retries = capabilities(lm), lm.kwargs.get("timeout"), lm.num_retries
    # Someone waits for an unmetered call, so each timeout shortens the next try, unless they chose the timeout.
    if hurried := meter is None and seconds in (None, faults.TIMEOUT_SECONDS):
        seconds = faults.TIMEOUT_SECONDS
    if meter and retries and found.health.has_answered:
        retries = max(retries, _PATIENT_RETRIES)
    dropped, guessed, failures = set[str](), dict[str, NltError](), 0
    while True:
        sent = without(request, found.refused | dropped)
        try:
            response = await _once(lm, sent, seconds)
            trim_history(lm, response)
            break
        except (dspy.LMError, ImportError) as error:
            fault = faults.explained(error, lm, failures + 1)
            if blame := blamed(error, fault, sent):
                (feature, is_certain), delay = blame, 0.0
                dropped.add(feature)
                if not is_certain:
                    guessed[feature] = fault
            elif failures < retries and (wait := _delay(fault, failures)) is not None:
                failures, delay, timed_out = failures + 1, wait, isinstance(error, dspy.LMTimeoutError)
                if timed_out and request.config.max_tokens is None:
                    request = with_config(request, max_tokens=tokens)
                if timed_out and hurried:
                    seconds *= _AFTER_TIMEOUT
            else:
                raise fault from None
        if meter:
            meter(delay, fault)
        await asyncio.sleep(delay)
    for feature, fault in guessed.items():  # The fault may have been transient, or another feature's.
        if meter:
            meter(0, fault)
        try:
            response = await _once(lm, without(request, found.refused | dropped - {feature}), seconds)
            trim_history(lm, response)
            dropped.remove(feature)
        except dspy.LMError as error:
            fault = faults.explained(error, lm, 1)
            if isinstance(fault, faults.PassingError) and not blamed(error, fault, request):
                dropped.remove(feature)
    chosen = {"temperature": request.config.temperature, "reasoning": request.config.reasoning}
    for feature in filter(chosen.get, dropped - found.refused):
        warnings.warn(f"{lm.model} refuses the {feature} setting that was given, so it is left out.", stacklevel=2)
    found.refused |= dropped
    return response


def _delay(fault: NltError, failures: int) -> float | None:
    """None where waiting cannot help. Text that was already streamed cannot be taken back."""
    if not isinstance(fault, faults.PassingError) or getattr(dspy.settings.send_stream, "started", False):
        return None
    asked = fault.seconds
    return min(0.5 * 2**failures, 8) if asked is None else asked if asked <= faults.LONGEST_WAIT_SECONDS else None


async def _once(lm: dspy.BaseLM, request: Request, seconds: Any) -> Response:
    found, once = capabilities(lm), copy.copy(lm)
    once.num_retries = 0  # DSPy would retry an exhausted quota, and sleep through a day's Retry-After.
    if not isinstance(lm.engine, str):
        if lm.async_engine is None:
            return await off_loop(lambda: once(request, cache=False))
        return await once.acall(request, cache=False)
    if not isinstance(seconds, int | float) or dspy.settings.send_stream:
        once.kwargs = lm.kwargs if seconds is None else lm.kwargs | {"timeout": seconds}
        return await post(once, request, found.engines)
    # The library's timeout is for each read, so a server that trickles bytes would never meet it.
    once.kwargs = lm.kwargs | {"timeout": max(seconds, _LONGEST_QUEUE_SECONDS)}
    try:
        return await found.backlog.wait_for(post(once, request, found.engines), seconds)
    except TimeoutError:
        allowed = lm.kwargs.get("timeout") or faults.TIMEOUT_SECONDS
        message = f"The request timed out. No whole reply came within {allowed} s"
        raise dspy.LMTimeoutError(message, model=lm.model) from None
