"""JSON Schema on the host: checking a schema, and coercing and validating values against it."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any
from urllib.parse import unquote

import regress

from nlt_dspy import limits
from nlt_dspy.errors import InvalidCallError

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][-+]?[0-9]{1,2})?")
_WORDS = {"true": True, "false": False}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_NO_FIT = object()
_OPENING = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}  # They may allow keys beyond `properties`.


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
        marked = [
            name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]
        if marked:
            found["required"] = list(dict.fromkeys([*found.get("required", ()), *marked]))
    return found


@lru_cache(maxsize=limits.TOOLS)
def _validator(text: str) -> Any:
    import jsonschema
    from referencing import Registry

    schema, formats, errors = json.loads(text), jsonschema.FormatChecker(()), []
    formats.checks("regex", regress.RegressError)(lambda text: not isinstance(text, str) or bool(_finder(text)))
    drafts: list[Any] = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    if isinstance(schema.get("$schema"), str):
        drafts.insert(0, jsonschema.validators.validator_for(schema, drafts[0]))
    schema.pop("$schema", None)  # Or a reference to the root would change back to that draft.
    for draft in dict.fromkeys(drafts):
        try:
            draft.check_schema(schema, format_checker=formats)
        except jsonschema.SchemaError as error:
            errors.append(error)
        else:
            return _with_exact_rules(draft)(
                schema, registry=Registry()
            )  # An empty registry cannot fetch a remote $ref.
    raise errors[0]


@cache
def _with_exact_rules(draft: Any) -> Any:
    """Patterns may be JavaScript's. Numbers are decimal, since in binary 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError, validators

    def check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def check_multiple(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def check_enum(validator: Any, choices: list[Any], value: Any, schema: Any) -> Iterator[ValidationError]:
        # Strict tools often mark an optional choice by a null in its type, and leave null out of its enum.
        if value is not None or "null" not in schema.get("type", ()):
            yield from draft.VALIDATORS["enum"](validator, choices, value, schema)

    return validators.extend(draft, {"pattern": check_pattern, "multipleOf": check_multiple, "enum": check_enum})


def matches(pattern: str, text: str) -> bool:
    return _finder(pattern)(text) is not None


def _finder(pattern: str) -> Callable[[str], Any]:
    try:
        return re.compile(pattern).search
    except re.error:
        return regress.Regex(pattern, "u" if re.search(r"\\[pP]\{|\\u\{", pattern) else "").find


class Bare(str):
    """A value written without quotes. Only the schema can say whether 00501 is text or a number."""


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Bare) and value in ("null", "None"))


def check_schema(schema: dict[str, Any], tool: str) -> None:
    from jsonschema import SchemaError

    if limits.too_deep(schema):
        raise ValueError(f"the parameters of {tool!r} nest deeper than {limits.NESTING} levels. Flatten them.")
    try:
        validator_for(schema)
    except SchemaError as error:
        raise ValueError(
            f"the parameters of {tool!r} are no JSON Schema at {error.json_path}: {error.message}"
        ) from None
    if schema.get("type", "object") != "object" or not {"type", "properties", "$ref"} & schema.keys():
        raise ValueError(f"the parameters of {tool!r} must read {{type: object, properties: {{NAME: SCHEMA}}}}.")


def conform(name: str, arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """The arguments as the schema wants them, or InvalidCallError."""
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    if limits.too_deep(arguments):
        raise InvalidCallError(f"{name}: the arguments nest deeper than {limits.NESTING} levels")
    if not {"additionalProperties", *_OPENING} & schema.keys():
        schema = schema | {"additionalProperties": False}  # An invented argument would crash the function.
    if schema.get("additionalProperties") is False and not _OPENING & schema.keys():
        known = schema.get("properties", {})  # One that is null says nothing, so it is no reason to fail.
        arguments = {key: value for key, value in arguments.items() if key in known or not _is_null(value)}
    try:
        coerced = coerce(arguments, schema, schema)
        error = best_match(validator_for(schema).iter_errors(coerced))
    except re.error:  # A JavaScript pattern for the names of properties, which is left unchecked.
        return coerced
    except (Unresolvable, RecursionError):
        raise InvalidCallError(f"{name}: its schema has a $ref that is remote, missing or circular") from None
    if error is not None:
        place = ".".join(map(str, error.absolute_path))
        raise InvalidCallError(f"{name}: {place + ': ' if place else ''}{error.message[:300]}")
    return coerced


def alternatives(schema: Any, root: dict[str, Any], seen: set[str] | None = None) -> Iterator[dict[str, Any]]:
    """The plain schemas behind local references and unions."""
    seen = set() if seen is None else seen
    if not isinstance(schema, dict):
        return
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#") and reference not in seen:
        seen.add(reference)
        yield from alternatives(_pointed_at(reference, root), root, seen)
    for key in ("anyOf", "oneOf", "allOf"):
        for option in schema.get(key, ()):
            yield from alternatives(option, root, seen)
    yield schema


def _pointed_at(reference: str, root: dict[str, Any]) -> Any:
    """A JSON Pointer may pass through a list, as in `#/properties/plan/anyOf/0`."""
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(place): item for place, item in enumerate(target)}
        target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def choices_in(option: dict[str, Any]) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def defaults_of(properties: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A null default is left out where the type has no null: it only says that there is no default."""
    return {
        name: option["default"]
        for name, schema in properties.items()
        for option in alternatives(schema, root)
        if "default" in option and (option["default"] is not None or "null" in kinds_of(schema, root))
    }


def completed(value: Any, schema: Any, root: dict[str, Any], strict: bool) -> Any:
    """With the keys that must be there and that nobody need be asked for: those that have a default, or take null.

    A `strict` tool's call must have every key.
    """
    options = list(alternatives(schema, root))
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [completed(item, items, root, strict) for item in value]
    shapes = [option for option in options if "properties" in option]
    if not isinstance(value, dict):
        return value
    if len(shapes) > 1 and any({"anyOf", "oneOf"} & option.keys() for option in options):
        shapes = [shape for shape in shapes if value.keys() <= shape["properties"].keys()]
        if len(shapes) != 1:  # What one branch needs, another may forbid.
            return value
    known = {name: inner for shape in shapes for name, inner in shape["properties"].items()}
    required = {name for shape in shapes for name in shape.get("required", ())}
    found = {name: completed(item, known.get(name), root, strict) for name, item in value.items()}
    defaults = defaults_of(known, root)
    for name, inner in known.items():
        takes_null = "null" in kinds_of(inner, root)
        is_unset = name not in found or (found[name] is None and not takes_null)
        if is_unset and (strict or name in required) and (takes_null or name in defaults):
            found[name] = deepcopy(defaults.get(name))
    return found


def kinds_of(schema: Any, root: dict[str, Any]) -> list[str]:
    kinds: list[str] = []
    for option in alternatives(schema, root):
        named = option.get("type") or [JSON_TYPES.get(type(value), "null") for value in choices_in(option)]
        kinds += [named] if isinstance(named, str) else named
    return list(dict.fromkeys(kinds))


def coerce(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """Change a value's type to the schema's where nothing is lost; else leave it for validation to refuse."""
    options, kinds = list(alternatives(schema, root)), kinds_of(schema, root)
    if isinstance(value, dict):
        known = {key: sub for option in options for key, sub in option.get("properties", {}).items()}
        required = {key for option in options for key in option.get("required", ())}
        rest: Any = next((option["additionalProperties"] for option in options if "additionalProperties" in option), {})
        coerced = {str(key): coerce(item, known.get(key, rest), root) for key, item in value.items()}
        unset = {key for key in known.keys() - required if "null" not in (kinds_of(known[key], root) or ["null"])}
        return {key: item for key, item in coerced.items() if item is not None or key not in unset}
    if isinstance(value, list):
        items: Any = next((option["items"] for option in options if "items" in option), {})
        places = items if isinstance(items, list) else [items] * len(value)  # Older drafts list one for each place.
        return [coerce(item, places[index] if index < len(places) else {}, root) for index, item in enumerate(value)]
    if _is_null(value):
        return None
    if isinstance(value, str) and "string" not in kinds and (parsed := _as_structure(value, kinds)) is not None:
        return coerce(parsed, schema, root)
    if isinstance(value, str):
        return _from_text(value, kinds, options)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidCallError(f"{value} is not a number that JSON can hold")
    if isinstance(value, float) and value.is_integer() and "integer" in kinds and "number" not in kinds:
        return int(value)
    if type(value) in (int, float) and "string" in kinds and not {"integer", "number"} & set(kinds):
        return json.dumps(value)
    if isinstance(value, bool) and "boolean" not in kinds:  # For choices that spell it as text, such as "True".
        spelled = (choice for option in options for choice in choices_in(option))
        return next((choice for choice in spelled if str(choice).casefold() == str(value).casefold()), value)
    return value


def _as_structure(text: str, kinds: list[str]) -> Any:
    """An object or a list that a model wrote as JSON text."""
    if {"{": "object", "[": "array"}.get(text.lstrip()[:1]) in kinds:
        with suppress(ValueError, RecursionError):
            return None if limits.too_deep(parsed := json.loads(text)) else parsed
    return None


def _from_text(text: str, kinds: list[str], options: list[dict[str, Any]]) -> Any:
    may_be_text = not kinds or "string" in kinds
    keeps_zeros = re.match(r"[-+]?0[0-9]|\+", text)
    if not may_be_text or (isinstance(text, Bare) and not keeps_zeros):
        for kind in kinds or ("boolean", "number"):
            if (value := _as_kind(text.strip(), kind)) is not _NO_FIT:
                return value
    choices = [choice for option in options for choice in choices_in(option) if isinstance(choice, str)]
    alike = [choice for choice in choices if choice.casefold() == text.casefold()]
    return alike[0] if len(alike) == 1 else str(text)


def _as_kind(text: str, kind: str) -> Any:
    if kind == "boolean" and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if kind in ("integer", "number") and _NUMBER.fullmatch(text):
        number = Decimal(text)
        if number == number.to_integral_value() and (kind == "integer" or text.lstrip("+-").isdigit()):
            return int(number)
        if kind == "number" and math.isfinite(float(number)):
            return float(number)
    return _NO_FIT
