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
from nlt_dspy.lab.data.splits import label_matrix, sample, unknown_matrix
from nlt_dspy.lab.fitting.reader import CachingReader
from nlt_dspy.lab.fitting.screen import Tick, fit_screen, small_talk_for
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import Task
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.screen import screen_of

Reason = Literal["wrong", "doubtful", "fine"]

_MOST_SHOWN = 500  # More than a person answers in one sitting.
_MOST_JUDGED = 3000  # It bounds the wait before the page opens.
_CHUNK = 64  # Rows between two steps of the progress bar.
_SUREST = 1e-6
_UNHEARD = 0.05  # The share of requests that the screen misreads wholly, as when it hears a refusal in one.
# A label may be any of many tools by mistake, so each is unlikely. Fitted with `experiments.bench review --split dev`.
_STRAY_POWER = 0.75
_DOUBTFUL_ODDS = 0.3  # Set by hand, as is the next.
_NEAR_DUPLICATE = 0.9
_SUGGESTED_FROM = 0.5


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
    earlier: Sequence[Row] = (),
) -> ReviewOrder:
    """Rows that are already answered teach the screen, as do the `earlier` ones. Neither kind is shown."""
    seed = len(answered)  # Each sitting draws another sample.
    # With many rows only a sample is scored, and earlier rows must not crowd out those under review.
    known = [*rows, *sample(earlier, _MOST_JUDGED // 2 - len(rows), seed)]
    task = task.but(screen=(program or with_fitting_embedder(Program(task=task), known, lambda _: None)).task.screen)
    reader = CachingReader(open_encoder(task.screen.embedder))
    # A program that does not say what it learned from may have learned from any row.
    learned = set(program.provenance.get("learned_from", "").split()) if program and program.screen else set()
    unseen = [row for row in rows if learned and message_mark(row) not in learned]
    found = list(_judged_by(program, task, unseen, seed, tick)) if program and unseen else []
    if len(unseen) < len(rows):
        # No row is scored by a screen that learned from it, since that would only repeat its label.
        table = fit_screen(task, [*known, *small_talk_for(task, known, reader)], seed, tick, reader).table.of_user
        judged = {row.id for row, _ in found}
        found += [(row, scores) for row, scores in zip(table.rows, table.scores, strict=True) if row.id not in judged]
    asked = {(row.id, row.tools) for row in rows}
    ranked = [shown for shown in ranked_rows(task, found) if (shown.row.id, shown.row.tools) in asked]
    unanswered = (candidate for candidate in ranked if candidate.row not in answered)
    return ReviewOrder(list(islice(_distinct(unanswered, reader), _MOST_SHOWN)), len(ranked))


def ranked_rows(task: Task, scored: Sequence[tuple[Row, np.ndarray]]) -> list[ReviewRow]:
    """Rows whose labels are likely wrong, and then the others by the odds of a mistake."""
    rows = [row for row, _ in scored]
    labels = label_matrix(rows, task.names)
    scores = np.array([scores for _, scores in scored]) * ~unknown_matrix(rows, task.names)
    odds, is_wrong = odds_of_mistake(scores, labels), _is_contradicted(scores, labels)
    ranked = []
    for index in np.lexsort((-odds, ~is_wrong)):
        reason: Reason = "wrong" if is_wrong[index] else "doubtful" if odds[index] >= _DOUBTFUL_ODDS else "fine"
        row, shown = scored[index]
        ranked.append(ReviewRow(row, shown, _suggested(task, shown), reason))
    return ranked


def _is_contradicted(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether the screen backs none of a row's labels, and is as sure of another tool as it usually is when right.

    Low scores alone are no evidence, since any unusual wording gets them. Nor is a second tool beside the label.
    """
    backed = labels & (scores >= _SUGGESTED_FROM)
    usual = np.median(scores[backed]) if backed.any() else _SUGGESTED_FROM
    return ~backed.any(axis=1) & ((scores * ~labels).max(axis=1) >= usual)


def odds_of_mistake(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, how much better a missing tool, a stray one, or both explain its scores than its labels do."""
    scores = np.clip(scores.astype(float), np.where(labels, _UNHEARD / labels.shape[1], _SUREST), 1 - _SUREST)
    needed = scores / (1 - scores)
    missing = (needed * ~labels).sum(axis=1)
    stray = (labels / needed).sum(axis=1) / labels.shape[1] ** _STRAY_POWER
    return missing + stray + missing * stray


def _judged_by(
    program: Program, task: Task, rows: list[Row], seed: int, tick: Tick
) -> Iterator[tuple[Row, np.ndarray]]:
    rows = random.Random(seed).sample(rows, _MOST_JUDGED) if len(rows) > _MOST_JUDGED else rows
    program = program.with_tools(task.tools, "--program")
    columns = program.scored.places
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        judged = screen_of(program).judge([row.conversation for row in chunk])
        yield from ((row, screened.scores[columns]) for row, screened in zip(chunk, judged, strict=True))
        tick(start / len(rows))


def _suggested(task: Task, scores: np.ndarray) -> list[str]:
    count = max(int((scores >= _SUGGESTED_FROM).sum()), task.min_tools)
    return [task.names[index] for index in sorted(np.argsort(-scores)[:count][: task.max_tools])]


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
