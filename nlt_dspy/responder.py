"""The Response step: an answer from the message, the history and the tools' results."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dspy
from dspy import lm15
from dspy.adapters import Prompt

from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.transcript import inert, newest, one_line
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError, ReplyError
from nlt_dspy.lm import streaming
from nlt_dspy.lm.adapter import Fields, NltAdapter, text_of
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.models import ModelChoice, has_api_base, lacks_api_base, open_lm
from nlt_dspy.lm.replies import visible
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import NltModule, Predictor
from nlt_dspy.program.program import Learned
from nlt_dspy.program.row import Demo
from nlt_dspy.signatures import Respond
from nlt_dspy.tools.tool import as_text


class AgentContext(NamedTuple):
    """What an agent lends its responder, as the DSPy setting `nlt_agent`, so that `forward` keeps its arguments."""

    lm: dspy.BaseLM | None = None
    name: str = ""
    context: str = ""
    system: str = ""  # A gateway client's own instructions.


class AnswerPredictor(Predictor):
    demo_keys = ("text", "results")

    def __init__(self, model: ModelChoice, name: str, context: str) -> None:
        super().__init__(Respond)
        self.model, self._name, self._context = model, name, context
        self._saved_model: str | None = None
        self._needs_api_base = False
        self.owner: Callable[[], AgentContext] = AgentContext  # An Agent's, for a call that does not go through it.

    def _agent(self) -> AgentContext:
        return dspy.settings.get("nlt_agent") or self.owner()

    def default_lm(self) -> dspy.BaseLM | None:
        agent = self._agent()
        return agent.lm if agent.lm or agent.name else self.model.resolve(None)  # An agent may have no model.

    def adapter(self, lm: dspy.BaseLM | None, inputs: Mapping[str, Any]) -> NltAdapter:
        agent = self._agent()
        role = f"You are {self._name or agent.name or 'an assistant'}"
        if context := self._context or agent.context:
            role += f", an assistant for {context}"
        return Prose(role, agent.system)

    @property
    def own_lm(self) -> dspy.BaseLM | None:
        """The model that it was given or saved with, if any."""
        saved = open_lm(self._saved_model) if self._saved_model and not self.model.given else None
        if self._needs_api_base and not self.lm and lacks_api_base(saved, self._saved_model):
            raise InputError(
                f"The Responder was saved with {self._saved_model} on a server whose address is not saved. "
                "Give it again: Responder(dspy.LM(..., api_base=...))."
            )
        return self.lm or (self.model.resolve(None) if self.model.given else saved)

    @property
    def learned(self) -> Learned:
        if not self.model.given:
            return super().learned.but(model=self._saved_model, needs_api_base=self._needs_api_base)
        served = has_api_base(self.model.resolve(None))
        return super().learned.but(model=self.model.name(None), needs_api_base=served)

    def restore(self, learned: Learned) -> None:
        super().restore(learned)
        self._saved_model, self._needs_api_base = learned.model, learned.needs_api_base


class Responder(NltModule):
    """Writes the answer, as the prediction's `text`. In an Agent it uses the selector's model unless given `lm`."""

    def __init__(self, lm: str | dspy.BaseLM | None = None, *, name: str = "", context: str = "") -> None:
        super().__init__()
        self.respond = AnswerPredictor(ModelChoice(lm), name, context)

    def forward(self, message: str, history: Any = None, results: Mapping[str, Any] | None = None) -> dspy.Prediction:
        return blocking(Responder.aforward(self, message, history, results))  # A subclass's may call `forward`.

    async def aforward(
        self, message: str, history: Any = None, results: Mapping[str, Any] | None = None
    ) -> dspy.Prediction:
        if (lm := self.get_lm()) is None:
            raise InputError("An answer needs a model, and the screen alone has none. Name one, such as local.")
        conversation, usage = Conversation.of(message, history), Usage()
        inputs = conversation.inputs | {"results": dict(results or {})}
        can_stream = isinstance(lm.engine, str) or hasattr(lm.async_engine, "stream")
        sink = (streaming.SINK.get() or dspy.settings.send_stream) if can_stream else None
        with dspy.context(send_stream=sink), self.respond.adapter(lm, inputs).bound(usage):
            written = await self.respond.acall(lm=lm, **inputs)
        return dspy.Prediction(text=written.text, usage=usage)

    def stream(self, message: str, history: Any = None, results: Mapping[str, Any] | None = None) -> Iterator[Any]:
        """Pieces of text as they are written, then the prediction."""
        return streaming.stream(self, message=message, history=history, results=results)

    def astream(
        self, message: str, history: Any = None, results: Mapping[str, Any] | None = None
    ) -> AsyncIterator[Any]:
        return streaming.astream(self, message=message, history=history, results=results)

    def get_lm(self) -> dspy.BaseLM | None:
        return self.respond.lm or self.respond.default_lm()


class Prose(NltAdapter):
    """The conversation as chat turns, and the reply as plain text."""

    def __init__(self, role: str, system: str) -> None:
        super().__init__()
        self._role, self._system = role, system

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        turns, conversation = [], Conversation.of(inputs["message"], inputs.get("history"))
        for demo in demos:
            turns += [self._asked(demo.message, demo.results), lm15.Message.assistant(demo.text)]
        earlier = _with_results_told(newest(conversation.earlier))
        turns += [getattr(lm15.Message, turn.role)(turn.content) for turn in earlier]
        done = [(turn.tool or "tool", turn.content) for turn in newest(conversation.steps) if turn.role == "tool"]
        turns.append(self._asked(conversation.message, inputs.get("results"), done))
        opening = f"{self._role}. {' '.join(signature.instructions.split())}"
        return Prompt(system=f"{opening}\n\n{self._system}" if self._system else opening, messages=tuple(turns))

    def plan(self) -> ReplyPlan:
        return {"max_tokens": 200}

    def parse(self, signature: Any, completion: lm15.Response) -> Fields:
        if not (text := visible(text_of(completion)).strip()):
            raise ReplyError("the reply has reasoning but no answer")
        # Most of an answer is better than none, as long as the cut shows.
        return {"text": f"{text} […]" if completion.finish_reason == "length" else text}

    def _asked(self, message: str, results: Mapping[str, Any] | None, done: Any = ()) -> lm15.Message:
        found = (*done, *(results or {}).items())
        if told := "\n".join(one_line(f"- {name}: {as_text(result)}") for name, result in found):
            return lm15.Message.user(
                f"Message: {inert(message)}\n\nTool results:\n{told}\n\nReply to the message with these results."
            )
        return lm15.Message.user(inert(message))


def _with_results_told(turns: list[Turn]) -> list[Turn]:
    """Only user and assistant turns, which every chat template takes, and never two of a kind in a row."""
    told: list[Turn] = []
    for turn in turns:
        role, text = turn.role, inert(turn.content)
        if role == "tool":
            role, text = "user", one_line(f"(Result of {turn.tool or 'a tool'}: {turn.content})")
        if text.strip():
            told.append(Turn(role, f"{told.pop().content}\n\n{text}" if told and told[-1].role == role else text))
    return told
