"""Reading each conversation once. Logs repeat their messages, and a compile fits its screen more than once."""

from collections.abc import Sequence

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.screen.encoder import Encoder
from nlt_dspy.screen.views import Seen, look_at

_MOST_BYTES = 400_000_000
_COPIES = 4  # Of a token's vector: as read, for matching, and in two views.


class CachingReader:
    """Once full it keeps no more: each fit reads the rows in the same order, so evicting would lose them all."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._room = encoder, _MOST_BYTES
        self._kept: dict[object, Seen] = {}
        self._vectors: dict[str, np.ndarray] = {}

    def embed(self, texts: list[str]) -> np.ndarray:
        """For the tools' own texts, which each fit needs again."""
        if missing := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors.update(zip(missing, self.encoder.embed(missing), strict=True))
        return np.array([self._vectors[text] for text in texts])

    def look_at(self, conversations: Sequence[Conversation]) -> list[Seen]:
        keys = list(map(_key, conversations))
        missing = {key: asked for key, asked in zip(keys, conversations, strict=True) if key not in self._kept}
        fresh = dict(zip(missing, look_at(self.encoder, list(missing.values())), strict=True))
        for key, seen in fresh.items():
            if (size := _COPIES * sum(window.tokens.nbytes for window in seen.reading.passes)) <= self._room:
                self._kept[key] = seen
                self._room -= size
        return [fresh.get(key) or self._kept[key] for key in keys]


def _key(conversation: Conversation) -> object:
    return conversation.message, *((turn.content, *(c.name for c in turn.calls)) for turn in conversation.earlier)
