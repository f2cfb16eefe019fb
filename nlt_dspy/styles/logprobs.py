"""The probabilities that a model gave to the words of its reply."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from dspy.lm15 import Response

from nlt_dspy.lm.adapter import text_of

TOP_LOGPROBS = 5  # The most that every provider allows.


class ReplyTokens:
    """A reply's tokens, lined up with its text by bytes, since a token may hold part of a character."""

    def __init__(self, response: Response) -> None:
        text = text_of(response)
        self._tokens, self._text = response.logprobs or (), text
        pieces = [bytes(t.bytes) if t.bytes else t.token.encode("utf-8", "replace") for t in self._tokens]
        self._ends = list(accumulate(map(len, pieces)))
        # Some servers also list the tokens of hidden reasoning, before the text.
        self._shift = b"".join(pieces).rfind(text.strip().encode("utf-8", "replace"))
        self._lead = len(text) - len(text.lstrip())

    def __bool__(self) -> bool:
        return self._shift >= 0

    def alternatives(self, offset: int) -> dict[str, float]:
        """The probability of each start of a word that the model weighed at this offset, in lower case."""
        if not self or offset < self._lead:
            return {}
        place = self._shift + len(self._text[self._lead : offset].encode("utf-8", "replace"))
        token = self._tokens[bisect_right(self._ends, place)]
        chances: dict[str, float] = defaultdict(float)
        # The chosen token's own figure can be a false 0.0, so the list's figure wins.
        for text, logprob in ({token.token: token.logprob} | {top.token: top.logprob for top in token.top}).items():
            if word := text.strip(" \t\n*`:-–—[(\"'.,").casefold():
                chances[word] += math.exp(min(logprob, 0.0))
        return chances


def share_of(options: Sequence[str], chances: dict[str, float]) -> list[float]:
    """Each option's probability: that of the tokens which begin it."""
    folded = [option.casefold() for option in options]
    shares = [0.0] * len(options)
    for word, chance in chances.items():
        begun = [index for index, option in enumerate(folded) if option.startswith(word)]
        for index in begun:
            shares[index] += chance / len(begun)
    return shares
