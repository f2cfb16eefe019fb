"""A prompt in progress, and the cache of what the model has read of it."""

import copy
from dataclasses import dataclass
from typing import Any


@dataclass
class State:
    """`seen` tokens are in the caches: first those of `shared`, which never change, and then its own."""

    cache: Any
    seen: list[int]
    pending: list[int]
    shared: tuple[Any, ...] = ()

    @property
    def done(self) -> int:
        return len(self.seen)

    def __len__(self) -> int:
        return self.done + len(self.pending)

    def frozen(self) -> tuple[Any, ...]:
        """Its caches as they are now. Plain layers grow by concatenation, so no tensor is copied."""
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        return (*self.shared, cache) if cache.get_seq_length() else self.shared
