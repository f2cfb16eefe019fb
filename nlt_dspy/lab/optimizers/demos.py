"""Optimizers that show labelled rows as they are."""

from collections.abc import Sequence

from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lab.data.splits import apart_from, covering
from nlt_dspy.lab.optimizers.candidates import PromptSearch, restyled
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.program.privacy import by_any_name, storable
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.tool_predictor import ToolPredictor

_POOL = 2000


def with_demos(program: Program, rows: Sequence[Row], nearest: int | None = None) -> Program:
    predictor = ToolPredictor(program)
    known = by_any_name(program.task.tools)
    demos = tuple(storable(predictor.as_demo(as_example(row)), known) for row in rows)
    return predictor.program.with_step("select", predictor.prompt.learned.but(demos=demos, nearest=nearest))


def untuned(program: Program) -> Program:
    """The task with its default prompt written out, and what was learned for the steps after the selection."""
    later = {name: learned for name, learned in program.steps.items() if name not in ("select", "gate")}
    return with_demos(Program(task=program.task).but(steps=later), ())


def labeled(search: PromptSearch, kind: str | None = None, draw: int = 0) -> None:
    """Demos that cover every tool, and no tool. `kind` tries them in another style, `draw` another set."""
    program, name = search.leader.program, "labeled demos"
    rows = covering(search.splits.teach, search.sizes.demos * (1 + draw), search.recipe.seed + draw)
    if kind:
        program, name = restyled(program, kind=kind, scale="yes_no"), f"{name}, {kind}"
    # Tuned wording stays, and with it the rows that it came from.
    used = [*rows, *(search.leader.used if search.is_reworded(search.leader) else ())]
    search.offer(f"more {name}" if draw else name, with_demos(program, rows), used)


def knn(search: PromptSearch) -> None:
    """Every training row is a possible demo. That is fair to held-out rows, since none is ever its own demo."""
    splits, best = search.splits, search.leader
    open_encoder(best.program.task.screen.embedder)
    # Rows of one group resemble each other, so with groups the held-out rows must stay out.
    grouped = any(row.group for row in splits.held)
    pool = list({row.key: row for row in [*splits.teach, *([] if grouped else splits.held)]}.values())[:_POOL]
    used = [*(best.used if search.is_reworded(best) else ()), *(pool if grouped else ())]
    # These demos differ by request, so they miss the prompt cache, and each one costs time.
    nearest = search.recipe.demos or (4 if capabilities(search.supervisor.lm).slow else 8)
    search.offer("nearest demos", with_demos(best.program, pool, nearest), used)


def complete_demos(search: PromptSearch, program: Program) -> Program:
    """Add labelled rows until the demos that an optimizer sampled show every tool, as far as there is room."""
    learned, splits = program.steps["select"], search.splits
    if not learned.demos or learned.nearest:
        return program
    shown, added = {label for demo in learned.demos for label in demo.tools or ("",)}, []
    lacking = [row for row in apart_from(splits.teach, learned.demos) if not shown.issuperset(row.tools or ("",))]
    for row in covering(lacking, search.sizes.demos // 2, search.recipe.seed):
        if not shown.issuperset(row.tools or ("",)):
            shown.update(row.tools or ("",))
            added.append(row)
    demos = with_demos(program, added).steps["select"].demos
    return program.with_step("select", learned.but(demos=(*demos, *learned.demos)))
