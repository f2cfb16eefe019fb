"""JSON Schema as catalogs really write it: in older drafts that they do not declare, and with JavaScript's patterns."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import regress

from nlt_dspy import limits


def validator_for(schema: dict[str, Any]) -> Any:
    """Of the draft that it declares, or else of the newest that it fits. Raises SchemaError if there is none."""
    return _validator(json.dumps(schema, default=str))


def modernized(schema: Any) -> Any:
    """Draft 3 marks a property as `required: true`, where later drafts list names. Gemini has types in capitals."""
    if not isinstance(schema, dict) or limits.too_deep(schema):
        return schema
    found = {key: modernized(value) if key == "items" else value for key, value in schema.items()}
    if isinstance(found.get("type"), str):
        found["type"] = found["type"].lower()
    if isinstance(found.get("anyOf"), list):
        found["anyOf"] = list(map(modernized, found["anyOf"]))
    if isinstance(found.get("required"), bool):
        del found["required"]
    if "draft-03" in str(found.get("$schema")):
        del found["$schema"]
    if isinstance(properties := found.get("properties"), dict):
        found["properties"] = {name: modernized(inner) for name, inner in properties.items()}
        if marked := [
            name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]:
            found["required"] = list(dict.fromkeys([*found.get("required", ()), *marked]))
    return found


@lru_cache(maxsize=2048)
def _validator(text: str) -> Any:
    from jsonschema import (
        Draft4Validator,
        Draft7Validator,
        Draft202012Validator,
        FormatChecker,
        SchemaError,
        validators,
    )
    from referencing import Registry

    schema, formats, errors = json.loads(text), FormatChecker(()), []
    formats.checks("regex", regress.RegressError)(lambda text: not isinstance(text, str) or bool(_finder(text)))
    declared = (
        validators.validator_for(schema, Draft202012Validator) if isinstance(schema.get("$schema"), str) else None
    )
    schema.pop("$schema", None)  # Or a reference to the root would change back to that draft.
    for draft in dict.fromkeys(
        [declared or Draft202012Validator, Draft202012Validator, Draft7Validator, Draft4Validator]
    ):
        try:
            draft.check_schema(schema, format_checker=formats)  # type: ignore[attr-defined]
        except SchemaError as error:
            errors.append(error)
        else:
            return _with_patterns(draft)(schema, registry=Registry())  # An empty registry cannot fetch a remote $ref.
    raise errors[0]


@cache
def _with_patterns(draft: Any) -> Any:
    from jsonschema import ValidationError, validators

    def check(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and _finder(pattern)(value) is None:
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    return validators.extend(draft, {"pattern": check})


def _finder(pattern: str) -> Callable[[str], Any]:
    try:
        return re.compile(pattern).search
    except re.error:
        return regress.Regex(pattern, "u" if re.search(r"\\[pP]\{|\\u\{", pattern) else "").find
