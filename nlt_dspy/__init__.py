"""Natural Language Tools as a DSPy program that learns."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlt_dspy.agent.agent import Agent, Answer
    from nlt_dspy.errors import InputError, InvalidCallError, ModelError, NltError, ReplyError, StaleWarning, ToolError
    from nlt_dspy.responder import Responder
    from nlt_dspy.selection import Selection
    from nlt_dspy.selector import Selector, load
    from nlt_dspy.styles.action import parse_actions
    from nlt_dspy.styles.grid_parser import parse_grid
    from nlt_dspy.tools.mcp import mcp_tools
    from nlt_dspy.tools.sources import read_tools
    from nlt_dspy.tools.tool import Call, Tool

# Names load on first use, so that `nlt --help` does not wait for DSPy.
_HOMES = {
    "agent.agent": "Agent Answer",
    "responder": "Responder",
    "tools.mcp": "mcp_tools",
    "tools.sources": "read_tools",
    "tools.tool": "Call Tool",
    "errors": "InputError InvalidCallError ModelError NltError ReplyError StaleWarning ToolError",
    "styles.action": "parse_actions",
    "styles.grid_parser": "parse_grid",
    "selection": "Selection",
    "selector": "Selector load",
}

__all__ = [
    "Agent",
    "Answer",
    "Call",
    "InputError",
    "InvalidCallError",
    "ModelError",
    "NltError",
    "ReplyError",
    "Responder",
    "Selection",
    "Selector",
    "StaleWarning",
    "Tool",
    "ToolError",
    "load",
    "mcp_tools",
    "parse_actions",
    "parse_grid",
    "read_tools",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"nlt_dspy.{home}"), name)
    raise AttributeError(f"module 'nlt_dspy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
