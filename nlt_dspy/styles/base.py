"""What all styles share: the prompt's frame, and the reading that they give."""

import math
import zlib
from abc import abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import accumulate
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Request, Response

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import current_day, date_note, takes_dates
from nlt_dspy.conversation.transcript import DEMO_BUDGET, HISTORY_BUDGET, gist, transcript
from nlt_dspy.errors import InvalidCallError, ReplyError
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.exchange import CUT_OFF, Exchange, chat
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.refusals import with_config
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.privacy import grounded
from nlt_dspy.program.row import Demo
from nlt_dspy.program.task import SCALES, Task
from nlt_dspy.signatures import field_names
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.listing import list_tool
from nlt_dspy.tools.tool import Call, NameIndex, Tool

UNKNOWN_VALUES = "Take values from the conversation. For a required value that it does not hold, write null."
TOP_LOGPROBS = 5  # The most that every provider allows.
_TOOLS_IN_A_DEMO = 4
_THINKING_FORM = {
    "none": [],
    "brief": ["Thinking: <one or two sentences>"],
    "steps": ["Thinking:", "1. <first step>", "2. <next step>"],
}


@dataclass
class Reading:
    """One reply, understood: an uncalibrated score for each tool that the model was shown."""

    scores: dict[str, float]
    basis: Basis | None  # None when a gate answered for the model.
    verdicts: dict[str, str] = field(default_factory=dict)
    thinking: str = ""
    reasons: dict[str, str] = field(default_factory=dict)
    calls: list[Call | Incomplete] | None = None
    short: bool = False  # The reply had only its YES lines.


@dataclass(frozen=True)
class StyleInput:
    """What one call of a style works with."""

    task: Task
    tools: Sequence[Tool]  # All of the task's, or a shortlist.
    conversation: Conversation
    notes: str = ""  # What the gate found.
    logprobs: bool = True
    nearest: bool = False  # The demos were chosen for this message.


class StyleExchange(Exchange[Reading]):
    uses_logprobs = False

    def __init__(self, given: StyleInput) -> None:
        self.input, self.style, self.tools = given, given.task.style, given.tools
        self.names = [tool.name for tool in self.tools]
        self.field_owners = tuple(given.task.names)
        self.shortlisted = len(self.tools) < len(given.task.tools)
        self.transcript, self.keeps_demos = self._text_of(given.conversation, HISTORY_BUDGET), not given.nearest
        self._needs_date = self.style.writes_calls and any(map(takes_dates, self.tools))
        if self._needs_date:
            self.transcript += date_note(current_day(), given.conversation)

    @abstractmethod
    def form(self) -> str:
        """The part of the prompt that says how to answer."""

    @abstractmethod
    def example(self, demo: Demo, tools: Sequence[Tool]) -> str | None:
        """A demo's right answer; None if the demo lacks what this style must show."""

    @abstractmethod
    def understand(self, response: Response) -> Reading:
        """Raises ReplyError unless the reply settles every tool."""

    def prompt(self, instructions: str, demos: list[Demo]) -> Prompt:
        examples = []
        for demo in demos:
            tools = self.tools_for(demo)
            if (answer := self.example(demo, tools)) is not None:
                asked = self.question(self.told(demo), tools)
                examples.append((asked, "\n".join([*self._thinking_for(demo), answer])))
        return chat(self.system(instructions), examples, self.asked)

    @property
    def asked(self) -> str:
        notes = f"\nA first look found: {self.input.notes}" if self.input.notes else ""
        return self.question(self.transcript + notes, self.tools)

    def told(self, demo: Demo) -> str:
        note = date_note(demo.today, demo.conversation) if self._needs_date else ""
        if absent := demo.unknown_among(tool.name for tool in self.tools_for(demo)):
            note += f"\n\n(Not available for this message: {', '.join(absent)})"  # Or it would teach "not needed".
        return self._text_of(demo.conversation, DEMO_BUDGET) + note

    def system(self, instructions: str) -> str:
        task = self.input.task
        role = f"You choose tools for {task.name}" + (f", an assistant for {task.context}" if task.context else "")
        # A shortlist goes with the message, so that all before it can be cached.
        parts = [
            f"{role.rstrip('.')}. {instructions}",
            "" if self.shortlisted else self.catalog(self.tools),
            self.form(),
        ]
        return "\n\n".join(filter(None, parts))

    def catalog(self, tools: Sequence[Tool]) -> str:
        listed = (list_tool(tool, self.style.listing, detailed=self.style.writes_calls) for tool in tools)
        return "Tools, and when to use each:\n" + "\n".join(listed)

    def reply_form(self, request: str, *lines: str) -> str:
        return "\n".join([request, *_THINKING_FORM[self.style.thinking], *lines])

    def plan(self) -> ReplyPlan:
        return {"max_tokens": self.needed_tokens()}

    def needed_tokens(self) -> int:
        """A small model that loses the form writes on to the limit, so that is no higher than a reply needs."""
        opening = 256 if self.style.writes_calls or self.style.thinking == "steps" else 96
        return opening + sum(8 + len(name) // 2 + 40 * self.style.reasons for name in self.names)

    def lead(self) -> ReplyPlan:
        """How the in-process model thinks before it is scored."""
        leads: dict[str, ReplyPlan] = {
            "brief": {"lead": "Thinking:"},
            "steps": {"lead": "Thinking:\n1.", "lead_lines": 4},
        }
        return leads.get(self.style.thinking, {})

    async def send(self, lm: dspy.BaseLM, request: Request, usage: Usage) -> Response:
        scored = capabilities(lm).follows_plans and not self.style.generate
        if self.uses_logprobs and self.input.logprobs and not scored:
            request = with_config(request, logprobs=TOP_LOGPROBS)
        return await super().send(lm, request, usage)

    def tokens_after_timeout(self) -> int | None:
        # A reply that is cut off is no outage, so it would keep the screen from standing in.
        return None if self.input.task.screen.fallback else self.needed_tokens()

    def read(self, response: Response) -> Reading:
        try:
            return self.understand(response)
        except ReplyError as error:
            if response.finish_reason == "length":
                raise type(error)(CUT_OFF) from None
            raise

    def fields(self, result: Reading) -> dict[str, Any]:
        values: dict[str, Any] = {"thinking": result.thinking} if self.style.thinking != "none" else {}
        fields, levels = field_names(self.field_owners), SCALES[self.style.scale]
        for name, score in result.scores.items():
            values[fields[name]] = result.verdicts.get(name) or levels[-1 if score >= 0.5 else 0]
        if self.style.reasons:
            values["reasons"] = result.reasons
        if self.style.writes_calls:
            values["calls"] = [call._asdict() for call in result.calls or () if isinstance(call, Call)]
        return values

    def scored_thinking(self, response: Response) -> str:
        thinking = (response.provider_data or {}).get("thinking", "")
        return f"1. {thinking}" if self.style.thinking == "steps" else thinking

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        return f"{self.catalog(tools)}\n\n{conversation}".lstrip() if self.shortlisted else conversation

    def tools_for(self, demo: Demo) -> Sequence[Tool]:
        """With a shortlist, a demo has a short one of its own, the same for every request."""
        if not self.shortlisted:
            return self.tools
        task, start = self.input.task, zlib.crc32(demo.message.encode())
        known = [name for name in demo.offered or () if name in task.by_name] or task.names
        others = [known[(start + step) % len(known)] for step in range(_TOOLS_IN_A_DEMO)]
        names = list(dict.fromkeys([*demo.tools, *others]))[: max(_TOOLS_IN_A_DEMO, len(demo.tools))]
        return [task.by_name[name] for name in sorted(names, key=task.names.index)]

    def _text_of(self, conversation: Conversation, budget: int) -> str:
        return transcript(conversation if self.style.writes_calls else gist(conversation), budget)

    def _thinking_for(self, demo: Demo) -> list[str]:
        verdict = f"It calls for {' and '.join(demo.tools) or 'none of the tools'}."
        if self.style.thinking == "steps":
            return [
                "Thinking:",
                demo.thinking or f"1. The message says: {' '.join(demo.message.split())[:100]}\n2. {verdict}",
            ]
        return [f"Thinking: {demo.thinking or verdict}"] if self.style.thinking == "brief" else []


def style_for(given: StyleInput) -> StyleExchange:
    """The style `grid` is the class `Grid` in `grid.py`, and so on."""
    kind = given.task.style.kind
    return getattr(import_module(f"nlt_dspy.styles.{kind}"), kind.title())(given)


class CallStyle(StyleExchange):
    """A style in which the model writes whole calls."""

    shown: Sequence[Demo] = ()

    async def run(self, lm: dspy.BaseLM, instructions: str, demos: list[Demo], options: Any, usage: Usage) -> Reading:
        self.shown = demos
        return await super().run(lm, instructions, demos, options, usage)

    def calls_of(self, demo: Demo) -> list[Call] | None:
        """None where the row names tools that take arguments but gives no calls."""
        if demo.calls is not None and {call.name for call in demo.calls} == set(demo.tools):
            return list(demo.calls)
        bare = not any(self.input.task.by_name[name].properties for name in demo.tools)
        return [Call(name, {}) for name in demo.tools] if bare else None

    def reading_of(self, written: list[tuple[Tool, dict[str, Any]]], thinking: str) -> Reading:
        for tool, arguments in written:
            if absent := [name for name in tool.required if name not in tool.completed(arguments)]:
                raise InvalidCallError(f"{tool.name}: {', '.join(absent)} is required (write null if it is unknown)")
        calls = [grounded(tool, arguments, self.input.conversation, self.shown) for tool, arguments in written]
        called = {call.name for call in calls}
        return Reading({name: float(name in called) for name in self.names}, "verdict", {}, thinking, {}, calls)


class Catalog:
    """Tools by the names that a model may write for them."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._names = NameIndex(self._tools)

    def get(self, name: str) -> Tool | None:
        return self._tools.get(self._names.get(name) or "")

    def __getitem__(self, name: str) -> Tool:
        if (tool := self.get(name)) is None:
            raise InvalidCallError(f"there is no tool called {name[:80].strip()!r}")
        return tool


class ReplyTokens:
    """A reply's tokens, lined up with its text by bytes, since a token may hold part of a character."""

    def __init__(self, response: Response, text: str) -> None:
        self._tokens, self._text = response.logprobs or (), text
        pieces = [bytes(t.bytes) if t.bytes else t.token.encode("utf-8", "replace") for t in self._tokens]
        self._ends = list(accumulate(map(len, pieces)))
        # Some servers also list the tokens of hidden reasoning, before the text.
        self._shift = b"".join(pieces).rfind(text.strip().encode("utf-8", "replace"))
        self._lead = len(text) - len(text.lstrip())

    def __bool__(self) -> bool:
        return self._shift >= 0

    def alternatives(self, offset: int) -> dict[str, float]:
        """The probability of each start of a word that the model weighed at this offset, in lower case."""
        if not self or offset < self._lead:
            return {}
        place = self._shift + len(self._text[self._lead : offset].encode("utf-8", "replace"))
        token = self._tokens[bisect_right(self._ends, place)]
        chances: dict[str, float] = defaultdict(float)
        # The chosen token's own figure can be a false 0.0, so the list's figure wins.
        for text, logprob in ({token.token: token.logprob} | {top.token: top.logprob for top in token.top}).items():
            if word := text.strip(" \t\n*`:-–—[(\"'.,").casefold():
                chances[word] += math.exp(min(logprob, 0.0))
        return chances


def share_of(options: list[str], chances: dict[str, float]) -> list[float]:
    """Each option's probability: that of the tokens which begin it."""
    folded = [option.casefold() for option in options]
    shares = [0.0] * len(options)
    for word, chance in chances.items():
        begun = [index for index, option in enumerate(folded) if option.startswith(word)]
        for index in begun:
            shares[index] += chance / len(begun)
    return shares
