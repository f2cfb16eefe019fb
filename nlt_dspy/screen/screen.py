"""A screen, ready to score conversations."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar
from weakref import finalize

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.heads import Verdicts, weigh, with_examples
from nlt_dspy.encoder.reading import Reading, each
from nlt_dspy.program.decision import logit, sigmoid
from nlt_dspy.program.program import Program
from nlt_dspy.program.scored import named_as_in
from nlt_dspy.program.task import MULTILINGUAL_EMBEDDER, Task
from nlt_dspy.program.weights import ScreenWeights
from nlt_dspy.screen import features
from nlt_dspy.screen.dialogue import Dialogue, dialogue_inputs
from nlt_dspy.screen.encoder import Encoder, open_encoder
from nlt_dspy.screen.features import Arrays, ToolIndex, Vocabulary
from nlt_dspy.screen.model import Evidence, evidence_of, spoken_of, wanted
from nlt_dspy.screen.tuned import TunedEmbedder, tuned_scores
from nlt_dspy.screen.views import read, views_of
from nlt_dspy.tools.tool import Tool

# All set by hand.
_TERMS_WITHOUT_ROWS = 6000
_AT_STAKE, _SETTLED = 0.5, 0.85  # A tool is in doubt if it is spoken of, and neither clearly wanted nor clearly not.
_TURNED_DOWN, _SHARPNESS = 0.1, 3
_WEIGHED_WORDS, _SHOWN_WORDS, _TELLING = 60, 3, 0.02
T = TypeVar("T")


class Screened(NamedTuple):
    """Each array has a number for each tool."""

    relevance: np.ndarray  # The chance that it is spoken of. Narrowing and search want a mentioned tool too.
    wanted: np.ndarray  # The chance that it is then asked for.
    asked: np.ndarray | None = None  # The same as the encoder has it, whatever the team's labels count.
    reading: Reading | None = None

    @property
    def scores(self) -> np.ndarray:
        # A tool that is plainly turned down falls below all others, so that `min_tools` does not bring it back.
        at_stake = self.relevance >= min(_AT_STAKE, self.relevance.max() / 2)
        # Sharpened, since a fitted threshold may be low enough to pass a tool that is probably not wanted.
        sharpened = sigmoid(_SHARPNESS * logit(self.wanted))
        return np.where(at_stake & (self.wanted <= _TURNED_DOWN), 0, self.relevance * sharpened)

    @property
    def doubtful(self) -> bool:
        """Whether a language model should say if a tool is asked for, or only mentioned."""
        return bool(((self.relevance > _AT_STAKE) & (np.maximum(self.wanted, 1 - self.wanted) < _SETTLED)).any())


class Screen:
    """Weights are matched to tools by name. A tool without any is scored by the encoder alone.

    The descriptions of the tools in `changed` are embedded again.
    """

    def __init__(self, task: Task, weights: ScreenWeights | None, changed: Collection[str] = ()) -> None:
        self._task, self._weights, self._warned = task, weights, False
        self.encoder = open_encoder(weights.embedder, weights.usage) if weights else open_encoder(task.screen.embedder)
        self._foreign = features.are_foreign(task.tools)
        self._counted = weights.counted if weights else {}
        # A recall that was shown with no regard to stances holds only while none lowers the tool.
        spared = weights.spared if weights else [tool.name for tool in task.tools if tool.min_recall]
        self._spared = np.array([name in spared for name in task.names])
        weighed = weights.model.fitted if weights else {}
        self._features = [f for f in features.FEATURES if f in features.WITHOUT_ROWS or f.__name__ in weighed]
        if weights is None:
            self._vectors = with_examples(*features.gists_about(task.tools))
            return
        self.encoder.check(weights.fingerprint, weights.by_tool["name"].shape[1])
        saved = {name: index for index, name in enumerate(weights.tools)}
        self._places = np.array([saved.get(name, -1) for name in task.names], int)
        self.catalog = self._fitted_catalog(weights, changed)
        self._dialogue = Dialogue(weights.dialogue) if weights.dialogue else None
        self._tuned = TunedEmbedder(weights.embedder, weights.usage, weights.tuned.network) if weights.tuned else None

    def relevance(self, conversation: Conversation) -> np.ndarray:
        """How far each tool is spoken of."""
        return self._judged(conversation).relevance

    def judge(self, conversations: Sequence[Conversation]) -> list[Screened]:
        """Many at once are read faster, and each scores as it does alone."""
        return each(self._judged, conversations)

    def telling_words(self, conversation: Conversation) -> dict[str, dict[str, list[str]]]:
        """By tool: the words that weigh most "for" it and "against" it, found by leaving each out in turn."""
        conversation = conversation.heard
        words = " ".join(sentence.text for sentence in read(conversation).sentences).split()[:_WEIGHED_WORDS]
        texts = [" ".join(words), *(" ".join(words[:at] + words[at + 1 :]) for at in range(len(words)))]
        judged = self.judge([Conversation(text, conversation.earlier) for text in texts])
        whole, *without = (screened.scores for screened in judged)
        gains = (whole - np.reshape(without, (len(words), len(whole)))).T

        def strongest(weights: np.ndarray) -> list[str]:
            return [words[at] for at in np.argsort(-weights)[:_SHOWN_WORDS] if weights[at] > _TELLING]

        pairs = zip(self._task.names, gains, strict=True)
        return {name: {"for": strongest(gain), "against": strongest(-gain)} for name, gain in pairs}

    def _judged(self, conversation: Conversation) -> Screened:
        conversation = named_as_in(self._task, conversation.heard)
        if not conversation.message.strip():
            return Screened(np.zeros(len(self._spared)), np.ones(len(self._spared)))
        reading = read(conversation)
        if reading.foreign and self.encoder.knows_only_english and not self._warned:
            self._warned = True
            warnings.warn(unreadable("A message is", self.encoder), stacklevel=2)
        if self._weights:
            relevance, verdicts = self._with_rows(self._weights, conversation, reading)
        else:
            is_foreign = self._foreign or reading.foreign
            verdicts = self._evidence(conversation, reading).verdicts if is_foreign else weigh(reading, self._vectors)
            relevance = sigmoid(verdicts.spoken)
        counted = wanted(verdicts.stances, self._counted, self._spared)
        return Screened(relevance.astype(float), counted, verdicts.stances[:, 0], reading)

    def _evidence(self, conversation: Conversation, reading: Reading) -> Evidence:
        return evidence_of(views_of(self.encoder, conversation, reading), self.catalog, self._foreign, self._features)

    def _with_rows(
        self, weights: ScreenWeights, conversation: Conversation, reading: Reading
    ) -> tuple[np.ndarray, Verdicts]:
        """The dialogue's heads and the tuned embedder pass over a tool that was added later."""
        evidence = self._evidence(conversation, reading)
        scores = spoken_of(weights.model, evidence, self.catalog)
        if not (self._dialogue or self._tuned):
            return scores, evidence.verdicts
        kept = self._places >= 0

        def as_saved(values: np.ndarray) -> np.ndarray:
            saved = np.zeros(len(weights.tools))
            saved[self._places[kept]] = values[kept]
            return saved

        if self._dialogue:
            due = as_saved(evidence.verdicts.called)
            inputs = dialogue_inputs(self.encoder, conversation, evidence.seen, due, weights.tools)
            scores[kept] = self._dialogue.scores(inputs, as_saved(scores))[self._places[kept]]
        if self._tuned and weights.tuned:
            tuned = tuned_scores(weights.tuned, self._tuned.logits([conversation]), as_saved(scores)[None])
            scores[kept] = tuned[0, self._places[kept]]
        return scores, evidence.verdicts

    @cached_property
    def catalog(self) -> ToolIndex:
        """With no rows it is needed only in other languages, and so is made late."""
        tools = self._task.tools
        vocabulary = Vocabulary.of((text for tool in tools for text in features.texts_about(tool)), _TERMS_WITHOUT_ROWS)
        by_tool = features.vectors_about(self.encoder.embed, tools) | features.terms_about(vocabulary, tools)
        return ToolIndex(vocabulary, by_tool, {}, self.encoder.baseline)

    def _fitted_catalog(self, weights: ScreenWeights, changed: Collection[str]) -> ToolIndex:
        tools = self._task.tools
        by_tool = {name: packed.array for name, packed in weights.by_tool.items()}
        by_tool |= {"rows": np.array(weights.rows), "fitted": np.ones(len(weights.rows))}
        for name, array in by_tool.items():
            by_tool[name] = np.asfortranarray(array[self._places])
            by_tool[name][self._places < 0] = 0
        by_tool |= {} if "vector" in by_tool else _for_heads(tools)
        by_tool["vector"] = np.ascontiguousarray(by_tool["vector"])
        if fresh := [index for index, tool in enumerate(tools) if self._places[index] < 0 or tool.name in changed]:
            some = [tools[index] for index in fresh]
            for name, vectors in (features.vectors_about(self.encoder.embed, some) | _for_heads(some)).items():
                by_tool[name][fresh] = vectors
        vocabulary = Vocabulary(weights.vocabulary.split("\n"), weights.idf.array)
        shared = {name: packed.array for name, packed in weights.shared.items()}
        return ToolIndex(vocabulary, by_tool | features.terms_about(vocabulary, tools), shared, self.encoder.baseline)


def _for_heads(tools: Sequence[Tool]) -> Arrays:
    return dict(zip(("vector", "taught"), with_examples(*features.gists_about(tools)), strict=True))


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
    return Screen(program.scored.task, program.screen, program.scored.changed)


def unreadable(subject: str, encoder: Encoder) -> str:
    return (
        f"{subject} in a language that the embedder {encoder.name} cannot read, so the screen will do badly. "
        f"Set screen.embedder to {MULTILINGUAL_EMBEDDER}, and compile again."
    )
