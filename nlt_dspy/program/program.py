"""The program: a task and all that was learned for it. It decides with no I/O, and is saved as one JSON file."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import InputError, ModelError, StaleWarning
from nlt_dspy.files import write_text
from nlt_dspy.program.baseline import Baseline
from nlt_dspy.program.decision import FEATURES, Basis, Calibration, Decider, Route, features
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.program.privacy import by_any_name, storable
from nlt_dspy.program.row import Demo
from nlt_dspy.program.scored import ScoredTools
from nlt_dspy.program.task import Style, Task
from nlt_dspy.program.weights import ScreenWeights
from nlt_dspy.redaction import redacted
from nlt_dspy.settings import Frozen, digest
from nlt_dspy.tools.tool import Share, Tool, match_tools

FORMAT = 4
_SHORT_REPLY_CHARS = 60
StepName = Literal["select", "gate", "arguments", "respond"]


class Learned(Frozen):
    """One step's prompt. With `nearest`, each request is shown only that many of the demos."""

    instructions: str | None = None
    demos: tuple[Demo, ...] = ()
    nearest: int | None = Field(default=None, ge=1)
    model: str | None = None  # For a step that does not use the selector's.
    needs_api_base: bool = Field(default=False, exclude_if=lambda needed: not needed)  # As for a task's model.

    def redacted(self) -> Self:
        return self.but(instructions=redacted(self.instructions), demos=tuple(d.redacted() for d in self.demos))

    def redacted_for(self, tools: Iterable[Tool], needs_calls: bool) -> Self:
        """Also with no value that a demo's own turns do not hold."""
        known = by_any_name(tools)
        demos = (storable(demo, known) for demo in self.demos)
        return self.but(demos=tuple(demo for demo in demos if demo.calls or not needs_calls)).redacted()


class FittedFor(Frozen):
    model: str
    prompt: str
    basis: Basis | None = None
    tools: dict[str, str]  # Each tool's `wording`.
    demands: dict[str, str] = Field(default_factory=dict)
    embedder: str | None = None  # The fingerprint of the one that finds the nearest demos.
    routes: tuple[Route, ...] = ()  # Those that were calibrated, so that a lost calibration is noticed.


class Decision(NamedTuple):
    tools: list[str]
    scores: dict[str, float]
    route: Route


class Program(Frozen):
    task: Task
    fitted_tools: tuple[Tool, ...] = ()  # Once it was given other tools. See `scored`.
    descriptions: dict[str, str] = Field(default={})
    steps: dict[StepName, Learned] = Field(default={})
    calibration: dict[Route, Calibration] = Field(default={})
    sure: Share | None = None  # The screen answers alone when it is at least this sure.
    narrow_cut: Share | None = None  # Narrowing keeps the tools that the screen scores at least this high.
    plans: tuple[PlanRule, ...] = ()  # The gateway follows the cheapest, if it beats the whole list.
    baseline: Baseline | None = None
    fitted_for: FittedFor | None = None
    provenance: dict[str, Any] = Field(default={})
    screen: ScreenWeights | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for route, calibration in self.calibration.items():
            for name, fit in {"pooled": calibration.pooled, **calibration.tools}.items():
                if len(fit.weights) != FEATURES[route]:
                    raise ValueError(f"calibration.{route}: {name!r} needs {FEATURES[route]} weights. Compile again.")
        needed = set(self.fitted_for.routes if self.fitted_for else ())
        if self.sure is not None:
            needed.add("screen")
        if lost := needed - self.calibration.keys():
            raise ValueError(f"calibration.{min(lost)}: is missing. Restore the file or compile again.")
        if self.screen is None and {"screen", "both"} & self.calibration.keys():
            raise ValueError("screen: is missing, but the calibration needs it. Restore the file or compile again.")
        return self

    @cached_property
    def scored(self) -> ScoredTools:
        wording = self.fitted_for.tools if self.fitted_for else None
        return ScoredTools(self.task, self.fitted_tools, wording, self.descriptions)

    def with_tools(self, tools: Sequence[Tool], where: str) -> Self:
        fitted = self.fitted_tools or (self.task.tools if self.fitted_for else ())
        before = {tool.name: tool for tool in (*fitted, *self.task.tools)}
        for name, scored in self.scored.names.items():  # A tool that was renamed before counts once.
            if scored != name and scored in before[name].aliases:
                del before[scored]
        known, in_use = match_tools(tools, list(before.values())), {name for tool in tools for name in tool.all_names}
        filled = []
        for tool in tools:
            if earlier := before.get(known.get(tool.name, "")):
                # The same name in another spelling is no former name.
                former = earlier.all_names if tool.aliases or earlier.aliases else ()
                inherited = [name for name in former if name not in in_use]
                tool = tool.filled_from(earlier).but(aliases=(*tool.aliases, *inherited))
                in_use.update(inherited)
            filled.append(tool)
        retired = [name for name in self.task.retired if name not in in_use]
        task = Task.parse(dict(self.task) | {"tools": filled, "retired": retired}, where)
        if fitted:
            return self.but(task=task, fitted_tools=fitted)
        # With no fitted tools to be scored under, demos and descriptions follow the names.
        names = {old: new for new, old in known.items()}
        steps = {
            key: step.but(demos=tuple(d.relabelled(names) for d in step.demos)) for key, step in self.steps.items()
        }
        descriptions = {names.get(name, name): text for name, text in self.descriptions.items()}
        return self.but(task=task, steps=steps, descriptions=descriptions)

    def with_settings(self, settings: Mapping[str, Any], where: str) -> Self:
        """With those of these task keys that are not None."""
        given = {key: value for key, value in settings.items() if value is not None}
        return self.but(task=Task.parse(dict(self.task) | given, where)) if given else self

    def with_embedder(self, name: str) -> Self:
        """The same embedder, found under another path."""
        if name == self.task.screen.embedder:
            return self
        task = self.task.but(screen=self.task.screen.but(embedder=name))
        return self.but(task=task, screen=self.screen and self.screen.but(embedder=name))

    def redacted(self) -> Self:
        """With stand-ins for the secrets in what it learned, and no value that a demo's own turns do not hold."""
        tools = [*self.fitted_tools, *self.task.tools]
        steps = {name: step.redacted_for(tools, needs_calls=name == "arguments") for name, step in self.steps.items()}
        return self.but(steps=steps, descriptions={name: redacted(text) for name, text in self.descriptions.items()})

    def with_step(self, name: StepName, learned: Learned) -> Self:
        return self.but(steps=self.steps | {name: learned})

    def with_descriptions(self, edited: Mapping[str, str]) -> Self:
        """By scored name. Those of changed tools go into the task, since tuning for them is dropped."""
        if not edited:
            return self
        reworded = self.scored.by_name({name: edited[name] for name in self.scored.changed if name in edited})
        return self.but(task=self.task.with_descriptions(reworded), descriptions=self.descriptions | dict(edited))

    @property
    def first_style(self) -> Style:
        """The user's own, from before a compile chose another kind or scale."""
        style, said = self.task.style, self.provenance
        return style.but(kind=said.get("first_style", style.kind), scale=said.get("first_scale", style.scale))

    @property
    def lm_route(self) -> Route:
        return "both" if "both" in self.calibration else "lm"

    def thresholds(self, with_lm: bool) -> dict[str, float]:
        return self.scored.by_name(self._deciders[self.lm_route if with_lm else "screen"].thresholds)

    def shown(self, relevance: np.ndarray | None) -> Sequence[Tool]:
        """The tools that the LM sees: all, or the screen's likeliest and those that must not be lost."""
        task = self.scored.tuned
        if relevance is None or self.screen is None or task.shortlist is None:
            return task.tools
        likeliest = set(np.argsort(-relevance, kind="stable")[: task.shortlist].tolist())
        return [tool for index, tool in enumerate(task.tools) if index in likeliest or tool.always or tool.min_recall]

    def may_be_sure(self, conversation: Conversation) -> bool:
        """A screen that never learned from dialogues cannot judge a short reply, or what is left after a call."""
        conversation = conversation.heard
        if self.screen is None or self.screen.dialogue or not conversation.history:
            return True
        return not conversation.steps and len(conversation.message) > _SHORT_REPLY_CHARS

    def is_sure(self, screen: np.ndarray) -> bool:
        # The bound says nothing about a tool that it was not fitted with.
        if self.sure is None or self.scored.changed:
            return False
        return bool(self._deciders["screen"].sureness(self._calibrated("screen", None, screen, None))[0] >= self.sure)

    def decide(
        self, screen: np.ndarray | None, lm: Mapping[str, float] | None = None, basis: Basis | None = None
    ) -> Decision:
        """From the screen's scores, the LM's, or both. Without a `basis`, the LM's are not calibrated."""
        scored = self.scored
        route: Route | None = "screen" if lm is None else self.lm_route if basis else None
        said = None if lm is None else np.array([lm.get(name, np.nan) for name in scored.task.names])
        scores = self._calibrated(route, said, screen, basis)
        # Among equal scores, `min_tools` takes the screen's likeliest, and never a tool that is not offered.
        offered, ties = np.full(scores.shape, np.nan), np.full(scores.shape[1], -np.inf)
        offered[:, scored.places], ties[scored.places] = scores[:, scored.places], 0
        chosen = scored.by_name(self._deciders[route].choose(offered, ties if screen is None else ties + screen)[0])
        tools = [name for name, is_chosen in chosen.items() if is_chosen]
        return Decision(tools, scored.by_name(np.nan_to_num(scores[0])), route or "lm")

    def trusted_basis(self, model: str, basis: Basis | None) -> Basis | None:
        """None if the calibration was fitted on scores of another kind."""
        fitted = self.fitted_for
        if self.lm_route not in self.calibration or fitted is None or basis in (None, fitted.basis):
            return basis
        if fitted.basis == "probabilities" and model == fitted.model:
            raise ModelError(
                f"The thresholds were fitted on token probabilities, and the server of {model} now gives no "
                "logprobs. Use a server that does, or compile again against this one."
            )
        cause = f"they were fitted on {fitted.basis} scores, and {model} gives {basis} scores"
        warnings.warn(f"The thresholds are stale: {cause}. Its own verdicts are used. Compile again.", StaleWarning, 2)
        return None

    def to_json(self) -> dict[str, Any]:
        body = self.redacted().model_dump(mode="json", exclude_defaults=True)
        # Written in full, so that a later release's defaults cannot change a saved program.
        body["task"] |= {key: getattr(self.task, key).model_dump(mode="json") for key in ("style", "screen")}
        return {"format": FORMAT, "checksum": digest(body), **body}

    def to_text(self) -> str:
        return json.dumps(self.to_json(), indent=1, ensure_ascii=False) + "\n"

    def save(self, path: str | Path) -> None:
        if Path(path).suffix.lower() != ".json":
            raise InputError(f"{path}: a program is saved as JSON. End the name with .json")
        name, folder = self.task.screen.embedder, Path(path).resolve().parent
        # A folder of the project moves with the program.
        inside = Path(name).is_absolute() and Path(name).is_relative_to(folder)
        write_text(
            Path(path), self.with_embedder(Path(name).relative_to(folder).as_posix() if inside else name).to_text()
        )

    @cached_property
    def _deciders(self) -> dict[Route | None, Decider]:
        calibrations = {None: None} | {route: self.calibration.get(route) for route in FEATURES}
        return {route: Decider(self.scored.task, calibration) for route, calibration in calibrations.items()}

    def _calibrated(self, route: Route | None, lm: Any, screen: Any, basis: Basis | None) -> np.ndarray:
        """One message's scores, as a table of one row."""
        lm, screen = (None if scores is None else scores[None] for scores in (lm, screen))
        if route in self.calibration:
            return self._deciders[route].calibrate(features(route, lm, screen, basis))
        return screen if lm is None else lm
