"""The gateway's plan inside a framework's own loop, where a search is one more step and stays in the history."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from nlt_dspy.conversation.turns import turns_of_request
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.dialects.anthropic import needs_whole_list
from nlt_dspy.gateway.plan import Plan, plan_for
from nlt_dspy.gateway.search_tool import find
from nlt_dspy.program.program import Program
from nlt_dspy.selector import Selector
from nlt_dspy.tools.offered import offered


class ModelCall(NamedTuple):
    """A request that a framework is about to send."""

    tools: list[Any]
    messages: Any
    instructions: str
    tool_choice: Any
    found: Sequence[str]  # The tools that earlier searches found.
    limit: int | None  # The most of these tools that the provider takes.
    model: str
    deferred: bool  # Whether the provider can load a tool with no change to the list.


class Step(NamedTuple):
    """The tools for one request to the model. With nothing held, it needs no search tool."""

    program: Program
    tools: list[Any]
    plan: Plan

    @property
    def sent(self) -> list[Any]:
        return [self.tools[place] for place in self.plan.sent]

    @property
    def held(self) -> list[Any]:
        return [self.tools[place] for place in self.plan.held]

    def search(self, query: str) -> list[Any]:
        return [self.tools[place] for place in find(self.program, query, self.tools, self.plan.held)]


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

    def step(self, asked: ModelCall) -> Step:
        """If planning fails, it warns and sends all the tools."""
        try:
            return self._step(asked)
        except Exception as error:
            warnings.warn(f"The tools were not narrowed. {error}", stacklevel=2)
            return Step(self.selector.program, asked.tools, Plan.whole(asked.tools))

    def holding(self, tools: list[Any]) -> Step:
        """For a search among all of these."""
        return Step(self.selector.program, tools, Plan([], list(range(len(tools)))))

    def _step(self, asked: ModelCall) -> Step:
        program, tools = self.selector.program, asked.tools
        if not asked.deferred and needs_whole_list(asked.model):
            return Step(program, tools, Plan.whole(tools))
        turns = None
        with suppress(InputError):  # A stable core needs no conversation.
            turns = turns_of_request(asked.messages)
        limit = asked.limit or len(tools) + 1
        places = {offered(tool).name: place for place, tool in enumerate(tools)}
        added = [places[name] for name in dict.fromkeys(asked.found) if name in places]
        if len(tools) > limit:
            added = added[-(limit // 2) :]
        plan = plan_for(
            program,
            tools,
            turns,
            top=self.top,
            tool_choice=asked.tool_choice,
            cache_price=self.cache_price,
            limit=limit - len(added) if len(tools) > limit else limit,
            deferred=asked.deferred,
            instructions=asked.instructions,
        )
        if asked.deferred:
            return Step(program, tools, plan)
        # A tool that was found keeps its place once it is called, so that the provider's cache holds.
        sent = [place for place in plan.sent if place not in added] + added if plan.held else plan.sent
        held = [place for place in plan.held if place not in added]
        return Step(program, tools, Plan(sent, held, plan.searchable))
