"""DSPy's own optimizers, sized to the budget and kept behind the meter."""

import copy
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import dspy

from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lab.optimizers import OPTIMIZERS
from nlt_dspy.lab.optimizers.candidates import PromptSearch
from nlt_dspy.lab.optimizers.demos import complete_demos
from nlt_dspy.lab.optimizers.metric import metric
from nlt_dspy.selector import Selector

Examples = list[dspy.Example]
Compile = Callable[[PromptSearch, Selector, Examples], Selector]


def _optimizer(compile_: Compile) -> Callable[[PromptSearch], None]:
    """An optimizer, from a function that compiles a student. The function is named after its entry."""
    name = compile_.__name__.replace("_", "-")
    return lambda search: _drive(search, name, search.sizes.tier.scaled(OPTIMIZERS[name].passes), compile_)


@_optimizer
def bootstrap(search: PromptSearch, student: Selector, rows: Examples) -> Selector:
    optimizer = dspy.BootstrapFewShot(metric, max_labeled_demos=search.sizes.demos)
    return optimizer.compile(student, teacher=_teacher(search), trainset=rows)


@_optimizer
def random_search(search: PromptSearch, student: Selector, rows: Examples) -> Selector:
    options = {"max_labeled_demos": search.sizes.demos, "num_candidate_programs": search.sizes.tier.candidates}
    optimizer = dspy.BootstrapFewShotWithRandomSearch(metric, **options)
    return optimizer.compile(student, teacher=_teacher(search), **_train_and_val(search, rows))


@_optimizer
def copro(search: PromptSearch, student: Selector, rows: Examples) -> Selector:
    depth = search.sizes.tier.scaled(2)
    optimizer = dspy.COPRO(search.supervisor.proposer, metric, breadth=3, depth=depth, init_temperature=1.0)
    return optimizer.compile(student, trainset=rows, eval_kwargs={})


@_optimizer
def mipro(search: PromptSearch, student: Selector, rows: Examples) -> Selector:
    tier, supervisor = search.sizes.tier, search.supervisor
    sizes = {"max_labeled_demos": search.sizes.demos, "auto": None, "num_candidates": tier.candidates}
    optimizer = dspy.MIPROv2(metric, supervisor.proposer, supervisor.lm, seed=search.recipe.seed, **sizes)
    # The Selector's source would tell a proposer nothing about the task.
    options = {"num_trials": tier.scaled(10), "minibatch": False, "program_aware_proposer": False}
    return optimizer.compile(student, teacher=_teacher(search), **_train_and_val(search, rows), **options)


@_optimizer
def simba(search: PromptSearch, student: Selector, rows: Examples) -> Selector:
    sizes = {"bsize": max(2, len(rows) // 4), "max_demos": search.sizes.demos + 4}
    sizes["max_steps"] = search.sizes.tier.scaled(4)
    optimizer = dspy.SIMBA(metric=metric, prompt_model=search.supervisor.proposer, num_candidates=2, **sizes)
    return optimizer.compile(student, trainset=rows, seed=search.recipe.seed)


def run_object(search: PromptSearch, optimizer: Any) -> None:
    """A user's optimizer object. Models that it was built with are metered too."""
    optimizer, accepted = _metered(search, optimizer), inspect.signature(optimizer.compile).parameters
    extras = {"teacher": _teacher(search)} if search.supervisor.teacher and "teacher" in accepted else {}

    def compile_(search: PromptSearch, student: Selector, _: Examples) -> Selector:
        return optimizer.compile(student, trainset=list(map(as_example, search.splits.teach)), **extras)

    _drive(search, type(optimizer).__name__, 1, compile_)


def _metered(search: PromptSearch, value: Any) -> Any:
    """A copy in which every LM is behind the meter: also in `teacher_settings`, and in nested optimizers."""
    if isinstance(value, dspy.BaseLM):
        return search.supervisor.meter.wrap(value, proposes=True)
    if type(value) is dict:
        return {key: _metered(search, item) for key, item in value.items()}
    if hasattr(value, "compile") and not isinstance(value, type | ModuleType):
        value = copy.copy(value)
        vars(value).update(_metered(search, vars(value)))
    return value


def _drive(search: PromptSearch, name: str, passes: int, compile_: Compile) -> None:
    # The last rows of `teach` are the least likely to be demos already.
    rows = search.splits.teach[::-1][: search.affordable(search.sizes.tier.checks, passes)]
    student = Selector(search.leader.program, lm=search.scorer.lm)
    if tuned := search.supervisor.run(name, lambda: compile_(search, student, list(map(as_example, rows))).program):
        if tuned.steps["select"].demos != search.leader.program.steps["select"].demos:
            tuned = tuned.with_step("select", tuned.steps["select"].but(nearest=None))
            tuned = complete_demos(search, tuned)
        if tuned.steps == search.leader.program.steps:
            search.supervisor.notes.append(f"{name} proposed no change.")
        learned, before = tuned.steps["select"], search.leader.program.steps["select"]
        shown = [] if learned.nearest else list(learned.demos)
        read = [] if learned.instructions == before.instructions else search.splits.teach
        search.offer(name, tuned, [*search.leader.used, *shown, *read])


def _train_and_val(search: PromptSearch, rows: Examples) -> dict[str, Examples]:
    """Rows to take demos from, and others to compare sets of demos on."""
    checks = rows[: max(1, min(len(rows), len(search.splits.teach) // 2))]
    train = search.splits.teach[: max(1, len(search.splits.teach) - len(checks))]
    return {"trainset": list(map(as_example, train[: max(len(rows), search.sizes.demos)])), "valset": checks}


def _teacher(search: PromptSearch) -> Selector | None:
    """A teacher is a chat model, so it answers in the grid where the student decides."""
    teacher, program = search.supervisor.teacher, search.leader.program
    if teacher is None:
        return None
    if program.task.style.kind == "decide":
        program = program.but(task=program.task.but(style=program.task.style.but(kind="grid")))
    return Selector(program, lm=teacher)
