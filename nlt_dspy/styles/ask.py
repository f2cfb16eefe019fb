"""One yes-or-no question for each tool."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Response

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.adapter import CUT_OFF, Fields, chat, text_of
from nlt_dspy.lm.local.plan import Question, ReplyPlan
from nlt_dspy.lm.replies import SECOND_THOUGHT, visible
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.logprobs import ReplyTokens, share_of
from nlt_dspy.tools.tool import Tool

# The name comes last, so that the questions share all their other tokens.
_OF_A_FIRST_MESSAGE = "Going by its description above, does any part of this message ask for what this tool does: {}?"
_OF_A_REPLY = "Does this message call for the tool {}?"  # "Yes, please" asks for nothing.
_NO_REASONS = "Reply with one word."  # Last, or a model explains each answer.
_ANSWER = re.compile(r"\W*+(?:(?:answer|verdict)\W++)?(yes|no)\b(?!\s*+(?:/|or\b)|[ -](?:idea|one|way)\b)", re.I)
_TURNS = re.compile(r"\W*+(?:but|or|well|although|however|unless|let)\b|\s*+(?:,|…|\.\.\.)\s*+\Z", re.I)
ONE_WORD_TOKENS = 8
_LISTED_WHOLE = 50  # A fixed list of so many tools is cached, so a shortlist then only limits the questions.


class Ask(StyleAdapter):
    """A server gets a request for each tool. The in-process model scores all the questions after one prompt."""

    uses_logprobs = True

    def tools_a_request(self, lm: dspy.BaseLM) -> int | None:
        return None if self.is_scored else 1

    def listed_tools(self, signature: Any) -> Sequence[Tool]:
        return self.task.tools if len(self.task.tools) <= _LISTED_WHOLE else super().listed_tools(signature)

    def form(self) -> str:
        return "You will be asked about one tool at a time."

    def prompt(self, instructions: str, demos: Sequence[Demo]) -> Prompt:
        examples = [pair for number, demo in enumerate(demos) for pair in self._shown(demo, number)]
        written = f"{_question(self.names[0], self.conversation)} {_NO_REASONS}"
        return chat(self.system(instructions), examples, f"{self.asked}\n\n{'' if self.is_scored else written}")

    def needed_tokens(self) -> int:
        return ONE_WORD_TOKENS

    def plan(self) -> ReplyPlan:
        if not self.is_scored:
            return super().plan()
        questions = [Question(stem="", options=[["No"], ["Yes"]]) for _ in self.names]
        return {"questions": questions, "endings": [_question(name, self.conversation) for name in self.names]}

    def read(self, response: Response) -> Fields:
        if "chances" in (data := response.provider_data or {}):
            scores = {name: yes for name, (_, yes) in zip(self.names, data["chances"], strict=True)}
            return self.fields(scores, "probabilities")
        score, basis = chance_of_yes(response)
        return self.fields({self.names[0]: score}, basis)

    def _shown(self, demo: Demo, number: int) -> list[tuple[str, str]]:
        """A Yes for a tool that it needs and, for every other demo, a No, so that a message does not mean Yes."""
        tools = self.tools_for(demo)
        asked, draw = self.question(self.told(demo), tools), zlib.crc32(demo.message.encode())
        needed, others = ([t.name for t in tools if (t.name in demo.tools) == wanted] for wanted in (True, False))
        others = [name for name in others if not demo.unknown_among([name])]
        picks = [(needed, "Yes"), (others if number % 2 or not needed else [], "No")]
        drawn = [(names[draw % len(names)], said) for names, said in picks if names]
        return [(f"{asked}\n\n{_question(name, demo.conversation)}", said) for name, said in drawn]


def chance_of_yes(response: Response) -> tuple[float, Basis]:
    said, tokens = _yes_or_no(response), ReplyTokens(response)
    shares, verdict = share_of(["No", "Yes"], tokens.alternatives(said.start(1))), said[1].lower() == "yes"
    return shares[1] / sum(shares) if shares[verdict] else float(verdict), "probabilities" if tokens else "verdict"


def _yes_or_no(response: Response) -> re.Match[str]:
    """The word that opens the reply, as group 1. Raises ReplyError unless it is the model's last word on the matter."""
    text = text_of(response)
    if (said := _ANSWER.match(visible(text))) is None:
        raise ReplyError("the reply does not begin with Yes or No")
    rest = said.string[said.end() :]
    if response.finish_reason == "length":
        # A limit that small was set to get one word. After more, the word may open unfinished thinking.
        is_long = (response.usage.output_tokens or len(text) // 4) > ONE_WORD_TOKENS
        if is_long or SECOND_THOUGHT.search(rest) or _TURNS.match(rest):
            raise ReplyError(CUT_OFF)
    elif SECOND_THOUGHT.match(rest.lstrip(" \n,.!…*-–—")):
        raise ReplyError("the reply takes back its first word")
    return said


def _question(tool: str, conversation: Conversation) -> str:
    return "Answer Yes or No. " + (_OF_A_REPLY if conversation.history else _OF_A_FIRST_MESSAGE).format(tool)
