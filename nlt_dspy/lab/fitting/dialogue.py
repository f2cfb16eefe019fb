"""Fitting the heads that follow a team's dialogues: whether a call is due, and which it would be."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from nlt_dspy.lab.fitting.linear import FoldRidge, fit_named, predict, term_matrix
from nlt_dspy.program.decision import sigmoid
from nlt_dspy.program.row import Row
from nlt_dspy.program.weights import DialogueWeights, Packed
from nlt_dspy.screen.dialogue import DialogueInputs, dialogue_features, multiplied, opening_features, with_products
from nlt_dspy.screen.features import Vocabulary
from nlt_dspy.screen.model import weighted

# Set by hand on development rows.
_FEWEST_OF_A_KIND, _DUE_RIDGE, _WHICH_RIDGE, _AXES = 10, 3.0, 1.0, 48
_ABOUT_A_TOOL = 0.5  # From this output of a tool's head, a turn is taken to be about that tool.
_TERM_CELLS = 500_000  # A bound on the program's size.


def has_dialogues(rows: Sequence[Row]) -> bool:
    """Whether enough rows with a history need a tool, and enough need none."""
    due = [bool(row.tools) for row in rows if row.history and row.conversation.heard.history]
    return min(sum(due), len(due) - sum(due)) >= _FEWEST_OF_A_KIND


def fit_dialogue(
    by_row: Sequence[DialogueInputs],
    truth: np.ndarray,
    unknown: np.ndarray,
    fold: np.ndarray,
    scored: list[int],
    alone: np.ndarray,
) -> tuple[DialogueWeights, np.ndarray] | None:
    """The weights, and out-of-fold scores for the `scored` rows. `alone` has the screen's own for those."""
    due, texts = np.asarray(truth.any(axis=1)), [inputs.texts for inputs in by_row]
    size = 3000 if len(texts) < 4000 else 800  # The fit grows with the square of the rows, or else of the terms.
    size = min(size, _TERM_CELLS // truth.shape[1])
    vocabulary = Vocabulary.of((text for pair in texts for text in pair), size, pieces=False)
    lexical = sparse.hstack([term_matrix(vocabulary, side) for side in zip(*texts, strict=True)], format="csr")
    dense = np.array([inputs.dense for inputs in by_row])
    axes = _main_axes(dense[scored])
    dense = with_products(dense, axes.array)
    is_due = FoldRidge(dense, lexical, due[:, None], _DUE_RIDGE)
    which = FoldRidge(dense[due], lexical[due], truth[due], _WHICH_RIDGE, unknown[due])
    final_heads = which.heads(due[due])
    # A turn with no call shows that none was due only if the tool that it is about was offered.
    telling = due | ~(unknown & (predict(final_heads, dense, lexical) >= _ABOUT_A_TOOL)).any(axis=1)
    heads = np.zeros(truth.shape, np.float32)
    for part in np.unique(fold[scored]):
        heads[fold == part] = predict(which.heads(fold[due] != part), dense[fold == part], lexical[fold == part])
    heads = np.hstack([is_due.out_of_fold(fold, telling), heads])

    seen, labels = [by_row[index] for index in scored], truth[scored]
    unknown, opening = unknown[scored], np.array([inputs.opening for inputs in seen])
    of_due, of_which = dialogue_features(heads[scored], alone, seen)
    # Opening messages count too, or a plain request would seem due only after the assistant has asked something.
    due_model = fit_named(of_due, due[scored, None], telling[scored])
    which_model = fit_named(of_which, labels, due[scored], unknown)
    if not due_model or not which_model:
        return None
    scores = multiplied(of_due, of_which, due_model, which_model)
    of_opening, enough = opening_features(scores, alone), labels[opening].sum() >= _FEWEST_OF_A_KIND
    opening_model = (fit_named(of_opening, labels, opening, unknown) if enough else {}) or {"dialogue": 1.0}
    scores[opening] = sigmoid(weighted(opening_model, of_opening))[opening]
    arrays = {"idf": vocabulary.idf, "heads": np.hstack([is_due.heads(telling), final_heads]).T}
    models = {"due_model": due_model, "which_model": which_model, "opening_model": opening_model}
    packed = {name: Packed.of(array) for name, array in arrays.items()} | {"axes": axes}
    return DialogueWeights.model_validate({"vocabulary": "\n".join(vocabulary.terms), **packed, **models}), scores


def _main_axes(dense: np.ndarray) -> Packed:
    """The principal components, with a last column that centres them."""
    centre = dense.mean(axis=0)
    axes = randomized_svd(dense - centre, min(_AXES, len(dense)), random_state=0)[2]
    return Packed.of(np.column_stack([axes, -axes @ centre]))
