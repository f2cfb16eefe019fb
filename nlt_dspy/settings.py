"""The base of every frozen model, and validation errors in plain words."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from nlt_dspy.errors import InputError, suggest

# A list, for which one text may stand.
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts)]


class Frozen(BaseModel):
    """Immutable, lenient about letter case, strict about unknown keys."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields, tidy = cls.model_fields, {}
        for given, value in data.items():
            key = str(given).strip().lower().replace("-", "_").replace(" ", "_")
            if key not in fields:
                known = f"The keys are {', '.join(name for name, field in fields.items() if not field.exclude)}."
                raise ValueError(f"unknown key {given!r}. {suggest(key, fields) or known}")
            if key in tidy:
                raise ValueError(f"the key {key!r} appears twice. Keep one.")
            kind = fields[key].annotation
            if isinstance(value, str) and get_origin(kind) is Literal and value.strip().lower() in get_args(kind):
                value = value.strip().lower()
            # A key left blank means its default, unless null is a value that it can take.
            if value is not None or type(None) in get_args(kind):
                tidy[key] = value
        return tidy

    @classmethod
    def parse(cls, data: Any, where: str) -> Self:
        """Validate users' data; the error names `where` and the field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(f"{where}: {explain(error)}") from None

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. Unlike `model_copy`, it leaves cached properties behind."""
        return self.model_construct(self.model_fields_set | set(changes), **dict(self) | changes)

    def __iter__(self) -> Any:
        return ((name, getattr(self, name)) for name in type(self).model_fields)  # Without cached properties.

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self  # Optimizers copy programs constantly, and a screen's weights are large.


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    place = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
    problem = first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        problem = "is missing. Add it."
    elif first["type"] == "model_type":
        problem = f"should be a set of keys and values, not {first['input']!r:.60}."
    elif first["type"] != "value_error":
        problem = f"{problem}, not {first['input']!r:.60}."
    return f"{place}: {problem}" if place and not problem.startswith((f"{place},", f"{place} must")) else problem


def digest(value: Any) -> str:
    """A short, stable hash of JSON-like data."""
    text = json.dumps(value, sort_keys=True, default=lambda model: model.model_dump(mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
