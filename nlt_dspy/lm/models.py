"""Which LM a step calls."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

import dspy
from dspy.clients.backend_selection import select_backend

from nlt_dspy.errors import InputError
from nlt_dspy.lm.addresses import api_address, warn_if_exposed
from nlt_dspy.lm.faults import TIMEOUT_SECONDS
from nlt_dspy.lm.local.engine import AsyncLocalEngine, LocalEngine
from nlt_dspy.program.task import Task

LOCAL_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"  # What the name "local" stands for.
NO_MODEL = "none"
# DSPy reads no key for these.
_KEY_VARIABLES = {"hosted_vllm": "HOSTED_VLLM_API_KEY", "ollama": "OLLAMA_API_KEY", "ollama_chat": "OLLAMA_API_KEY"}


def full_name(name: str) -> str:
    if name.startswith("typesafe/"):  # With a slash, DSPy would go through LiteLLM.
        return name.replace("/", ":", 1)
    return {"local": LOCAL_MODEL, NO_MODEL: NO_MODEL}.get(name.strip().lower(), name)


def provider_of(name: str) -> str:
    if name.startswith(("typesafe:", "jev-")):
        return "typesafe"
    return name.partition("/")[0] if "/" in name else "openai"


@lru_cache(maxsize=32)  # Each holds its connections open for as long as it is kept.
def _named(name: str, api_base: str | None) -> dspy.BaseLM:
    if name.startswith("local/"):
        if api_base:
            raise InputError(f"{name} runs in this process, so it has no API base. Name the server's model as well.")
        source = name.removeprefix("local/")
        return dspy.LM(name, engine=LocalEngine(source), async_engine=AsyncLocalEngine(source), cache=False)
    options: dict[str, Any] = {"cache": False, "timeout": TIMEOUT_SECONDS}
    if api_base:
        provider = provider_of(name)
        options["api_base"] = api_address(api_base, provider)
        warn_if_exposed(api_base, provider)
        if provider in _KEY_VARIABLES and (key := os.environ.get(_KEY_VARIABLES[provider])):
            options["api_key"] = key
        if provider == "openai":
            # DSPy would post to /v1/responses, which most compatible servers lack; many need no key.
            options |= {"model_type": "chat"} | ({} if os.environ.get("OPENAI_API_KEY") else {"api_key": "none"})
        if provider == "typesafe" and not os.environ.get("TYPESAFE_API_KEY"):
            options["api_key"] = "none"
    return dspy.LM(name, temperature=0.0, **options)


def extras_for(name: str | None) -> list[str]:
    """The extras that a model of this name needs."""
    name = full_name(name or NO_MODEL)
    if name.startswith("local/"):
        return ["local"]
    return [] if name == NO_MODEL or select_backend(dspy.LM(name)).native else ["litellm"]


def with_options(lm: dspy.BaseLM, options: Mapping[str, Any]) -> dspy.BaseLM:
    """The same copy each time, so that what is found out about its server is kept."""
    # A deadline may lengthen a request's timeout. It does not shorten it, since it has a clock of its own.
    longer = isinstance(lm.engine, str) and (options.get("timeout") or 0) > TIMEOUT_SECONDS
    options = {key: value for key, value in options.items() if key != "timeout" or longer}
    changes = tuple((key, value) for key, value in options.items() if value not in (None, lm.kwargs.get(key)))
    return _copied(lm, changes) if changes else lm


@lru_cache(maxsize=32)
def _copied(lm: dspy.BaseLM, changes: tuple[tuple[str, Any], ...]) -> dspy.BaseLM:
    return lm.copy(**dict(changes))


def open_lm(model: str | dspy.BaseLM, api_base: str | None = None) -> dspy.BaseLM:
    if isinstance(model, dspy.BaseLM):
        if api_base:
            raise InputError("api_base goes with a model's name. For an LM object, use dspy.LM(..., api_base=...).")
        if (address := model.kwargs.get("api_base")) and not model.kwargs.get("api_key"):
            warn_if_exposed(address, provider_of(model.model))
        return model
    if not isinstance(model, str) or not model.strip():
        raise InputError(f"{model!r} is no model. Give a dspy.LM, or a name such as openai/gpt-5.4-mini or local.")
    try:
        return _named(full_name(model), api_base)
    except ValueError as error:
        raise InputError(str(error)) from None


def api_base_of(lm: dspy.BaseLM) -> str | None:
    """The server that it was pointed at, by an argument or by one of the variables that DSPy reads."""
    variables = (f"{provider_of(lm.model).upper()}_{name}" for name in ("API_BASE", "BASE_URL"))
    return next(filter(None, [*map(lm.kwargs.get, ("api_base", "base_url")), *map(os.environ.get, variables)]), None)


def has_api_base(lm: dspy.BaseLM | None) -> bool:
    return lm is not None and api_base_of(lm) is not None


def lacks_api_base(lm: dspy.BaseLM | None, saved: str | None) -> bool:
    """Whether this is the saved model, and would be sought at its provider's address."""
    if lm is None or not isinstance(getattr(lm, "engine", None), str):
        return False
    return is_same_model(lm.model, saved) and not has_api_base(lm)


def is_same_model(name: str, other: str | None) -> bool:
    return name.lower().removeprefix("openai/") == (other or "").lower().removeprefix("openai/")


def teacher_beside(teacher: dspy.BaseLM | None, student: dspy.BaseLM | None) -> dspy.BaseLM | None:
    """A teacher with the name of a private server's model is that model, and not its provider's."""
    return student if student and has_api_base(student) and lacks_api_base(teacher, student.model) else teacher


def check_api_base(lm: dspy.BaseLM | None, task: Task, other_fix: str = "") -> None:
    if task.needs_api_base and lacks_api_base(lm, task.model):
        raise InputError(
            f"{task.name} was compiled for {task.model} on a server whose address is not saved. Give it again with "
            f"--api-base or api_base=, or name another model, such as none for the screen alone.{other_fix}"
        )


class ModelChoice:
    """The model that the caller asked for, if any. Copies of a module share it, and it is never saved."""

    def __init__(self, given: str | dspy.BaseLM | None = None, api_base: str | None = None) -> None:
        self.given, self.api_base = given, api_base

    def name(self, saved: str | None) -> str:
        if self.given is None:
            return full_name(saved or getattr(dspy.settings.lm, "model", NO_MODEL))
        return full_name(self.given) if isinstance(self.given, str) else getattr(self.given, "model", "")

    def resolve(self, saved: str | None, options: Mapping[str, Any] | None = None) -> dspy.BaseLM | None:
        """The caller's model, else the program's, else DSPy's. None for the screen alone."""
        name, configured = self.name(saved), dspy.settings.lm
        if name == NO_MODEL:
            if self.api_base and not (self.given or saved):
                raise InputError("An API base is given, and no model. Name the server's model as well.")
            return None
        if self.given is None and not self.api_base and getattr(configured, "model", None) == name:
            return with_options(configured, options or {})  # The same model, with the caller's key and endpoint.
        return with_options(open_lm(name if self.given is None else self.given, self.api_base), options or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
