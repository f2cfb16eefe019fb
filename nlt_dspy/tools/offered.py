"""Tools as an agent offers them with a request. They are only looked at, so a fault in one refuses no other."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nlt_dspy.tools.definitions import SCHEMA_KEYS, schema_in, unwrapped

_MAPPING = (dict, Mapping)  # `dict` is far quicker to test for, and each request has many tools.
_FOR_OUTPUT = re.compile(r"final_?(result|answer|output|response)|structured_?(output|response)|json_tool_call", re.I)


class Offered(NamedTuple):
    """`name` is empty for a provider's built-in tool."""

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
    return str(fields.get("name") or ""), str(fields.get("description") or ""), _properties_in(schema_in(fields))


def chosen_names(tool_choice: Any) -> list[str]:
    """The tools that a `tool_choice` names, in OpenAI's forms or Anthropic's."""
    if not isinstance(tool_choice, Mapping):
        return []
    if tool_choice.get("type") == "tool":
        return [str(tool_choice.get("name"))]
    allowed = tool_choice.get("allowed_tools", tool_choice).get("tools", [tool_choice])
    return [name for tool in allowed if (name := offered(tool).name)]


def requires_a_call(tool_choice: Any) -> bool:
    if not isinstance(tool_choice, Mapping):
        return tool_choice in ("required", "any")
    if tool_choice.get("type") in ("auto", "none"):
        return False
    return tool_choice.get("allowed_tools", tool_choice).get("mode", "required") == "required"


def _properties_in(schema: Any) -> Mapping[str, Any]:
    properties = schema.get("properties") if isinstance(schema, _MAPPING) else None
    return properties if isinstance(properties, _MAPPING) else {}
