"""What every parser does first."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dspy.lm15 import Response

from nlt_dspy import limits
from nlt_dspy.errors import ReplyError

_OPEN = r"<(?:think|thinking|reasoning)>|\[THINK\]|◁think▷"
_CLOSE = r"</(?:think|thinking|reasoning)>|\[/THINK\]|◁/think▷"
_PRIVATE = re.compile(rf"(?:{_OPEN}).*?(?:({_CLOSE})|\Z)", re.I | re.S)
_OPENED_BY_TEMPLATE = re.compile(rf"\A.*({_CLOSE})", re.I | re.S)
_STRUCTURE = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][{}]')
SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|hm+|hold on|hang on|on second thoughts?|correction|i mean|let me (?:re\w+|think|check))\b",
    re.I,
)
_THINKING_LABEL = re.compile(r"\A\W{0,8}(?:thinking|reasoning)\b[*_:]{0,5}", re.I)


def visible(reply: str) -> str:
    """The reply with a reasoning model's private text blanked out. Offsets stay as they were."""
    if len(reply) > limits.REPLY_CHARS:
        raise ReplyError(f"The reply has {len(reply):,} characters, over the limit of {limits.REPLY_CHARS:,}.")
    for private in (_PRIVATE, _OPENED_BY_TEMPLATE):  # A block that is never closed is cut off.
        reply = private.sub(lambda block: "\n" * len(block[0]) if block[1] else "", reply)
    return reply


def without_thinking(response: Response) -> Response:
    """For a reply that another library will parse, and that would take a rejected draft for the answer."""
    parts = (replace(part, text=visible(part.text)) if part.type == "text" else part for part in response.message.parts)
    return replace(response, message=replace(response.message, parts=tuple(parts)))


def thinking_in(text: str) -> str:
    return _THINKING_LABEL.sub("", text.strip()).strip()


def json_values(text: str) -> Iterator[Any]:
    """Each outermost JSON object or list in the text, whatever prose or fences surround it."""
    depth = start = 0
    for token in _STRUCTURE.finditer(text):
        if token[0] in ("{", "["):
            start, depth = start if depth else token.start(), depth + 1
        elif token[0] in ("}", "]") and depth:
            depth -= 1
            if not depth:
                try:
                    yield json.loads(text[start : token.end()])
                except (ValueError, RecursionError):
                    continue
