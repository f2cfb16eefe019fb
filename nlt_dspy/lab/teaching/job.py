"""One run of the teacher, from a task to labelled rows."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import dspy
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import InputError, ModelError, ReplyError
from nlt_dspy.lab.compiling.estimate import Estimate, selection_cost
from nlt_dspy.lab.data.reading import as_example
from nlt_dspy.lab.measuring.workers import each, threads_for
from nlt_dspy.lab.progress import Progress
from nlt_dspy.lab.spending.budget import CHARS_A_TOKEN, Budget, Spend, one_call, price_of
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import CapReached, Meter, outages_as_errors
from nlt_dspy.lab.teaching.labelling import Labeller, for_labelling
from nlt_dspy.lab.teaching.writing import PER_TOOL, TOKENS_A_MESSAGE, requests_for
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import LOCAL_MODEL, NO_MODEL, ModelChoice, check_api_base
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import WRITTEN, Row
from nlt_dspy.program.task import Task
from nlt_dspy.settings import digest

T = TypeVar("T")
DEFAULT_TEACHER = "local/HuggingFaceTB/SmolLM3-3B"
_TEMPERATURE = 0.8
_NEAR_DUPLICATE = 0.7  # Jaccard similarity of character trigrams.
_BATCH_SIZE = 48


class TeachSettings(Budget):
    languages: tuple[str, ...] = ()
    per_tool: int = Field(default=PER_TOOL, ge=1, le=1000)
    seed: NonNegativeInt = 0
    threads: PositiveInt | None = None

    @field_validator("languages", mode="before")
    @classmethod
    def _one_each(cls, given: str | Sequence[str]) -> list[str]:
        codes = (given if isinstance(given, str) else ",".join(map(str, given))).split(",")
        return list(dict.fromkeys(filter(None, map(str.strip, codes))))


class Taught(NamedTuple):
    examples: list[dspy.Example]  # A doubtful one has a `doubt`.
    notes: list[str]


def teacher_for(task: Task, given: str | dspy.BaseLM | None, api_base: str | None = None) -> dspy.BaseLM:
    """The in-process model is too small to teach."""
    choice = ModelChoice(given, api_base)
    if given is None and choice.name(task.model).lower() in (NO_MODEL, LOCAL_MODEL.lower()):
        choice = ModelChoice(DEFAULT_TEACHER, api_base)
    if (teacher := choice.resolve(task.model, task.lm_options)) is None:
        raise InputError("Teaching needs a model. Name one with --teacher.")
    check_api_base(teacher, task)
    return teacher


@dataclass
class TeachJob:
    program: Program
    teacher: dspy.BaseLM
    settings: TeachSettings
    messages: list[Row] | None = None  # To label. Without any, the teacher writes its own.

    def __post_init__(self) -> None:
        if self.messages is not None and self.settings.languages:
            raise InputError("A language is for messages that the teacher writes. Leave it out to label your own.")
        Meter(settings := self.settings).wrap(self.teacher)  # Refuses a cap on a price that is not known.
        wanted = self.program.task, settings.languages, settings.per_tool, settings.seed
        self._requests = requests_for(*wanted) if self.messages is None else []

    @property
    def key(self) -> str:
        endpoint = self.teacher.model, self.teacher.kwargs.get("api_base")
        return digest([self.program.task, endpoint, [request.wording for request in self._requests], self.messages])

    def estimate(self) -> Estimate:
        return Estimate.of(sum(self._costs(), Spend()), self.teacher)

    def run(self, progress: Progress, journal: Journal) -> Taught:
        meter = Meter(self.settings, journal)
        meter.after_call = progress.step
        with outages_as_errors():
            taught = (
                self._write(meter, progress) if self.messages is None else self._label(self.messages, meter, progress)
            )
        meter.check_outage()
        if not len(journal) and not capabilities(self.teacher).in_process and meter.spent.calls:
            raise ModelError(f"{self.teacher.model} gave no answer in time. Check the server.")
        if not taught.examples and meter.capped:
            raise InputError("The cap is too small for a single row. Raise it: a dry run gives the full cost.")
        if not taught.examples:
            journal.clear()
            raise ModelError(f"{self.teacher.model} gave no usable row. {taught.notes[0]} Try a stronger teacher.")
        journal.wanted = meter.capped  # So that a higher cap resumes.
        return taught

    def _costs(self) -> tuple[Spend, Spend]:
        """Of the writing, and of the labelling."""
        price, rows = price_of(self.teacher), self.messages or [Row(message="word " * 15)]
        sizes = ((len(o.system + o.wording) / CHARS_A_TOKEN, o.count * TOKENS_A_MESSAGE * 0.7) for o in self._requests)
        look = selection_cost(for_labelling(self.program, self.teacher), rows, self.teacher)
        count = len(self.messages or ()) + sum(request.count for request in self._requests)
        return sum((one_call(price, *size) for size in sizes), Spend()), look * count

    def _each(self, work: Callable[[Any], T], items: list[Any]) -> list[T | None]:
        """None for an item that a cap or an unusable reply stopped."""

        def attempt(item: Any) -> T | None:
            try:
                return work(item)
            except (CapReached, ReplyError, TimeoutError):
                return None

        can = capabilities(self.teacher)
        threads = threads_for(self.teacher, self.settings.threads or (_BATCH_SIZE if can.in_process else None))
        return each(attempt, items, threads, probe=not can.in_process)

    def _write(self, meter: Meter, progress: Progress) -> Taught:
        lm, caps, (writing, checking) = meter.wrap(self.teacher, proposes=True), self.settings, self._costs()
        deadline = self.program.task.deadline
        options = {"temperature": self.program.task.temperature or _TEMPERATURE}
        # A row counts only once it is checked, so the check's share of each cap is reserved.
        calls, tokens = checking.calls / (writing + checking).calls, checking.tokens / (writing + checking).tokens
        meter.reserve = Spend(
            calls * (caps.max_calls or 0),
            tokens * (caps.max_tokens or 0),
            tokens * (caps.max_cost or 0),
            (caps.max_time or 0) / 2,
        )
        progress.begin("Writing messages", len(self._requests))
        replies = self._each(
            lambda one: blocking(asyncio.wait_for(one.messages(lm, options), deadline)), self._requests
        )
        names, meter.reserve = self.program.task.names, Spend()
        written = [
            Row(message=text, tools=tuple(sorted(request.tools, key=names.index)), origin=WRITTEN)
            for request, texts in zip(self._requests, replies, strict=True)
            for text in texts or ()
        ]
        progress.begin("Taking a second look", len(rows := _distinct(written)))
        agreed = self._each(Labeller(self.program, meter.wrap(self.teacher)).agrees, rows)
        kept = [row for row, stands in zip(rows, agreed, strict=True) if stands]
        notes = [
            f"The teacher wrote {len(written)} messages. Dropped: {len(written) - len(rows)} near-duplicates, and "
            f"{agreed.count(False)} that it labelled otherwise on a second look."
        ]
        if None in agreed:
            notes.append(f"{agreed.count(None)} got no second look, and are left out.")
        counts = Counter(name for row in kept for name in row.tools)
        if thin := [name for name in names if counts[name] < 3]:
            notes.append(f"Under 3 rows are left for {', '.join(thin[:10])}. Make the descriptions tell tools apart.")
        return Taught(list(map(as_example, sorted(kept, key=lambda row: row.tools))), notes)

    def _label(self, rows: list[Row], meter: Meter, progress: Progress) -> Taught:
        progress.begin("Labelling", len(rows))
        labels = self._each(Labeller(self.program, meter.wrap(self.teacher)).label, rows)
        kept = [label for label in labels if label is not None]
        doubted = sum("doubt" in label for label in kept)
        notes = [f"The teacher labelled {len(kept)} messages, and {doubted} are marked as doubtful."]
        if lost := [row.place for row, label in zip(rows, labels, strict=True) if label is None]:
            notes.append(f"{len(lost)} got no label, and are left out. The first is {lost[0]}.")
        return Taught(kept, notes)


def _distinct(rows: list[Row]) -> list[Row]:
    """Without near-duplicates. Characters are compared, which works in any language."""
    kept, earlier = {}, defaultdict[tuple[str, ...], list[set[str]]](list)
    for row in rows:
        text = re.sub(r"\W+", " ", f" {row.message.casefold()} ")
        trigrams = {text[start : start + 3] for start in range(len(text) - 2)}
        if text not in kept and all(
            len(trigrams & seen) < _NEAR_DUPLICATE * len(trigrams | seen) for seen in earlier[row.tools]
        ):
            kept[text] = row
            earlier[row.tools].append(trigrams)
    return list(kept.values())
