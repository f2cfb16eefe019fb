"""The second stage: running the optimizers, and choosing a winner by a paired test that allows for how many ran."""

from nlt_dspy.errors import InputError, ModelError
from nlt_dspy.lab.compiling.calibrate import calibrate
from nlt_dspy.lab.compiling.inputs import Inputs
from nlt_dspy.lab.data.splits import apart_from
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.fitting.screen import FittedScreen
from nlt_dspy.lab.measuring.scorer import Scored, Scorer
from nlt_dspy.lab.optimizers.auto import run_optimizer
from nlt_dspy.lab.optimizers.candidates import Candidate, PromptSearch, Supervisor
from nlt_dspy.lab.optimizers.demos import complete_demos, with_demos
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.lab.spending.meter import CapReached
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row

_PROBE_ROWS = 3


def search_prompt(
    start: Program,
    earlier: Program,
    rows: list[Row],
    screen: FittedScreen | None,
    inputs: Inputs,
    supervisor: Supervisor,
) -> PromptSearch:
    """`start` has the untuned prompt, and `earlier` what an earlier compile learned."""
    scorer = Scorer(supervisor.lm, supervisor.threads, screen.relevance if screen else None, inputs.recipe.seed)
    splits, sizes = inputs.divide(rows)
    try:  # A few selections show what one really costs, in tokens and in time.
        scorer.ask(start, splits.unseen(())[:_PROBE_ROWS])
    except CapReached as cap:
        raise InputError(f"{cap.flag} is too small to finish: the first calls use it up. Raise the cap.") from None
    sizes = sizes.within(inputs.recipe, scorer.cost_of(start), Spend(seconds=supervisor.meter.spent.seconds))
    search = PromptSearch(start, splits, sizes, scorer, supervisor)
    try:
        _propose(search, earlier, screen)
    except CapReached as cap:
        supervisor.meter.capped = True
        supervisor.notes.append(f"The search stopped early ({cap.flag}). Only what was tried by then can win.")
    search.winner = _select(search)
    _score_for_calibration(search)
    return search


def _propose(search: PromptSearch, earlier: Program, screen: FittedScreen | None) -> None:
    if not search.splits.held:
        search.supervisor.notes.append("There are too few rows to hold any out, so the prompt is unchanged.")
        return
    search.begin()
    if screen and search.recipe.tunes_prompt and (untuned := search.tried[0].scored).answered.table.rows:
        answered = calibrate(search.untuned.program, untuned, screen, search.recipe.seed).left_to_screen
        if len(answered) > len(screen.table.rows) / 2:
            search.left_to_screen = answered
    if "select" in earlier.steps:
        _offer_previous(search, earlier)
    for optimizer in search.recipe.optimizer:
        run_optimizer(search, optimizer)


def _offer_previous(search: PromptSearch, previous: Program) -> None:
    """What an earlier compile learned stays the incumbent, unless it now trails the untuned prompt."""
    start, learned = search.untuned.program, previous.steps["select"]
    task, untuned = start.task, start.steps["select"].instructions
    fitted_tools = previous.fitted_tools or previous.task.tools
    previous = previous.but(task=previous.task.but(tools=task.tools), fitted_tools=fitted_tools)
    if previous.first_style == task.style and not search.recipe.keep_style:
        task = task.but(style=previous.task.style)
    if task.instructions != previous.task.instructions or not learned.instructions:
        learned = learned.but(instructions=untuned)
    # A demo may need a new tool, so its labels come from the rows as they are now.
    current = {row.key: row for row in search.splits.unseen(())}
    present = previous.scored.present
    demos = [demo.relabelled(present) for demo in learned.demos]
    demos = [demo.but(tools=current[demo.key].tools) if demo.key in current else demo for demo in demos]
    stale = [present[name] for name in previous.scored.changed if name in present]
    descriptions = previous.scored.by_name(previous.scored.descriptions)
    kept = start.but(task=task, descriptions=descriptions).with_step("select", learned)
    kept = with_demos(kept, demos, learned.nearest)
    kept = complete_demos(search, kept) if stale else kept
    shown = [] if learned.nearest else [current.get(demo.key, demo) for demo in kept.steps["select"].demos]
    read = [current[key] for key in previous.provenance.get("worded_from", "").split() if key in current]
    if not read and (descriptions or learned.instructions != untuned):
        read = search.splits.teach  # With no record of the rows that taught its wording, any may have.
    won = search.offer("what was learned before", kept, [*shown, *read], leads_on_a_tie=True)
    search.winner = search.leader
    if stale:
        fate = "What was learned for the other tools is kept" if won else "The earlier prompt no longer wins"
        search.supervisor.notes.append(f"Added or reworded, so fitted afresh: {', '.join(stale)}. {fate}.")


def _select(search: PromptSearch) -> Candidate:
    """Calls no model: it compares on rows that both sides have answered."""
    incumbent, scorer, notes = search.winner, search.scorer, search.supervisor.notes
    challengers = [tried for tried in search.tried[1:] if tried.candidate is not incumbent]
    if not challengers:
        return incumbent
    rows = search.tried[0].scored.table.rows
    pairs = [_paired(scorer, tried.candidate, incumbent, rows) for tried in challengers]
    passed = wins([ours.gains_over(theirs) for ours, theirs in pairs], rows)
    finalists = [
        tried.candidate
        for tried, (ours, theirs), won in zip(challengers, pairs, passed, strict=True)
        if won and not tried.dropped and ours.merit >= theirs.merit
    ]
    rival = "the untuned prompt" if incumbent is search.untuned else "the earlier prompt"
    allowing = f"allowing for the {len(challengers)} tried" if len(challengers) > 1 else "in a paired test"
    if not finalists:
        notes.append(f"Nothing beat {rival} by more than chance, {allowing}, so it is kept.")
        return incumbent
    best = max(finalists, key=lambda one: sum(Scored.gains_over(*_paired(scorer, one, finalists[0], rows)).values()))
    notes.append(f"Kept: {best.name}. It beat {rival} by more than chance, {allowing}.")
    return best


def _score_for_calibration(search: PromptSearch) -> None:
    meter, notes, rows = search.supervisor.meter, search.supervisor.notes, search.calibration_rows(search.winner)
    meter.reserve = search.test_cost(search.winner)
    search.supervisor.progress.expect(search.finishing(search.winner).calls)
    search.supervisor.progress.stage("Calibrating")
    search.score_winner(rows)
    scored = search.scored
    meter.check_outage()
    if not scored.answered.table.rows:
        meter.journal.clear()  # Or a resume would replay these replies after the cause is fixed.
        cause = next(iter(scored.errors.values()), "")
        raise ModelError(f"No message got a usable reply. {cause} Try another model or style.")
    if (asked := len(scored.table.rows)) < len(rows):
        notes.append(f"A cap stopped calibration after {asked} of {len(rows)} rows.")
    if scored.errors:
        notes.append(f"{len(scored.errors)} of {asked} calibration rows got no usable reply.")


def _paired(scorer: Scorer, first: Candidate, second: Candidate, rows: list[Row]) -> tuple[Scored, Scored]:
    rows = apart_from(rows, [*first.used, *second.used])
    rows = scorer.known(first.program, scorer.known(second.program, rows).table.rows).table.rows
    return scorer.known(first.program, rows), scorer.known(second.program, rows)
