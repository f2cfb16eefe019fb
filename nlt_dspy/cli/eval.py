"""nlt eval, and nlt report on the runs that it stores"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nlt_dspy import lab
from nlt_dspy.cli import options, output
from nlt_dspy.cli.destinations import RunFolder
from nlt_dspy.cli.output import show, show_json, tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.outputs import report_file

_ROWS_SHOWN = 30


def eval(
    program: options.Source,
    data: Annotated[str | None, Option(help="Labelled rows. By default a task folder's test.*")] = None,
    task: Annotated[
        Path | None, Option(exists=True, help="The task whose corrections apply, if it is not found.")
    ] = None,
    min_f1: Annotated[float | None, Option(min=0, max=1, help="Exit 1 if micro-F1 is lower.")] = None,
    against: Annotated[str | None, Option(help="Exit 1 if it is clearly worse than this program.")] = None,
    tolerance: Annotated[float, Option(min=0, max=1, help="How much worse --against allows.")] = 0.0,
    check_demands: Annotated[
        bool, Option("--check-demands", help="Exit 1 if a min_recall, min_precision or max_false_calls is missed.")
    ] = False,
    compare: Annotated[bool, Option(help="For a program with a screen, also run its parts.")] = True,
    cache_price: Annotated[
        float | None, Option(min=0, max=1, help="Give the gateway's bill, with a cached token at this price: say 0.1.")
    ] = None,
    *,
    model: options.Model,
    threads: options.Threads = None,
    columns: options.ColumnNames,
    run: options.RunFolder = None,
    track: options.Track = True,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Score a program on labelled messages.

    \b
    nlt eval shop.json --data test.csv --min-f1 0.85
    nlt eval new.json --data test.csv --against models:/shop@champion
    """
    require("lab")
    from nlt_dspy.gateway.bill import CACHE_PRICE
    from nlt_dspy.lab.data.corrections import corrected_task
    from nlt_dspy.lab.data.tables import data_beside
    from nlt_dspy.lab.measuring.evaluation import asks_for_narrowing, measure
    from nlt_dspy.lab.measuring.gate import GateResult, ReleaseGate

    folder = RunFolder(run, force)
    selector, rival = model.load(program), model.load(against) if against else None
    opened = selector.program
    if rival:
        rival.get_lm()  # If it lacks its address, say so before the first program is scored.
    if (source := data or (Path(program).is_dir() and data_beside(program, "test"))) in (None, False):
        raise InputError("There are no rows to score. Name a file with --data.")
    gate = ReleaseGate(opened.task, rival.task) if rival else None
    task = task or corrected_task(opened.task.name, program, str(source))
    rows = columns.rows(gate.task_for_rows if gate else opened.task, [str(source)], task or program)
    cache_price = CACHE_PRICE if as_json and cache_price is None else cache_price
    narrowing = as_json or asks_for_narrowing(opened.task)
    scored = measure(selector, rows, compare and opened.screen is not None, threads, True, cache_price, narrowing)
    other, verdict = None, GateResult({}, [], [])
    if rival and gate:
        other = measure(rival, gate.rows_for_rival(rows), False, threads, True, narrowing=False).but(name=against)
        verdict = gate.judge(scored, other, tolerance)
    missed = [*_missed_alone(scored, other, min_f1), *verdict.missed]
    missed += [text.removeprefix("Missed: ").rstrip(".") for text in scored.missed_demands if check_demands]
    scored = scored.but(others=(*scored.others, *filter(None, [other])))
    if as_json:
        show_json(output.as_json(scored) | verdict.figures | {"passed": not missed})
    else:
        output.show_run(scored, wrong=True)
        for note in (*scored.notes, *verdict.lines):
            show(note)
    output.tell_where(folder.store(scored, "eval"), None)
    if track:
        from nlt_dspy.lab.tracking.runs import track_evaluation

        output.tell_where(None, track_evaluation(scored, opened, rows))
    if missed:
        tell(f"Gate missed: {'; '.join(missed)}.")
        raise Exit(1)


def _missed_alone(run: "lab.Run", other: "lab.Run | None", least: float | None) -> list[str]:
    missed = [f"micro-F1 {run.micro_f1:.4f} is under {least:g}"] if least and run.micro_f1 < least else []
    for side in filter(None, [run, other]):  # Anything would beat a rival that never answered.
        if side.metrics["failed"] == side.metrics["rows"]:
            missed.append(f"every row failed for {side.name}. {side.outcomes[0].error}".rstrip("."))
    return missed


def report(
    runs: Annotated[list[Path], Argument(help="Folders that compile, eval or sweep wrote.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    force: options.Force = False,
) -> None:
    """Write an HTML report. Given two runs, compare them and list the rows that changed.

    \b
    nlt report runs/before runs/after
    """
    require("lab")
    from nlt_dspy.lab.measuring.run import read_run
    from nlt_dspy.lab.report.advice import rank
    from nlt_dspy.lab.report.page import report_of
    from nlt_dspy.lab.sweep.trial import INDEX_FILE, SweepFolder

    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: the report is a page. End the name with .html")
    file = report_file(out, force)
    file.check()
    sweeps = {path: SweepFolder(path).read() for path in runs if (path / INDEX_FILE).exists()}
    for path, (_, trials) in sweeps.items():
        if not trials:
            raise InputError(f"{path}: no trial of this sweep has finished. Run it again.")
    if len(runs) == 1:
        index, found = sweeps.get(runs[0]) or (None, [read_run(runs[0])])
        page = report_of(found, index.name, index.notes, ranked=True) if index else report_of(found)
    else:  # Among other runs, a sweep stands for its winner.
        found = [(min(sweeps[p][1], key=rank) if p in sweeps else read_run(p)).but(name=str(p)) for p in runs]
        page = report_of(found)
    file.write(page)
    if len(runs) == 2:
        _show_changes(*found)
    tell(f"Report: {out}")


def _show_changes(before: "lab.Run", after: "lab.Run") -> None:
    from nlt_dspy.lab.measuring.outcome import difference_in_words, paired_difference
    from nlt_dspy.lab.report.page import changed_rows

    if (paired := paired_difference(after.table, before.table)) is None:
        return show("The runs have no message in common, so nothing can be paired.")
    changed = changed_rows(before, after)
    show(f"{after.name} against {before.name}: {difference_in_words(paired)}. Rows that changed: {len(changed)}.")
    for old, new in changed[:_ROWS_SHOWN]:
        fate = "fixed" if new.exact else "broke" if old.exact else "still wrong"
        was, now = ("failed" if row.error else ", ".join(row.tools) or "no tool" for row in (old, new))
        show(f"  {fate}: {new.message[:70]!r}: {was} -> {now}")
    return None
