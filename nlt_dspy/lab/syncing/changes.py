"""What differs between a task's tools and their sources."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lab.syncing.origins import SYNCED_KEYS, Origin, Origins
from nlt_dspy.program.task import Task
from nlt_dspy.settings import digest
from nlt_dspy.tools.mcp import with_server
from nlt_dspy.tools.tool import Tool, match_names, match_tools, name_key

_WORD = re.compile(r"\w+")
# Set by hand. `add_user` and `remove_user` may share most of their words, so only near copies count as a rename.
_SAME_WORDS = 0.8
_FEWEST_WORDS = 2  # One shared word is chance.
_UNKNOWN = Origin(source="")  # Of a tool that was written by hand.

Listings = Mapping[str, list[Tool]]  # Each source's tools, under its label.


@dataclass
class Changes:
    """Tools that the task has are keyed by the names that it gives them now."""

    added: list[Tool] = field(default_factory=list)
    edited: dict[str, dict[str, Any]] = field(default_factory=dict)  # The new values of some keys.
    removed: list[str] = field(default_factory=list)
    kept: dict[str, list[str]] = field(default_factory=dict)  # By the source that was not heard from, or by "".
    origins: Origins = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.edited or self.removed)

    def applied(self, task: Task) -> Task:
        removed = set(self.removed)
        tools = [tool.but(**self.edited.get(tool.name, {})) for tool in task.tools if tool.name not in removed]
        tools += self.added
        in_use = {name for tool in tools for name in tool.all_names}
        retired = [*task.retired, *(name for gone in self.removed for name in task.by_name[gone].all_names)]
        return Task.parse(dict(task) | {"tools": tools, "retired": [n for n in retired if n not in in_use]}, "nlt sync")


def changes_between(
    task: Task, recorded: Origins, listings: Listings, renames: Mapping[str, str], retire: Collection[str]
) -> Changes:
    """`renames` and `retire` are the user's own word, and win over any guess."""
    fresh = {tool.name: (tool, label) for label, tools in listings.items() for tool in tools}
    _check_orders(task, fresh, renames, retire)
    origins = {tool.name: next(filter(None, map(recorded.get, tool.all_names)), _UNKNOWN) for tool in task.tools}
    for label in sorted(listings.keys() - {origin.source for origin in origins.values()}):
        origins |= _moved_to(label, task, origins, listings, renames)
    changes = Changes(removed=[name for name in task.names if name in retire])
    free = {tool.name: tool for tool in task.tools if tool.name not in retire}
    # In a file of servers, one that is switched off lists nothing.
    heard = {(label, server) for tool, label in fresh.values() for server in (tool.server, "")}

    def pair(former_names: Mapping[str, str]) -> None:
        for new, old in former_names.items():
            listed, label = fresh.pop(new)
            if edits := _edits(free.pop(old), origins[old], listed, old in renames):
                changes.edited[old] = edits
            changes.origins[edits.get("name", old)] = Origin.of(listed, label)

    pair({new: old for old, new in renames.items()})
    for has_moved in (False, True):  # A tool may have moved from one source to another.
        for label, tools in listings.items():
            sources = {source for source, _ in heard} if has_moved else {label}
            pair(_same_tools([tool for tool in tools if tool.name in fresh], free.values(), origins, sources))
    dropped = {name for name, tool in free.items() if (origins[name].source, tool.server) in heard}
    lost = [tool for name, tool in free.items() if name in dropped or origins[name] is _UNKNOWN]
    pair(_likely_renames([tool for tool, _ in fresh.values()], lost, origins))
    for name, tool in free.items():
        if name in dropped:
            changes.removed.append(name)
        elif origins[name] is _UNKNOWN:
            changes.kept.setdefault("", []).append(name)
        else:
            changes.origins[name] = origins[name]
            changes.kept.setdefault(tool.server or origins[name].source, []).append(name)
    taken = {name for tool in task.tools if tool.name not in changes.removed for name in tool.all_names}
    for name, (tool, label) in fresh.items():
        name = with_server(tool.server or re.split(r"\.| \(", label)[0], name) if name in taken else name
        changes.added.append(tool.but(name=name))
        changes.origins[name] = Origin.of(tool, label)
    return changes


def _check_orders(task: Task, listed: Collection[str], renames: Mapping[str, str], retire: Collection[str]) -> None:
    for name in (*renames, *retire):
        if name not in task.by_name:
            raise InputError(f"The task has no tool called {name!r}. {suggest(name, task.names)}")
        if name in renames and renames[name] not in listed:
            raise InputError(f"--rename {name}: no source lists {renames[name]!r}. {suggest(renames[name], listed)}")
        if name in retire and name in listed:
            raise InputError(f"--retire {name}: a source still lists it. Remove it there first.")
    if len({*renames.values()}) < len(renames) or renames.keys() & retire:
        raise InputError("--rename and --retire: give each tool once, and each new name once.")


def _moved_to(label: str, task: Task, origins: Origins, listings: Listings, renamed: Collection[str]) -> Origins:
    """A source that is new to the record is an earlier one, moved, if it has most of that one's tools."""
    listed, others = listings[label], [tool for tool in task.tools if origins[tool.name].source not in ("", *listings)]
    found = {*match_tools(listed, others).values(), *_likely_renames(listed, others, origins).values(), *renamed}
    lead = Counter[str]()
    for tool in others:
        lead[origins[tool.name].source] += 1 if tool.name in found else -1
    return {name: origin.but(source=label) for name, origin in origins.items() if lead[origin.source] > 0}


def _same_tools(listed: list[Tool], free: Collection[Tool], origins: Origins, sources: set[str]) -> dict[str, str]:
    """The task's name for each listed tool that it has. Another source's tool must also be described alike."""
    described = {tool.name: digest(tool.description) for tool in listed}
    if servers := {tool.server for tool in listed} - {""}:  # Another server may have a tool of the same name.
        free = [tool for tool in free if tool.server in ("", *servers) or tool.name in described]
    alike = {name for name, origin in origins.items() if origin.said.get("description") == described.get(name, "")}
    return match_tools(listed, [t for t in free if origins[t.name].source in ("", *sources) or t.name in alike])


def _likely_renames(fresh: Sequence[Tool], lost: Sequence[Tool], origins: Origins) -> dict[str, str]:
    """The former name of each new tool that is described as one lost tool was, and as no other.

    A tool that the user has described anew is known by what its source said.
    """
    olds, pairs = {tool.name: _words_about(tool) for tool in lost}, []
    for tool in fresh:
        words, said = _words_about(tool), digest(tool.description)
        same = [old for old in olds if words == olds[old] or origins[old].said.get("description") == said]
        near = [old for old, other in olds.items() if len(words & other) >= _SAME_WORDS * len(words | other)]
        pairs += [(tool.name, old) for old in same or near if len(words) >= _FEWEST_WORDS]
    as_new, as_old = Counter(new for new, _ in pairs), Counter(old for _, old in pairs)
    return {new: old for new, old in pairs if as_new[new] == as_old[old] == 1}


def _edits(tool: Tool, before: Origin, listed: Tool, is_renamed: bool) -> dict[str, Any]:
    """A value stays if the source says what it said last time, or says nothing."""
    said, edits = Origin.of(listed, "").said, dict[str, Any]()
    # The task may have put a source's name in front, or spell the name its own way.
    is_respelt = name_key(listed.name) == name_key(tool.name) and before.said.get("name", said["name"]) != said["name"]
    if listed.name != tool.name and (is_renamed or is_respelt or not match_names([listed.name], [tool.name])):
        edits = {"name": listed.name, "aliases": tool.renamed(listed.name).aliases}
    for key in SYNCED_KEYS:
        value = getattr(listed, key)
        is_news = before.said.get(key) != said[key] if before.source else bool(value)
        if is_news and value != getattr(tool, key) and (value or key != "description"):
            edits[key] = value
    return edits


def _words_about(tool: Tool) -> set[str]:
    """Those of its description, less its own name. Many tools take the same arguments, so those say little."""
    return {word.casefold() for word in _WORD.findall(tool.description.replace(tool.name, " "))}
