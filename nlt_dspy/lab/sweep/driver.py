"""Running a sweep, on threads or on Ray. Only this process writes files or talks to MLflow."""

import logging
import os
import queue
import re
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from nlt_dspy.concurrency import in_thread
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.extras import require
from nlt_dspy.files import read_text
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.report.advice import rank
from nlt_dspy.lab.report.page import REPORT_FILE, leaderboard_csv, report_of
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.sweep.trial import LEADERBOARD_FILE, Finished, SweepFolder, Trial, run_trial
from nlt_dspy.program.opening import PROGRAM_FILE, open_program
from nlt_dspy.telemetry import NO_TELEMETRY, RAY_NO_PROBE

Results = Iterator[tuple[Trial, Finished]]
_LOCAL_WORKERS = 2
_FEW_VALIDATION_ROWS = 20


class SweepResult(NamedTuple):
    counts: dict[str, int]  # Of the trials that ran, were reused, and failed.
    runs: list[Run]  # In the file's order, which settles ties.
    winners: dict[str, tuple[Run, Path]]  # By task, with the file of the program.
    failed: list[tuple[Trial, str]]
    notes: list[str]
    seconds: float


def run_sweep(
    name: str, planned: list[Trial], folder: SweepFolder, workers: int | None, ray: str | None, progress: Progress
) -> SweepResult:
    trials, notes, started = [trial for trial in planned if trial.can_run], _limitations(planned), time.monotonic()
    folder.write_index(name, trials, notes)
    missing, failed = [trial for trial in trials if not folder.finished(trial.listed)], []
    progress.begin(f"Running {len(missing)} trials, reusing {len(trials) - len(missing)}", len(missing))
    # A trial that computes here takes every core, and a second one would only distort its latency.
    is_busy = any(trial.model.startswith("local/") or trial.model == "none" for trial in missing)
    workers = workers or (1 if is_busy else _LOCAL_WORKERS)
    # Ray prints its news, such as a node's death, where the results go.
    with Journal(folder.path / ".nlt" / "calls.sqlite") as journal, redirect_stdout(sys.stderr):
        for trial, finished in on_ray(missing, ray) if ray and missing else locally(missing, workers, journal):
            folder.record(trial.key, finished)
            title = f"{trial.labels['task']}: {trial.name}"
            if isinstance(finished, str):
                failed.append((trial, finished))
                notes.append(f"Failed: {title}. {finished}")
            else:
                progress.say(f"  {title}: validation {finished[0].validation:.3f}")
            progress.step()
        if not failed:
            journal.discard()
    folder.write_index(name, trials, notes)
    runs = folder.read()[1]
    folder.file(REPORT_FILE).write(report_of(runs, name, notes, ranked=True))
    folder.file(LEADERBOARD_FILE).write(leaderboard_csv(runs))
    counts = {"ran": len(missing) - len(failed), "reused": len(trials) - len(missing), "failed": len(failed)}
    return SweepResult(counts, runs, _save_winners(runs, folder), failed, notes, time.monotonic() - started)


def _limitations(planned: list[Trial]) -> list[str]:
    notes = []
    if skipped := dict.fromkeys(trial.name for trial in planned if not trial.can_run):
        notes.append(f"Not measured, as the model's chat template has no native tools: {'; '.join(skipped)}.")
    if (rows := min(len(trial.validation) for trial in planned)) < _FEW_VALIDATION_ROWS:
        notes.append(
            f"Too few validation rows ({rows}) to trust the order or the winner. Raise validation_rows, or add rows."
        )
    return notes


def _save_winners(runs: list[Run], folder: SweepFolder) -> dict[str, tuple[Run, Path]]:
    tasks, winners = dict.fromkeys(run.settings["task"] for run in runs), dict[str, tuple[Run, Path]]()
    for task in tasks:
        best = min((run for run in runs if run.settings["task"] == task), key=rank)
        name = "best.json" if len(tasks) == 1 else f"best-{re.sub(r'[^a-z0-9]+', '-', task.lower()).strip('-')}.json"
        if any(path.name == name for _, path in winners.values()):
            name = f"best-{best.settings['trial']}.json"
        folder.file(name).write(read_text(folder.trial(best.settings["trial"]) / PROGRAM_FILE))
        winners[task] = best, folder.path / name
    return winners


def track_sweep(name: str, swept: SweepResult, folder: SweepFolder) -> str | None:
    """As one MLflow run, with a child for each trial."""
    from nlt_dspy.lab.tracking.runs import as_note, entry_of
    from nlt_dspy.lab.tracking.tracker import Entry, track

    def trials() -> Iterator[Entry]:
        for run in swept.runs:
            program = open_program(folder.trial(run.settings["trial"]))
            yield entry_of(run.name, run, program)._replace(program=program)
        for trial, error in swept.failed:
            yield Entry(trial.name, trial.listed.settings, note=as_note([error]), failed=True)

    written = [REPORT_FILE, LEADERBOARD_FILE, *(path.name for _, path in swept.winners.values())]
    files = {file: read_text(folder.path / file) for file in written}
    winners = {f"winner {n}": f"{task}: {run.name}" for n, (task, (run, _)) in enumerate(swept.winners.items(), 1)}
    entry = Entry(f"sweep {name}", winners, swept.counts, files, as_note(swept.notes), not swept.runs, swept.seconds)
    return track(name, entry._replace(children=trials()))


def locally(trials: Sequence[Trial], workers: int, journal: Journal) -> Results:
    """Threads, because trials mostly wait, and so that an in-process model is loaded once."""
    waiting, done = iter(trials), queue.SimpleQueue[tuple[Trial, Finished]]()

    def work() -> None:
        for trial in waiting:
            done.put((trial, run_trial(trial, journal)))

    for _ in range(min(workers, len(trials))):
        in_thread(work)
    try:
        for _ in trials:
            yield done.get()
    finally:
        list(waiting)  # After an interrupt, no further trial starts.


def on_ray(trials: Sequence[Trial], address: str) -> Results:
    """Ray runs a trial again elsewhere if its node dies."""
    if address.strip().lower() == "local":  # Ray would start a head, which asks cloud metadata addresses where it runs.
        raise InputError("--ray takes the address of a running cluster. For trials on this machine, use --workers.")
    for name, value in (NO_TELEMETRY | RAY_NO_PROBE).items():
        os.environ.setdefault(name, value)  # Before Ray is imported, which is when it reads them.
    require("ray")
    import ray

    environment = {name: os.environ[name] for name in NO_TELEMETRY | RAY_NO_PROBE}
    try:
        if (head := urlsplit(address if "://" in address else f"//{address}")).port:
            socket.create_connection((head.hostname, head.port), timeout=10).close()  # Ray would wait for minutes.
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": environment})
    except (OSError, ValueError, RuntimeError) as error:
        raise NltError(f"No Ray cluster answers at {address} ({str(error)[:200]}). Check `ray status`.") from None
    try:
        remote = ray.remote(num_cpus=1, max_retries=3)(run_trial)
        running = {remote.remote(trial): trial for trial in trials}
        while running:
            ready = ray.wait(list(running))[0][0]
            try:
                result = ray.get(ready)
            except ray.exceptions.RayError as error:
                result = f"Ray: {str(error).strip().splitlines()[-1]}"
            yield running.pop(ready), result
    finally:
        ray.shutdown()
