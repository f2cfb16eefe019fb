"""What a compile is given, checked before anything is spent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dspy
import numpy as np

from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.lab.data.splits import Splits, apart_from, clusters
from nlt_dspy.lab.measuring.run import first_few
from nlt_dspy.lab.optimizers import tier_for
from nlt_dspy.lab.optimizers.recipe import Recipe, Sizes
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import teacher_beside
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Row
from nlt_dspy.prompt import styled_for
from nlt_dspy.responder import Responder
from nlt_dspy.settings import digest

Metric = Callable[[dspy.Example, dspy.Prediction], Any]
_FOR_THE_SCREEN = {"auto", "none", "finetune", "select"}  # The optimizers and the step that need no language model.


@dataclass
class Inputs:
    program: Program
    lm: dspy.BaseLM | None
    rows: list[Row]
    test: list[Row]
    recipe: Recipe
    teacher: dspy.BaseLM | None = None
    writer: dspy.BaseLM | None = None  # The Responder's own model.
    metric: Metric | None = None
    replaces: Program | None = None  # The program whose place this one will take.
    module: dspy.Module | None = None  # The user's module, where its `forward` is their own.
    refit: bool = False  # The test rows were set aside from the training rows, and are learned from in the end.
    compare: bool = True  # Whether to test the program's parts too, and draw the learning curve.

    def __post_init__(self) -> None:
        # Here, so that no secret reaches a vocabulary, a demo, a teacher or a report.
        self.rows, self.test = [row.redacted() for row in self.rows], [row.redacted() for row in self.test]
        self.program = self.program.but(task=styled_for(self.program.task, self.lm)).redacted()
        self.teacher = teacher_beside(teacher_beside(self.teacher, self.lm), self.writer)
        self.train, is_off = apart_from(self.rows, self.test), self.program.task.screen.use == "off"
        if not self.train:
            raise InputError("Every training row is in the test rows too. Give separate rows, or no test.")
        if self.lm is None and is_off:
            raise InputError(
                "With no model and the screen off, nothing can select. Name a model, or turn the screen on."
            )
        if "finetune" in self.recipe.optimizer:
            if is_off:
                raise InputError("finetune tunes the screen's embedder, and the screen is off. Turn the screen on.")
            require("finetune", "finetune trains the embedder with PyTorch.")

    @property
    def final_rows(self) -> list[Row]:
        """Those that the saved program has learned from."""
        return [*self.train, *self.test] if self.refit else self.train

    @cached_property
    def previous(self) -> Program | None:
        """The program that is replaced, if it is this task's from before a change of tools."""
        old, task = self.replaces, self.program.task
        if old is None or self.program.fitted_for or old.task.name != task.name:
            return None
        return old if old.but(task=task).scored.changed or set(old.task.names) - set(task.names) else None

    @property
    def tunes_selection(self) -> bool:
        return "select" in self.recipe.steps or self.lm is None

    @cached_property
    def responder_lm(self) -> dspy.BaseLM | None:
        """The model that answers are tuned with, if it is not the selector's: the given one, or else the saved one."""
        responder = Responder(self.writer)
        responder.respond.restore(self.program.steps.get("respond", Learned()))
        return responder.respond.own_lm if "respond" in self.recipe.steps else None

    @property
    def needs_screen(self) -> bool:
        screen = self.program.task.screen
        return self.lm is None or screen.use == "on" or screen.fallback or "finetune" in self.recipe.optimizer

    @property
    def tries_screen(self) -> bool:
        task = self.program.task
        return task.screen.use != "off" and bool(self.needs_screen or task.shortlist or "auto" in self.recipe.optimizer)

    @property
    def key(self) -> str:
        """Equal for compiles of which one resumes the other. A cap may be raised in between."""
        endpoints = [(lm.model, lm.kwargs.get("api_base")) for lm in (self.lm, self.teacher) if lm]
        recipe = self.recipe.optimizer_names, self.recipe.steps, self.recipe.seed
        return digest([self.program.task, self.train, self.test, endpoints, *recipe])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For the record."""
        teacher = {"teacher": self.teacher.model} if self.teacher else {}
        return {"data_hash": digest(self.train), "train_rows": len(self.train), **self.recipe.described(), **teacher}

    @property
    def notes(self) -> list[str]:
        train, notes = self.train, []
        if len(train) < len(self.rows):
            notes.append(f"Training rows left out for being in the test too: {len(self.rows) - len(train)}.")
        if self.lm is None and {*self.recipe.optimizer_names, *self.recipe.steps} - _FOR_THE_SCREEN:
            notes.append("There is no model, so only the screen is fitted.")
        if len(train) > 10 and (tied := np.bincount(clusters(train)).max()) > len(train) / 2:
            notes.append(f"Groups and duplicates tie {tied} rows together, so few can be held out. Use finer groups.")
        if self.previous:
            notes.append("The tools have changed, so the old thresholds are stale. It starts from what was learned.")
        if self.module is not None:
            notes.append("Prompts and thresholds are fitted on the selector's scores. Only the test runs your forward.")
        used = {name for row in self.final_rows for name in row.tools}
        if unseen := [name for name in self.program.task.names if name not in used]:
            notes.append(f"No training row needs {first_few(unseen, 10)}, so only the description serves there.")
        return notes

    def divide(self, rows: list[Row]) -> tuple[Splits, Sizes]:
        task, tier = self.program.task, tier_for(self.recipe.budget, self.lm is not None and capabilities(self.lm).slow)
        demos = self.recipe.demos or (6 if task.shortlist else min(16, max(10, len(task.tools) + 4)))
        calibration = min(
            tier.calibration * (3 if task.demands else 1), len(rows)
        )  # A bound needs many rows of a tool.
        sizes = Sizes(min(tier.validation, len(rows)), calibration, len(self.test), demos, self.compare, tier)
        return Splits.of(rows, demos, calibration, self.recipe.seed), sizes
