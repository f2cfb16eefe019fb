"""nlt init"""

from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from typer import Argument, Option

from nlt_dspy import limits
from nlt_dspy.cli import options
from nlt_dspy.cli.hints import compile_hint, teach_hint
from nlt_dspy.cli.output import show, tell
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.files import make_folder
from nlt_dspy.outputs import Output

_PACKAGE = Path(__file__).parents[1]
SOURCES_HELP = (
    "Chat logs, labelled rows, a file of tools (JSON, YAML or Python), an OpenAPI or mcpServers file, "
    "or an MCP command or URL. It may be repeated."
)
_NO_ROWS = "message,tools\n"


def init(
    folder: Annotated[Path, Argument(help="Where the task goes.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    sample: Annotated[str | None, Option(help="Copy a sample: shop, music-club or wellbeing.")] = None,
    sources: Annotated[list[str] | None, Option("--from", help=SOURCES_HELP)] = None,
    *,
    columns: options.ColumnNames,
    force: options.Force = False,
) -> None:
    """Start a task from a sample, from existing tools, or by answering a few questions.

    \b
    nlt init shop --sample shop
    nlt init desk --from tools.json
    nlt init desk --from tickets.csv --none-label other
    nlt init desk --from openapi.yaml --from chats.jsonl
    nlt init repo --from "python my_mcp_server.py"
    """
    sources = listed_sources(sources or [], more)
    if sample and sources:
        raise InputError("Give --sample or --from, not both.")
    Output(folder / "task.yaml", "task", force).check()
    if sources:
        files = _from(sources, folder, columns)
    elif sample:
        files = _sample(sample)
    else:
        files = _task_files(_asked(folder))
    make_folder(folder)
    [rows] = [folder / name for name in files if name.startswith("train.")]
    has_others = any(path.stem.lower() == "train" and path != rows for path in folder.iterdir())
    if has_others and files[rows.name] == _NO_ROWS:
        del files[rows.name]
    # Rows from the user's sources hold what their users wrote.
    outputs = [Output(folder / name, "task", force, bool(sources) and name.startswith("train.")) for name in files]
    for file in outputs:
        file.check()
    for file in outputs:
        file.write(files[file.path.name])
    show(f"Wrote {', '.join(files)} in {folder}.")
    if files.get("train.csv") == _NO_ROWS:
        show(f"Next: add labelled messages to {rows}, or have a model write them: {teach_hint(folder)}")
    which = ("--data", str(rows)) if has_others and rows.name in files else ()
    show(f"{'Then' if files.get('train.csv') == _NO_ROWS else 'Next'}: {compile_hint(folder, *which)}")


def listed_sources(sources: list[str], more: list[str] | None) -> list[str]:
    """As in `--from *.json`. Only files may be listed so, or a command with no quotes would be run in pieces."""
    if more and not (sources and all(Path(source).exists() for source in [sources[-1], *more])):
        raise InputError("Several sources after one --from must be files that exist. Put quotes around a command.")
    return [*sources, *(more or ())]


def _sample(name: str) -> dict[str, str]:
    # A wheel carries the samples inside the package; a checkout has them beside it.
    root = _PACKAGE / "samples" if (_PACKAGE / "samples").is_dir() else _PACKAGE.parent / "datasets"
    samples = {path.parent.name: path.parent for path in sorted(root.glob("*/task.yaml"))}
    if name.lower() not in samples:
        raise InputError(f"--sample: {name!r} is none of {', '.join(samples)}. {suggest(name, samples)}")
    return {path.name: path.read_text("utf-8") for path in sorted(samples[name.lower()].iterdir()) if path.is_file()}


def _from(sources: list[str], folder: Path, flags: options.ColumnNames) -> dict[str, Any]:
    from nlt_dspy.lab.data.columns import Columns
    from nlt_dspy.lab.data.starting import read_sources, training_file
    from nlt_dspy.lab.syncing.origins import Origin, origins_path, origins_text, source_label

    columns = Columns(*astuple(flags))
    found = read_sources(sources, columns)
    for note in found.notes:
        tell(note)
    files = _task_files({"name": folder.resolve().name, "tools": found.tools})
    listings = {source_label(source, folder): tools for source, tools in found.catalogs.items()}
    if origins := {tool.name: Origin.of(tool, label) for label, tools in listings.items() for tool in tools}:
        files[origins_path(folder / "task.yaml").name] = origins_text(origins)
    if not found.rows:
        return files
    name, content = training_file(found.rows, columns)
    del files["train.csv"]
    return files | {name: content}


def _asked(folder: Path) -> dict[str, Any]:
    def answer(question: str, default: str = "") -> str:
        return typer.prompt(question, default=default, show_default=bool(default), err=True).strip()

    tools = []
    try:
        name, context = answer("The assistant's name", folder.resolve().name), answer("What it helps with")
        while tool := answer("A tool's name (blank to finish)"):
            tools.append({"name": tool, "description": answer("  When to use it")})
    except typer.Abort:
        if not tools:
            raise InputError("The questions got no answers. Use --sample shop, or --from with your tools.") from None
    return {"name": name, "context": context, "tools": tools}


def _task_files(data: dict[str, Any]) -> dict[str, str]:
    from nlt_dspy.program.task import Task

    task = Task.parse(data, "nlt init").model_dump(mode="json", exclude_defaults=True)
    text = yaml.safe_dump({"name": task["name"], "context": ""} | task, sort_keys=False, allow_unicode=True, width=120)
    limits.at_most(len(text.encode()), limits.YAML_BYTES, "task.yaml: size in bytes", "Start from fewer tools.")
    return {"task.yaml": text, "train.csv": _NO_ROWS}
