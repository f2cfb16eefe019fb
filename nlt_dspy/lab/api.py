"""Compile, evaluate and teach, as functions. MLflow takes seconds to import, so only a tracked run does that."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import dspy

from nlt_dspy.agent.agent import Agent
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.bill import CACHE_PRICE
from nlt_dspy.lab.compiling.estimate import Estimate, estimate_compile
from nlt_dspy.lab.compiling.inputs import Inputs, Metric
from nlt_dspy.lab.compiling.pipeline import Compiled, compile_program
from nlt_dspy.lab.compiling.steps import tune_answers
from nlt_dspy.lab.data.labels import rows_for, rows_of
from nlt_dspy.lab.data.reading import read_messages
from nlt_dspy.lab.data.splits import hold_out_test
from nlt_dspy.lab.measuring.evaluation import measure
from nlt_dspy.lab.measuring.modules import own_module, program_of, selector_of
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.optimizers.candidates import Supervisor
from nlt_dspy.lab.optimizers.recipe import Recipe
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.journal import resumable
from nlt_dspy.lab.spending.meter import Meter, outages_as_errors
from nlt_dspy.lab.teaching.job import TeachJob, TeachSettings, teacher_for
from nlt_dspy.lm.models import LOCAL_MODEL, check_api_base, open_lm, teacher_beside
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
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
    on_result: Callable[[Compiled], None] | None = None,
    **settings: Any,
) -> Module:
    """A tuned copy of a Selector, an Agent, a Responder, or your own module that holds a Selector and returns `tools`.

    `data` and `test` are anything that `read_data` takes. The test rows are scored once, and choose nothing. Without
    any, `hold_out=True` sets a fifth of `data` aside, and learns from it after the test. `replaces` is the `Program`
    whose place this one takes: the changes are told against it, and after a change of tools it is built on.

    `metric(example, prediction)` judges answers in place of `must_mention`. `resume` is a folder in which finished
    calls are kept until the compile ends. `on_result` is given the figures, changes and notes, which are then not
    printed. The other `settings` are `optimizer`, `budget`, `steps`, `seed`, `demos`, `threads`, `keep_style`,
    `max_calls`, `max_tokens`, `max_cost` (dollars) and `max_time` (seconds).
    """
    if isinstance(program, Responder):
        if test is not None or resume:
            raise InputError("A Responder alone takes no test= or resume=. Leave them out, or give an Agent.")
        return _compile_responder(program, data, Recipe.parse(settings, "compile"), teacher, metric, track, progress)
    inputs = _inputs(program, data, teacher, metric, test, **settings)
    estimate_compile(inputs)  # Refuses a cap that is too small.
    check_api_base(inputs.teacher, inputs.program.task)
    kept = Path(resume, f"{inputs.key}.sqlite") if resume and inputs.lm else None
    shown, who = Progress(progress), inputs.lm.model if inputs.lm else "the screen alone"
    shown.say(f"Compiling {inputs.program.task.name} for {who}: {len(inputs.train)} rows, {len(inputs.test)} to test.")
    with resumable(kept, shown.say) as journal:
        with shown:
            compiled = compile_program(inputs, shown, journal)
        if on_result:
            on_result(compiled)
        else:
            shown.say("\n".join([compiled.summary, *compiled.notes]))
    if compiled.capped and not progress:
        warnings.warn("The compile reached its cap, and gives the best that it had found.", stacklevel=2)
    if track:
        from nlt_dspy.lab.tracking.runs import track_compile

        track_compile(compiled)
    tuned = program.deepcopy()
    selector_of(tuned).adopt(compiled.program)
    if isinstance(tuned, Agent):
        tuned.restore_steps()
    return tuned


def estimate(program: dspy.Module, data: Any, **settings: Any) -> Estimate:
    """The `calls`, `tokens` and `cost` that `compile` would take at most with these arguments. It calls no model."""
    return estimate_compile(_inputs(program, data, **settings))


def _inputs(
    module: dspy.Module,
    data: Any,
    teacher: str | dspy.BaseLM | None = None,
    metric: Metric | None = None,
    test: Any = None,
    hold_out: bool = False,
    replaces: Program | None = None,
    **settings: Any,
) -> Inputs:
    is_agent, program = isinstance(module, Agent), program_of(module)
    recipe = Recipe.parse({"steps": "select,arguments,respond" if is_agent else "select"} | settings, "compile")
    if metric and "respond" not in recipe.steps:
        raise InputError("metric judges answers, and a Selector writes none. Compile an Agent or a Responder.")
    train, held = _rows(program, data), [] if test is None else _rows(program, test)
    if refit := hold_out and test is None:
        train, held = hold_out_test(train, recipe.seed)
    return Inputs(
        program,
        selector_of(module).get_lm(),
        train,
        held,
        recipe,
        teacher=None if teacher is None else open_lm(teacher),
        writer=module.responder.respond.own_lm if is_agent else None,
        metric=metric,
        replaces=replaces,
        module=own_module(module),
        refit=refit,
    )


def _rows(program: Program, data: Any) -> list[Row]:
    """The command has read and checked its rows already, and a second check would repeat its warnings."""
    is_read = isinstance(data, list) and data and all(isinstance(row, Row) for row in data)
    return data if is_read else rows_for(program.task, data)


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
        from nlt_dspy.lab.tracking.runs import track_evaluation

        track_evaluation(run, program_of(program), rows)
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
    teaching = TeachSettings.parse({"languages": languages, **settings}, "teach")
    program, lm = selector_of(selector).program, selector_of(selector).get_lm()
    usable = lm if lm and lm.model != LOCAL_MODEL else None
    asked = None if messages is None else rows_of(read_messages(messages))
    chosen = teacher_beside(open_lm(teacher), lm) if teacher else usable
    job = TeachJob(program, teacher_for(program.task, chosen), teaching, asked)
    kept = Path(resume, f"{job.key}.sqlite") if resume else None
    with Progress(progress) as shown, resumable(kept, shown.say) as journal:
        taught = job.run(shown, journal)
        shown.say("\n".join(taught.notes))
    if journal.wanted:
        warnings.warn("Teaching reached its cap, and gives the rows that it had finished.", stacklevel=2)
    return taught.examples


def _compile_responder(
    responder: Responder,
    data: Any,
    recipe: Recipe,
    teacher: str | dspy.BaseLM | None,
    metric: Metric | None,
    track: bool,
    progress: bool,
) -> Responder:
    if (lm := responder.get_lm()) is None:
        raise InputError("A Responder needs a model to be compiled. Give it one: Responder(lm).")
    guide = teacher_beside(None if teacher is None else open_lm(teacher), lm)
    meter, tuned, rows = Meter(recipe), responder.deepcopy(), [row.redacted() for row in rows_of(data)]
    with Progress(progress) as shown, outages_as_errors():
        supervisor = Supervisor(lm, guide, recipe, meter, shown)
        if learned := tune_answers(responder, supervisor.lm, rows, metric, supervisor):
            tuned.respond.restore(learned)
        for note in supervisor.notes:
            shown.say(note)
    if track:
        from nlt_dspy.lab.tracking import runs, tracker

        params = {"model": lm.model, "train_rows": len(rows)}
        files = {"responder.json": tuned.respond.learned.redacted().model_dump_json(indent=1)}
        tracker.track("Responder", tracker.Entry("compile respond", params, {}, files, runs.as_note(supervisor.notes)))
    return tuned
