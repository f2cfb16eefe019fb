"""Carrying out one request on the in-process model: generating text, optionally held to a JSON Schema."""

import random
from collections.abc import Iterator
from functools import cache
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
from dspy import lm15

from nlt_dspy.lm.local.batching import State
from nlt_dspy.lm.local.network import Network
from nlt_dspy.lm.local.plan import PLAN, ReplyPlan
from nlt_dspy.lm.local.scoring import chances
from nlt_dspy.lm.local.template import Chat

_REPLY_TOKENS = 512  # Where neither the caller nor the plan sets a limit.
_LINE_TOKENS = 48  # For one line of thinking, or one reason.
_REASONING_TOKENS = 2048  # Added for a model that thinks first.
_GUESSES = {4: 10, 2: 6, 1: 2}  # The more tokens match, the further the guess goes.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


class Reply:
    def __init__(self, network: Network, request: lm15.Request) -> None:
        if request.tools and not network.template.takes_tools:
            raise lm15.UnsupportedFeatureError("This model's chat template has no native tools. Use the json style")
        self._network, self._request = network, request
        self._plan: ReplyPlan = (request.config.extensions or {}).get(PLAN, {})
        reasoning, free = request.config.reasoning, not {"questions", "schema"} & self._plan.keys()
        self._thinking = free and reasoning is not None and not reasoning.is_off
        chat = Chat(_messages(request), list(map(_tool, request.tools)) or None, self._thinking)
        if "endings" in self._plan:
            ids, self._openings = network.template.branches(chat, self._plan["endings"])
        else:
            ids, self._openings = network.template.chat(chat), [[] for _ in self._plan.get("questions", ())]
        self._state = network.start(chat, ids)
        self._read, self._cached, self._written = len(ids) + sum(map(len, self._openings)), self._state.done, 0
        self._data: dict[str, Any] = {}
        self._writer: Writer | None = None

    def pieces(self) -> Iterator[str]:
        if "questions" in self._plan:
            yield self._score()
            return
        usual = self._plan.get("max_tokens", _REPLY_TOKENS) + (_REASONING_TOKENS if self._thinking else 0)
        limit = self._request.config.max_tokens or usual
        self._writer = Writer(self._network, self._state, self._request.config, limit)
        if "schema" in self._plan:
            self._writer.hold_to(self._plan["schema"])
        said, until = "", self._plan.get("until")
        for piece in self._writer:
            yield piece
            said += piece
            self._writer.ended |= bool(until and f"\n{until}" in said)
        self._written = len(self._writer.tokens)

    def response(self, text: str) -> lm15.Response:
        writer = self._writer
        return lm15.Response(
            id=None,
            model=self._request.model,
            message=lm15.Message.assistant(text),
            finish_reason="length" if writer and not writer.ended else "stop",
            usage=lm15.Usage(self._read, self._written, cache_read_tokens=self._cached),
            logprobs=tuple(writer.logprobs) if writer and writer.logprobs else None,
            provider_data=self._data or None,
        )

    def _score(self) -> str:
        state, questions, opening = self._state, self._plan["questions"], ""
        if lead := self._plan.get("lead"):
            self._network.run(state, [0], [0])
            thinking = self._write_lines(state, lead, self._plan.get("lead_lines", 1))
            self._data["thinking"], opening = thinking.strip(), f"{lead}{thinking}\n"
            state = self._network.fork(state, self._network.template.text(opening))
        found = chances(self._network, state, questions, self._openings, self._plan.get("in_turn", False))
        self._data["chances"] = found
        lines = [q["stem"] + q["options"][p.index(max(p))][0] for q, p in zip(questions, found, strict=True)]
        if self._plan.get("reasons"):
            self._network.run(state, [0], [0])
            self._data["reasons"] = [self._write_lines(state, f"{line} (", 1).strip(" )") for line in lines]
        return opening + "\n".join(lines)

    def _write_lines(self, state: State, start: str, count: int) -> str:
        """Up to `count` lines after `start`, stopping short of the first question's line."""
        state = self._network.fork(state, self._network.template.text(start))
        writer, text = Writer(self._network, state, self._request.config, _LINE_TOKENS * count), ""
        stems = tuple(f"\n{question['stem']}" for question in self._plan["questions"])
        for piece in writer:
            text += piece
            if text.lstrip().count("\n") >= count or any(stem in text for stem in stems):
                text = text.rpartition("\n")[0]
                break
        self._written += len(writer.tokens)
        return text.rstrip()


def _messages(request: lm15.Request) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{"role": "system", "content": request.system}] if request.system else []
    for message in request.messages:
        calls = [part for part in message.parts if part.type == "tool_call"]
        results = [part for part in message.parts if part.type == "tool_result"]
        found += [{"role": "tool", "tool_call_id": r.id, "name": r.name, "content": r.content[0].text} for r in results]
        if not results:
            found.append({"role": message.role, "content": message.text or ""})
        if calls:
            made = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.input}} for c in calls]
            found[-1]["tool_calls"] = made
    return found


def _tool(tool: lm15.FunctionTool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters}
    return {"type": "function", "function": function}


class Lookahead:
    """Speculative decoding by prompt lookup: a guess is copied from earlier text, and checked in one pass."""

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


class Writer:
    """Writes on from a state. Iterating gives the text in pieces; `ended` says whether the model finished."""

    def __init__(self, network: Network, state: State, config: lm15.Config, limit: int) -> None:
        self._network, self._state, self._config = network, state, config
        self._limit = min(limit, network.context - len(state))
        self._random = random.Random(config.seed)
        self._lookahead = Lookahead(network, state)
        self._matcher: Any = None
        self.tokens: list[int] = []
        self.logprobs: list[lm15.TokenLogprob] = []
        self.ended = False

    def hold_to(self, schema: dict[str, Any]) -> None:
        """A schema that llguidance cannot compile leaves the text free; the host validates it either way."""
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_SPACING)
        matcher = llguidance.LLMatcher(_vocabulary(self._network), grammar, log_level=0)
        self._matcher = None if matcher.is_error() else matcher

    def __iter__(self) -> Iterator[str]:
        said = ""
        while len(self.tokens) < self._limit and not self.ended:
            # Tokens that the schema forces ride along with the next pass.
            tokens = (self._matcher.compute_ff_tokens() if self._matcher else None) or [self._choose()]
            self.ended = tokens[0] in self._network.ends
            if not self.ended:
                self.tokens += tokens
                self._state.pending += tokens
                self.ended = bool(self._matcher and self._matcher.consume_tokens(tokens) and self._matcher.is_stopped())
            text = self._network.template.decode(self.tokens)
            if len(text) > len(said) and not text.endswith("\ufffd"):  # Else half of a character has arrived.
                yield text[len(said) :]
                said = text

    def _choose(self) -> int:
        logits = self._lookahead.next_logits()
        if self._matcher:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)
        if self._config.temperature:
            # torch.multinomial draws a number for every token, which would hold up the whole batch.
            scaled = logits.numpy() / self._config.temperature
            odds = np.exp(scaled - scaled.max()).cumsum(dtype=np.float64)
            token = int(odds.searchsorted(self._random.random() * odds[-1], "right"))
        else:
            token = int(logits.numpy().argmax())
        if self._config.logprobs is not None and token not in self._network.ends:
            self.logprobs.append(self._logprob(token, logits.log_softmax(0), self._config.logprobs))
        return token

    def _logprob(self, token: int, logprobs: torch.Tensor, count: int) -> lm15.TokenLogprob:
        def spell(token: int) -> str:
            return self._network.template.decode([*self.tokens[-1:], token]).removeprefix(before)

        before = self._network.template.decode(self.tokens[-1:])  # Some tokenizers drop a lone token's space.
        top = [lm15.TopLogprob(spell(i), float(logprobs[i])) for i in logprobs.topk(count).indices.tolist()]
        return lm15.TokenLogprob(spell(token), float(logprobs[token]), top=tuple(top))


@cache
def _vocabulary(network: Network) -> Any:
    size = max(len(network.tokenizer), network.head.weight.shape[0])
    return llguidance.hf.from_tokenizer(network.tokenizer, n_vocab=size, eos_token=sorted(network.ends))
