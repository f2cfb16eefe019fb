"""Which rows a person should see first: likely wrong labels, then doubtful rows, with no near-duplicates."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lab.compiling.language import with_fitting_embedder
from nlt_dspy.lab.data.corrections import Corrections, content_key, message_mark
from nlt_dspy.lab.data.splits import label_matrix, unknown_matrix
from nlt_dspy.lab.fitting.reader import CachingReader
from nlt_dspy.lab.fitting.screen import Tick, fit_screen, small_talk_for
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.screen import screen_of

Reason = Literal["wrong", "doubtful", "fine"]

_MOST_SHOWN, _MOST_JUDGED, _CHUNK = 500, 3000, 64  # Bounds on time and memory.
_SUREST = 1e-6
# A label may be any of many tools by mistake, so each is unlikely. Fitted with `experiments.bench review --split dev`.
_STRAY_POWER = 0.75
# Set by hand.
_WRONG_ODDS, _DOUBTFUL_ODDS, _NEAR_DUPLICATE = 20.0, 0.3, 0.9
_MISREAD_MENTIONS = 0.05  # The screen sometimes takes a request for a mention, and then scores it near zero.


class _ScoredRow(NamedTuple):
    row: Row
    scores: np.ndarray
    relevance: np.ndarray  # The scores with no regard to mentions.


class ReviewRow(NamedTuple):
    row: Row
    scores: np.ndarray  # In the order of the task's tools.
    suggested: list[str]
    reason: Reason


class ReviewOrder(NamedTuple):
    candidates: list[ReviewRow]
    scored: int  # With very many rows, only a sample is scored.


def review_order(
    task: Task,
    rows: Sequence[Row],
    answered: Corrections,
    program: Program | None = None,
    tick: Tick = lambda _: None,
) -> ReviewOrder:
    """Rows that are already answered teach the screen, and are not shown again."""
    task = task.but(screen=(program or with_fitting_embedder(Program(task=task), rows, lambda _: None)).task.screen)
    reader = CachingReader(open_encoder(task.screen.embedder))
    found = _scored(task, rows, program, reader, len(answered), tick)  # Each sitting draws another sample.
    scored, scores, relevance = zip(*found, strict=True)
    labels, offered = label_matrix(scored, task.names), ~unknown_matrix(scored, task.names)
    odds = odds_of_mistake(np.maximum(scores, _MISREAD_MENTIONS * labels * relevance) * offered, labels)
    ranked = (
        _candidate(task, scored[index], scores[index], odds[index])
        for index in np.argsort(-odds, kind="stable")
        if scored[index] not in answered
    )
    return ReviewOrder(list(islice(_distinct(ranked, reader), _MOST_SHOWN)), len(scored))


def odds_of_mistake(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, how much better a missing tool, a stray one, or both explain its scores than its labels do."""
    scores = np.clip(scores.astype(float), _SUREST, 1 - _SUREST)
    needed = scores / (1 - scores)
    missing = (needed * ~labels).sum(axis=1)
    stray = (labels / needed).sum(axis=1) / labels.shape[1] ** _STRAY_POWER
    return missing + stray + missing * stray


def _scored(
    task: Task, rows: Sequence[Row], program: Program | None, reader: CachingReader, seed: int, tick: Tick
) -> list[_ScoredRow]:
    """No row is scored by a screen that learned from it, since that would only repeat its label."""
    unseen = _unseen_by(program, rows) if program else []
    judged = random.Random(seed).sample(unseen, _MOST_JUDGED) if len(unseen) > _MOST_JUDGED else unseen
    scored = list(_judged_by(program, task, judged, tick)) if program and judged else []
    if len(unseen) < len(rows):
        fitted = fit_screen(task, [*rows, *small_talk_for(task, rows)], seed, tick, reader)
        table, relevance = fitted.table.of_user, fitted.relevance.of_user
        taken = {row.id for row in judged}
        out_of_fold = map(_ScoredRow, table.rows, table.scores, relevance.scores)
        scored += [own for own in out_of_fold if own.row.id not in taken]
    return scored


def _unseen_by(program: Program, rows: Sequence[Row]) -> list[Row]:
    """A program that does not say what it learned from may have learned from any row."""
    learned = set(program.provenance.get("learned_from", "").split())
    return [row for row in rows if message_mark(row) not in learned] if program.screen and learned else []


def _judged_by(program: Program, task: Task, rows: Sequence[Row], tick: Tick) -> Iterator[_ScoredRow]:
    program = program.with_tools(task.tools, "--program")
    columns = [program.scored_task.names.index(program.scored_names[name]) for name in task.names]
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        judged = screen_of(program).judge([row.conversation for row in chunk])
        for row, (scores, relevance, _) in zip(chunk, judged, strict=True):
            yield _ScoredRow(row, scores[columns], relevance[columns])
        tick(start / len(rows))


def _candidate(task: Task, row: Row, scores: np.ndarray, odds: float) -> ReviewRow:
    count = max(int((scores >= 0.5).sum()), task.min_tools)
    likeliest = np.argsort(-scores)[:count][: task.max_tools]
    suggested = [task.names[index] for index in sorted(likeliest)]
    if odds >= _WRONG_ODDS and tuple(suggested) != row.tools:
        return ReviewRow(row, scores, suggested, "wrong")
    return ReviewRow(row, scores, suggested, "doubtful" if odds >= _DOUBTFUL_ODDS else "fine")


def _distinct(candidates: Iterable[ReviewRow], reader: CachingReader) -> Iterator[ReviewRow]:
    """Without those that have the labels of an earlier one, and nearly its words after nearly the same turn."""
    keys, kept = set[str](), defaultdict[tuple[str, ...], list[np.ndarray]](list)
    for candidate in candidates:
        row = candidate.row
        if (key := content_key(row)) in keys:
            continue
        keys.add(key)
        heard = row.conversation.heard
        texts = [heard.message, heard.history[-1].content if heard.history else heard.message]
        vectors = np.array([views.whole.vector for views in reader.look_at(list(map(Conversation, texts)))])
        cosines = np.array([(vectors * other).sum(axis=1).min() for other in kept[row.tools]])
        if not (reader.encoder.likeness(cosines) >= _NEAR_DUPLICATE).any():
            kept[row.tools].append(vectors)
            yield candidate
