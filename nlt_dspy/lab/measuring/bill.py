"""The bill for some rows, with and without the gateway: a simulation in which the model searches when it must."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.gateway.bill import INSTRUCTION_TOKENS, Replay, Tokens, expected_cost, tool_tokens
from nlt_dspy.gateway.plan import Chooser
from nlt_dspy.gateway.search_tool import SEARCH_TOOL_TOKENS
from nlt_dspy.lab.data.traffic import conversations_in
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.settings import Frozen


class SimulatedBill(Frozen):
    """For the mean request. The unit of money is the price of one fresh input token."""

    cache_price: float
    with_gateway: float
    without: float
    tools: float  # Those that are sent.
    searches: float

    @property
    def in_words(self) -> str:
        share = 1 - self.with_gateway / self.without
        return (
            f"The bill for a request's input, at a cache price of {self.cache_price:g}, is that of "
            f"{self.with_gateway:,.0f} fresh tokens with the gateway, and {self.without:,.0f} without. "
            f"It {'saves' if share > 0 else 'adds'} {abs(share):.0%}. It sends {self.tools:.1f} tools on average, "
            f"and {self.searches:.1%} of requests need a search."
        )


def simulated_bill(program: Program, rows: Sequence[Row], cache_price: float) -> SimulatedBill:
    """Rows hold no system prompt, so one of `INSTRUCTION_TOKENS` is assumed."""
    tools, places = program.task.tools, {name: place for place, name in enumerate(program.task.names)}
    sizes, conversations = np.array(list(map(tool_tokens, tools))), conversations_in(rows)
    plans = [[Chooser(program, tools, r.turns, cache_price=cache_price).plan() for r in each] for each in conversations]
    held = next((plan.searchable for each in plans for plan in each if plan.held), [])
    prefix = sizes.sum() - sizes[held].sum() + INSTRUCTION_TOKENS + (SEARCH_TOOL_TOKENS if held else 0)
    replay, anyway = Replay(), 0.0  # What the conversations cost with any list.
    for requests, their_plans in zip(conversations, plans, strict=True):
        cached = 0.0
        for request, plan in zip(requests, their_plans, strict=True):
            anyway += Tokens(request.tokens, min(cached, request.tokens)).cost(cache_price)
            cached = request.tokens
            replay.request(sizes[held].sum() - sizes[plan.held].sum(), request.tokens, is_whole=not plan.held)
            if missing := [places[name] for name in request.tools if places.get(name) in plan.held]:
                replay.search(sizes[plan.found_with(missing)].sum(), request.tokens)
        replay.new_conversation()
    return SimulatedBill(
        cache_price=cache_price,
        with_gateway=anyway / replay.requests + expected_cost(replay.overhead, prefix, 1, cache_price, write_price=1),
        without=anyway / replay.requests + cache_price * (sizes.sum() + INSTRUCTION_TOKENS),
        tools=sum(len(plan.sent) for each in plans for plan in each) / replay.requests,
        searches=replay.overhead.searches,
    )
