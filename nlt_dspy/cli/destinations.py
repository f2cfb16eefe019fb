"""Where programs and runs go. Each place is checked before the work, which a refusal would waste."""

import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from nlt_dspy.errors import InputError
from nlt_dspy.files import read_json, write_text
from nlt_dspy.outputs import Output, report_file, unused

if TYPE_CHECKING:
    from nlt_dspy.lab.measuring.run import Run
    from nlt_dspy.program.program import Program
    from nlt_dspy.program.task import Task

_FIX = "Choose another path with --out, or give --force to replace it."


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")[:60] or "task"


def usual_out(source: str | Path, task: "Task") -> Path:
    """Where a compile with no --out writes."""
    path = Path(source).resolve()
    named = path.name if path.is_dir() else path.parent.name if path.stem.lower() == "task" else path.stem
    return Path(f"{slug(task.name) if str(source).startswith('models:/') else named}.json")


def program_at(path: Path) -> "Program | None":
    from nlt_dspy.program.opening import is_compiled, open_program

    try:
        return open_program(path) if path.is_file() and is_compiled(read_json(path)) else None
    except InputError:
        return None


def program_file(out: Path, there: "Program | None", source: str | Path, task: "Task", force: bool = False) -> Output:
    """`there` is the program at `out`. One of this task may be compiled over, unless an edit by hand would be lost."""
    from nlt_dspy.program.opening import was_edited
    from nlt_dspy.tools.tool import match_tools

    if out.suffix.lower() != ".json" or out.is_dir():
        raise InputError(f"--out {out}: a program is one JSON file. Give a file name that ends in .json")
    if there and not force and out.resolve() != Path(source).resolve():
        if there.task.name != task.name or not match_tools(task.tools, there.task.tools):
            raise InputError(f"{out} is the program of another task, {there.task.name}. {_FIX}")
        if was_edited(out):
            raise InputError(f"{out} has changed since it was compiled, and the edit would be lost. {_FIX}")
    file = Output(out, "program", force)
    file.check(may_replace=there is not None)
    return file


def keep_replaced(out: Path, there: "Program", new: "Program") -> str | None:
    """Copies the program at `out` if the new one cannot stand in for it, and says so."""
    from nlt_dspy.lm.models import NO_MODEL
    from nlt_dspy.program.opening import was_edited

    if there.task.model not in (None, NO_MODEL, new.task.model):
        demos = sum(len(learned.demos) for learned in there.steps.values())
        cause = f"was tuned for {there.task.model}. That model goes, with its prompt and its {demos} demos"
    elif was_edited(out) is not False:
        cause = "may hold edits that were made by hand"
    else:
        return None
    kept = unused(out.with_name(f"{out.stem}.replaced.json"))
    write_text(kept, out.read_bytes(), private=True)
    return f"The program that was in {out} {cause}. It is kept as {kept}."


def save_program(program: "Program", file: Output) -> None:
    saved = Output(unused(file.path), file.kind) if file.is_taken else file
    program.save(saved.path)
    saved.remember()
    if saved is not file:
        raise InputError(f"{file.path} has changed since this command began, so the program was saved as {saved.path}.")


class RunFolder:
    """The one that was named, or else a new one under runs/."""

    def __init__(self, path: Path | None, force: bool) -> None:
        from nlt_dspy.lab.report.page import RUN_FILES

        self._path, self._files = path, {name: report_file(path / name, force) for name in RUN_FILES if path}
        for file in self._files.values():
            file.check()

    def store(self, run: "Run", verb: str) -> Path:
        from nlt_dspy.lab.report.page import run_files

        folder, files, texts = self._path, self._files, run_files(run)
        if folder is None or any(file.is_taken for file in files.values()):
            folder = unused(Path("runs", f"{slug(run.settings['task'])}-{verb}-{datetime.now():%Y%m%d-%H%M%S}"))
            files = {name: report_file(folder / name) for name in texts}
        for name, text in texts.items():
            files[name].write(text)
        return folder
