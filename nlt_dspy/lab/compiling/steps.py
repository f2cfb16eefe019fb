"""Compiling the argument step and the Responder. As for the selector, a change must win on held-out rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import dspy
import numpy as np
from gepa.utils.stop_condition import MaxCandidateProposalsStopper

from nlt_dspy.agent.arguments import ArgumentPredictor
from nlt_dspy.agent.demos import demos_from
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.errors import ReplyError
from nlt_dspy.lab.compiling.estimate import step_calls
from nlt_dspy.lab.compiling.inputs import Inputs, Metric
from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lab.data.splits import split
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.measuring.outcome import check_calls
from nlt_dspy.lab.measuring.workers import each
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.lab.optimizers.teacher import Teacher
from nlt_dspy.lab.spending.meter import CapReached
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import ModelChoice
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import NltModule
from nlt_dspy.program.privacy import by_any_name, holds_its_values
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Demo, Row
from nlt_dspy.responder import Responder
from nlt_dspy.tools.tool import as_text

_FEWEST_ROWS = 4
_ANSWERS_SHOWN = 3
_INPUTS = {"arguments": ("message", "history", "tools", "today"), "respond": ("message", "history", "results")}


def mentions(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """The share of `must_mention` that the answer holds."""
    said = " ".join(prediction.text.casefold().split())
    absent = [phrase for phrase in example.must_mention if " ".join(phrase.casefold().split()) not in said]
    feedback = f"The answer leaves out: {', '.join(absent)}." if absent else "The answer has all that it needs."
    return dspy.Prediction(score=1 - len(absent) / len(example.must_mention), feedback=feedback)


def tune_later_steps(program: Program, inputs: Inputs, supervisor: Supervisor) -> Program:
    """The arguments and the answers, where those are compiled."""
    steps, rows, lm, task = inputs.recipe.steps, inputs.train, supervisor.lm, program.task
    filler = lm if lm and capabilities(lm).writes else None
    writer = supervisor.meter.wrap(inputs.responder_lm) if inputs.responder_lm else filler
    arguments = program.steps.get("arguments", Learned())
    if lm and writer and "arguments" in steps:  # The second model fills them in for one that only decides.
        if learned := _tune_arguments(program, filler or writer, rows, supervisor):
            program = program.with_step("arguments", learned)
    # A program for the screen alone fills in no arguments, so it needs no copy of users' words.
    elif (lm or "arguments" in steps) and not arguments.demos and (logged := demos_from(rows, task.tools)):
        program = program.with_step("arguments", arguments.but(demos=logged))
    if writer and "respond" in steps:
        responder = Responder(name=task.name, context=task.context)
        responder.respond.restore(program.steps.get("respond", Learned()))
        if learned := tune_answers(responder, writer, rows, inputs.metric, supervisor):
            program = program.with_step("respond", learned)
    return program


class _Filling(NltModule):
    """The argument step alone, given the right tools."""

    def __init__(self, program: Program, lm: dspy.BaseLM) -> None:
        super().__init__()
        self.step, self._model, self._program = ArgumentPredictor(), ModelChoice(lm), program
        self.step.restore(program.steps.get("arguments", Learned()))

    def forward(self, message: str, tools: list[str], history: Any = None, today: Any = None) -> dspy.Prediction:
        planner = Planner(self._program, self.step, self._model.given, Usage())
        needed = [self._program.task.by_name[name] for name in tools]
        with on_day(today):
            made = blocking(planner.plan(needed, Conversation.of(message, history), asked=tools))
        return dspy.Prediction(made=made)


def _tune_arguments(program: Program, lm: dspy.BaseLM, rows: Sequence[Row], supervisor: Supervisor) -> Learned | None:
    task, filling, known = program.task, _Filling(program, lm), by_any_name(program.task.tools)

    def score(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
        checked = check_calls(task, Row.parse(example.toDict(), "row"), example.tools, prediction.made)
        return dspy.Prediction(score=float(checked.success), feedback=f"The right calls are: {example.calls}")

    def drafts(teach: list[Row]) -> Iterator[Learned]:
        yield filling.step.learned.but(demos=demos_from(teach, task.tools))

    usable = [row for row in rows if any(task.by_name[call.name].properties for call in row.calls or ())]
    usable = [row for row in usable if holds_its_values(row, known)]  # A teacher must not write down a user's value.
    return _tune("arguments", filling, usable, score, drafts, supervisor)


def tune_answers(
    responder: Responder, lm: dspy.BaseLM, rows: Sequence[Row], metric: Metric | None, supervisor: Supervisor
) -> Learned | None:
    score, student, teacher = metric or mentions, responder.deepcopy(), responder.deepcopy()
    for module, model in ((student, lm), (teacher, supervisor.teacher or lm)):
        module.respond.model, module.respond.lm = ModelChoice(model), None

    def drafts(teach: list[Row]) -> Iterator[Learned]:
        optimizer = dspy.BootstrapFewShot(
            lambda example, prediction, trace: float(score(example, prediction)) >= 1,
            max_bootstrapped_demos=_ANSWERS_SHOWN,
            max_labeled_demos=0,
        )
        examples = _examples(teach[: supervisor.tier.checks], "respond")
        if tuned := supervisor.run("bootstrap", lambda: optimizer.compile(student, teacher=teacher, trainset=examples)):
            yield tuned.respond.learned
        # For a model that never writes a good answer unaided: answers that simply pass the results on.
        demos = [
            Demo(
                message=row.message, history=row.history, results=results, text=" ".join(map(as_text, results.values()))
            )
            for row in sorted(teach, key=lambda row: -len(row.results or ()))[:_ANSWERS_SHOWN]
            if (results := row.results)
        ]
        yield student.respond.learned.but(demos=tuple(demos[::-1]))

    learned = _tune("respond", student, [row for row in rows if metric or row.must_mention], score, drafts, supervisor)
    before = responder.respond.learned
    return learned and learned.but(model=before.model, needs_api_base=before.needs_api_base)


def _tune(
    name: str,
    module: Any,
    rows: list[Row],
    score: Metric,
    drafts: Callable[[list[Row]], Iterator[Learned]],
    supervisor: Supervisor,
) -> Learned | None:
    """What to keep, or None if nothing won."""
    held, teach = split(rows, min(supervisor.tier.checks, len(rows) // 2), supervisor.recipe.seed)
    if len(rows) < _FEWEST_ROWS or not held or not teach:
        needs = "calls" if name == "arguments" else "must_mention"
        supervisor.notes.append(f"{name}: not compiled. It needs {_FEWEST_ROWS} or more rows with `{needs}`.")
        return None
    supervisor.progress.expect(step_calls(supervisor.tier, len(rows), supervisor.reflects))
    supervisor.progress.stage(f"Compiling: {name}")
    merits: dict[Any, np.ndarray] = {}  # Of each version of the module, on the held-out rows.

    def versions() -> Iterator[Any]:
        yield module
        for learned in drafts(teach):
            (rival := module.deepcopy()).predictors()[0].restore(learned)
            yield rival
        leader = max(merits, key=lambda version: merits[version].sum())
        if supervisor.reflects and (reworded := _reflect(name, leader, teach, score, supervisor)):
            yield reworded

    try:
        for version in versions():
            merits[version] = np.array(each(partial(_merit, version, score), _examples(held, name), supervisor.threads))
            if merits[version].min() >= 1:
                break
    except CapReached:
        supervisor.notes.append(f"{name}: a cap was reached, so only what was tried by then can win.")
    if (before := merits.pop(module, None)) is None:
        return None
    gains = [dict(zip((row.id for row in held), found - before, strict=True)) for found in merits.values()]
    best = max(compress(merits, wins(gains, held)), key=lambda version: merits[version].sum(), default=None)
    outcome = (
        f"{before.mean():.2f} -> {merits[best].mean():.2f}" if best else f"nothing clearly beat {before.mean():.2f}"
    )
    supervisor.notes.append(f"{name}: {outcome} on {len(held)} held-out rows.")
    return best.predictors()[0].learned if best else None


def _reflect(name: str, module: Any, rows: list[Row], score: Metric, supervisor: Supervisor) -> Any:
    tier, teacher, seed = supervisor.tier, Teacher(supervisor.proposer), supervisor.recipe.seed
    checks, read = split(rows, min(tier.checks, len(rows)) // 2, seed)

    def propose(candidate: dict[str, str], reflective_dataset: Any, components_to_update: list[str]) -> Any:
        [step], setting = components_to_update, "An assistant follows instructions."
        return {step: teacher.instructions(candidate[step], setting, as_text(reflective_dataset[step]), tier.words)}

    optimizer = dspy.GEPA(
        lambda example, prediction, *_, **__: score(example, prediction),
        max_metric_calls=tier.gepa_calls(len(checks)),
        instruction_proposer=propose,
        gepa_kwargs={"stop_callbacks": MaxCandidateProposalsStopper(min(tier.gepa_rounds, len(read)))},
        seed=seed,
    )
    sets = {"trainset": _examples(read or rows, name), "valset": _examples(checks or rows, name)}
    return supervisor.run("gepa", lambda: optimizer.compile(module, **sets))


def _merit(module: Any, score: Metric, example: dspy.Example) -> float:
    try:
        return float(score(example, module(**example.inputs())))
    except ReplyError:
        return 0.0


def _examples(rows: Sequence[Row], step: str) -> list[dspy.Example]:
    return [as_example(row).with_inputs(*_INPUTS[step]) for row in rows]
