"""Next steps, written so that they work as printed with the extras that are installed."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from nlt_dspy.cli.destinations import program_at, program_file, usual_out
from nlt_dspy.errors import InputError
from nlt_dspy.extras import install_command, installed
from nlt_dspy.outputs import unused

if TYPE_CHECKING:
    from nlt_dspy.program.task import Task


def compile_hint(source: str | Path, *flags: str, api_base: str | None = None) -> str:
    """`api_base` is the address of the task's model, if it is known."""
    task = _task(source)
    out = usual_out(source, task)
    try:
        program_file(out, program_at(out), source, task)
    except InputError:
        flags += ("--out", str(unused(out)))
    return _command(task.model, "compile", str(source), *flags, *_address(task, api_base))


def teach_hint(source: str | Path) -> str:
    """The rows go where a compile looks for them."""
    from nlt_dspy.lm.models import NO_MODEL

    task, folder = _task(source), Path(source) if Path(source).is_dir() else Path(source).parent
    out = "train.csv" if str(source).startswith("models:/") else str(folder / "train.csv")
    model = task.model if task.model and task.model.lower() != NO_MODEL else "local"  # The default teacher is local.
    return _command(model, "teach", str(source), "--out", out, *_address(task, None))


def _address(task: "Task", api_base: str | None) -> list[str]:
    """Without it, the rows would go to the provider. One that may hold a key is left for the user to fill in."""
    if not (api_base or task.needs_api_base):
        return []
    return ["--api-base", api_base if api_base and not {"@", "?"} & set(api_base) else "URL"]


def _task(source: str | Path) -> "Task":
    from nlt_dspy.program.opening import open_program

    return open_program(source).task


def _command(model: str | None, *words: str) -> str:
    from nlt_dspy.lm.models import extras_for

    missing = [extra for extra in ("lab", *extras_for(model)) if not installed(extra)]
    command = shlex.join(["nlt", *words])
    return f"{install_command(*missing)} && {command}" if missing else command
