"""What a model or its server can do: known from the start, or found out by asking."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import dspy
from dspy.clients.model_metadata import model_info

from nlt_dspy.lm.health import Backlog, Health


@dataclass
class Capabilities:
    """An engine may set these in a dict, `declared_capabilities`. The defaults are a server's."""

    writes: bool = True  # False for a model that only answers yes-or-no questions.
    follows_plans: bool = False  # It takes a `Plan`: it scores options, and holds text to a schema.
    batches: bool = False  # Concurrent calls share a forward pass, which raises both throughput and latency.
    free: bool = False  # A call costs no money.
    slow: bool = False  # Each row and each uncached token takes much time, so a compile uses fewer.
    has_outages: bool = True  # Silence may mean that it is down.
    concurrency: int = 64  # How many requests of a service it should work on at once.
    honours_tools: bool = False  # It has been seen to pass `tools=` on to the model.
    marks_cache: bool = False  # It caches a prompt only up to a mark.
    refused: set[str] = field(default_factory=set)  # Features that requests leave out.
    health: Health = field(default_factory=Health)
    engines: dict[Any, Any] = field(default_factory=dict)  # They hold its connections.
    backlog: Backlog = field(default_factory=Backlog)


_FOUND: WeakKeyDictionary[dspy.BaseLM, Capabilities] = WeakKeyDictionary()


def capabilities(lm: dspy.BaseLM) -> Capabilities:
    lm = _unmetered(lm)
    if lm not in _FOUND:
        is_claude = "claude" in lm.model.lower() or lm.model.startswith("anthropic/")
        declared = getattr(lm.engine, "declared_capabilities", {})
        _FOUND.setdefault(lm, Capabilities(marks_cache=is_claude, writes=not _only_decides(lm), **declared))
    return _FOUND[lm]


def listed_info(lm: dspy.BaseLM) -> dict[str, Any]:
    """Its entry in DSPy's list of models, which has its kind and its prices."""
    provider, _, name = lm.model.partition("/")
    return model_info(provider, name) if name else model_info("openai", provider)


def preload(lm: dspy.BaseLM) -> None:
    """Load the model's weights now, if they are in this process."""
    getattr(_unmetered(lm).engine, "network", None)


def _only_decides(lm: dspy.BaseLM) -> bool:
    is_listed = isinstance(lm.engine, str) and listed_info(lm).get("mode") in ("decisions", "evaluation")
    return is_listed or lm.supports_decision_requests


def _unmetered(lm: dspy.BaseLM) -> dspy.BaseLM:
    return getattr(lm.engine, "metered_lm", lm)
