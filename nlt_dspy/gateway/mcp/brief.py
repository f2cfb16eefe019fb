"""Found tools in few characters, since each search's result stays in the model's context."""

import re
from collections.abc import Sequence
from typing import Any

from nlt_dspy.tools.tool import name_key

CUT = " […]"
_OPENING = re.compile(r".*?(?:[.!?](?=\s+[^a-z])|[。！？]|(?=\n\s*\n)|$)", re.S)
_HINTS = {"read_only_hint", "destructive_hint"}  # The others do not bear on which tool to run, or how.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def brief(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """From MCP's definitions, best first. Each keeps every rule and description of its parameters.

    A runner-up that only reads keeps its first sentence. One that changes something keeps its warnings too.
    """
    found = []
    for place, tool in enumerate(tools):
        hints = (
            tool.annotations.model_dump(include=_HINTS, by_alias=True, exclude_none=True) if tool.annotations else {}
        )
        description = tool.description.strip()
        if hints.get("readOnlyHint"):
            hints = {"readOnlyHint": True}
            description = _opening(description) if place else description
        entry = {"name": tool.name, "description": description, "inputSchema": _lean(tool.input_schema)}
        found.append(entry | {"annotations": hints} if hints else entry)
    return found


def _opening(text: str) -> str:
    opening = _OPENING.findall(text)[0]
    return opening + CUT if len(opening + CUT) < len(text) else text


def _lean(schema: Any, name: str = "") -> Any:
    """Without its draft, and without the titles that pydantic makes from the names."""
    if isinstance(schema, list):
        return list(map(_lean, schema))
    if not isinstance(schema, dict):
        return schema
    lean = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            lean[key] = {inner: _lean(part, inner) for inner, part in value.items()}
        elif key != "$schema" and not (key == "title" and name_key(str(value)) == name_key(name)):
            lean[key] = _lean(value) if key in _SCHEMAS else value
    return lean
