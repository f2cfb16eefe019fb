"""Writing faster by guessing ahead.

Grids, calls and answers mostly repeat their prompt, and a pass over several tokens costs little more than a pass over
one. So each pass also runs the tokens that followed the same words before. The text is still the model's own: a
guess is used only if the model then chooses it.
"""

import torch

from nlt_dspy.models.local.network import Network
from nlt_dspy.models.local.state import State

_GUESSES = {4: 10, 2: 6, 1: 2}  # The more tokens match, the further the guess goes.


class Lookahead:
    def __init__(self, network: Network, state: State) -> None:
        self._network, self._state = network, state
        self._ahead: list[tuple[int, torch.Tensor]] = []  # Guesses that are in the cache, and the logits after each.

    def next_logits(self) -> torch.Tensor:
        """The logits after the state's pending tokens."""
        state = self._state
        while self._ahead and state.pending[0] == self._ahead[0][0]:
            state.seen, logits = [*state.seen, state.pending.pop(0)], self._ahead.pop(0)[1]
            if not state.pending:
                return logits
        if self._ahead:
            state.cache.crop(-len(self._ahead))
        real, last = state.seen + state.pending, len(state.pending) - 1
        guess = _guess(real)[: self._network.context - len(real)] if self._network.has_time_to_guess else []
        state.pending += guess
        logits = self._network.run(state, list(range(last, last + len(guess) + 1)))
        state.seen, self._ahead = real, list(zip(guess, logits[1:], strict=True))
        return logits[0]


def _guess(tokens: list[int]) -> list[int]:
    ends = [index + 1 for index in range(len(tokens) - 2, -1, -1) if tokens[index] == tokens[-1]]
    for matched, length in _GUESSES.items():
        for end in ends:
            if tokens[max(end - matched, 0) : end] == tokens[-matched:]:
                return tokens[end : end + length]
    return []
