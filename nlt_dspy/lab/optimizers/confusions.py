"""Which tools a prompt gets wrong, and the rows that show it. A teacher is shown these, not random rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, Self, TypeVar

import numpy as np

from nlt_dspy.lab.measuring.scorer import Scored
from nlt_dspy.lab.optimizers import REWRITTEN_TOGETHER
from nlt_dspy.program.decision import Calibration, Decider, features
from nlt_dspy.program.row import Row

T = TypeVar("T")


class Answer(NamedTuple):
    row: Row
    chosen: tuple[str, ...]
    scores: dict[str, float]  # Empty for bare verdicts, which do not tell how sure the model was.

    @property
    def is_right(self) -> bool:
        return set(self.chosen) == set(self.row.tools)


def answers_in(scored: Scored, calibration: Calibration | None) -> list[Answer]:
    """As a program with this calibration would answer. Rows with no usable reply are left out."""
    table, decider = scored.answered.table, Decider(scored.task, calibration)
    if not table.rows:
        return []
    scores = decider.calibrate(features("lm", table.scores, None, scored.basis)) if calibration else table.scores
    return [
        Answer(
            row,
            tuple(table.names[column] for column in np.flatnonzero(marks)),
            {} if scored.basis == "verdict" else dict(zip(table.names, row_scores.tolist(), strict=True)),
        )
        for row, marks, row_scores in zip(
            table.rows, decider.choose(scores) & ~table.unknown, np.nan_to_num(scores), strict=True
        )
    ]


class Confusion(NamedTuple):
    """How one tool fared."""

    tool: str
    missed: list[Answer]
    wrongly_chosen: list[Answer]
    right: list[Answer]

    @classmethod
    def of(cls, tool: str, answers: Sequence[Answer]) -> Self:
        needing = [answer for answer in answers if tool in answer.row.tools]
        return cls(
            tool,
            missed=[answer for answer in needing if tool not in answer.chosen],
            wrongly_chosen=[answer for answer in answers if tool in answer.chosen and tool not in answer.row.tools],
            right=[answer for answer in needing if tool in answer.chosen],
        )

    @property
    def mistakes(self) -> list[Row]:
        """The two kinds alternate, so that the first few show both."""
        return [answer.row for answer in in_turn([self.missed, self.wrongly_chosen])]

    @property
    def neighbours(self) -> list[str]:
        """The tools that were most often chosen in its place, or in whose place it was chosen."""
        counts = Counter(name for answer in self.missed for name in answer.chosen if name not in answer.row.tools)
        counts.update(name for answer in self.wrongly_chosen for name in answer.row.tools)
        return [name for name, _ in counts.most_common(REWRITTEN_TOGETHER - 1)]


def confusions_in(answers: Sequence[Answer], count: int) -> list[Confusion]:
    """For the tools with the most mistakes, worst first."""
    mistakes = Counter(name for answer in answers for name in sorted({*answer.row.tools} ^ {*answer.chosen}))
    return [Confusion.of(name, answers) for name, _ in mistakes.most_common(count)]


def batches_for(confusion: Confusion, rows: Sequence[Row], size: int) -> list[list[Row]]:
    """All the tool's mistakes, each batch filled up with its right rows and with rows of its neighbours."""
    mistakes, neighbours, half = confusion.mistakes, set(confusion.neighbours), size // 2
    mistaken = {row.id for row in mistakes}
    nearby = [row for row in rows if neighbours.intersection(row.tools) and row.id not in mistaken]
    contrasts = in_turn([[answer.row for answer in confusion.right], nearby])
    batches = (
        [*mistakes[start : start + half], *(contrasts[start : start + half] or contrasts[:half])]
        for start in range(0, len(mistakes), half)
    )
    return [list({row.id: row for row in batch}.values()) for batch in batches]


def in_turn(lists: Iterable[Sequence[T]]) -> list[T]:
    """The first of each, then the second of each, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]
