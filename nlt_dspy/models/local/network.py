"""A causal model's forward passes, and the cache of prompts that it has read."""

import copy
import inspect
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from dspy import lm15

from nlt_dspy.errors import InputError
from nlt_dspy.models.local.layers import Head, pack_for_cpu
from nlt_dspy.models.local.template import ChatTemplate

_KEPT_PROMPTS = 8
_KEPT_TOKENS = 8192


@dataclass
class State:
    """A prompt in progress: the tokens already in `cache`, and those still to be run."""

    cache: Any
    seen: list[int]
    pending: list[int]

    @property
    def done(self) -> int:
        return len(self.seen)

    def __len__(self) -> int:
        return self.done + len(self.pending)


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def _best_dtype(device: str) -> str:
    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported() else "float32"
    return "bfloat16" if device == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"  # noqa: SLF001


class Network:
    def __init__(self, source: str, device: str | None, dtype: str | None) -> None:
        self.device = device or os.environ.get("NLT_DEVICE") or _best_device()
        dtype = dtype or os.environ.get("NLT_DTYPE") or _best_dtype(self.device)
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
            self.model = model.to(self.device).eval().requires_grad_(False)
        except (OSError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"local/{source} cannot be loaded: {problem} Give a hub id or a folder.") from None
        if not self.tokenizer.chat_template:
            raise InputError(f"local/{source} has no chat template. Use an instruction-tuned model.")
        self.template = ChatTemplate(self.tokenizer)
        self.head = Head(self.model.get_output_embeddings())
        self.model.set_output_embeddings(self.head)
        if self.device == "cpu":
            pack_for_cpu(self.model)
        ends = self.model.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        accepted = inspect.signature(self.model.forward).parameters
        self.cache_keyword = "cache" if "cache" in accepted else "past_key_values"
        # Sliding windows and recurrent layers cannot take a mask of branches.
        layers = self._empty().cache.layers
        self.can_branch = "position_ids" in accepted and all(type(x) is transformers.DynamicLayer for x in layers)
        self._lock = threading.RLock()
        self._kept: OrderedDict[tuple[int, ...], State] = OrderedDict()

    def start(self, messages: list[tuple[str, str]]) -> State:
        """The prompt, with all before its last message taken from the cache.

        It is always cut at the same places, so rounding never depends on what was asked before.
        """
        ids = self.template.chat(messages)
        self.check_room(len(ids) + 1)
        state = self._empty()
        with self._lock:
            for count in sorted({int(messages[0][0] == "system"), len(messages) - 1} - {0}):
                other = self.template.chat([*messages[:count], (messages[count][0], "")])
                shared = tuple(os.path.commonprefix([ids[:-1], other[:-1]]))  # noqa: RUF071 (tokens, not paths)
                if len(shared) > state.done:
                    state = self._kept_prompt(shared, state)
        return self.fork(state, ids[state.done :])

    def check_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise lm15.ContextLengthError(f"The prompt takes {tokens:,} tokens and the model holds {self.context:,}")

    def fork(self, state: State, more: list[int]) -> State:
        if not self.can_branch:
            return State(copy.deepcopy(state.cache), state.seen, state.pending + more)
        cache = copy.copy(state.cache)  # Plain layers grow by concatenation, so their tensors can be shared.
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        return State(cache, state.seen, state.pending + more)

    def run(self, state: State, keep: list[int], vocabulary: list[int] | None = None, **layout: Any) -> torch.Tensor:
        """Run the pending tokens. Gives logits at the positions in `keep`, for `vocabulary` or for every token."""
        inputs = {"input_ids": torch.tensor([state.pending]), "logits_to_keep": torch.tensor(keep), **layout}
        with self._lock, torch.inference_mode():
            self.head.vocabulary = vocabulary
            inputs = {name: value.to(self.device) for name, value in inputs.items()}
            logits = self.model(**inputs, use_cache=True, **{self.cache_keyword: state.cache}).logits[0]
            self.head.vocabulary = None
        state.seen, state.pending = state.seen + state.pending, []
        return logits.float().cpu()

    def _empty(self) -> State:
        return State(transformers.DynamicCache(config=self.model.config), [], [])

    def _kept_prompt(self, ids: tuple[int, ...], before: State) -> State:
        if ids not in self._kept:
            state = self.fork(before, list(ids[before.done :]))
            self.run(state, [0], [0])
            self._kept[ids] = state
        self._kept.move_to_end(ids)
        while len(self._kept) > 2 and (len(self._kept) > _KEPT_PROMPTS or sum(map(len, self._kept)) > _KEPT_TOKENS):
            self._kept.popitem(last=False)
        return self._kept[ids]
