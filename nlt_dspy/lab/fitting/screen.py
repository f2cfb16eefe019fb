"""Fitting the screen: the arrays that its features read, the model that joins them, and the dialogue's heads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.hearing import heard
from nlt_dspy.lab.data.scores import ScoreTable, micro_f1
from nlt_dspy.lab.data.splits import folds, label_matrix, sample, unknown_matrix
from nlt_dspy.lab.fitting.linear import (
    FoldRidge,
    fit_named,
    fit_pooled,
    pooled_weights,
    predict,
    solve_known,
    stacked,
    term_matrix,
)
from nlt_dspy.lab.fitting.mentions import fit_mentions
from nlt_dspy.lab.fitting.reader import CachingReader
from nlt_dspy.program.decision import sigmoid
from nlt_dspy.program.row import BUILT_IN, Row
from nlt_dspy.program.task import Task
from nlt_dspy.program.weights import PEAKS, DialogueWeights, MentionWeights, Packed, ScreenModel, ScreenWeights
from nlt_dspy.screen import features
from nlt_dspy.screen.dialogue import (
    Moment,
    answered_in,
    due_features,
    moment_of,
    multiplied,
    opening_features,
    which_features,
)
from nlt_dspy.screen.encoder import open_encoder, unit
from nlt_dspy.screen.features import Arrays, ToolIndex, Vocabulary
from nlt_dspy.screen.mentions import Mention, heeded, parts_of, tagger_for
from nlt_dspy.screen.model import DEFAULT_MODEL, fitted_scores, own_logits, weighted, with_lead, with_means
from nlt_dspy.screen.small_talk import CLOSERS, OFF_TOPIC
from nlt_dspy.screen.views import LONG_CHARS, Views

Tick = Callable[[float], None]

# Bounds on time, memory and the program's size.
_SCORED_ROWS, _SCORED_CELLS, _SCORED_CHARS = 3000, 600_000, 600_000  # Enough out-of-fold scores.
_MOST_ANCHORS, _ANCHOR_CELLS, _TERM_CELLS, _CHUNK = 1500, 2_000_000, 6_000_000, 64
_CURVE_ROWS = range(40, 600)  # Past this, fitting twice more would be felt.

# Set by hand on development rows.
_HEAD_RIDGE, _KERNEL_RIDGE, _FEWEST_POSITIVES = 1.0, 0.1, 8
_OWN_BIAS, _UNEVEN = 0.5, 0.2  # The spread of a tool's own bias, where row counts vary by this share of their mean.
_TRANSLATED = 1.5  # In logits: how much less like the rows a message is for being in another language.
_SEVERAL_TOOLS = 0.02  # With a smaller share of rows that need several tools, a lone sentence is mostly background.
_BACKGROUND, _NEVER = 2.0, 30.0  # Sentence penalties: for such rows, and for `max_tools: 1`.
_QUIET_SHARE, _QUIET_ROWS = 0.05, 30  # With fewer rows that need no tool, small talk is added.
_ON_TOPIC = 0.48  # The likeness to a tool or row at which a line of small talk is left out.
_FEWEST_OF_A_KIND, _DUE_RIDGE, _WHICH_RIDGE = 10, 3.0, 1.0
_ABOUT_A_TOOL = 0.5  # From this output of a tool's head, a turn is taken to be about that tool.
_MOSTLY_DIALOGUE = 0.75  # With this share of rows that have a history, the others teach whether a call is due too.


class FittedScreen(NamedTuple):
    weights: ScreenWeights
    table: ScoreTable  # Out of fold. With very many rows, only for some of them.
    relevance: ScoreTable  # The same with no regard to mentions, for narrowing and the shortlist.
    mentions: dict[str, Mention]  # By the row's id.
    doubtful: frozenset[str]  # The ids of the rows whose mention is left to the LM.


def small_talk_for(task: Task, rows: Sequence[Row]) -> list[Row]:
    """Rows that need no tool, for data that has almost none. Lines that resemble a tool or its rows are left out."""
    if task.min_tools or sum(not row.tools for row in rows) >= min(_QUIET_SHARE * len(rows), _QUIET_ROWS):
        return []
    encoder, lines = open_encoder(task.screen.embedder), [*CLOSERS, *OFF_TOPIC]
    known = [text for tool in task.tools for text in features.texts_about(tool)]
    known += [heard(row.message) for row in rows[:: max(1, len(rows) // 500)] if row.tools]
    nearest = encoder.likeness(encoder.embed(lines) @ encoder.embed(known).T).max(axis=1)
    return [
        Row(message=line, origin=BUILT_IN, place="built-in small talk")
        for line, near in zip(lines, nearest, strict=True)
        if near < _ON_TOPIC
    ]


def fit_screen(
    task: Task, rows: Sequence[Row], seed: int, tick: Tick = lambda _: None, reader: CachingReader | None = None
) -> FittedScreen:
    """`tick` is told the share of the work that is done. `reader` may be that of an earlier fit."""
    reader = reader or CachingReader(open_encoder(task.screen.embedder))
    encoder, truth = reader.encoder, label_matrix(rows, task.names)
    unknown = unknown_matrix(rows, task.names)
    fold, follows = folds(rows, 10 if len(rows) < 600 else 5, seed), _has_dialogues(rows)
    scored = _scored(rows, fold, len(task.tools), seed)
    conversations = [task.with_present_names(row.conversation.heard) for row in rows]
    asked = [Conversation(item.message) if follows else item for item in conversations]
    training = _Training(task, asked, truth, unknown, reader, set(scored), tick)
    # Alone, "yes please" says nothing of its tool, so it teaches only where there is little else.
    singles = np.array([not item.history for item in conversations])
    taught = singles if follows and truth[singles].sum() >= truth.sum() / 3 else np.ones(len(rows), bool)
    moments, answered = _moments(reader, task, conversations, training.vectors, set(scored)) if follows else ([], {})

    offered_in = {index: seen for index in scored if follows and (seen := answered.get(moments[index].texts[1]))}
    keys = {index: asked[index].message if follows else index for index in scored}
    measured, offers, splits = _measure_out_of_fold(training, fold, taught, keys, offered_in, reader, tick)
    tagger = tagger_for(encoder)

    catalog, teaching = training.catalog(taught), [index for index in scored if taught[index]] or scored
    catalog.by_tool["rows"] = truth[taught].sum(axis=0)
    whole = {name: np.array([measured[index][name][0] for index in teaching]) for name in measured[scored[0]]}
    model, catalog.by_tool["bias"] = _fit_model(whole, truth[teaching], unknown[teaching], catalog)
    if model.wordless and not encoder.knows_only_english:
        model = model.but(wordless=model.wordless | {"bias": model.wordless["bias"] + _TRANSLATED})
    several = (truth.sum(axis=1) > 1).mean() > _SEVERAL_TOOLS
    model = model.but(sentence_penalty=_NEVER if task.max_tools == 1 else 0.0 if several else _BACKGROUND)

    def joined(found: Arrays, seen: Views) -> np.ndarray:
        return fitted_scores(model, found, catalog, seen, catalog.vocabulary.coverage(seen.whole.text))

    scores = np.array([joined(measured[index], training.views[index]) for index in scored])
    alone, dialogue = ScoreTable([rows[index] for index in scored], task.names, scores), None
    if follows:
        offered = np.array([joined(*offers[i]) if i in offers else np.zeros(len(task.tools)) for i in scored])
        dialogue, scores = _fit_dialogue(moments, truth, unknown, fold, scored, alone, offered) or (None, scores)
    relevance, mentions = ScoreTable(alone.rows, task.names, scores), {}
    for place, index in enumerate(scored):
        if tagger and index in splits:
            split, halves = splits[index]
            row, by_part = rows[index], [joined(*own) for own in halves]
            mentions[row.id] = tagger.weigh(split, task.tools, alone.scores[place], by_part, bool(row.history))
    heeding = fit_mentions(task, relevance, mentions)
    unsaved = {"rows", *training.terms}  # The terms are worked out again from the tools.
    weights = ScreenWeights(
        embedder=task.screen.embedder,
        fingerprint=encoder.fingerprint,
        tools=tuple(task.names),
        rows=tuple(catalog.by_tool["rows"].tolist()),
        model=model,
        vocabulary="\n".join(catalog.vocabulary.terms),
        idf=Packed.of(catalog.vocabulary.idf),
        by_tool={name: Packed.of(array) for name, array in catalog.by_tool.items() if name not in unsaved},
        shared={name: Packed.of(array) for name, array in catalog.shared.items()},
        dialogue=dialogue,
        mentions=heeding if tagger else None,
    )
    return heeding_mentions(weights, relevance, mentions)


def _measure_out_of_fold(
    training: "_Training",
    fold: np.ndarray,
    taught: np.ndarray,
    keys: Mapping[int, str | int],
    offered_in: Mapping[int, Views],
    reader: CachingReader,
    tick: Tick,
) -> tuple[dict[int, Arrays], dict[int, tuple[Arrays, Views]], dict[int, Any]]:
    """By row: the features of its message, of the offer that it answers, and of its parts if it has a mention.

    Rows with the same key are measured once, since a log's message comes again after each result.
    """

    def look(text: str) -> Views:
        return reader.look_at([Conversation(text)])[0]

    measured, offers, splits, tagger = dict[int, Arrays](), {}, dict[int, Any](), tagger_for(reader.encoder)
    for part in np.unique(fold[list(keys)]):
        catalog = training.catalog((fold != part) & taught)
        first: dict[str | int, int] = {}
        for index in (index for index in keys if fold[index] == part):
            if seen := offered_in.get(index):
                offers[index] = features.measure(seen.all, catalog), seen
            if (same := first.setdefault(keys[index], index)) != index:
                measured[index] = measured[same]
                splits |= {index: splits[same]} if same in splits else {}
                continue
            measured[index] = features.measure(training.views[index].all, catalog)
            if split := tagger and tagger.split(training.views[index].whole, look):
                parts = map(look, parts_of(split))
                splits[index] = split, [(features.measure(own.all, catalog), own) for own in parts]
        tick(0.8 + 0.2 * len(measured) / len(keys))
    return measured, offers, splits


def heeding_mentions(weights: ScreenWeights, relevance: ScoreTable, mentions: dict[str, Mention]) -> FittedScreen:
    rows, names, heeding = relevance.rows, relevance.names, weights.mentions or MentionWeights()
    pairs = zip(rows, relevance.scores, strict=True)
    judged = [heeded(scores, mentions.get(row.id), heeding, names) for row, scores in pairs]
    doubtful = frozenset(row.id for row, own in zip(rows, judged, strict=True) if own.doubtful)
    table = ScoreTable(rows, names, np.array([own.scores for own in judged]))
    return FittedScreen(weights, table, relevance, mentions, doubtful)


def learning_curve(task: Task, screen: FittedScreen, seed: int, reader: CachingReader) -> tuple[tuple[int, float], ...]:
    """Out-of-fold micro F1 with a quarter, half and all of the rows."""
    rows = screen.table.of_user.rows
    if len(rows) not in _CURVE_ROWS:
        return ()
    built_in = [row for row in screen.table.rows if row.origin == BUILT_IN]
    samples = [sample(rows, len(rows) // part, seed) + built_in for part in (4, 2)]
    fits = [*(fit_screen(task, some, seed, reader=reader) for some in samples), screen]
    tables = [fit.table.of_user for fit in fits]
    return tuple((len(table.rows), micro_f1(table.judged >= 0.5, table.truth)) for table in tables)


class _Training:
    """Inputs and labels of the rows, followed by those of the tools' own texts, which every fold learns from."""

    def __init__(
        self,
        task: Task,
        asked: list[Conversation],
        truth: np.ndarray,
        unknown: np.ndarray,
        reader: CachingReader,
        scored: set[int],
        tick: Tick,
    ) -> None:
        encoder = reader.encoder
        about = [(text, index) for index, tool in enumerate(task.tools) for text in features.texts_about(tool)]
        everything = [*asked, *(Conversation(text) for text, _ in about)]
        self._truth = np.vstack([truth, np.eye(len(task.tools), dtype=bool)[[index for _, index in about]]])
        self._unknown = np.vstack([unknown, np.zeros((len(about), len(task.tools)), bool)])
        dense, self.views = np.zeros((len(everything), encoder.width + PEAKS), np.float32), dict[int, Views]()
        for start in range(0, len(everything), _CHUNK):
            for index, seen in enumerate(reader.look_at(everything[start : start + _CHUNK]), start):
                dense[index] = np.concatenate([seen.whole.vector, features.peaks(seen.whole)])
                self.views |= {index: seen} if index in scored else {}
            tick(0.8 * start / len(everything))
        self.vectors, self._baseline = dense[:, :-PEAKS], encoder.baseline
        self._centre = dense[:, -PEAKS:].mean(axis=0).astype(np.float16).astype(np.float32)
        dense[:, -PEAKS:] = unit(dense[:, -PEAKS:] - self._centre)
        # The program grows with terms times tools, and the fit with the square of the rows or else of the terms.
        size = max(1000, min(12_000 if len(everything) < 6000 else 2500, _TERM_CELLS // len(task.tools)))
        texts = [item.message for item in everything]
        sampled = texts[: len(asked) : 1 + sum(map(len, texts)) // 2_000_000]
        self._vocabulary = Vocabulary.of([*texts[len(asked) :], *sampled], size)
        self._about = features.vectors_about(encoder, task.tools)
        self.terms = features.terms_about(self._vocabulary, task.tools)
        self._ridge = FoldRidge(dense, term_matrix(self._vocabulary, texts), self._truth, _HEAD_RIDGE, self._unknown)
        self._anchors = _anchors(self._truth, min(_MOST_ANCHORS, _ANCHOR_CELLS // len(task.tools)))

    def catalog(self, included: np.ndarray) -> ToolIndex:
        """The arrays that the features read, learned from the rows that the mask marks."""
        included = np.concatenate([included, np.ones(len(self._truth) - len(included), bool)])
        head, kept = np.asfortranarray(self._ridge.heads(included).T), self._anchors[included[self._anchors]]
        anchors = self.vectors[kept]
        gram = features.kernel(anchors @ anchors.T, self._baseline) + _KERNEL_RIDGE * np.eye(len(kept), dtype="f4")
        solved = solve_known(gram, self._truth[kept], self._unknown[kept])
        learned = {"head": head, "keyword": unit(head[:, : anchors.shape[1]]), "kernel_weights": solved.T}
        shared = {"peak_centre": self._centre, "anchors": anchors}
        return ToolIndex(self._vocabulary, self._about | self.terms | learned, shared, self._baseline)


def _fit_model(
    measured: Arrays, truth: np.ndarray, unknown: np.ndarray, catalog: ToolIndex
) -> tuple[ScreenModel, np.ndarray]:
    """The model, and each tool's own bias."""
    counts = catalog.by_tool["rows"]
    # A tool without rows is never right in these rows, which says nothing about its features.
    known = np.where((counts > 0) & ~unknown, 1, np.nan)

    def inputs(chosen: Sequence[features.Feature]) -> Arrays:
        own = {feature.__name__: measured[feature.__name__] for feature in chosen}
        return {name: values * known for name, values in with_means(own).items()}

    # Where tools have about as many rows each, a bias of their own would only fit noise.
    every, uneven = inputs(features.FEATURES), counts.std() > _UNEVEN * counts.mean()
    fitted = fit_pooled(stacked(every), truth, own_bias=_OWN_BIAS * uneven)
    prior, wordless = (fit_named(inputs(chosen), truth) for chosen in (features.WITHOUT_ROWS, features.WITHOUT_WORDS))
    if not prior or fitted is None or truth.sum() < _FEWEST_POSITIVES:
        return DEFAULT_MODEL, np.zeros(len(counts))
    model = ScreenModel(prior=prior, fitted=pooled_weights(every, fitted), wordless=wordless)
    bias = fitted.bias[:-1] - fitted.bias[-1]
    logits = own_logits(model, measured, catalog._replace(by_tool={"rows": counts, "bias": bias}))
    rivalry = fit_named({name: values * known for name, values in with_lead(logits).items()}, truth)
    return model.but(rivalry=rivalry or model.rivalry), bias


def _has_dialogues(rows: Sequence[Row]) -> bool:
    """Whether enough rows with a history need a tool, and enough need none."""
    due = [bool(row.tools) for row in rows if row.history and row.conversation.heard.history]
    return min(sum(due), len(due) - sum(due)) >= _FEWEST_OF_A_KIND


def _fit_dialogue(
    moments: Sequence[Moment],
    truth: np.ndarray,
    unknown: np.ndarray,
    fold: np.ndarray,
    scored: list[int],
    alone: ScoreTable,
    offered: np.ndarray,
) -> tuple[DialogueWeights, np.ndarray] | None:
    """The weights, and out-of-fold scores for the `scored` rows. `alone` and `offered` are the screen's, for those."""
    due, texts = np.asarray(truth.any(axis=1)), [moment.texts for moment in moments]
    size = 3000 if len(texts) < 4000 else 800  # The fit grows with the square of the rows, or else of the terms.
    vocabulary = Vocabulary.of((text for pair in texts for text in pair), size, pieces=False)
    lexical = sparse.hstack([term_matrix(vocabulary, own) for own in zip(*texts, strict=True)], format="csr")
    is_due = FoldRidge(np.array([moment.due for moment in moments]), lexical, due[:, None], _DUE_RIDGE)
    # Single messages would teach that naming an action calls for it, which "no, don't cancel" does not.
    taught = np.array([not moment.opening for moment in moments])
    taught |= taught.mean() > _MOSTLY_DIALOGUE
    features = np.array([moment.which for moment in moments])
    which = FoldRidge(features[due], None, truth[due], _WHICH_RIDGE, unknown[due])
    final_heads = which.heads(due[due])
    # A turn with no call shows that none was due only if the tool that it is about was offered.
    telling = due | ~(unknown & (predict(final_heads, features) >= _ABOUT_A_TOOL)).any(axis=1)
    taught &= telling
    heads = np.zeros(truth.shape, np.float32)
    for part in np.unique(fold[scored]):
        heads[fold == part] = predict(which.heads(fold[due] != part), features[fold == part])

    seen, labels = [moments[index] for index in scored], truth[scored]
    given, opening = (alone.scores, offered, seen), np.array([moment.opening for moment in seen])
    of_due = due_features(is_due.out_of_fold(fold, taught)[scored], *given)
    of_which = which_features(heads[scored], *given)
    # Opening messages have a model of their own, so these two are fitted where the history counts.
    due_model = fit_named(of_due, due[scored, None], ~opening & telling[scored])
    which_model = fit_named(of_which, labels, ~opening & due[scored], alone.unknown)
    if not due_model or not which_model:
        return None
    scores = multiplied(of_due, of_which, due_model, which_model)
    of_opening, enough = opening_features(scores, alone.scores), labels[opening].sum() >= _FEWEST_OF_A_KIND
    opening_model = (fit_named(of_opening, labels, opening, alone.unknown) if enough else {}) or {"dialogue": 1.0}
    scores[opening] = sigmoid(weighted(opening_model, of_opening))[opening]
    arrays = {"idf": vocabulary.idf, "due": is_due.heads(taught)[:, 0], "which": final_heads.T}
    models = {"due_model": due_model, "which_model": which_model, "opening_model": opening_model}
    packed = {name: Packed.of(array) for name, array in arrays.items()}
    return DialogueWeights.model_validate({"vocabulary": "\n".join(vocabulary.terms), **packed, **models}), scores


def _moments(
    reader: CachingReader, task: Task, rows: Sequence[Conversation], vectors: np.ndarray, scored: set[int]
) -> tuple[list[Moment], dict[str, Views]]:
    """Each row's moment, and the views of what the scored rows answer. No text is embedded twice."""
    known, views = {row.message: vectors[index] for index, row in enumerate(rows)}, dict[str, Views]()
    said = [answered_in(row) for row in rows]
    texts, wanted = sorted(set(said) - {""}, key=lambda text: (len(text), text)), {said[i] for i in scored}
    for start in range(0, len(texts), _CHUNK):
        chunk = texts[start : start + _CHUNK]
        for text, seen in zip(chunk, reader.look_at(list(map(Conversation, chunk))), strict=True):
            known[text] = seen.whole.vector
            views |= {text: seen} if text in wanted else {}

    def embedded(text: str) -> np.ndarray:
        if text not in known:
            known[text] = reader.look_at([Conversation(text)])[0].whole.vector
        return known[text]

    return [moment_of(reader.encoder, row, vectors[i], task.names, embedded) for i, row in enumerate(rows)], views


def _scored(rows: Sequence[Row], fold: np.ndarray, tools: int, seed: int) -> list[int]:
    """The rows that get out-of-fold scores. Each token of theirs is kept in memory until then."""
    length = np.mean([min(len(heard(row.message)), LONG_CHARS) for row in rows])
    enough = int(min(_SCORED_ROWS, _SCORED_CELLS / tools, max(_SCORED_CHARS / length, 200)))
    parts = np.flatnonzero(fold <= np.searchsorted(np.cumsum(np.bincount(fold)), enough))
    return sorted(np.random.default_rng(seed).permutation(parts)[:enough].tolist())


def _anchors(truth: np.ndarray, most: int) -> np.ndarray:
    """A sample in which rare tools keep more of their rows."""
    labels = np.column_stack([truth, ~truth.any(axis=1)])
    rarity = (labels / np.sqrt(np.maximum(labels.sum(axis=0), 1), dtype=np.float32)).max(axis=1).astype(float)
    return np.sort(np.random.default_rng(0).choice(len(truth), min(most, len(truth)), False, rarity / rarity.sum()))
