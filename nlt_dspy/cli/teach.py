"""nlt teach"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nlt_dspy.cli import options
from nlt_dspy.cli.hints import compile_hint
from nlt_dspy.cli.output import rows_text, show, show_estimate, show_json, tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import read_text
from nlt_dspy.outputs import Output


def teach(
    task: Annotated[str, Argument(help="A task folder or file, or a compiled program.")],
    out: Annotated[Path | None, Option(help="A .csv or .jsonl file for the rows.")] = None,
    teacher: Annotated[str | None, Option(help="By default the task's model, or else SmolLM3-3B in process.")] = None,
    teacher_api_base: Annotated[
        str | None, Option("--teacher-api-base", "--api-base", help="The teacher's server.")
    ] = None,
    input: Annotated[str | None, Option(help="Label these messages, and write none.")] = None,
    language: Annotated[list[str] | None, Option(metavar="CODE", help="Such as de; may be repeated.")] = None,
    per_tool: Annotated[int, Option(help="About how many messages to write for each tool and language.")] = 14,
    *,
    settings: options.ModelSettings,
    caps: options.Caps,
    dry_run: options.DryRun = False,
    threads: options.Threads = None,
    message_column: options.MessageColumn = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Have a teacher model write labelled messages, or label yours.

    \b
    nlt teach desk --out desk/train.csv
    nlt teach desk --teacher openai/gpt-5.4-mini --input inbox.txt --out labelled.csv
    """
    require("lab")
    from nlt_dspy.lab.data.labels import rows_of
    from nlt_dspy.lab.progress import Progress
    from nlt_dspy.lab.spending.journal import resumable
    from nlt_dspy.lab.teaching.job import TeachJob, TeachSettings, teacher_for
    from nlt_dspy.lm.models import is_same_model
    from nlt_dspy.program.opening import open_program

    given = {"languages": language, "per_tool": per_tool, "threads": threads, **asdict(caps)}
    teaching = TeachSettings.parse(given, "nlt teach")
    program = open_program(task).with_settings(asdict(settings), "nlt teach")
    messages = None if input is None else rows_of(options.unlabelled(input, message_column))
    job = TeachJob(program, teacher_for(program.task, teacher, teacher_api_base), teaching, messages)
    if dry_run:
        return show_estimate(job.estimate(), as_json)
    file = _checked(out, force)
    with resumable(Path(".nlt", f"{job.key}.sqlite"), tell) as journal, Progress(True) as progress:
        taught = job.run(progress, journal)
        rows = [example.toDict() for example in taught.examples]
        optional = [name for name in ("doubt", "history", "group") if any(name in row for row in rows)]
        file.write(rows_text(file.path, rows, ["message", "tools", "origin", *optional]))
    notes = [*taught.notes, "It reached its cap. With a higher cap, it resumes."] if journal.wanted else taught.notes
    if as_json:
        return show_json({"out": str(out), "rows": len(rows), "capped": journal.wanted, "notes": notes})
    show("\n".join([*notes, f"Wrote {len(rows)} model-labelled rows to {out}. Correct any that are wrong."]))
    address = teacher_api_base if is_same_model(job.teacher.model, program.task.model) else None
    return show(f"Next: {compile_hint(task, '--data', str(out), api_base=address)}")


def _checked(out: Path | None, force: bool) -> Output:
    if out is None or out.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError("--out: name a .csv or .jsonl file for the rows.")
    has_no_rows = out.is_file() and read_text(out).strip() in ("", "message,tools")
    file = Output(out, "taught rows", force, private=True)
    file.check(may_replace=has_no_rows)
    return file
