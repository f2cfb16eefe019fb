"""The file in which an MCP client lists its servers."""

import os
import re
import shlex
import tomllib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from nlt_dspy import limits
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.extras import require
from nlt_dspy.files import read_json, read_text
from nlt_dspy.tools.mcp_secrets import Secrets, secrets_in
from nlt_dspy.tools.tool import name_key

_CONFIG_BYTES = 50_000_000
_LISTS_SERVERS = re.compile(r"""\b(mcp_?servers|servers)["']?\s*:\s*\{|\bmcp_servers\b""", re.I)
_VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w./-]+)(?::-([^}]*))?\}")
_TRANSPORTS = {"": "", "stdio": "", "local": "", "remote": "", "sse": "sse", "http": "http", "streamablehttp": "http"}
_MILLISECONDS_FROM = 1000  # Some clients give `timeout` in seconds, and others in milliseconds.
_ALIKE = 0.75  # As difflib counts it: one or two slips in a name.

_LEAVING_OUT = ("disabledTools", "excludeTools")
_KEEPING_ONLY = ("includeTools", "enabledTools", "tools")
_SWITCHES = ("disabled", "enabled", *_LEAVING_OUT, *_KEEPING_ONLY)
_KEYS = (
    *("command", "args", "env", "envFile", "cwd", "url", "serverUrl", "httpUrl", "headers", "type", "transport"),
    *("timeout", "pinnedTools", "oauth", *_SWITCHES),
    *("http_headers", "env_http_headers", "bearer_token_env_var", "env_vars", "tool_timeout_sec"),  # Codex's.
)
# These only tell a client how to show a server, how long to wait for its start, or when to ask its user.
_CLIENTS_OWN = (
    *("autoApprove", "alwaysAllow", "description", "name", "trust", "gallery", "version", "dev", "source", "required"),
    *("startup_timeout_sec", "startup_timeout_ms", "default_tools_approval_mode"),
)


class OAuthClient(BaseModel):
    """For a server that lets no client register itself."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    client_id: str = Field(default="", validation_alias="clientid")
    client_secret: str = Field(default="", repr=False, validation_alias="clientsecret")
    issuer: str = ""
    callback_port: int = Field(default=0, ge=0, le=65535, validation_alias="callbackport")
    scopes: list[str] | None = None


class ServerConfig(BaseModel):
    """How to reach one server. With a `problem`, it cannot be started."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    name: str
    file: str = "FILE"  # The one that lists it, for messages.
    command: str = ""
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: str | None = None
    url: str = Field(default="", repr=False, validation_alias=AliasChoices("url", "serverurl", "httpurl"))
    headers: dict[str, str] = Field(default={}, repr=False, validation_alias=AliasChoices("headers", "httpheaders"))
    oauth: OAuthClient | None = None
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
                fitting = [tool for tool in tools if fnmatchcase(tool, pattern)]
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
        return any(fnmatchcase(tool, pattern) for pattern in self.tool_lists.get("pinnedTools", ()))

    @cached_property
    def secrets(self) -> Secrets:
        settings = [*self.env.items(), *self.headers.items()]
        if self.oauth:
            settings.append(("secret", self.oauth.client_secret))
        return Secrets(secrets_in(self.url, self.args, settings, self.variables))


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
    entries = _entries(_parsed(path))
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


def _entries(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        return {}
    keys = {name_key(key): value for key, value in data.items() if isinstance(value, Mapping)}
    listed = keys.get("mcpservers") or keys.get("servers") or {}
    # VS Code's settings hold servers under `mcp`, and Claude Code's hold further ones for each project.
    nested = _entries(keys.get("mcp")) | _entries(keys.get("projects", {}).get(str(Path.cwd())))
    bare = {name: entry for name, entry in data.items() if isinstance(entry, Mapping) and {"command", "url"} & {*entry}}
    return {**listed, **nested} or bare


def _server(name: str, entry: Any, path: Path) -> ServerConfig | None:
    """None if it is switched off, or is the proxy for this very file. No error shows a value, which may be secret."""
    where = f"{path}, server {name!r}"
    if not isinstance(entry, Mapping):
        raise InputError(f'{where}: expected {{"command": ...}} or {{"url": ...}}.')
    given = _by_key(entry)
    try:
        if _switch(given, "disabled", False) or not _switch(given, "enabled", True):
            return None
        _check_keys(entry, where)
    except InputError as error:
        return ServerConfig(name=name, problem=str(error))
    kind = name_key(str(given.get("type") or given.get("transport", "")))
    try:
        fields = _fields(given) | {"name": name, "file": str(path), "transport": _TRANSPORTS.get(kind, "")}
        server = ServerConfig.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part != "tool_lists")
        raise InputError(f"{where}, {key}: {first['msg']}. Correct it.") from None
    if server.timeout >= _MILLISECONDS_FROM and "tooltimeoutsec" not in given:
        server = server.model_copy(update={"timeout": server.timeout / 1000})
    if bool(server.command) == bool(server.url):
        raise InputError(f'{where}: give either a "command" or a "url".')
    try:
        if kind not in _TRANSPORTS:
            raise InputError(f"its type {kind!r} is none of stdio, http and sse")
        server = _filled_in(_with_codex_variables(server, given), given.get("envfile"), path)
    except InputError as error:
        return server.model_copy(update={"problem": str(error)})
    is_proxy = "mcp" in server.args and str(path.resolve()) in map(_resolved, server.args)
    return None if is_proxy else server


def _by_key(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name_key(key): value for key, value in entry.items() if value is not None}


def _switch(given: Mapping[str, Any], key: str, default: bool) -> bool:
    try:
        return TypeAdapter(bool).validate_python(given.get(key, default))
    except ValidationError:
        raise InputError(f"it stays off until its {key!r} is true or false") from None


def _check_keys(entry: Mapping[str, Any], where: str) -> None:
    """A key that may be meant to switch something off keeps the server off. Any other gets a warning."""
    known = set(map(name_key, [*_KEYS, *_CLIENTS_OWN]))
    keys = Counter(map(name_key, entry))
    for key in entry:
        if keys[name_key(key)] > 1:
            raise InputError(f"it stays off, since it has the key {key!r} in two spellings. Keep one")
        if name_key(key) in known:
            continue
        advice = suggest(key, _KEYS)
        if _alike(key, _SWITCHES) or name_key(key).endswith("tools"):
            raise InputError(f"it stays off, since its key {key!r} is not understood. {advice or 'Remove it'}")
        warnings.warn(f"{where}: the key {key!r} is not used. {advice}".strip(), stacklevel=2)


def _alike(name: str, known: Collection[str]) -> list[str]:
    near = get_close_matches(name_key(name), list(map(name_key, known)), cutoff=_ALIKE)
    return [other for other in known if name_key(other) in near]


def _fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """The entry in the form that ServerConfig reads."""
    fields = {key: given[key] for key in map(name_key, _KEYS) if key in given}
    lists = {
        key: given[name_key(key)] for key in (*_LEAVING_OUT, *_KEEPING_ONLY, "pinnedTools") if name_key(key) in given
    }
    if isinstance(by_tool := lists.get("tools"), Mapping) and all(map(_only_says_when_to_ask, by_tool.values())):
        del lists["tools"]
    if isinstance(env := given.get("env"), Mapping):
        env = {name: value for name, value in env.items() if value is not None}
        fields["env"] = {name: str(value).lower() if isinstance(value, bool) else value for name, value in env.items()}
    if isinstance(given.get("oauth"), Mapping):
        fields["oauth"] = _by_key(given["oauth"])
    else:  # Some clients switch it on or off there.
        fields.pop("oauth", None)
    if "tooltimeoutsec" in given:
        fields["timeout"] = given["tooltimeoutsec"]
    return fields | {"tool_lists": lists}


def _only_says_when_to_ask(settings: Any) -> bool:
    """Codex keeps such settings under `tools`, where other clients list names."""
    return isinstance(settings, Mapping) and not settings.keys() & _SWITCHES


def _with_codex_variables(server: ServerConfig, given: Mapping[str, Any]) -> ServerConfig:
    """Codex names variables where other clients write ${NAME}, and passes over those that are not set."""
    try:
        names = TypeAdapter(list[str]).validate_python(given.get("envvars", []))
        by_header = TypeAdapter(dict[str, str]).validate_python(given.get("envhttpheaders", {}))
    except ValidationError:
        raise InputError("its env_vars and env_http_headers must hold the names of variables") from None
    env = {name: f"${{{name}}}" for name in names if name in os.environ}
    headers = {header: f"${{{name}}}" for header, name in by_header.items() if os.environ.get(name)}
    if token := given.get("bearertokenenvvar"):
        headers["Authorization"] = f"Bearer ${{{token}}}"
    return server.model_copy(update={"env": env | server.env, "headers": server.headers | headers})


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path.replace("\0", "")))  # noqa: PTH111  Path raises on "~nobody".


def _filled_in(server: ServerConfig, env_file: Any, path: Path) -> ServerConfig:
    folder = path.resolve().parent
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    variables = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name, "/": os.sep}
    variables |= {"userHome": str(Path.home()), "pathSeparator": os.sep, **os.environ}
    used: dict[str, str] = {}

    def value_of(match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind == "input":  # VS Code would ask its user, and here nobody can be asked.
            name = re.sub(r"\W", "_", name).upper()
        if name not in variables and default is None:
            raise InputError(f"it needs the environment variable {name}, which is not set")
        used[name] = variables.get(name) or default or ""
        return used[name]

    def expand(text: str) -> str:
        return _VARIABLE.sub(value_of, text)

    env = _read_env(workspace / Path(expand(str(env_file))).expanduser()) if env_file else {}
    variables |= env
    env |= {key: expand(value) for key, value in server.env.items()}
    variables |= env
    command, args = expand(server.command).strip(), [expand(arg) for arg in server.args]
    if " " in command and not args and not os.path.exists(_resolved(command)):  # noqa: PTH110  Cursor takes a whole line.
        command, *args = _split(command)
    filled: dict[str, Any] = {
        "command": _resolved(command) if command.startswith("~") else command,
        "args": args,
        "env": env,
        "cwd": server.cwd and _resolved(expand(server.cwd)),
        "url": expand(server.url).strip(),
        "headers": {key: expand(value).strip() for key, value in server.headers.items()},
        "variables": used,
    }
    if oauth := server.oauth:
        client = {"client_id": expand(oauth.client_id), "client_secret": expand(oauth.client_secret)}
        filled["oauth"] = oauth.model_copy(update=client)
    return server.model_copy(update=filled)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command, posix=os.name == "posix") or [command]
    except ValueError:
        raise InputError("its command has a quote that is not closed") from None


def _read_env(path: Path) -> dict[str, str]:
    require("mcp")
    from dotenv import dotenv_values

    values = dotenv_values(stream=StringIO(read_text(path)))
    return {name: value for name, value in values.items() if value is not None}
