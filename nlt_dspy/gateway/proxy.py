"""The gateway with an upstream: it sends a request on with the tools of its plan, and keeps the bill."""

import asyncio
import logging
import math
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from starlette.requests import Request
from starlette.types import Send

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError, ModelError
from nlt_dspy.gateway.bill import Bill, Ledger, Tokens, compact
from nlt_dspy.gateway.chat_log import Handled
from nlt_dspy.gateway.dialects import DIALECTS
from nlt_dspy.gateway.dialects.anthropic import needs_whole_list
from nlt_dspy.gateway.dialects.base import MALFORMED, UNREADABLE, Dialect
from nlt_dspy.gateway.dialects.chat import unwrapped
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.events import edited, read_reply
from nlt_dspy.gateway.plan import Chooser, Plan
from nlt_dspy.gateway.records import Metrics, request_id
from nlt_dspy.gateway.searching import Searches
from nlt_dspy.gateway.upstream import KEY_HEADERS, Upstream, UpstreamReply
from nlt_dspy.program.program import Program
from nlt_dspy.tools.definitions import offered

_STREAMS_END = re.compile(rb"^data: ?\[DONE\]\s*", re.MULTILINE)


@dataclass(frozen=True)
class Proxy:
    program: Program
    upstream: Upstream
    top: int | None
    shadow: bool
    ledger: Ledger
    metrics: Metrics
    observe: Callable[[Handled], None]
    in_pool: Callable[..., asyncio.Future[Any]]  # Starts a function, with its arguments, on another thread.

    async def pass_on(self, http: Request, send: Send) -> None:
        """It fails open: a request that cannot be read or planned goes on whole."""
        dialect = DIALECTS.get(http.scope["path"]) if http.method == "POST" else None
        if dialect and (transit := await self.in_pool(self._prepared, dialect, http, await http.body())):
            return await transit.run(send)
        async with self.upstream.open(http, None, {}) as reply:
            return await reply.relay(send)

    def _prepared(self, dialect: type[Dialect], http: Request, data: bytes) -> "_Transit | None":
        transit = None
        try:
            transit = _Transit(self, http, dialect(data), data)
            transit.plan()
        except Exception as error:
            self.metrics.whole.inc()
            if not isinstance(error, InputError):
                logging.getLogger(__name__).warning("A request went on whole: %s: %.200s", type(error).__name__, error)
        return transit


@dataclass
class _Attempt:
    """One way to send a request."""

    plan: Plan
    body: Json
    searches: Searches | None = None  # If it offers `find_tools`.
    is_deferred: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    data: bytes = b""

    def __post_init__(self) -> None:
        self.data = self.data or compact(self.body).encode()


class _Transit:
    """One request on its way. `_first` is its first round with the gateway, which shadow mode only bills."""

    def __init__(self, proxy: Proxy, http: Request, request: Dialect, data: bytes) -> None:
        self._proxy, self._http, self._request = proxy, http, request
        self._as_it_came = _Attempt(Plan.whole(request.tools), request.body, data=b"" if request.amended else data)
        self._first = self._latest = self._as_it_came
        self._turns: list[Turn] = []  # Empty if the request does not hold its conversation.
        self._connection = AsyncExitStack()
        self._rounds: list[tuple[_Attempt, bytearray]] = []  # Each request that the upstream took, and its reply.
        self._reply: UpstreamReply | None = None

    def plan(self) -> None:
        proxy, request = self._proxy, self._request
        with suppress(InputError):
            self._turns = request.turns
        deferred = request.defers_at(proxy.upstream.host)
        if not request.tools or request.defers_itself:
            return
        if not deferred and (needs_whole_list(request.model[:200]) or not request.can_hide_a_search):
            return
        plan = Chooser(
            proxy.program,
            request.tools,
            self._turns,
            request.choice,
            request.system,
            limit=math.inf if deferred else request.most_tools,
            deferred=deferred,
            top=proxy.top,
            cache_price=proxy.ledger.cache_price,
        ).plan()
        if plan.held:
            searches = None if deferred else Searches(proxy.program, request, plan)
            body = searches.first_body if searches else request.with_deferred(plan.held)
            self._first = _Attempt(plan, body, searches, deferred)

    async def run(self, send: Send) -> None:
        try:
            async with self._connection:
                reply = await self._ask(self._as_it_came if self._proxy.shadow else self._first)
                while reply.status == 200 and not reply.is_stream and self._goes_on:
                    reply = await self._ask(await self._proxy.in_pool(self._next_round))
                if reply.status == 200 and reply.is_stream and self._searches:
                    reply = reply.streaming(self._joined(reply))
                self._reply = reply
                await self._relay(reply, send)
        finally:
            if self._reply is None or self._reply.status != 200:
                self._proxy.in_pool(self._observe, [])

    async def _ask(self, first: _Attempt) -> UpstreamReply:
        """One round's reply, as the client is to see it. While the upstream finds it malformed, others are tried."""
        errors, self._latest = bytearray(), first
        fallbacks = self._fallbacks(first, errors)
        while True:
            await self._connection.aclose()
            opening = self._proxy.upstream.open(self._http, self._latest.data, self._latest.headers)
            reply = await self._connection.enter_async_context(opening)
            if reply.status == 200:
                return await self._edited(reply)
            errors += (error := unwrapped(await reply.read()))
            if reply.status not in MALFORMED or not (fallback := await self._proxy.in_pool(next, fallbacks, None)):
                return reply.holding(error)
            self._proxy.metrics.resent.inc(self._latest is first)
            self._latest = fallback
            if not (self._rounds or self._proxy.shadow):
                self._first = fallback

    def _fallbacks(self, first: _Attempt, errors: bytearray) -> Iterator[_Attempt]:
        if first is not self._as_it_came:
            yield self._as_it_came
        request, base = self._request, first if first.is_deferred else self._as_it_came
        with suppress(InputError, *UNREADABLE):  # The upstream's own refusal then stands.
            if request.defers_itself:
                return
            if mended := request.mended(base.body, self._http.headers, errors.decode(errors="replace")):
                yield replace(base, body=mended[0], headers=mended[1], data=b"")
            if not self._proxy.shadow and len(request.tools) > request.most_tools:
                queries = [search.query for search in self._searches.made] if self._searches else []
                chooser = Chooser(self._proxy.program, request.tools, self._turns, request.choice)
                plan = chooser.best_that_fit(queries, request.most_tools)
                yield _Attempt(plan, request.with_tools(plan.sent))

    async def _edited(self, reply: UpstreamReply) -> UpstreamReply:
        self._rounds.append((self._latest, copy := bytearray()))
        reply = reply.copied_to(copy)
        if self._searches:
            rounds = self._searches.rounds
            rounds.begin(last=not self._latest.searches)
            return await edited(reply, rounds.whole, rounds.passed)
        undeferred = self._request.undeferred
        return await edited(reply, undeferred, lambda event: [undeferred(event)]) if self._latest.is_deferred else reply

    @property
    def _searches(self) -> Searches | None:
        return None if self._proxy.shadow else self._first.searches

    @property
    def _goes_on(self) -> bool:
        return bool(self._searches and self._searches.rounds.goes_on)

    def _next_round(self) -> _Attempt:
        found = self._searches and self._searches.next_round()
        return _Attempt(*found, self._searches) if found else self._as_it_came

    async def _joined(self, reply: UpstreamReply) -> AsyncIterator[bytes]:
        """The streams of all the rounds, as one."""
        while reply.status == 200 and reply.is_stream:
            async for chunk in reply.chunks:
                yield _STREAMS_END.sub(b"", chunk) if self._goes_on else chunk
            if not self._goes_on:
                return
            try:
                reply = await self._ask(await self._proxy.in_pool(self._next_round))
            except ModelError as failure:
                yield self._request.write_error_event(self._request.failure(failure)[0]).encode()
                return
        yield self._request.write_error_event(self._request.read_error(reply.status, await reply.read())).encode()

    async def _relay(self, reply: UpstreamReply, send: Send) -> None:
        in_pool = self._proxy.in_pool
        if reply.status != 200:
            await reply.relay(send, self._headers(Bill(0, 0)))
        elif not reply.is_stream and b"content-length" in dict(reply.headers):
            data = await reply.read()  # So that the header has the reported usage.
            await reply.holding(data).relay(send, self._headers(await in_pool(self._record, data)))
        else:
            shown, headers = bytearray(), self._headers(await in_pool(self._bill, [], []))
            # Shielded, since a client may leave on the last event.
            await reply.copied_to(shown).relay(send, headers, lambda: asyncio.shield(in_pool(self._record, shown)))

    def _headers(self, bill: Bill) -> list[tuple[bytes, bytes]]:
        tools = b"%d/%d" % (len(self._first.plan.sent), len(self._request.tools))
        return [(b"x-nlt-tools", tools), (b"x-nlt-tokens-saved", b"%d" % round(bill.saved))]

    def _record(self, shown: bytes | bytearray) -> Bill:
        """Bills a successful reply, and logs it."""
        request, metrics = self._request, self._proxy.metrics
        answer, reported = list[Turn](), list[Tokens]()
        with suppress(*UNREADABLE):
            replies = [read_reply(request, data) for _, data in self._rounds]
            reported = [tokens for reply in replies for tokens in request.read_usage(reply)]
            answer = request.turns_in(read_reply(request, shown).answer)
        metrics.searches.inc(len(self._rounds) - 1)
        further = self._missed_rounds(answer) if self._proxy.shadow else [sent.body for sent, _ in self._rounds[1:]]
        metrics.add_bill(bill := self._bill(further, reported))
        self._observe(answer)
        return bill

    def _missed_rounds(self, answer: list[Turn]) -> list[Json]:
        """In shadow mode, a call to a held tool would have cost one more round."""
        called = [call.name for turn in answer for call in turn.calls]
        plan, searches = self._first.plan, self._first.searches
        held = {offered(self._request.tools[place]).name: place for place in plan.held}
        missed = [held[name] for name in called if name in held]
        self._proxy.metrics.calls.inc(len(called))
        self._proxy.metrics.missed.inc(len(missed))
        if missed and searches:
            return [self._request.with_tools(plan.sent, searches.tool, plan.found_with(missed))]
        return []

    def _blocks(self, body: Json) -> list[str]:
        account = str(hash(tuple(map(self._http.headers.get, KEY_HEADERS))))  # A provider keeps their caches apart.
        return [account, *self._request.blocks(body)]

    @cached_property
    def _estimates(self) -> tuple[Tokens, Tokens]:
        """For the request as it came, and for the first round with the gateway."""
        ledger, whole = self._proxy.ledger, self._blocks(self._request.body)
        # Deferred tools are no part of the prompt.
        body = self._request.with_tools(self._first.plan.sent) if self._first.is_deferred else self._first.body
        first = self._blocks(body) if self._first.plan.held else whole
        return ledger.whole.send(whole), ledger.sent.send(first)

    def _bill(self, further: list[Json], reported: list[Tokens]) -> Bill:
        """`further` are the bodies of the rounds after the first."""
        if self._request.generates:
            with suppress(*UNREADABLE):
                ledger, (whole, first) = self._proxy.ledger, self._estimates
                rounds = [first, *(ledger.sent.send(self._blocks(body)) for body in further)]
                return ledger.bill(whole, rounds, reported, self._proxy.shadow)
        return Bill(0, 0)

    def _observe(self, answer: list[Turn]) -> None:
        request, reply, sent = self._request, self._reply, self._latest.plan
        if not request.generates:
            return
        self._proxy.metrics.offered.inc(len(request.tools))
        self._proxy.metrics.kept.inc(len(self._first.plan.sent))
        upstreams_id = dict(reply.headers).get(b"x-request-id", b"").decode("latin-1") if reply else ""
        with suppress(InputError, *UNREADABLE):
            handled = Handled(
                self._turns,
                answer,
                request.tools,
                sent=sent.sent if sent.held else None,
                searches=self._searches.made if self._searches else (),
                tool_choice=request.tool_choice,
                request_id=request_id(self._http.headers.get("x-request-id", ""), upstreams_id),
                status=reply.status if reply else None,
                planned=self._first.plan.sent,
            )
            self._proxy.observe(handled)
