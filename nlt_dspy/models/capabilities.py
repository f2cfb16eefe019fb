"""What a model or its server can do: known from the start, or found out by asking."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import dspy

from nlt_dspy.models.backlog import Backlog
from nlt_dspy.models.outages import Health


@dataclass
class Capabilities:
    in_process: bool = False  # It follows a `Plan`, costs no money, and takes every core.
    honours_tools: bool = False  # It has been seen to pass `tools=` on to the model.
    marks_cache: bool = False  # It caches a prompt only up to a mark.
    refused: set[str] = field(default_factory=set)  # Features that requests leave out.
    health: Health = field(default_factory=Health)
    backlog: Backlog = field(default_factory=Backlog)


_FOUND: WeakKeyDictionary[dspy.BaseLM, Capabilities] = WeakKeyDictionary()


def capabilities(lm: dspy.BaseLM) -> Capabilities:
    if lm not in _FOUND:
        here, claude = getattr(lm.engine, "in_process", False) is True, "claude" in lm.model.lower()
        _FOUND.setdefault(lm, Capabilities(here, here, claude or lm.model.startswith("anthropic/")))
    return _FOUND[lm]
