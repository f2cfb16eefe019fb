"""A sweep file, and the trials that it asks for."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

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

T = TypeVar("T")
Many = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Axis = Annotated[Many[T], Field(min_length=1)]
Point = dict[str, Any]  # One value from each axis.
ORIGINAL = "original"
_LM_AXES = ("temperature", "reply_tokens", "reasoning_effort")
_AXES = ("models", "styles", "optimizers", "budget", "sizes", "seeds", "wordings", *_LM_AXES)


class Sweep(Budget):
    """The caps hold for each trial: its compile, its validation and its test together."""

    name: str | None = None
    tasks: Axis[str]
    models: Many[str] = ()
    styles: dict[str, Style] = Field(default_factory=dict)
    optimizers: Axis[str] = ("auto",)
    budget: Axis[Literal["light", "medium", "heavy"]] = ("light",)
    sizes: Axis[PositiveInt | None] = (None,)
    seeds: Axis[NonNegativeInt] = (0,)
    wordings: Axis[str] = (ORIGINAL,)
    repeats: int = Field(default=1, ge=1, le=1000)
    temperature: Axis[Temperature | None] = (None,)
    reply_tokens: Axis[PositiveInt | None] = (None,)
    reasoning_effort: Axis[Effort | None] = (None,)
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
        return {axis: tuple(getattr(self, axis)) or (None,) for axis in _AXES}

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


class _Data(NamedTuple):
    train: list[Row]
    validation: list[Row]
    test: list[Row]


def read_sweep(path: Path, model: str | None, **options: Any) -> Sweep:
    """The model and the options that are given replace the file's."""
    given = {key: value for key, value in options.items() if value is not None}
    checked = Sweep.parse({"tasks": ["."], **given}, "nlt sweep")
    sweep = Sweep.parse(read_yaml(path), str(path)).but(**checked.model_dump(include=set(given)))
    models = (model,) if model else tuple(_from_folder(name, path.parent) for name in sweep.models)
    return sweep.but(name=sweep.name or path.stem, models=models)


def plan_trials(sweep: Sweep, path: Path, api_base: str | None, read: Callable[[Path], Any] = read_data) -> list[Trial]:
    """Points that come to the same trial, such as two sizes past the number of rows, are planned once."""
    count = len(sweep.tasks) * prod(map(len, sweep.axes.values()))
    limits.at_most(count, limits.TRIALS, f"{path}: number of trials", "Shorten a list.")
    planned: dict[str, Trial] = {}
    for place in sweep.tasks:
        original = open_program(folder := path.parent / place).task
        if sweep.styles and not (sweep.models or original.model):
            raise InputError(f"{path}: styles need a language model. Name one under `models`, such as local.")
        worded = {wording: _worded(folder, original, wording) for wording in sweep.wordings}
        data = _data(sweep, folder, original, read)
        # Two tasks of one name must not share a leaderboard.
        taken = any(trial.labels["task"] == original.name for trial in planned.values())
        board = f"{original.name} ({place})" if taken else original.name
        for values in product(*sweep.axes.values()):
            point = dict(zip(_AXES, values, strict=True))
            point["models"] = full_name(point["models"] or original.model or NO_MODEL)
            if point["models"].lower() == NO_MODEL:
                point |= {"models": NO_MODEL, "styles": None, "optimizers": _for_the_screen(point["optimizers"], sweep)}
            trial = _named(_trial(sweep, point, worded[point["wordings"]], data, api_base), sweep, point, board)
            if trial.model == NO_MODEL and trial.task.screen.use == "off":
                raise InputError(f"{path}: the model none needs the screen, which is off for {place}. Add screen: on")
            planned.setdefault(trial.key, trial)
    return list(planned.values())


def _for_the_screen(chain: str, sweep: Sweep) -> str:
    """Of all styles and optimizers, only `finetune`, which `auto` may run, means anything to the screen alone."""
    if "finetune" in chain.split(","):
        return "finetune"
    named = set(",".join(sweep.optimizers).split(","))
    return "auto" if "auto" in named and "finetune" not in named else "none"


def _trial(sweep: Sweep, point: Point, task: Task, data: _Data, api_base: str | None) -> Trial:
    model, size, seed = point["models"], point["sizes"], point["seeds"]
    is_served = model != NO_MODEL and not model.startswith("local/")
    if task.needs_api_base and is_served:
        check_api_base(lm := open_lm(model, api_base), task)
        if sweep.teacher:
            check_api_base(teacher_beside(open_lm(sweep.teacher, sweep.teacher_api_base), lm), task)
    changes = {key: point[key] for key in _LM_AXES if point[key] is not None}
    changes |= {"style": sweep.styles.get(point["styles"], task.style), "deadline": sweep.deadline or task.deadline}
    if sweep.screen:
        changes["screen"] = task.screen.but(**sweep.screen.model_dump(exclude_unset=True))
    recipe = sweep.model_dump(include={"demos", *Budget.model_fields})
    recipe |= {"seed": seed, "keep_style": point["styles"] is not None}
    if model != NO_MODEL and point["optimizers"] not in (*UNFITTED, "none"):  # Or each budget would repeat it.
        recipe["budget"] = point["budget"]
    return Trial.model_construct(
        task=task.but(model=None, needs_api_base=False, **changes),
        model=model,
        api_base=api_base if is_served else None,
        optimizer=point["optimizers"],
        recipe=recipe,
        train=sample(data.train, size, seed) if size and size < len(data.train) else data.train,
        validation=data.validation,
        test=data.test,
        **sweep.model_dump(include={"teacher", "teacher_api_base", "repeats", "threads"}),
    )


def _named(trial: Trial, sweep: Sweep, point: Point, board: str) -> Trial:
    """After its place on each axis that varies."""
    short = trial.model.rpartition("/")[2]
    is_shared = sum(model.rpartition("/")[2] == short for model in set(sweep.models)) > 1
    words = point | {
        "models": trial.model if is_shared else short,
        "budget": trial.recipe.get("budget"),
        "sizes": f"{len(trial.train)} rows",
        "seeds": f"seed {point['seeds']}",
        **{key: f"{key.replace('_', ' ')} {point[key]}".replace("None", "unset") for key in _LM_AXES},
    }
    words = {axis: words[axis] if len(values) > 1 else None for axis, values in sweep.axes.items()}
    if trial.model == NO_MODEL:
        words |= {"models": "screen alone", "optimizers": trial.optimizer == "finetune" and words["optimizers"]}

    def name_without(*axes: str) -> str:
        return ", ".join(word for axis, word in words.items() if word and axis not in axes) or trial.optimizer

    # Trials that differ only in size and seed make one learning curve.
    series = {"series": name_without("sizes", "seeds")} if words["sizes"] else {}
    return trial.but(name=name_without(), labels={"task": board, **series})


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
    return _Data(train, sample(validation, sweep.validation_rows, 0), sample(test, sweep.test_rows or len(test), 0))
