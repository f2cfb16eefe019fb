"""A run's table of outcomes, and the figures computed from it. A failed row is wrong, with all its tools missed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from pydantic import Field, model_validator
from scipy import sparse

from nlt_dspy.agent.execution import Result
from nlt_dspy.lab.data.scores import Counts
from nlt_dspy.lab.data.splits import clusters
from nlt_dspy.lab.fitting.comparison import beyond_chance, parts_in_f1
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.redaction import redacted
from nlt_dspy.settings import Frozen, digest
from nlt_dspy.tools.tool import Call, Tool

HEADLINES = ("micro_f1", "macro_f1", "exact_match")
CONTESTED = 0.05  # Lower scores are sure NOs. They are nearly all scores, and would hide the others.
_RESAMPLES, _AT_ONCE = 1000, 50
_BINS = 10
_LEAST_KEPT = 0.001  # Of scores. In a large catalog, nearly all are lower.
_TURNS_KEPT = 8  # Or a run on chat logs would grow with the square of their length.
_SURPRISING = 0.85  # From this `surprise` on, a label is doubted.
_SUSPECTS = 20
_FALSE_LEADS = 0.025  # As for one end of a 95% interval.
_TEXTS = ("message", "history", "arguments", "thinking", "error")
_ASKED_FOR = "missing"


class Arguments(Frozen):
    """For a row with `calls`. `expected` counts the calls that take arguments, among tools that were selected."""

    calls: list[dict[str, Any]]
    right: int
    expected: int
    success: bool
    usage: Usage = Field(default_factory=Usage)  # Of the argument step, where there is one.
    seconds: float = 0.0


class Outcome(Frozen):
    """One row: what was expected of a message, and what happened."""

    message: str
    history: list[Any] = Field(default_factory=list)
    expected: tuple[str, ...]
    tools: tuple[str, ...] = ()
    scores: dict[str, float] = Field(default_factory=dict)
    unknown: int = 0  # The number of tools that its request did not offer. They are left out of the two above.
    source: str = "lm"
    basis: str | None = None
    thinking: str = ""
    error: str | None = None
    usage: Usage = Field(default_factory=Usage)
    seconds: float = 0.0
    arguments: Arguments | None = None
    cluster: int = 0  # Shared by duplicates, groups and repeats, which are not independent.
    repeat: int = 0
    place: str = ""  # Its file and line.
    reviewed: bool = False  # A person gave or confirmed its labels.
    next_tools: tuple[str, ...] = ()  # What its conversation needed one turn later.

    @classmethod
    def unanswered(cls, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """For each row, the fields that are known before it is asked."""
        follow_ups = (row for row in rows if len(row.history) > 1 and row.history[-2].role == "user")
        needed_next = {digest([row.history[-2].content, row.history[:-2]]): row.tools for row in follow_ups}
        return [
            {"message": row.message, "history": row.conversation.inputs["history"][-_TURNS_KEPT:], "place": row.place}
            | {"expected": row.tools, "cluster": cluster, "reviewed": row.reviewed}
            | {"next_tools": needed_next.get(row.id, ())}
            for row, cluster in zip(rows, clusters(rows).tolist(), strict=True)
        ]

    @staticmethod
    def answer(row: Row, tools: Iterable[str], scores: Mapping[str, float]) -> dict[str, Any]:
        """The fields that a selection for this row fills."""
        unknown = set(row.unknown_among(scores))
        return {
            "tools": tuple(name for name in tools if name not in unknown),
            "scores": {name: round(s, 6) for name, s in scores.items() if s >= _LEAST_KEPT and name not in unknown},
            "unknown": len(unknown),
        }

    @model_validator(mode="before")
    @classmethod
    def _without_secrets(cls, data: Any) -> Any:
        """Outcomes go into reports and to MLflow."""
        if not isinstance(data, dict):
            return data
        texts = {key: data[key] for key in _TEXTS if key in data}
        if isinstance(texts.get("arguments"), Arguments):
            texts["arguments"] = dict(texts["arguments"])
        return data | redacted(texts)

    @property
    def exact(self) -> bool:
        return self.error is None and set(self.tools) == set(self.expected)

    @property
    def is_bare_verdict(self) -> bool:
        return (self.basis, self.source) == ("verdict", "lm")

    @property
    def missed(self) -> list[str]:
        return [name for name in self.expected if name not in self.tools]

    @property
    def extra(self) -> list[str]:
        return [name for name in self.tools if name not in self.expected]

    @property
    def surprise(self) -> float:
        """How sure the selector is of a tool that the label lacks, less its belief in those that it has instead."""
        sure, believed = ([self.scores.get(name, 0) for name in names] for names in (self.extra, self.missed))
        return max(sure, default=0) - max(believed, default=0)

    @property
    def steps(self) -> list[Any]:
        """The calls and results that came after the message, where the row asks what is needed next."""
        since = list(takewhile(lambda turn: turn["role"] != "user", reversed(self.history)))[::-1]
        is_repeated = since == self.history or self.history[-len(since) - 1]["content"].strip() == self.message.strip()
        return since if since and since[-1]["role"] == "tool" and is_repeated else []

    @property
    def earlier(self) -> list[Any]:
        return self.history[: -len(steps) - 1] if (steps := self.steps) else self.history

    @property
    def key(self) -> tuple[str, str]:
        """What pairs this row with the same one in another run."""
        return self.message, str(self.history[-_TURNS_KEPT:])


def suspects(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The rows that look most mislabelled. A bare verdict is always sure, so it is no evidence."""
    doubted = (row for row in outcomes if row.surprise >= _SURPRISING and not (row.reviewed or row.is_bare_verdict))
    return sorted(doubted, key=lambda row: -row.surprise)[:_SUSPECTS]


def check_calls(task: Task, row: Row, selected: Sequence[str], made: Sequence[Call | Result]) -> Arguments:
    """A labelled call that lacks a required value is matched by asking the user for it."""
    labelled = {call.name for call in row.calls or ()}
    judged = {name for name in selected if name in labelled and task.by_name[name].properties}
    wanted = Counter(_form(task.by_name[call.name], call) for call in row.calls or () if call.name in judged)
    found = Counter(_form(task.by_name[call.name], call) for call in made if call.name in judged)
    return Arguments(
        calls=[{"name": call.name, "arguments": call.arguments} for call in made if isinstance(call, Call)],
        right=(wanted & found).total(),
        expected=wanted.total(),
        success=set(selected) - set(row.unknown_among(selected)) == set(row.tools) and wanted == found,
    )


def _form(tool: Tool, call: Call | Result) -> tuple[str, str]:
    if isinstance(call, Result):
        return tool.name, call.status
    given = {name: value for name, value in call.arguments.items() if value is not None}
    if not given.keys() >= set(tool.required):
        return tool.name, _ASKED_FOR
    return tool.name, digest(_plain(tool.defaults | given))


def _plain(value: Any) -> Any:
    """Letter case, spacing, punctuation at the ends, and 41 against "41" make no difference."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return " ".join(str(value).casefold().split()).lstrip("#\"'").rstrip(".!?\"'")


class Table:
    """Outcomes as sparse matrices of rows by tools."""

    def __init__(self, outcomes: Sequence[Outcome], names: Sequence[str]) -> None:
        self.outcomes, self.names = outcomes, list(names)
        self._column = {name: index for index, name in enumerate(names)}
        self.truth = self._matrix([dict.fromkeys(outcome.expected, 1.0) for outcome in outcomes])
        self.chosen = self._matrix([dict.fromkeys(outcome.tools, 1.0) for outcome in outcomes])
        self.scores = self._matrix([outcome.scores for outcome in outcomes])
        self.exact = np.array([outcome.exact for outcome in outcomes], float)

    def _matrix(self, rows: list[dict[str, float]]) -> sparse.csr_array:
        places = [(index, self._column[name]) for index, row in enumerate(rows) for name in row]
        values = [value for row in rows for value in row.values()]
        return sparse.csr_array((values, np.array(places, int).reshape(-1, 2).T), (len(rows), len(self.names)))

    def headlines(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Micro F1, macro F1 and exact match, for each row of weights over the outcomes."""
        weights = np.ones((1, len(self.exact))) if weights is None else weights
        counts = Counts.of(self.chosen, self.truth, weights)
        seen = (counts.calls + counts.support > 0).sum(axis=1)  # A tool that is neither needed nor called has no F1.
        exact = weights @ self.exact / weights.sum(axis=1)
        return np.where(seen, [counts.pooled.f1, counts.f1.sum(axis=1) / np.maximum(seen, 1), exact], exact).T

    def intervals(self) -> dict[str, list[float]]:
        tied = np.array([outcome.cluster for outcome in self.outcomes])
        return _middle_95(np.vstack([self.headlines(draw[:, tied]) for draw in _draws(tied.max() + 1)]))

    def per_tool(self) -> dict[str, dict[str, Any]]:
        """`calls` and `support` tell a precision or a recall of zero from one that does not exist."""
        counts = Counts.of(self.chosen, self.truth)
        figures = {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
        figures |= {"support": counts.support.astype(int), "calls": counts.calls.astype(int)}
        return {name: {key: each[at].item() for key, each in figures.items()} for name, at in self._column.items()}

    def reliability(self, least: float = 0) -> np.ndarray:
        """For each tenth of the score range that is in use: cells, mean score, and the share that were needed."""
        scores = (self.scores * (self.scores > least)).tocoo()
        bins = np.minimum(scores.data * _BINS, _BINS - 1).astype(int)
        needed = self.truth[scores.row, scores.col] if scores.nnz else np.zeros(0)
        counts, sums, hits = (np.bincount(bins, weights, _BINS) * 1.0 for weights in (None, scores.data, needed))
        answered = [outcome for outcome in self.outcomes if outcome.error is None]
        if not least:  # The table leaves out scores near zero.
            counts[0] += sum(len(self.names) - outcome.unknown for outcome in answered) - scores.nnz
            hits[0] += sum(len(outcome.expected) for outcome in answered) - hits.sum()
        used = counts > 0
        return np.array([counts[used], sums[used] / counts[used], hits[used] / counts[used]])

    def calibration_error(self, least: float = 0) -> float | None:
        counts, score, share = self.reliability(least)
        return float(np.average(abs(score - share), weights=counts)) if len(counts) else None


def paired_difference(first: Table, second: Table, margin: float = 0) -> dict[str, dict[str, Any]] | None:
    """First minus second, with an interval from resampling the messages that both have.

    The `lead` in micro-F1 is 1 or -1 where one side is ahead by more than the margin and than chance, and else 0.
    """
    theirs = {outcome.key for outcome in second.outcomes}
    if not (cluster := {outcome.key: outcome.cluster for outcome in first.outcomes if outcome.key in theirs}):
        return None
    number = {tied: index for index, tied in enumerate(sorted(set(cluster.values())))}
    case = {key: number[tied] for key, tied in cluster.items()}
    cases = {table: np.array([case.get(outcome.key, -1) for outcome in table.outcomes]) for table in (first, second)}

    def difference(draw: np.ndarray) -> np.ndarray:
        a, b = (table.headlines(draw[:, cases[table]] * (cases[table] >= 0)) for table in (first, second))
        return a - b

    def parts(table: Table, level: float) -> np.ndarray:
        shared = cases[table] >= 0  # One run may have asked each message more often than the other.
        return np.bincount(cases[table][shared], parts_in_f1(table.chosen, table.truth, level)[shared]) / shared.sum()

    def leads(ahead: Table, behind: Table) -> bool:
        level = ahead.headlines()[0, 0]
        return beyond_chance((parts(ahead, level) - parts(behind, level - margin))[None], _FALSE_LEADS)[0]

    observed = difference(np.ones((1, len(number))))[0].tolist()
    intervals = _middle_95(np.vstack([difference(draw) for draw in _draws(len(number))]))
    found = {name: {"difference": d, "interval": intervals[name]} for name, d in zip(HEADLINES, observed, strict=True)}
    found["micro_f1"]["lead"] = leads(first, second) - leads(second, first)
    return found


def difference_in_words(paired: dict[str, Any]) -> str:
    low, high = paired["micro_f1"]["interval"]
    return f"micro-F1 {paired['micro_f1']['difference']:+.3f} ({low:+.3f} to {high:+.3f})"


def costs(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Counts are totals; tokens and seconds are for one message."""
    used, seconds = [outcome.usage for outcome in outcomes], [outcome.seconds for outcome in outcomes]
    quiet = [bool(outcome.tools) for outcome in outcomes if not outcome.expected and outcome.error is None]
    return {
        "rows": len(outcomes),
        "failed": sum(outcome.error is not None for outcome in outcomes),
        "malformed": sum(usage.malformed for usage in used),
        "retried": sum(usage.retried for usage in used),
        "short": sum(usage.short for usage in used),
        "false_call_rate": _mean(quiet),
        "lm_share": _mean([outcome.source != "screen" for outcome in outcomes]),
        "input_tokens": _mean([usage.input_tokens for usage in used]),
        "cached_tokens": _mean([usage.cached_tokens for usage in used]),
        "output_tokens": _mean([usage.output_tokens for usage in used]),
        "latency": _mean(seconds),
        "latency_p50": float(np.median(seconds)),
        "latency_p95": float(np.quantile(seconds, 0.95)),
    }


def argument_figures(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    checked = [outcome.arguments for outcome in outcomes if outcome.arguments]
    if not checked:
        return {}
    expected = sum(row.expected for row in checked)
    return {
        "argument_rows": len(checked),
        "argument_accuracy": sum(row.right for row in checked) / expected if expected else None,
        "full_success": _mean([row.success for row in checked]),
        "argument_tokens": _mean([row.usage.input_tokens + row.usage.output_tokens for row in checked]),
        "argument_latency": _mean([row.seconds for row in checked]),
    }


def _draws(count: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(_RESAMPLES // _AT_ONCE):
        yield random.multinomial(count, np.full(count, 1 / count), _AT_ONCE).astype(np.float32)


def _middle_95(samples: np.ndarray) -> dict[str, list[float]]:
    return dict(zip(HEADLINES, np.quantile(samples, [0.025, 0.975], axis=0).T.tolist(), strict=True))


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
