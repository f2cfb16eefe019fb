"""A screen, ready to score conversations."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TypeVar
from weakref import finalize

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.program.program import Program
from nlt_dspy.program.task import MULTILINGUAL_EMBEDDER, Task
from nlt_dspy.program.weights import MentionWeights, ScreenWeights
from nlt_dspy.screen import features
from nlt_dspy.screen.dialogue import Dialogue, answered_in, moment_of, vector_of
from nlt_dspy.screen.encoder import Encoder, Window, open_encoder
from nlt_dspy.screen.features import ToolIndex, Vocabulary
from nlt_dspy.screen.mentions import Mention, Screened, heeded, parts_of, tagger_for
from nlt_dspy.screen.model import fitted_scores, unfitted_scores
from nlt_dspy.screen.replies import accepted, with_offer
from nlt_dspy.screen.spelling import Speller
from nlt_dspy.screen.tuned import TunedEmbedder, tuned_scores
from nlt_dspy.screen.views import LONG_CHARS, Views, look_at
from nlt_dspy.tools.tool import Tool

_JOIN = re.compile(r",? (?:and|then|also|plus|as well as)(?: then| also)? ")
# All set by hand.
_TERMS_WITHOUT_ROWS, _MOST_PARAMETERS = 6000, 8
_CLAUSE_WORDS, _MOST_CLAUSES, _CLAUSE_CHARS = 3, 4, 600
_READABLE_COVERAGE = 0.5  # With this share of known words, a message's language is not checked.
T = TypeVar("T")
Windows = Callable[[list[str]], list[list[Window]]]


class Screen:
    """Weights are matched to tools by name. A tool without any is scored by the prior.

    The descriptions of the tools in `changed` are embedded again.
    """

    def __init__(self, task: Task, weights: ScreenWeights | None, changed: Collection[str] = ()) -> None:
        self._weights, self._warned, self._dialogue = weights, False, None
        self._tuned: TunedEmbedder | None = None
        self._task, self._tools, self._names = task, task.tools, task.names
        # A recall that was shown with no regard to mentions holds only while none lowers the tool.
        as_shipped = MentionWeights(spared=tuple(tool.name for tool in task.tools if tool.min_recall))
        self._mentions = (weights and weights.mentions) or as_shipped
        if weights is None:
            self.encoder = open_encoder(task.screen.embedder)
            self.catalog = _unfitted_catalog(self.encoder, task.tools)
            return
        self.encoder = open_encoder(weights.embedder, weights.usage)
        self.encoder.check(weights.fingerprint, weights.by_tool["name"].shape[1])
        saved = {name: index for index, name in enumerate(weights.tools)}
        self._places = np.array([saved.get(name, -1) for name in task.names], int)
        self.catalog = self._fitted_catalog(weights, task.tools, changed)
        used = {name.removeprefix("mean_") for name in weights.model.prior | weights.model.fitted}
        self._features = [feature for feature in features.FEATURES if feature.__name__ in used]
        self._dialogue = Dialogue(weights.dialogue, weights.tools) if weights.dialogue else None
        self._tuned = TunedEmbedder(weights.embedder, weights.usage, weights.tuned.network) if weights.tuned else None

    def scores(self, conversation: Conversation) -> np.ndarray:
        """How far each tool is spoken of. Narrowing and search want a tool that is only mentioned, too."""
        understood = [self._understood(conversation)]
        relevance = self._relevance(understood, self._views(understood))[0][0]
        return np.maximum(relevance, self._with_offer(understood[0], relevance))

    def judge(self, conversations: Sequence[Conversation]) -> list[Screened]:
        """How far each tool is asked for. Many at once are embedded faster, and each scores as it does alone."""
        understood = [self._understood(item) for item in conversations]
        windows = _embedding_once(self.encoder)
        seen = self._views(understood, windows)
        judged = []
        for conversation, views, relevance, alone in zip(
            understood, seen, *self._relevance(understood, seen), strict=True
        ):
            mention = self._mention(conversation, views, alone, windows)
            scores, _, doubtful = heeded(relevance, mention, self._mentions, self._names)
            scores = self._with_offer(conversation, scores)
            judged.append(Screened(scores, np.maximum(scores, relevance), doubtful))
        return judged

    def accepted(self, conversation: Conversation) -> np.ndarray:
        """A mask of the tools that were offered, and that the message agrees to."""
        return accepted(self.encoder, self._understood(conversation), self._score_text)

    def _understood(self, conversation: Conversation) -> Conversation:
        """The person's own words, with the message's typos corrected."""
        text = self._speller.corrected(conversation.heard.message)
        is_strange = not self._warned and self.catalog.vocabulary.coverage(text[:LONG_CHARS]) < _READABLE_COVERAGE
        if is_strange and self.encoder.cannot_read(text):
            self._warned = True
            warnings.warn(unreadable("A message is", self.encoder), stacklevel=2)
        return self._task.with_present_names(conversation.heard.reworded(text))

    @cached_property
    def _speller(self) -> Speller:
        words = [*features.words_about(self._tools), *self.catalog.vocabulary.repeated_words]
        return Speller(self.encoder.words, words)

    def _with_offer(self, conversation: Conversation, scores: np.ndarray) -> np.ndarray:
        if not conversation.message.strip():
            return scores
        return with_offer(self.encoder, conversation, scores, self._score_text, self._dialogue is not None)

    def _score_text(self, text: str) -> np.ndarray:
        return self._scored(look_at(self.encoder, [Conversation(text)])[0])

    def _views(self, conversations: Sequence[Conversation], windows: Windows | None = None) -> list[Views]:
        return look_at(self.encoder, [Conversation(c.message) if self._dialogue else c for c in conversations], windows)

    def _relevance(self, conversations: Sequence[Conversation], seen: list[Views]) -> tuple[np.ndarray, np.ndarray]:
        """A row for each: with the dialogue's heads and the tuned embedder, and without them."""
        has_words = np.array([[bool(item.message.strip())] for item in conversations])
        alone = np.array([self._scored(views) for views in seen])
        scores = alone.copy()
        if self._dialogue:
            rows = zip(conversations, seen, alone, strict=True)
            scores = np.array([self._followed(self._dialogue, *row) for row in rows])
        return self._with_tuned(conversations, scores) * has_words, alone

    def _with_tuned(self, conversations: Sequence[Conversation], scores: np.ndarray) -> np.ndarray:
        """A tool that was added later keeps its score."""
        if not (self._tuned and self._weights and self._weights.tuned and conversations):
            return scores
        kept, source = self._places >= 0, self._places[self._places >= 0]
        saved = np.zeros((len(scores), len(self._weights.tools)))
        saved[:, source] = scores[:, kept]
        scores[:, kept] = tuned_scores(self._weights.tuned, self._tuned.logits(conversations), saved)[:, source]
        return scores

    def _mention(self, conversation: Conversation, views: Views, whole: np.ndarray, windows: Windows) -> Mention | None:
        def look(text: str) -> Views:
            return look_at(self.encoder, [Conversation(text)], windows)[0]

        if not (tagger := tagger_for(self.encoder)) or not (split := tagger.split(views.whole, look)):
            return None
        parts = [self._scored(look(text)) for text in parts_of(split)]
        return tagger.weigh(split, self._tools, whole, parts, bool(conversation.history))

    def _scored(self, views: Views) -> np.ndarray:
        catalog, text = self.catalog, views.whole.text
        coverage = catalog.vocabulary.coverage(text)
        if self._weights:
            measured = features.measure(views.all, catalog, self._features)
            return fitted_scores(self._weights.model, measured, catalog, views, coverage)
        clauses = [own.whole for own in look_at(self.encoder, list(map(Conversation, _clauses_in(text))))]
        views = views._replace(sentences=views.sentences + clauses)
        return unfitted_scores(features.measure(views.all, catalog, features.WITHOUT_ROWS), views)

    def _followed(self, dialogue: Dialogue, conversation: Conversation, views: Views, own: np.ndarray) -> np.ndarray:
        """A tool that was added later keeps the score of the message alone."""
        kept, source = self._places >= 0, self._places[self._places >= 0]
        (alone, offered), known = np.zeros((2, len(dialogue.tools))), {}
        scores = own.copy()
        alone[source] = scores[kept]
        if answered := answered_in(conversation):
            seen = look_at(self.encoder, [Conversation(answered)])[0]
            offered[source], known[answered] = self._scored(seen)[kept], seen.whole.vector

        def embedded(text: str) -> np.ndarray:
            return known[text] if text in known else vector_of(self.encoder, text)

        moment = moment_of(self.encoder, conversation, views.whole.vector, dialogue.tools, embedded)
        scores[kept] = dialogue.scores(moment, alone, offered)[source]
        return scores

    def _fitted_catalog(self, weights: ScreenWeights, tools: Sequence[Tool], changed: Collection[str]) -> ToolIndex:
        by_tool = {name: packed.array for name, packed in weights.by_tool.items()} | {"rows": np.array(weights.rows)}
        for name, array in by_tool.items():
            by_tool[name] = np.asfortranarray(array[self._places])
            by_tool[name][self._places < 0] = 0
        if fresh := [index for index, tool in enumerate(tools) if self._places[index] < 0 or tool.name in changed]:
            for name, vectors in features.vectors_about(self.encoder, [tools[index] for index in fresh]).items():
                by_tool[name][fresh] = vectors
        vocabulary = Vocabulary(weights.vocabulary.split("\n"), weights.idf.array)
        shared = {name: packed.array for name, packed in weights.shared.items()}
        return ToolIndex(vocabulary, by_tool | features.terms_about(vocabulary, tools), shared, self.encoder.baseline)


def once_per_program(make: Callable[[Program], T]) -> Callable[[Program], T]:
    """The result is kept outside the program, since an encoder can be neither copied nor pickled."""
    made: dict[int, T] = {}

    def cached(program: Program) -> T:
        if (key := id(program)) not in made:
            made[key] = make(program)
            finalize(program, made.pop, key, None)
        return made[key]

    return cached


@once_per_program
def screen_of(program: Program) -> Screen:
    return Screen(program.scored_task, program.screen, program.changed_tools)


def unreadable(subject: str, encoder: Encoder) -> str:
    return (
        f"{subject} in a language that the embedder {encoder.name} cannot read, so the screen will do badly. "
        f"Set screen.embedder to {MULTILINGUAL_EMBEDDER}, and compile again."
    )


def _embedding_once(encoder: Encoder) -> Windows:
    """The two parts of a message with a mention mostly hold the sentences of the whole."""
    known: dict[str, list[Window]] = {}

    def windows(texts: list[str]) -> list[list[Window]]:
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, encoder.windows(new), strict=True))
        return [known[text] for text in texts]

    return windows


def _unfitted_catalog(encoder: Encoder, tools: Sequence[Tool]) -> ToolIndex:
    tools = list(map(_with_parameter_names, tools))
    vocabulary = Vocabulary.of((text for tool in tools for text in features.texts_about(tool)), _TERMS_WITHOUT_ROWS)
    by_tool = features.vectors_about(encoder, tools) | features.terms_about(vocabulary, tools)
    return ToolIndex(vocabulary, by_tool, {}, encoder.baseline)


def _with_parameter_names(tool: Tool) -> Tool:
    takes = ", ".join(map(features.in_words, list(tool.properties)[:_MOST_PARAMETERS]))
    return tool.but(description=f"{tool.description} ({takes})".strip()) if takes else tool


def _clauses_in(message: str) -> list[str]:
    """The parts of a request that joins several needs in one sentence. Only English joining words are known."""
    parts = [part for part in _JOIN.split(message[:_CLAUSE_CHARS]) if len(part.split()) >= _CLAUSE_WORDS]
    return parts if 1 < len(parts) <= _MOST_CLAUSES else []
