"""Running a sweep, on threads or on Ray. Only this process writes files or talks to MLflow."""

import logging
import os
import queue
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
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
from nlt_dspy.lab.sweep.spec import Planned
from nlt_dspy.lab.sweep.trial import LEADERBOARD_FILE, Finished, Index, IndexEntry, SweepFolder, Trial, run_trial
from nlt_dspy.lab.tracking.runs import as_note, program_files, run_metrics, summary
from nlt_dspy.lab.tracking.tracker import Entry, Tracker
from nlt_dspy.lm.models import open_lm
from nlt_dspy.program.opening import PROGRAM_FILE, open_program
from nlt_dspy.telemetry import NO_TELEMETRY, RAY_NO_PROBE

Results = Iterator[tuple[Trial, Finished]]
_LOCAL_WORKERS = 2
_FEW_VALIDATION_ROWS = 20


@dataclass
class SweepResult:
    ran: int = 0
    reused: int = 0
    failed: int = 0
    runs: dict[str, Run] = field(default_factory=dict)  # By trial.
    winners: dict[str, tuple[str, Path]] = field(default_factory=dict)  # By task: the trial, and its program.
    notes: list[str] = field(default_factory=list)


def can_run(planned: Planned) -> bool:
    trial = planned.trial
    if trial.task.style.kind != "native" or not trial.model.startswith("local/"):
        return True
    try:
        return open_lm(trial.model).engine.takes_tools
    except InputError:
        return True  # The trial will say why the model cannot be loaded.


@dataclass
class Driver:
    name: str
    folder: SweepFolder
    tracker: Tracker
    progress: Progress

    def run(self, planned: list[Planned], workers: int | None, ray: str | None) -> SweepResult:
        parent = self.tracker.start(f"sweep {self.name}")
        try:
            with Journal(self.folder.path / ".nlt" / "calls.sqlite") as journal:
                return self._run(planned, workers, ray, parent, journal)
        except BaseException:
            self.tracker.finish(parent, Entry(self.name, note="Stopped. Running it again resumes.", failed=True))
            raise

    def _run(
        self, planned: list[Planned], workers: int | None, ray: str | None, parent: str | None, journal: Journal
    ) -> SweepResult:
        swept = SweepResult(notes=_limitations(planned))
        listed = {item.trial.key: _listed(item) for item in planned if can_run(item)}
        self.folder.write_index(Index(name=self.name, trials=tuple(listed.values())))
        swept.reused = sum(self._collect(entry, swept, parent) for entry in listed.values())
        trials = [item.trial for item in planned if can_run(item) and item.trial.key not in swept.runs]
        # A trial that computes here takes every core, and a second one would only distort its latency.
        busy = any(trial.model.startswith("local/") or trial.model == "none" for trial in trials)
        workers = workers or (1 if busy else _LOCAL_WORKERS)
        results = on_ray(trials, ray) if ray and trials else locally(trials, workers, journal)
        self.progress.expect(len(trials))
        self.progress.stage(f"Running {len(trials)} trials, reusing {swept.reused}")
        for trial, finished in results:
            self.folder.record(entry := listed[trial.key], finished)
            title = f"{entry.settings['task']}: {entry.name}"
            if self._collect(entry, swept, parent):
                swept.ran += 1
                self.progress.say(f"  {title}: validation {swept.runs[entry.key].validation:.3f}")
            else:
                swept.failed += 1
                swept.notes.append(f"Failed: {title}. {finished.error}")
                note = as_note([finished.error or ""])
                self.tracker.log(Entry(entry.name, entry.settings, note=note, failed=True), parent)
            self.progress.step()
        if not swept.failed:
            journal.discard()
        swept.runs = {key: swept.runs[key] for key in listed if key in swept.runs}  # Ties go by the file's order.
        self.folder.write_index(Index(name=self.name, trials=tuple(listed.values()), notes=tuple(swept.notes)))
        self._conclude(swept, parent)
        return swept

    def _collect(self, listed: IndexEntry, swept: SweepResult, parent: str | None) -> bool:
        if (run := self.folder.finished(listed)) is None:
            return False
        swept.runs[listed.key] = run
        if parent:
            program = open_program(self.folder.trial(listed.key))
            entry = Entry(run.name, run.settings, run_metrics(run), program_files(program), summary(run, run.notes))
            self.tracker.log(replace(entry, program=program), parent)
        return True

    def _conclude(self, swept: SweepResult, parent: str | None) -> None:
        best: dict[str, str] = {}
        for key in sorted(swept.runs, key=lambda key: rank(swept.runs[key])):
            best.setdefault(swept.runs[key].settings["task"], key)
        runs = list(swept.runs.values())
        files = {
            REPORT_FILE: report_of(runs, self.name, swept.notes, ranked=True),
            LEADERBOARD_FILE: leaderboard_csv(runs),
        }
        for task, key in best.items():
            name = "best.json" if len(best) == 1 else f"best-{re.sub(r'[^a-z0-9]+', '-', task.lower()).strip('-')}.json"
            name = f"best-{key}.json" if name in files else name
            files[name] = read_text(self.folder.trial(key) / PROGRAM_FILE)
            swept.winners[task] = key, self.folder.path / name
        for name, text in files.items():
            self.folder.file(name).write(text)
        counts = {"ran": swept.ran, "reused": swept.reused, "failed": swept.failed}
        winners = {
            f"winner {number}": f"{task}: {swept.runs[key].name}" for number, (task, key) in enumerate(best.items(), 1)
        }
        self.tracker.finish(parent, Entry(self.name, winners, counts, files, as_note(swept.notes), failed=not runs))


def _limitations(planned: list[Planned]) -> list[str]:
    notes = []
    if skipped := dict.fromkeys(item.name for item in planned if not can_run(item)):
        notes.append(f"Not measured, as the model's chat template has no native tools: {'; '.join(skipped)}.")
    if (rows := min(len(item.trial.validation) for item in planned)) < _FEW_VALIDATION_ROWS:
        notes.append(
            f"Too few validation rows ({rows}) to trust the order or the winner. Raise validation_rows, or add rows."
        )
    return notes


def _listed(planned: Planned) -> IndexEntry:
    settings = {"task": planned.labels["task"], "trial": planned.trial.key}
    if "size" in planned.labels:  # Trials that differ only in size and seed make one learning curve.
        settings["series"] = planned.name_without("size", "seed")
    return IndexEntry(key=planned.trial.key, name=planned.name, settings=settings)


def locally(trials: Sequence[Trial], workers: int, journal: Journal) -> Results:
    """Threads, because trials mostly wait, and so that an in-process model is loaded once."""
    waiting, done = iter(list(trials)), queue.SimpleQueue[tuple[Trial, Finished]]()

    def work() -> None:
        for trial in waiting:
            try:
                done.put((trial, run_trial(trial, journal)))
            except BaseException as error:  # A thread that died would leave the driver waiting for good.
                done.put((trial, Finished(error=repr(error))))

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
    with redirect_stdout(sys.stderr):  # Ray prints its news, such as a node's death, among the results.
        yield from _on_ray(trials, address)


def _on_ray(trials: Sequence[Trial], address: str) -> Results:
    import ray

    environment = {name: os.environ[name] for name in NO_TELEMETRY | RAY_NO_PROBE}
    try:
        _check_reachable(address)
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
                result = Finished(error=f"Ray: {str(error).strip().splitlines()[-1]}")
            yield running.pop(ready), result
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray would wait minutes for a head that is not there."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:
        socket.create_connection((where.hostname, where.port), timeout=10).close()
