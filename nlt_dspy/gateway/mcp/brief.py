"""Found tools in few characters, since each search's result stays in the model's context."""

import re
from collections.abc import Sequence
from typing import Any

from mcp.types import ToolAnnotations

from nlt_dspy.tools.schema import rewritten
from nlt_dspy.tools.tool import name_key

CUT = " […]"
_OPENING = re.compile(r".*?(?:[.!?](?=\s+[^a-z])|[。！？]|(?=\n\s*\n)|$)", re.S)
_HINTS = {"read_only_hint", "destructive_hint"}  # The others do not bear on which tool to run, or how.


def brief(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """From MCP's definitions, best first. Each keeps every rule and description of its parameters.

    A runner-up that only reads keeps its first sentence. One that changes something keeps its warnings too.
    """
    found = []
    for place, tool in enumerate(tools):
        hints = (tool.annotations or ToolAnnotations()).model_dump(include=_HINTS, by_alias=True, exclude_none=True)
        description = tool.description.strip()
        if hints.get("readOnlyHint"):
            hints = {"readOnlyHint": True}
            description = _opening(description) if place else description
        entry = {"name": tool.name, "description": description, "inputSchema": rewritten(tool.input_schema, _lean)}
        found.append(entry | {"annotations": hints} if hints else entry)
    return found


def _opening(text: str) -> str:
    opening = _OPENING.findall(text)[0]
    return opening + CUT if len(opening + CUT) < len(text) else text


def _lean(schema: dict[str, Any]) -> dict[str, Any]:
    """Without its draft, and without the titles that pydantic makes from the names."""
    schema.pop("$schema", None)
    for key in ("properties", "$defs"):
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _untitled(part, name) for name, part in schema[key].items()}
    return schema


def _untitled(schema: Any, name: str) -> Any:
    if isinstance(schema, dict) and name_key(str(schema.get("title"))) == name_key(name):
        return {key: value for key, value in schema.items() if key != "title"}
    return schema
