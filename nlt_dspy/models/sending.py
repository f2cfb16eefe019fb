"""One request to an LM: retrying what passes, and naming what does not."""

import asyncio
import copy
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import dspy
from dspy.lm15 import Request, Response

from nlt_dspy.concurrency import off_loop
from nlt_dspy.errors import ModelError, NltError, ReplyError, without_passwords
from nlt_dspy.models.capabilities import capabilities

_LONGEST_WAIT_SECONDS = 60
_QUOTA = re.compile(r"insufficient.quota|current quota|billing|credit|spend(ing)?.(cap|limit)|quota.exhausted", re.I)
_OVERFLOW = re.compile(r"context.(size|length|window)|too many tokens|prompt is too long", re.I)
_ADVICE = {
    dspy.LMAuthError: "The key was refused. Check that it is set and not revoked.",
    dspy.LMTransportError: "Check that the server is up, and the API base.",
    dspy.LMUnsupportedModelError: "Check the model's name.",
}


@dataclass
class Usage:
    """What one result cost. `replayed_seconds` is the original time of calls answered from a journal."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    malformed: int = 0
    retried: int = 0
    replayed_seconds: float = 0.0

    def count(self, response: Response) -> None:
        self.calls += 1
        self.input_tokens += response.usage.input_tokens or 0
        self.output_tokens += response.usage.output_tokens or 0
        self.replayed_seconds += (response.provider_data or {}).get("replayed_seconds", 0.0)

    def add(self, other: "Usage") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))


class RejectedError(ModelError):
    """The server refused the request as it was written."""


def with_config(request: Request, **changes: Any) -> Request:
    return replace(request, config=replace(request.config, **changes))


async def send(lm: dspy.BaseLM, request: Request, before_retry: Callable[[], None] = lambda: None) -> Response:
    """The reply, without logprobs if the server refuses those."""
    refused, plain = capabilities(lm).refused, with_config(request, logprobs=None)
    if request.config.logprobs is None or "logprobs" in refused:
        return await _retried(lm, plain, before_retry)
    try:
        return await _retried(lm, request, before_retry)
    except RejectedError:
        # Servers word this refusal in many ways; only a plain request that works proves the cause.
        before_retry()
        response = await _retried(lm, plain, before_retry)
        refused.add("logprobs")
        return response


async def _retried(lm: dspy.BaseLM, request: Request, before_retry: Callable[[], None]) -> Response:
    """Never cached: DSPy's cache ignores the endpoint, and would keep unreadable replies."""
    once = copy.copy(lm)
    once.num_retries = 0  # DSPy would retry an exhausted quota, and sleep through a day's Retry-After.
    attempt = 0
    while True:
        try:
            if isinstance(lm.engine, str) or lm.async_engine is not None:
                return await once.acall(request, cache=False)
            return await off_loop(lambda: once(request, cache=False))
        except (dspy.LMError, ImportError) as error:
            delay = getattr(error, "retry_after", None)
            delay = min(0.5 * 2**attempt, 8) if delay is None else delay
            passing = dspy.is_retryable_lm_error(error) and not _out_of_quota(error) and not _overflowed(error)
            # Text that was already streamed cannot be taken back.
            streamed = getattr(dspy.settings.send_stream, "started", False)
            if not passing or streamed or attempt >= lm.num_retries or delay > _LONGEST_WAIT_SECONDS:
                raise _explained(error, lm, attempt + 1) from None
        await asyncio.sleep(delay)
        before_retry()
        attempt += 1


def _out_of_quota(error: Exception) -> bool:
    said = f"{getattr(error, 'provider_code', '')} {error}"
    return isinstance(error, dspy.LMBillingError) or (
        isinstance(error, dspy.LMRateLimitError) and bool(_QUOTA.search(said))
    )


def _overflowed(error: Exception) -> bool:
    refused = isinstance(error, dspy.LMInvalidRequestError | dspy.LMServerError)
    return isinstance(error, dspy.ContextWindowExceededError) or (refused and bool(_OVERFLOW.search(str(error))))


def _explained(error: Exception, lm: dspy.BaseLM, attempts: int) -> NltError:
    if isinstance(error.__cause__, NltError):
        return error.__cause__
    said = _without_keys(" ".join(str(error).split()), lm)[:500].rstrip(".")
    if _overflowed(error):
        return ReplyError(f"{said}. The prompt overflows the context: shorten the history, or use a shortlist.")
    if _out_of_quota(error):
        return ModelError(f"{said}. The account's quota or credit is used up.")
    advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), "")
    if (getattr(error, "retry_after", None) or 0) > _LONGEST_WAIT_SECONDS:
        advice = f"The server asks for a wait of {error.retry_after:.0f} s."  # type: ignore[attr-defined]
    kind = (
        RejectedError if isinstance(error, dspy.LMInvalidRequestError | dspy.LMUnsupportedFeatureError) else ModelError
    )
    return kind(f"{said}{f' (tried {attempts} times)' if attempts > 1 else ''}. {advice}".strip())


def _without_keys(text: str, lm: dspy.BaseLM) -> str:
    """Servers echo a refused key, and this text goes to logs and to MLflow."""
    headers = {**(lm.kwargs.get("headers") or {}), **(lm.kwargs.get("extra_headers") or {})}
    from_environment = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for secret in (lm.kwargs.get("api_key"), *headers.values(), *from_environment):
        if isinstance(secret, str) and len(secret) >= 8:
            text = text.replace(secret.removeprefix("Bearer "), "[key]")
    return without_passwords(text)
