"""The file in which an MCP client lists its servers."""

import json
import os
import re
import shlex
import tomllib
import warnings
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from io import StringIO
from os.path import expanduser, realpath
from pathlib import Path
from shutil import which
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from nlt_dspy import limits
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.extras import require
from nlt_dspy.files import read_json, read_text
from nlt_dspy.redaction import with_texts
from nlt_dspy.tools.mcp_secrets import Secrets, secrets_in
from nlt_dspy.tools.tool import NameIndex, name_key

_CONFIG_BYTES = 50_000_000
_LISTS_SERVERS = re.compile(r"""\b(mcp_?servers|servers)["']?\s*:\s*\{|\bmcp_servers\b""", re.I)
_VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w./-]+)(?::-([^}]*))?\}")
_TRANSPORTS = {"": "", "stdio": "", "local": "", "remote": "", "sse": "sse", "http": "http", "streamablehttp": "http"}
_MILLISECONDS_FROM = 1000  # Some clients give `timeout` in seconds, and others in milliseconds.
_ALIKE = 0.75  # As difflib counts it: one or two slips in a name.

_LEAVING_OUT = ("disabledTools", "excludeTools")
_KEEPING_ONLY = ("includeTools", "enabledTools", "tools")
_TOOL_LISTS = (*_LEAVING_OUT, *_KEEPING_ONLY, "pinnedTools")
_SWITCHES = ("disabled", "enabled", *_TOOL_LISTS)
_ADDRESS = ("command", "args", "cwd", "url", "serverUrl", "httpUrl", "oauth")
# These only tell a client how to show a server, how to schedule it, or when to ask its user.
_CLIENTS_OWN = (
    *("autoApprove", "alwaysAllow", "description", "name", "trust", "gallery", "version", "dev", "source", "required"),
    *("startup_timeout_sec", "startup_timeout_ms", "default_tools_approval_mode", "supports_parallel_tool_calls"),
    *("alwaysLoad", "watchPaths"),
)
_Trimmed = Annotated[str, StringConstraints(strip_whitespace=True)]


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, defer_build=True, alias_generator=to_camel, populate_by_name=True
    )


class _Entry(_Model):
    """Those keys of an entry that are used up in reading it."""

    disabled: bool = False
    enabled: bool = True
    type: str = ""
    transport: str = ""
    timeout: float = limits.SILENCE_SECONDS
    env: dict[str, Any] = Field(default={})
    env_file: str = ""
    headers: dict[str, str] = Field(default={})
    http_headers: dict[str, str] = Field(default={})
    env_vars: list[str] = Field(default=[])
    env_http_headers: dict[str, str] = Field(default={})
    bearer_token_env_var: str = ""
    tool_timeout_sec: float = 0


_KEYS = ("scopes", *_ADDRESS, *_TOOL_LISTS, *map(to_camel, _Entry.__annotations__))


class _ServerLists(_Model):
    """Claude Code and Gemini CLI also switch servers in lists beside them."""

    excluded: list[str] = Field(default=[], validation_alias="disabledMcpServers")
    allowed: list[str] = Field(default=["*"])

    def allow(self, server: str) -> bool:
        return any(_fits(server, name) for name in self.allowed) and not any(_fits(server, n) for n in self.excluded)


class OAuthClient(_Model):
    """For a server that lets no client register itself."""

    client_id: str = ""
    client_secret: str = Field(default="", repr=False)
    issuer: str = ""
    callback_port: int = Field(default=0, ge=0, le=65535)
    scopes: list[str] | None = None


class ServerConfig(_Model):
    """How to reach one server. With a `problem`, it cannot be started."""

    name: str
    file: str = "FILE"  # The one that lists it, for messages.
    command: _Trimmed = ""
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: str | None = None
    url: _Trimmed = Field(default="", repr=False, validation_alias=AliasChoices("serverUrl", "httpUrl"))
    headers: dict[str, str] = Field(default={}, repr=False)
    oauth: OAuthClient = OAuthClient()
    transport: str = ""  # "http" or "sse". Without one, a URL is tried with both.
    timeout: float = Field(default=limits.SILENCE_SECONDS, gt=0)
    tool_lists: dict[str, list[str]] = Field(default={})  # By key, such as disabledTools. A name may have a `*`.
    variables: dict[str, str] = Field(default={}, repr=False)  # Those that were filled in.
    problem: str = ""

    def offered(self, tools: Collection[str]) -> tuple[set[str], list[str]]:
        """Those of the server's tools that are switched on, and a sentence for each listed name that fits none."""
        kept, notes = set(tools), []
        for key, patterns in self.tool_lists.items():
            named = set()
            for pattern in patterns:
                fitting = [tool for tool in tools if _fits(tool, pattern)]
                if not fitting:
                    advice = suggest(pattern, tools)
                    if key in _LEAVING_OUT and (fitting := _alike(pattern, tools)):
                        advice = f"Until that is mended, these are left out: {', '.join(fitting)}."
                    notes.append(f"{key} has {pattern!r}, which is none of its tools. {advice}".strip())
                named.update(fitting)
            if key in _LEAVING_OUT:
                kept -= named
            elif key in _KEEPING_ONLY:
                kept &= named
        return kept, notes

    def pins(self, tool: str) -> bool:
        return any(_fits(tool, pattern) for pattern in self.tool_lists.get("pinnedTools", ()))

    @cached_property
    def secrets(self) -> Secrets:
        settings = [*self.env.items(), *self.headers.items(), ("secret", self.oauth.client_secret)]
        return Secrets(secrets_in(self.url, self.args, settings, self.variables))


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name.casefold(), pattern.casefold())


def without_secrets(text: str, servers: Iterable[ServerConfig]) -> str:
    for server in servers:
        text = server.secrets.hide(text)
    return text


def lists_servers(path: Path) -> bool:
    """Whether this is a client's list of servers, rather than a file of tools or rows."""
    if not path.is_file() or path.suffix.lower() not in (".json", ".jsonc", ".json5", ".toml"):
        return False
    if path.stat().st_size > _CONFIG_BYTES or not _LISTS_SERVERS.search(read_text(path)):
        return False
    return bool(_entries(_parsed(path)))


def read_servers(path: Path) -> list[ServerConfig]:
    """The servers that are switched on, from a file of Claude, Cursor, VS Code, Codex or the like."""
    data = _parsed(path)
    try:
        lists = [_ServerLists.model_validate(part) for part in _parts(data)]
    except ValidationError as error:
        raise InputError(f"{path}: {error.errors()[0]['loc'][0]} must be a list of servers' names.") from None
    entries = {name: entry for name, entry in _entries(data).items() if all(part.allow(name) for part in lists)}
    servers = [server for name, entry in entries.items() if (server := _server(name, entry, path))]
    if not servers:
        form = '{"mcpServers": {"NAME": {"command": "...", "args": []}}}'
        raise InputError(f"{path}: it lists no server that is switched on. Write {form}.")
    return servers


def _parsed(path: Path) -> Any:
    if path.suffix.lower() != ".toml":
        return read_json(path, _CONFIG_BYTES)
    try:
        return tomllib.loads(read_text(path, _CONFIG_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML ({error}). Correct it there.") from None


def _parts(data: Any) -> list[Mapping[str, Any]]:
    """VS Code's settings hold servers under `mcp`, and Claude Code's hold further ones for each project."""
    if not isinstance(data, Mapping):
        return []
    projects = data["projects"] if isinstance(data.get("projects"), Mapping) else {}
    return [data, *_parts(data.get("mcp")), *_parts(projects.get(str(Path.cwd())))]


def _entries(data: Any) -> dict[str, Any]:
    listed, bare = dict[str, Any](), dict[str, Any]()
    for part in _parts(data):
        for key, value in part.items():
            if isinstance(value, Mapping) and name_key(key) in ("mcpservers", "servers"):
                listed.update(value)
            elif isinstance(value, Mapping) and value.keys() & {"command", "url"}:
                bare[key] = value
    return listed or bare


def _server(name: str, entry: Any, path: Path) -> ServerConfig | None:
    """None if it is switched off, or is the proxy for this very file.

    An entry that is not understood keeps its server off. The problem shows no value, which may be secret.
    """
    try:
        return _read_entry(name, entry, path)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part != "tool_lists")
        fault = f"its key {key!r} is wrong ({first['msg']})"
    except (InputError, ValueError) as error:
        fault = str(error).rstrip(".")
    return ServerConfig(name=name, problem=f"it stays off, since {fault}")


def _read_entry(name: str, entry: Any, path: Path) -> ServerConfig | None:
    if not isinstance(entry, Mapping):
        raise InputError('its entry is not {"command": ...} or {"url": ...}')
    known = NameIndex([*_KEYS, *_CLIENTS_OWN])
    given = {known.get(key) or key: value for key, value in entry.items() if value is not None}
    settings = _Entry.model_validate(given)
    if settings.disabled or not settings.enabled:
        return None
    _check_keys(entry, known, f"{path}, server {name!r}")
    if (kind := name_key(settings.type or settings.transport)) not in _TRANSPORTS:
        raise InputError(f"its type {kind!r} is none of stdio, http and sse")
    timeout = settings.timeout / 1000 if settings.timeout >= _MILLISECONDS_FROM else settings.timeout
    lists = {key: given[key] for key in _TOOL_LISTS if key in given and not _only_says_when_to_ask(given[key])}
    address = {key: given[key] for key in _ADDRESS if key in given}
    if not isinstance(address.get("oauth"), Mapping):  # Some clients switch it on or off there.
        address["oauth"] = {"scopes": given.get("scopes")}  # Codex has them beside the url.
    variables = _Variables(path)
    server = ServerConfig(
        name=name,
        file=str(path),
        transport=_TRANSPORTS[kind],
        timeout=settings.tool_timeout_sec or timeout,
        tool_lists=lists,
        env=variables.define(settings),
        headers=variables.headers(settings),
        **with_texts(address, variables.expand),
        variables=variables.used,
    )
    if bool(server.command) == bool(server.url):
        raise InputError('it needs either a "command" or a "url"')
    if " " in server.command and not server.args and not which(expanduser(server.command)):  # noqa: PTH111
        command, *args = shlex.split(server.command, posix=os.name == "posix")  # Cursor takes a whole line.
        server = server.model_copy(update={"command": command, "args": args})
    is_proxy = "mcp" in server.args and realpath(path) in (realpath(expanduser(arg)) for arg in server.args)  # noqa: PTH111
    return None if is_proxy else server


def _check_keys(entry: Mapping[str, Any], known: NameIndex, where: str) -> None:
    """A key that may be meant to switch something off keeps the server off. Any other gets a warning."""
    for key, value in entry.items():
        if list(map(name_key, entry)).count(name_key(key)) > 1:
            raise InputError(f"it has the key {key!r} in two spellings. Keep one")
        if known.get(key):
            continue
        advice = suggest(key, _KEYS)
        if isinstance(value, bool | list) or _alike(key, _SWITCHES) or name_key(key).endswith("tools"):
            raise InputError(f"its key {key!r} is not understood. {advice or 'Remove it'}")
        warnings.warn(f"{where}: the key {key!r} is not used. {advice}".strip(), stacklevel=2)


def _alike(name: str, known: Collection[str]) -> list[str]:
    return [other for other in known if get_close_matches(name_key(name), [name_key(other)], cutoff=_ALIKE)]


def _only_says_when_to_ask(tools: Any) -> bool:
    """Codex keeps such settings by tool, where other clients list names."""
    return isinstance(tools, Mapping) and all(
        isinstance(settings, Mapping) and settings.keys() == {"approval_mode"} for settings in tools.values()
    )


class _Variables:
    """What `${NAME}` stands for in one entry. Codex names variables instead, and passes over those that are not set."""

    def __init__(self, path: Path) -> None:
        folder = path.resolve().parent
        self._workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self._values = {"workspaceFolder": str(self._workspace), "workspaceFolderBasename": self._workspace.name}
        self._values |= {"userHome": str(Path.home()), "pathSeparator": os.sep, "/": os.sep, **os.environ}
        self.used: dict[str, str] = {}

    def expand(self, text: str) -> str:
        return _VARIABLE.sub(lambda match: self._value(*match.groups()), text)

    def define(self, entry: _Entry) -> dict[str, str]:
        """The server's environment, which the rest of its entry may use too."""
        env = _read_env(self._workspace / Path(self.expand(entry.env_file)).expanduser()) if entry.env_file else {}
        self._values |= env
        env |= {name: os.environ[name] for name in entry.env_vars if name in os.environ}
        for name, value in entry.env.items():
            if value is not None:
                env[name] = self.expand(value if isinstance(value, str) else json.dumps(value, default=str))
        self._values |= env
        return env

    def headers(self, entry: _Entry) -> dict[str, str]:
        found = {key: self.expand(value) for key, value in (entry.http_headers | entry.headers).items()}
        found |= {key: self._value("env", name) for key, name in entry.env_http_headers.items() if os.environ.get(name)}
        if entry.bearer_token_env_var:
            found["Authorization"] = f"Bearer {self._value('env', entry.bearer_token_env_var)}"
        return {key: value.strip() for key, value in found.items()}

    def _value(self, kind: str | None, name: str, default: str | None = None) -> str:
        if kind == "input":  # VS Code would ask its user, and here nobody can be asked.
            name = re.sub(r"\W", "_", name).upper()
        if name not in self._values and default is None:
            raise InputError(f"it needs the environment variable {name}, which is not set")
        self.used[name] = self._values.get(name) or default or ""
        return self.used[name]


def _read_env(path: Path) -> dict[str, str]:
    require("mcp")
    from dotenv import dotenv_values

    values = dotenv_values(stream=StringIO(read_text(path)))
    return {name: value for name, value in values.items() if value is not None}
