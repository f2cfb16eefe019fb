"""nlt compile"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.cli import options, output
from nlt_dspy.cli.destinations import RunFolder, keep_replaced, program_at, program_file, save_program, usual_out
from nlt_dspy.cli.hints import teach_hint
from nlt_dspy.cli.output import show, show_json, tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.lab.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    from nlt_dspy.lab.compiling.pipeline import Compiled
    from nlt_dspy.program.program import Program

_OPTIMIZERS = ", ".join(f"{name} ({entry.help})" for name, entry in OPTIMIZERS.items())


def compile(
    task: Annotated[str, Argument(help="A task folder or file, or a compiled program to tune further.")],
    data: Annotated[
        list[str] | None, Option(help="Labelled rows; may be repeated. By default the task's train.*")
    ] = None,
    test: Annotated[str | None, Option(help="Test rows. By default the task's test.*, or a fifth of the data.")] = None,
    out: Annotated[Path | None, Option(help="The program to write. By default TASK.json here.")] = None,
    optimizer: Annotated[list[str] | None, Option(help=f"{_OPTIMIZERS}. Several run in turn.")] = None,
    *,
    budget: Annotated[str, Option(help="How hard the optimizers search: light, medium or heavy.")] = "light",
    model: options.Model,
    teacher: Annotated[str | None, Option(help="A stronger model to write the prompt. By default the same.")] = None,
    teacher_api_base: Annotated[str | None, Option(help="The teacher's server.")] = None,
    style: Annotated[str | None, Option(help="Such as grid, ask or json. Stops auto from choosing.")] = None,
    screen: Annotated[str | None, Option(help="auto, on or off.")] = None,
    steps: Annotated[str, Option(help="What to compile: any of select,arguments,respond.")] = "select",
    demos: Annotated[int | None, Option(help="How many demos a prompt holds.")] = None,
    seed: Annotated[int, Option(help="Decides the splits and the demos.")] = 0,
    caps: options.Caps,
    dry_run: options.DryRun = False,
    threads: options.Threads = None,
    columns: options.ColumnNames,
    run: options.RunFolder = None,
    track: options.Track = True,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Learn from labelled messages, test the result, and save it as a program: one JSON file.

    \b
    nlt compile shop
    nlt compile shop --model openai/gpt-5.4-mini --max-cost 2 --dry-run
    nlt compile shop --data shop/train.jsonl --data more.csv --out fast.json
    """
    require("lab")
    from nlt_dspy.lm.models import check_api_base, open_lm, teacher_beside

    program = _opened(task, style, screen)
    out = out or usual_out(task, program.task)
    replaced = program_at(out)
    file, folder = program_file(out, replaced, task, program.task, force), RunFolder(run, force)
    train, held = _rows(task, program, data or [], test, columns)
    selector = nlt.Selector(
        program.with_settings(asdict(model.settings), "nlt compile"), lm=model.model, api_base=model.api_base
    )
    guide = teacher_beside(open_lm(teacher, teacher_api_base), selector.get_lm()) if teacher else None
    settings: dict[str, Any] = {"test": held, "hold_out": True, "replaces": replaced, "teacher": guide}
    settings |= {"optimizer": ",".join(optimizer or ["auto"]), "budget": budget, "steps": steps, "seed": seed}
    settings |= {"demos": demos, "threads": threads, "keep_style": style is not None}
    if dry_run:
        estimate = lab.estimate(selector, train, **settings, **asdict(caps))
        if (whole := lab.estimate(selector, train, **settings)) != estimate:
            tell(f"With no cap it would take {whole}. To fit the cap, it tries fewer candidates, on fewer rows.")
        return output.show_estimate(estimate, as_json)
    if replaced and not force:  # A task file need not say that its model is a private server's.
        for lm in (selector.get_lm(), guide):
            check_api_base(lm, replaced.task, f" For the provider's own model, give --force to replace {out}.")

    def save_and_show(compiled: "Compiled") -> None:
        # --deadline is for this compile, not for production.
        saved = compiled.program.but(task=compiled.program.task.but(deadline=program.task.deadline))
        if replaced and not file.is_taken and (kept := keep_replaced(out, replaced, saved)):
            compiled.notes.append(kept)
        save_program(saved, file)
        _present(compiled._replace(program=saved), out, folder, track, as_json)

    lab.compile(selector, train, resume=".nlt", track=False, on_result=save_and_show, **settings, **asdict(caps))
    return None


def _opened(source: str, kind: str | None, screen: str | None) -> "Program":
    from nlt_dspy.program.opening import open_program
    from nlt_dspy.program.task import ScreenSettings, Style

    program = open_program(source)
    task = program.task
    if kind:
        grid_only = {} if kind.lower() == "grid" else {"scale": "yes_no", "reasons": False}
        grid_only |= {"thinking": "none"} if kind.lower() == "ask" else {}
        task = task.but(style=Style.parse(dict(program.first_style) | grid_only | {"kind": kind}, "--style"))
        # The rest stays, since it records the rows that the wording and thresholds were learned from.
        kept = {key: value for key, value in program.provenance.items() if key not in ("first_style", "first_scale")}
        program = program.but(provenance=kept)
    if screen:
        task = task.but(screen=task.screen.but(use=ScreenSettings.parse({"use": screen}, "--screen").use))
    return program.but(task=task)


def _rows(
    source: str, program: "Program", data: list[str], test: str | None, columns: options.ColumnNames
) -> tuple[list[Any], list[Any] | None]:
    """Training rows, and test rows if there is a file of them."""
    from nlt_dspy.lab.data.reading import NoRowsError
    from nlt_dspy.lab.data.tables import data_beside

    files: list[Any] = [*data] or [data_beside(source, "train")]
    fix = "Put some in train.csv beside the task, give --data, or have a model write them:"
    if files == [None]:
        raise InputError(f"{source}: there are no labelled rows. {fix} {teach_hint(source)}")
    try:
        train = columns.rows(program.task, files, source)
    except NoRowsError as error:
        raise InputError(f"{error.where}: it has no rows. {fix} {teach_hint(source)}") from None
    tested = test or data_beside(source, "test")
    return train, columns.rows(program.task, [tested], source) if tested else None


def _present(compiled: "Compiled", out: Path, folder: RunFolder, track: bool, as_json: bool) -> None:
    run, spent = compiled.run, compiled.spent
    summary = {"out": str(out), "calls": round(spent.calls), "tokens": round(spent.tokens), "seconds": spent.seconds}
    if as_json:
        told = {"capped": compiled.capped, "changes": compiled.changes, "notes": compiled.notes}
        show_json((output.as_json(run) if run else {}) | summary | told)
    else:
        show(f"\n{compiled.summary}\n")
        if run:
            output.show_run(run)
        show("\n".join([*compiled.notes, f"Saved {out} after {spent.calls:,.0f} calls and {spent.seconds:.0f} s."]))
    output.tell_where(folder.store(run, "compile") if run else None, None)
    if track:
        from nlt_dspy.lab.tracking.runs import track_compile

        output.tell_where(None, track_compile(compiled))
