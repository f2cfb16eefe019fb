"""A connection to one MCP server, which follows its lists and starts it again when it dies or hangs."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from nlt_dspy import limits
from nlt_dspy.errors import ToolError
from nlt_dspy.tools.mcp_config import ServerConfig
from nlt_dspy.tools.mcp_lists import NO_LISTS, ListReader
from nlt_dspy.tools.mcp_oauth import how_to_sign_in
from nlt_dspy.tools.mcp_transports import Transports

Ask = Callable[[Any], Awaitable[Any]]  # Answers a server's request for elicitation, sampling or roots.

_START_SECONDS = 60  # `npx` and `uvx` may first have to download the server.
_CHECK_EVERY = 60
_CHECK_SECONDS = 20
_LONGEST_PAUSE = 60
_RECONNECT_SECONDS = 15  # How long a request waits for a server that is down.

logging.getLogger("mcp").addHandler(logging.NullHandler())  # The SDK's tracebacks hold URLs, which may hold keys.


class ServerDownError(ToolError):
    """A request did not reach its server, or got no usable answer."""


@dataclass(eq=False)
class _Call:
    peer: Any  # The client for which it is made, with `report_progress` and `ask`. None if there is none.
    began: float
    limit: anyio.CancelScope


_CALL: ContextVar[_Call | None] = ContextVar("nlt_mcp_call", default=None)


class Connection:
    """`lists` and `instructions` are the last that the server gave, and stay while it is down."""

    def __init__(self, config: ServerConfig, on_change: Callable[["Connection"], None] = lambda _: None) -> None:
        self.config, self.name, self._on_change = config, config.name, on_change
        self.lists, self.instructions, self._reader = NO_LISTS, "", ListReader(config)
        self.client: Any = None
        self.problem = config.problem or "it is still starting"
        self.tried = anyio.Event()  # Set once the first start has worked or failed.
        self._attempt, self._wake = anyio.Event(), anyio.Event()
        self._calls: list[_Call] = []
        self._suspect_since = math.inf  # When a call was first given up on, if the server has passed no check since.
        self._announced: str | None = None

    async def run(self, abilities: Any = None, ask: Ask | None = None) -> None:
        """Keeps the server connected until it is cancelled.

        The server is told of these `abilities` of a client, and `ask` answers what it asks outside any call.
        """
        callbacks, pause = self._callbacks(abilities, ask) if ask else {}, 1
        while not self.config.problem:
            started = anyio.current_time()
            await self._connect(callbacks)
            self._wake = anyio.Event()  # From here on, only a request cuts the pause short.
            if anyio.current_time() - started > 2 * _START_SECONDS:
                pause = 1
            await self._sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._announce(self.problem)

    async def request(self, method: str, *arguments: Any, peer: Any = None) -> Any:
        """Calls this method of the SDK's client. Each report of progress renews the time limit."""
        try:
            return await self._request(method, arguments, peer)
        except SessionNotFoundError:  # The server was restarted and did nothing, so it is safe to send again.
            self.client = None
            return await self._request(method, arguments, peer)

    async def _request(self, method: str, arguments: tuple[Any, ...], peer: Any) -> Any:
        client, timeout = await self._connected(), self.config.timeout
        call = _Call(peer, anyio.current_time(), anyio.move_on_after(timeout))

        async def progress(*report: Any) -> None:
            call.limit.deadline = max(call.limit.deadline, anyio.current_time() + timeout)
            if peer:
                await peer.report_progress(*report)

        reporting = {"progress_callback": progress} if method == "call_tool" else {}
        self._calls.append(call)
        token = _CALL.set(call)
        try:
            with call.limit:
                return await getattr(client, method)(*arguments, **reporting)
            self._suspect()
            fault = f"gave no answer for {timeout:g} seconds"
        except ConnectionClosedError:
            self._wake.set()
            fault = "was lost"
        except (ValidationError, MCPError) as error:
            if isinstance(error, MCPError) and error.code != types.PARSE_ERROR:
                raise
            fault = "gave an answer that is not valid MCP"
        except OAuthError as error:
            raise ServerDownError(f"The server {self.name!r} is not available: {self._reason(error)}.") from None
        except anyio.get_cancelled_exc_class():
            self._suspect()  # The caller may have given up because the server hangs.
            raise
        finally:
            _CALL.reset(token)
            self._calls.remove(call)
        raise ServerDownError(f"The server {self.name!r} {fault}. The call may have run, so check before repeating it.")

    def _callbacks(self, abilities: Any, outside_calls: Ask) -> dict[str, Any]:
        """As options of the SDK's client, which tells a server of each callback that it has."""

        async def ask(request: Any) -> Any:
            # In the older protocols, a request does not say which call it belongs to.
            call = _CALL.get() if _CALL.get() in self._calls else next(reversed(self._calls), None)
            if call is None or call.peer is None:
                return await outside_calls(request)
            timeout = self.config.timeout
            call.limit.deadline = anyio.current_time() + max(timeout, limits.SILENCE_SECONDS)  # A person may be slow.
            try:
                return await call.peer.ask(request)
            finally:
                call.limit.deadline = anyio.current_time() + timeout

        elicits, samples = abilities.elicitation, abilities.sampling
        return {
            "elicitation_callback": elicits and (lambda _, params: ask(types.ElicitRequest(params=params))),
            "elicitation_capabilities": elicits,
            "sampling_callback": samples and (lambda _, params: ask(types.CreateMessageRequest(params=params))),
            "sampling_capabilities": samples,
            "list_roots_callback": abilities.roots and (lambda _: ask(types.ListRootsRequest())),
        }

    def _suspect(self) -> None:
        self._suspect_since = min(self._suspect_since, anyio.current_time())
        self._wake.set()

    async def _connected(self) -> Any:
        with anyio.move_on_after(_RECONNECT_SECONDS):
            for _ in range(2):  # The attempt that is under way may be the one that is failing.
                if self.client is None and not self.config.problem:
                    self._wake.set()
                    await self._attempt.wait()
        if self.client is None:
            raise ServerDownError(f"The server {self.name!r} is not available: {self.problem}.")
        return self.client

    async def _sleep(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._wake.wait()
        self._wake = anyio.Event()

    async def _connect(self, callbacks: dict[str, Any]) -> None:
        """Returns when the server could not be reached, or has been lost."""
        problem, transports = "", Transports(self.config, lambda: self.client is not None)
        for transport in transports.in_order():
            attempt, reason = self._attempt, "it has stopped"
            try:
                await self._session(transport, callbacks)
            except Exception as error:
                reason = self._reason(error)
            self.client = None
            if attempt.is_set():  # It was connected, so this transport is the right one.
                problem = reason
                break
            problem = problem or reason
        said = transports.last_output[:300]
        self._announce(f"{problem} (its last output: {said})" if said else problem)

    def _announce(self, problem: str) -> None:
        self.problem = problem
        if problem != self._announced:  # A server may fail in the same way each minute.
            self._announced = problem
            self._on_change(self)
        self.tried.set()
        self._attempt.set()
        self._attempt = anyio.Event()

    async def _session(self, transport: Any, callbacks: dict[str, Any]) -> None:
        async def on_message(message: Any) -> None:
            if getattr(message, "method", "").endswith("list_changed"):
                self._wake.set()

        client = Client(
            self._watched(transport),
            message_handler=on_message,
            middleware=[self._reader.mend_tools],
            cache=None,
            validate_tool_results=False,
            **callbacks,
        )
        with anyio.fail_after(_START_SECONDS) as limit:
            async with client, anyio.create_task_group() as group:
                group.start_soon(self._listen, client)
                self.lists = await self._reader.read(client, self.lists)
                self.instructions = self.config.secrets.hide(client.instructions or "").strip()
                self.client, self._suspect_since, limit.deadline = client, math.inf, math.inf
                self._announce("")
                try:
                    await self._follow(client)
                finally:
                    self.client, self.problem = None, "it has stopped"
                group.cancel_scope.cancel()

    async def _follow(self, client: Any) -> None:
        """Listing again finds changes, and shows that the server still answers."""
        while self.client:
            await self._sleep(_CHECK_EVERY)
            with anyio.move_on_after(min(_CHECK_SECONDS, self.config.timeout)) as limit:
                if self.client and (lists := await self._reader.read(client, self.lists)) != self.lists:
                    self.lists = lists
                    self._on_change(self)
            # Some servers answer nothing else during a call. A retry of one that was given up on is no such excuse.
            if not limit.cancelled_caught:
                self._suspect_since = math.inf
            elif not any(call.began < self._suspect_since for call in self._calls):
                raise TimeoutError

    async def _listen(self, client: Any) -> None:
        """Newer servers announce changes only to those who ask. Older ones refuse the request."""
        changes = {f"{kind}_list_changed": True for kind in ("tools", "prompts", "resources")}
        with suppress(Exception):
            async with client.listen(**changes) as events:
                async for _ in events:
                    self._wake.set()

    @asynccontextmanager
    async def _watched(self, transport: Any) -> AsyncIterator[Any]:
        """The SDK's client does not say when its server goes away, so the end of its stream is watched for."""
        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await sender.send(message)
            self.client = None
            self._wake.set()

        with sender, receiver:
            async with transport() as (messages, requests), anyio.create_task_group() as group:
                group.start_soon(relay, messages)
                yield receiver, requests
                group.cancel_scope.cancel()

    def _reason(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return "it does not answer"
        if isinstance(error, AuthorizationRequiredError):
            return f"it no longer accepts the stored tokens, so {how_to_sign_in(self.config)}"
        if isinstance(error, httpx2.HTTPStatusError):
            return f"it answered {error.response.status_code}"
        return self.config.secrets.hide(str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
