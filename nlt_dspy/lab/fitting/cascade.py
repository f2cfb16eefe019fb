"""How sure the screen must be to answer without the LM."""

import numpy as np

from nlt_dspy.lab.data.scores import DecisionTable, micro_f1
from nlt_dspy.lab.fitting.demands import as_success, counts, lower_bound
from nlt_dspy.program.task import Task

_BOUNDS = np.arange(50, 100) / 100  # Below one half, a selection is more likely wrong than right.


def fit_bound(task: Task, sureness: np.ndarray, by_screen: np.ndarray, by_lm: DecisionTable) -> float | None:
    """The lowest bound at which held-out rows lose little F1, and nothing that is demanded."""
    found = None
    for bound in _BOUNDS[::-1]:
        chosen = np.where((sureness >= bound)[:, None], by_screen, by_lm.chosen)
        loss = by_lm.micro_f1 - micro_f1(chosen, by_lm.truth)
        if loss > task.screen.max_loss or not _keeps_demands(task, chosen, by_lm):
            break
        # New rows will lose a little more or less than these, so only half of `max_loss` is spent. One unlucky row on
        # the way is no reason to stop, since the screen may win it back further down.
        if loss <= task.screen.max_loss / 2:
            found = float(bound)
    return found


def _keeps_demands(task: Task, chosen: np.ndarray, by_lm: DecisionTable) -> bool:
    for demand in task.demands:
        now, before = (lower_bound(*counts(demand, by_lm, calls)) for calls in (chosen, by_lm.chosen))
        if now < min(before, as_success(demand, demand.wanted)):
            return False
    return True
