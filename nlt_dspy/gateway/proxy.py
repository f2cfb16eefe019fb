"""The gateway with an upstream: it sends a request on with the tools of its plan, and keeps the bill."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Send

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.bill import Bill, Ledger, Tokens
from nlt_dspy.gateway.chat_log import Handled
from nlt_dspy.gateway.dialects import DIALECTS
from nlt_dspy.gateway.dialects.anthropic import signs_thinking, warn_of_signing
from nlt_dspy.gateway.dialects.base import UNREADABLE, Dialect
from nlt_dspy.gateway.dialects.chat import unwrapped
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.events import edited, is_body, parts_of
from nlt_dspy.gateway.plan import Plan, best_that_fit, plan_for
from nlt_dspy.gateway.records import Metrics, request_id
from nlt_dspy.gateway.searching import SearchLoop
from nlt_dspy.gateway.upstream import KEY_HEADERS, REFUSED, Upstream, UpstreamReply
from nlt_dspy.program.program import Program
from nlt_dspy.tools.offered import offered

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proxy:
    program: Program
    upstream: Upstream
    top: int | None
    shadow: bool
    ledger: Ledger
    metrics: Metrics
    observe: Callable[[Handled], None]
    pool: Executor

    async def pass_on(self, http: Request, send: Send) -> None:
        """It fails open: a request that cannot be read or planned goes on whole."""
        data, dialect = await http.body(), DIALECTS.get(http.scope["path"])
        if dialect and (transit := await self.in_pool(self._prepared, dialect, http, data)):
            await transit.run(send)
        else:
            await self.upstream.forward(http, data, send)

    async def in_pool(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self.pool.submit(work, *arguments))

    def _prepared(self, dialect: type[Dialect], http: Request, data: bytes) -> "_Transit | None":
        transit = None
        try:
            transit = _Transit(self, http, dialect(data), data)
            transit.plan()
        except Exception as error:
            self.metrics.whole.inc()
            if not isinstance(error, InputError):
                _log.warning("A request went on whole: %s: %.200s", type(error).__name__, error)
        return transit


@dataclass(frozen=True)
class _Attempt:
    """One way to send a request."""

    plan: Plan
    body: Json
    data: bytes
    loop: SearchLoop | None = None
    is_deferred: bool = False
    headers: dict[str, str] = field(default_factory=dict)


class _Transit:
    """One request on its way. `planned` is how the plan would have it sent, and `sent` is how it last was."""

    def __init__(self, proxy: Proxy, http: Request, request: Dialect, data: bytes) -> None:
        self._proxy, self._http, self._request = proxy, http, request
        data = request.encode(request.body) if request.amended else data
        self._as_it_came = self._planned = self._sent = _Attempt(Plan.whole(request.tools), request.body, data)
        self._turns: list[Turn] | None = None
        self._is_left_alone = True  # Until it is known to be readable, and to defer no tools itself.
        self._reply: UpstreamReply | None = None
        self._errors = b""  # The bodies of all its refusals.
        self._rounds: list[bytearray] = []  # What the upstream answered to each request that it took.
        self._estimates: list[Tokens] = []  # For the request as it came, and for the first round with the gateway.

    def plan(self) -> None:
        proxy, request = self._proxy, self._request
        with suppress(InputError):
            self._turns = request.turns
        self._is_left_alone = request.defers_itself
        if self._is_left_alone or not request.tools:
            return
        deferred = request.defers_at(proxy.upstream.host)
        if not deferred and signs_thinking(str(request.model)):
            warn_of_signing(str(request.model)[:100])
            return
        if not (deferred or request.can_hide_a_search):
            return
        limit = None if deferred else request.most_tools
        plan = plan_for(
            proxy.program,
            request.tools,
            self._turns if request.is_sent_whole_again else None,
            top=proxy.top,
            tool_choice=request.tool_choice,
            cache_price=proxy.ledger.cache_price,
            limit=limit,
            deferred=deferred,
            instructions=request.system,
        )
        if plan.held:
            loop = None if deferred else SearchLoop(proxy.program, request, plan, limit, proxy.pool)
            body = loop.bodies[0] if loop else request.with_deferred(plan.held)
            self._planned = _Attempt(plan, body, request.encode(body), loop, deferred)
            self._sent = self._as_it_came if proxy.shadow else self._planned

    async def run(self, send: Send) -> None:
        retries = self._retries()
        try:
            while True:
                async with self._open(self._sent) as reply:
                    if reply.status >= 400:
                        reply = reply.holding(error := unwrapped(await reply.read()))
                        self._errors += error
                    retry = await self._proxy.in_pool(next, retries, None) if reply.status in REFUSED else None
                    if retry is None:
                        return await self._relay(reply, send)
                if self._sent is self._planned:
                    self._proxy.metrics.resent.inc()
                self._sent = retry
        finally:
            if self._reply is None or self._reply.status != 200:
                self._proxy.pool.submit(self._observe, [])

    def _retries(self) -> Iterator[_Attempt]:
        """What is tried, in this order, while the upstream refuses the request as malformed."""
        proxy, request, first = self._proxy, self._request, self._sent
        if first is not self._as_it_came and not (first.loop and first.loop.was_refused):
            yield self._as_it_came
        if self._is_left_alone:
            return
        base = first if first.is_deferred else self._as_it_came
        if mended := request.mended(base.body, self._http.headers, self._errors):
            body, headers = mended
            yield replace(base, body=body, data=request.encode(body), headers=headers)
        if not proxy.shadow and request.most_tools and len(request.tools) > request.most_tools:
            with suppress(InputError, *UNREADABLE):
                plan = best_that_fit(proxy.program, request.tools, self._turns, request.tool_choice, request.most_tools)
                body = request.with_tools(plan.sent)
                yield _Attempt(plan, body, request.encode(body))

    @asynccontextmanager
    async def _open(self, attempt: _Attempt) -> AsyncIterator[UpstreamReply]:
        """The reply as the client is to see it."""
        ask = partial(self._ask, attempt.headers)
        async with attempt.loop.open(ask, attempt.data) if attempt.loop else ask(attempt.data) as reply:
            yield await edited(reply, self._request.undeferred) if attempt.is_deferred else reply

    @asynccontextmanager
    async def _ask(self, headers: dict[str, str], data: bytes) -> AsyncIterator[UpstreamReply]:
        async with self._proxy.upstream.open(self._http, data, headers) as reply:
            if reply.status == 200:
                self._rounds.append(bytearray())
                reply = reply.copied_to(self._rounds[-1])
            yield reply

    async def _relay(self, reply: UpstreamReply, send: Send) -> None:
        self._reply, proxy = reply, self._proxy
        if reply.status != 200:
            await reply.relay(send, self._headers(Bill(0, 0)))
        elif not reply.is_stream and b"content-length" in dict(reply.headers):
            data = await reply.read()  # So that the header has the reported usage.
            await reply.holding(data).relay(send, self._headers(await proxy.in_pool(self._record, data)))
        else:
            shown, headers = bytearray(), self._headers(await proxy.in_pool(self._bill, [], []))
            # Shielded, since a client may leave on the last event.
            await reply.copied_to(shown).relay(
                send, headers, lambda: asyncio.shield(proxy.in_pool(self._record, shown))
            )

    @property
    def _billed(self) -> _Attempt:
        return self._planned if self._proxy.shadow else self._sent

    def _headers(self, bill: Bill) -> list[tuple[bytes, bytes]]:
        tools = b"%d/%d" % (len(self._billed.plan.sent), len(self._request.tools))
        return [(b"x-nlt-tools", tools), (b"x-nlt-tokens-saved", b"%d" % round(bill.saved))]

    def _record(self, shown: bytes | bytearray) -> Bill:
        """Bills a successful reply, and logs it."""
        request, metrics = self._request, self._proxy.metrics
        answer, reported = list[Turn](), list[Tokens]()
        with suppress(*UNREADABLE):
            parts = parts_of(shown)
            rounds = [parts] if self._rounds == [shown] else list(map(parts_of, self._rounds))
            reported = [tokens for replies in rounds for tokens in request.read_usage(replies)]
            answer = request.read_reply(parts[0]) if is_body(shown) else request.read_stream(parts)
        if loop := self._sent.loop:
            further = loop.bodies[1:]
            metrics.searches.inc(len(further))
            metrics.resent.inc(loop.was_refused)
        else:
            further = self._missed_rounds(answer) if self._proxy.shadow else []
        metrics.add_bill(bill := self._bill(further, reported))
        self._observe(answer)
        return bill

    def _missed_rounds(self, answer: list[Turn]) -> list[Json]:
        """In shadow mode, a call to a held tool would have cost one more round."""
        called = [call.name for turn in answer for call in turn.calls]
        held = {offered(self._request.tools[place]).name: place for place in self._planned.plan.held}
        missed = [held[name] for name in called if name in held]
        self._proxy.metrics.calls.inc(len(called))
        self._proxy.metrics.missed.inc(len(missed))
        return [self._planned.loop.after_finding(missed)] if missed and self._planned.loop else []

    def _bill(self, further: list[Json], reported: list[Tokens]) -> Bill:
        """`further` are the bodies of the rounds after the first."""
        request, ledger = self._request, self._proxy.ledger
        account = str(hash(tuple(map(self._http.headers.get, KEY_HEADERS))))  # A provider keeps their caches apart.
        if request.generates:
            with suppress(*UNREADABLE):
                if not self._estimates:
                    blocks = [account, *request.blocks(request.body)]
                    first = [account, *request.blocks(self._billed.body)] if self._billed.plan.held else blocks
                    self._estimates = [ledger.whole.send(blocks), ledger.sent.send(first)]
                whole, *rounds = self._estimates
                rounds += [ledger.sent.send([account, *request.blocks(body)]) for body in further]
                return (ledger.shadow_bill if self._proxy.shadow else ledger.bill)(whole, rounds, reported)
        return Bill(0, 0)

    def _observe(self, answer: list[Turn]) -> None:
        request, reply, sent, loop = self._request, self._reply, self._sent.plan, self._sent.loop
        if not request.generates:
            return
        self._proxy.metrics.offered.inc(len(request.tools))
        self._proxy.metrics.kept.inc(len(self._billed.plan.sent))
        upstreams_id = dict(reply.headers).get(b"x-request-id", b"").decode("latin-1") if reply else ""
        with suppress(InputError, *UNREADABLE):
            handled = Handled(
                self._turns,
                answer,
                request.tools,
                sent=loop.sent if loop else sent.sent if sent.held else None,
                searches=loop.searches if loop else (),
                tool_choice=request.tool_choice,
                request_id=request_id(self._http.headers.get("x-request-id", ""), upstreams_id),
                status=reply.status if reply else None,
                planned=self._billed.plan.sent,
            )
            self._proxy.observe(handled)
