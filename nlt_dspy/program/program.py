"""The program: a task and all that was learned for it. It decides with no I/O, and is saved as one JSON file."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import InputError
from nlt_dspy.files import write_text
from nlt_dspy.program.baseline import Baseline
from nlt_dspy.program.decision import FEATURES, Basis, Calibration, Decider, Route, features
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.program.privacy import by_any_name, storable
from nlt_dspy.program.row import Demo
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
    """Thresholds belong to the catalog that they were fitted on. So a program that is given other tools still scores
    `fitted_tools`, and answers for those of `task`. Arrays of scores follow `scored_task`."""

    task: Task
    fitted_tools: tuple[Tool, ...] = ()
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

    def with_tools(self, tools: Sequence[Tool], where: str) -> Self:
        fitted = self.fitted_tools or (self.task.tools if self.fitted_for else ())
        before = {tool.name: tool for tool in (*fitted, *self.task.tools)}
        for name, scored in self.scored_names.items():  # A tool that was renamed before counts once.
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
        program = self.but(task=task, fitted_tools=fitted)
        return program if fitted else program.relabelled({old: new for new, old in known.items()})

    def relabelled(self, names: Mapping[str, str]) -> Self:
        """With no fitted tools to be scored under, demos and descriptions follow the names."""
        steps = {
            key: step.but(demos=tuple(demo.relabelled(names) for demo in step.demos))
            for key, step in self.steps.items()
        }
        descriptions = {names.get(name, name): text for name, text in self.descriptions.items()}
        return self.but(steps=steps, descriptions=descriptions)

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
        steps, tools = {}, by_any_name([*self.fitted_tools, *self.task.tools])
        for name, learned in self.steps.items():
            demos = [storable(demo, tools) for demo in learned.demos]
            steps[name] = learned.but(demos=tuple(d for d in demos if d.calls or name != "arguments")).redacted()
        return self.but(steps=steps, descriptions={name: redacted(text) for name, text in self.descriptions.items()})

    def with_step(self, name: StepName, learned: Learned) -> Self:
        return self.but(steps=self.steps | {name: learned})

    def with_descriptions(self, edited: Mapping[str, str]) -> Self:
        """By scored name. Those of `changed_tools` go into the task, since tuning for them is dropped."""
        if not edited:
            return self
        changed = edited.keys() & set(self.changed_tools)
        reworded = {name: edited[scored] for name, scored in self.scored_names.items() if scored in changed}
        return self.but(task=self.task.with_descriptions(reworded), descriptions=self.descriptions | dict(edited))

    @cached_property
    def scored_names(self) -> dict[str, str]:
        """For each of the task's tools, the name under which it is scored."""
        known = match_tools(self.task.tools, self.fitted_tools) if self.fitted_tools else {}
        return {name: known.get(name, name) for name in self.task.names}

    @cached_property
    def scored_task(self) -> Task:
        tools = {tool.name: tool for tool in self.fitted_tools}
        for tool, name in zip(self.task.tools, self.scored_names.values(), strict=True):
            tools[name] = tool.renamed(name) if tool.aliases else tool.but(name=name)
        return self.task.but(tools=tuple(tools.values()))

    @cached_property
    def tuned_task(self) -> Task:
        """The scored task with its tuned descriptions. Tuning for a tool that was since reworded is dropped."""
        tuned = {name: text for name, text in self.descriptions.items() if name not in self.changed_tools}
        return self.scored_task.with_descriptions(tuned)

    @cached_property
    def changed_tools(self) -> list[str]:
        """Tools added or reworded since the thresholds were fitted."""
        fitted = self.fitted_for
        return [tool.name for tool in self.scored_task.tools if fitted and fitted.tools.get(tool.name) != tool.wording]

    @property
    def first_style(self) -> Style:
        """The user's own, from before a compile chose another kind or scale."""
        style, said = self.task.style, self.provenance
        return style.but(kind=said.get("first_style", style.kind), scale=said.get("first_scale", style.scale))

    @property
    def lm_route(self) -> Route:
        return "both" if "both" in self.calibration else "lm"

    def thresholds(self, with_lm: bool) -> dict[str, float]:
        return self._by_name(self._deciders[self.lm_route if with_lm else "screen"].thresholds)

    def shown(self, screen: np.ndarray | None) -> Sequence[Tool]:
        """The tools that the LM sees: all, or the screen's likeliest and those that must not be lost."""
        task = self.tuned_task
        if screen is None or self.screen is None or task.shortlist is None:
            return task.tools
        likeliest = set(np.argsort(-screen, kind="stable")[: task.shortlist].tolist())
        return [tool for index, tool in enumerate(task.tools) if index in likeliest or tool.always or tool.min_recall]

    def may_be_sure(self, conversation: Conversation) -> bool:
        """A screen that never learned from dialogues cannot judge a short reply, or what is left after a call."""
        conversation = conversation.heard
        if self.screen is None or self.screen.dialogue or not conversation.history:
            return True
        return not conversation.steps and len(conversation.message) > _SHORT_REPLY_CHARS

    def is_sure(self, screen: np.ndarray) -> bool:
        # The bound says nothing about a tool that it was not fitted with.
        if self.sure is None or self.changed_tools:
            return False
        return bool(self._deciders["screen"].sureness(self._calibrated(screen))[0] >= self.sure)

    def decide_by_screen(self, screen: np.ndarray) -> Decision:
        return self._decision("screen", self._deciders["screen"], self._calibrated(screen), screen)

    def decide(self, said: Mapping[str, float], basis: Basis | None, screen: np.ndarray | None) -> Decision:
        """From the LM's scores. Without a `basis`, they are not calibrated."""
        route, scores = self.lm_route, np.array([[said.get(name, np.nan) for name in self.scored_task.names]])
        if basis is None or route not in self.calibration:
            return self._decision("lm", self._deciders[None], scores, screen)
        measured = features(route, scores, None if screen is None else screen[None], basis)
        return self._decision(route, self._deciders[route], self._deciders[route].calibrate(measured), screen)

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
        return {route: Decider(self.scored_task, calibration) for route, calibration in calibrations.items()}

    @cached_property
    def _places(self) -> np.ndarray:
        place = {name: index for index, name in enumerate(self.scored_task.names)}
        return np.array([place[name] for name in self.scored_names.values()])

    def _calibrated(self, screen: np.ndarray) -> np.ndarray:
        if "screen" not in self.calibration:
            return screen[None]
        return self._deciders["screen"].calibrate(features("screen", None, screen[None], None))

    def _decision(self, route: Route, decider: Decider, scores: np.ndarray, screen: np.ndarray | None) -> Decision:
        # Among equal scores, `min_tools` takes the screen's likeliest, and never a tool that is not offered.
        offered, ties = np.full_like(scores, np.nan), np.full(scores.shape[1], -np.inf)
        offered[:, self._places], ties[self._places] = scores[:, self._places], 0
        chosen = self._by_name(decider.choose(offered, ties if screen is None else ties + screen)[0])
        return Decision([name for name in chosen if chosen[name]], self._by_name(np.nan_to_num(scores[0])), route)

    def _by_name(self, values: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.task.names, values[self._places].tolist(), strict=True))
