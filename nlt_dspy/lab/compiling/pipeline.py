"""One compile, from rows to a tested program."""

from itertools import compress
from typing import NamedTuple

from nlt_dspy.lab.compiling.calibrate import Fitted, calibrate
from nlt_dspy.lab.compiling.estimate import estimate_compile
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.language import with_fitting_embedder
from nlt_dspy.lab.compiling.screening import ScreenFitter
from nlt_dspy.lab.compiling.search import search_prompt
from nlt_dspy.lab.compiling.stamp import changes, provenance, stamp, without_test_rows
from nlt_dspy.lab.compiling.steps import tune_later_steps
from nlt_dspy.lab.fitting.baseline import baseline_of, with_screen
from nlt_dspy.lab.fitting.demands import demand_notes
from nlt_dspy.lab.fitting.plans import fit_plans
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.evaluation import SCREEN, Evaluator, other_lines, rows_by_tool, run_of
from nlt_dspy.lab.measuring.outcome import Outcome, suspects
from nlt_dspy.lab.measuring.run import HELD_OUT, Run, origin_notes
from nlt_dspy.lab.optimizers.candidates import Candidate, PromptSearch, Supervisor, Tried
from nlt_dspy.lab.optimizers.demos import untuned
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import Meter, outages_as_errors
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row


class Compiled(NamedTuple):
    """All that a compile found."""

    program: Program
    run: Run | None  # On the test rows or, without any, out of fold on the training rows.
    tried: list[Tried]
    winner: Candidate | None
    changes: list[str]  # A diff against the program that it replaces, or else the one that it was given.
    notes: list[str]
    spent: Spend  # With the calls, and their time, that were paid for before a resume.
    capped: bool
    rows: dict[str, list[Row]]  # For "training" and for "test".

    def outcome_of(self, tried: Tried) -> str:
        if tried.candidate is self.winner:
            return "kept"
        if self.winner and self.winner.builds_on(tried.candidate, self.tried[0].candidate):
            return "kept as part of the winner"
        return "dropped" if tried.dropped else "did not win"

    @property
    def summary(self) -> str:
        """What changed, and what each optimizer gained."""
        lines = ["What changed:", *(f"  {line}" for line in self.changes or ["nothing"])]
        if len(self.tried) > 1:
            lines += ["", "What each candidate gained over the untuned prompt, in micro-F1 on held-out rows:"]
            lines += [
                f"  {tried.gain:+.3f} {tried.candidate.name} ({tried.rows} rows): {self.outcome_of(tried)}"
                for tried in self.tried[1:]
            ]
        return "\n".join(lines)


def compile_program(inputs: Inputs, progress: Progress, journal: Journal | None = None) -> Compiled:
    meter = Meter(inputs.recipe, journal)
    meter.after_call = progress.step
    progress.expect(estimate_compile(inputs).calls - len(meter.journal))
    supervisor = Supervisor(inputs.lm, inputs.teacher, inputs.recipe, meter, progress)
    supervisor.notes += inputs.notes
    if inputs.tunes_selection and (inputs.tries_screen or "knn" in inputs.recipe.optimizer):
        inputs.program = with_fitting_embedder(inputs.program, inputs.train, supervisor.notes.append)
    with outages_as_errors():
        try:
            return _stages(inputs, supervisor)
        finally:
            meter.check_outage()


def _stages(inputs: Inputs, supervisor: Supervisor) -> Compiled:
    meter, notes, screens = supervisor.meter, supervisor.notes, ScreenFitter(inputs, supervisor)
    program = without_test_rows(inputs.program, inputs, notes)
    screen = search = fitted = None

    if inputs.tunes_selection:
        screen = screens.fit()
        earlier = without_test_rows(inputs.previous, inputs, notes) if inputs.previous else program
        # A large catalog needs its shortlist during the search too.
        program = untuned(program).but(screen=screen.weights if screen and program.task.shortlist else None)
        if inputs.lm:
            search = search_prompt(program, earlier, screens.rows_for_lm(screen), screen, inputs, supervisor)
            program = search.winner.program
        fitted = calibrate(program, search.scored if search else None, screen, inputs.recipe.seed)
        program = stamp(_for_production(fitted, screen, screens, inputs.train), search, inputs)

    program = tune_later_steps(program, inputs, supervisor)
    run = _test(program, fitted and _out_of_fold(fitted, search), search, inputs, supervisor)
    if run and screen:
        run = run.but(curve=screens.curve(screen))

    if fitted and inputs.refit and inputs.test:
        supervisor.progress.stage("Refitting on all rows")
        if search:  # The prompt stays, so most of these answers are paid for already.
            search.score_winner([*search.scored.table.rows, *inputs.test])
        screen = screens.refit() if program.screen else None
        fitted = calibrate(program, search.scored if search else None, screen, inputs.recipe.seed)
        program = stamp(_for_production(fitted, screen, screens, inputs.final_rows), search, inputs)
        notes.append(
            f"After the test it was refitted on all rows, with the {len(inputs.test)} that were set aside. "
            "Its thresholds were fitted again, so they may differ from those in the test."
        )

    if fitted:
        notes += [*fitted.notes, *demand_notes(program.task, fitted.table.of_user)]
    if meter.resumed.calls:
        notes.append(f"Resumed: {meter.resumed.calls:.0f} finished calls were not paid for again.")
    notes = list(dict.fromkeys([*notes, *(run.notes if run else ())]))
    return Compiled(
        program=program.but(provenance=program.provenance | provenance(run, fitted, search, inputs)),
        run=run.but(notes=tuple(notes)) if run else None,
        tried=search.tried if search else [],
        winner=search.winner if search else None,
        changes=changes(inputs.replaces or inputs.program, program),
        notes=notes,
        spent=meter.spent + Spend(seconds=meter.resumed.seconds / supervisor.threads),
        capped=meter.capped,
        rows={"training": inputs.train, "test": inputs.test},
    )


def _for_production(fitted: Fitted, screen: FittedScreen | None, screens: ScreenFitter, rows: list[Row]) -> Program:
    """With the gateway's plans, and the figures that drift is measured against."""
    program, screen = fitted.program, screen if fitted.program.screen else None
    if (baseline := baseline_of(rows, fitted.table)) and screen:
        baseline = with_screen(baseline, screen, screens.reader)
    return program.but(baseline=baseline, plans=fit_plans(program.task, rows, screen.relevance if screen else None))


def _test(
    program: Program, held_out: Run | None, search: PromptSearch | None, inputs: Inputs, supervisor: Supervisor
) -> Run | None:
    """With no test rows, or with no room for them under a cap, the out-of-fold run stands in."""
    supervisor.meter.reserve = Spend()
    evaluator = Evaluator(inputs.lm, supervisor.meter, inputs.recipe.threads, supervisor.progress, inputs.module)
    others = other_lines(program) if inputs.compare and inputs.lm else {}
    if search and not search.sizes.compare:  # The screen calls no model, so a cap has room for its line.
        others = {name: line for name, line in others.items() if name == SCREEN}
    arguments = program.task.style.writes_calls or ("arguments" in inputs.recipe.steps and inputs.recipe.unlimited)
    if "arguments" in inputs.recipe.steps and not arguments:
        supervisor.notes.append("Under a cap, the test leaves arguments out. `nlt eval` measures them.")
    if (run := evaluator.evaluate(program, inputs.test, others, arguments) or held_out) is None:
        return None
    return run.but(
        settings=evaluator.settings(program, inputs.test) | inputs.settings,
        validation=held_out.table.headlines()[0, 0].item() if held_out else None,
        training_rows=rows_by_tool(program.task, inputs.train),
        suspects=tuple(suspects(held_out.outcomes if held_out else ())),
    )


def _out_of_fold(fitted: Fitted, search: PromptSearch | None) -> Run | None:
    """The training rows, each answered by a calibration that was fitted without it."""
    table, names, errors = fitted.table.of_user, fitted.table.names, search.scored.errors if search else {}
    failed = [row for row in search.scored.table.of_user.rows if row.id in errors] if search else []
    if not (rows := [*failed, *table.rows]):
        return None
    answers = [{"error": errors[row.id]} for row in failed] + [
        Outcome.answer(row, compress(names, chosen), dict(zip(names, scores.tolist(), strict=True)))
        for row, scores, chosen in zip(table.rows, table.judged, table.chosen, strict=True)
    ]
    outcomes = [Outcome(**known, **said) for known, said in zip(Outcome.unanswered(rows), answers, strict=True)]
    notes = origin_notes(table.rows)
    if search and search.winner is not search.untuned:
        notes.append("These rows also chose the prompt, which flatters it a little. Test rows would not.")
    return run_of(HELD_OUT, fitted.program, fitted.program.thresholds(search is not None), outcomes, notes)
