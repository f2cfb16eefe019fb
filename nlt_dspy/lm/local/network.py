"""A causal model's forward passes, and the cache of prompts that it has read."""

import copy
import inspect
import os
import threading
from collections import OrderedDict
from itertools import accumulate
from typing import Any

import torch
import transformers
from dspy import lm15

from nlt_dspy.lm.local.batching import PACKED, Batcher, Job, State
from nlt_dspy.lm.local.loading import load_model
from nlt_dspy.lm.local.template import Chat, open_template

_KEPT_PROMPTS = 8
_KEPT_TOKENS = 4096
_READ_AT_ONCE = 1024  # A longer prompt is read in parts, since a mask grows with the square of a pass.


class Network:
    def __init__(self, source: str, device: str | None, dtype: str | None) -> None:
        self.template = open_template(source)
        self.tokenizer = self.template.tokenizer
        self.model, self.head, self.device = load_model(source, device, dtype)
        ends = self.model.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        accepted = inspect.signature(self.model.forward).parameters
        self._cache_keyword = "cache" if "cache" in accepted else "past_key_values"
        # Sliding windows and recurrent layers cannot take a mask of branches, nor share a pass.
        plain = all(type(layer) is transformers.DynamicLayer for layer in self._empty().cache.layers)
        self.can_branch = plain and "position_ids" in accepted and self.model.is_backend_compatible()
        if self.can_branch:
            self.model.set_attn_implementation(PACKED)
        self.batcher, self._lock = Batcher(self._pass, self.can_branch), threading.Lock()
        self._kept: OrderedDict[tuple[int, ...], State] = OrderedDict()

    def start(self, chat: Chat, ids: list[int]) -> State:
        """The prompt `ids`, with its tools and all before its last message taken from the cache.

        It is always cut at the same places, so rounding never depends on what was asked before.
        """
        self.check_room(len(ids) + 1)
        state, messages = self._empty(), chat.messages
        # By the number of messages before each. A template writes the tools before the first message's text.
        cuts = {int(messages[0]["role"] == "system"), len(messages) - 1}
        with self._lock:
            for count in sorted(cuts if chat.tools else cuts - {0}):
                opening = [*messages[:count], {"role": messages[count]["role"], "content": ""}]
                other = self.template.chat(chat._replace(messages=opening))
                shared = tuple(os.path.commonprefix([ids[:-1], other[:-1]]))  # noqa: RUF071 (tokens, not paths)
                if len(shared) > state.done:
                    state = self._kept_prompt(shared, state)
        return self._read_most(self.fork(state, ids[state.done :]))

    @property
    def has_time_to_guess(self) -> bool:
        """Spare tokens are nearly free only in a pass that few replies share."""
        return self.can_branch and self.batcher.replies <= 2

    def check_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise lm15.ContextLengthError(f"The prompt takes {tokens:,} tokens and the model holds {self.context:,}")

    def fork(self, state: State, more: list[int]) -> State:
        if not self.can_branch:
            return State(copy.deepcopy(state.cache), state.seen, state.pending + more)
        return State(self._empty().cache, state.seen, state.pending + more, state.frozen())

    def run(self, state: State, keep: list[int], vocabulary: list[int] | None = None, tree: Any = None) -> torch.Tensor:
        """Run the pending tokens. Gives logits at the places in `keep`, for `vocabulary` or for every token.

        A `tree` gives each token's position and the tokens that it sees, where they do not simply follow each other.
        """
        positions, sees = tree or (list(range(state.done, len(state))), in_order(state.done, len(state.pending)))
        logits = self.batcher.logits(Job(state, keep, vocabulary, positions, sees[None, None].to(self.device)))
        state.seen, state.pending = state.seen + state.pending, []
        return logits

    def _pass(self, jobs: list[Job]) -> list[torch.Tensor]:
        starts = accumulate((len(job.positions) for job in jobs), initial=0)
        tensors = {
            "input_ids": [[token for job in jobs for token in job.state.pending]],
            "logits_to_keep": [start + place for start, job in zip(starts, jobs, strict=False) for place in job.keep],
        }
        memory: dict[str, Any] = {"use_cache": True, self._cache_keyword: jobs[0].state.cache}
        if self.can_branch:
            tensors["position_ids"] = [[position for job in jobs for position in job.positions]]
            memory = {"use_cache": False, "nlt_jobs": jobs}
        wanted = sorted({token for job in jobs for token in job.vocabulary or ()})
        self.head.vocabulary = wanted if all(job.vocabulary for job in jobs) else None
        column = {token: index if self.head.vocabulary else token for index, token in enumerate(wanted)}
        with torch.inference_mode():
            inputs = {name: torch.tensor(value, device=self.device) for name, value in tensors.items()}
            parts = self.model(**inputs, **memory).logits[0].float().cpu().split([len(job.keep) for job in jobs])
        pairs = zip(parts, jobs, strict=True)
        return [part[:, [column[t] for t in job.vocabulary]] if job.vocabulary else part for part, job in pairs]

    def _empty(self) -> State:
        return State(transformers.DynamicCache(config=self.model.config), [], [])

    def _read_most(self, state: State) -> State:
        while len(state.pending) > _READ_AT_ONCE:
            state.pending, rest = state.pending[:_READ_AT_ONCE], state.pending[_READ_AT_ONCE:]
            self.run(state, [0], [0])
            state.pending = rest
        return state

    def _kept_prompt(self, ids: tuple[int, ...], before: State) -> State:
        if ids not in self._kept:
            state = self._read_most(self.fork(before, list(ids[before.done :])))
            self.run(state, [0], [0])
            self._kept[ids] = state
        self._kept.move_to_end(ids)
        while len(self._kept) > 2 and (len(self._kept) > _KEPT_PROMPTS or sum(map(len, self._kept)) > _KEPT_TOKENS):
            self._kept.popitem(last=False)
        return self._kept[ids]


def in_order(done: int, count: int) -> torch.Tensor:
    """A mask by which each of `count` new tokens sees itself and all before it."""
    return torch.ones(count, done + count, dtype=torch.bool).tril(done)
