"""What differs between a task's tools and their sources."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lab.syncing.origins import SYNCED_KEYS, Origin
from nlt_dspy.program.task import Task
from nlt_dspy.settings import digest
from nlt_dspy.tools.mcp import with_server
from nlt_dspy.tools.tool import Tool, match_names, match_tools, name_key

_WORD = re.compile(r"\w+")
# Set by hand. `add_user` and `remove_user` may share most of their words, so only near copies count as a rename.
_SAME_WORDS = 0.8
_FEWEST_WORDS = 2  # One shared word is chance.


class Listing(NamedTuple):
    """One source's tools."""

    label: str
    tools: list[Tool]


@dataclass
class Changes:
    """Tools that the task has are keyed by the names that it gives them now."""

    added: list[Tool] = field(default_factory=list)
    edited: dict[str, dict[str, Any]] = field(default_factory=dict)  # The new values of some keys.
    removed: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)  # In no named source, with no record of where they came from.
    elsewhere: dict[str, list[str]] = field(default_factory=dict)  # Kept, by the source that was not heard from.
    origins: dict[str, Origin] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.edited or self.removed)

    def applied(self, task: Task) -> Task:
        removed = set(self.removed)
        tools = [tool.but(**self.edited.get(tool.name, {})) for tool in task.tools if tool.name not in removed]
        tools += self.added
        in_use = {name for tool in tools for name in tool.all_names}
        retired = [*task.retired, *(name for gone in self.removed for name in task.by_name[gone].all_names)]
        return Task.parse(dict(task) | {"tools": tools, "retired": [n for n in retired if n not in in_use]}, "nlt sync")


class ToolComparison:
    """`renames` and `retire` are the user's own word, and win over any guess."""

    def __init__(
        self, task: Task, origins: Mapping[str, Origin], renames: Mapping[str, str], retire: Collection[str]
    ) -> None:
        for name in (*renames, *retire):
            if name not in task.by_name:
                raise InputError(f"The task has no tool called {name!r}. {suggest(name, task.names)}")
        self._task, self._renames, self._retire = task, renames, set(retire)
        self._origins = {tool.name: origins[name] for tool in task.tools for name in tool.all_names if name in origins}

    def changes(self, listings: Sequence[Listing], seen_in_rows: Sequence[Tool]) -> Changes:
        self._check_orders({tool.name for listing in listings for tool in listing.tools})
        changes, labels = Changes(), {listing.label for listing in listings}
        free = {tool.name: tool for tool in self._task.tools if tool.name not in self._retire}
        heard: dict[str, set[str]] = {}  # For each source that was read, the servers in it that listed tools.
        fresh = {tool.name: (tool, label) for label, tools in listings for tool in tools}
        paired: list[tuple[str, Tool, str]] = []

        def pair(listing: Listing, sources: set[str]) -> None:
            listed = [tool for tool in listing.tools if tool.name in fresh]
            for new, old in self._same_tools(listed, list(free.values()), sources).items():
                paired.append((free.pop(old).name, *fresh.pop(new)))

        for listing in listings:
            sources = self._stands_for(listing, list(free.values()), labels) | {listing.label}
            for source in sources if listing.tools else ():
                heard.setdefault(source, set()).update(tool.server for tool in listing.tools)
            pair(listing, sources)
        for listing in listings:  # A tool may have moved from one source to another.
            pair(listing, set(heard))
        lost = [tool for tool in free.values() if tool.name not in self._origins or self._was_heard(tool, heard)]
        for new, old in self._likely_renames([tool for tool, _ in fresh.values()], lost).items():
            paired.append((free.pop(old).name, *fresh.pop(new)))
        for name, tool, label in paired:
            self._note_edit(changes, self._task.by_name[name], tool, label)
        self._note_missing(changes, free.values(), heard)
        self._note_added(changes, fresh.values(), seen_in_rows)
        return changes

    def _check_orders(self, listed: set[str]) -> None:
        for old, new in self._renames.items():
            if new not in listed:
                raise InputError(f"--rename {old}={new}: no source lists {new!r}. {suggest(new, listed)}")
        if still_listed := self._retire & listed:
            raise InputError(f"--retire {min(still_listed)}: a source still lists it. Remove it there first.")

    def _likely_renames(self, fresh: Sequence[Tool], lost: Sequence[Tool]) -> dict[str, str]:
        """A tool that the user has described anew is known by what its source said."""
        texts, as_listed = {digest(tool.description): tool.description for tool in fresh if tool.description}, []
        for tool in lost:
            said = self._origins[tool.name].said.get("description", "") if tool.name in self._origins else ""
            as_listed.append(tool.but(description=texts.get(said, tool.description)))
        return _near_copies(fresh, as_listed)

    def _source_of(self, tool: Tool) -> str | None:
        return self._origins[tool.name].source if tool.name in self._origins else None

    def _was_heard(self, tool: Tool, heard: Mapping[str, set[str]]) -> bool:
        """In a file of servers, one that is switched off lists nothing."""
        servers = heard.get(self._source_of(tool) or "")
        return servers is not None and (not tool.server or tool.server in servers)

    def _stands_for(self, listing: Listing, tools: Sequence[Tool], named: set[str]) -> set[str]:
        """A source that is new to the record is an earlier one, moved, if it has most of that one's tools."""
        if any(origin.source == listing.label for origin in self._origins.values()):
            return set()
        others = [tool for tool in tools if self._source_of(tool) not in (None, *named)]
        same = match_tools(listing.tools, others)
        found = set(same.values()) | self._renames.keys()
        fresh, lost = [t for t in listing.tools if t.name not in same], [t for t in others if t.name not in found]
        found |= set(self._likely_renames(fresh, lost).values())
        sizes = Counter(self._origins[tool.name].source for tool in others)
        shared = Counter(self._origins[tool.name].source for tool in others if tool.name in found)
        return {source for source, size in sizes.items() if shared[source] > size / 2}

    def _same_tools(self, listed: Sequence[Tool], free: Sequence[Tool], named: set[str]) -> dict[str, str]:
        """The task's name for each listed tool that it has. Another source's tool must also be described alike."""
        servers = {tool.server for tool in listed} - {""}
        if servers:  # Another server in the same file may have a tool of the same name.
            known = {tool.name for tool in listed}
            free = [t for t in free if t.server in ("", *servers) or t.name in known or t.name in self._renames]
        news, olds = {tool.name for tool in listed}, {tool.name for tool in free}
        same = {new: old for old, new in self._renames.items() if new in news and old in olds}
        listed = [tool for tool in listed if tool.name not in same]
        described = {(tool.name, digest(tool.description)) for tool in listed}
        candidates = [
            tool
            for tool in free
            if tool.name not in self._renames
            and (
                self._source_of(tool) in (None, *named)
                or (tool.name, self._origins[tool.name].said.get("description")) in described
            )
        ]
        return same | match_tools(listed, candidates)

    def _note_edit(self, changes: Changes, tool: Tool, listed: Tool, label: str) -> None:
        """A value stays if the source says what it said last time, or says nothing."""
        origin, before, edits = Origin.of(listed, label), self._origins.get(tool.name), dict[str, Any]()
        # The task may have put a source's name in front, or spell the name its own way.
        is_renamed = tool.name in self._renames or not match_names([listed.name], [tool.name])
        if before and name_key(listed.name) == name_key(tool.name):
            is_renamed |= before.said.get("name") != origin.said["name"]
        if is_renamed and listed.name != tool.name:
            edits = {"name": listed.name, "aliases": tool.renamed(listed.name).aliases}
        for key in SYNCED_KEYS:
            value = getattr(listed, key)
            is_news = before.said.get(key) != origin.said[key] if before else bool(value)
            if is_news and value != getattr(tool, key) and (value or key != "description"):
                edits[key] = value
        if edits:
            changes.edited[tool.name] = edits
        changes.origins[edits.get("name", tool.name)] = origin

    def _note_missing(self, changes: Changes, tools: Collection[Tool], heard: Mapping[str, set[str]]) -> None:
        changes.removed += [name for name in self._task.names if name in self._retire]
        for tool in tools:
            if tool.name not in self._origins:
                changes.unlisted.append(tool.name)
            elif self._was_heard(tool, heard):
                changes.removed.append(tool.name)
            else:
                changes.origins[tool.name] = self._origins[tool.name]
                changes.elsewhere.setdefault(tool.server or self._origins[tool.name].source, []).append(tool.name)

    def _note_added(self, changes: Changes, fresh: Collection[tuple[Tool, str]], seen_in_rows: Sequence[Tool]) -> None:
        taken = {name for tool in self._task.tools if tool.name not in changes.removed for name in tool.all_names}
        for tool, label in fresh:
            origin = Origin.of(tool, label)
            if tool.name in taken:
                tool = tool.but(name=with_server(tool.server or re.split(r"\.| \(", label)[0], tool.name))
            changes.added.append(tool)
            changes.origins[tool.name] = origin
        # An old log still holds former and retired names.
        known = [*self._task.names, *self._task.aliases, *self._task.retired, *changes.origins]
        changes.added += [tool for tool in seen_in_rows if not match_names([tool.name], known)]


def _near_copies(fresh: Sequence[Tool], lost: Sequence[Tool]) -> dict[str, str]:
    """The former name of each new tool that is a near copy of one lost tool, and its only one."""
    words = {tool.name: _words_about(tool) for tool in lost}
    likeness: dict[str, dict[str, float]] = defaultdict(dict)
    for tool in fresh:
        said = _words_about(tool)
        for name, other in words.items():
            shared = len(said & other)
            if shared >= _FEWEST_WORDS and (share := shared / (len(said) + len(other) - shared)) >= _SAME_WORDS:
                likeness[tool.name][name] = share
    pairs = []
    for new, shares in likeness.items():
        alike = [old for old, share in shares.items() if share == 1] or list(shares)
        pairs += [(new, old) for old in alike]
    news, olds = Counter(new for new, _ in pairs), Counter(old for _, old in pairs)
    return {new: old for new, old in pairs if news[new] == olds[old] == 1}


def _words_about(tool: Tool) -> set[str]:
    """Those of its description, less its own name. Many tools take the same arguments, so those say little."""
    return {word.casefold() for word in _WORD.findall(tool.description.replace(tool.name, " "))}
