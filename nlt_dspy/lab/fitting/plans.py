"""Choosing the gateway's plans: each core and rule for picks is replayed on the rows, and the cheapest are kept."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from nlt_dspy.gateway.bill import INSTRUCTION_TOKENS, Replay, expected_cost, tool_tokens
from nlt_dspy.gateway.plan import picked
from nlt_dspy.gateway.search_tool import FOUND, SEARCH_TOOL_TOKENS
from nlt_dspy.lab.data.scores import ScoreTable
from nlt_dspy.lab.data.traffic import FEWEST_LOGS, Request, conversations_in, is_logged
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task

# All set by hand.
_FEWEST_TOOLS = 10
_MOST_REQUESTS = 3000  # More are sampled.
_PICKS = (2, 5, 10, 20)  # Each is tried with each of the cuts.
_CUTS = (0.0, 0.02, 0.2)
_MOST_SEARCHED = 0.1  # The share of calls that may need a search, since a model does not always think of one.
_UNSEEN_SEARCHES = 2  # Added to each plan's count, since new traffic holds what the rows do not.
# The cheapest plan is kept for each cache price and size of system prompt, as only the gateway will know those.
_PRICES = (0.1, 0.5, 1.0)
_INSTRUCTIONS = (0, INSTRUCTION_TOKENS, 8 * INSTRUCTION_TOKENS)


def fit_plans(task: Task, rows: Sequence[Row], scores: ScoreTable | None) -> tuple[PlanRule, ...]:
    """`scores` are the screen's, out of fold. Without them a plan has no picks."""
    rows = [row for row in rows if is_logged(row) or not row.by_model]
    if len(task.tools) < _FEWEST_TOOLS or len(conversations := conversations_in(rows)) < FEWEST_LOGS:
        return ()
    traffic = _Traffic(task, conversations, scores)
    shapes = [PlanRule()]
    if scores is not None:
        shapes += [PlanRule(picks=n, cut=c, every_turn=e) for n, c, e in product(_PICKS, _CUTS, (False, True))]
    measured = (traffic.measured(shape, least) for least in traffic.least_uses() for shape in shapes)
    tried = [rule for rule in measured if rule]
    sizes = {tool.name: tool_tokens(tool) for tool in task.tools}

    def cost(price: float, instructions: int, rule: PlanRule) -> float:
        core = sum(sizes[name] for name in rule.core)
        mean_tool = (sum(sizes.values()) - core) / (len(sizes) - len(rule.core))
        return expected_cost(rule.overhead, core + SEARCH_TOOL_TOKENS + instructions, mean_tool, price)

    # A plan with no picks is needed too, for deferred tools and for requests that do not hold their conversation.
    groups = filter(None, (tried, [rule for rule in tried if not rule.picks]))
    cases = product(groups, _PRICES, _INSTRUCTIONS)
    return tuple(dict.fromkeys(min(rules, key=partial(cost, price, told)) for rules, price, told in cases))


class _Traffic:
    def __init__(self, task: Task, conversations: list[list[Request]], scores: ScoreTable | None) -> None:
        self._task, self._scores = task, scores
        # For each tool, the number of conversations that call it.
        self._uses = Counter(name for requests in conversations for name in {n for r in requests for n in r.tools})
        self._is_logged = all(
            is_logged(request.row) for requests in conversations for request in requests if request.row
        )
        scored = [each for each in conversations if scores is None or (each[0].row and each[0].row in scores)]
        share = min(1, _MOST_REQUESTS / max(1, sum(map(len, scored))))
        self._conversations = random.Random(0).sample(scored, int(np.ceil(share * len(scored))))

    def least_uses(self) -> list[float]:
        """Each gives a core: the tools that so many conversations call. Only logs show how often a tool is needed."""
        most = max(self._uses.values(), default=0) if self._is_logged else 0
        return [*(2**power for power in range(most.bit_length())), np.inf]

    def measured(self, shape: PlanRule, least: float) -> PlanRule | None:
        """None if it holds nothing back, or leaves too much to the search."""
        names, pinned = self._task.names, {tool.name for tool in self._task.tools if tool.always}
        core = [name for name in names if name in pinned or self._is_core(name, least)]
        if len(core) == len(names) or not self._conversations:
            return None
        outside = ~np.isin(names, core)
        replay, requests = Replay(), [request for conversation in self._conversations for request in conversation]
        for conversation in self._conversations:
            # A tool that is in the core only thanks to this conversation counts as held, as it would be for a new one.
            held = {name for request in conversation for name in request.tools if self._uses[name] - 1 < least}
            self._play(replay, shape, outside, held - pinned, conversation)
        calls = sum(bool(request.tools) for request in requests)
        if not calls or replay.totals["searches"] > _MOST_SEARCHED * calls:
            return None
        for _ in range(_UNSEEN_SEARCHES):
            replay.search(FOUND, float(np.mean([request.tokens for request in requests])))
        return shape.but(core=tuple(core), overhead=replay.overhead)

    def _is_core(self, name: str, least: float) -> bool:
        """Outside logs, a tool with no rows is one that nobody labelled, and may well be needed."""
        return self._uses[name] >= least if self._is_logged else not self._uses[name]

    def _play(
        self, replay: Replay, rule: PlanRule, outside: np.ndarray, held: set[str], requests: list[Request]
    ) -> None:
        extra, scores = set[str](), self._scores
        for index, (_, tokens, called, row) in enumerate(requests):
            if rule.picks and (rule.every_turn or not index) and row and scores is not None and row in scores:
                extra.update(scores.names[column] for column in picked(rule, scores.scores_of(row), outside))
            replay.request(len(extra), tokens)
            if missing := held.intersection(called) - extra:
                replay.search(FOUND, tokens)
                extra |= missing
        replay.new_conversation()
