"""What the routes share: the settings, the program that is being served, and the records of what it did."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import dspy

from nlt_dspy.agent.agent import Agent
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.gateway.access import stored_token
from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.gateway.calling import Caller
from nlt_dspy.gateway.chat_log import ChatLog, Handled
from nlt_dspy.gateway.drift import Drift, SeenMessage
from nlt_dspy.gateway.line_log import now
from nlt_dspy.gateway.records import Metrics
from nlt_dspy.gateway.upstream import Upstream
from nlt_dspy.lm.addresses import is_loopback, key_variables
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import provider_of
from nlt_dspy.selection import Selection, as_row
from nlt_dspy.selector import Selector
from nlt_dspy.tools.definitions import offered

OPEN_ROUTES = ("/", "/health", "/docs", "/openapi.json")
_SLOTS = 64  # Requests worked on at once.
_IN_PROCESS_SLOTS = 8  # Those share a model's forward passes.
_PROXY_SLOTS = 256  # Those mostly wait for the upstream.
_THREADS = 4
_QUOTED_CHARS = 200


class Served:
    """One version of the program. A request keeps the one that it began with."""

    def __init__(self, selector: Selector, agent: Agent | None = None, sha256: str = "") -> None:
        self.selector, self.agent, self.program, self.lm = selector, agent, selector.program, selector.get_lm()
        self.sha256 = sha256  # Of the program's file.
        self.caller: Caller | None = None


@dataclass
class Service:
    served: Served
    token: str | None = None  # NLT_TOKEN, which every route then asks for.
    concurrency: int | None = None
    queue: int = 256
    log: ChatLog | None = None
    upstream: Upstream | None = None
    top: int | None = None
    shadow: bool = False
    chat_log: ChatLog | None = None
    cache_price: float = CACHE_PRICE
    tell: Callable[[str], None] = print

    def __post_init__(self) -> None:
        lm, self.metrics = self.served.lm, Metrics()
        self.drift = Drift(self.metrics.registry)
        usual = _PROXY_SLOTS if self.upstream else _IN_PROCESS_SLOTS if lm and capabilities(lm).in_process else _SLOTS
        self.places = self.concurrency or usual
        self.slots = asyncio.Semaphore(self.places)
        # More threads than cores would only contend. Long requests have their own, so that they stall no others.
        self.pool = ThreadPoolExecutor(min(self.places, os.cpu_count() or 1, _THREADS))
        self.long_pool = ThreadPoolExecutor(1)
        self._stored_token: str | None = None
        self.take_up(self.served)

    def take_up(self, served: Served) -> None:
        served.caller = None if self.upstream else Caller(served.selector, self.top)
        spends_key = self.upstream.lends_key if self.upstream else _may_have_key(served.lm)
        if not (self.token or self._stored_token) and (served.agent or spends_key):
            self._stored_token = stored_token(self.tell)
        self._guarded = ("/ask", "/v1/") if spends_key else ("/ask",)
        if self.upstream:
            self.upstream.token = self.token or self._stored_token
        self.served = served
        self.drift.expect(served.program)
        self.metrics.program.info({"sha256": served.sha256})

    def token_for(self, path: str) -> str | None:
        """Whatever runs tools or spends a key needs one, even on loopback."""
        if path in OPEN_ROUTES:
            return None
        return self.token or (self._stored_token if path.startswith(self._guarded) else None)

    def pool_for(self, is_long: bool) -> Callable[..., asyncio.Future[Any]]:
        """It starts a function, with its arguments, on another thread."""
        return partial(asyncio.get_running_loop().run_in_executor, self.long_pool if is_long else self.pool)

    def record_selection(self, served: Served, asked: Conversation, selection: Selection, request_id: str) -> None:
        self.metrics.sources.labels(selection.source).inc()
        for tool in selection.tools:
            self.metrics.tools.labels(tool).inc()
        called = [call.name for turn in asked.history for call in turn.calls]
        self.drift.see(served.program, SeenMessage("select", asked, selection.tools, called, selection.scores))
        if self.log:
            about = {"time": now(), "request_id": request_id, "artifact": served.sha256}
            self.log.write(lambda: as_row(asked, selection) | about)

    def record_request(self, served: Served, handled: Handled) -> None:
        """One of the gateway's."""
        asked = Conversation.ending(handled.turns)
        if asked and handled.answer and handled.tools:
            # Tools for structured output are no part of a program.
            named = [tool.name for tool in map(offered, handled.tools) if tool.name and not tool.is_for_output]
            used = [name for name in handled.called if name in named]
            self.drift.see(served.program, SeenMessage("gateway", asked, used, named))
        if self.chat_log and handled.answer and handled.turns:
            self.chat_log.append(handled)
        if self.log:
            self.log.append(
                handled,
                message=asked.message[:_QUOTED_CHARS] if asked else "",
                tools=handled.names(handled.planned) if self.upstream else handled.called,
                called=handled.called,
                source="shadow" if self.shadow else "gateway",
                status=handled.status,
                artifact=served.sha256,
            )


def _may_have_key(lm: dspy.BaseLM | None) -> bool:
    """True unless the model is known to need none: it runs in this process, or on loopback with no key set."""
    if lm is None or not isinstance(lm.engine, str):
        return False
    address = urlsplit(lm.kwargs.get("api_base") or "")
    is_given = lm.kwargs.get("api_key", "none") != "none" or bool(address.username or address.query)
    return bool(key_variables(provider_of(lm.model))) or is_given or not is_loopback(address.hostname or "")
