"""The gateway's plan as LangChain middleware. LangChain's own `ToolSearchMiddleware` answers the searches."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from cachetools import LRUCache

from nlt_dspy.concurrency import off_loop
from nlt_dspy.extras import require
from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.gateway.dialects import anthropic
from nlt_dspy.gateway.dialects.base import MALFORMED, TOOL_LIMIT
from nlt_dspy.gateway.plan import Plan
from nlt_dspy.gateway.search_tool import SEARCH_NAME, search_tool
from nlt_dspy.integrations.planning import Step, StepPlanner
from nlt_dspy.selector import Selector
from nlt_dspy.tools.definitions import offered

require("langchain")

from langchain.agents.middleware.tool_search import SearchHit, ToolSearchMiddleware  # noqa: E402
from langchain_core.tools import BaseTool  # noqa: E402

_OPEN_STEPS = 1024


class SelectorMiddleware(ToolSearchMiddleware):
    """Holds tools back where that lowers the bill, and lets the model search for them. `top` is as `--top`."""

    def __init__(self, selector: Selector, top: int | None = None, *, cache_price: float = CACHE_PRICE) -> None:
        super().__init__(retriever=self, search_tool_name=SEARCH_NAME)
        self._planner = StepPlanner(selector, top, cache_price)
        # By the id of the message before each model call. Other middleware may have added or removed tools.
        self._steps, self._lock = LRUCache[str, Step](_OPEN_STEPS), threading.Lock()

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        errors: list[Exception] = []
        for attempt in _attempts(*self._requests(request), errors):
            try:
                return handler(attempt)
            except Exception as error:
                errors.append(error)
        raise errors[-1]

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        errors: list[Exception] = []
        for attempt in _attempts(*await off_loop(lambda: self._requests(request)), errors):
            try:
                return await handler(attempt)
            except Exception as error:
                errors.append(error)
        raise errors[-1]

    def retrieve(self, query: str, tools: Sequence[BaseTool], runtime: Any) -> list[SearchHit]:
        """Searches what the latest model call held back or, in a run that another process began, all the tools."""
        with self._lock:
            steps = (self._steps.get(message.id) for message in reversed(runtime.state["messages"]))
            step = next(filter(None, steps), None)
        others = [tool for tool in runtime.tools if tool.name != SEARCH_NAME]
        step = step or Step(others, Plan([], list(range(len(others)))))
        return [SearchHit(offered(tool)) for tool in self._planner.search(step, query)]

    def _requests(self, request: Any) -> tuple[Any, Any]:
        """With the plan's tools, and as it would be without this middleware."""
        [search], model = self.tools, request.model
        tools = [tool for tool in request.tools if tool is not search]
        whole = request.override(tools=tools)
        if len(tools) == len(request.tools) or any(map(_is_deferred, tools)):
            return whole, whole  # The agent has a `find_tools` of its own, or defers tools itself.
        name = str(getattr(model, "model_name", None) or getattr(model, "model", ""))
        address = getattr(model, "anthropic_api_url", "")
        deferred = anthropic.has_deferred_tools(urlsplit(address).hostname or "", name)
        step = self._planner.step(
            tools,
            request.messages,
            name,
            found=request.state.get("tool_search_loaded") or (),
            instructions=request.system_prompt or "",
            tool_choice=request.tool_choice,
            limit=math.inf if address else TOOL_LIMIT - _output_tools(request.response_format),
            deferred=deferred,
        )
        if not step.held:
            return whole, whole
        if deferred:
            return request.override(tools=[*step.sent, *map(_as_deferred, step.held), anthropic.SEARCH_TOOL]), whole
        with self._lock:
            self._steps[request.state["messages"][-1].id] = step
        described = {"type": "function", "function": search_tool(tools, step.plan.searchable)}
        return request.override(tools=[*step.sent, described]), whole


def _attempts(planned: Any, whole: Any, errors: list[Exception]) -> Iterator[Any]:
    """As the gateway does after each refusal: as it came, and then without thinking that an earlier plan signed."""
    yield planned
    if planned is not whole and getattr(errors[-1], "status_code", None) in MALFORMED:
        yield whole
    model, settings = planned.model, planned.model_settings
    thinking, betas = (settings.get(key) or getattr(model, key, None) for key in ("thinking", "betas"))
    if hasattr(model, "betas") and (dropping := anthropic.dropping_stale(thinking, betas or [], str(errors[-1]))):
        model = model.model_copy(update={"thinking": dropping[0]})  # A model's own overrides that of a call.
        yield planned.override(model=model, model_settings=settings | {"betas": dropping[1]})


def _output_tools(response_format: Any) -> int:
    """How many tools LangChain may add after the middleware."""
    return len(getattr(response_format, "schema_specs", [response_format])) if response_format else 0


def _is_deferred(tool: Any) -> bool:
    settings = tool if isinstance(tool, dict) else getattr(tool, "extras", None) or {}
    return bool(settings.get("defer_loading"))


def _as_deferred(tool: Any) -> Any:
    if isinstance(tool, dict):
        return tool | {"defer_loading": True}
    return tool.model_copy(update={"extras": (tool.extras or {}) | {"defer_loading": True}})
