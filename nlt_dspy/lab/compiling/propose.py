"""The first stage: optimizers propose prompts, and each is scored on rows that it did not learn from."""

from typing import NamedTuple

from nlt_dspy.lab.optimizers.demos import cover_the_rest
from nlt_dspy.lab.optimizers.race import Candidate, Race, Tried
from nlt_dspy.lab.optimizers.registry import optimize
from nlt_dspy.lab.spending.meter import CapReached
from nlt_dspy.program.program import Program
from nlt_dspy.selector.selector import Selector


class Proposals(NamedTuple):
    incumbent: Candidate
    tried: list[Tried]
    notes: list[str]


def propose(race: Race, previous: Program) -> Proposals:
    notes: list[str] = []
    try:
        race.begin()
        notes += _offer_previous(race, previous)
        for optimizer in race.recipe.optimizer:
            optimize(race, optimizer)
    except CapReached as cap:
        race.supervisor.meter.capped = True
        notes.append(f"The search stopped early at the budget ({cap.flag}). Only what was tried by then can win.")
    return Proposals(race.incumbent, race.tried, notes)


def _offer_previous(race: Race, previous: Program) -> list[str]:
    """What an earlier compile learned stays the incumbent, unless it now trails the untuned prompt."""
    start, learned = race.untuned.program, previous.steps.get("select")
    if learned is None:
        return []
    task, untuned = start.task, start.steps["select"].instructions
    previous = previous.but(
        task=previous.task.but(tools=task.tools), fitted_tools=previous.fitted_tools or previous.task.tools
    )
    if previous.first_style == task.style and not race.recipe.keep_style:
        task = task.but(style=previous.task.style)
    if task.instructions != previous.task.instructions:
        learned = learned.but(instructions=untuned)
    # A demo may need a new tool, so its labels come from the rows as they are now.
    current = {row.key: row for row in race.splits.unseen(())}
    demos = [demo.but(tools=current[demo.key].tools) if demo.key in current else demo for demo in learned.demos]
    stale = [name for name, scored in previous.scored_names.items() if scored in previous.changed_tools]
    descriptions = {
        name: previous.descriptions[scored]
        for name, scored in previous.scored_names.items()
        if scored in previous.descriptions and name not in stale
    }
    kept = start.but(task=task, descriptions=descriptions).with_step("select", learned.but(demos=tuple(demos)))
    kept = cover_the_rest(race, Selector(kept).program) if stale else Selector(kept).program
    shown = [] if learned.nearest else [current.get(demo.key, demo) for demo in kept.steps["select"].demos]
    read = [current[key] for key in previous.provenance.get("worded_from", "").split() if key in current]
    if not read and (descriptions or learned.instructions not in (None, untuned)):
        read = race.splits.teach  # Format 1 does not say which rows its wording came from.
    won = race.offer("what was learned before", kept, [*shown, *read], leads_on_a_tie=True)
    race.incumbent = race.leader
    fate = "What was learned for the other tools is kept" if won else "The earlier prompt no longer wins"
    return [f"Added or reworded, so fitted afresh: {', '.join(stale)}. {fate}."] * bool(stale)
