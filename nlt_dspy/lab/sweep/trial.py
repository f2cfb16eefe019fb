"""One trial of a sweep, and the folder that stores the results."""

from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dspy
from pydantic import Field

from nlt_dspy.errors import InputError, NltError
from nlt_dspy.files import read_json, write_text
from nlt_dspy.lab.compiling.estimate import Estimate, arguments_cost, estimate_compile, selection_cost
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.pipeline import compile_program
from nlt_dspy.lab.data.splits import covering
from nlt_dspy.lab.measuring.evaluation import Evaluator, rows_by_tool
from nlt_dspy.lab.measuring.run import Run, read_run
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
Finished = tuple[Run, str] | str  # A trial's run and the text of its program, or why it failed.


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
    train: list[Row]
    validation: list[Row]
    test: list[Row]
    name: str = ""
    labels: dict[str, str] = Field(default={})  # For the report.

    @cached_property
    def key(self) -> str:
        # As text, since the order of a schema's properties reaches the prompt.
        return digest([version("nlt-dspy"), self.model_dump_json(exclude={"threads", "name", "labels"})])

    @property
    def listed(self) -> "IndexEntry":
        return IndexEntry(key=self.key, name=self.name, settings=self.labels | {"trial": self.key})

    @property
    def can_run(self) -> bool:
        """False if it needs native tools, and the model's chat template has none."""
        with suppress(InputError):  # The trial will say why the model cannot be loaded.
            if self.task.style.kind == "native" and self.model.startswith("local/"):
                return open_lm(self.model).engine.takes_tools
        return True

    def estimate(self) -> Estimate:
        """Refuses caps that leave no room for the validation and the test."""
        if (lm := self._lm()) is None:
            return Estimate()
        tested = Estimate.of(measuring := self._measuring_cost(lm), lm)
        if cap := self._recipe.broken_by(measuring * RETRY_MARGIN):
            raise InputError(
                f"{cap} is too small: a trial's validation and test alone take {tested}. "
                "Raise it, or lower validation_rows, test_rows or repeats."
            )
        return tested if self.optimizer in UNFITTED else tested + estimate_compile(self._inputs(lm))

    def run(self, journal: Journal | None) -> tuple[Run, str]:
        lm, notes, meter, seed = self._lm(), [], Meter(self._recipe), self.recipe["seed"]
        settings = {"optimizer": self.optimizer, "train_rows": len(self.train), "seed": seed}
        if self.optimizer in UNFITTED:
            count = 0 if self.optimizer == "untuned" else self.recipe["demos"] or _FIXED_DEMOS
            program = Program(task=self.task.but(model=self.model, needs_api_base=has_api_base(lm)))
            program = with_demos(program, covering(self.train, count, seed))
        else:
            compiled = compile_program(self._inputs(lm), Progress(False), journal)
            program, notes = compiled.program, compiled.notes
            meter.adjust(compiled.spent)
            settings |= {"compile_calls": round(compiled.spent.calls), "compile_seconds": round(compiled.spent.seconds)}

        def answers(rows: list[Row], arguments: bool) -> Run:
            meter.journal.clear()  # So that each repeat reaches the model.
            run = Evaluator(lm, meter, self.threads, Progress(False)).evaluate(program, rows, {}, arguments)
            if run is None or len(run.outcomes) < len(rows):  # Its figures could not be set beside the other trials'.
                raise InputError("A cap was reached before the validation and the test were done. Raise it.")
            return run

        validation, tests = answers(self.validation, False), [answers(self.test, True) for _ in range(self.repeats)]
        run = tests[0].but(
            name=self.name,
            training_rows=rows_by_tool(self.task, self.train),
            outcomes=tuple(row.but(repeat=number) for number, test in enumerate(tests) for row in test.outcomes),
            settings=tests[0].settings
            | settings
            | {"validation_tokens": validation.tokens, "data_hash": digest(self.train)},
            validation=validation.micro_f1,
            notes=(*notes, *tests[0].notes),
        )
        return run, program.to_text()

    @property
    def _recipe(self) -> Recipe:
        optimizer = "none" if self.optimizer in UNFITTED else self.optimizer
        return Recipe.parse(self.recipe | {"optimizer": optimizer, "threads": self.threads}, "sweep")

    def _lm(self) -> dspy.BaseLM | None:
        return (
            None if self.model == NO_MODEL else with_options(open_lm(self.model, self.api_base), self.task.lm_options)
        )

    def _measuring_cost(self, lm: dspy.BaseLM) -> Spend:
        demos = 0 if self.optimizer in ("untuned", "none") else _FIXED_DEMOS
        each = selection_cost(Program(task=self.task), self.train, lm, demos)
        test = each * len(self.test) + arguments_cost(self.task, self.test, lm)
        return each * len(self.validation) + test * self.repeats

    def _inputs(self, lm: dspy.BaseLM | None) -> Inputs:
        recipe = self._recipe
        if lm:  # How long a call takes is not known yet, so half of the time is kept back.
            recipe = recipe.less(self._measuring_cost(lm) * RETRY_MARGIN + Spend(seconds=(recipe.max_time or 0) / 2))
        teacher = open_lm(self.teacher, self.teacher_api_base) if self.teacher and lm else None
        return Inputs(Program(task=self.task), lm, self.train, [], recipe, teacher, compare=False)


def run_trial(trial: Trial, journal: Journal | None = None) -> Finished:
    try:
        with outages_as_errors():
            return trial.run(journal)
    except BaseException as error:  # A worker that died would leave the driver waiting for good.
        return str(error) if isinstance(error, NltError) else f"{type(error).__name__}: {error}"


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

    def record(self, key: str, finished: Finished) -> None:
        folder = self.trial(key)
        if isinstance(finished, str):
            write_text(folder / ERROR_FILE, f"{finished}\n", private=True)
        else:
            write_text(folder / PROGRAM_FILE, finished[1], private=True)
            finished[0].save(folder)  # Last, since it marks the trial as finished.
            (folder / ERROR_FILE).unlink(missing_ok=True)

    def write_index(self, name: str, trials: list[Trial], notes: list[str]) -> None:
        index = Index(name=name, trials=tuple(trial.listed for trial in trials), notes=tuple(notes))
        self.file(INDEX_FILE).write(index.model_dump_json(indent=1) + "\n")

    def read(self) -> tuple[Index, list[Run]]:
        data, where = read_json(self.path / INDEX_FILE), str(self.path / INDEX_FILE)
        index = Index.parse(without_format(data, where)[1], where)
        return index, list(filter(None, map(self.finished, index.trials)))
