"""Running an optimizer by its name, and `auto`, which runs several in turn."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nlt_dspy.errors import ModelError
from nlt_dspy.lab.optimizers.candidates import PromptSearch, restyled
from nlt_dspy.lab.optimizers.demos import knn, labeled
from nlt_dspy.lab.optimizers.dspy_optimizers import run_stock
from nlt_dspy.lab.optimizers.reflection import gepa
from nlt_dspy.lm.capabilities import capabilities

_INTERCHANGEABLE = ("grid", "ask", "names")


def run_optimizer(search: PromptSearch, optimizer: Any) -> None:
    match optimizer:
        case "auto":
            for step in _auto(search):
                if not search.perfect:
                    step(search)
        case "none" | "finetune":  # Neither changes the prompt. The second runs with the screen's fit.
            pass
        case "labeled":
            labeled(search)
        case "knn":
            knn(search)
        case "gepa" | "describe":
            gepa(search, instructions=optimizer == "gepa")
        case _:
            run_stock(search, optimizer)


def _auto(search: PromptSearch) -> Iterator[Callable[[PromptSearch], None]]:
    """Cheap changes that usually win come first, so that a cap cuts off the least promising."""
    style = search.leader.program.task.style
    is_plain = style.kind in _INTERCHANGEABLE and style.scale == "yes_no" and not style.reasons
    may_restyle = is_plain and not search.recipe.keep_style
    # Without scored options, `ask` would cost a request for each tool.
    if may_restyle and capabilities(search.supervisor.lm).follows_plans and style.thinking == "none":
        yield partial(_restyled, "a question for each tool", kind="ask")
    if may_restyle and search.tried[0].scored.basis == "verdict":  # A scale gives thresholds something to cut.
        yield partial(_restyled, "a confidence scale", kind="grid", scale="five_point")
    yield labeled
    if may_restyle:
        yield partial(labeled, kind="grid" if search.untuned.program.task.style.kind == "names" else "names")
    yield partial(labeled, draw=1)
    yield _knn_if_possible
    if search.supervisor.reflects:
        yield gepa


def _restyled(name: str, search: PromptSearch, **changes: Any) -> None:
    search.offer(name, restyled(search.leader.program, **changes), search.leader.used)


def _knn_if_possible(search: PromptSearch) -> None:
    try:
        knn(search)
    except ModelError as error:
        search.supervisor.notes.append(f"Nearest demos were not tried. {error}")
