"""What a model or its server can do: known from the start, or found out by asking."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import dspy


@dataclass
class Capabilities:
    in_process: bool = False  # It follows a `Plan`, costs no money, and takes every core.
    honours_tools: bool = False  # It has been seen to pass `tools=` on to the model.
    refused: set[str] = field(default_factory=set)  # Features that requests leave out.


_FOUND: WeakKeyDictionary[dspy.BaseLM, Capabilities] = WeakKeyDictionary()


def capabilities(lm: dspy.BaseLM) -> Capabilities:
    if lm not in _FOUND:
        _FOUND.setdefault(lm, Capabilities(in_process=getattr(lm.engine, "in_process", False) is True))
    return _FOUND[lm]
