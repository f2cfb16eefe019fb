"""Where each provider's JSON keeps a tool's definition."""

from collections.abc import Iterable, Mapping
from typing import Any

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
GROUP_KEYS = ("functionDeclarations", "function_declarations", "tools")  # Gemini's groups, and OpenAI's namespaces.
_WRAPPERS = ("function", "custom", "tool", "toolSpec")
_MAPPING = (dict, Mapping)  # `dict` is far quicker to test for, and each request has many tools.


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
