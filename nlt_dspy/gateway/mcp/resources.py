"""The servers' prompts and resources, joined for the client."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.shared.uri_template import UriTemplate

from nlt_dspy.gateway.mcp.relay import Relay
from nlt_dspy.tools.mcp import public_names
from nlt_dspy.tools.mcp_connection import Connection, ServerDownError


class PromptsAndResources:
    def __init__(self, connections: Callable[[], Awaitable[Sequence[Connection]]], relay: Relay) -> None:
        self._connections, self._relay = connections, relay

    async def list_prompts(self, context: Any, params: Any) -> Any:
        prompts = (await self._prompts()).items()
        shown = [prompt.model_copy(update={"name": name}) for name, (server, prompt) in prompts if server.client]
        return types.ListPromptsResult(prompts=shown)

    async def get_prompt(self, context: Any, params: Any) -> Any:
        server, prompt = await self._prompt(params.name)
        return await self._first_answer(context, [server], "get_prompt", prompt.name, params.arguments)

    async def list_resources(self, context: Any, params: Any) -> Any:
        return types.ListResourcesResult(resources=await self._joined("resources"))

    async def list_resource_templates(self, context: Any, params: Any) -> Any:
        return types.ListResourceTemplatesResult(resource_templates=await self._joined("resource_templates"))

    async def read_resource(self, context: Any, params: Any) -> Any:
        return await self._first_answer(context, await self._holders(params.uri), "read_resource", params.uri)

    async def complete(self, context: Any, params: Any) -> Any:
        if (reference := params.ref).type == "ref/prompt":
            connection, prompt = await self._prompt(reference.name)
            reference = reference.model_copy(update={"name": prompt.name})
        else:
            connection = (await self._holders(reference.uri))[0]
        if not (connection.client and connection.client.server_capabilities.completions):
            return types.CompleteResult(completion=types.Completion(values=[]))
        argument, given = params.argument.model_dump(), params.context and params.context.arguments
        return await self._first_answer(context, [connection], "complete", reference, argument, given)

    async def _joined(self, kind: str) -> list[Any]:
        return [item for server in await self._connections() if server.client for item in server.lists[kind]]

    async def _prompts(self) -> dict[str, tuple[Connection, Any]]:
        listed = [(server, prompt) for server in await self._connections() for prompt in server.lists["prompts"]]
        return dict(zip(public_names([(server.name, prompt.name) for server, prompt in listed]), listed, strict=True))

    async def _prompt(self, name: str) -> tuple[Connection, Any]:
        if found := (await self._prompts()).get(name):
            return found
        raise MCPError(types.INVALID_PARAMS, f"There is no prompt {name[:200]!r}.")

    async def _holders(self, uri: str) -> list[Connection]:
        """A URI stays as it is, since results link to it. One that no list holds may be any server's."""
        connections = await self._connections()
        holders = [server for server in connections if any(item.uri == uri for item in server.lists["resources"])]
        holders = holders or [server for server in connections if _has_template_for(uri, server)]
        holders = holders or [s for s in connections if s.client and s.client.server_capabilities.resources]
        if not holders:
            raise MCPError(types.INVALID_PARAMS, f"No server has the resource {uri[:200]!r}.")
        return holders

    async def _first_answer(self, context: Any, servers: Sequence[Connection], method: str, *arguments: Any) -> Any:
        errors = []
        for server in servers:
            try:
                return await self._relay.request(context, server, method, *arguments)
            except MCPError as error:
                errors.append(error)
            except ServerDownError as error:  # Another server's resource of the same name would be a wrong answer.
                raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        raise errors[0]


def _has_template_for(uri: str, server: Connection) -> bool:
    for item in server.lists["resource_templates"]:
        with suppress(ValueError):
            if uri == item.uri_template or UriTemplate.parse(item.uri_template).match(uri) is not None:
                return True
    return False
