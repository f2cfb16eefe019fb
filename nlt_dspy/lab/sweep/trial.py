"""One trial of a sweep, and the folder that stores the results."""

import json
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import dspy
from pydantic import Field

from nlt_dspy.errors import InputError, NltError
from nlt_dspy.files import read_json, write_text
from nlt_dspy.lab.compiling.estimate import Estimate, arguments_cost, selection_cost
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.pipeline import compile_program
from nlt_dspy.lab.data.splits import covering
from nlt_dspy.lab.measuring.evaluation import Evaluator, rows_by_tool
from nlt_dspy.lab.measuring.run import RUN_FILE, Run, read_run
from nlt_dspy.lab.optimizers.demos import with_demos
from nlt_dspy.lab.optimizers.recipe import RETRY_MARGIN, Recipe
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.report.page import REPORT_FILE
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import Meter, outages_as_errors
from nlt_dspy.lm.models import NO_MODEL, has_api_base, open_lm, with_options
from nlt_dspy.outputs import Output, report_file
from nlt_dspy.program.opening import PROGRAM_FILE, open_program, without_format
from nlt_dspy.program.program import FORMAT, Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.settings import Frozen, digest

# For comparing styles as they are: no thresholds, and either no demos or the same ones for every style.
UNFITTED = ("untuned", "fixed-demos")
_FIXED_DEMOS = 8
INDEX_FILE, ERROR_FILE, LEADERBOARD_FILE = "sweep.json", "error.txt", "leaderboard.csv"


class Finished(NamedTuple):
    """Plain data, as it crosses between machines."""

    run: dict[str, Any] | None = None
    program: str = ""
    error: str | None = None


class Trial(Frozen):
    """It holds all that it needs and returns all that it makes, so a worker needs no shared files."""

    task: Task
    model: str
    api_base: str | None
    teacher: str | None
    teacher_api_base: str | None
    optimizer: str
    recipe: dict[str, Any]
    repeats: int
    threads: int | None
    train: tuple[Row, ...]
    validation: tuple[Row, ...]
    test: tuple[Row, ...]

    @cached_property
    def key(self) -> str:
        # As text, since the order of a schema's properties reaches the prompt.
        return digest([version("nlt-dspy"), self.model_dump_json(exclude={"threads"})])

    def estimate(self) -> Estimate:
        """Refuses caps that leave no room for the validation and the test."""
        if (lm := self._lm()) is None:
            return Estimate()
        recipe, measuring = self._recipe, self._measuring_cost(lm)
        if cap := recipe.broken_by(measuring * RETRY_MARGIN):
            raise InputError(
                f"{cap} is too small: a trial's validation and test alone take {Estimate.of(measuring, lm)}. "
                "Raise it, or lower validation_rows, test_rows or repeats."
            )
        tested = Estimate.of(measuring, lm)
        return tested if self.optimizer in UNFITTED else tested + self._inputs(lm).estimate()

    @property
    def _recipe(self) -> Recipe:
        optimizer = "none" if self.optimizer in UNFITTED else self.optimizer
        return Recipe.parse(self.recipe | {"optimizer": optimizer, "threads": self.threads}, "sweep")

    def _measuring_cost(self, lm: dspy.BaseLM) -> Spend:
        demos = 0 if self.optimizer in ("untuned", "none") else _FIXED_DEMOS
        each = selection_cost(Program(task=self.task), list(self.train), lm, demos)
        test = each * len(self.test) + arguments_cost(self.task, self.test, lm)
        return each * len(self.validation) + test * self.repeats

    def _lm(self) -> dspy.BaseLM | None:
        if self.model.lower() == NO_MODEL:
            return None
        return with_options(open_lm(self.model, self.api_base), self.task.lm_options)

    def _inputs(self, lm: dspy.BaseLM | None) -> Inputs:
        recipe = self._recipe
        if lm:  # How long a call takes is not known yet, so half of the time is kept back.
            recipe = recipe.less(self._measuring_cost(lm) * RETRY_MARGIN + Spend(seconds=(recipe.max_time or 0) / 2))
        teacher = open_lm(self.teacher, self.teacher_api_base) if self.teacher and lm else None
        return Inputs(Program(task=self.task), lm, list(self.train), [], recipe, teacher, compare=False)

    def run(self, journal: Journal | None) -> Finished:
        lm, notes, meter = self._lm(), [], Meter(self._recipe)
        settings: dict[str, Any] = {
            "optimizer": self.optimizer,
            "train_rows": len(self.train),
            "seed": self.recipe["seed"],
        }
        if self.optimizer in UNFITTED:
            count = 0 if self.optimizer == "untuned" else self.recipe["demos"] or _FIXED_DEMOS
            program = Program(task=self.task.but(model=self.model, needs_api_base=has_api_base(lm)))
            program = with_demos(program, covering(self.train, count, self.recipe["seed"]))
        else:
            compiled = compile_program(self._inputs(lm), Progress(False), journal)
            program, notes = compiled.program, compiled.notes
            meter.adjust(compiled.spent)
            settings |= {"compile_calls": round(compiled.spent.calls), "compile_seconds": round(compiled.spent.seconds)}
        validation = self._answers(program, lm, meter, self.validation, arguments=False)
        runs = [self._answers(program, lm, meter, self.test, arguments=True) for _ in range(self.repeats)]
        outcomes = tuple(row.but(repeat=number) for number, run in enumerate(runs) for row in run.outcomes)
        settings["validation_tokens"] = validation.metrics["input_tokens"] + validation.metrics["output_tokens"]
        settings = runs[0].settings | settings | {"data_hash": digest(self.train)}
        run = runs[0].but(
            training_rows=rows_by_tool(self.task, self.train),
            outcomes=outcomes,
            settings=settings,
            validation=validation.micro_f1,
            notes=(*notes, *runs[0].notes),
        )
        return Finished(json.loads(run.to_text()), program.to_text())

    def _answers(
        self, program: Program, lm: dspy.BaseLM | None, meter: Meter, rows: tuple[Row, ...], arguments: bool
    ) -> Run:
        meter.journal.clear()  # So that each repeat reaches the model.
        run = Evaluator(lm, meter, self.threads, Progress(False)).evaluate(program, rows, {}, arguments)
        if run is None or len(run.outcomes) < len(rows):  # Its figures could not be set beside the other trials'.
            raise InputError("A cap was reached before the validation and the test were done. Raise it.")
        return run


def run_trial(trial: Trial, journal: Journal | None = None) -> Finished:
    try:
        with outages_as_errors():
            return trial.run(journal)
    except Exception as error:
        return Finished(error=str(error) if isinstance(error, NltError) else f"{type(error).__name__}: {error}")


class IndexEntry(Frozen):
    key: str = Field(pattern="^[0-9a-f]+$")
    name: str
    settings: dict[str, Any]  # Labels, which are no part of the hash.


class Index(Frozen):
    format: int = FORMAT
    name: str
    trials: tuple[IndexEntry, ...]
    notes: tuple[str, ...] = ()


class SweepFolder:
    """A subfolder for each trial, and an index of those that the sweep last asked for."""

    def __init__(self, path: Path, force: bool = False) -> None:
        self.path, self._force, self._files = path, force, dict[str, Output]()

    def check(self) -> None:
        """Refuses, before any trial runs, to replace what the user put here or has changed."""
        winners = [path.name for pattern in ("best.json", "best-*.json") for path in self.path.glob(pattern)]
        for name in (INDEX_FILE, REPORT_FILE, LEADERBOARD_FILE, *winners):
            self.file(name).check()

    def file(self, name: str) -> Output:
        return self._files.setdefault(name, report_file(self.path / name, self._force))

    def trial(self, key: str) -> Path:
        return self.path / "trials" / key

    def finished(self, listed: IndexEntry) -> Run | None:
        """None for a trial that has not run, failed, or whose files are damaged."""
        try:
            run = read_run(self.trial(listed.key))
            open_program(self.trial(listed.key) / PROGRAM_FILE)
        except InputError:
            return None
        return run.but(name=listed.name, settings=run.settings | listed.settings)

    def record(self, listed: IndexEntry, finished: Finished) -> None:
        folder = self.trial(listed.key)
        if finished.run is None:
            write_text(folder / ERROR_FILE, f"{finished.error}\n", private=True)
            return
        write_text(folder / PROGRAM_FILE, finished.program, private=True)
        # Last, since it marks the trial as finished.
        run = json.dumps(finished.run | {"name": listed.name}, ensure_ascii=False)
        write_text(folder / RUN_FILE, run + "\n", private=True)
        (folder / ERROR_FILE).unlink(missing_ok=True)

    def write_index(self, index: Index) -> None:
        self.file(INDEX_FILE).write(index.model_dump_json(indent=1) + "\n")

    def read(self) -> tuple[Index, list[Run]]:
        data, where = read_json(self.path / INDEX_FILE), str(self.path / INDEX_FILE)
        index = Index.parse(without_format(data, where)[1], where)
        return index, list(filter(None, map(self.finished, index.trials)))
