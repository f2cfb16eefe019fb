"""Running many replies in one forward pass.

A pass takes long to read the weights, however few tokens it has. So the tokens of all waiting threads are packed into
one row. Attention is then computed for each reply apart, over its own cache, so that none can see another.
"""

import copy
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from nlt_dspy.concurrency import stop_if_abandoned

PACKED = "nlt_packed"
_PASS_TOKENS = 1024  # Past this a pass gains no speed, and takes more memory.
_BATCH_WAIT_SECONDS = 0.1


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


@dataclass(eq=False)
class Job:
    """A state's pending tokens, and the logits wanted: at the places in `keep`, for `vocabulary` or every token."""

    state: State
    keep: list[int]
    vocabulary: list[int] | None
    positions: list[int]
    sees: torch.Tensor
    result: Future[torch.Tensor] = field(default_factory=Future)


class Batcher:
    """One thread runs the passes, each for as many waiting jobs as fit."""

    def __init__(self, run: Callable[[list[Job]], list[torch.Tensor]], packs: bool) -> None:
        self._run, self._room = run, _PASS_TOKENS if packs else 0
        self._changed, self.replies = threading.Condition(), 0
        self._waiting: list[Job] = []
        self._batch_wait = _BATCH_WAIT_SECONDS
        # Each thread that computes keeps memory of its own, which came to gigabytes with many replies.
        self._worker = ThreadPoolExecutor(1)

    @contextmanager
    def replying(self) -> Iterator[None]:
        """While a reply is open, a pass waits a moment for its next tokens."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def logits(self, job: Job) -> torch.Tensor:
        stop_if_abandoned()
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
        self._worker.submit(self._next_pass)
        return job.result.result()

    def _count(self, change: int) -> None:
        with self._changed:
            self.replies += change
            self._changed.notify_all()

    def _next_pass(self) -> None:
        with self._changed:
            if not self._waiting:  # An earlier pass took this job along.
                return
            self._changed.wait_for(lambda: len(self._waiting) >= self.replies or not self._room, self._batch_wait)
            jobs = [self._waiting.pop(0)]
            while self._waiting and sum(len(job.positions) for job in [*jobs, self._waiting[0]]) <= self._room:
                jobs.append(self._waiting.pop(0))
        started = time.monotonic()
        try:
            for job, logits in zip(jobs, self._run(jobs), strict=True):
                job.result.set_result(logits)
        except BaseException as error:
            for job in jobs:
                job.result.set_exception(error)
        self._batch_wait = max(_BATCH_WAIT_SECONDS, min((time.monotonic() - started) / 4, 0.5))


def _attend(module: Any, query: Any, key: Any, value: Any, _: Any, nlt_jobs: list[Job], **options: Any) -> Any:
    sizes, layer, outputs = [len(job.positions) for job in nlt_jobs], module.layer_idx, []
    parts = zip(nlt_jobs, *(tensor.split(sizes, dim=2) for tensor in (query, key, value)), strict=True)
    for job, queries, *new in parts:
        earlier = [(cache.layers[layer].keys, cache.layers[layer].values) for cache in job.state.shared]
        keys, values = (
            torch.cat(kind, dim=2) for kind in zip(*earlier, job.state.cache.update(*new, layer), strict=True)
        )
        # Heads that share their keys go in as further queries, so that the keys are not copied for each.
        (_, heads, count, width), groups = queries.shape, queries.shape[1] // keys.shape[1]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries.reshape(1, -1, groups * count, width),
            keys,
            values,
            job.sees.repeat(1, 1, groups, 1),
            scale=options.get("scaling"),
        )
        outputs.append(mixed.reshape(1, heads, count, -1).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(PACKED, _attend)
