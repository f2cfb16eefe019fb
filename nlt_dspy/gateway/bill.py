"""What requests cost at a provider that caches by prefix. The unit of money is the price of one fresh input token."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from pydantic_core import to_json

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.program.plans import Overhead
from nlt_dspy.tools.definitions import offered

CHARS_A_TOKEN = 4
CACHE_PRICE = 0.1
INSTRUCTION_TOKENS = 2000  # For a system prompt whose size is not known.
_SEARCH_TOKENS = 150  # For a search call with its result.
_WRITE_PRICE = 1.25  # Anthropic's, for writing to the cache. Plans are judged at it, so that they pay anywhere.
_REMEMBERED_PREFIXES = 200_000


class Tokens(NamedTuple):
    """The input of one request."""

    total: float  # With the cached ones.
    cached: float | None = None  # None if the upstream does not say.

    def cost(self, cache_price: float) -> float:
        return self.total - (1 - cache_price) * (self.cached or 0)


class Bill(NamedTuple):
    with_gateway: float
    without: float

    @property
    def saved(self) -> float:
        """It may be negative."""
        return self.without - self.with_gateway


class PrefixCache:
    """A provider's cache, as we picture it. It keeps hashes, and no text."""

    def __init__(self) -> None:
        self._seen, self._lock = LRUCache[int, None](_REMEMBERED_PREFIXES), threading.Lock()

    def send(self, blocks: Iterable[str]) -> Tokens:
        """`blocks` are a request's parts in the provider's order: the list of tools, the instructions, and each
        message. To keep callers or models apart, put their name first."""
        key, total, cached = 0, 0.0, 0.0
        for text in blocks:
            key, total = hash((key, text)), total + len(text) / CHARS_A_TOKEN
            with self._lock:
                cached = total if key in self._seen else cached
                self._seen[key] = None
        return Tokens(total, cached)


class Ledger:
    """Two caches: `sent` is given each round that the gateway sends, and `whole` each request as it came."""

    def __init__(self, cache_price: float) -> None:
        self.cache_price, self.whole, self.sent = cache_price, PrefixCache(), PrefixCache()

    def bill(self, whole: Tokens, rounds: list[Tokens], reported: Sequence[Tokens] = (), shadow: bool = False) -> Bill:
        """`whole` and `rounds` are the two caches' estimates. `reported` is the upstream's usage for each pass of what
        was really sent, which in `shadow` mode is the whole request."""
        sent, unsent = ([whole], rounds) if shadow else (rounds, [whole])
        paid, other = (sum(self._corrected(each, sent[0], reported) for each in side) for side in (sent, unsent))
        if reported and all(tokens.cached is not None for tokens in reported):
            paid = sum(tokens.cost(self.cache_price) for tokens in reported)
        if len(rounds) == 1 and rounds[0].total == whole.total:
            return Bill(paid, paid)
        return Bill(other, paid) if shadow else Bill(paid, other)

    def _corrected(self, estimate: Tokens, sent: Tokens, reported: Sequence[Tokens]) -> float:
        """An estimate's cost, corrected by how far the estimate `sent` was from the first reported pass.

        Only the part that they share is scaled: an error in a short request says nothing of tools that it left out.
        """
        if not reported:
            return estimate.cost(self.cache_price)
        real = reported[0]
        total = estimate.total + min(estimate.total, sent.total) * (real.total / sent.total - 1)
        cached_share = (estimate.cached or 0) / estimate.total
        if sent.cached and real.cached is not None:
            cached_share *= min(1, (real.cached / real.total) / (sent.cached / sent.total))
        return Tokens(total, cached_share * total).cost(self.cache_price)


class Replay:
    """Conversations under a plan, request by request, and what that adds to them. Only the core is taken to be cached
    from other conversations. A compile, an evaluation and the gateway all price a plan with this.

    Tools beside the core are counted in any one unit, such as tools or tokens. `history` is a conversation's tokens.
    """

    def __init__(self) -> None:
        self.requests, self.totals = 0, defaultdict[str, float](float)
        self.new_conversation()

    def new_conversation(self) -> None:
        self._listed, self._cached = 0.0, 0.0

    def request(self, tools: float, history: float, is_whole: bool = False) -> bool:
        """Whether the list has changed. That loses the cache, though a whole list is in it, like the core."""
        self.requests += 1
        self.totals["tools"] += tools
        has_changed = tools != self._listed
        if has_changed and is_whole:
            self.totals["fresh_history"] += self._cached
        elif has_changed:
            self._lose_cache(tools, self._cached)
        self._listed, self._cached = tools, history
        return has_changed

    def search(self, found: float, history: float) -> None:
        """A further round, with a list that no cache holds."""
        self.totals["searches"] += 1
        self.totals["tools"] += self._listed + found
        self.totals["history"] += history
        self._lose_cache(self._listed + found, history)

    @property
    def overhead(self) -> Overhead:
        return Overhead(**{key: round(total / self.requests, 5) for key, total in self.totals.items()})

    def _lose_cache(self, tools: float, history: float) -> None:
        self.totals["changes"] += 1
        self.totals["fresh_tools"] += tools
        self.totals["fresh_history"] += history


def expected_cost(
    overhead: Overhead, prefix: float, tool: float, cache_price: float, write_price: float = _WRITE_PRICE
) -> float:
    """Of the mean request under a plan, less what its conversation costs anyway. The cache is taken to be warm.

    `prefix` is the tokens of the core and the instructions, and `tool` those of one unit of the overhead's tools.
    """
    sent = prefix * (1 + overhead.searches) + overhead.tools * tool + overhead.history
    fresh = prefix * overhead.changes + overhead.fresh_tools * tool + overhead.fresh_history
    surcharge = write_price - cache_price if cache_price < 1 else 0
    return cache_price * sent + surcharge * fresh + _SEARCH_TOKENS * overhead.searches


def compact(value: Any) -> str:
    """As JSON. This runs for each message of a request, and the standard library takes five times as long."""
    try:
        return to_json(value, fallback=str).decode()
    except ValueError:  # Such as half of a surrogate pair, which JavaScript sends when it cuts a text.
        return json.dumps(value, separators=(",", ":"), default=str)


def tool_tokens(tool: Any) -> float:
    """Of a tool in any form that `offered` reads."""
    if not isinstance(tool, Mapping):
        seen = offered(tool)
        schemas = (getattr(tool, key, None) for key in ("parameters_json_schema", "parameters", "args"))
        schema = next((schema for schema in schemas if isinstance(schema, Mapping)), seen.parameters)
        tool = {"type": "function", "name": seen.name, "description": seen.description, "parameters": schema}
    return len(compact(tool)) / CHARS_A_TOKEN


def turn_tokens(turn: Turn) -> float:
    return (len(turn.content) + sum(len(str(call)) for call in turn.calls)) / CHARS_A_TOKEN
