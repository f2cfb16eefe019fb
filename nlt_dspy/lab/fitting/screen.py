"""Fitting the screen: the arrays that its features read, and the model that joins them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.hearing import heard
from nlt_dspy.encoder.heads import STANCES, with_examples
from nlt_dspy.encoder.reading import each, unit
from nlt_dspy.lab.data.scores import ScoreTable, micro_f1
from nlt_dspy.lab.data.splits import folds, label_matrix, sample, unknown_matrix
from nlt_dspy.lab.fitting.dialogue import fit_dialogue, has_dialogues
from nlt_dspy.lab.fitting.linear import (
    FoldRidge,
    fit_named,
    fit_pooled,
    pooled_weights,
    solve_known,
    stacked,
    term_matrix,
)
from nlt_dspy.lab.fitting.reader import CachingReader
from nlt_dspy.program.row import BUILT_IN, Row
from nlt_dspy.program.scored import named_as_in
from nlt_dspy.program.task import Task
from nlt_dspy.program.weights import PEAKS, Packed, ScreenModel, ScreenWeights
from nlt_dspy.screen import features
from nlt_dspy.screen.dialogue import DialogueInputs, dialogue_inputs
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.features import Arrays, ToolIndex, Vocabulary
from nlt_dspy.screen.model import Evidence, evidence_of, own_logits, spoken_of, wanted, weighted, with_lead, with_means
from nlt_dspy.screen.screen import Screened
from nlt_dspy.screen.small_talk import CLOSERS, OFF_TOPIC
from nlt_dspy.screen.views import LONG_CHARS, Seen

Tick = Callable[[float], None]

# Bounds on time, memory and the program's size.
_SCORED_ROWS, _SCORED_CELLS, _SCORED_CHARS = 3000, 600_000, 600_000  # Enough out-of-fold scores.
_MOST_ANCHORS, _ANCHOR_CELLS, _TERM_CELLS, _CHUNK = 1500, 2_000_000, 6_000_000, 64
_CURVE_ROWS, _CURVE_TOOLS = range(40, 600), 300  # Past these, fitting twice more would be felt.

# Set by hand on development rows.
_HEAD_RIDGE, _KERNEL_RIDGE, _FEWEST_POSITIVES = 1.0, 0.1, 8
_OWN_BIAS, _UNEVEN = 0.5, 0.2  # The spread of a tool's own bias, where row counts vary by this share of their mean.
_TRANSLATED = 1.5  # In logits: how much less like the rows a message is for being in another language.
_SEVERAL_TOOLS = 0.02  # With a smaller share of rows that need several tools, a lone sentence is mostly background.
_BACKGROUND, _NEVER = 2.0, 30.0  # Sentence penalties: for such rows, and for `max_tools: 1`.
_QUIET_SHARE, _QUIET_ROWS = 0.05, 30  # With fewer rows that need no tool, small talk is added.
_ON_TOPIC = 0.48  # The likeness to a tool or row at which a line of small talk is left out.
# Rows get half of the trust if they gain this much log-likelihood over the encoder alone. Where each needs one tool,
# they were mostly written as easy examples, and what they gain does not carry over to harder messages.
_HALF_TRUST, _HALF_TRUST_ONE_TOOL_EACH = 4.0, 50.0
_JOINED_SHARE, _MOST_JOINED, _JOINS = 0.2, 150, (" and ", ". ", ", also ")
_USUAL_MENTIONS, _HARMED = 0.03, 0.5  # The share of messages taken to hold a stance that the rows do not show.


class FittedScreen(NamedTuple):
    weights: ScreenWeights
    table: ScoreTable  # Out of fold. With very many rows, only for some of them.
    relevance: ScoreTable  # The same with no regard to mentions, for narrowing and the shortlist.
    stances: dict[str, np.ndarray]  # The encoder's, by the row's id.
    doubtful: frozenset[str]  # The ids of the rows whose mention is left to the language model.


def small_talk_for(task: Task, rows: Sequence[Row], reader: CachingReader) -> list[Row]:
    """Rows that need no tool, for data that has almost none. Lines that resemble a tool or its rows are left out."""
    if task.min_tools or sum(not row.tools for row in rows) >= min(_QUIET_SHARE * len(rows), _QUIET_ROWS):
        return []
    lines = [*CLOSERS, *OFF_TOPIC]
    known = [text for tool in task.tools for text in features.texts_about(tool)]
    known += [heard(row.message) for row in rows[:: max(1, len(rows) // 500)] if row.tools]
    nearest = reader.encoder.likeness(reader.embed(lines) @ reader.embed(known).T).max(axis=1)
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
    fold, follows = folds(rows, 10 if len(rows) < 600 else 5, seed), has_dialogues(rows)
    scored, given = _scored(rows, fold, len(task.tools), seed), len(rows)
    several = np.mean([len(row.tools) > 1 for row in rows]) > _SEVERAL_TOOLS
    can_join = reader.encoder.knows_only_english and task.max_tools != 1  # The joining words are English.
    if can_join and not (several or follows) and (joined := _joined(rows, fold, scored, seed)):
        rows, fold = [*rows, *joined.values()], np.append(fold, fold[list(joined)])
        scored += range(given, len(rows))
    truth, unknown = label_matrix(rows, task.names), unknown_matrix(rows, task.names)
    conversations = [named_as_in(task, row.conversation.heard) for row in rows]
    training = _Training(task, conversations, truth, unknown, reader, set(scored), tick)
    # Alone, "yes please" says nothing of its tool, so it teaches only where there is little else.
    singles = np.array([not item.history for item in conversations])
    taught = singles if follows and truth[singles].sum() >= truth.sum() / 3 else training.leans < 0.5
    teaching = [place for place, index in enumerate(scored) if taught[index]] or list(range(len(scored)))
    taught[given:] = False  # The parts of a joined row have taught already.

    evidence = training.out_of_fold(fold, taught, scored, tick)
    catalog = training.catalog(taught)
    catalog.by_tool.update(rows=truth[taught].sum(axis=0), fitted=np.ones(len(task.tools)))
    whole = {name: np.array([evidence[place].features[name][0] for place in teaching]) for name in evidence[0].features}
    if not reader.encoder.knows_only_english:
        del whole["encoder"]  # Its weight would be wrong for a message in another language.
    half_trust = _HALF_TRUST if several else _HALF_TRUST_ONE_TOOL_EACH
    labels = truth[scored][teaching], unknown[scored][teaching]
    model, catalog.by_tool["bias"] = _fit_model(whole, *labels, catalog, half_trust)
    if model.wordless and not reader.encoder.knows_only_english:
        model = model.but(wordless=model.wordless | {"bias": model.wordless["bias"] + _TRANSLATED})
    model = model.but(sentence_penalty=_NEVER if task.max_tools == 1 else 0.0 if several else _BACKGROUND)

    scores = np.array([spoken_of(model, found, catalog) for found in evidence], float)
    dialogue = None
    if follows:
        by_row = training.dialogue_inputs(conversations, dict(zip(scored, evidence, strict=True)), catalog)
        dialogue, scores = fit_dialogue(by_row, truth, unknown, fold, scored, scores) or (None, scores)
    unsaved = {"rows", "fitted", *training.terms}  # The terms are worked out again from the tools.
    weights = ScreenWeights(
        embedder=task.screen.embedder,
        fingerprint=reader.encoder.fingerprint,
        tools=tuple(task.names),
        rows=tuple(catalog.by_tool["rows"].tolist()),
        model=model,
        vocabulary="\n".join(catalog.vocabulary.terms),
        idf=Packed.of(catalog.vocabulary.idf),
        by_tool={name: Packed.of(array) for name, array in catalog.by_tool.items() if name not in unsaved},
        shared={name: Packed.of(array) for name, array in catalog.shared.items()},
        dialogue=dialogue,
    )
    relevance = ScoreTable([rows[index] for index in scored], task.names, scores)
    stances = {row.id: found.verdicts.stances for row, found in zip(relevance.rows, evidence, strict=True)}
    return with_stances(_counting(task, weights, relevance.of_user, stances), relevance, stances)


def _joined(rows: Sequence[Row], fold: np.ndarray, scored: list[int], seed: int) -> dict[int, Row]:
    """Pairs of rows from one fold, by the place of the first. Rows that each need one tool say nothing about two."""
    chance, found = np.random.default_rng(seed), dict[int, Row]()
    single = [i for i in scored if len(rows[i].tools) == 1 and not rows[i].history and len(rows[i].message) < 200]
    order = sorted(chance.permutation(single).tolist(), key=lambda index: fold[index])
    for first, second in zip(order[::2], order[1::2], strict=False):
        if fold[first] == fold[second] and rows[first].tools != rows[second].tools:
            message = f"{rows[first].message.rstrip('.?!')}{chance.choice(_JOINS)}{rows[second].message}"
            tools = rows[first].tools + rows[second].tools
            found[first] = Row(message=message, tools=tools, origin=BUILT_IN, place="two rows joined")
    kept = chance.permutation(list(found))[: min(round(_JOINED_SHARE * len(single)), _MOST_JOINED)]
    return {first: found[first] for first in kept.tolist()}


def _counting(task: Task, weights: ScreenWeights, table: ScoreTable, by_row: dict[str, np.ndarray]) -> ScreenWeights:
    """With how far the team's labels count each stance. One that the rows hardly show stays uncounted."""
    if not table.rows:
        return weights
    stances = np.array([by_row[row.id] for row in table.rows])
    needed, others = (
        np.tensordot(cells, stances) for cells in (table.truth, table.scores * ~table.truth * ~table.unknown)
    )
    # The encoder misreads a few requests in any data, so a stance counts only once most such rows need their tool.
    shares = np.maximum(2 * needed / (needed + others + max(2, _USUAL_MENTIONS * len(table.rows))) - 1, 0)
    counted = {
        name: round(float(share) ** 0.5, 3) for name, share in zip(STANCES[1:], shares[1:], strict=True) if share
    }
    # To win back a needed row that a stance has lost, a tool's threshold would have to let everything pass.
    harmed = (table.truth & (wanted(stances, counted) < _HARMED)).any(axis=0)
    spared = tuple(tool.name for tool, lost in zip(task.tools, harmed, strict=True) if lost and tool.min_recall)
    return weights.but(counted=counted, spared=spared)


def with_stances(weights: ScreenWeights, relevance: ScoreTable, stances: dict[str, np.ndarray]) -> FittedScreen:
    rows, spared = relevance.rows, np.isin(relevance.names, weights.spared)
    pairs = zip(rows, relevance.scores, strict=True)
    judged = [Screened(scores, wanted(stances[row.id], weights.counted, spared)) for row, scores in pairs]
    doubtful = frozenset(row.id for row, screened in zip(rows, judged, strict=True) if screened.doubtful)
    table = ScoreTable(rows, relevance.names, np.array([screened.scores for screened in judged]))
    return FittedScreen(weights, table, relevance, stances, doubtful)


def learning_curve(task: Task, screen: FittedScreen, seed: int, reader: CachingReader) -> tuple[tuple[int, float], ...]:
    """Out-of-fold micro F1 with a quarter, half and all of the rows."""
    rows = screen.table.of_user.rows
    if len(rows) not in _CURVE_ROWS or len(task.tools) > _CURVE_TOOLS:
        return ()
    built_in = [row for row in screen.table.rows if row.origin == BUILT_IN and not row.tools]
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
        encoder, self._reader, self._names = reader.encoder, reader, task.names
        about = [(text, index) for index, tool in enumerate(task.tools) for text in features.texts_about(tool)]
        everything = [*asked, *(Conversation(text) for text, _ in about)]
        self._truth = np.vstack([truth, np.eye(len(task.tools), dtype=bool)[[index for _, index in about]]])
        self._unknown = np.vstack([unknown, np.zeros((len(about), len(task.tools)), bool)])
        self._seen, self.leans = dict[int, Seen](), np.zeros(len(asked))
        dense = np.zeros((len(everything), encoder.width + PEAKS), np.float32)
        self._described, self._examples, self._example_counts = features.gists_about(task.tools)
        self._gists = np.zeros((len(asked), self._described.shape[1]), np.float32)
        for start in range(0, len(everything), _CHUNK):
            for index, seen in enumerate(reader.look_at(everything[start : start + _CHUNK]), start):
                dense[index] = np.concatenate([seen.whole.vector, features.peaks(seen.whole)])
                self._seen |= {index: seen} if index in scored else {}
                if index < len(asked):
                    self._gists[index] = seen.reading.passes[0].gist
                    self.leans[index] = seen.reading.leans
            tick(0.8 * start / len(everything))
        self._foreign = features.are_foreign(task.tools)
        self.vectors, self._baseline = dense[:, :-PEAKS], encoder.baseline
        self._centre = dense[:, -PEAKS:].mean(axis=0).astype(np.float16).astype(np.float32)
        dense[:, -PEAKS:] = unit(dense[:, -PEAKS:] - self._centre)
        # The program grows with terms times tools, and the fit with the square of the rows or else of the terms.
        size = max(1000, min(12_000 if len(everything) < 6000 else 2500, _TERM_CELLS // len(task.tools)))
        texts = [item.message for item in everything]
        sampled = texts[: len(asked) : 1 + sum(map(len, texts)) // 2_000_000]
        self._vocabulary = Vocabulary.of([*texts[len(asked) :], *sampled], size)
        self._about = features.vectors_about(reader.embed, task.tools)
        self.terms = features.terms_about(self._vocabulary, task.tools)
        self._ridge = FoldRidge(dense, term_matrix(self._vocabulary, texts), self._truth, _HEAD_RIDGE, self._unknown)
        self._anchors = _anchors(self._truth, min(_MOST_ANCHORS, _ANCHOR_CELLS // len(task.tools)))

    def out_of_fold(self, fold: np.ndarray, taught: np.ndarray, scored: list[int], tick: Tick) -> list[Evidence]:
        evidence = dict[int, Evidence]()
        for part in np.unique(fold[scored]):
            measured = partial(evidence_of, catalog=self.catalog((fold != part) & taught), foreign=self._foreign)
            held = [index for index in scored if fold[index] == part]
            evidence.update(zip(held, each(measured, [self._seen[index] for index in held]), strict=True))
            tick(0.8 + 0.2 * len(evidence) / len(scored))
        return [evidence[index] for index in scored]

    def dialogue_inputs(
        self, asked: list[Conversation], scored: dict[int, Evidence], catalog: ToolIndex
    ) -> list[DialogueInputs]:
        """Rows go unscored only where there are very many, and then one row hardly moves the whole `catalog`."""
        reader, by_row = self._reader, []
        for index, conversation in enumerate(asked):
            found = scored.get(index) or evidence_of(reader.look_at([conversation])[0], catalog, self._foreign)
            by_row.append(dialogue_inputs(reader.encoder, conversation, found.seen, found.verdicts.called, self._names))
        return by_row

    def catalog(self, included: np.ndarray) -> ToolIndex:
        """The arrays that the features read, learned from the rows that the mask marks."""
        labels = self._truth[: len(included)] & included[:, None]
        sums = self._examples + sparse.csr_array(labels.T) @ self._gists
        counts = self._example_counts + labels.sum(axis=0)
        vectors, taught = with_examples(self._described, sums, counts)
        included = np.concatenate([included, np.ones(len(self._truth) - len(included), bool)])
        head, kept = np.asfortranarray(self._ridge.heads(included).T), self._anchors[included[self._anchors]]
        anchors = self.vectors[kept]
        gram = features.kernel(anchors @ anchors.T, self._baseline) + _KERNEL_RIDGE * np.eye(len(kept), dtype="f4")
        solved = solve_known(gram, self._truth[kept], self._unknown[kept])
        learned = {"head": head, "keyword": unit(head[:, : anchors.shape[1]]), "kernel_weights": solved.T}
        learned |= {"vector": vectors, "taught": taught}
        shared = {"peak_centre": self._centre, "anchors": anchors}
        return ToolIndex(self._vocabulary, self._about | self.terms | learned, shared, self._baseline)


def _fit_model(
    measured: Arrays, truth: np.ndarray, unknown: np.ndarray, catalog: ToolIndex, half_trust: float
) -> tuple[ScreenModel, np.ndarray]:
    """The model, and each tool's own bias."""
    counts = catalog.by_tool["rows"]
    # A tool without rows is never right in these rows, which says nothing about its features.
    known = np.where((counts > 0) & ~unknown, 1, np.nan)

    def inputs(names: Sequence[str]) -> Arrays:
        return {name: values * known for name, values in with_means({name: measured[name] for name in names}).items()}

    # Where tools have about as many rows each, a bias of their own would only fit noise.
    every, uneven = inputs(list(measured)), counts.std() > _UNEVEN * counts.mean()
    fitted = fit_pooled(stacked(every), truth, own_bias=_OWN_BIAS if uneven else 0)
    if fitted is None or truth.sum() < _FEWEST_POSITIVES:
        return ScreenModel(fitted={}), np.zeros(len(counts))
    wordless = fit_named(inputs([feature.__name__ for feature in features.WITHOUT_WORDS]), truth)
    model = ScreenModel(fitted=pooled_weights(every, fitted), wordless=wordless)
    bias = fitted.bias[:-1] - fitted.bias[-1]
    logits = own_logits(model, measured, catalog._replace(by_tool={"rows": counts, "bias": bias}))
    rivalry = fit_named({name: values * known for name, values in with_lead(logits).items()}, truth)
    model = model.but(rivalry=rivalry or model.rivalry)
    if "encoder" not in measured:
        return model, bias
    # The encoder gets its own scale too, since the calibration would mend that anyway.
    alone = {"encoder": measured["encoder"]}
    rescaled = weighted(fit_named(alone, truth, unknown=np.isnan(known)), alone)
    before, after = (
        np.nansum(np.logaddexp(0, np.where(truth, -guess, guess)) * known)
        for guess in (rescaled, weighted(model.rivalry, with_lead(logits)))
    )
    gain = max(float(before - after), 0)
    return model.but(trust=round(gain**2 / (gain**2 + half_trust**2), 3)), bias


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
