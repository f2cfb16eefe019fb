"""The gateway's plan as a capability of a pydantic-ai agent."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from nlt_dspy.concurrency import off_loop
from nlt_dspy.extras import require
from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.gateway.dialects.base import TOOL_LIMIT
from nlt_dspy.gateway.plan import Plan
from nlt_dspy.gateway.search_tool import SEARCH_NAME, query_in, search_result, search_tool
from nlt_dspy.integrations.planning import Step, StepPlanner
from nlt_dspy.selector import Selector

require("pydantic-ai")

from pydantic_ai import FunctionToolset, Tool, ToolReturn, WrapperToolset  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability  # noqa: E402


class SelectorCapability(AbstractCapability[Any]):
    """Holds tools back where that lowers the bill, and lets the model search for them. `top` is as `--top`.

    What is held back is marked as deferred, so pydantic-ai adds a found tool in the way that suits the provider.
    Its own `ToolSearch` would need the plan before a step's instructions and `tool_choice` are known.
    """

    def __init__(self, selector: Selector, top: int | None = None, *, cache_price: float = CACHE_PRICE) -> None:
        super().__init__()
        self._planner = StepPlanner(selector, top, cache_price)
        self._step, self._search_name = Step([], Plan([], [])), SEARCH_NAME

    @classmethod
    def get_serialization_name(cls) -> None:
        """An agent's spec cannot hold a selector."""

    async def for_run(self, ctx: Any) -> "SelectorCapability":
        return copy(self)  # Each run has its own latest step.

    def get_wrapper_toolset(self, toolset: Any) -> Any:
        return _WithSearch(toolset, self)

    async def before_model_request(self, ctx: Any, request_context: Any) -> Any:
        parameters = request_context.model_request_parameters
        tools = [tool for tool in parameters.function_tools if tool.name != self._search_name]
        if tools and not any(tool.defer_loading for tool in tools):
            found, asked = ctx.discovered_tool_names, _asked(request_context)
            self._step = step = await off_loop(lambda: self._planner.step(tools, found=sorted(found), **asked))
            about = search_tool(tools, step.plan.searchable)["description"]
            ours = [tool for tool in parameters.function_tools if tool.name == self._search_name and step.held]
            search = [replace(tool, description=about) for tool in ours]
            # Where the provider loads tools, the list must stay as it is. Elsewhere pydantic-ai adds what was found.
            added = set() if asked["deferred"] else found.intersection(tool.name for tool in step.sent)
            listed = [tool for tool in step.sent if tool.name not in added]
            hidden = {tool.name for tool in step.held} | added
            tools = [*listed, *search, *(replace(tool, defer_loading=True) for tool in tools if tool.name in hidden)]
        return replace(request_context, model_request_parameters=replace(parameters, function_tools=tools))

    def search_tool(self, beside: list[Any]) -> Tool[Any]:
        async def search(**arguments: Any) -> ToolReturn[str]:
            found = await off_loop(lambda: self._planner.search(self._step, query_in(arguments)))
            return ToolReturn(search_result(found), tools=[tool.name for tool in found])

        definition = search_tool(beside, ())
        self._search_name = definition["name"]
        return Tool.from_schema(search, self._search_name, None, definition["parameters"])


@dataclass
class _WithSearch(WrapperToolset[Any]):
    capability: SelectorCapability

    async def get_tools(self, ctx: Any) -> dict[str, Any]:
        tools = await super().get_tools(ctx)
        self._search = FunctionToolset([self.capability.search_tool([{"name": name} for name in tools])])
        return tools | await self._search.get_tools(ctx)

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: Any, tool: Any) -> Any:
        toolset = self._search if name in self._search.tools else self.wrapped
        return await toolset.call_tool(name, tool_args, ctx, tool)


def _asked(request: Any) -> dict[str, Any]:
    parameters, model = request.model_request_parameters, request.model
    prompts = [part for message in request.messages for part in message.parts if part.part_kind == "system-prompt"]
    others = len(parameters.output_tools) + len(parameters.native_tools)
    return {
        "messages": request.messages,
        "model": model.model_name,
        "instructions": "".join(part.content for part in [*prompts, *(parameters.instruction_parts or ())]),
        "tool_choice": _choice(request.model_settings),
        "limit": math.inf if model.system == "anthropic" else TOOL_LIMIT - others,
        "deferred": model.tool_deferral_mode == "standalone",
    }


def _choice(settings: Any) -> Any:
    """`ToolOrOutput` is the one form that only pydantic-ai has."""
    choice: Any = (settings or {}).get("tool_choice")
    if not hasattr(choice, "function_tools"):
        return choice
    return {"mode": "auto", "tools": list(choice.function_tools)} if choice.function_tools else "none"
