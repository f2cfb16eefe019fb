"""What a compile will probably spend, worked out without calling a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import dspy

from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.optimizers import OPTIMIZERS, REWRITTEN_TOGETHER, USERS_OWN, Tier
from nlt_dspy.lab.optimizers.candidates import can_reflect
from nlt_dspy.lab.optimizers.demos import with_demos
from nlt_dspy.lab.spending.budget import CHARS_A_TOKEN, Spend, one_call, price_of
from nlt_dspy.lab.spending.meter import Meter
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.decisions import most_questions
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.prompt import SelectionPrompt

_PROPOSAL_TOKENS = 1500, 300
_ANSWER_TOKENS = 400, 100
_THINKING_TOKENS = {"none": 0, "brief": 40, "steps": 100}


@dataclass(frozen=True)
class Estimate:
    calls: int = 0
    tokens: int = 0
    cost: float | None = 0.0  # None where a price is not known.

    def __add__(self, other: "Estimate") -> "Estimate":
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Estimate(self.calls + other.calls, self.tokens + other.tokens, cost)

    @property
    def money(self) -> str:
        if self.cost is None:
            return "price not known"
        return "under $0.01" if 0 < self.cost < 0.01 else f"${self.cost:,.2f}"

    def __str__(self) -> str:
        return f"about {self.calls:,} calls and {self.tokens:,} tokens ({self.money})"

    @classmethod
    def of(cls, spend: Spend, *lms: dspy.BaseLM) -> "Estimate":
        return cls(round(spend.calls), round(spend.tokens), spend.cost if all(map(price_of, lms)) else None)


def selection_cost(program: Program, rows: list[Row], lm: dspy.BaseLM, demos: int = 0) -> Spend:
    """From the length of the prompt for a typical row, with this many demos."""
    style, typical = program.task.style, sorted(rows, key=lambda row: len(row.message))[len(rows) // 2]
    tools = program.task.tools[: None if program.task.screen.use == "off" else program.task.shortlist]
    prompt = SelectionPrompt(with_demos(program, rows[:demos])).messages(typical.conversation, tools)
    read = sum(len(str(turn["content"])) + 15 for turn in prompt)
    line = 68 if style.reasons else 8  # Characters after a tool's name.
    written = sum(len(tool.name) + line for tool in tools) + 20 if style.kind == "grid" else 60
    tokens = read / CHARS_A_TOKEN, written / CHARS_A_TOKEN + _THINKING_TOKENS[style.thinking]
    gates = 1 if style.gate else 0
    if style.kind == "decide":
        return one_call(price_of(lm), tokens[0], 0) * math.ceil(len(tools) / most_questions(lm))
    if style.kind == "ask":
        requests = 1 if capabilities(lm).follows_plans and not style.generate else len(tools)
        return one_call(price_of(lm), tokens[0], 2) * (requests + gates)
    return one_call(price_of(lm), *tokens) * (1 + gates)


def arguments_cost(task: Task, rows: Sequence[Row], lm: dspy.BaseLM) -> Spend:
    """Of filling in the calls of the rows that have labelled ones, in a test."""
    if task.style.writes_calls:
        return Spend()
    filled = [name for row in rows if row.calls is not None for name in row.tools if task.by_name[name].properties]
    return one_call(price_of(lm), *_ANSWER_TOKENS) * len(filled)


def step_calls(tier: Tier, rows: int, reflects: bool) -> int:
    """For compiling the arguments or the answers: up to four versions are judged, and GEPA may write one of them."""
    held = min(tier.checks, rows // 2)
    return 4 * held + (tier.gepa_calls(held // 2) if reflects and held else 0)


def estimate_compile(inputs: Inputs) -> Estimate:
    """Refuses a cap that is too small, or on a price that is not known."""
    if (lm := inputs.lm) is None:
        return Estimate()
    lms, recipe = [lm, *filter(None, [inputs.teacher, inputs.responder_lm])], inputs.recipe
    for used in lms:
        Meter(recipe).wrap(used)
    splits, sizes = inputs.divide(inputs.train)
    program, rows = Program(task=inputs.program.task), [*splits.teach, *splits.held]
    untuned, reflects, tier = selection_cost(program, rows, lm), can_reflect(lm, inputs.teacher), sizes.tier
    sizes = sizes.within(recipe, untuned, Spend())
    total = untuned * (sizes.test if sizes.compare and recipe.tunes_prompt else 0)
    if "select" in recipe.steps:  # The search, the calibration and the winner's test.
        demos, teach = sizes.demos if recipe.tunes_prompt else 0, len(splits.teach)
        unseen, checks = max(len(rows) - demos, 0), min(tier.checks, teach)
        judged = min(sizes.validation, unseen)
        selections, proposals = sizes.test + min(sizes.calibration, unseen) - judged, 0
        for optimizer in (OPTIMIZERS.get(name, USERS_OWN) for name in recipe.optimizer_names):
            selections += optimizer.candidates * judged + tier.scaled(optimizer.passes) * checks
            proposals += tier.scaled(optimizer.proposals)
            if optimizer.reflects and (reflects or optimizer is not OPTIMIZERS["auto"]):
                selections += min(tier.read, teach) + tier.gepa_calls(min(checks, teach // 2))
                proposals += tier.gepa_rounds * REWRITTEN_TOGETHER
        total += untuned * sizes.validation + selection_cost(program, rows, lm, demos) * selections
        total += one_call(price_of(inputs.teacher or lm), *_PROPOSAL_TOKENS) * proposals
    else:
        total += untuned * sizes.test
    if "arguments" in recipe.steps:
        total += untuned * step_calls(tier, sum(bool(row.calls) for row in rows), reflects)
    if "respond" in recipe.steps:
        total += one_call(price_of(inputs.responder_lm or lm), *_ANSWER_TOKENS) * step_calls(tier, len(rows), reflects)
    return Estimate.of(total * min(1, recipe.room_for(total, Spend())), *lms)
