"""Compile and evaluate, as functions."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import dspy

from nlt_dspy.agent.agent import Agent
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.pipeline import compile_program
from nlt_dspy.lab.compiling.steps import Metric, StepTuner
from nlt_dspy.lab.data.labels import rows_for, rows_of
from nlt_dspy.lab.data.reading import read_messages
from nlt_dspy.lab.measuring.evaluation import measure
from nlt_dspy.lab.measuring.modules import own_module, program_of, selector_of
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.measuring.workers import threads_for
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.lab.optimizers.recipe import Recipe
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import Meter, outages_as_errors
from nlt_dspy.lab.teaching.job import TeachJob, TeachSettings, teacher_for
from nlt_dspy.lab.tracking.runs import track_compile, track_evaluation, track_responder
from nlt_dspy.lm.models import LOCAL_MODEL, check_api_base, open_lm, teacher_beside
from nlt_dspy.responder import Responder
from nlt_dspy.selector import Selector

Module = TypeVar("Module", bound=dspy.Module)


def compile(
    program: Module,
    data: Any,
    *,
    test: Any = None,
    teacher: str | dspy.BaseLM | None = None,
    metric: Metric | None = None,
    resume: str | Path | None = None,
    track: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Module:
    """A tuned copy of a Selector, an Agent, a Responder, or your own module that holds a Selector and returns `tools`.

    `data` and `test` are anything that `read_data` takes. The test rows are scored once, and choose nothing.
    `metric(example, prediction)` judges answers in place of `must_mention`. `resume` is a folder in which finished
    calls are kept until the compile ends. The `settings` are `optimizer`, `steps`, `seed`, `demos`, `threads`,
    `keep_style`, `max_calls`, `max_tokens`, `max_cost` (dollars) and `max_time` (seconds).
    """
    steps = {"steps": ("select", "arguments", "respond")} if isinstance(program, Agent) else {}
    recipe, teacher = Recipe.parse(steps | settings, "compile"), None if teacher is None else open_lm(teacher)
    if isinstance(program, Responder):
        if test is not None or resume:
            raise InputError(
                "A Responder alone is compiled without test= and resume=. Leave them out, or give an Agent."
            )
        return _compile_responder(program, data, recipe, teacher, metric, track, progress)
    selector, start = selector_of(program), program_of(program)
    if metric and "respond" not in recipe.steps:
        raise InputError("metric judges answers, and a Selector writes none. Compile an Agent or a Responder.")
    train, held = rows_for(start.task, data), [] if test is None else rows_for(start.task, test)
    writer = program.responder.respond.own_lm if isinstance(program, Agent) else None
    inputs = Inputs(start, selector.get_lm(), train, held, recipe, teacher, writer, metric, own=own_module(program))
    check_api_base(inputs.teacher, start.task)
    with Journal(Path(resume, f"{inputs.key}.sqlite") if resume else None) as journal, Progress(progress) as shown:
        compiled = compile_program(inputs, shown, journal)
        for note in compiled.notes:
            shown.say(note)
    if compiled.capped and not progress:
        warnings.warn("The compile reached its cap, and gives the best that it had found.", stacklevel=2)
    tuned = program.deepcopy()
    selector_of(tuned).adopt(compiled.program)
    if isinstance(tuned, Agent):
        tuned.restore_steps()
    journal.discard()
    if track:
        track_compile(compiled)
    return tuned


def evaluate(
    program: dspy.Module,
    data: Any,
    *,
    compare: bool = False,
    cache_price: float = CACHE_PRICE,
    threads: int | None = None,
    track: bool = True,
    progress: bool = True,
) -> Run:
    """Score a program on labelled rows. No tool is run. With `compare`, `run.others` holds its parts' runs.

    `cache_price` is what a cached token costs beside a fresh one, for the gateway's bill.
    """
    if not 0 <= cache_price <= 1:
        raise InputError(f"cache_price must be from 0 to 1, not {cache_price}.")
    rows = rows_for(selector_of(program).task, data)
    run = measure(program, rows, compare, threads, progress, cache_price)
    if track:
        track_evaluation(run, program_of(program))
    return run


def teach(
    selector: Selector | Agent,
    teacher: str | dspy.BaseLM | None = None,
    *,
    messages: Any = None,
    languages: str | Sequence[str] = (),
    resume: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> list[dspy.Example]:
    """Rows for `compile`, which the teacher writes from the tools' descriptions or, given `messages`, labels.

    `messages` is a list of texts, or anything that `read_data` takes. A doubtful row has a `doubt`. The `settings`
    are `per_tool`, `threads`, `max_calls`, `max_tokens`, `max_cost` (dollars) and `max_time` (seconds).
    """
    teaching = TeachSettings.parse(
        {"languages": [languages] if isinstance(languages, str) else languages, **settings}, "teach"
    )
    program, lm = selector_of(selector).program, selector_of(selector).get_lm()
    own = lm if lm and lm.model != LOCAL_MODEL else None
    asked = None if messages is None else rows_of(read_messages(messages))
    chosen = teacher_beside(open_lm(teacher), lm) if teacher else own
    job = TeachJob(program, teacher_for(program.task, chosen), teaching, asked)
    with Journal(Path(resume, f"{job.key}.sqlite") if resume else None) as journal, Progress(progress) as shown:
        taught = job.run(shown, journal)
        shown.say("\n".join(taught.notes))
    if taught.capped:
        warnings.warn("Teaching reached its cap, and gives the rows that it had finished.", stacklevel=2)
    else:
        journal.discard()
    return taught.examples


def _compile_responder(
    responder: Responder,
    data: Any,
    recipe: Recipe,
    teacher: dspy.BaseLM | None,
    metric: Metric | None,
    track: bool,
    progress: bool,
) -> Responder:
    if (lm := responder.get_lm()) is None:
        raise InputError("A Responder needs a model to be compiled. Give it one: Responder(lm).")
    teacher = teacher_beside(teacher, lm)
    meter, tuned, rows = Meter(recipe), responder.deepcopy(), [row.redacted() for row in rows_of(data)]
    with Progress(progress) as shown, outages_as_errors():
        supervisor = Supervisor(meter.wrap(lm), threads_for(lm, recipe.threads), meter, shown)
        tuner = StepTuner(supervisor, teacher and meter.wrap(teacher, proposes=True), recipe.seed)
        if learned := tuner.respond(responder, supervisor.lm, rows, metric):
            tuned.respond.restore(learned)
        for note in supervisor.notes:
            shown.say(note)
    if track:
        track_responder(tuned.respond.learned, {"model": lm.model, "train_rows": len(rows)}, supervisor.notes)
    return tuned
