"""Compiling the argument step and the Responder. As for the selector, a change must win on held-out rows."""

from collections.abc import Callable, Iterator, Sequence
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
from nlt_dspy.lab.optimizers import tier_for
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

_FEWEST_ROWS, _ANSWERS_SHOWN = 4, 3


def mentions(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """The share of `must_mention` that the answer holds."""
    said = " ".join(prediction.text.casefold().split())
    absent = [phrase for phrase in example.must_mention if " ".join(phrase.casefold().split()) not in said]
    feedback = f"The answer leaves out: {', '.join(absent)}." if absent else "The answer has all that it needs."
    return dspy.Prediction(score=1 - len(absent) / len(example.must_mention), feedback=feedback)


def logged_calls(program: Program, rows: Sequence[Row]) -> Learned | None:
    """The argument step with the rows' calls as its demos. None if it has demos already, or the rows give none."""
    learned = program.steps.get("arguments", Learned())
    demos = () if learned.demos else demos_from(rows, program.task.tools)
    return learned.but(demos=demos) if demos else None


def tune_later_steps(program: Program, inputs: Inputs, supervisor: Supervisor) -> Program:
    """The arguments and the answers, where those are compiled."""
    steps, rows, lm = inputs.recipe.steps, inputs.train, supervisor.lm
    filler = lm if lm and capabilities(lm).writes else None
    writer = supervisor.meter.wrap(inputs.responder_lm) if inputs.responder_lm else filler
    if lm and writer and "arguments" in steps:  # The second model fills them in for one that only decides.
        learned = StepTuner(supervisor).arguments(program, filler or writer, rows)
    else:  # A program for the screen alone fills in no arguments, so it needs no copy of users' words.
        learned = logged_calls(program, rows) if lm or "arguments" in steps else None
    if learned:
        program = program.with_step("arguments", learned)
    if (
        writer
        and "respond" in steps
        and (learned := StepTuner(supervisor).answers(program, writer, rows, inputs.metric))
    ):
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


class StepTuner:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.teacher, self.seed = supervisor, supervisor.teacher, supervisor.recipe.seed
        self._tier = tier_for(supervisor.recipe.budget, slow=bool(supervisor.lm) and capabilities(supervisor.lm).slow)

    def arguments(self, program: Program, lm: dspy.BaseLM, rows: Sequence[Row]) -> Learned | None:
        task = program.task

        def score(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
            checked = check_calls(task, Row.parse(example.toDict(), "row"), example.tools, prediction.made)
            return dspy.Prediction(score=float(checked.success), feedback=f"The right calls are: {example.calls}")

        def candidates(module: Any, teach: list[Row]) -> Iterator[Learned]:
            yield module.step.learned.but(demos=demos_from(teach, task.tools))

        usable = [row for row in rows if any(task.by_name[call.name].properties for call in row.calls or ())]
        known = by_any_name(task.tools)  # A teacher must not write a user's value into the instructions.
        usable = [row for row in usable if holds_its_values(row, known)]
        return self._tune("arguments", _Filling(program, lm), usable, ("tools", "today"), score, candidates)

    def answers(self, program: Program, lm: dspy.BaseLM, rows: Sequence[Row], metric: Metric | None) -> Learned | None:
        responder = Responder(name=program.task.name, context=program.task.context)
        responder.respond.restore(program.steps.get("respond", Learned()))
        return self.respond(responder, lm, rows, metric)

    def respond(
        self, responder: Responder, lm: dspy.BaseLM, rows: Sequence[Row], metric: Metric | None
    ) -> Learned | None:
        score, student = metric or mentions, responder.deepcopy()
        student.respond.model, student.respond.lm = ModelChoice(lm), None

        def candidates(module: Any, teach: list[Row]) -> Iterator[Learned]:
            teacher = module.deepcopy()
            teacher.respond.model = ModelChoice(self.teacher or module.get_lm())
            optimizer = dspy.BootstrapFewShot(
                lambda example, prediction, trace: _number(score(example, prediction)) >= 1,
                max_bootstrapped_demos=_ANSWERS_SHOWN,
                max_labeled_demos=0,
            )
            examples = _examples(teach[: self._tier.checks], ("results",))
            if tuned := self.supervisor.run(
                "bootstrap", lambda: optimizer.compile(module, teacher=teacher, trainset=examples)
            ):
                yield tuned.respond.learned
            # For a model that never writes a good answer unaided: answers that simply pass the results on.
            plain = sorted((row for row in teach if row.results), key=lambda row: -len(row.results or ()))[
                :_ANSWERS_SHOWN
            ]
            texts = [" ".join(map(as_text, (row.results or {}).values())) for row in plain]
            demos = (
                Demo(message=r.message, history=r.history, results=r.results, text=t)
                for r, t in zip(plain, texts, strict=True)
            )
            yield module.respond.learned.but(demos=tuple(demos)[::-1])

        usable = [row for row in rows if metric or row.must_mention]
        learned = self._tune("respond", student, usable, ("results",), score, candidates)
        before = responder.respond.learned
        return learned and learned.but(model=before.model, needs_api_base=before.needs_api_base)

    def _tune(
        self,
        name: str,
        module: Any,
        rows: list[Row],
        inputs: tuple[str, ...],
        score: Metric,
        candidates: Callable[[Any, list[Row]], Iterator[Learned]],
    ) -> Learned | None:
        """What to keep, or None if nothing won."""
        held, teach = split(rows, min(self._tier.checks, len(rows) // 2), self.seed)
        if len(rows) < _FEWEST_ROWS or not held or not teach:
            needs = "calls" if name == "arguments" else "must_mention"
            self.supervisor.notes.append(f"{name}: not compiled. It needs {_FEWEST_ROWS} or more rows with `{needs}`.")
            return None
        self.supervisor.progress.expect(step_calls(self._tier, len(rows), self.supervisor.reflects))
        self.supervisor.progress.stage(f"Compiling: {name}")
        examples = _examples(held, inputs)
        tried: list[tuple[Any, np.ndarray]] = []  # Each version of the module, the present one first, and its merits.

        def proposals() -> Iterator[Learned]:
            yield from candidates(module, teach)
            leader = max(tried, key=lambda pair: pair[1].sum())[0]
            if self.supervisor.reflects and (reworded := self._reflect(leader, teach, inputs, score)):
                yield reworded.predictors()[0].learned

        try:
            tried.append((module, self._merits(module, examples, score)))
            for learned in proposals() if tried[0][1].min() < 1 else ():
                (rival := module.deepcopy()).predictors()[0].restore(learned)
                tried.append((rival, self._merits(rival, examples, score)))
                if tried[-1][1].min() >= 1:
                    break
        except CapReached:
            self.supervisor.notes.append(f"{name}: a cap was reached, so only what was tried by then can win.")
        return self._winner(name, tried, held) if tried else None

    def _winner(self, name: str, tried: list[tuple[Any, np.ndarray]], held: list[Row]) -> Learned | None:
        (_, before), *rivals = tried
        gains = [dict(zip((row.id for row in held), merits - before, strict=True)) for _, merits in rivals]
        best = max(compress(rivals, wins(gains, held)), key=lambda pair: pair[1].sum(), default=None)
        outcome = (
            f"{before.mean():.2f} -> {best[1].mean():.2f}" if best else f"nothing clearly beat {before.mean():.2f}"
        )
        self.supervisor.notes.append(f"{name}: {outcome} on {len(held)} held-out rows.")
        return best[0].predictors()[0].learned if best else None

    def _reflect(self, module: Any, rows: list[Row], inputs: tuple[str, ...], score: Metric) -> Any:
        tier, teacher = self._tier, Teacher(self.supervisor.proposer)
        checks, read = split(rows, min(tier.checks, len(rows)) // 2, self.seed)

        def metric(example: Any, prediction: Any, trace: Any = None, name: Any = None, step: Any = None) -> Any:
            return score(example, prediction)

        def propose(candidate: dict[str, str], reflective_dataset: Any, components_to_update: list[str]) -> Any:
            setting = "An assistant follows instructions."
            return {
                name: teacher.instructions(candidate[name], setting, as_text(reflective_dataset[name]), tier.words)
                for name in components_to_update
            }

        optimizer = dspy.GEPA(
            metric,
            max_metric_calls=tier.gepa_calls(len(checks)),
            instruction_proposer=propose,
            gepa_kwargs={"stop_callbacks": MaxCandidateProposalsStopper(min(tier.gepa_rounds, len(read)))},
            seed=self.seed,
        )
        sets = {"trainset": _examples(read or rows, inputs), "valset": _examples(checks or rows, inputs)}
        return self.supervisor.run("gepa", lambda: optimizer.compile(module, **sets))

    def _merits(self, module: Any, examples: list[dspy.Example], score: Metric) -> np.ndarray:
        def one(example: dspy.Example) -> float:
            try:
                return _number(score(example, module(**example.inputs())))
            except ReplyError:
                return 0.0

        return np.array(each(one, examples, self.supervisor.threads))


def _examples(rows: Sequence[Row], inputs: tuple[str, ...]) -> list[dspy.Example]:
    return [as_example(row).with_inputs("message", "history", *inputs) for row in rows]


def _number(score: Any) -> float:
    return float(getattr(score, "score", score))
