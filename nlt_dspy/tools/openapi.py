"""The operations of an OpenAPI 3 or Swagger 2 document, as tools. They can be selected, but not run."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.tools.schema import modernized
from nlt_dspy.tools.tool import Tool

Node = dict[str, Any]
_READING_METHODS = ("get", "head", "options", "query")
_METHODS = (*_READING_METHODS, "post", "put", "patch", "delete", "trace")
_CLIENT_HEADERS = ("accept", "content-type", "authorization")  # OpenAPI says to ignore these as parameters.
# Keywords that hold a schema or a list of them, and those that hold schemas by name.
_SUBSCHEMAS = {"items", "prefixItems", "contains", "additionalProperties", "unevaluatedProperties", "propertyNames"}
_SUBSCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
_NOT_FOR_A_MODEL = {"xml", "discriminator", "externalDocs", "nullable", "example", "$id", "$schema", "$defs"}
_PARAMETER_KEYS = {"name", "in", "required", "collectionFormat", "allowEmptyValue", "style", "explode", "examples"}


def is_openapi(document: Any) -> bool:
    if not isinstance(document, Mapping) or not {"openapi", "swagger"} & document.keys():
        return False
    return any(isinstance(document.get(key), Mapping) for key in ("info", "paths"))


def openapi_tools(document: Node, where: str) -> list[Tool]:
    if limits.too_deep(document):
        raise InputError(f"{where}: nests deeper than {limits.NESTING} levels. Flatten it.")
    reader, tools, size = _OpenApiReader(document), dict[str, Tool](), 0
    for operation in reader.operations(where):
        try:
            fields = reader.tool_fields(operation)
        except InputError as error:
            raise InputError(f"{operation.place}: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{operation.place}: its parameters or body are not valid OpenAPI. Correct them."
            ) from None
        size += len(json.dumps(fields, default=str))  # Each tool gets its own copy of the schemas that it uses.
        limits.at_most(size, limits.YAML_BYTES, f"{where}: size of the tools in bytes", "Keep fewer operations.")
        tool = Tool.parse(fields, operation.place)
        if tool.name in tools:
            raise InputError(f"{operation.place}: {tool.name!r} names two operations. Give each its own operationId.")
        tools[tool.name] = tool
        limits.at_most(len(tools), limits.TOOLS, f"{where}: number of tools", "Keep fewer operations.")
    if not tools:
        raise InputError(f"{where}: it has no operations. List them under `paths`.")
    return list(tools.values())


class _Operation(NamedTuple):
    place: str
    method: str
    path: str
    fields: Node
    shared_parameters: Any


class _OpenApiReader:
    def __init__(self, document: Node) -> None:
        from referencing import Registry, Resource

        self._paths = document.get("paths") or {}
        self._resolver = Registry().with_resource("", Resource.opaque(document)).resolver()  # It fetches nothing.
        self._names: dict[str, str] = {}  # For each $ref, its key in `$defs`.

    def operations(self, where: str) -> Iterator[_Operation]:
        if not isinstance(self._paths, dict):
            raise InputError(f"{where}: paths: should map each path to its operations.")
        for path, item in self._paths.items():
            if str(path).startswith("x-"):
                continue
            try:
                item = self._resolved(item or {})
            except InputError as error:
                raise InputError(f"{where}, {path}: {error}") from None
            for key, fields in item.items():
                if (method := str(key).lower()) in _METHODS:
                    yield _Operation(f"{where}, {method.upper()} {path}", method, path, fields, item.get("parameters"))

    def tool_fields(self, operation: _Operation) -> Node:
        fields = operation.fields
        by_path = "_".join([operation.method, *re.findall(r"\w+", operation.path.replace("{", "by_"))])
        texts = [str(fields[key]).strip() for key in ("summary", "description") if fields.get(key)]
        return {
            "name": str(fields.get("operationId") or by_path),
            "description": "\n".join(dict.fromkeys(texts)),
            "parameters": self._with_definitions(self._arguments(operation)),
            "read_only": operation.method in _READING_METHODS,
        }

    def _arguments(self, operation: _Operation) -> Node:
        """One object, of the parameters and the body's fields. A body that cannot join them is the argument `body`."""
        listed = map(
            self._resolved, [*(operation.shared_parameters or ()), *(operation.fields.get("parameters") or ())]
        )
        parameters = {(str(parameter["name"]), parameter["in"]): parameter for parameter in listed}
        body = self._resolved(operation.fields.get("requestBody") or {})
        properties: Node = {}
        required: list[str] = []

        def add(name: str, source: Node, is_required: bool) -> None:
            while name in properties:
                name = f"{source.get('in', 'request')}_{name}"
            about = {"description": source["description"]} if source.get("description") else {}
            properties[name] = self._schema_of(source) | about
            required.extend([name] if is_required else [])

        for (name, location), parameter in parameters.items():
            if location == "body":
                body = parameter
            elif location != "header" or name.lower() not in _CLIENT_HEADERS:
                add(name, parameter, location == "path" or parameter.get("required") is True)
        merged = self._merged(self._schema_of(body), set()) if body else None
        if merged and merged["properties"] and not properties.keys() & merged["properties"].keys():
            properties |= merged["properties"]
            required += merged["required"]
        elif body:
            add("body", body, body.get("required") is True)
        return {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}

    def _schema_of(self, source: Node) -> Node:
        """Of a parameter or a body. Swagger 2 writes most parameters' keywords beside their names."""
        if content := source.get("content"):
            source = content[next((kind for kind in content if "json" in kind), next(iter(content)))] or {}
        elif "schema" not in source:
            return {key: value for key, value in source.items() if key not in _PARAMETER_KEYS | {"content"}}
        return self._resolved(source.get("schema") or {})

    def _merged(self, schema: Node, seen: set[str], depth: int = 0) -> Node | None:
        """The fields of an object and its `allOf` parts. None if they would not say all that the schema does."""
        if depth > limits.NESTING or schema.keys() & {"anyOf", "oneOf"} or schema.get("additionalProperties"):
            return None
        schema = modernized(schema)
        properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
        for part in schema.get("allOf", ()):
            if part.get("$ref") in seen:
                continue
            seen.update([part["$ref"]] if "$ref" in part else [])
            if (inner := self._merged(self._resolved(part), seen, depth + 1)) is None:
                return None
            for name, field in inner["properties"].items():
                properties[name] = (
                    {"allOf": [properties[name], field]} if properties.get(name, field) != field else field
                )
            required += inner["required"]
        return {"properties": properties, "required": required}

    def _with_definitions(self, schema: Node) -> Node:
        """Referenced schemas go under `$defs`, once each, so a cycle stays a cycle and nothing multiplies."""
        references: list[str] = []
        converted, definitions = self._converted(schema, references), {}
        while references:
            reference = references.pop()
            if (name := self._names[reference]) not in definitions:
                definitions[name] = modernized(self._converted(self._resolved({"$ref": reference}), references))
        return converted | ({"$defs": definitions} if definitions else {})

    def _converted(self, schema: Any, references: list[str]) -> Any:
        """As JSON Schema. Each $ref that it holds is added to `references`."""
        if isinstance(schema, list):
            return [self._converted(part, references) for part in schema]
        if not isinstance(schema, dict):
            return schema
        found = _in_current_draft(self._without_read_only(schema))
        for key, value in found.items():
            if key in _SUBSCHEMAS:
                found[key] = self._converted(value, references)
            elif key in _NAMED_SUBSCHEMAS:
                found[key] = {str(name): self._converted(part, references) for name, part in value.items()}
            elif key == "$ref":
                references.append(value)
                found[key] = f"#/$defs/{self._name_of(value)}"
        return _or_null(found) if schema.get("nullable") or schema.get("x-nullable") else found

    def _without_read_only(self, schema: Node) -> Node:
        """A request never holds a field that the server sets."""
        fields = schema.get("properties") or {}
        unsent = [name for name, field in fields.items() if isinstance(field, dict) and field.get("readOnly") is True]
        if not unsent:
            return schema
        required = [name for name in modernized(schema).get("required", ()) if name not in unsent]
        return schema | {
            "properties": {n: field for n, field in fields.items() if n not in unsent},
            "required": required,
        }

    def _name_of(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rsplit("/", 1)[-1])
            self._names[reference] = f"{name}_{len(self._names)}" if name in self._names.values() else name
        return self._names[reference]

    def _resolved(self, node: Any) -> Node:
        from referencing.exceptions import Unresolvable

        for _ in range(limits.NESTING):
            if not isinstance(node, dict):
                raise InputError(f"expected an object, but found {node!r:.40}. Correct it.")
            if "$ref" not in node:
                return node
            reference = str(node["$ref"])
            if not reference.startswith("#"):
                raise InputError(f"$ref {reference!r} is outside the file, and is never fetched. Bundle it into one.")
            try:
                target = self._resolver.lookup(reference).contents
            except (Unresolvable, TypeError, ValueError):
                raise InputError(f"$ref {reference!r} points at nothing. Correct it.") from None
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = target | beside if isinstance(target, dict) else target
        raise InputError(f"$ref {reference!r} leads only to other references. Point it at a definition.")


def _in_current_draft(schema: Node) -> Node:
    found = {key: value for key, value in schema.items() if key not in _NOT_FOR_A_MODEL and not key.startswith("x-")}
    if "example" in schema:
        found.setdefault("examples", [schema["example"]])
    if found.get("type") == "file":
        found |= {"type": "string", "format": "binary"}
    if found.get("required") == []:
        del found["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and bound in found:
            found[exclusive] = found.pop(bound)
    return found


def _or_null(schema: Node) -> Node:
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "allOf", "anyOf", "oneOf", "$ref"}:
        return schema | {"type": [schema["type"], "null"]}
    about = {"description": schema.pop("description")} if "description" in schema else {}
    return {"anyOf": [schema, {"type": "null"}]} | about
