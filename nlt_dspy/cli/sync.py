"""nlt sync"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from nlt_dspy.cli.destinations import usual_out
from nlt_dspy.cli.hints import compile_hint
from nlt_dspy.cli.init import SOURCES_HELP, listed_sources
from nlt_dspy.cli.output import show, tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import check_writable, write_text

if TYPE_CHECKING:
    from nlt_dspy.lab.syncing.changes import Changes
    from nlt_dspy.lab.syncing.origins import Origin
    from nlt_dspy.program.task import Task

_SHOWN_CHARS = 200


def sync(
    task: Annotated[Path, Argument(help="A task folder or file.")],
    sources: Annotated[list[str], Option("--from", help=SOURCES_HELP)],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW, for a rename that sync does not find.")] = None,
    retire: Annotated[list[str] | None, Option(help="A tool to retire, whatever it came from.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Write without asking.")] = False,
) -> None:
    """Bring a task's tools in line with their sources: added, changed, renamed and retired.

    \b
    nlt sync desk --from tools.json
    nlt sync desk --from mcp.json --from openapi.yaml --yes
    nlt sync desk --from tools.json --rename find_order=order_status
    """
    require("lab")
    from nlt_dspy.lab.data.columns import Columns
    from nlt_dspy.lab.data.starting import read_sources
    from nlt_dspy.lab.syncing.changes import changes_between
    from nlt_dspy.lab.syncing.editing import holds_openapi, planned_writes, tools_file
    from nlt_dspy.lab.syncing.origins import origins_path, origins_text, read_origins, source_label
    from nlt_dspy.program.opening import open_program, task_file
    from nlt_dspy.tools.tool import match_names

    before = open_program(path := task_file(task)).task
    origins, sources = read_origins(origins_path(path)), listed_sources(sources, more)
    separate, earlier = tools_file(path), dict[str, "Origin"]()
    is_source = separate is not None and any(Path(source).resolve() == separate.resolve() for source in sources)
    if separate and is_source:
        before, earlier = _as_last_compiled(before, path, separate)
    renames, found = dict(map(_old_and_new, rename or ())), read_sources(sources, Columns())
    listings = {source_label(source, path.parent): tools for source, tools in found.catalogs.items()}
    changes = changes_between(before, origins | earlier, listings, renames, retire or ())
    # Logs and labels show only the tools that were used, so they are no tool's source. Old ones hold former names.
    known = [*before.names, *before.aliases, *before.retired, *changes.origins]
    changes.added += [tool for tool in found.further if not match_names([tool.name], known)]
    _show_changes(changes, before)
    # Neither kind of file can hold `aliases`: the next export would drop them.
    if changes and separate and (is_source or holds_openapi(separate)):
        show(f"{separate} stays as it is. {path} will hold the tools itself, and sync will keep them up to date.")
        separate = None
    writes = planned_writes(path, before, changes, separate) if changes else []
    if changes.origins != origins:
        writes.append((origins_path(path), origins_text(changes.origins)))
    if not (files := list(dict(writes))):
        return
    names = ", ".join(map(str, files))
    shown = _contents(files)
    if not yes:
        typer.confirm(f"Write {names}? Give --yes to skip this question.", abort=True, err=True)
    if _contents(files) != shown:
        raise InputError(f"{names}: edited while this waited for an answer. Nothing was written, so run it again.")
    for file in files:
        check_writable(file)
    for file, text in writes:
        write_text(file, text)
    show(f"Wrote {names}.")
    if changes:
        show(f"Next: {compile_hint(task)}")


def _contents(files: list[Path]) -> list[bytes | None]:
    return [file.read_bytes() if file.exists() else None for file in files]


def _as_last_compiled(task: "Task", path: Path, separate: Path) -> tuple["Task", dict[str, "Origin"]]:
    """A task that reads its tools straight from their source has already changed. Its program knows what it lost."""
    from nlt_dspy.lab.syncing.origins import Origin, source_label
    from nlt_dspy.program.opening import open_program
    from nlt_dspy.tools.tool import match_tools

    name = usual_out(path, task)
    places = (name, path.resolve().parent.parent / name)
    if not (file := next((file for file in places if file.is_file() and not file.samefile(path)), None)):
        tell(f"The task reads its tools from {separate}, and there is no {name} to show what they were before.")
        return task, {}
    compiled = open_program(file).task
    same = match_tools(compiled.tools, task.tools)
    lost = [tool for tool in compiled.tools if tool.name not in same and tool.name not in task.retired]
    if not lost:
        return task, {}
    tell(f"The task reads its tools from {separate}, so they are compared with those of {file}.")
    kept, label = [tool for tool in task.tools if tool.name in same.values()], source_label(str(separate), path.parent)
    return task.but(tools=(*kept, *lost)), {tool.name: Origin.of(tool, label) for tool in lost}


def _old_and_new(rename: str) -> tuple[str, str]:
    old, _, new = map(str.strip, rename.partition("="))
    if not (old and new):
        raise InputError(f"--rename {rename}: give the two names as OLD=NEW.")
    return old, new


def _show_changes(changes: "Changes", task: "Task") -> None:
    for tool in changes.added:
        show(f"added    {tool.name}")
    for name, edits in changes.edited.items():
        if "name" in edits:
            show(f"renamed  {name} -> {edits['name']}")
        if keys := [key for key in edits if key not in ("name", "aliases")]:
            show(f"changed  {edits.get('name', name)}: {', '.join(keys)}")
        if "description" in edits:
            show(f"           was: {task.by_name[name].description[:_SHOWN_CHARS]!r}")
            show(f"           now: {edits['description'][:_SHOWN_CHARS]!r}")
    for name in changes.removed:
        show(f"removed  {name} (it will be retired)")
    if not changes:
        show("No tool has changed.")
    for source, names in changes.kept.items():
        reason = f"{source} was not named or listed no tools" if source else "their source is not known"
        show(f"Kept, since {reason}: {', '.join(names)}. For one that is gone: --retire NAME")
    if changes.added and (changes.removed or "" in changes.kept):
        show("If an added tool is an old one under a new name, give --rename OLD=NEW, so that it keeps its rows.")
