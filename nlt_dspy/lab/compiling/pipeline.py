"""One compile, from rows to a tested program."""

from dataclasses import replace
from typing import NamedTuple

from nlt_dspy.lab.compiling.calibrate import Fitted, calibrate
from nlt_dspy.lab.compiling.figures import evaluate, out_of_fold
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.compiling.language import with_fitting_embedder
from nlt_dspy.lab.compiling.notes import changes
from nlt_dspy.lab.compiling.screening import ScreenFitter
from nlt_dspy.lab.compiling.search import Searched, search_prompt
from nlt_dspy.lab.compiling.stamp import provenance, stamp, without_test_rows
from nlt_dspy.lab.compiling.steps import tune_later_steps
from nlt_dspy.lab.fitting.baseline import baseline_of, with_screen
from nlt_dspy.lab.fitting.demands import demand_notes
from nlt_dspy.lab.fitting.plans import fit_plans
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.optimizers.candidates import Candidate, Supervisor, Tried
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
        return "kept" if tried.candidate is self.winner else "dropped" if tried.dropped else "did not win"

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
    progress.expect(inputs.estimate().calls - len(meter.journal))
    supervisor = Supervisor(inputs.lm, inputs.teacher, inputs.recipe, meter, progress)
    supervisor.notes += inputs.notes
    if inputs.embeds:
        inputs = replace(inputs, program=with_fitting_embedder(inputs.program, inputs.train, supervisor.notes.append))
    with outages_as_errors():
        try:
            return _stages(inputs, supervisor)
        finally:
            meter.check_outage()


def _stages(inputs: Inputs, supervisor: Supervisor) -> Compiled:
    notes, seed, screens = supervisor.notes, inputs.recipe.seed, ScreenFitter(inputs, supervisor)
    program = without_test_rows(inputs.program, inputs, notes)
    screen = searched = fitted = held_out = None

    if inputs.tunes_selection:
        screen = screens.fit()
        earlier = without_test_rows(inputs.previous, inputs, notes) if inputs.previous else program
        # A large catalog needs its shortlist during the search too.
        program = untuned(program).but(screen=screen.weights if screen and program.task.shortlist else None)
        if inputs.lm:
            searched = search_prompt(program, earlier, screens.rows_for_lm(screen), screen, inputs, supervisor)
            program = searched.winner.program
        fitted = calibrate(program, searched.scored if searched else None, screen, seed)
        held_out = out_of_fold(fitted, searched)
        program = stamp(_for_production(fitted, screen, screens, inputs.train), searched, inputs)

    program = tune_later_steps(program, inputs, supervisor)
    run = evaluate(program, held_out, searched, inputs, supervisor)
    if run and screen:
        run = run.but(curve=screens.curve(screen))

    if fitted and inputs.refit and inputs.test:  # The prompt stays, so most of these answers are paid for already.
        supervisor.progress.stage("Refitting on all rows")
        searched = searched.with_rows(inputs.test) if searched else None
        screen = screens.refit() if program.screen else None
        fitted = calibrate(program, searched.scored if searched else None, screen, seed)
        program = stamp(_for_production(fitted, screen, screens, inputs.final_rows), searched, inputs)
        notes.append(f"After the test it was refitted on all rows, with the {len(inputs.test)} that were set aside.")

    return _result(program, run, fitted, searched, inputs, supervisor)


def _for_production(fitted: Fitted, screen: FittedScreen | None, screens: ScreenFitter, rows: list[Row]) -> Program:
    """With the gateway's plans, and the figures that drift is measured against."""
    program, baseline = fitted.program, baseline_of(rows, fitted.table)
    screen = screen if program.screen else None
    if baseline and screen:
        baseline = with_screen(baseline, screen, screens.reader)
    return program.but(baseline=baseline, plans=fit_plans(program.task, rows, screen.relevance if screen else None))


def _result(
    program: Program,
    run: Run | None,
    fitted: Fitted | None,
    searched: Searched | None,
    inputs: Inputs,
    supervisor: Supervisor,
) -> Compiled:
    meter, notes = supervisor.meter, supervisor.notes
    if fitted:
        notes += [*fitted.notes, *demand_notes(program.task, fitted.table.of_user)]
    if meter.resumed.calls:
        notes.append(f"Resumed: {meter.resumed.calls:.0f} finished calls were not paid for again.")
    notes = list(dict.fromkeys([*notes, *(run.notes if run else ())]))
    return Compiled(
        program=program.but(provenance=program.provenance | provenance(run, fitted, searched, inputs)),
        run=run.but(notes=tuple(notes)) if run else None,
        tried=searched.search.tried if searched else [],
        winner=searched.winner if searched else None,
        changes=changes(inputs.replaces or inputs.program, program),
        notes=notes,
        spent=meter.spent + Spend(seconds=meter.resumed.seconds / supervisor.threads),
        capped=meter.capped,
        rows={"training": inputs.train, "test": inputs.test},
    )
