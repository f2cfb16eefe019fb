"""The LM's raw scores for labelled rows, and how good a prompt is once they are calibrated."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import ReplyError
from nlt_dspy.lab.data.scores import DecisionTable, ScoreTable
from nlt_dspy.lab.fitting.calibration import Calibrated, calibrate, comparable, tells_rows_apart, uncalibrated
from nlt_dspy.lab.fitting.comparison import Gains, parts_in_f1
from nlt_dspy.lab.fitting.demands import shortfall
from nlt_dspy.lab.measuring.run import BARE_VERDICTS
from nlt_dspy.lab.measuring.workers import Attempt, attempt, each
from nlt_dspy.lab.spending.budget import Spend, one_call, price_of
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.decision import Basis, features
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.screen.screen import screen_of
from nlt_dspy.selection import LmScores
from nlt_dspy.selector import Selector
from nlt_dspy.settings import digest

_BLIND = "The model's scores do not tell messages apart, so its own verdicts are kept. Try another model or style."
_RAW = "Calibration did not win on held-out rows, so the LM's own verdicts decide."


@dataclass(frozen=True, eq=False)
class Scored:
    """What the LM said of some rows with one prompt."""

    task: Task
    table: ScoreTable
    basis: Basis | None
    errors: dict[str, str]  # By row id.
    seed: int

    @cached_property
    def answered(self) -> "Scored":
        """Without the failed rows, which must not be fitted as if the model had said NO."""
        rows = [row for row in self.table.rows if row.id not in self.errors]
        return replace(self, table=self.table.take(rows), errors={})

    @cached_property
    def _features(self) -> np.ndarray | None:
        """None for bare verdicts."""
        return features("lm", self.table.scores, None, self.basis) if self.basis in ("probabilities", "scale") else None

    @cached_property
    def smoothed(self) -> Calibrated | None:
        return None if self._features is None else calibrate(self.task, self.table.rows, self._features, self.seed)

    @cached_property
    def squared_errors(self) -> np.ndarray | None:
        chances = None if self._features is None else comparable(self.table, self._features, self.seed)
        return None if chances is None else self.table.squared_errors(chances)

    @cached_property
    def decided(self) -> Calibrated:
        """The better of the raw and the calibrated scores."""
        raw, fitted = uncalibrated(self.task, self.table), self.smoothed
        if fitted and tells_rows_apart(self.table) and (self.task.demands or fitted.table.micro_f1 >= raw.micro_f1):
            return fitted
        return Calibrated(None, raw)

    @property
    def notes(self) -> list[str]:
        if self.decided.calibration:
            return []
        blind = self.smoothed is not None and not tells_rows_apart(self.table)
        return [BARE_VERDICTS if self.basis == "verdict" else _BLIND if blind else _RAW]

    @property
    def merit(self) -> float:
        """Micro-F1, less any shortfall against the demands."""
        return self.decided.table.micro_f1 - shortfall(self.task, self.decided.table)

    def gains_over(self, rival: "Scored") -> Gains:
        """On the same rows: by squared error where both give probabilities, and else by each row's part in F1."""
        if self.squared_errors is not None and rival.squared_errors is not None:
            gains = rival.squared_errors - self.squared_errors
        else:
            gains = f1_gains(self.decided.table, rival.decided.table)
        # A failed row would otherwise pass for a right "no tool".
        failed = [(row.id in rival.errors) - (row.id in self.errors) for row in self.table.rows]
        return {row.id: gain for row, gain in zip(self.table.rows, (gains + failed).tolist(), strict=True)}


def f1_gains(table: DecisionTable, rival: DecisionTable) -> np.ndarray:
    """Each row's part in the difference in micro-F1."""
    level = rival.micro_f1 or 0.5
    return parts_in_f1(table.chosen, table.truth, level) - parts_in_f1(rival.chosen, rival.truth, level)


class Scorer:
    """Asks about each row once for each prompt."""

    def __init__(self, lm: Any, threads: int, screen: ScoreTable | None, seed: int) -> None:
        self.lm, self._threads, self._screen, self._seed = lm, threads, screen, seed
        self._asked: dict[str, dict[str, Attempt[LmScores]]] = defaultdict(dict)
        self._scored: dict[tuple[str, ...], Scored] = {}

    def ask(self, program: Program, rows: Sequence[Row]) -> Scored:
        selector, asked = Selector(program), self._asked[prompt_key(program)]

        def read(row: Row, usage: Usage) -> LmScores:
            tools = program.shown(self._screened(program, row))
            return blocking(selector.lm_scores(self.lm, row.conversation, tools, usage))

        def ask_about(row: Row) -> None:
            asked[row.id] = attempt(read, row)

        each(ask_about, list({row.id: row for row in rows if row.id not in asked}.values()), self._threads)
        return self.known(program, rows)

    def known(self, program: Program, rows: Sequence[Row]) -> Scored:
        """For those of the rows that were already asked about."""
        asked = self._asked[prompt := prompt_key(program)]
        rows = [row for row in rows if row.id in asked]
        if (key := (prompt, *(row.id for row in rows))) not in self._scored:
            self._scored[key] = self._tabled(program.task, rows, {row.id: asked[row.id].result for row in rows})
        return self._scored[key]

    @property
    def selections(self) -> int:
        """How many it has asked for so far."""
        return sum(map(len, self._asked.values()))

    def cost_of(self, program: Program) -> Spend:
        """What to keep back for one selection with this prompt. A prompt cache may miss, so none is counted on."""
        if not (asked := list(self._asked[prompt_key(program)].values())):
            return Spend()
        used = [(item.usage.calls, item.usage.input_tokens, item.usage.output_tokens) for item in asked]
        calls, tokens_in, tokens_out = np.mean(used, axis=0)
        seconds = float(np.median([item.seconds for item in asked])) * 1.2 / self._threads
        return replace(one_call(price_of(self.lm), tokens_in, tokens_out), calls=max(calls, 1), seconds=seconds)

    def _screened(self, program: Program, row: Row) -> np.ndarray | None:
        """Out of fold, so that a row's own label cannot put its tool on the shortlist."""
        if self._screen is None or not (program.screen and program.task.shortlist):
            return None
        return self._screen.scores_of(row) if row in self._screen else screen_of(program).relevance(row.conversation)

    def _tabled(self, task: Task, rows: list[Row], answers: dict[str, LmScores | ReplyError]) -> Scored:
        good = {key: said for key, said in answers.items() if isinstance(said, LmScores) and said.basis}
        said = [good[row.id].scores if row.id in good else {} for row in rows]
        scores = np.array([found.get(name, np.nan) for found in said for name in task.names])
        # If probabilities come only now and then, a program that needs them would fail in production.
        basis = max((said.basis for said in good.values()), key=lambda b: b != "probabilities", default=None)
        errors = {key: str(said) for key, said in answers.items() if isinstance(said, ReplyError)}
        table = ScoreTable(rows, task.names, scores.reshape(-1, len(task.names)))
        return Scored(task, table, basis, errors, self._seed)


def prompt_key(program: Program) -> str:
    return digest([program.task.style, program.descriptions, program.steps.get("select"), program.steps.get("gate")])
