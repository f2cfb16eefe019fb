"""Tools from live MCP servers."""

import json
import re
import shlex
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nlt_dspy import limits
from nlt_dspy.errors import InputError, ToolError
from nlt_dspy.extras import require
from nlt_dspy.tools.mcp_config import ServerConfig, read_servers
from nlt_dspy.tools.tool import Tool

PROXY_TOOLS = ("find_tools", "call_tool", "call_read_only_tool")
_SCHEMA_RULES = ("type", "enum", "const", "pattern", "format", "required", "$ref", "$schema")


@contextmanager
def mcp_tools(
    server: str | Sequence[str],
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = limits.SILENCE_SECONDS,
) -> Iterator[list[Tool]]:
    """Connect to a server, given as a command (stdio) or a URL. Its tools can be called inside the block.

    `env` is added to a command's environment, and `headers` are sent to a URL. A call fails after `timeout` seconds
    with neither a result nor progress.
    """
    if not timeout > 0:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout}.")
    config = _config(server, {"env": dict(env or {}), "headers": dict(headers or {}), "timeout": timeout})
    with _connected([config]) as (portal, (connection,)):
        if connection.problem:
            raise InputError(f"MCP server {config.name!r}: {connection.problem}. Check that it starts and speaks MCP.")
        yield [
            as_tool(item, item.name, config).but(server="", function=partial(_call, portal, connection, item.name))
            for item in connection.lists["tools"]
        ]


def tools_of_servers(path: Path) -> list[Tool]:
    """The tools of all the servers in an `mcpServers` file, under the names that `nlt mcp` gives them.

    A server that does not start is an error, since a list without its tools would pass for a whole one.
    """
    with _connected(read_servers(path)) as (_, connections):
        if down := [f"{server.name!r}: {server.problem}" for server in connections if server.problem]:
            raise InputError(
                f'{path}: no tools came from {"; nor from ".join(down)}. Mend it, or add "disabled": true.'
            )
        listed = [(server.config, item) for server in connections for item in server.lists["tools"]]
    names = public_names([(config.name, item.name) for config, item in listed], PROXY_TOOLS)
    return [as_tool(item, name, config) for name, (config, item) in zip(names, listed, strict=True)]


def public_names(listed: Sequence[tuple[str, str]], reserved: Collection[str] = ()) -> list[str]:
    """For each server's name and its own name for a thing: that name or, where it is shared, both joined."""
    counts = Counter([*reserved, *(name for _, name in listed)])
    names, taken = [], {name for name, count in counts.items() if count == 1}
    for server, name in listed:
        if counts[name] > 1:
            name = with_server(server, name)
            while name in taken:
                name += "_"
            taken.add(name)
        names.append(name)
    return names


def with_server(server: str, name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", server) + f"__{name}"


def as_tool(item: Any, name: str, config: ServerConfig) -> Tool:
    """One tool's broken schema must not cost a server its tools, so that tool takes any arguments."""
    read_only = bool(item.annotations and item.annotations.read_only_hint)
    description = config.secrets.hide(item.description or item.title or "")
    fields = {"name": name, "description": description, "read_only": read_only, "server": config.name}
    parameters = config.secrets.hide(item.input_schema, _SCHEMA_RULES)  # A server may give its key as a default.
    try:
        return Tool.parse(fields | {"parameters": parameters}, f"MCP server {config.name!r}")
    except InputError as error:
        warnings.warn(config.secrets.hide(f"{error} Its arguments are left for the server to check."), stacklevel=2)
    return Tool.parse(fields | {"parameters": {"type": "object", "additionalProperties": True}}, f"MCP tool {name!r}")


def _config(server: str | Sequence[str], settings: dict[str, Any]) -> ServerConfig:
    """It is named without its arguments or its path, which may hold a key."""
    try:
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            return ServerConfig(name=urlsplit(server).netloc.rpartition("@")[2], url=server, **settings)
        command, *args = shlex.split(server) if isinstance(server, str) else map(str, server)
        return ServerConfig(name=Path(command).name, command=command, args=args, **settings)
    except ValueError:
        raise InputError("Give the command or URL of a server that speaks MCP, with env and headers as text.") from None


@contextmanager
def _connected(configs: Sequence[ServerConfig]) -> Iterator[tuple[Any, list[Any]]]:
    require("mcp")
    from anyio.from_thread import start_blocking_portal

    from nlt_dspy.tools.mcp_connection import Connection

    # The sessions live on a loop of their own, so that tools work from any thread or loop.
    with start_blocking_portal() as portal, ExitStack() as stack:
        connections = [portal.call(Connection, config) for config in configs]
        for connection in connections:
            stack.callback(portal.start_task_soon(connection.run).cancel)
        for connection in connections:
            portal.call(connection.tried.wait)
        yield portal, connections


def _call(portal: Any, connection: Any, name: str, /, **arguments: Any) -> Any:
    result = portal.call(connection.request, "call_tool", name, arguments)
    text, data = "\n".join(map(_text, result.content)), result.structured_content
    if result.is_error:
        raise ToolError(connection.config.secrets.hide(str(text or data)))
    if data is None or _repeats(text, data):
        return text or None
    return f"{text}\n{json.dumps(data, ensure_ascii=False)}" if text else data


def _text(part: Any) -> str:
    part = getattr(part, "resource", part)
    return part.text if hasattr(part, "text") else f"[{getattr(part, 'uri', None) or part.type}]"


def _repeats(text: str, data: Any) -> bool:
    """Whether the text is the very same data. SDKs wrap a result that is no object as {"result": ...}."""
    forms = [text] if text else []
    with suppress(ValueError, RecursionError):
        forms.append(json.loads(text))
    return any(data in (form, {"result": form}) for form in forms)
