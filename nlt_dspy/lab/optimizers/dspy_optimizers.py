"""DSPy's own optimizers, sized to the budget and kept behind the meter."""

import copy
import inspect
from types import ModuleType
from typing import Any

import dspy

from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lab.optimizers import OPTIMIZERS
from nlt_dspy.lab.optimizers.candidates import PromptSearch, restyled
from nlt_dspy.lab.optimizers.demos import complete_demos
from nlt_dspy.lab.optimizers.metric import metric
from nlt_dspy.selector import Selector


def run_stock(search: PromptSearch, optimizer: Any) -> None:
    """One of DSPy's by its name, or a user's optimizer object."""
    name = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
    passes = search.sizes.tier.scaled(OPTIMIZERS[name].passes) if name == optimizer else 1
    size, leader = search.affordable(search.sizes.tier.checks, passes), search.leader
    student = Selector(leader.program, lm=search.scorer.lm)
    if not (tuned := search.supervisor.run(name, lambda: _compiled(search, optimizer, student, size).program)):
        return
    before = leader.program.steps["select"]
    if tuned.steps["select"].demos != before.demos:
        tuned = complete_demos(search, tuned.with_step("select", tuned.steps["select"].but(nearest=None)))
    if tuned.steps == leader.program.steps:
        search.supervisor.notes.append(f"{name} proposed no change.")
    learned = tuned.steps["select"]
    shown = [] if learned.nearest else learned.demos
    read = [] if learned.instructions == before.instructions else search.splits.teach
    search.offer(name, tuned, [*leader.used, *shown, *read])


def _compiled(search: PromptSearch, optimizer: Any, student: Selector, size: int) -> Selector:
    """The caps leave room for `size` rows."""
    tier, demos, seed, proposer = search.sizes.tier, search.sizes.demos, search.recipe.seed, search.supervisor.proposer
    examples, teacher = list(map(as_example, search.splits.teach)), _teacher(search)
    rows = examples[::-1][:size]  # The last are the least likely to be demos already.
    checks = rows[: max(1, len(examples) // 2)]  # To compare sets of demos on, which come from the other rows.
    apart = {"trainset": examples[: max(1, len(examples) - len(checks))][: max(size, demos)], "valset": checks}
    match optimizer:
        case "bootstrap":
            stock = dspy.BootstrapFewShot(metric, max_labeled_demos=demos)
            return stock.compile(student, teacher=teacher, trainset=rows)
        case "random-search":
            sizes = {"max_labeled_demos": demos, "num_candidate_programs": tier.candidates}
            return dspy.BootstrapFewShotWithRandomSearch(metric, **sizes).compile(student, teacher=teacher, **apart)
        case "copro":
            stock = dspy.COPRO(proposer, metric, breadth=3, depth=tier.scaled(2), init_temperature=1.0)
            return stock.compile(student, trainset=rows, eval_kwargs={})
        case "mipro":
            sizes = {"max_labeled_demos": demos, "num_candidates": tier.candidates}
            stock = dspy.MIPROv2(metric, proposer, search.supervisor.lm, auto=None, seed=seed, **sizes)
            # The Selector's source would tell a proposer nothing about the task.
            options = {"num_trials": tier.scaled(10), "minibatch": False, "program_aware_proposer": False}
            return stock.compile(student, teacher=teacher, **apart, **options)
        case "simba":
            sizes = {"bsize": max(2, size // 4), "max_demos": demos + 4, "max_steps": tier.scaled(4)}
            stock = dspy.SIMBA(metric=metric, prompt_model=proposer, num_candidates=2, **sizes)
            return stock.compile(student, trainset=rows, seed=seed)
    extras = {"teacher": teacher} if teacher and "teacher" in inspect.signature(optimizer.compile).parameters else {}
    return _metered(search, optimizer).compile(student, trainset=examples, **extras)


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


def _teacher(search: PromptSearch) -> Selector | None:
    """A teacher is a chat model, so it answers in the grid where the student decides."""
    teacher, program = search.supervisor.teacher, search.leader.program
    program = restyled(program, kind="grid") if program.task.style.kind == "decide" else program
    return None if teacher is None else Selector(program, lm=teacher)
