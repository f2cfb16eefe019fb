"""What a failed request means: whether it is transient, whose fault it is, and how to say so."""

import os
import re

import dspy

from nlt_dspy import limits
from nlt_dspy.errors import InputError, ModelError, NltError, ReplyError, without_passwords
from nlt_dspy.extras import install_command

LONGEST_WAIT_SECONDS = 60
TIMEOUT_SECONDS = 120  # For one request.
_SPENT = re.compile(r"insufficient.quota|spend(ing)?.(cap|limit)", re.I)
_QUOTA = re.compile(r"current quota|billing|credit|quota.exhausted", re.I)
_FOR_NOW = re.compile(r"rate_limit_exceeded|per.?min|this minute|\b[TR]PM\b", re.I)
_WAIT = re.compile(r"(?:retry|try again) (?:in|after) (?:(\d{1,5})m(?=\d))?(\d{1,6}(?:\.\d+)?) ?(ms|s)", re.I)
_OVERFLOW = re.compile(
    r"context.(size|length|window)|too many tokens|prompt is too long|exceeds the maximum number of tokens", re.I
)
_MODERATED = re.compile(
    r"moderation|flagged|content.?(filter|polic|management|exists risk)|ResponsibleAI|safety (system|filter)"
    r"|guardrail|inappropriate content|data.inspection",
    re.I,
)
_ADVICE = {
    dspy.LMAuthError: "The key was refused. Check that it is set and not revoked.",
    dspy.LMTransportError: "Check that the server is up, and the API base.",
    dspy.LMTimeoutError: f"If the server is only slow, give a --deadline above {TIMEOUT_SECONDS}, or fewer --threads.",
    dspy.LMUnsupportedModelError: "Check the model's name.",
}


class RejectedError(ModelError):
    """The server refused the request as it was written."""


class LateError(ReplyError):
    """A selection passed its deadline."""


class OversizeError(ReplyError):
    """Reading stopped at the limit on a reply's bytes."""

    def __str__(self) -> str:
        return f"The reply is over the limit of {limits.REPLY_BYTES:,} bytes. Set --reply-tokens."


class ContextError(ReplyError):
    """The prompt overflows the model's context."""


class FilteredError(ReplyError):
    """The provider's content filter refused the message."""


class QuotaError(ModelError):
    """The account's quota or credit is used up."""


class PassingError(ModelError):
    """Another try may work. The server may say after how many `seconds`."""

    seconds: float | None = None


class RateLimitError(PassingError):
    """The provider asks for fewer requests."""


def server_message(error: Exception) -> str:
    """Without the advice that DSPy appends, which speaks of keys and limits whatever the cause."""
    return f"{str(error).partition('To fix:')[0]} {getattr(error, 'provider_code', None) or ''}"


def retry_after(error: Exception) -> float | None:
    """Seconds, from the Retry-After header or else from the message."""
    if (seconds := getattr(error, "retry_after", None)) is None and (said := _WAIT.search(server_message(error))):
        return 60 * int(said[1] or 0) + float(said[2]) / (1000 if said[3].lower() == "ms" else 1)
    return seconds


def explained(error: Exception, lm: dspy.BaseLM, attempts: int) -> NltError:
    if isinstance(error.__cause__, NltError):
        return error.__cause__
    if isinstance(error, ImportError) and "litellm" in str(error).lower():
        return InputError(f"{_no_provider(lm.model)} If it needs LiteLLM, run: {install_command('litellm')}")
    if "LLM Provider NOT provided" in str(error):
        return InputError(_no_provider(lm.model))
    said = _without_keys(" ".join(str(error).partition("To fix:")[0].split()), lm)[:500].rstrip(".")
    status, wait = getattr(error, "status", None), retry_after(error)
    is_rejection = isinstance(error, dspy.LMInvalidRequestError | dspy.LMUnsupportedFeatureError)
    may_overflow = isinstance(error, dspy.LMInvalidRequestError | dspy.LMServerError)
    if isinstance(error, dspy.ContextWindowExceededError) or (may_overflow and _OVERFLOW.search(str(error))):
        return ContextError(f"{said}. The prompt overflows the context: shorten the history, or use a shortlist.")
    if (is_rejection or status in (403, 451)) and _MODERATED.search(server_message(error)):
        return FilteredError(f"{said}. The provider's content filter refused this message.")
    if _out_of_quota(error):
        return QuotaError(f"{said}. The account's quota or credit is used up.")
    advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), "")
    if wait and wait > LONGEST_WAIT_SECONDS:
        advice = f"The server asks for a wait of {wait:.0f} s."
    text = f"{said}{f' (tried {attempts} times)' if attempts > 1 else ''}. {advice}".strip()
    if status == 429 or dspy.is_retryable_lm_error(error):
        passing = RateLimitError(text) if status == 429 else PassingError(text)
        passing.seconds = wait
        return passing
    return RejectedError(text) if is_rejection else ModelError(text)


def _no_provider(model: str) -> str:
    return (
        f"{model} does not start with a known provider, such as openai/. For a Hugging Face model or a folder, write "
        f"local/{model}. For a model on your own server, write hosted_vllm/{model} and give its API base."
    )


def _out_of_quota(error: Exception) -> bool:
    said, limited = server_message(error), getattr(error, "status", None) == 429
    # A limit for the minute may mention billing too, but it says when to come back.
    # Google's says so in details that DSPy drops, and is known by its code.
    googles = getattr(error, "provider_code", None) in ("429", "RESOURCE_EXHAUSTED")
    if limited and not _SPENT.search(said) and (googles or retry_after(error) is not None or _FOR_NOW.search(said)):
        return False
    return isinstance(error, dspy.LMBillingError) or (limited and bool(_QUOTA.search(said) or _SPENT.search(said)))


def _without_keys(text: str, lm: dspy.BaseLM) -> str:
    """Servers echo a refused key, and this text goes to logs and to MLflow."""
    headers = {**(lm.kwargs.get("headers") or {}), **(lm.kwargs.get("extra_headers") or {})}
    from_environment = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for secret in (lm.kwargs.get("api_key"), *headers.values(), *from_environment):
        if isinstance(secret, str) and len(secret) >= 8:
            text = text.replace(secret.removeprefix("Bearer "), "[key]")
    return without_passwords(text)
