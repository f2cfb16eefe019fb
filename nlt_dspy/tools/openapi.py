"""The operations of an OpenAPI 3 or Swagger 2 document, as tools. They can be selected, but not run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.tools.schema import alternatives, has_branches, modernized, pointed_at, rewritten
from nlt_dspy.tools.tool import Tool

Node = dict[str, Any]
_READING_METHODS = ("get", "head", "options", "query")
_METHODS = (*_READING_METHODS, "post", "put", "patch", "delete", "trace")
_CLIENT_HEADERS = ("accept", "content-type", "authorization")  # OpenAPI says to ignore these as parameters.
_NOT_FOR_A_MODEL = {"xml", "discriminator", "externalDocs", "nullable", "example", "$id", "$schema", "$defs"}
_PARAMETER_KEYS = {"name", "in", "required", "collectionFormat", "allowEmptyValue", "style", "explode", "examples"}


def is_openapi(document: Any) -> bool:
    if not isinstance(document, Mapping) or not {"openapi", "swagger"} & document.keys():
        return False
    return any(isinstance(document.get(key), Mapping) for key in ("info", "paths"))


def openapi_tools(document: Node, where: str) -> list[Tool]:
    if limits.too_deep(document):
        raise InputError(f"{where}: nests deeper than {limits.NESTING} levels. Flatten it.")
    tools, size = dict[str, Tool](), 0
    for place, fields in _operations(document, where):
        size += len(json.dumps(fields, default=str))  # Each tool gets its own copy of the schemas that it uses.
        limits.at_most(size, limits.YAML_BYTES, f"{where}: size of the tools in bytes", "Keep fewer operations.")
        tool = Tool.parse(fields, place)
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"{place}: {tool.name!r} names two operations. Give each its own operationId.")
        limits.at_most(len(tools), limits.TOOLS, f"{where}: number of tools", "Keep fewer operations.")
    if not tools:
        raise InputError(f"{where}: it has no operations. List them under `paths`.")
    return list(tools.values())


def _operations(document: Node, where: str) -> Iterator[tuple[str, Node]]:
    """Where each operation stands, and the fields of its tool."""
    with _faults_at(f"{where}, paths"):
        paths = {path: item for path, item in (document.get("paths") or {}).items() if not path.startswith("x-")}
    for path, item in paths.items():
        with _faults_at(f"{where}, {path}"):
            item = _resolved(item or {}, document)
        for key, operation in item.items():
            if (method := str(key).lower()) in _METHODS:
                with _faults_at(place := f"{where}, {method.upper()} {path}"):
                    by_path = "_".join([method, *re.findall(r"\w+", path.replace("{", "by_"))])
                    texts = [str(operation[key]).strip() for key in ("summary", "description") if operation.get(key)]
                    fields = {
                        "name": str(operation.get("operationId") or by_path),
                        "description": "\n".join(dict.fromkeys(texts)),
                        "parameters": _as_json_schema(_arguments(item, operation, document), document),
                        "read_only": method in _READING_METHODS,
                    }
                yield place, fields


@contextmanager
def _faults_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{place}: what stands here is not valid OpenAPI. Correct it.") from None


def _arguments(item: Node, operation: Node, document: Node) -> Node:
    """One object, of the parameters and the body's fields. A body that cannot join them is the argument `body`."""
    listed = [_resolved(entry, document) for part in (item, operation) for entry in part.get("parameters") or ()]
    body = _resolved(operation.get("requestBody") or {}, document)
    properties, required = Node(), list[str]()

    def add(name: str, source: Node) -> None:
        while name in properties:
            name = f"{source.get('in', 'request')}_{name}"
        about = {"description": source["description"]} if source.get("description") else {}
        properties[name] = _schema_of(source, document) | about
        if source.get("in") == "path" or source.get("required") is True:
            required.append(name)

    for (name, location), parameter in {(str(entry["name"]), entry["in"]): entry for entry in listed}.items():
        if location == "body":
            body = parameter
        elif location != "header" or name.lower() not in _CLIENT_HEADERS:
            add(name, parameter)
    fields, needed = _fields_of(_schema_of(body, document), document)
    if fields and not properties.keys() & fields.keys():
        properties |= fields
        required += needed
    elif body:
        add("body", body)
    return {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}


def _schema_of(source: Node, document: Node) -> Node:
    """Of a parameter or a body. Swagger 2 writes most parameters' keywords beside their names."""
    if content := source.get("content"):
        source = content[next((kind for kind in content if "json" in kind), next(iter(content)))] or {}
    elif "schema" not in source:
        return {key: value for key, value in source.items() if key not in _PARAMETER_KEYS | {"content"}}
    return _resolved(source.get("schema") or {}, document)


def _fields_of(schema: Node, document: Node) -> tuple[Node, list[str]]:
    """Of an object and its `allOf` parts, and the required ones. None if they would not say all that it does."""
    parts = [modernized(dict(_resolved(part, document))) for part in [schema, *alternatives(schema, document)]]
    if has_branches(parts) or any(part.get("additionalProperties") for part in parts):
        return {}, []
    rules: dict[str, list[Any]] = {}
    for part in parts:
        for name, field in (part.get("properties") or {}).items():
            if field not in rules.setdefault(name, []):
                rules[name].append(field)
    fields = {name: {"allOf": found} if found[1:] else found[0] for name, found in rules.items()}
    return fields, [name for part in parts for name in part.get("required") or ()]


def _as_json_schema(schema: Node, document: Node) -> Node:
    """Referenced schemas go under `$defs`, once each, so a cycle stays a cycle and nothing multiplies."""
    names, unwritten, definitions = dict[str, str](), list[str](), Node()

    def converted(part: Node) -> Node:
        part = _in_current_draft(part)
        if reference := part.get("$ref"):
            if reference not in names:
                name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rsplit("/", 1)[-1])
                names[reference] = f"{name}_{len(names)}" if name in names.values() else name
                unwritten.append(reference)
            part["$ref"] = f"#/$defs/{names[reference]}"
        return part

    schema = rewritten(schema, converted)
    while unwritten:
        reference = unwritten.pop()
        definitions[names[reference]] = rewritten(_resolved({"$ref": reference}, document), converted)
    return schema | ({"$defs": definitions} if definitions else {})


def _in_current_draft(schema: Node) -> Node:
    found = {key: value for key, value in schema.items() if key not in _NOT_FOR_A_MODEL and not key.startswith("x-")}
    found = modernized(found)
    if "example" in schema:
        found.setdefault("examples", [schema["example"]])
    if found.get("type") == "file":
        found |= {"type": "string", "format": "binary"}
    for name, field in (schema.get("properties") or {}).items():
        if isinstance(field, dict) and field.get("readOnly") is True:  # The server sets it, so no request holds it.
            found["properties"] = {other: kept for other, kept in found["properties"].items() if other != name}
            found["required"] = [other for other in found.get("required", ()) if other != name]
    if found.get("required") == []:
        del found["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and bound in found:
            found[exclusive] = found.pop(bound)
    return _or_null(found) if schema.get("nullable") or schema.get("x-nullable") else found


def _or_null(schema: Node) -> Node:
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "allOf", "anyOf", "oneOf", "$ref"}:
        return schema | {"type": [schema["type"], "null"]}
    about = {"description": schema.pop("description")} if "description" in schema else {}
    return {"anyOf": [schema, {"type": "null"}]} | about


def _resolved(node: Any, document: Node) -> Node:
    for _ in range(limits.NESTING):
        if not isinstance(node, dict):
            raise InputError(f"expected an object, but found {node!r:.40}. Correct it.")
        if "$ref" not in node:
            return node
        if not (reference := str(node["$ref"])).startswith("#"):
            raise InputError(f"$ref {reference!r} is outside the file, and is never fetched. Bundle it into one.")
        if not isinstance(target := pointed_at(reference, document), dict) or target is document:
            raise InputError(f"$ref {reference!r} points at nothing. Correct it.")
        node = target | {key: value for key, value in node.items() if key != "$ref"}
    raise InputError(f"$ref {reference!r} leads only to other references. Point it at a definition.")
