"""A conversation as the screen sees it: the encoder's reading, and the embedder's views of the person's own words."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.reading import CONTEXT_TOKENS, TURN_TOKENS, Reading, each, reader, unit
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.screen.encoder import Encoder, Window
from nlt_dspy.screen.features import View
from nlt_dspy.screen.passages import context_of
from nlt_dspy.screen.small_talk import CLOSERS

LONG_CHARS = 4000
_MOST_SENTENCES = 40  # The embedder's views are of the likeliest to be the point.
# All set by hand. A message as like a closer as the first likeness takes nothing from its context; at the second, all.
_CLOSING, _NOT_CLOSING = 0.65, 0.45
_RECENT_TURNS, _RECENT_CHARS = 2, 400


class Seen(NamedTuple):
    reading: Reading
    whole: View
    sentences: list[View]  # Empty for a message of one sentence.
    # The encoder follows a conversation only in English. In other languages, this is a view of the last turns too.
    context: View | None = None
    carry: float = 0.0  # How far the message may lean on that view: 0 for "thanks, bye".

    @property
    def views(self) -> list[View]:
        return [self.whole, *self.sentences, *([self.context] if self.context else [])]


def read(conversation: Conversation) -> Reading:
    encoder = reader()
    context = context_of(encoder.tokenizer.encode, conversation.earlier, encoder.closing, CONTEXT_TOKENS, TURN_TOKENS)
    return encoder.read(conversation.message, context)


def look_at(embedder: Encoder, conversations: Sequence[Conversation]) -> list[Seen]:
    return each(lambda conversation: views_of(embedder, conversation, read(conversation)), conversations)


def views_of(embedder: Encoder, conversation: Conversation, reading: Reading) -> Seen:
    """The built-in embedder is the encoder itself, so it needs no second pass."""
    sentences = reading.sentences
    if len(sentences) > _MOST_SENTENCES:
        sentences = sorted(sentences, key=lambda sentence: -sentence.point_chance)[:_MOST_SENTENCES]
    texts = [sentence.text for sentence in sentences]
    if embedder.name == DEFAULT_EMBEDDER:
        windows = [[Window(sentence.tokens.sum(0), sentence.tokens)] for sentence in sentences]
    else:
        windows = embedder.windows(texts)
    joined = [window for some in windows for window in some]
    seen = Seen(reading, _view(" ".join(texts), joined), list(map(_view, texts, windows)) if len(texts) > 1 else [])
    if not (reading.foreign and (turns := conversation.spoken[-_RECENT_TURNS:])):
        return seen
    recent = " ".join(turn.content[-_RECENT_CHARS:] for turn in turns)
    closing = embedder.likeness((_closers(embedder) @ seen.whole.vector).max())
    context = _view(f"{recent} {seen.whole.text}", [*embedder.windows([recent])[0], *joined])
    return seen._replace(context=context, carry=float(np.interp(closing, (_NOT_CLOSING, _CLOSING), (1, 0))))


def _view(text: str, windows: list[Window]) -> View:
    pooled, tokens = zip(*windows, strict=True)
    return View(text, unit(np.add.reduce(pooled)), unit(np.concatenate(tokens)))


@cache
def _closers(embedder: Encoder) -> np.ndarray:
    return embedder.embed(list(CLOSERS))
