"""A tool, and a call to one."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from nlt_dspy import limits
from nlt_dspy.settings import Frozen, Texts, digest
from nlt_dspy.tools import schema

Share = Annotated[float, Field(ge=0, le=1)]
_CUTS = ["min_recall", "min_precision", "threshold"]
_SEPARATOR = re.compile(r"(?<=[^_.:/-])[_.:/-]+(?=\w)")
_MCP_SERVER = re.compile(r"mcp_[^_]+")
_SEVERAL_WORDS = re.compile(r"[ _-]|[a-z][A-Z]")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def written_call(name: str, arguments: dict[str, Any]) -> str:
    values = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({values})"


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return "Done." if value is None else value.encode("utf-8", "replace").decode()
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        return str(value)


class Tool(Frozen):
    """Something the assistant can do. `parameters` is a whole JSON Schema; `function` is never saved."""

    name: str
    aliases: Texts = ()  # Its former names.
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    examples: Texts = ()
    min_recall: Share | None = None
    min_precision: Share | None = None
    threshold: Share | None = None
    always: bool = False
    strict: bool | None = None
    read_only: bool = False  # Unless it says so, a tool is taken to change something.
    server: str = ""  # The MCP server that it comes from.
    function: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)

    @field_validator("name")
    @classmethod
    def _usable_name(cls, name: str) -> str:
        name = " ".join(name.split())
        if not name_key(name) or len(name) > limits.NAME_CHARS:
            raise ValueError(f"{name[:40]!r} cannot name a tool. Use 1 to {limits.NAME_CHARS} characters, with a word.")
        return name

    @field_validator("aliases")
    @classmethod
    def _usable_aliases(cls, aliases: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(cls._usable_name, aliases)))

    @field_validator("parameters")
    @classmethod
    def _current_draft(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        if limits.too_deep(parameters):
            raise ValueError(f"they nest deeper than {limits.NESTING} levels. Flatten them.")
        return schema.rewritten(parameters, schema.modernized)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        demands = [key for key in _CUTS if getattr(self, key) is not None]
        if len(demands) > 1:
            raise ValueError(f"{self.name!r} sets {' and '.join(demands)}, which can contradict. Keep one.")
        if 1 in (self.min_recall, self.min_precision):
            raise ValueError(f"{self.name!r}: no number of rows can prove a {demands[0]} of 1. Use 0.99 or less.")
        if self.parameters:
            schema.check_schema(self.parameters, self.name)
        return self

    def filled_from(self, earlier: "Tool") -> Self:
        """What a bare name or a provider's definition leaves unsaid stays as it was."""
        unsaid = [key for key in ("description", "examples", "parameters", "server") if not getattr(self, key)]
        unsaid += [key for key in ("always", "read_only") if key not in self.model_fields_set]
        unsaid += [] if self.model_fields_set & set(_CUTS) else _CUTS
        return self.but(**{key: getattr(earlier, key) for key in unsaid})

    def renamed(self, name: str) -> Self:
        """The name that it had becomes an alias."""
        if name == self.name:
            return self
        return self.but(name=name, aliases=tuple(other for other in self.all_names if other != name))

    @property
    def all_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.name, *self.aliases]))

    @property
    def properties(self) -> dict[str, Any]:
        return schema.fields_in(schema.alternatives(self.parameters, self.parameters))[0]

    @property
    def required(self) -> list[str]:
        parts = schema.alternatives(self.parameters, self.parameters)
        return schema.fields_in([self.parameters] if schema.has_branches(parts) else parts)[1]

    @property
    def defaults(self) -> dict[str, Any]:
        return schema.defaults_of(self.properties, self.parameters)

    def completed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return schema.completed(arguments, self.parameters, self.parameters, bool(self.strict))

    @property
    def wording(self) -> str:
        """A hash of what a model or a screen is told about the tool."""
        return digest([self.name, self.description, self.parameters, self.examples])


@lru_cache(maxsize=16_384)
def name_key(name: str) -> str:
    """The form in which names are compared: letter case, spacing, underscores and markup do not count."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in folded if not (char.isspace() or char in "_-*`"))


def aliases_of(tools: Iterable[Tool]) -> dict[str, str]:
    """The present name for each former one."""
    return {alias: tool.name for tool in tools for alias in tool.aliases if alias != tool.name}


def match_names(given: Iterable[str], known: Sequence[str], aliases: Mapping[str, str] | None = None) -> dict[str, str]:
    """The known name for each given one that has a match. An exact match wins, and none is used twice.

    Either name may bear its server's, as `mcp__shop__order_status` does. Two servers' tools never match.
    A known name that is still free is then matched by its `aliases`.
    """
    aliases = aliases or {}
    # All at once, since a server's prefix shows only in several names.
    matched, free, found = _match(list(given), [*known, *aliases]), set(known), {}
    for name, other in sorted(matched.items(), key=lambda pair: pair[1] not in free):
        if (present := other if other in free else aliases.get(other)) in free:
            found[name] = present
            free.remove(present)
    return found


def tools_meant(names: Iterable[str], tools: Iterable[Tool]) -> dict[str, str]:
    """As `match_names`, for the calls of a conversation, which may know one tool under its old and its new name."""
    present = {name: tool.name for tool in tools for name in tool.all_names}
    return {name: present[known] for name, known in _match(list(dict.fromkeys(names)), list(present)).items()}


def match_tools(given: Sequence[Tool], known: Sequence[Tool]) -> dict[str, str]:
    """As `match_names`, where either side may be the one that was renamed."""
    aliases = aliases_of(known)
    found = match_names([tool.name for tool in given], [tool.name for tool in known], aliases)
    former = {alias: name for alias, name in aliases_of(given).items() if name not in found}
    taken = set(found.values())
    for alias, other in match_names(former, [tool.name for tool in known if tool.name not in taken], aliases).items():
        found.setdefault(former[alias], other)
    return found


def _match(given: list[str], known: Sequence[str]) -> dict[str, str]:
    exact = set(known)
    found = {name: name for name in given if name in exact}
    free = {name_key(name): name for name in reversed(known) if name not in found} if len(found) < len(given) else {}
    found |= {name: free.pop(name_key(name)) for name in given if name not in found and name_key(name) in free}
    if free and (left := list(dict.fromkeys(name for name in given if name not in found))):
        found |= _across_servers(left, list(free.values()))
    return found


def _across_servers(given: list[str], known: list[str]) -> dict[str, str]:
    """A name that could mean two tools matches neither."""
    by_tool = defaultdict(list)
    for name in known:
        for server, tool in _readings(name):
            by_tool[name_key(tool)].append((server, name))
    candidates = [
        (name, other, server or theirs, tool)
        for name in given
        for server, tool in _readings(name)
        for theirs, other in by_tool.get(name_key(tool), ())
        if bool(server) != bool(theirs) or (server and server.key == theirs.key)
    ]
    # `cancel_order` is not `order`. So a plain prefix is a server's only if several names of several words share it.
    shared = Counter(server for _, _, server, tool in candidates if _SEVERAL_WORDS.search(tool))
    pairs = {(name, other): None for name, other, server, _ in candidates if server.is_marked or shared[server] > 1}
    ours, theirs = Counter(name for name, _ in pairs), Counter(other for _, other in pairs)
    return {name: other for name, other in pairs if ours[name] == theirs[other] == 1}


class _Server(NamedTuple):
    key: str
    is_marked: bool  # By "mcp", or by a separator that no plain name has.


@lru_cache(maxsize=16_384)
def _readings(name: str) -> tuple[tuple[Any, str], ...]:
    """Each way to read a name as a server's and a tool's. The first has no server."""
    readings: list[tuple[_Server | None, str]] = [(None, name)]
    for separator in _SEPARATOR.finditer(name[: limits.NAME_CHARS]):
        before, after = name[: separator.start()], name[separator.end() :]
        if after.startswith("mcp_"):  # LibreChat puts the server last.
            before, after = after, before
        key = name_key(before).strip(".:/")
        is_marked = separator.group() not in ("_", "-") or bool(_MCP_SERVER.fullmatch(before))
        readings.append((_Server(key.removeprefix("mcp"), is_marked), after))
    return tuple(readings)


def check_catalog(tools: Sequence[Tool]) -> None:
    if not tools:
        raise ValueError("there are no tools. List at least one.")
    name, count = Counter(tool.name for tool in tools).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name!r} is a duplicate: {count} tools have this name. Rename or remove one.")
    owners = {tool.name: tool.name for tool in tools}
    for tool in tools:
        for alias in tool.aliases:
            if (owner := owners.setdefault(alias, tool.name)) != tool.name:
                raise ValueError(f"{alias!r} would mean both {owner!r} and {tool.name!r}. Take it out of `aliases`.")


class NameIndex:
    """Finds a known name across case and separators. An exact match wins, and then one in another case."""

    def __init__(self, known: Iterable[str]) -> None:
        known = list(known)[::-1]
        self._exact, self._folded = set(known), {name.casefold(): name for name in known}
        self._loose = {name_key(name): name for name in known}

    def get(self, name: str) -> str | None:
        name = name.strip(" *`")
        return name if name in self._exact else self._folded.get(name.casefold()) or self._loose.get(name_key(name))
