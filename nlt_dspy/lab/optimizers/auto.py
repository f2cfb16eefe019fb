"""The optimizers by name, and `auto`, which runs several in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nlt_dspy.errors import ModelError
from nlt_dspy.lab.optimizers import demos, dspy_optimizers, reflection
from nlt_dspy.lab.optimizers.candidates import PromptSearch
from nlt_dspy.lm.capabilities import capabilities

_INTERCHANGEABLE = ("grid", "ask", "names")


def auto(search: PromptSearch) -> None:
    """Cheap changes that usually win come first, so that a cap cuts off the least promising."""
    style = search.leader.program.task.style
    is_plain = style.kind in _INTERCHANGEABLE and style.scale == "yes_no" and not style.reasons
    may_restyle = is_plain and not search.recipe.keep_style
    steps: list[Callable[[PromptSearch], None]] = []
    # Without scored options, `ask` would cost a request for each tool.
    if may_restyle and capabilities(search.supervisor.lm).follows_plans and style.thinking == "none":
        steps.append(partial(_restyled, "a question for each tool", kind="ask"))
    if may_restyle and search.tried[0].scored.basis == "verdict":  # A scale gives thresholds something to cut.
        steps.append(partial(_restyled, "a confidence scale", kind="grid", scale="five_point"))
    steps += [demos.labeled, _other_list] if may_restyle else [demos.labeled]
    steps += [partial(demos.labeled, draw=1), _knn_if_possible]
    if search.supervisor.reflects:
        steps.append(reflection.gepa)
    for step in steps:
        if not search.perfect:
            step(search)


def none(search: PromptSearch) -> None:
    """Offers nothing, so only the thresholds are fitted."""


def _restyled(name: str, search: PromptSearch, **changes: Any) -> None:
    program = search.leader.program
    search.offer(name, program.but(task=program.task.but(style=program.task.style.but(**changes))), search.leader.used)


def _other_list(search: PromptSearch) -> None:
    demos.labeled(search, "grid" if search.untuned.program.task.style.kind == "names" else "names")


def _knn_if_possible(search: PromptSearch) -> None:
    try:
        demos.knn(search)
    except ModelError as error:
        search.supervisor.notes.append(f"Nearest demos were not tried. {error}")


RUN: dict[str, Callable[[PromptSearch], None]] = {
    "auto": auto,
    "none": none,
    "finetune": none,  # It changes no prompt, and runs with the screen's fit.
    "labeled": demos.labeled,
    "bootstrap": dspy_optimizers.bootstrap,
    "random-search": dspy_optimizers.random_search,
    "knn": demos.knn,
    "describe": partial(reflection.gepa, instructions=False),
    "copro": dspy_optimizers.copro,
    "mipro": dspy_optimizers.mipro,
    "simba": dspy_optimizers.simba,
    "gepa": reflection.gepa,
}
