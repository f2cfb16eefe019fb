"""Which LM a step calls."""

import os
from functools import cache
from typing import Any, Self

import dspy

from nlt_dspy.errors import InputError
from nlt_dspy.models.local.engine import AsyncLocalEngine, LocalEngine

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
NO_MODEL = "none"
_TIMEOUT_SECONDS = 120


@cache
def _named(name: str, api_base: str | None) -> dspy.BaseLM:
    if name.startswith("local/"):
        if api_base:
            raise InputError(f"{name} runs in this process, so it has no API base. Name the server's model as well.")
        engine = LocalEngine(name.removeprefix("local/"))
        return dspy.LM(name, engine=engine, async_engine=AsyncLocalEngine(engine), cache=False)
    options: dict[str, Any] = {"cache": False, "timeout": _TIMEOUT_SECONDS}
    if api_base:
        if not api_base.startswith(("http://", "https://")):
            raise InputError(f"The API base {api_base!r} is no URL. Write it like http://127.0.0.1:8000/v1")
        options["api_base"] = api_base
        if name.startswith("openai/"):
            # DSPy would post to /v1/responses, which most compatible servers lack; many need no key.
            options |= {"model_type": "chat"} | ({} if os.environ.get("OPENAI_API_KEY") else {"api_key": "none"})
    try:
        return dspy.LM(name, temperature=0.0, **options)
    except dspy.LMConfigurationError:
        return dspy.LM(name, **options)  # Reasoning models refuse a temperature.


def open_lm(model: str | dspy.BaseLM, api_base: str | None = None) -> dspy.BaseLM:
    if isinstance(model, dspy.BaseLM):
        if api_base:
            raise InputError("api_base goes with a model's name. For an LM object, use dspy.LM(..., api_base=...).")
        return model
    if not isinstance(model, str) or not model.strip():
        raise InputError(f"{model!r} is no model. Give a dspy.LM, or a name such as {DEFAULT_MODEL}.")
    try:
        return _named(model, api_base)
    except ValueError as error:
        raise InputError(str(error)) from None


class ModelChoice:
    """The model that the caller asked for, if any. Copies of a module share it, and it is never saved."""

    def __init__(self, given: str | dspy.BaseLM | None = None, api_base: str | None = None) -> None:
        self.given, self.api_base = given, api_base

    def name(self, saved: str | None) -> str:
        if self.given is None:
            return saved or getattr(dspy.settings.lm, "model", DEFAULT_MODEL)
        return self.given if isinstance(self.given, str) else getattr(self.given, "model", "")

    def resolve(self, saved: str | None) -> dspy.BaseLM | None:
        """The caller's model, else the program's, else DSPy's, else the default. None for the screen alone."""
        name, configured = self.name(saved), dspy.settings.lm
        if name.lower() == NO_MODEL:
            return None
        if self.given is None and not self.api_base and getattr(configured, "model", None) == name:
            return configured  # The same model, with the caller's key and endpoint.
        return open_lm(name if self.given is None else self.given, self.api_base)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
