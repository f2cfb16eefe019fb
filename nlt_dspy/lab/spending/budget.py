"""Amounts of spending, caps on them, and prices."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import dspy
from pydantic import PositiveFloat, PositiveInt

from nlt_dspy.lm.capabilities import capabilities, listed_info
from nlt_dspy.lm.models import provider_of
from nlt_dspy.settings import Frozen

CHARS_A_TOKEN = 3.5  # Until a server has said better. English prose has about 4; lists of names have fewer.
_FREE_PROVIDERS = ("ollama", "ollama_chat")


@dataclass(frozen=True)
class Spend:
    calls: float = 0
    tokens: float = 0
    cost: float = 0
    seconds: float = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Spend":
        return Spend(*(amount * times for amount in astuple(self)))


class Budget(Frozen):
    """Caps on all that a compile asks of the model and the teacher. Cost is in US dollars, time in seconds."""

    max_calls: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_cost: PositiveFloat | None = None
    max_time: PositiveFloat | None = None

    @property
    def _caps(self) -> dict[str, float]:
        return {name: getattr(self, name) or math.inf for name in Budget.model_fields}

    @property
    def unlimited(self) -> bool:
        return min(self._caps.values()) == math.inf

    def broken_by(self, spend: Spend) -> str | None:
        """The first cap that this spending passes."""
        pairs = zip(self._caps.items(), astuple(spend), strict=True)
        return next((name for (name, cap), amount in pairs if amount > cap), None)

    def room_for(self, each: Spend, spent: Spend) -> float:
        """How many more times `each` can be spent."""
        triples = zip(self._caps.values(), astuple(each), astuple(spent), strict=True)
        return min(((cap - used) / one for cap, one, used in triples if one), default=math.inf)


class Price(NamedTuple):
    """Dollars for one token."""

    read: float = 0
    written: float = 0
    cached: float = 0  # Read from the prompt cache.
    stored: float = 0  # Read, and put in that cache.


def one_call(price: Price | None, read: float, written: float, cached: float = 0, stored: float = 0) -> Spend:
    """`cached` and `stored` are parts of `read`. With no price, the cost means nothing, and must not be shown."""
    tokens = read - cached - stored, written, cached, stored
    return Spend(1, read + written, sum(count * each for count, each in zip(tokens, price or Price(), strict=True)))


def price_of(lm: dspy.BaseLM) -> Price | None:
    """From DSPy's price list, where a zero also stands for a model that is billed in some other way."""
    if capabilities(lm).in_process:
        return Price()
    provider, known = provider_of(lm.model), listed_info(lm.model)
    read, written = known.get("input_cost_per_token"), known.get("output_cost_per_token")
    if read is None or written is None or not (read or written or provider in _FREE_PROVIDERS):
        return None
    cached, stored = known.get("cache_read_input_token_cost"), known.get("cache_creation_input_token_cost")
    return Price(read, written, cached or read, stored or read)
