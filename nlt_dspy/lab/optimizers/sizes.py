"""How many rows and demos a compile works with, within its budget."""

import math
from dataclasses import dataclass, replace

from nlt_dspy.errors import InputError
from nlt_dspy.lab.recipe import Recipe
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.program.task import Task

_FEWEST_ROWS = 12
RETRY_MARGIN = 1.05


@dataclass(frozen=True)
class Sizes:
    race: int
    calibration: int
    test: int
    demos: int
    compare: bool  # Whether the untuned selector is tested too.

    @classmethod
    def of(cls, task: Task, rows: int, test: int, recipe: Recipe, slow: bool, compare: bool) -> "Sizes":
        """A `slow` model, one that runs in this process, is asked about fewer rows."""
        race, calibration = (96, 160) if slow else (240, 400)
        calibration *= 3 if task.demands else 1  # A bound needs many rows of one tool.
        demos = recipe.demos or (6 if task.shortlist else min(16, max(10, len(task.tools) + 4)))
        return cls(min(race, rows), min(calibration, rows), test, demos, compare)

    def within(self, recipe: Recipe, each: Spend, spent: Spend) -> "Sizes":
        """Shrunk until it fits the caps, given what one selection costs. Refuses caps that nothing fits."""
        fewest, room = min(_FEWEST_ROWS, self.calibration), recipe.room_for(each, spent) / RETRY_MARGIN
        if room < self.test + fewest:
            needed = spent + each * ((self.test + fewest) * RETRY_MARGIN)
            cap = recipe.broken_by(needed) or "max_calls"
            amount = {"max_calls": needed.calls, "max_tokens": needed.tokens, "max_time": needed.seconds}.get(cap)
            least = f"{needed.cost:.4f}" if amount is None else math.ceil(amount)
            raise InputError(
                f"--{cap.replace('_', '-')} {getattr(recipe, cap):g} is too small to finish: calibrating on {fewest} "
                f"rows and testing on {self.test} takes at least {least}. Raise the cap."
            )
        compare = self.compare and room >= 2 * self.test + 3 * min(self.race, 40)
        left = min(room, 1e9) - self.test * (1 + compare)
        searching = recipe.optimizer != ("none",)
        calibration = min(self.calibration, max(fewest, int(left * (0.45 if searching else 1))))
        race = min(self.race, calibration, max(_FEWEST_ROWS, int(left / 4)))
        return replace(self, race=race, calibration=calibration, compare=compare)
