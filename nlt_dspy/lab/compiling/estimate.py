"""What a compile will probably spend, worked out without calling a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import dspy
import numpy as np

from nlt_dspy.lab.data.splits import Splits
from nlt_dspy.lab.optimizers import PASS_ROWS, size_of
from nlt_dspy.lab.optimizers.demos import with_demos
from nlt_dspy.lab.optimizers.recipe import Recipe, Sizes
from nlt_dspy.lab.spending.budget import CHARS_A_TOKEN, Spend, one_call, price_of
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.predictors import ToolPredictor
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task

_PROPOSAL_TOKENS = 1500, 300
_ANSWER_TOKENS = 400, 100
_THINKING_TOKENS = {"none": 0, "brief": 40, "steps": 100}
STEP_ROWS = 24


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
    choice = ToolPredictor(with_demos(program, rows[:demos]))
    tools = program.task.tools[: None if program.task.screen.use == "off" else program.task.shortlist]
    read = sum(len(str(turn["content"])) + 15 for turn in choice.messages(typical.conversation, tools, choice.shown))
    written = np.sum([len(tool.name) + 8 + 60 * style.reasons for tool in tools]) + 20 if style.kind == "grid" else 60
    tokens = read / CHARS_A_TOKEN, float(written) / CHARS_A_TOKEN + _THINKING_TOKENS[style.thinking]
    if style.kind == "ask":
        requests = 1 if capabilities(lm).follows_plans and not style.generate else len(tools)
        return one_call(price_of(lm), tokens[0], 2) * (requests + style.gate)
    return one_call(price_of(lm), *tokens) * (1 + style.gate)


def arguments_cost(task: Task, rows: Sequence[Row], lm: dspy.BaseLM) -> Spend:
    """Of filling in the calls of the rows that have labelled ones, in a test."""
    if task.style.writes_calls:
        return Spend()
    filled = [name for row in rows if row.calls is not None for name in row.tools if task.by_name[name].properties]
    return one_call(price_of(lm), *_ANSWER_TOKENS) * len(filled)


def step_calls(recipe: Recipe, taught: bool, steps: tuple[str, ...] = ("arguments", "respond")) -> int:
    """For those of these steps that are compiled."""
    return len(set(recipe.steps).intersection(steps)) * STEP_ROWS * (12 if taught else 4)


def compile_cost(
    program: Program,
    splits: Splits,
    sizes: Sizes,
    recipe: Recipe,
    lm: dspy.BaseLM,
    teacher: dspy.BaseLM | None,
    writer: dspy.BaseLM,
) -> Spend:
    """`writer` is the model that writes the answers."""
    names, rows = recipe.optimizer_names, [*splits.teach, *splits.held]
    bare = selection_cost(program, rows, lm)
    tuned = selection_cost(program, rows, lm, sizes.demos) if recipe.tunes_prompt else bare
    judged = min(sizes.validation, max(len(rows) - sizes.demos, 0)) if recipe.tunes_prompt else sizes.validation
    runs = [size_of(name, teacher is not None) for name in names]
    searched = sum(run.candidates * judged + run.passes * min(PASS_ROWS, len(splits.teach)) for run in runs)
    steps = step_calls(recipe, teacher is not None, ("arguments",))
    total = bare * (sizes.validation + sizes.test * (sizes.compare and recipe.tunes_prompt) + steps)
    total += tuned * (searched + max(0, min(sizes.calibration, len(rows) - sizes.demos) - judged) + sizes.test)
    total += one_call(price_of(teacher or lm), *_PROPOSAL_TOKENS) * sum(run.proposals for run in runs)
    total += one_call(price_of(writer), *_ANSWER_TOKENS) * step_calls(recipe, teacher is not None, ("respond",))
    return total * min(1, recipe.room_for(total, Spend()))
