"""JSON Schema on the host: checking a schema, and coercing and validating values against it."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any
from urllib.parse import unquote

import regress

from nlt_dspy import limits
from nlt_dspy.errors import InvalidCallError

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][-+]?[0-9]{1,2})?")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_OPENING = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}  # They may allow keys beyond `properties`.
# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_SUBSCHEMAS = {"items", "prefixItems", "contains", "additionalProperties", "unevaluatedProperties", "propertyNames"}
_SUBSCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """With `change` applied to a copy of the schema, and then of each schema inside. Data, such as a default, stays."""
    if isinstance(schema, list):
        return [rewritten(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    found = change(dict(schema))
    for key, value in found.items():
        if key in _SUBSCHEMAS:
            found[key] = rewritten(value, change)
        elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            found[key] = {str(name): rewritten(part, change) for name, part in value.items()}
    return found


def modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """Draft 3 marks a property as `required: true`, where later drafts list names. Gemini has types in capitals."""
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if "draft-03" in str(schema.get("$schema")):
        del schema["$schema"]
    fields = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    if marked := [name for name, field in fields.items() if isinstance(field, dict) and field.get("required") is True]:
        schema["required"] = list(dict.fromkeys([*schema.get("required", ()), *marked]))
    return schema


def validator_for(schema: dict[str, Any]) -> Any:
    """Of the draft that it declares, or else of the newest that it fits. Raises SchemaError if there is none."""
    return _validator(json.dumps(schema, default=str))


@lru_cache(maxsize=limits.TOOLS)
def _validator(text: str) -> Any:
    import jsonschema
    from referencing import Registry

    schema, formats, errors = json.loads(text), jsonschema.FormatChecker(()), []
    formats.checks("regex", regress.RegressError)(lambda text: not isinstance(text, str) or bool(finder(text)))
    drafts: list[Any] = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    if isinstance(schema.get("$schema"), str):
        drafts.insert(0, jsonschema.validators.validator_for(schema, drafts[0]))
    schema.pop("$schema", None)  # Or a reference to the root would change back to that draft.
    for draft in dict.fromkeys(drafts):
        try:
            draft.check_schema(schema, format_checker=formats)
            return _with_exact_rules(draft)(schema, registry=Registry())  # An empty one cannot fetch a remote $ref.
        except jsonschema.SchemaError as error:
            errors.append(error)
    raise errors[0]


@cache
def _with_exact_rules(draft: Any) -> Any:
    """Patterns may be JavaScript's. Numbers are decimal, since in binary 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError, validators

    def check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not finder(pattern)(value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def check_multiple(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def check_enum(validator: Any, choices: list[Any], value: Any, schema: Any) -> Iterator[ValidationError]:
        # Strict tools often mark an optional choice by a null in its type, and leave null out of its enum.
        if value is not None or "null" not in schema.get("type", ()):
            yield from draft.VALIDATORS["enum"](validator, choices, value, schema)

    return validators.extend(draft, {"pattern": check_pattern, "multipleOf": check_multiple, "enum": check_enum})


def finder(pattern: str) -> Callable[[str], Any]:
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
    if schema.get("additionalProperties", False) is False and not _OPENING & schema.keys():
        schema = schema | {"additionalProperties": False}  # An invented argument would crash the function.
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


def alternatives(schema: Any, root: dict[str, Any], seen: set[str] | None = None) -> list[dict[str, Any]]:
    """The plain schemas behind local references and unions, and then this one."""
    if not isinstance(schema, dict):
        return []
    seen = set() if seen is None else seen
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, ())]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#") and reference not in seen:
        seen.add(reference)
        parts.insert(0, pointed_at(reference, root))
    return [*(option for part in parts for option in alternatives(part, root, seen)), schema]


def pointed_at(reference: str, root: dict[str, Any]) -> Any:
    """A JSON Pointer may pass through a list, as in `#/properties/plan/anyOf/0`."""
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(place): item for place, item in enumerate(target)}
        target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def choices_in(*options: dict[str, Any]) -> list[Any]:
    return [choice for part in options for choice in ([part["const"]] if "const" in part else part.get("enum", ()))]


def fields_in(options: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The properties of all these schemas, and the names that any of them requires."""
    properties = {name: inner for option in options for name, inner in option.get("properties", {}).items()}
    return properties, list(dict.fromkeys(name for option in options for name in option.get("required", ())))


def has_branches(options: Sequence[dict[str, Any]]) -> bool:
    """Under `anyOf` or `oneOf`, what one branch needs another may forbid."""
    return any("anyOf" in option or "oneOf" in option for option in options)


def _first(keyword: str, options: Sequence[dict[str, Any]]) -> Any:
    return next((option[keyword] for option in options if keyword in option), None)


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
    options = alternatives(schema, root)
    if isinstance(value, list):
        return [completed(item, _first("items", options), root, strict) for item in value]
    if not isinstance(value, dict):
        return value
    shapes = [option for option in options if "properties" in option]
    if len(shapes) > 1 and has_branches(options):
        shapes = [shape for shape in shapes if value.keys() <= shape["properties"].keys()]
        if len(shapes) != 1:
            return value
    known, required = fields_in(shapes)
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
    options, kinds = alternatives(schema, root), kinds_of(schema, root)
    if isinstance(value, dict):
        (known, required), rest = fields_in(options), _first("additionalProperties", options)
        coerced = {str(key): coerce(item, known.get(key, rest), root) for key, item in value.items()}
        unset = {key for key in known.keys() - required if "null" not in (kinds_of(known[key], root) or ["null"])}
        return {key: item for key, item in coerced.items() if item is not None or key not in unset}
    if isinstance(value, list):
        items = _first("items", options)
        places = items if isinstance(items, list) else [items] * len(value)  # Older drafts list one for each place.
        return [coerce(item, places[index] if index < len(places) else {}, root) for index, item in enumerate(value)]
    if _is_null(value):
        return None
    if isinstance(value, str):
        parsed = _parsed(value, kinds)
        return _as_listed(str(value), options) if parsed is None else coerce(parsed, schema, root)
    if isinstance(value, bool) and "boolean" not in kinds:
        return _as_listed(value, options)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidCallError(f"{value} is not a number that JSON can hold")
    if isinstance(value, float) and value.is_integer() and "integer" in kinds and "number" not in kinds:
        return int(value)
    if type(value) in (int, float) and "string" in kinds and not {"integer", "number"} & set(kinds):
        return json.dumps(value)
    return value


def _as_listed(value: str | bool, options: list[dict[str, Any]]) -> Any:
    """The one choice that spells it, in whatever case."""
    texts = [choice for choice in choices_in(*options) if isinstance(choice, str)]
    alike = [choice for choice in texts if choice.casefold() == str(value).casefold()]
    return alike[0] if len(alike) == 1 else value


def _parsed(text: str, kinds: list[str]) -> Any:
    """The value of one of these kinds that a model wrote as text, or None. What may be text stays so, unless bare."""
    if "string" not in kinds and {"{": "object", "[": "array"}.get(text.lstrip()[:1]) in kinds:
        with suppress(ValueError, RecursionError):
            return None if limits.too_deep(parsed := json.loads(text)) else parsed
    if (not kinds or "string" in kinds) and (not isinstance(text, Bare) or re.match(r"[-+]?0[0-9]|\+", text)):
        return None
    text, kinds = text.strip().lower(), kinds or ["boolean", "number"]
    if "boolean" in kinds and text in ("true", "false"):
        return text == "true"
    if not _NUMBER.fullmatch(text):
        return None
    if "number" in kinds:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return int(number) if "integer" in kinds and (number := Fraction(text)).denominator == 1 else None
