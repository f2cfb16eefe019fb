"""nlt compile"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nlt_dspy.cli import options, output
from nlt_dspy.cli.destinations import RunFolder, keep_replaced, program_at, program_file, save_program, usual_out
from nlt_dspy.cli.hints import teach_hint
from nlt_dspy.cli.output import resumable, show, show_json, tell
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
    model: options.Model,
    teacher: Annotated[str | None, Option(help="A stronger model, to propose, reflect and bootstrap.")] = None,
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
    nlt compile shop --model none
    nlt compile shop --model openai/gpt-5.4-mini --max-cost 2 --dry-run
    nlt compile shop --model none --data more.csv --out fast.json
    """
    require("lab")
    from nlt_dspy.lab.compiling.inputs import Inputs
    from nlt_dspy.lab.compiling.pipeline import compile_program
    from nlt_dspy.lab.optimizers.recipe import Recipe
    from nlt_dspy.lab.progress import Progress
    from nlt_dspy.lm.models import ModelChoice, check_api_base, open_lm

    given = {"steps": steps, "seed": seed, "demos": demos, "threads": threads, "keep_style": style is not None}
    recipe = Recipe.parse({"optimizer": ",".join(optimizer or ["auto"]), **given, **asdict(caps)}, "nlt compile")
    program = _opened(task, style, screen)
    usual = program.task.deadline  # The flag is for this compile, not for production.
    program = program.with_settings(asdict(model.settings), "nlt compile")
    out = out or usual_out(task, program.task)
    replaced = program_at(out)
    file, folder = program_file(out, replaced, task, program.task, force), RunFolder(run, force)
    train, held, set_aside = _rows(task, program, data or [], test, columns, seed)
    lm = ModelChoice(model.model, model.api_base).resolve(program.task.model, program.task.lm_options)
    guide = open_lm(teacher, teacher_api_base) if teacher else None
    previous = _previous(replaced, out, program) if replaced else None
    inputs = Inputs(program, lm, train, held, recipe, guide, previous=previous, refit=set_aside)
    estimate = inputs.estimate()
    if dry_run:
        if (whole := replace(inputs, recipe=recipe.but(**dict.fromkeys(asdict(caps)))).estimate()) != estimate:
            tell(f"With no cap it would take {whole}. To fit the cap, it tries fewer candidates, on fewer rows.")
        return output.show_estimate(estimate, as_json)
    for own in (lm, inputs.teacher):
        check_api_base(own, program.task)
        if replaced and not force:  # A task file need not say that its model is a private server's.
            check_api_base(own, replaced.task, f" For the provider's own model, give --force to replace {out}.")
    who = lm.model if lm else "the screen alone"
    tell(f"Compiling {program.task.name} for {who}: {len(inputs.train)} rows, {len(held)} to test.")
    with resumable(inputs.key if lm else None) as journal, Progress(True) as progress:
        compiled = compile_program(inputs, progress, journal)
        compiled = compiled._replace(program=compiled.program.but(task=compiled.program.task.but(deadline=usual)))
        if replaced and not file.is_taken and (kept := keep_replaced(out, replaced, compiled.program)):
            compiled.notes.append(kept)
        save_program(compiled.program, file)
    return _present(compiled, out, folder, track, as_json)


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
    source: str, program: "Program", data: list[str], test: str | None, columns: options.ColumnNames, seed: int
) -> tuple[list[Any], list[Any], bool]:
    """Training rows, test rows, and whether those were set aside from the training rows."""
    from nlt_dspy.lab.data.reading import NoRowsError
    from nlt_dspy.lab.data.splits import hold_out_test
    from nlt_dspy.lab.data.tables import data_beside

    files: list[Any] = [*data] or [data_beside(source, "train")]
    fix = "Put some in train.csv beside the task, give --data, or have a model write them:"
    if files == [None]:
        raise InputError(f"{source}: there are no labelled rows. {fix} {teach_hint(source)}")
    try:
        train = columns.rows(program.task, files, source)
    except NoRowsError as error:
        raise InputError(f"{error.where}: it has no rows. {fix} {teach_hint(source)}") from None
    if (tested := test or data_beside(source, "test")) is None:
        return *hold_out_test(train, seed), True
    return train, columns.rows(program.task, [tested], source), False


def _previous(previous: "Program", out: Path, program: "Program") -> "Program | None":
    """The program about to be replaced, if it is this task's from before a change of tools."""
    changed = previous.but(task=program.task).changed_tools or set(previous.task.names) - set(program.task.names)
    if not changed or program.fitted_for or previous.task.name != program.task.name:
        return None
    stale = f"The tools have changed since {out} was compiled, so its thresholds are stale."
    tell(f"{stale} Starting from what it learned.")
    return previous


def _present(compiled: "Compiled", out: Path, folder: RunFolder, track: bool, as_json: bool) -> None:
    from nlt_dspy.lab.tracking.runs import track_compile

    run, spent = compiled.run, compiled.spent
    summary = {"out": str(out), "calls": round(spent.calls), "tokens": round(spent.tokens), "seconds": spent.seconds}
    if as_json:
        told = {"capped": compiled.capped, "changes": compiled.changes, "notes": compiled.notes}
        show_json((output.as_json(run) if run else {}) | summary | told)
    else:
        show("\n".join(["", "What changed:", *(f"  {line}" for line in compiled.changes or ["nothing"]), ""]))
        if run:
            output.show_run(run)
        show("\n".join([*compiled.notes, f"Saved {out} after {spent.calls:,.0f} calls and {spent.seconds:.0f} s."]))
    stored, files = folder.store(run, "compile") if run else (None, None)
    output.tell_where(stored, track_compile(compiled, files) if track else None)
