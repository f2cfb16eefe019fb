"""A compile's settings, and the sample sizes that follow from them."""

import math
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator

from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lab.optimizers import OPTIMIZERS, Tier
from nlt_dspy.lab.spending.budget import Budget, Spend

RETRY_MARGIN = 1.05
_FEWEST_ROWS = 12
_SPELLINGS = {"labelled": "labeled", "miprov2": "mipro"}


def optimizer_name(name: str, known: Collection[str] = OPTIMIZERS) -> str:
    plain = name.strip().lower().replace("_", "-")
    if (plain := _SPELLINGS.get(plain, plain)) not in known:
        raise ValueError(f"{name!r} is no optimizer. {suggest(name, known)} Choose from: {', '.join(known)}.")
    return plain


class Recipe(Budget):
    optimizer: tuple[Any, ...] = ("auto",)
    steps: tuple[Literal["select", "arguments", "respond"], ...] = ("select",)
    budget: Literal["light", "medium", "heavy"] = "light"
    seed: NonNegativeInt = 0
    demos: PositiveInt | None = None
    threads: PositiveInt | None = None
    keep_style: bool = False  # Stops `auto` from choosing another style.

    @field_validator("optimizer", "steps", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip().lower() for part in value.split(",")]
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("optimizer")
    @classmethod
    def _known(cls, optimizers: tuple[Any, ...]) -> tuple[Any, ...]:
        for item in optimizers:
            if not isinstance(item, str) and (isinstance(item, type) or not hasattr(item, "compile")):
                raise ValueError(f"{item!r:.60} is no optimizer. Give a name, or a DSPy optimizer object.")
        return tuple(optimizer_name(item) if isinstance(item, str) else item for item in optimizers) or ("none",)

    @property
    def optimizer_names(self) -> list[str]:
        return [item if isinstance(item, str) else type(item).__name__ for item in self.optimizer]

    @property
    def tunes_prompt(self) -> bool:
        return bool(set(self.optimizer_names) - {"none", "finetune"})

    def less(self, spend: Spend) -> Self:
        """With this much taken off each cap. A cap of zero would mean none, so a little is always left."""
        amounts = zip(Budget.model_fields, astuple(spend), strict=True)
        return self.but(**{name: max(cap - used, 1e-9) for name, used in amounts if (cap := getattr(self, name))})

    def described(self) -> dict[str, Any]:
        plain = self.model_dump(exclude={"optimizer", "steps", "threads"}, exclude_none=True)
        return {"optimizer": ",".join(self.optimizer_names), "steps": ",".join(self.steps), **plain}


@dataclass(frozen=True)
class Sizes:
    """How many rows each stage of a compile uses."""

    validation: int
    calibration: int
    test: int
    demos: int
    compare: bool  # Whether the untuned selector is tested too.
    tier: Tier

    def within(self, recipe: Recipe, each: Spend, spent: Spend) -> "Sizes":
        """Shrunk until it fits the caps, given what one selection costs. Refuses caps that nothing fits."""
        fewest, room = min(_FEWEST_ROWS, self.calibration), recipe.room_for(each, spent) / RETRY_MARGIN
        if room < self.test + fewest:
            needed = spent + each * ((self.test + fewest) * RETRY_MARGIN)
            cap = recipe.broken_by(needed) or "max_calls"
            amount = {"max_calls": needed.calls, "max_tokens": needed.tokens, "max_time": needed.seconds}.get(cap)
            least = f"{needed.cost:.4f}" if amount is None else math.ceil(amount)
            raise InputError(
                f"--{cap.replace('_', '-')} {getattr(recipe, cap):g} is too small to finish: calibrating on {fewest} "
                f"rows and testing on {self.test} takes at least {least}. Raise the cap."
            )
        compare = self.compare and room >= 2 * self.test + 3 * min(self.validation, 40)
        left = min(room, 1e9) - (2 * self.test if compare else self.test)
        calibration = min(self.calibration, max(fewest, int(left * (0.45 if recipe.tunes_prompt else 1))))
        validation = min(self.validation, calibration, max(_FEWEST_ROWS, int(left / 4)))
        return replace(self, validation=validation, calibration=calibration, compare=compare)
