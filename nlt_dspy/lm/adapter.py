"""The base of each step's `dspy.Adapter`: it sends the prompt, and asks once more if the reply is unusable."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import dspy
from dspy.adapters import Prompt
from dspy.clients.requests import build_request
from dspy.lm15 import CacheConfig, Message, Request, Response

from nlt_dspy.concurrency import blocking
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm import cache
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.local.plan import PLAN, ReplyPlan
from nlt_dspy.lm.refusals import with_config, with_extensions
from nlt_dspy.lm.sending import Usage, send
from nlt_dspy.program.row import Demo
from nlt_dspy.tokenizer import encodable

Fields = dict[str, Any]
CUT_OFF = "the reply was cut off at the token limit"
_ECHOED_CHARS = 2000


class NltAdapter(dspy.Adapter):
    """A subclass writes `format` and `parse`. Each call works on a copy, so `format` may note what `parse` needs."""

    keeps_demos = True  # Whether the next request will have the same ones, so that they are worth caching.

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        raise NotImplementedError

    def parse(self, signature: Any, completion: Response) -> Fields:
        """Takes the whole response, for its logprobs and tool calls. Raises ReplyError if it cannot be used."""
        raise NotImplementedError

    def bound(self, usage: Usage) -> AbstractContextManager[None]:
        """Predictors use this adapter inside the block. Set globally, it would break the optimizers' own prompts."""
        return dspy.context(adapter=self, nlt_usage=usage)

    def __call__(self, lm: Any, lm_kwargs: Fields, signature: Any, demos: list[Demo], inputs: Fields) -> list[Fields]:
        return blocking(self.acall(lm, lm_kwargs, signature, demos, inputs))

    async def acall(
        self, lm: Any, lm_kwargs: Fields, signature: Any, demos: list[Demo], inputs: Fields
    ) -> list[Fields]:
        call, usage = copy.copy(self), dspy.settings.get("nlt_usage") or Usage()
        return [await call.ask(lm, usage, lm_kwargs, signature, call.format(signature, demos, inputs))]

    async def ask(
        self, lm: dspy.BaseLM, usage: Usage, options: Mapping[str, Any], signature: Any, prompt: Prompt
    ) -> Fields:
        self.usage = usage
        request = self.prepare(lm, build_request(lm, prompt, options))
        key = cache.key_for(lm, request, options)
        if key and (cached := cache.get(key)):
            return self.parse(signature, cached)
        response = await self.send(lm, request)
        try:
            fields = self.parse(signature, response)
        except ReplyError as error:
            usage.malformed += 1
            usage.retried += 1
            response = await self.send(lm, self.second_try(request, response, error))
            try:
                fields = self.parse(signature, response)
            except ReplyError as again:
                usage.malformed += 1
                raise type(again)(f"{lm.model} gave no usable reply in two tries: {again}.") from None
        if key:
            cache.put(key, response)
        return fields

    def prepare(self, lm: dspy.BaseLM, request: Request) -> Request:
        """Adds to the request what this model needs beside the prompt."""
        if capabilities(lm).follows_plans:
            return with_extensions(request, {PLAN: self.plan()})
        if capabilities(lm).marks_cache and request.config.cache is None:
            fixed = len(request.messages) - 2 if self.keeps_demos else -1
            mark = CacheConfig(prefix="stable") if fixed < 0 else CacheConfig(prefix_until_index=fixed)
            return with_config(request, cache=mark)
        return request

    def plan(self) -> ReplyPlan:
        """What to ask of the in-process model beyond plain text."""
        return {}

    def tokens_after_timeout(self) -> int | None:
        """The limit for a try that follows a timeout, in case the model was writing on and on."""
        return None

    def second_try(self, request: Request, response: Response, error: ReplyError) -> Request:
        """The same request, followed by the bad reply, what was wrong with it, and the question again."""
        said = encodable(response.text or "").strip()[:_ECHOED_CHARS] or "(no text)"
        again = f"That reply cannot be used: {error}. Answer again, exactly in the form asked for.\n\n"
        question = Message.user(encodable(again) + (request.messages[-1].text or ""))
        return replace(request, messages=(*request.messages, Message.assistant(said), question))

    async def send(self, lm: dspy.BaseLM, request: Request) -> Response:
        response = await send(lm, request, self.tokens_after_timeout())
        self.usage.count(response)
        refusal = " ".join(part.text for part in response.message.parts if part.type == "refusal")
        if refusal or response.finish_reason == "content_filter":  # Asking again would only be refused again.
            raise ReplyError(
                f"{lm.model} refused this message: {refusal[:200] or 'its content filter stopped the reply.'}"
            )
        return response

    def with_decisions(self, fields: Any) -> Self:
        """Without this hook, `dspy.Predict` would put its own adapter in our place for a decision model."""
        return self


def text_of(response: Response) -> str:
    text = "".join(part.text for part in response.message.parts if part.type == "text")
    if not text.strip():
        hint = " (reasoning may have used up max_tokens)" if response.finish_reason == "length" else ""
        raise ReplyError(f"the reply has no text{hint}")
    return text


def whole_text(response: Response) -> str:
    """For a reply that would look complete even if it stopped early."""
    if response.finish_reason == "length":
        raise ReplyError(CUT_OFF)
    return text_of(response)


def asking_instead(request: Request, question: str) -> Request:
    """For a second try that does not show the bad reply, since a small model would repeat it."""
    return replace(request, messages=(*request.messages[:-1], Message.user(encodable(question))))


def chat(system: str, examples: list[tuple[str, str]], question: str) -> Prompt:
    shown = [turn for asked, answered in examples for turn in (Message.user(asked), Message.assistant(answered))]
    return Prompt(system=system, messages=(*shown, Message.user(question)))
