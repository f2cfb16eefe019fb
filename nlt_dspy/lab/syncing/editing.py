"""Writing changes into a task's files, so that its comments, order and form stay."""

import difflib
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.util import load_yaml_guess_indent

from nlt_dspy.errors import InputError
from nlt_dspy.files import read_json, read_text, read_yaml
from nlt_dspy.lab.syncing.changes import Changes
from nlt_dspy.program.opening import is_compiled
from nlt_dspy.program.task import Task, parse_task
from nlt_dspy.tools.definitions import SCHEMA_KEYS, ungrouped, unwrapped
from nlt_dspy.tools.openapi import is_openapi
from nlt_dspy.tools.sources import WRAPPERS, tools_from
from nlt_dspy.tools.tool import Tool

_NO_WRAPPING = 1_000_000
_YAML = (".yaml", ".yml")


class _Document:
    """A JSON or YAML file. `data` is edited in place."""

    def __init__(self, path: Path, is_json: bool) -> None:
        text = read_text(path)
        self.path, self._newline = path, "\r\n" if "\r\n" in text else "\n"
        self._text = text.replace("\r\n", "\n")
        self._yaml = None if is_json else YAML()
        if self._yaml is None:
            try:
                self.data = json.loads(text, object_pairs_hook=CommentedMap)
            except ValueError:
                raise InputError(f"{path}: an edit would lose its comments. Make the changes by hand.") from None
            return
        self._yaml.preserve_quotes, self._yaml.width = True, _NO_WRAPPING
        try:
            self.data, indent, offset = load_yaml_guess_indent(self._text, yaml=self._yaml)
        except (YAMLError, ValueError) as error:
            raise InputError(f"{path}: it cannot be edited ({error!s:.200}). Make the changes by hand.") from None
        self._yaml.indent(mapping=2, sequence=max(indent or 2, (offset or 0) + 2), offset=offset or 0)
        self._yaml.explicit_start = "---" in self._text.splitlines()

    @property
    def text(self) -> str:
        if self._yaml is None:
            text = json.dumps(self.data, indent=2, ensure_ascii=False) + "\n"
        else:
            self._yaml.dump(self.data, stream := io.StringIO())
            text = _with_comments_of(self._text, stream.getvalue())
        return text.replace("\n", self._newline)

    def read_back(self) -> Any:
        """What opening the edited file would give."""
        return read_yaml(self.path, self.text) if self._yaml else json.loads(self.text)


def tools_file(path: Path) -> Path | None:
    """The separate file of tools that a task file names."""
    data = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    if is_compiled(data):
        raise InputError(f"{path}: this is a compiled program. Sync its task folder, and compile that again.")
    tools = data[_key(data, "tools")]
    return path.parent / tools if isinstance(tools, str) else None


def planned_writes(path: Path, task: Task, changes: Changes, separate: Path | None) -> list[tuple[Path, str]]:
    """Files and their new texts, in an order that leaves a whole task after each write. Nothing is written.

    `separate` is the task's file of tools, if it may be edited. Otherwise the task file gets the tools themselves.
    """
    wanted, document = changes.applied(task), _Document(path, path.suffix.lower() == ".json")
    listing = _Document(separate, separate.suffix.lower() not in _YAML) if separate else document
    key = _key(document.data, "tools")
    tools = listing.data if separate else document.data[key]
    if isinstance(tools, str) or is_openapi(tools):
        document.data[key] = list(map(_plain, wanted.tools))
    else:
        _edit_tools(tools, task, changes)
    if wanted.retired != task.retired:
        document.data[_key(document.data, "retired")] = list(wanted.retired)
    with suppress(InputError):
        found = {key: tools_from(listing.read_back(), str(separate))} if separate else {}
        if parse_task(document.read_back() | found, path).model_dump() == wanted.model_dump():
            if not separate or wanted.retired == task.retired:
                return [(listing.path, listing.text)]
            # Two files cannot change at once, so the task file holds the tools itself while theirs is replaced.
            return [*planned_writes(path, task, changes, None), (separate, listing.text), (path, document.text)]
    raise InputError(
        f"{listing.path}: an edit would change more than is shown, as where tools share a YAML anchor. "
        "Nothing was written. Make the changes by hand."
    )


def holds_openapi(file: Path) -> bool:
    return is_openapi(read_yaml(file) if file.suffix.lower() in _YAML else read_json(file))


def _edit_tools(tools: Any, task: Task, changes: Changes) -> None:
    """Entries are found by their places, since YAML may read a name as a number."""
    for wrapper in WRAPPERS:
        if isinstance(tools, dict) and isinstance(tools.get(wrapper), list | dict):
            tools = tools[wrapper]
    is_list = isinstance(tools, list)
    if is_list and ungrouped(tools) != tools:
        raise InputError("The task's tools stand in groups, which sync cannot edit. Make the changes by hand.")
    first = tools[0] if is_list and isinstance(tools[0], dict) else {}  # A new tool is written as this one is.
    schema_key = next((key for key in SCHEMA_KEYS if key in first), "parameters")
    places = list(tools) if isinstance(tools, dict) else range(len(tools))
    for index, (place, tool) in reversed(list(enumerate(zip(places, task.tools, strict=True)))):
        if tool.name in changes.removed:
            del tools[place]
        elif edits := changes.edited.get(tool.name):
            if not isinstance(tools[place], dict):  # A bare name, or a name's description.
                tools[place] = CommentedMap((k, v) for k, v in _plain(tool).items() if is_list or k != "name")
            _edit_entry(tools[place], edits, has_name=is_list or "name" in tools[place])
            if not is_list and "name" in edits:
                tools.insert(index, edits["name"], tools.pop(place))
    for tool in changes.added:
        entry = {schema_key if key == "parameters" else key: value for key, value in _plain(tool).items()}
        if is_list:
            tools.append({"type": "function", "function": entry} if "function" in first else entry)
        else:
            tools[entry.pop("name")] = entry


def _edit_entry(entry: Any, edits: dict[str, Any], has_name: bool) -> None:
    entry = unwrapped(entry)
    for name, value in json.loads(json.dumps(edits)).items():
        spellings = SCHEMA_KEYS if name == "parameters" else ()
        key = next((spelling for spelling in spellings if spelling in entry), _key(entry, name))
        if key in entry:
            entry[key] = value
        elif name != "name" or has_name:
            # Not at the end, where it would come after the comment on the next tool.
            entry.insert(int(has_name), key, value)


def _plain(tool: Tool) -> dict[str, Any]:
    return tool.model_dump(mode="json", exclude_defaults=True)


def _key(mapping: Any, name: str) -> Any:
    """As the file spells it."""
    return next((key for key in mapping if str(key).strip().lower().replace("-", "_").replace(" ", "_") == name), name)


def _with_comments_of(before: str, after: str) -> str:
    """The library ties a comment to the value above it, and drops it with that value. This puts such lines back."""
    old, new = before.splitlines(), after.splitlines()
    kept = {line.strip() for line in new}
    lost = {number for number, line in enumerate(old) if line.lstrip().startswith("#") and line.strip() not in kept}
    for token in yaml.scan(before) if lost else ():
        # Inside a long text, # starts no comment.
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            lost -= set(range(token.start_mark.line, token.end_mark.line + bool(token.end_mark.column)))
    if not lost:
        return after
    lines = []
    for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        lines += [*new[new_start:new_end], *(old[number] for number in range(old_start, old_end) if number in lost)]
    return "\n".join(lines) + "\n"
