"""The cut for narrowing: the highest at which held-out rows keep `narrow_recall` of the tools that they need."""

import numpy as np
from scipy.stats import binom

from nlt_dspy.lab.data.scores import ScoreTable
from nlt_dspy.program.row import LOGGED, WRITTEN
from nlt_dspy.program.task import Task

_RISK = 0.1


def fit_narrowing(task: Task, table: ScoreTable) -> tuple[float | None, list[str]]:
    """No cut where the rows are too few to show such a recall. Written rows are too easy to show it."""
    scores = _so_far(table := table.take([row for row in table.of_user.rows if row.origin != WRITTEN]))
    distinct = list({row.key: index for index, row in enumerate(table.rows)}.values())
    needed = np.sort(scores[distinct][table.truth[distinct]])
    if (1 - task.narrow_recall) * (len(needed) + 1) < 1:
        return None, []
    # A cut that only just reached the recall on these rows would miss it on new ones half of the time.
    cut = float(needed[max(int(binom.ppf(_RISK, len(needed), 1 - task.narrow_recall)) - 1, 0)])
    return cut, [
        f"Narrowing is fitted to keep {task.narrow_recall:.1%} of the needed tools, and sends about "
        f"{(scores >= cut).sum(axis=1).mean():.0f} of the {len(task.tools)}. `nlt eval` checks that on new rows."
    ]


def _so_far(table: ScoreTable) -> np.ndarray:
    """In a conversation, a tool stays in the list once it has passed or been called."""
    scores, best = table.scores.copy(), dict[str, np.ndarray]()
    for index, row in enumerate(table.rows):
        if row.group and row.group.startswith(LOGGED):
            scores[index] = np.maximum(scores[index], best.get(row.group, 0))
            best[row.group] = np.maximum(scores[index], table.truth[index])
    return scores
