"""The first stage: fitting the screen, and tuning its embedder where that is asked for or promising."""

import math
import random
from functools import cached_property

from nlt_dspy.errors import ModelError
from nlt_dspy.extras import install_command, installed
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.language import unreadable_share
from nlt_dspy.lab.data.splits import apart_from
from nlt_dspy.lab.fitting.finetune import Finetuned, finetune, is_promising, with_tuned
from nlt_dspy.lab.fitting.reader import CachingReader
from nlt_dspy.lab.fitting.screen import FittedScreen, fit_screen, learning_curve, small_talk_for
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.program.row import BUILT_IN, Row
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.screen import unreadable

_TUNING_SHARE = 0.85  # Of --max-time, by which tuning the embedder must end.
_TUNING_SHARE_WITH_LM = 0.5


class ScreenFitter:
    """It keeps what the embedder has read, so that a second fit is quick."""

    def __init__(self, inputs: Inputs, supervisor: Supervisor) -> None:
        self._inputs, self._task, self._seed = inputs, inputs.program.task, inputs.recipe.seed
        self._meter, self._progress, self._notes = supervisor.meter, supervisor.progress, supervisor.notes
        self._finetuned: Finetuned | None = None

    @cached_property
    def reader(self) -> CachingReader:
        return CachingReader(open_encoder(self._task.screen.embedder))

    def fit(self) -> FittedScreen | None:
        """On the training rows. None if no screen may be used."""
        if not self._inputs.tries_screen:
            return None
        try:
            screen, rows = self._fitted(self._inputs.train)
        except ModelError as error:
            if self._inputs.needs_screen:
                raise
            self._notes.append(f"The screen is left out. {error}")
            return None
        if unreadable_share(self.reader.encoder, self._inputs.train) > 0.1:
            self._notes.append(unreadable("Many rows are", self.reader.encoder))
        return self._with_tuned_embedder(screen, rows)

    def refit(self) -> FittedScreen:
        """On all rows. The embedder is not tuned again, so the further rows serve its thresholds."""
        screen, _ = self._fitted(self._inputs.final_rows)
        return with_tuned(screen, self._finetuned, self._seed) if self._finetuned else screen

    def curve(self, screen: FittedScreen) -> tuple[tuple[int, float], ...]:
        if self._finetuned or self._inputs.recipe.max_time or not self._inputs.compare:
            return ()
        return learning_curve(self._task, screen, self._seed, self.reader)

    def rows_for_lm(self, screen: FittedScreen | None) -> list[Row]:
        """Those that have out-of-fold scores, with no more built-in rows than a third of the user's."""
        if screen is None:
            return self._inputs.train
        built_in = [row for row in screen.table.rows if row.origin == BUILT_IN]
        surplus = random.Random(self._seed).sample(built_in, max(0, len(built_in) - len(self._inputs.train) // 3))
        return apart_from(screen.table.rows, surplus)

    def _fitted(self, rows: list[Row]) -> tuple[FittedScreen, list[Row]]:
        self._progress.stage("Fitting the screen")
        if extra := apart_from(small_talk_for(self._task, rows, self.reader), [*rows, *self._inputs.test]):
            self._notes.append(
                'Almost no row needs no tool, so built-in "no tool" rows were added. No figure counts them.'
            )
        rows = [*rows, *extra]
        return fit_screen(self._task, rows, self._seed, self._progress.share, self.reader), rows

    def _with_tuned_embedder(self, screen: FittedScreen, rows: list[Row]) -> FittedScreen:
        recipe, meter = self._inputs.recipe, self._meter
        asked = "finetune" in recipe.optimizer
        if not asked and not ("auto" in recipe.optimizer and is_promising(rows)):
            return screen
        if not installed("finetune"):
            self._notes.append(
                f"Tuning the embedder may help on these conversations. Run: {install_command('finetune')}"
            )
            return screen
        deadline = (recipe.max_time or math.inf) * (_TUNING_SHARE_WITH_LM if self._inputs.lm else _TUNING_SHARE)
        self._progress.stage("Tuning the embedder")
        try:
            attempt = finetune(
                self._task, screen, rows, self._seed, lambda: deadline - meter.spent.seconds, self._progress.share
            )
        except ModelError as error:
            if asked:
                raise
            self._notes.append(f"The embedder was not tuned. {error}")
            return screen
        self._notes.append(attempt.note)
        self._finetuned = attempt.kept
        meter.capped |= attempt.capped
        return attempt.screen
