"""The gateway with an upstream: it sends a request on with the tools of its plan, and keeps the bill."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Send

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError, ModelError
from nlt_dspy.gateway.bill import Bill, Ledger, Tokens
from nlt_dspy.gateway.chat_log import Handled
from nlt_dspy.gateway.dialects import DIALECTS
from nlt_dspy.gateway.dialects.anthropic import needs_whole_list
from nlt_dspy.gateway.dialects.base import UNREADABLE, Dialect, compact
from nlt_dspy.gateway.dialects.chat import unwrapped
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.events import edited, parts_of
from nlt_dspy.gateway.plan import Plan, best_that_fit, plan_for
from nlt_dspy.gateway.records import Metrics, request_id
from nlt_dspy.gateway.searching import Searches
from nlt_dspy.gateway.upstream import KEY_HEADERS, Upstream, UpstreamReply
from nlt_dspy.program.program import Program
from nlt_dspy.tools.offered import offered

T = TypeVar("T")
_MALFORMED = (400, 422)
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
    pool: Executor

    async def pass_on(self, http: Request, send: Send) -> None:
        """It fails open: a request that cannot be read or planned goes on whole."""
        dialect = DIALECTS.get(http.scope["path"]) if http.method == "POST" else None
        if dialect and (transit := await self.in_pool(self._prepared, dialect, http, await http.body())):
            return await transit.run(send)
        async with self.upstream.open(http, None, {}) as reply:
            return await reply.relay(send)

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
    """One request on its way. `planned` is how the plan would have it sent, and `sent` is how it last was."""

    def __init__(self, proxy: Proxy, http: Request, request: Dialect, data: bytes) -> None:
        self._proxy, self._http, self._request = proxy, http, request
        self._as_it_came = _Attempt(Plan.whole(request.tools), request.body, data=b"" if request.amended else data)
        self._planned = self._sent = self._as_it_came
        self._turns: list[Turn] | None = None
        self._is_left_alone = True  # Until it is known to be readable, and to defer no tools itself.
        self._connection = AsyncExitStack()
        self._rounds: list[tuple[_Attempt, bytearray]] = []  # Each request that the upstream took, and its reply.
        self._searches: Searches | None = None  # Once the upstream has taken a request that offers them.
        self._reply: UpstreamReply | None = None

    def plan(self) -> None:
        proxy, request = self._proxy, self._request
        with suppress(InputError):
            self._turns = request.turns
        self._is_left_alone, deferred = request.defers_itself, request.defers_at(proxy.upstream.host)
        if self._is_left_alone or not request.tools:
            return
        if not deferred and (needs_whole_list(request.model[:200]) or not request.can_hide_a_search):
            return
        plan = plan_for(
            proxy.program,
            request.tools,
            self._turns if request.is_sent_whole_again else None,
            top=proxy.top,
            tool_choice=request.tool_choice,
            cache_price=proxy.ledger.cache_price,
            limit=None if deferred else request.most_tools,
            deferred=deferred,
            instructions=request.system,
        )
        if plan.held:
            searches = None if deferred else Searches(proxy.program, request, plan)
            body = searches.first_body if searches else request.with_deferred(plan.held)
            self._planned = _Attempt(plan, body, searches, deferred)

    async def run(self, send: Send) -> None:
        try:
            async with self._connection:
                reply = await self._ask(self._as_it_came if self._proxy.shadow else self._planned)
                while reply.status == 200 and not reply.is_stream and self._goes_on:
                    reply = await self._ask(await self._proxy.in_pool(self._next_round))
                self._reply = reply.streaming(self._joined(reply)) if reply.is_stream and self._searches else reply
                await self._relay(self._reply, send)
        finally:
            if self._reply is None or self._reply.status != 200:
                self._proxy.pool.submit(self._observe, [])

    async def _ask(self, first: _Attempt) -> UpstreamReply:
        """One round's reply, as the client is to see it. While the upstream finds it malformed, others are tried."""
        errors, self._sent = bytearray(), first
        fallbacks = self._fallbacks(first, errors)
        while True:
            await self._connection.aclose()
            opening = self._proxy.upstream.open(self._http, self._sent.data, self._sent.headers)
            reply = await self._connection.enter_async_context(opening)
            if reply.status == 200:
                return await self._edited(reply)
            errors += (error := unwrapped(await reply.read()))
            if reply.status not in _MALFORMED or not (fallback := await self._proxy.in_pool(next, fallbacks, None)):
                return reply.holding(error)
            self._proxy.metrics.resent.inc(self._sent is first)
            self._sent = fallback

    def _fallbacks(self, first: _Attempt, errors: bytearray) -> Iterator[_Attempt]:
        if first is not self._as_it_came:
            yield self._as_it_came
        if self._is_left_alone:
            return
        base = first if first.is_deferred else self._as_it_came
        if mended := self._request.mended(base.body, self._http.headers, errors.decode(errors="replace")):
            yield replace(base, body=mended[0], headers=mended[1], data=b"")
        if not self._proxy.shadow and (cut := self._cut()):
            yield cut

    def _cut(self) -> _Attempt | None:
        """For a list past the upstream's limit: the tools that best fit, and no search."""
        request, queries = self._request, [search.query for search in self._searches.made] if self._searches else []
        if request.most_tools and len(request.tools) > request.most_tools:
            with suppress(InputError, *UNREADABLE):
                plan = best_that_fit(
                    self._proxy.program, request.tools, self._turns or (), queries, request.tool_choice
                )
                return _Attempt(plan, request.with_tools(plan.sent))
        return None

    async def _edited(self, reply: UpstreamReply) -> UpstreamReply:
        self._rounds.append((self._sent, copy := bytearray()))
        reply, self._searches = reply.copied_to(copy), self._searches or self._sent.searches
        if self._searches:
            rounds = self._searches.rounds
            rounds.begin(last=not self._sent.searches)
            return await edited(reply, rounds.whole, rounds.passed)
        undeferred = self._request.undeferred
        return await edited(reply, undeferred, lambda event: [undeferred(event)]) if self._sent.is_deferred else reply

    @property
    def _goes_on(self) -> bool:
        return bool(self._searches and self._searches.rounds.goes_on)

    def _next_round(self) -> _Attempt:
        if self._searches and (found := self._searches.next_round()):
            return _Attempt(*found, self._searches)
        return self._cut() or self._as_it_came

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

    @property
    def _billed(self) -> _Attempt:
        """The first round, with the gateway."""
        return self._planned if self._proxy.shadow else self._rounds[0][0] if self._rounds else self._sent

    def _headers(self, bill: Bill) -> list[tuple[bytes, bytes]]:
        tools = b"%d/%d" % (len(self._billed.plan.sent), len(self._request.tools))
        return [(b"x-nlt-tools", tools), (b"x-nlt-tokens-saved", b"%d" % round(bill.saved))]

    def _record(self, shown: bytes | bytearray) -> Bill:
        """Bills a successful reply, and logs it."""
        request, metrics = self._request, self._proxy.metrics
        answer, reported = list[Turn](), list[Tokens]()
        with suppress(*UNREADABLE):
            parts = parts_of(shown)
            replies = (parts if data == shown else parts_of(data) for _, data in self._rounds)
            reported = [tokens for reply in replies for tokens in request.read_usage(reply)]
            answer = request.read_answer(parts)
        metrics.searches.inc(len(self._rounds) - 1)
        further = self._missed_rounds(answer) if self._proxy.shadow else [sent.body for sent, _ in self._rounds[1:]]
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
        return [self._planned.searches.after_finding(missed)] if missed and self._planned.searches else []

    def _blocks(self, body: Json) -> list[str]:
        account = str(hash(tuple(map(self._http.headers.get, KEY_HEADERS))))  # A provider keeps their caches apart.
        return [account, *self._request.blocks(body)]

    @cached_property
    def _estimates(self) -> tuple[Tokens, Tokens]:
        """For the request as it came, and for the first round with the gateway."""
        ledger, whole = self._proxy.ledger, self._blocks(self._request.body)
        first = self._blocks(self._billed.body) if self._billed.plan.held else whole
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
        request, reply, sent = self._request, self._reply, self._sent.plan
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
                sent=sent.sent if sent.held else None,
                searches=self._searches.made if self._searches else (),
                tool_choice=request.tool_choice,
                request_id=request_id(self._http.headers.get("x-request-id", ""), upstreams_id),
                status=reply.status if reply else None,
                planned=self._billed.plan.sent,
            )
            self._proxy.observe(handled)
