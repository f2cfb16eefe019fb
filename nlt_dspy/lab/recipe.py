"""A compile's settings."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from nlt_dspy.errors import suggest
from nlt_dspy.lab.spending.budget import Budget

OPTIMIZERS = ["auto", "none", "labeled", "bootstrap", "random-search", "knn", "describe"]
OPTIMIZERS += ["copro", "mipro", "simba", "gepa"]
_SPELLINGS = {"labelled": "labeled", "miprov2": "mipro"}


def optimizer_name(name: str, known: list[str] = OPTIMIZERS) -> str:
    plain = name.strip().lower().replace("_", "-")
    if (plain := _SPELLINGS.get(plain, plain)) not in known:
        raise ValueError(f"{name!r} is no optimizer. {suggest(name, known)} Choose from: {', '.join(known)}.")
    return plain


class Recipe(Budget):
    optimizer: tuple[Any, ...] = ("auto",)
    steps: tuple[Literal["select", "arguments", "respond"], ...] = ("select",)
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

    def described(self) -> dict[str, Any]:
        plain = self.model_dump(exclude={"optimizer", "steps", "threads"}, exclude_none=True)
        return {"optimizer": ",".join(self.optimizer_names), "steps": ",".join(self.steps), **plain}
