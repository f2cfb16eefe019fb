"""The server that clients see. It keeps the connections behind it, and tells clients when a list changes."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
from cachetools import LRUCache
from mcp import types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared import subscriptions
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from nlt_dspy import limits
from nlt_dspy.concurrency import off_loop
from nlt_dspy.errors import NltError
from nlt_dspy.gateway.mcp.catalog import McpCatalog
from nlt_dspy.gateway.mcp.relay import ALL_ABILITIES, Relay, Sessions
from nlt_dspy.gateway.mcp.resources import PromptsAndResources
from nlt_dspy.gateway.mcp.search_log import SearchLog
from nlt_dspy.gateway.mcp.tools import ProxyTools
from nlt_dspy.selector import Selector
from nlt_dspy.tools.mcp_config import ServerConfig
from nlt_dspy.tools.mcp_connection import Connection
from nlt_dspy.tools.tool import Tool

# Each is counted from the proxy's start.
_GREETING_SECONDS = 2  # Servers wait for the one client to say what it can do.
_HANDSHAKE_SECONDS = 5  # A handshake waits for the servers' instructions. Codex gives a server 10 seconds in all.
_GRACE_SECONDS = 15  # Other requests wait for the servers that are still starting.
_CHANGES = (subscriptions.ToolsListChanged, subscriptions.PromptsListChanged, subscriptions.ResourcesListChanged)

_log = logging.getLogger(__name__)


class _AnnouncingServer(Server):
    def create_initialization_options(self, *_: Any, **__: Any) -> Any:
        """Over HTTP the SDK has no other way to say that lists may change."""
        return super().create_initialization_options(NotificationOptions(True, True, True))


class McpProxy:
    """Make it inside the event loop, and keep `run` going while `server` is served."""

    def __init__(self, servers: Sequence[ServerConfig], selector: Selector, log: SearchLog | None = None) -> None:
        self._connections = [Connection(server, self._note_change) for server in servers]
        self._selector, self._log, self._began = selector, log, anyio.current_time()
        self._changed, self._building, self._greeted = anyio.Event(), anyio.Lock(), anyio.Event()
        self._abilities = ALL_ABILITIES
        self._catalog: McpCatalog | None = None
        self._changes = self._cataloged = 0
        self._checked: LRUCache[Any, Tool] = LRUCache(2 * limits.TOOLS)
        self._bus, self._sessions, relay = InMemorySubscriptionBus(), Sessions(), Relay()
        self._tools = ProxyTools(servers, self.catalog, selector, relay, log)
        rest = PromptsAndResources(self._started, relay)
        self.server = _AnnouncingServer(
            "nlt",
            version=version("nlt-dspy"),
            on_list_tools=self._tools.list_tools,
            on_call_tool=self._tools.call_tool,
            on_list_prompts=rest.list_prompts,
            on_get_prompt=rest.get_prompt,
            on_list_resources=rest.list_resources,
            on_list_resource_templates=rest.list_resource_templates,
            on_read_resource=rest.read_resource,
            on_completion=rest.complete,
            on_subscriptions_listen=ListenHandler(self._bus),
        )
        self.server.middleware.append(self._greet)
        self.server.add_notification_handler("notifications/initialized", types.NotificationParams, self._remember)
        self.server.add_notification_handler(
            "notifications/roots/list_changed", types.NotificationParams, self._announce_roots
        )

    async def run(self, one_client: bool = False) -> None:
        """When it is cancelled, it stops the servers that it started.

        With `one_client`, servers are told just what that client can do, and so behave as they would without a proxy.
        """
        abilities = ALL_ABILITIES
        if one_client:
            with anyio.move_on_at(self._began + _GREETING_SECONDS):
                await self._greeted.wait()
            abilities = self._abilities
        try:
            async with anyio.create_task_group() as group:
                for connection in self._connections:
                    group.start_soon(connection.run, abilities, self._sessions.ask)
                group.start_soon(self._warm_up)
                await self._report_changes()
        finally:
            if self._log:
                self._log.close()

    async def catalog(self) -> McpCatalog:
        await self._started()
        async with self._building:
            if self._catalog is None or self._cataloged != self._changes:
                changes, program = self._changes, self._selector.program
                self._catalog = await off_loop(lambda: McpCatalog(self._connections, program, self._checked))
                self._cataloged = changes
            return self._catalog

    async def _started(self, seconds: float = _GRACE_SECONDS) -> list[Connection]:
        with anyio.move_on_at(self._began + seconds):
            for connection in self._connections:
                await connection.tried.wait()
        return self._connections

    async def _warm_up(self) -> None:
        """Loads the embedder and embeds the tools before the first search needs them."""
        try:
            if tools := [entry.tool for entry in (await self.catalog()).available]:
                await off_loop(lambda: self._selector.search("Hello", tools))
        except NltError as error:
            _log.error("Search is not ready. %s", error)

    def _note_change(self) -> None:
        self._changes += 1
        self._changed.set()

    async def _greet(self, context: Any, call_next: Any) -> Any:
        """A middleware that learns what the client can do, and adds the servers' instructions to a handshake."""
        if context.method not in ("initialize", "server/discover"):
            self._learn(context.session.client_capabilities)  # The newest protocol needs no handshake.
            return await call_next(context)
        result = await call_next(context)
        self._learn(context.session.client_capabilities or (context.params or {}).get("capabilities"))
        instructions = self._tools.instructions(await self._started(_HANDSHAKE_SECONDS))
        return result | {"instructions": instructions} if instructions else result

    def _learn(self, abilities: Any) -> None:
        if abilities is not None:
            self._abilities = types.ClientCapabilities.model_validate(abilities)
            self._greeted.set()

    async def _remember(self, context: Any, params: Any) -> None:
        self._sessions.add(context.session)
        if getattr(context.session.client_capabilities, "roots", None) is not None:
            await self._announce_roots(context, params)  # A server may have asked before this client came.

    async def _announce_roots(self, context: Any, params: Any) -> None:
        for connection in await self._started():
            if (client := connection.client) and client.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await client.session.send_notification(types.RootsListChangedNotification())

    async def _report_changes(self) -> None:
        reported: dict[str, str] = {}
        while True:
            self._changed = anyio.Event()
            for server in self._connections:
                state = (
                    f"is not available: {server.problem}" if server.problem else f"has {len(server.lists.tools)} tools"
                )
                if (server.tried.is_set() or server.config.problem) and reported.get(server.name) != state:
                    reported[server.name] = state
                    _log.info("The server %r %s.", server.name, state)
            await self._changed.wait()
            for change in _CHANGES:
                await self._bus.publish(change())
            await self._sessions.announce_changes()
