"""What a model or its server can do: known from the start, or found out by asking."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import dspy
from dspy.clients.model_metadata import model_info

from nlt_dspy.lm.health import Backlog, Health
from nlt_dspy.lm.models import provider_of


@dataclass
class Capabilities:
    """An engine may set these in a dict, `declared_capabilities`. The defaults are a server's."""

    listed_as: str = ""  # Its name, if DSPy's list of models may have it.
    system_one: bool = False  # DSPy sends it nothing but decision requests.
    follows_plans: bool = False  # It takes a `Plan`: it scores options, and holds text to a schema.
    in_process: bool = False  # It is free and never down, and concurrent calls share a forward pass.
    slow: bool = False  # Each row and each uncached token takes much time, so a compile uses fewer.
    honours_tools: bool = False  # It has been seen to pass `tools=` on to the model.
    marks_cache: bool = False  # It caches a prompt only up to a mark.
    refused: set[str] = field(default_factory=set)  # Features that requests leave out.
    health: Health = field(default_factory=Health)
    engines: dict[Any, Any] = field(default_factory=dict)  # They hold its connections.
    backlog: Backlog = field(default_factory=Backlog)

    @cached_property
    def writes(self) -> bool:
        """False for a model that can only answer yes-or-no questions."""
        mode = listed_info(self.listed_as).get("mode") if self.listed_as else None
        return not self.system_one and mode not in ("decisions", "evaluation")


_FOUND: WeakKeyDictionary[dspy.BaseLM, Capabilities] = WeakKeyDictionary()


def capabilities(lm: dspy.BaseLM) -> Capabilities:
    lm = _unmetered(lm)
    if lm not in _FOUND:
        found = Capabilities(
            listed_as=lm.model if isinstance(lm.engine, str) else "",
            system_one=lm.supports_decision_requests,
            marks_cache="claude" in lm.model.lower() or lm.model.startswith("anthropic/"),
            **getattr(lm.engine, "declared_capabilities", {}),
        )
        _FOUND.setdefault(lm, found)
    return _FOUND[lm]


def listed_info(model: str) -> dict[str, Any]:
    """Its entry in DSPy's list of models, which has its kind and its prices."""
    provider = provider_of(model)
    return model_info(provider, model.removeprefix(f"{provider}/").removeprefix(f"{provider}:"))


def preload(lm: dspy.BaseLM) -> None:
    """Load now what a first call would wait for: the weights, if they are in this process, or DSPy's list of models."""
    getattr(_unmetered(lm).engine, "network", None)
    _ = capabilities(lm).writes


def _unmetered(lm: dspy.BaseLM) -> dspy.BaseLM:
    return getattr(lm.engine, "metered_lm", lm)
