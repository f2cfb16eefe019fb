"""Reading a tool's definition, wherever a provider or a framework keeps its parts.

Nothing is checked here, so that a fault in one of a request's tools refuses no other. `sources` makes checked `Tool`s.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
GROUP_KEYS = ("functionDeclarations", "function_declarations", "tools")  # Gemini's groups, and OpenAI's namespaces.
_WRAPPERS = ("function", "custom", "tool", "toolSpec")
_MAPPING = (dict, Mapping)  # `dict` is far quicker to test for, and each request has many tools.
_FOR_OUTPUT = re.compile(r"final_?(result|answer|output|response)|structured_?(output|response)|json_tool_call", re.I)


class Offered(NamedTuple):
    """A tool that came with a request. `name` is empty for a provider's built-in one."""

    name: str
    description: str = ""
    parameters: tuple[str, ...] = ()

    @property
    def is_for_output(self) -> bool:
        return bool(_FOR_OUTPUT.match(self.name)) or self.description.startswith("The final response")


def offered(tool: Any) -> Offered:
    name, description, properties = definition_of(tool)
    return Offered(name, description, tuple(properties))


def definition_of(tool: Any) -> tuple[str, str, Mapping[str, Any]]:
    """The name, the description, and each parameter's schema."""
    if not isinstance(tool, _MAPPING):
        name = getattr(tool, "name", None) or getattr(tool, "__name__", "")
        described = [getattr(tool, key) for key in ("description", "desc") if hasattr(tool, key)]
        about = described[0] if described else inspect.getdoc(tool)  # A tool object's docstring is its class's.
        schema = next(filter(None, (getattr(tool, key, None) for key in SCHEMA_KEYS)), None)
        return str(name), str(about or ""), _properties_in(schema)
    if (tool.get("type") or "function") not in ("function", "custom"):
        return "", "", {}
    fields = unwrapped(tool)
    return name_in(tool), str(fields.get("description") or ""), _properties_in(schema_in(fields))


def unwrapped(tool: Any) -> Any:
    """The object that holds the name. A bare name stands for one, and anything else has none."""
    if not isinstance(tool, _MAPPING):
        return {"name": tool} if isinstance(tool, str) else {}
    for key in _WRAPPERS:
        if isinstance(tool.get(key), _MAPPING):
            return tool[key]
    return tool


def name_in(tool: Any) -> str:
    return str(unwrapped(tool).get("name") or "")


def schema_in(fields: Mapping[str, Any]) -> Any:
    """None if it has none."""
    schema = next(filter(None, map(fields.get, SCHEMA_KEYS)), None)
    return schema["json"] if isinstance(schema, _MAPPING) and schema.keys() == {"json"} else schema  # Bedrock's.


def ungrouped(tools: Iterable[Any]) -> list[Any]:
    found = []
    for tool in tools:
        group = next(filter(None, map(tool.get, GROUP_KEYS)), None) if isinstance(tool, _MAPPING) else None
        found += group if isinstance(group, list) else [tool]
    return found


def _properties_in(schema: Any) -> Mapping[str, Any]:
    properties = schema.get("properties") if isinstance(schema, _MAPPING) else None
    return properties if isinstance(properties, _MAPPING) else {}
