"""The gateway's plan inside a framework's own loop, where a search is one more step and stays in the history."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from nlt_dspy.conversation.turns import turns_of_request
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.dialects.anthropic import needs_whole_list
from nlt_dspy.gateway.plan import Chooser, Plan
from nlt_dspy.gateway.search_tool import find
from nlt_dspy.selector import Selector
from nlt_dspy.tools.choice import ToolChoice


class Step(NamedTuple):
    """The tools for one request to the model. With nothing held, it needs no search tool."""

    tools: list[Any]
    plan: Plan

    @property
    def sent(self) -> list[Any]:
        return [self.tools[place] for place in self.plan.sent]

    @property
    def held(self) -> list[Any]:
        return [self.tools[place] for place in self.plan.held]


@dataclass(frozen=True)
class StepPlanner:
    selector: Selector
    top: int | None
    cache_price: float

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise InputError(f"top must be 1 or more, not {self.top}.")
        if not 0 <= self.cache_price <= 1:
            raise InputError(f"cache_price must be from 0 to 1, not {self.cache_price}.")

    def step(self, tools: list[Any], messages: Any, model: str, tool_choice: Any, **request: Any) -> Step:
        """`request` has further fields of a `Chooser`. If planning fails, it warns and sends all the tools."""
        if not request["deferred"] and needs_whole_list(model):
            return Step(tools, Plan.whole(tools))
        try:
            request["tool_choice"] = ToolChoice.of(tool_choice)
            with suppress(InputError):  # A stable core needs no conversation.
                request["turns"] = turns_of_request(messages)
            chooser = Chooser(self.selector.program, tools, top=self.top, cache_price=self.cache_price, **request)
            return Step(tools, chooser.plan())
        except Exception as error:
            warnings.warn(f"The tools were not narrowed. {error}", stacklevel=2)
            return Step(tools, Plan.whole(tools))

    def search(self, step: Step, query: str) -> list[Any]:
        return [step.tools[place] for place in find(self.selector.program, query, step.tools, step.plan.held)]
