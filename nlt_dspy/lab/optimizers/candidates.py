"""The search for a better prompt: optimizers run under a `Supervisor`, and offer candidates to a `PromptSearch`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import dspy

from nlt_dspy.lab.data.splits import Splits, apart_from
from nlt_dspy.lab.fitting.comparison import lead
from nlt_dspy.lab.measuring.scorer import Scored, Scorer, prompt_key
from nlt_dspy.lab.measuring.workers import threads_for
from nlt_dspy.lab.optimizers import tier_for
from nlt_dspy.lab.optimizers.recipe import RETRY_MARGIN, Recipe, Sizes
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.budget import Spend
from nlt_dspy.lab.spending.meter import CapReached, Meter, Outage
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row

_lock, _streams = threading.Lock(), ExitStack()
_inside: set[object] = set()
# After this many rows, a candidate that trails the leader by more standard errors than this is dropped.
_EARLY_STOPS = {24: 1.3, 72: 0.5}
_CLEAR_LEAD = 1.5  # Standard errors.
_PERFECT = 0.995
_FEWEST_ROWS = 4  # For an optimizer to work on.
_LONGEST_DESCRIPTION = 600


def can_reflect(lm: dspy.BaseLM | None, teacher: dspy.BaseLM | None) -> bool:
    """With no teacher a model writes its own prompt, unless it only decides, or is a small one in this process."""
    return teacher is not None or (lm is not None and capabilities(lm).writes and not capabilities(lm).slow)


class Supervisor:
    """A compile's models, behind its meter, and its notes. It runs other libraries' optimizers quietly."""

    def __init__(
        self, lm: dspy.BaseLM | None, teacher: dspy.BaseLM | None, recipe: Recipe, meter: Meter, progress: Progress
    ) -> None:
        self.recipe, self.meter, self.progress, self.notes = recipe, meter, progress, list[str]()
        self.lm: Any = lm and meter.wrap(lm)
        self.teacher = teacher and meter.wrap(teacher, proposes=True)
        self.proposer: Any = self.teacher or (lm and meter.wrap(lm, proposes=True))
        self.reflects = can_reflect(lm, teacher)
        self.tier = tier_for(recipe.budget, slow=lm is not None and capabilities(lm).slow)
        # Under a cap on time, the search must run at the test's pace to know what the test will take.
        self.threads = threads_for(lm, recipe.threads, timed=bool(recipe.max_time))

    def run(self, name: str, work: Callable[[], Any]) -> Any:
        """The work's result. An optimizer that the models cannot drive costs a note, and gives None."""
        self.progress.stage(f"Running {name}")
        settings = {"lm": self.lm, "num_threads": self.threads, "max_errors": 10**9, "disable_history": True}
        over = threading.Event()  # DSPy leaves queued work running, which would spend what is kept back.
        try:
            with _quietly(), dspy.context(**settings, adapter=None, nlt_optimizer_over=over):
                result = work()
        except Exception as error:
            result, cause = None, " ".join(str(error).split())[:120]
            self.notes.append(f"{name} gave no candidate ({type(error).__name__}: {cause}). Try a stronger teacher.")
        finally:
            over.set()
        if self.meter.failure:
            raise Outage(self.meter.failure)
        return result


@contextmanager
def _quietly() -> Iterator[None]:
    """Optimizers print to stdout, where results go. The streams come back when the last thread leaves."""
    visit = object()
    with _lock:
        if not _inside:
            sys.stdout.flush()
            _streams.enter_context(redirect_stdout(_nowhere()))
            _streams.enter_context(redirect_stderr(_nowhere()))
        _inside.add(visit)
    try:
        yield
    finally:
        with _lock:
            _inside.remove(visit)
            if not _inside:
                _streams.close()


@cache
def _nowhere() -> TextIO:
    return Path(os.devnull).open("w", encoding="utf-8")  # Never closed, since a log handler may keep it.


class Candidate(NamedTuple):
    name: str
    program: Program
    used: tuple[Row, ...] = ()  # The rows that it learned from, which can no longer judge or calibrate it.

    @property
    def parts(self) -> tuple[Any, ...]:
        learned = self.program.steps["select"]
        return self.program.task.style, self.program.descriptions, learned.instructions, learned.demos

    def builds_on(self, other: "Candidate", untuned: "Candidate") -> bool:
        """Whether it has all that the other changed."""
        parts = zip(other.parts, untuned.parts, self.parts, strict=True)
        return other is not untuned and all(theirs in (before, ours) for theirs, before, ours in parts)


def restyled(program: Program, **changes: Any) -> Program:
    return program.but(task=program.task.but(style=program.task.style.but(**changes)))


def reworded(program: Program, descriptions: dict[str, str]) -> Program:
    """With those of these descriptions that are new."""
    present = {tool.name: tool.description for tool in program.task.tools} | program.descriptions
    changed = {name: text for name, text in descriptions.items() if text.strip() and text != present[name]}
    tidy = {name: " ".join(text.split())[:_LONGEST_DESCRIPTION] for name, text in changed.items()}
    return program.but(descriptions=program.descriptions | tidy)


class Tried(NamedTuple):
    candidate: Candidate
    scored: Scored
    gain: float = 0.0  # In micro-F1, over the untuned prompt on the same rows.
    dropped: bool = False  # It was stopped early, or a cap left no room to finish it.

    @property
    def micro_f1(self) -> float:
        return self.scored.decided.table.of_user.micro_f1

    @property
    def rows(self) -> int:
        return len(self.scored.table.of_user.rows)


class PromptSearch:
    """Each optimizer builds on the leader. Whether any candidate has really won is tested afterwards."""

    def __init__(self, start: Program, splits: Splits, sizes: Sizes, scorer: Scorer, supervisor: Supervisor) -> None:
        self.splits, self.sizes, self.scorer = splits, sizes, scorer
        self.supervisor, self.recipe = supervisor, supervisor.recipe
        self.untuned = self.leader = Candidate("untuned", start)
        self.winner = self.untuned  # Until the paired test, what must be beaten: this, or an earlier compile's prompt.
        self.scored = scorer.known(start, ())  # The winner's scores, to calibrate on.
        self.tried: list[Tried] = []
        self.left_to_screen: frozenset[str] = frozenset()  # The ids of rows that will never reach the model.

    @property
    def rows(self) -> list[Row]:
        return self.splits.unseen(())[: self.sizes.validation]

    @property
    def perfect(self) -> bool:
        return self.scorer.known(self.leader.program, apart_from(self.rows, self.leader.used)).merit > _PERFECT

    @property
    def room(self) -> float:
        """How many selections an optimizer may make and still have its result judged."""
        meter, each = self.supervisor.meter, self.scorer.cost_of(self.leader.program)
        return self.recipe.room_for(each, meter.spent + meter.reserve) - self.sizes.validation * RETRY_MARGIN

    def affordable(self, rows: int, passes: int) -> int:
        """How many of these rows the caps let an optimizer go over, so many times."""
        size = int(min(rows, len(self.splits.teach), self.room / passes))
        if size < min(_FEWEST_ROWS, len(self.splits.teach)):
            raise CapReached(None)
        return size

    def begin(self) -> None:
        self.supervisor.progress.stage("Trying: untuned")
        self.supervisor.meter.reserve = self.test_cost(self.untuned)
        self._record(self.untuned, self.scorer.ask(self.untuned.program, self.rows))
        self.supervisor.meter.reserve = self.finishing(self.untuned)

    def offer(self, name: str, program: Program, used: Sequence[Row], leads_on_a_tie: bool = False) -> bool:
        """Score a candidate on every row that it did not learn from. Gives whether it took the lead."""
        candidate, rows = Candidate(name, program, tuple(used)), apart_from(self.rows, used)
        if prompt_key(program) in [prompt_key(tried.candidate.program) for tried in self.tried]:
            return leads_on_a_tie
        if not (shared := apart_from(rows, self.leader.used)):
            return False
        self.supervisor.progress.stage(f"Trying: {name}")
        for size, margin in _EARLY_STOPS.items():
            if len(shared) > 1.5 * size and self._lead(candidate, shared[:size]) < -margin:
                self._record(candidate, self.scorer.known(program, shared[:size]), dropped=True)
                return False
        scored, ahead = self.scorer.ask(program, rows), self._lead(candidate, shared)
        cap = self.recipe.broken_by(self.supervisor.meter.spent + self.finishing(candidate))
        self._record(candidate, scored, dropped=cap is not None)
        if cap:
            raise CapReached(cap)
        # What is built on a new wording cannot be judged or calibrated on its rows, so luck must not put it ahead.
        is_reworded = program.descriptions != self.leader.program.descriptions
        margin = _CLEAR_LEAD if is_reworded and not leads_on_a_tie else 0
        if leads := ahead > margin or (leads_on_a_tie and ahead == 0):
            self.leader, self.supervisor.meter.reserve = candidate, self.finishing(candidate)
        return leads

    def score_winner(self, rows: list[Row]) -> None:
        """As far as the caps allow."""
        with suppress(CapReached):
            self.scorer.ask(self.winner.program, rows)
        self.scored = self.scorer.known(self.winner.program, rows)

    def is_reworded(self, candidate: Candidate) -> bool:
        program, instructions = candidate.program, self.untuned.program.steps["select"].instructions
        return bool(program.descriptions) or program.steps["select"].instructions != instructions

    def test_cost(self, candidate: Candidate) -> Spend:
        each = self.scorer.cost_of(candidate.program)
        if self.sizes.compare and candidate is not self.untuned:
            each += self.scorer.cost_of(self.untuned.program)
        return each * (self.sizes.test * RETRY_MARGIN)

    def calibration_rows(self, candidate: Candidate) -> list[Row]:
        return self.splits.unseen(candidate.used)[: self.sizes.calibration]

    def finishing(self, candidate: Candidate) -> Spend:
        """What it takes to calibrate and test it."""
        rows = self.calibration_rows(candidate)
        left = len(rows) - len(self.scorer.known(candidate.program, rows).table.rows)
        return self.scorer.cost_of(candidate.program) * (left * RETRY_MARGIN) + self.test_cost(candidate)

    def _lead(self, candidate: Candidate, rows: list[Row]) -> float:
        ours, theirs = (self.scorer.ask(rival.program, rows) for rival in (candidate, self.leader))
        return lead(ours.gains_over(theirs), rows)

    def _record(self, candidate: Candidate, scored: Scored, dropped: bool = False) -> None:
        untuned = self.scorer.known(self.untuned.program, scored.table.rows)
        gain = scored.decided.table.of_user.micro_f1 - untuned.decided.table.of_user.micro_f1
        self.tried.append(tried := Tried(candidate, scored, gain, dropped))
        self.supervisor.progress.say(f"  {candidate.name}: micro-F1 {tried.micro_f1:.3f} on {tried.rows} held-out rows")
