"""One question to a model and its answer: a prompt, a way to read the reply, and one retry."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

import dspy
from dspy.adapters import Prompt
from dspy.clients.requests import build_request
from dspy.lm15 import CacheConfig, Message, Request, Response

from nlt_dspy.conversation.turns import encodable
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.local.plan import PLAN, ReplyPlan
from nlt_dspy.lm.refusals import with_config
from nlt_dspy.lm.sending import Usage, limit_after_timeout, send
from nlt_dspy.program.row import Demo

T = TypeVar("T")
CUT_OFF = "the reply was cut off at the token limit"
_ECHOED_CHARS = 2000


class Exchange(ABC, Generic[T]):
    """Made for one call. All but `run` and `send` are pure."""

    keeps_demos = True  # Whether the next request will have the same ones, so that they are worth caching.

    @abstractmethod
    def prompt(self, instructions: str, demos: list[Demo]) -> Prompt: ...

    @abstractmethod
    def read(self, response: Response) -> T:
        """Raises ReplyError for a reply that cannot be used."""

    @abstractmethod
    def fields(self, result: T) -> dict[str, Any]:
        """The result as the signature's output fields, for traces and demos."""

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

    async def send(self, lm: dspy.BaseLM, request: Request, usage: Usage) -> Response:
        with limit_after_timeout(self.tokens_after_timeout()):
            response = await send(lm, request)
        usage.count(response)
        refusal = " ".join(part.text for part in response.message.parts if part.type == "refusal")
        if refusal or response.finish_reason == "content_filter":  # Asking again would only be refused again.
            raise ReplyError(
                f"{lm.model} refused this message: {refusal[:200] or 'its content filter stopped the reply.'}"
            )
        return response

    async def run(self, lm: dspy.BaseLM, instructions: str, demos: list[Demo], options: Any, usage: Usage) -> T:
        request = build_request(lm, self.prompt(instructions, demos), options)
        if capabilities(lm).follows_plans:
            request = with_config(request, extensions={**(request.config.extensions or {}), PLAN: self.plan()})
        elif capabilities(lm).marks_cache and request.config.cache is None:
            fixed = len(request.messages) - 2 if self.keeps_demos else -1
            cache = CacheConfig(prefix="stable") if fixed < 0 else CacheConfig(prefix_until_index=fixed)
            request = with_config(request, cache=cache)
        response = await self.send(lm, request, usage)
        try:
            return self.read(response)
        except ReplyError as error:
            usage.malformed += 1
            usage.retried += 1
            request = self.second_try(request, response, error)
        response = await self.send(lm, request, usage)
        try:
            return self.read(response)
        except ReplyError as error:
            usage.malformed += 1
            raise type(error)(f"{lm.model} gave no usable reply in two tries: {error}.") from None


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
