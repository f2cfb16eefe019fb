"""Optimizers by name, and `auto`, which chooses among them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nlt_dspy.errors import ModelError
from nlt_dspy.lab.optimizers import demos, describe, stock
from nlt_dspy.lab.optimizers.race import Race

Optimizer = Callable[[Race], None]


def auto(race: Race) -> None:
    """Cheap changes that usually win come first, so that a cap cuts off the least promising."""
    style = race.leader.program.task.style
    steps: list[Optimizer] = [demos.labeled]
    if style.kind in ("grid", "names") and style.scale == "yes_no" and not (style.reasons or race.recipe.keep_style):
        steps.append(partial(demos.labeled, kind="names" if style.kind == "grid" else "grid"))
    steps += [partial(demos.labeled, draw=1), describe.describe, _knn_if_possible, *[stock.gepa] * race.has_teacher]
    for step in steps:
        if not race.perfect:
            step(race)


def _knn_if_possible(race: Race) -> None:
    try:
        demos.knn(race)
    except ModelError as error:
        race.supervisor.notes.append(f"Nearest demos were not tried. {error}")


_BY_NAME: dict[str, Optimizer] = {
    "auto": auto,
    "none": lambda race: None,
    "labeled": demos.labeled,
    "knn": demos.knn,
    "describe": describe.describe,
    "bootstrap": stock.bootstrap,
    "random-search": stock.random_search,
    "copro": stock.copro,
    "mipro": stock.mipro,
    "simba": stock.simba,
    "gepa": stock.gepa,
}


def optimize(race: Race, optimizer: Any) -> None:
    if isinstance(optimizer, str):
        _BY_NAME[optimizer](race)
    else:
        stock.given(race, optimizer)


def selections_for(name: str, teach: int, judged: int, has_teacher: bool) -> int:
    """About how many selections an optimizer makes, its races included, if none is dropped early."""
    rows = min(stock.MOST_ROWS, teach)
    if name == "auto":
        later = ["describe", *["gepa"] * has_teacher]
        return 4 * judged + sum(selections_for(step, teach, judged, has_teacher) for step in later)
    if name == "describe":
        return describe.PASSES * rows + judged if has_teacher else rows + 2 * judged
    return (
        0 if name == "none" else judged + rows * (0 if name in ("labeled", "knn") else stock.PASSES.get(name, 8))
    )  # 8 is a guess for a user's object.
