"""The server that clients see. It keeps the connections behind it, and tells clients when a list changes."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared import subscriptions
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from nlt_dspy.concurrency import off_loop
from nlt_dspy.errors import NltError
from nlt_dspy.gateway.mcp.catalog import McpCatalog
from nlt_dspy.gateway.mcp.relay import ALL_ABILITIES, GONE, Relay
from nlt_dspy.gateway.mcp.resources import PromptsAndResources
from nlt_dspy.gateway.mcp.search_log import SearchLog
from nlt_dspy.gateway.mcp.tools import ProxyTools
from nlt_dspy.selector import Selector
from nlt_dspy.tools.mcp_config import ServerConfig
from nlt_dspy.tools.mcp_connection import Connection

# Each is counted from the proxy's start.
_GREETING_SECONDS = 2  # Servers wait for the one client to say what it can do.
_HANDSHAKE_SECONDS = 5  # A handshake waits for the servers' instructions. Codex gives a server 10 seconds in all.
_GRACE_SECONDS = 15  # Other requests wait for the servers that are still starting.
_NOTIFY_SECONDS = 1  # For each client.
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
        self._changed, self._greeted = asyncio.Event(), asyncio.Event()
        self._abilities = ALL_ABILITIES
        self._catalog: asyncio.Task[McpCatalog] | None = None
        self._bus, self._relay = InMemorySubscriptionBus(), Relay()
        self._tools = ProxyTools(servers, self.catalog, selector, self._relay, log)
        rest = PromptsAndResources(self._started, self._relay)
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
        if one_client:
            with anyio.move_on_at(self._began + _GREETING_SECONDS):
                await self._greeted.wait()
        try:
            async with anyio.create_task_group() as group:
                for connection in self._connections:
                    group.start_soon(connection.run, self._abilities if one_client else ALL_ABILITIES, self._relay.ask)
                group.start_soon(self._warm_up)
                await self._report_changes()
        finally:
            if self._log:
                self._log.close()

    async def catalog(self) -> McpCatalog:
        await self._started()
        if self._catalog is None:
            self._catalog = asyncio.create_task(off_loop(lambda: McpCatalog(self._connections, self._selector.program)))
        return await asyncio.shield(self._catalog)  # Other requests may be waiting for it too.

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

    def _note_change(self, server: Connection) -> None:
        state = f"is not available: {server.problem}" if server.problem else f"has {len(server.lists['tools'])} tools"
        _log.info("The server %r %s.", server.name, state)
        self._catalog = None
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
        self._relay.sessions.append(context.session)
        if getattr(context.session.client_capabilities, "roots", None) is not None:
            await self._announce_roots(context, params)  # A server may have asked before this client came.

    async def _announce_roots(self, context: Any, params: Any) -> None:
        for connection in await self._started():
            if (client := connection.client) and client.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
                with suppress(*GONE):
                    await client.session.send_notification(types.RootsListChangedNotification())

    async def _report_changes(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            for change in _CHANGES:
                await self._bus.publish(change())
            for session in list(self._relay.sessions):
                with anyio.move_on_after(_NOTIFY_SECONDS), suppress(*GONE):
                    await session.send_tool_list_changed()
                    await session.send_prompt_list_changed()
                    await session.send_resource_list_changed()
