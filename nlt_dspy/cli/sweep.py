"""nlt sweep"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from nlt_dspy.cli import options, output
from nlt_dspy.cli.destinations import slug
from nlt_dspy.cli.output import show, show_json, show_table
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require

if TYPE_CHECKING:
    from nlt_dspy.lab.sweep.driver import SweepResult
    from nlt_dspy.lab.sweep.trial import Trial


def sweep(
    file: Annotated[Path, Argument(help="The sweep's YAML file.")],
    out: Annotated[
        Path | None, Option(help="Its folder. By default runs/NAME. Finished trials there are reused.")
    ] = None,
    model: Annotated[str | None, Option(help="Use this model in place of the file's.")] = None,
    api_base: options.ApiBase = None,
    teacher_api_base: Annotated[str | None, Option(help="The teacher's server.")] = None,
    *,
    settings: options.ModelSettings,
    none_label: options.NoneLabel = None,
    workers: Annotated[int | None, Option(min=1, help="Trials at once on this machine.")] = None,
    threads: options.Threads = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")] = None,
    dry_run: options.DryRun = False,
    track: options.Track = True,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Compare models, styles and optimizers, and keep the winner. Running it again resumes.

    \b
    nlt sweep experiments/quick.yaml
    nlt sweep experiments/nlt-vs-json.yaml --model openai/gpt-5.4-mini --dry-run
    """
    require("lab")
    from nlt_dspy.lab.progress import Progress
    from nlt_dspy.lab.sweep.driver import run_sweep, track_sweep
    from nlt_dspy.lab.sweep.spec import plan_trials, read_sweep
    from nlt_dspy.lab.sweep.trial import SweepFolder

    spec = read_sweep(file, model, teacher_api_base=teacher_api_base, threads=threads, **asdict(settings))
    planned, name = plan_trials(spec, file, api_base, options.ColumnNames(none_label=none_label).read), str(spec.name)
    if api_base and not any(trial.api_base for trial in planned):
        raise InputError("--api-base: none of this sweep's models uses a server. Name the server's with --model.")
    if dry_run:
        return _estimate(planned, as_json)
    if not spec.unlimited:
        for trial in planned:
            trial.estimate()  # Refuses caps that are too small, before any trial spends.
    folder = SweepFolder(out or Path("runs", slug(name)), force)
    folder.check()
    with Progress(True) as progress:
        swept = run_sweep(name, planned, folder, workers, ray, progress)
    if as_json:
        trials = [{"name": run.name, "validation": run.validation, **run.settings, **run.metrics} for run in swept.runs]
        winners = {
            task: {"trial": run.settings["trial"], "program": str(path)} for task, (run, path) in swept.winners.items()
        }
        show_json(swept.counts | {"out": str(folder.path), "winners": winners, "notes": swept.notes, "trials": trials})
    else:
        _show(swept)
    output.tell_where(folder.path, track_sweep(name, swept, folder) if track else None)
    raise Exit(1 if swept.failed else 0)


def _estimate(planned: list["Trial"], as_json: bool) -> None:
    from nlt_dspy.lab.compiling.estimate import Estimate

    trials = [(trial.labels["task"], trial.name, trial.estimate()) for trial in planned if trial.can_run]
    total = sum((estimate for *_, estimate in trials), Estimate())
    if as_json:
        listed = [{"task": task, "name": name, **asdict(cost)} for task, name, cost in trials]
        return show_json({"trials": listed, **asdict(total)})
    rows = ([f"{task}: {name}", cost.calls, cost.tokens, cost.money] for task, name, cost in trials)
    show_table(["Trial", "calls", "tokens", "cost"], rows)
    return show(f"{len(trials)} trials would take {total}.")


def _show(swept: "SweepResult") -> None:
    from nlt_dspy.lab.report.advice import rank, sweep_verdict

    for task, (_, path) in swept.winners.items():
        runs = sorted((run for run in swept.runs if run.settings["task"] == task), key=rank)
        rows = (
            [run.name, run.validation, output.with_interval(run, "micro_f1"), run.exact_match, *output.costs(run)]
            for run in runs
        )
        show_table([task, "validation", "test micro-F1 (95%)", "exact", "LM calls", "tokens", "ms"], rows)
        show(f"{sweep_verdict(runs)}\nSaved as {path}\n")
    show("\n".join([*swept.notes, "Trials: {ran} ran, {reused} reused, {failed} failed.".format(**swept.counts)]))
