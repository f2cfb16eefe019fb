"""A sweep file, and the trials that it asks for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.files import read_yaml
from nlt_dspy.lab.data.corrections import Corrections
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.lab.data.reading import read_data
from nlt_dspy.lab.data.splits import apart_from, hold_out_test, sample, split
from nlt_dspy.lab.data.tables import data_beside
from nlt_dspy.lab.optimizers import OPTIMIZERS
from nlt_dspy.lab.optimizers.recipe import optimizer_name
from nlt_dspy.lab.spending.budget import Budget
from nlt_dspy.lab.sweep.trial import UNFITTED, Trial
from nlt_dspy.lm.models import NO_MODEL, check_api_base, full_name, open_lm, teacher_beside
from nlt_dspy.program.opening import open_program, task_file
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Effort, ScreenSettings, Style, Task, Temperature

ORIGINAL = "original"
_LM_AXES = ("temperature", "reply_tokens", "reasoning_effort")
_Many = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class _Point(NamedTuple):
    """One value from each axis."""

    model: str
    style: str | None
    optimizer: str
    budget: str
    size: int | None
    seed: int
    wording: str
    temperature: float | None
    reply_tokens: int | None
    reasoning_effort: str | None


class Sweep(Budget):
    """The caps hold for each trial: its compile, its validation and its test together."""

    name: str | None = None
    tasks: Annotated[tuple[str, ...], _Many] = Field(min_length=1)
    models: Annotated[tuple[str, ...], _Many] = ()
    styles: dict[str, Style] = Field(default_factory=dict)
    optimizers: Annotated[tuple[str, ...], _Many] = Field(default=("auto",), min_length=1)
    budget: Annotated[tuple[Literal["light", "medium", "heavy"], ...], _Many] = Field(default=("light",), min_length=1)
    sizes: Annotated[tuple[PositiveInt | None, ...], _Many] = Field(default=(None,), min_length=1)
    seeds: Annotated[tuple[NonNegativeInt, ...], _Many] = Field(default=(0,), min_length=1)
    wordings: Annotated[tuple[str, ...], _Many] = Field(default=(ORIGINAL,), min_length=1)
    repeats: int = Field(default=1, ge=1, le=1000)
    temperature: Annotated[tuple[Temperature | None, ...], _Many] = Field(default=(None,), min_length=1)
    reply_tokens: Annotated[tuple[PositiveInt | None, ...], _Many] = Field(default=(None,), min_length=1)
    reasoning_effort: Annotated[tuple[Effort | None, ...], _Many] = Field(default=(None,), min_length=1)
    deadline: PositiveFloat | None = None
    teacher: str | None = None
    teacher_api_base: str | None = None
    threads: PositiveInt | None = None
    demos: PositiveInt | None = None
    screen: ScreenSettings | None = None
    test_rows: PositiveInt | None = None
    validation_rows: PositiveInt = 100
    calls_only: bool = False

    @property
    def axes(self) -> dict[str, Sequence[Any]]:
        """None stands for the task's own model or style."""
        models, styles = self.models or (None,), tuple(self.styles) or (None,)
        values = models, styles, self.optimizers, self.budget, self.sizes, self.seeds, self.wordings
        return dict(zip(_Point._fields, (*values, *(getattr(self, key) for key in _LM_AXES)), strict=True))

    @field_validator("styles", mode="before")
    @classmethod
    def _labelled(cls, styles: Any) -> Any:
        if isinstance(styles, dict):
            return {"custom": styles} if "kind" in styles else styles
        listed = styles if isinstance(styles, list) else [styles]
        return {" ".join(f"{k}={v}" for k, v in s.items()) if isinstance(s, dict) else str(s): s for s in listed}

    @field_validator("sizes", mode="before")
    @classmethod
    def _all_rows(cls, sizes: Any) -> Any:
        listed = sizes if isinstance(sizes, list) else [sizes]
        return [None if str(size).lower() == "all" else size for size in listed]

    @field_validator("optimizers")
    @classmethod
    def _known(cls, optimizers: tuple[str, ...]) -> tuple[str, ...]:
        def checked(chain: str) -> str:
            known = OPTIMIZERS if "," in chain else [*OPTIMIZERS, *UNFITTED]
            return ",".join(optimizer_name(name, known) for name in chain.split(","))

        return tuple(map(checked, optimizers))


class Planned(NamedTuple):
    trial: Trial
    labels: dict[str, str]  # The task, and its place on each axis that varies.

    @property
    def name(self) -> str:
        return self.name_without()

    def name_without(self, *axes: str) -> str:
        shown = (self.labels[axis] for axis in _Point._fields if axis in self.labels and axis not in axes)
        return ", ".join(shown) or self.trial.optimizer


@dataclass
class _Data:
    train: tuple[Row, ...]
    validation: tuple[Row, ...]
    test: tuple[Row, ...]
    _samples: dict[tuple[int, int], tuple[Row, ...]] = field(default_factory=dict)

    def training_rows(self, size: int | None, seed: int) -> tuple[Row, ...]:
        if size is None or size >= len(self.train):
            return self.train
        if (size, seed) not in self._samples:
            self._samples[size, seed] = tuple(sample(self.train, size, seed))
        return self._samples[size, seed]


def read_sweep(path: Path, model: str | None, **options: Any) -> Sweep:
    """The model and the options that are given replace the file's."""
    sweep = Sweep.parse(read_yaml(path), str(path))
    given = {key: value for key, value in options.items() if value is not None}
    checked = Sweep.parse({"tasks": ["."], **given}, "nlt sweep")
    sweep = sweep.but(**{key: getattr(checked, key) for key in given})
    models = (model,) if model else tuple(_from_folder(name, path.parent) for name in sweep.models)
    return sweep.but(name=sweep.name or path.stem, models=models)


def plan_trials(
    sweep: Sweep, path: Path, api_base: str | None, read: Callable[[Path], Any] = read_data
) -> list[Planned]:
    """Points that come to the same trial, such as two sizes past the number of rows, are planned once."""
    count = len(sweep.tasks) * prod(map(len, sweep.axes.values()))
    limits.at_most(count, limits.TRIALS, f"{path}: number of trials", "Shorten a list.")
    planned: dict[str, Planned] = {}
    for place in sweep.tasks:
        folder = path.parent / place
        original = open_program(folder).task
        if sweep.styles and not (sweep.models or original.model):
            raise InputError(f"{path}: styles need a language model. Name one under `models`, such as local.")
        worded = {wording: _worded(folder, original, wording) for wording in sweep.wordings}
        data = _data(sweep, folder, original, read)
        # Two tasks of one name must not share a leaderboard.
        taken = any(item.labels["task"] == original.name for item in planned.values())
        name = f"{original.name} ({place})" if taken else original.name
        for point in _points(sweep, original.model or NO_MODEL):
            trial = _trial(sweep, point, worded[point.wording], data, api_base)
            if trial.model == NO_MODEL and trial.task.screen.use == "off":
                raise InputError(f"{path}: the model none needs the screen, which is off for {place}. Add screen: on")
            planned.setdefault(trial.key, Planned(trial, _labels(sweep, point, trial) | {"task": name}))
    return list(planned.values())


def _points(sweep: Sweep, usual_model: str) -> Iterator[_Point]:
    for model, *rest in product(*sweep.axes.values()):
        point = _Point(full_name(model or usual_model), *rest)
        if point.model.lower() == NO_MODEL:
            point = point._replace(model=NO_MODEL, style=None, optimizer=_for_the_screen(point.optimizer, sweep))
        yield point


def _for_the_screen(chain: str, sweep: Sweep) -> str:
    """Of all styles and optimizers, only `finetune`, which `auto` may run, means anything to the screen alone."""
    if "finetune" in chain.split(","):
        return "finetune"
    named = set(",".join(sweep.optimizers).split(","))
    return "auto" if "auto" in named and "finetune" not in named else "none"


def _trial(sweep: Sweep, point: _Point, task: Task, data: _Data, api_base: str | None) -> Trial:
    style = task.style if point.style is None else sweep.styles[point.style]
    served = point.model != NO_MODEL and not point.model.startswith("local/")
    options = {key: getattr(point, key) for key in _LM_AXES if getattr(point, key) is not None}
    screen = task.screen.but(**sweep.screen.model_dump(exclude_unset=True)) if sweep.screen else task.screen
    options |= {"screen": screen, "deadline": sweep.deadline or task.deadline}
    spending = {name: getattr(sweep, name) for name in Budget.model_fields}
    if point.model != NO_MODEL and point.optimizer not in (*UNFITTED, "none"):  # Or each budget would repeat it.
        spending["budget"] = point.budget
    if task.needs_api_base and served:
        check_api_base(lm := open_lm(point.model, api_base), task)
        if sweep.teacher:
            check_api_base(teacher_beside(open_lm(sweep.teacher, sweep.teacher_api_base), lm), task)
    return Trial.model_construct(
        task=task.but(model=None, needs_api_base=False, style=style, **options),
        model=point.model,
        api_base=api_base if served else None,
        teacher=sweep.teacher,
        teacher_api_base=sweep.teacher_api_base,
        optimizer=point.optimizer,
        recipe={"seed": point.seed, "demos": sweep.demos, "keep_style": point.style is not None} | spending,
        repeats=sweep.repeats,
        threads=sweep.threads,
        train=data.training_rows(point.size, point.seed),
        validation=data.validation,
        test=data.test,
    )


def _labels(sweep: Sweep, point: _Point, trial: Trial) -> dict[str, str]:
    """Where the point lies on each axis that varies."""
    short = point.model.rpartition("/")[2]
    shared = sum(model.rpartition("/")[2] == short for model in set(sweep.models)) > 1
    words = {
        "model": point.model if shared else short,
        "style": point.style or "",
        "optimizer": point.optimizer,
        "budget": point.budget,
        "size": f"{len(trial.train)} rows",
        "seed": f"seed {point.seed}",
        "wording": point.wording,
        **{key: f"{key.replace('_', ' ')} {getattr(point, key)}".replace("None", "unset") for key in _LM_AXES},
    }
    labels = {axis: words[axis] for axis, values in sweep.axes.items() if len(values) > 1}
    if "budget" not in trial.recipe:
        labels.pop("budget", None)
    if point.model == NO_MODEL:
        unused = {"style"} if point.optimizer == "finetune" else {"style", "optimizer"}
        return {axis: labels[axis] for axis in labels.keys() - unused} | {"model": "screen alone"}
    return labels


def _from_folder(model: str, folder: Path) -> str:
    beside = folder / model.removeprefix("local/")
    return f"local/{beside.resolve()}" if model.startswith("local/") and beside.is_dir() else model


def _worded(folder: Path, original: Task, wording: str) -> Task:
    if wording == ORIGINAL:
        return original
    file = task_file(folder).parent / (wording if Path(wording).suffix else f"{wording}.yaml")
    task = open_program(file).task
    if set(task.names) != set(original.names):
        raise InputError(f"{file}: a rewording must have the same tools as the task. Make the names match.")
    return task


def _data(sweep: Sweep, folder: Path, task: Task, read: Callable[[Path], Any]) -> _Data:
    """The same validation and test rows serve all of a task's trials, so that comparisons are paired."""
    files = {name: data_beside(folder, name) for name in ("train", "dev", "test")}
    if files["train"] is None:
        raise InputError(f"{folder}: there is no train file beside the task. Add train.jsonl or train.csv.")
    corrections = Corrections.beside(folder)
    train, validation, test = (rows_for(task, read(file), corrections) if file else [] for file in files.values())
    train, test = (apart_from(train, test), test) if test else hold_out_test(train, 0)
    if not (validation := apart_from(validation, test)):
        validation, train = split(train, min(sweep.validation_rows, len(train) // 5), 0)
    train = apart_from(train, validation)
    if sweep.calls_only and not (test := [row for row in test if row.calls is not None]):
        raise InputError(f"{folder}: no test row has labelled calls. Add some, or remove calls_only.")
    if not (train and validation and test):
        raise InputError(f"{folder}: there are too few rows to train, validate and test on. Add some.")
    validation, test = sample(validation, sweep.validation_rows, 0), sample(test, sweep.test_rows or len(test), 0)
    return _Data(train=tuple(train), validation=tuple(validation), test=tuple(test))
