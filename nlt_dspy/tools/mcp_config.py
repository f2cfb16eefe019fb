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
from functools import cached_property, partial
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

_LEAVING_OUT = ("disabledTools", "excludeTools", "disabledMcpServers", "excluded")
_SERVER_LISTS = ("disabledMcpServers", "excluded", "allowed")  # Claude Code and Gemini CLI keep these beside them.
_TOOL_LISTS = ("disabledTools", "excludeTools", "includeTools", "enabledTools", "tools", "pinnedTools")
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
    headers: dict[str, _Trimmed] = Field(default={}, repr=False)
    oauth: OAuthClient = OAuthClient()
    transport: str = ""  # "http" or "sse". Without one, a URL is tried with both.
    timeout: float = Field(default=limits.SILENCE_SECONDS, gt=0)
    tool_lists: dict[str, list[str]] = Field(default={})  # By key, such as disabledTools. A name may have a `*`.
    variables: dict[str, str] = Field(default={}, repr=False)  # Those that were filled in.
    problem: str = ""

    def pins(self, tool: str) -> bool:
        return any(_fits(tool, pattern) for pattern in self.tool_lists.get("pinnedTools", ()))

    @cached_property
    def secrets(self) -> Secrets:
        settings = [*self.env.items(), *self.headers.items(), ("secret", self.oauth.client_secret)]
        return Secrets(secrets_in(self.url, self.args, settings, self.variables))


def switched_on(names: Collection[str], lists: Mapping[str, list[str]]) -> tuple[set[str], list[str]]:
    """The servers or tools that these lists leave on, and a sentence for each listed name that fits none."""
    kept, notes = set(names), []
    for key, patterns in lists.items():
        named = set()
        for pattern in patterns:
            if not (fitting := [name for name in names if _fits(name, pattern)]):
                advice = suggest(pattern, names)
                if key in _LEAVING_OUT and (fitting := _alike(pattern, names)):
                    advice = f"Until that is mended, these are left out: {', '.join(fitting)}."
                notes.append(f"{key} has {pattern!r}, but there is none of that name. {advice}".strip())
            named.update(fitting)
        if key != "pinnedTools":
            kept = kept - named if key in _LEAVING_OUT else kept & named
    return kept, notes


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
    return bool(_entries(_parts(path)))


def read_servers(path: Path) -> list[ServerConfig]:
    """The servers that are switched on, from a file of Claude, Cursor, VS Code, Codex or the like."""
    entries = _entries(parts := _parts(path))
    kept = set(entries)
    for key, names in ((key, part[key]) for part in parts for key in _SERVER_LISTS if key in part):
        if not isinstance(names, list):
            raise InputError(f"{path}: {key} must be a list of servers' names.")
        left_on, notes = switched_on(entries, {key: list(map(str, names))})
        kept &= left_on
        for note in notes:
            warnings.warn(f"{path}: {note}", stacklevel=2)
    servers = [server for name, entry in entries.items() if name in kept and (server := _server(name, entry, path))]
    if not servers:
        form = '{"mcpServers": {"NAME": {"command": "...", "args": []}}}'
        raise InputError(f"{path}: it lists no server that is switched on. Write {form}.")
    return servers


def _parts(path: Path) -> list[dict[str, Any]]:
    """VS Code's settings hold servers under `mcp`, and Claude Code's hold further ones for each project."""
    is_toml = path.suffix.lower() == ".toml"
    try:
        data = tomllib.loads(read_text(path, _CONFIG_BYTES)) if is_toml else read_json(path, _CONFIG_BYTES)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML ({error}). Correct it there.") from None
    if not isinstance(data, dict):
        return []
    project = data["projects"].get(str(Path.cwd())) if isinstance(data.get("projects"), dict) else None
    return [part for part in (data, data.get("mcp"), project) if isinstance(part, dict)]


def _entries(parts: list[dict[str, Any]]) -> dict[str, Any]:
    tables = [value for part in parts for key, value in part.items() if name_key(key) in ("mcpservers", "servers")]
    return {name: entry for table in tables if isinstance(table, dict) for name, entry in table.items()}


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
    timeout = settings.tool_timeout_sec or settings.timeout / (1000 if settings.timeout >= _MILLISECONDS_FROM else 1)
    lists = {key: given[key] for key in _TOOL_LISTS if key in given and not _only_says_when_to_ask(given[key])}
    address = {key: given[key] for key in _ADDRESS if key in given}
    if not isinstance(address.get("oauth"), Mapping):  # Some clients switch it on or off there.
        address["oauth"] = {"scopes": given.get("scopes")}  # Codex has them beside the url.
    address = _with_variables(address, settings, path)
    server = ServerConfig(
        name=name, file=str(path), transport=_TRANSPORTS[kind], timeout=timeout, tool_lists=lists, **address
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


def _with_variables(address: dict[str, Any], entry: _Entry, path: Path) -> dict[str, Any]:
    """With its `env` and `headers`, and each `${NAME}` filled in. Codex names variables, and skips those not set."""
    folder, used = path.resolve().parent, dict[str, str]()
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    values = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name}
    values |= {"userHome": str(Path.home()), "pathSeparator": os.sep, "/": os.sep, **os.environ}

    def value_of(variable: re.Match[str]) -> str:
        kind, name, default = variable.groups()
        if kind == "input":  # VS Code would ask its user, and here nobody can be asked.
            name = re.sub(r"\W", "_", name).upper()
        if name not in values and default is None:
            raise InputError(f"it needs the environment variable {name}, which is not set")
        used[name] = values.get(name) or default or ""
        return used[name]

    expand = partial(_VARIABLE.sub, value_of)
    env = _read_env(workspace / Path(expand(entry.env_file)).expanduser()) if entry.env_file else {}
    values |= env
    env |= {name: os.environ[name] for name in entry.env_vars if name in os.environ}
    for name, value in entry.env.items():
        if value is not None:
            env[name] = expand(value if isinstance(value, str) else json.dumps(value, default=str))
    headers = entry.http_headers | entry.headers
    headers |= {key: f"${{{name}}}" for key, name in entry.env_http_headers.items() if os.environ.get(name)}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer ${{{entry.bearer_token_env_var}}}"
    values |= env  # The rest of the entry may use these too.
    return with_texts(address | {"headers": headers}, expand) | {"env": env, "variables": used}


def _read_env(path: Path) -> dict[str, str]:
    require("mcp")
    from dotenv import dotenv_values

    return {name: value for name, value in dotenv_values(stream=StringIO(read_text(path))).items() if value is not None}
