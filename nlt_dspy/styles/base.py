"""The adapter that each style builds on: the prompt's frame, and the fields that a reply gives."""

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Request, Response

from nlt_dspy.concurrency import together
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import current_day, date_note, takes_dates
from nlt_dspy.conversation.transcript import DEMO_BUDGET, HISTORY_BUDGET, gist, transcript
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.adapter import CUT_OFF, Fields, NltAdapter, chat
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.refusals import with_config
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.row import Demo
from nlt_dspy.program.scored import named_as_in
from nlt_dspy.program.task import SCALES, Task
from nlt_dspy.signatures import Verdict, edited_descriptions, field_names
from nlt_dspy.styles.logprobs import TOP_LOGPROBS
from nlt_dspy.tools.listing import list_tool
from nlt_dspy.tools.tool import Tool

_REQUESTS_AT_ONCE = 16
_TOOLS_IN_A_DEMO = 4
_THINKING_FORM = {
    "none": [],
    "brief": ["Thinking: <one or two sentences>"],
    "steps": ["Thinking:", "1. <first step>", "2. <next step>"],
}


class StyleAdapter(NltAdapter):
    """Asks about the tools that have a field in the signature. A style writes `form`, `example` and `read`."""

    uses_logprobs = False
    is_scored = False  # The in-process model gives each option's probability, and writes no verdict.
    part: list[str] | None = None  # The tools of this request, where one call takes several.

    def __init__(self, task: Task, logprobs: bool = True, keeps_demos: bool = True) -> None:
        super().__init__()
        self.task, self.style, self.logprobs, self.keeps_demos = task, task.style, logprobs, keeps_demos

    def form(self) -> str:
        """The part of the prompt that says how to answer."""
        raise NotImplementedError

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str | None:
        """A demo's right answer; None if the demo lacks what this style must show."""
        raise NotImplementedError

    def read(self, response: Response) -> Fields:
        """Raises ReplyError unless the reply settles every tool."""
        raise NotImplementedError

    def format(self, signature: Any, demos: Sequence[Demo], inputs: Fields) -> Prompt:
        self.task, self.demos = self.task.with_descriptions(edited_descriptions(signature, self.task)), demos
        self.conversation = named_as_in(self.task, Conversation.of(inputs.get("message"), inputs.get("history")))
        self.names = self.part or self.names_in(signature)
        self.tools = self.listed_tools(signature)
        self.shortlisted = len(self.tools) < len(self.task.tools)
        self._needs_date = self.style.writes_calls and any(map(takes_dates, self.tools))
        told = self._text_of(self.conversation, HISTORY_BUDGET)
        if self._needs_date:
            told += date_note(current_day(), self.conversation)
        if inputs.get("notes"):
            told += f"\nA first look found: {inputs['notes']}"
        self.asked = self.question(told, self.tools)
        return self.prompt(signature.instructions, demos)

    def parse(self, signature: Any, completion: Response) -> Fields:
        try:
            return self.read(completion)
        except ReplyError as error:
            if completion.finish_reason == "length":
                raise type(error)(CUT_OFF) from None
            raise

    async def acall(
        self, lm: Any, lm_kwargs: Fields, signature: Any, demos: list[Demo], inputs: Fields
    ) -> list[Fields]:
        async def ask_about(part: list[str]) -> Fields:
            adapter = copy.copy(call)
            adapter.part = part
            return (await NltAdapter.acall(adapter, lm, lm_kwargs, signature, demos, inputs))[0]

        call, names = copy.copy(self), self.names_in(signature)
        call.is_scored = capabilities(lm).follows_plans and not self.style.generate
        size = call.tools_a_request(lm) or len(names)
        first, *others = (names[start : start + size] for start in range(0, len(names), size))
        # The first goes alone, so that the others find their prefix cached, and know what the server refuses.
        fields = dict(await ask_about(first))
        for start in range(0, len(others), _REQUESTS_AT_ONCE):
            for answered in await together(map(ask_about, others[start : start + _REQUESTS_AT_ONCE])):
                fields |= answered
        if "tools" in signature.output_fields:
            field_of = self.field_names()
            fields["tools"] = [name for name in names if fields[field_of[name]].is_yes]
        return [fields]

    def tools_a_request(self, lm: dspy.BaseLM) -> int | None:
        """None if one request asks about them all."""
        return None

    def field_names(self) -> dict[str, str]:
        return field_names(self.task)

    def names_in(self, signature: Any) -> list[str]:
        asked = signature.output_fields
        return [name for name, field in self.field_names().items() if field in asked]

    def listed_tools(self, signature: Any) -> Sequence[Tool]:
        """Those that the prompt describes."""
        return [self.task.by_name[name] for name in self.names_in(signature)]

    def prompt(self, instructions: str, demos: Sequence[Demo]) -> Prompt:
        examples = []
        for demo in demos:
            tools = self.tools_for(demo)
            if (answer := self.example(demo, tools)) is not None:
                asked = self.question(self.told(demo), tools)
                examples.append((asked, "\n".join([*self._thinking_for(demo), answer])))
        return chat(self.system(instructions), examples, self.asked)

    def told(self, demo: Demo) -> str:
        note = date_note(demo.today, demo.conversation) if self._needs_date else ""
        if absent := demo.unknown_among(tool.name for tool in self.tools_for(demo)):
            note += f"\n\n(Not available for this message: {', '.join(absent)})"  # Or it would teach "not needed".
        return self._text_of(demo.conversation, DEMO_BUDGET) + note

    def system(self, instructions: str) -> str:
        task = self.task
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
        line = 48 if self.style.reasons else 8
        return opening + sum(line + len(name) // 2 for name in self.names)

    def lead(self) -> ReplyPlan:
        """How the in-process model thinks before it is scored."""
        leads: dict[str, ReplyPlan] = {
            "brief": {"lead": "Thinking:"},
            "steps": {"lead": "Thinking:\n1.", "lead_lines": 4},
        }
        return leads.get(self.style.thinking, {})

    def prepare(self, lm: dspy.BaseLM, request: Request) -> Request:
        request = super().prepare(lm, request)
        wanted = self.uses_logprobs and self.logprobs and not self.is_scored
        return with_config(request, logprobs=TOP_LOGPROBS) if wanted else request

    def tokens_after_timeout(self) -> int | None:
        # A reply that is cut off is no outage, so it would keep the screen from standing in.
        return None if self.task.screen.fallback else self.needed_tokens()

    def fields(
        self, scores: Mapping[str, float], basis: Basis, thinking: str = "", words: Mapping[str, str] | None = None
    ) -> Fields:
        """A tool that is not in `words` gets the end of the scale that its score is nearer to."""
        fields: Fields = {"thinking": thinking} if thinking or self.style.thinking != "none" else {}
        field_of, levels = self.field_names(), SCALES[self.style.scale]
        for name, score in scores.items():
            word = (words or {}).get(name) or levels[-1 if score >= 0.5 else 0]
            fields[field_of[name]] = Verdict.of(word, score, basis)
        return fields

    def scored_thinking(self, response: Response) -> str:
        thinking = (response.provider_data or {}).get("thinking", "")
        return f"1. {thinking}" if self.style.thinking == "steps" else thinking

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        return f"{self.catalog(tools)}\n\n{conversation}".lstrip() if self.shortlisted else conversation

    def tools_for(self, demo: Demo) -> Sequence[Tool]:
        """With a shortlist, a demo has a short one of its own, the same for every request."""
        if not self.shortlisted:
            return self.tools
        task, start = self.task, zlib.crc32(demo.message.encode())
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
