"""The record, beside a task, of where each tool came from and what that source last said."""

import os
from pathlib import Path

from pydantic import Field

from nlt_dspy.files import read_json
from nlt_dspy.settings import Frozen, digest
from nlt_dspy.tools.tool import Tool

SYNCED_KEYS = ("description", "parameters", "read_only", "server")  # All other keys of a tool are the user's.
_SOURCE_HASH_CHARS = 6  # Enough to tell a task's sources apart, and too few to give away a key in a command.


class Origin(Frozen):
    source: str
    said: dict[str, str] = Field(default={})  # A hash for each key, so that the user's edits show.

    @classmethod
    def of(cls, tool: Tool, source: str) -> "Origin":
        own_name = tool.name.rpartition("__")[2]  # A prefix comes and goes with the other sources that are named.
        return cls(source=source, said={"name": digest(own_name)} | {k: digest(getattr(tool, k)) for k in SYNCED_KEYS})


Origins = dict[str, Origin]  # By the task's name for each tool.


class _OriginsFile(Frozen):
    tools: Origins


def source_label(source: str, folder: Path) -> str:
    """The same wherever the project is checked out. It holds no path, command or URL."""
    if os.path.isfile(source):  # noqa: PTH113  A command may be too long for Path.is_file.
        relative = Path(os.path.relpath(Path(source).resolve(), folder.resolve()))
        return f"{relative.name} ({digest(relative.as_posix())[:_SOURCE_HASH_CHARS]})"
    return f"an MCP server ({digest(source.split())[:_SOURCE_HASH_CHARS]})"


def origins_path(task_file: Path) -> Path:
    return task_file.with_name(f"{task_file.stem}.sources.json")


def read_origins(path: Path) -> Origins:
    return _OriginsFile.parse(read_json(path), str(path)).tools if path.exists() else {}


def origins_text(origins: Origins) -> str:
    return _OriginsFile(tools=origins).model_dump_json(indent=1) + "\n"
