"""Finding out whether the user asked for a tool that was selected."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dspy
from dspy.lm15 import Request, Response

from nlt_dspy.concurrency import off_loop
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.transcript import briefing, gist, one_line, transcript
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import ModelError, ReplyError
from nlt_dspy.lm.adapter import Fields, NltAdapter, chat
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.local.plan import Question, ReplyPlan
from nlt_dspy.lm.refusals import with_config
from nlt_dspy.lm.replies import visible
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Program
from nlt_dspy.screen.screen import Screened, screen_of
from nlt_dspy.screen.views import read
from nlt_dspy.styles.ask import ONE_WORD_TOKENS, chance_of_yes
from nlt_dspy.styles.logprobs import TOP_LOGPROBS
from nlt_dspy.tools.tool import Tool

SELECTED = 0.5  # The screen's score for a tool that it would pick.
_SPOKEN_OF = 0.25  # With less relevance, the encoder's stance on a tool is noise.
# The model is asked unless the encoder is this sure that the tool is asked for. A wrong change costs more than a look.
_CLEAR_CHANGE, _CLEAR_LOOKUP = 0.97, 0.8
_SURE = 0.9  # A model that gives its answer this chance prevails over the screen's score.
# The chance of a Yes that is needed where the screen hears this tool refused, or another. Set on development messages.
_IF_REFUSED, _IF_ANOTHER_IS = 0.97, 0.2
_IS_WANTED = (
    "An assistant is about to use a tool. Reply Yes if any part of the user's latest message asks for what the tool "
    "does, agrees to it, or needs it. Reply No if the user refuses it, takes it back, only mentions it, or wants only "
    "other things. Reply with one word."
)
_OFFER = (Turn("assistant", "Shall I go ahead?"),)  # The encoder hears a yes or a no only as a reply.
_TAXI, _PLANTS = ("Book taxi", "ordering a taxi"), ("Water plants", "watering the plants")
_DEMOS = [
    ("Don't get me a cab, just water the ferns.", _TAXI, "No"),
    ("Don't get me a cab, just water the ferns.", _PLANTS, "Yes"),
    ("The ride last week was great, thanks.", _TAXI, "No"),
    ("I can't walk to the station with these bags.", _TAXI, "Yes"),
    ("Get me a cab. On second thought I'll walk, so only check the weather.", _TAXI, "No"),
    ("Water the roses. Wait, no, it is raining.", _PLANTS, "No"),
    ("First tell me if it will rain. Then order a cab to the zoo, and text Jo 'Do not wait'.", _TAXI, "Yes"),
]
_FINDS_A_VALUE = (
    "An assistant lacks a value. Reply Yes if the tool only looks things up, and could find that value. "
    "Reply No if it could not, or if it changes something. Reply with one word."
)
_LOOKUP_DEMOS = [
    ("Book taxi", ("Find place", "searching for an address"), "Yes"),
    ("Book taxi", _PLANTS, "No"),
]


@dataclass(frozen=True)
class Consent:
    """What the user agreed to, in one conversation."""

    program: Program
    conversation: Conversation
    lm: Any
    usage: Usage
    system: str = ""
    screens: bool = False  # Use the screen even if it was not compiled.

    async def in_doubt(self, tool: Tool) -> bool:
        """Whether the encoder, or a compiled screen, gives a reason to ask the model."""
        clear = _CLEAR_LOOKUP if tool.read_only else _CLEAR_CHANGE
        return await self._chance_asked(tool) < clear or await self._screen_score(tool) < SELECTED

    async def is_wanted(self, tool: Tool) -> bool:
        """With no verdict the selection stands, unless the user or the model wavered. Then it raises ReplyError."""
        shown = [(_wanted(f"Message: {message}", *about), said) for message, about, said in _DEMOS]
        told = briefing(self.system) + transcript(gist(self.conversation))
        question = YesOrNo(_IS_WANTED, shown, _wanted(told, tool.name, tool.description))
        try:
            chance = await question.chance(self.lm, self.usage)
        except ReplyError:
            if question.hesitated or await self._has_reservation(tool):
                raise
            return True
        screen_has_a_say = 1 - _SURE < chance <= _IF_REFUSED
        return chance > (await self._chance_needed(tool) if screen_has_a_say else 0.5)

    async def _chance_needed(self, tool: Tool) -> float:
        """A weak model is seldom sure either way, and takes any "not" for a refusal. So the screen tips the balance."""
        reserved = await self._has_reservation(tool)
        if reserved and self.program.task.screen.use != "off":
            refused, requested = await off_loop(self._refused_and_requested)
            if tool.name in refused:
                return _IF_REFUSED
            if refused and tool.name in requested:
                return _IF_ANOTHER_IS
        needed = min(max(1 - await self._screen_score(tool), 1 - _SURE), _SURE)
        if reserved:
            needed = max(needed, 0.5)
        if self.program.fitted_for or self.conversation.steps:  # A compile or a result knows more than the screen.
            needed = min(needed, 0.5)
        return needed

    def _refused_and_requested(self) -> tuple[set[str], set[str]]:
        """The tools that the screen finds only spoken of, and those that it finds asked for."""
        if self._screened is None:
            return set(), set()
        scores, relevance = (
            self.program.scored.by_name(own) for own in (self._screened.scores, self._screened.relevance)
        )
        refused = {name for name in scores if scores[name] < relevance[name] / 2 and relevance[name] >= _SPOKEN_OF}
        spared = {tool.name for tool in self.program.task.tools if tool.min_recall}  # A refusal may not lower these.
        return refused, {name for name in scores if scores[name] >= SELECTED} - spared

    async def spares(self, tool: Tool, lacking: Sequence[str]) -> bool:
        """Whether a declined tool must run after all: it was confirmed, or it finds what the `lacking` tools need."""
        if await self._was_confirmed(tool):
            return True
        if lacking:
            shown = [(_finds(needing, *about), said) for needing, about, said in _LOOKUP_DEMOS]
            asked = _finds(" and ".join(dict.fromkeys(lacking)), tool.name, tool.description)
            with suppress(ReplyError):
                return await YesOrNo(_FINDS_A_VALUE, shown, asked).chance(self.lm, self.usage) > 0.5
        return False

    async def _was_confirmed(self, tool: Tool) -> bool:
        """Whether the message says yes to an offer of this tool."""
        if self.conversation.steps or not (screened := await off_loop(lambda: self._screened)) or not screened.reading:
            return False
        agrees = screened.reading.leans > SELECTED and screened.reading.assent > SELECTED
        return agrees and self.program.scored.by_name(screened.scores)[tool.name] >= SELECTED

    async def _has_reservation(self, tool: Tool) -> bool:
        return await self._chance_asked(tool) < _CLEAR_LOOKUP

    async def _chance_asked(self, tool: Tool) -> float:
        """That the message does not refuse, put off or only mention this tool, nor any other that it speaks of."""
        screened = await off_loop(lambda: self._screened)
        if not screened or screened.asked is None or (screened.reading and screened.reading.foreign):
            return _CLEAR_LOOKUP  # The encoder cannot tell, so a change gets a look.
        least = screened.asked[screened.relevance >= _SPOKEN_OF].min(initial=1)
        return min(least, self.program.scored.by_name(screened.asked)[tool.name])

    async def _screen_score(self, tool: Tool) -> float:
        """Without a screen, a score that leans neither way."""
        if not (self.program.screen or self.screens):
            return SELECTED
        screened = await off_loop(lambda: self._screened)
        return self.program.scored.by_name(screened.scores)[tool.name] if screened else SELECTED

    @cached_property
    def _screened(self) -> Screened | None:
        return _judged(self.program, self.conversation)


def screen_scores(program: Program, conversation: Conversation) -> dict[str, float] | None:
    """How far the screen finds each tool asked for. None if its embedder cannot be had."""
    screened = _judged(program, conversation)
    return program.scored.by_name(screened.scores) if screened else None


def _judged(program: Program, conversation: Conversation) -> Screened | None:
    try:
        return screen_of(program).judge([conversation])[0]
    except ModelError:
        return None


def _wanted(told: str, name: str, description: str) -> str:
    # The tool comes last, so that the questions about one message share all before it.
    question = "Does the user want this now, with or without other things?"
    return f"{told}\n\nThe tool: {name}: {one_line(description)}\n{question}"


def _finds(lacking: str, name: str, description: str) -> str:
    return f"Lacks a value: {lacking}\nThe tool: {name}: {one_line(description)}\nDoes this tool only look things up?"


class YesOrNo(NltAdapter):
    """A question with a fixed prompt, which no compile changes."""

    def __init__(self, system: str, examples: list[tuple[str, str]], question: str) -> None:
        super().__init__()
        self._prompt = chat(system, examples, question)
        self.hesitated = False  # A reply was cut off, or opened with a reservation.

    def plan(self) -> ReplyPlan:
        return {"questions": [Question(stem="", options=[["No"], ["Yes"]])]}

    def tokens_after_timeout(self) -> int:
        return ONE_WORD_TOKENS

    async def chance(self, lm: dspy.BaseLM, usage: Usage) -> float:
        """Of a Yes: 0 or 1 from a model that gives no probabilities."""
        return (await self.ask(lm, usage, {}, None, self._prompt))["chance"]

    def prepare(self, lm: dspy.BaseLM, request: Request) -> Request:
        request = super().prepare(lm, request)
        return request if capabilities(lm).follows_plans else with_config(request, logprobs=TOP_LOGPROBS)

    def parse(self, signature: Any, completion: Response) -> Fields:
        if "chances" in (data := completion.provider_data or {}):
            no, yes = data["chances"][0]
            return {"chance": float(yes / (no + yes))}
        try:
            return {"chance": chance_of_yes(completion)[0]}
        except ReplyError:
            opening = visible(completion.text or "").partition(".")[0]
            self.hesitated |= completion.finish_reason == "length" or read(Conversation(opening, _OFFER)).assent < 0
            raise
