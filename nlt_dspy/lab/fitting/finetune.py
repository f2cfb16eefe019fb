"""`finetune`: tuning the embedder on most rows, and on the others joining it to the screen and testing it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nlt_dspy.lab.data.scores import ScoreTable
from nlt_dspy.lab.data.splits import apart_from, folds, label_matrix, split, unknown_matrix
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.fitting.linear import fit_named
from nlt_dspy.lab.fitting.screen import FittedScreen, with_stances
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.row import Row
from nlt_dspy.program.scored import named_as_in
from nlt_dspy.program.task import Task
from nlt_dspy.program.weights import TunedNetwork, TunedWeights
from nlt_dspy.screen.model import weighted
from nlt_dspy.screen.tuned import TunedEmbedder, tuned_features, tuned_scores

_HELD_SHARE, _HELD_SHARE_WITH_DEMANDS = 1 / 5, 1 / 3  # A demand's bound needs many rows of one tool.
_FEWEST_HELD, _FOLDS = 40, 5
_PROMISING_ROWS = 500
_SCORING_COST = 0.5  # Of a row, beside training on it.


class Finetuned(NamedTuple):
    network: TunedNetwork
    taught: list[Row]
    task: Task


class TuningAttempt(NamedTuple):
    screen: FittedScreen  # The given one, unless the tuned embedder won.
    kept: Finetuned | None
    note: str
    capped: bool = False


def is_promising(rows: Sequence[Row]) -> bool:
    """On single messages, tuning has gained under a point."""
    return sum(bool(row.history) for row in rows) >= _PROMISING_ROWS


def finetune(
    task: Task,
    screen: FittedScreen,
    rows: Sequence[Row],
    seed: int,
    seconds: Callable[[], float],
    tick: Callable[[float], None],
) -> TuningAttempt:
    """`screen` was fitted on `rows`. `seconds` gives the time that is left."""
    share = _HELD_SHARE_WITH_DEMANDS if task.demands else _HELD_SHARE
    held = split(screen.table.rows, min(max(round(share * len(rows)), _FEWEST_HELD), len(rows) // 2), seed)[0]
    taught = apart_from(rows, held)
    if min(len(screen.table.take(held).of_user.rows), len(taught)) < _FEWEST_HELD // 2:
        note = f"The embedder was not tuned: that takes about {2 * _FEWEST_HELD} rows, in groups that can be split."
        return TuningAttempt(screen, None, note)
    if seconds() <= 0:
        return TuningAttempt(screen, None, "The embedder was not tuned: --max-time left no room for it.", True)

    from nlt_dspy.lab.fitting.network import Trainer  # PyTorch is optional.

    def for_training(row_seconds: float) -> float:
        return seconds() - _SCORING_COST * row_seconds * len(held)

    conversations = [named_as_in(task, row.conversation.heard) for row in taught]
    truth, unknown = label_matrix(taught, task.names), unknown_matrix(taught, task.names)
    network, done = Trainer(task.screen.embedder).train(conversations, truth, seed, for_training, tick, unknown)
    if not done:
        return TuningAttempt(screen, None, "The embedder was not tuned: --max-time left no room for it.", True)
    tuned = Finetuned(network, taught, task)
    joined = with_tuned(screen, tuned, seed)
    won, figures = _compared(joined.table.of_user, screen.table.of_user)
    stopped = f" --max-time stopped its training at {done:.0%}." if done < 1 else ""
    if won:
        note = f"Kept: the tuned embedder. It beat the untuned one in a paired test ({figures}).{stopped}"
        return TuningAttempt(joined, tuned, note, done < 1)
    note = f"The tuned embedder did not win by more than chance ({figures}), so it is left out.{stopped}"
    return TuningAttempt(screen, None, note, done < 1)


def with_tuned(screen: FittedScreen, tuned: Finetuned, seed: int) -> FittedScreen:
    """Its table has only the rows that the embedder was not tuned on, so that thresholds come from those."""
    weights, table = screen.weights, screen.relevance.take(apart_from(screen.table.rows, tuned.taught))
    embedder = TunedEmbedder(weights.embedder, weights.usage, tuned.network)
    logits = embedder.logits([named_as_in(tuned.task, row.conversation.heard) for row in table.rows])
    known = np.where(np.array(tuned.network.rows) > 0, 1, np.nan)
    features = {name: values * known for name, values in tuned_features(logits, table.scores).items()}

    def fitted(rows: np.ndarray | None) -> TunedWeights:
        model = fit_named(features, table.truth, rows, table.unknown) or {"screen": 1.0}
        return TunedWeights(network=tuned.network, model=model)

    scores, fold = table.scores.copy(), folds(table.rows, _FOLDS, seed)
    for part in np.unique(fold):
        scores[fold == part] = tuned_scores(fitted(fold != part), logits, table.scores)[fold == part]
    return with_stances(weights.but(tuned=fitted(None)), ScoreTable(table.rows, table.names, scores), screen.stances)


def _compared(ours: ScoreTable, theirs: ScoreTable) -> tuple[bool, str]:
    """By squared error. Joining also calibrates, so the other side is given the same."""
    before = theirs.take(ours.rows).scores
    alone = {"screen": logit(before)}
    before = sigmoid(weighted(fit_named(alone, ours.truth, unknown=ours.unknown) or {"screen": 1.0}, alone))
    old, new = map(ours.squared_errors, (before, ours.scores))
    won = wins([{row.id: gain for row, gain in zip(ours.rows, (old - new).tolist(), strict=True)}], ours.rows)[0]
    return won, f"squared error {old.mean():.3f} -> {new.mean():.3f} on {len(ours.rows)} held-out rows"
