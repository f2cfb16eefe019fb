"""Asking the model whether a word is an id, or only describes one."""

import re
from typing import Any

from dspy.adapters import Prompt
from dspy.lm15 import Response

from nlt_dspy.errors import ReplyError
from nlt_dspy.models.local.plan import Plan, Question
from nlt_dspy.program.row import Demo
from nlt_dspy.program.transcript import one_line
from nlt_dspy.selector.exchange import Exchange, chat, whole_text
from nlt_dspy.selector.parsers.reply import visible

_SYSTEM = (
    "A word of a message was taken for an id. Reply Yes if that word is the id itself, such as a name or a code. "
    "Reply No if it only describes which one is meant, so that the id must still be looked up."
)
_SHOWN = [
    ("Close the oldest ticket", "ticket_id", "oldest", "No"),
    ("Show the profile of marta", "account_id", "marta", "Yes"),
    ("Restart the broken server", "server_id", "broken server", "No"),
    ("Check me in, my reference is QXWPLM", "booking_id", "QXWPLM", "Yes"),
]


class IsId(Exchange[bool]):
    def __init__(self, message: str, parameter: str, word: str) -> None:
        self._asked = _question(message, parameter, word)

    def prompt(self, instructions: str, demos: list[Demo]) -> Prompt:
        return chat(_SYSTEM, [(_question(*shown[:3]), shown[3]) for shown in _SHOWN], self._asked)

    def plan(self) -> Plan:
        return {"questions": [Question(stem="", options=[["No"], ["Yes"]])]}

    def read(self, response: Response) -> bool:
        if (said := re.match(r"\W*(yes|no)\b", visible(whole_text(response)), re.I)) is None:
            raise ReplyError("the reply does not begin with Yes or No")
        return said[1].lower() == "yes"

    def fields(self, result: bool) -> dict[str, Any]:
        return {}


def _question(message: str, parameter: str, word: str) -> str:
    return f'Message: {one_line(message[:2000])}\nIs "{word}" the {parameter} itself?'
