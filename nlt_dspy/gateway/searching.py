"""The search loop: the model's calls to `find_tools` are answered here, and the client sees one reply without them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from nlt_dspy.gateway.chat_log import ToolSearch
from nlt_dspy.gateway.dialects.base import Dialect
from nlt_dspy.gateway.dialects.chat import unwrapped
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.events import data_in, edited_body, edited_event, events_in
from nlt_dspy.gateway.plan import Plan
from nlt_dspy.gateway.search_tool import FOUND, SEARCH_ROUNDS, find, likeliest, search_result, search_tool
from nlt_dspy.gateway.upstream import REFUSED, UpstreamError, UpstreamReply
from nlt_dspy.program.program import Program
from nlt_dspy.tools.offered import offered

_SEARCHES_A_ROUND = 8
_END = b"[DONE]"

Ask = Callable[[bytes], AbstractAsyncContextManager[UpstreamReply]]


class SearchLoop:
    """For one request. `bodies` holds each round's body: at first only the first's."""

    def __init__(self, program: Program, request: Dialect, plan: Plan, limit: int | None, pool: Executor) -> None:
        self._program, self._request, self._plan, self._pool = program, request, plan, pool
        self._limit = limit or len(request.tools) + 1
        self._search = search_tool(request.tools, plan.searchable)
        is_structured = request.answer_format.get("type", "text") != "text"
        self._rounds = request.rounds(request.body, self._search["name"], is_structured)
        self._rounds.begin(last=False)
        self._found: list[int] = []
        self._exchanges: list[Json] = []
        self.sent, self.searches = plan.sent, list[ToolSearch]()  # The latest round's tools, and every search.
        self.bodies = [request.with_tools(plan.sent, self._search)]
        self.was_refused = False  # Whether a later round was, so that the request was sent as it came.

    @asynccontextmanager
    async def open(self, ask: Ask, first: bytes) -> AsyncIterator[UpstreamReply]:
        """The reply for the client. `first` is the first round's body, encoded."""
        async with AsyncExitStack() as replies:
            reply = await replies.enter_async_context(ask(first))
            while reply.status == 200:
                if reply.is_stream:
                    reply = reply.streaming(self._stream(reply, ask, replies))
                    break
                data = edited_body(await reply.read(), self._rounds.whole)
                if not self._rounds.goes_on:
                    reply = reply.holding(data)
                    break
                reply = await self._ask_again(ask, replies)
            yield reply

    def after_finding(self, places: list[int]) -> Json:
        """About what a second round would send, had a search found these tools."""
        found = list(dict.fromkeys([*places, *self._plan.held]))[: max(FOUND, len(places))]
        return self._request.with_tools(self._plan.sent, self._search, found)

    async def _stream(self, reply: UpstreamReply, ask: Ask, replies: AsyncExitStack) -> AsyncIterator[bytes]:
        request = self._request
        while True:
            async for events in events_in(reply.chunks):
                if shown := b"".join(map(self._passed, events)):
                    yield shown
            if not self._rounds.goes_on:
                return
            try:
                reply = await self._ask_again(ask, replies)
                if reply.status == 200 and reply.is_stream:
                    continue
                error = request.read_error(reply.status, unwrapped(await reply.read()))
            except UpstreamError as failure:
                error = request.write_error(failure.status, str(failure))
            yield request.write_error_event(error).encode()
            return

    def _passed(self, lines: list[bytes]) -> bytes:
        return b"" if self._rounds.goes_on and data_in(lines) == _END else edited_event(lines, self._rounds.passed)

    async def _ask_again(self, ask: Ask, replies: AsyncExitStack) -> UpstreamReply:
        async def asked(write_body: Callable[[], Json]) -> UpstreamReply:
            await replies.aclose()
            self.bodies.append(await asyncio.wrap_future(self._pool.submit(write_body)))
            data = await asyncio.wrap_future(self._pool.submit(self._request.encode, self.bodies[-1]))
            return await replies.enter_async_context(ask(data))

        reply = await asked(self._next_body)
        if reply.status in REFUSED and not self._rounds.last:  # It may be our messages that were refused.
            self.bodies.pop()
            self.was_refused = True
            reply = await asked(self._last_body)
        return reply

    def _next_body(self) -> Json:
        request, searches, sent = self._request, self._rounds.searches, self._plan.sent
        if self._rounds.number > SEARCH_ROUNDS or len(searches) > _SEARCHES_A_ROUND:
            self.searches += [ToolSearch(search.query, []) for search in searches]
            return self._last_body()
        # A tool that an earlier round found did not fit, or the model would not search again.
        among, results = [place for place in self._plan.held if place not in self._found], []
        for search in searches:
            found = find(self._program, search.query, request.tools, among)
            self._found += [place for place in found if place not in self._found]
            self.searches.append(ToolSearch(search.query, [offered(request.tools[place]).name for place in found]))
            results.append(search_result([request.tools[place] for place in found]))
        if len(sent) + 1 + len(self._found) > self._limit:
            return self._last_body()
        self._exchanges += self._rounds.exchange(results)
        self._rounds.begin(last=False)
        self.sent = [*sent, *self._found]
        return request.continued(request.with_tools(sent, self._search, self._found), self._exchanges)

    def _last_body(self) -> Json:
        """The request as it came or, where the upstream takes fewer tools, with the best of them that fit."""
        self._rounds.begin(last=True)
        request, sent = self._request, self._plan.sent
        if len(request.tools) <= self._limit:
            self.sent = list(range(len(request.tools)))
            return request.body
        query = " ".join(search.query for search in self.searches)
        best = likeliest(self._program, query, request.tools, self._plan.held, self._limit - len(sent))
        self.sent = [*sent, *best]
        return request.with_tools(sent, None, best)
