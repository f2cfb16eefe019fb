"""One request to a decision model, with a question for each tool."""

from collections.abc import Sequence

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Message, Request, Response

from nlt_dspy.errors import InputError, ReplyError
from nlt_dspy.lm.adapter import Fields
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.decisions import chances_in, decision_request, most_questions
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.tools.listing import list_tool
from nlt_dspy.tools.tool import Tool

_QUESTION = "Does the message to judge need this tool?"


class Decide(StyleAdapter):
    """The prompt's first turn is the text to be judged, and each later one is a question.

    Some servers take no system prompt and no turns, so that text also holds the instructions and the demos.
    """

    def prompt(self, instructions: str, demos: Sequence[Demo]) -> Prompt:
        examples = [f"Example {number}:\n{self.example(demo, ())}" for number, demo in enumerate(demos, 1)]
        text = "\n\n".join([self.system(instructions), *examples, f"The message to judge:\n{self.asked}"])
        listed = (list_tool(self.task.by_name[name], self.style.listing, detailed=False) for name in self.names)
        return Prompt(messages=(Message.user(text), *(Message.user(f"{_QUESTION}\n{tool}") for tool in listed)))

    def form(self) -> str:
        return ""

    def catalog(self, tools: Sequence[Tool]) -> str:
        return ""  # Each question describes its own tool.

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        return f"{self.told(demo)}\nTools needed: {', '.join(demo.tools) or 'none'}"

    def tools_a_request(self, lm: dspy.BaseLM) -> int:
        return most_questions(lm)

    def prepare(self, lm: dspy.BaseLM, request: Request) -> Request:
        if capabilities(lm).follows_plans:
            raise InputError(f"The decide style needs a decision model, and {lm.model} is none. Use the ask style.")
        text, *questions = (message.text for message in request.messages)
        field_of = self.field_names()
        named = {field_of[name]: question for name, question in zip(self.names, questions, strict=True)}
        return decision_request(request.model, text, named)

    def second_try(self, request: Request, response: Response, error: ReplyError) -> Request:
        return request

    def read(self, response: Response) -> Fields:
        chances, field_of = chances_in(response), self.field_names()
        if missing := [name for name in self.names if field_of[name] not in chances]:
            raise ReplyError(f"the model refused, or did not answer, the question about {', '.join(missing[:20])}")
        return self.fields({name: chances[field_of[name]] for name in self.names}, "probabilities")
