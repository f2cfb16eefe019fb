"""What the teacher is asked to write, and reading what it wrote."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dspy.lm15 import Response

from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.adapter import Fields, NltAdapter, chat, text_of
from nlt_dspy.lm.local.plan import ReplyPlan
from nlt_dspy.lm.replies import visible
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.task import Task
from nlt_dspy.screen.features import in_words
from nlt_dspy.tools.tool import Tool

PER_TOOL = 14
TOKENS_A_MESSAGE = 30
# Each kind's share of a tool's messages, and how it is asked for.
_KINDS = {
    "short": (4, "short messages that need {0}. Use different words in each."),
    "indirect": (3, "messages that need {0}, but only hint at it, without its main words."),
    "background": (3, "messages that first give a brief personal detail, and then need {0}."),
    "two tools": (2, "messages. Each one must hold two requests: first one for {0}, and then one for {1}."),
    "near miss": (2, "messages that share a word with {0}, but are about something else and do not need it."),
}
_NO_TOOL = (
    "messages in which a user only greets, thanks, agrees or says goodbye.",
    "requests that this assistant may well get, but that none of the tools covers.",
)
_LANGUAGES = "ar Arabic cs Czech da Danish de German el Greek en English es Spanish fi Finnish fr French he Hebrew"
_LANGUAGES += " hi Hindi id Indonesian it Italian ja Japanese ko Korean nl Dutch no Norwegian pl Polish pt Portuguese"
_LANGUAGES += " ro Romanian ru Russian sv Swedish th Thai tr Turkish uk Ukrainian vi Vietnamese zh Chinese"
_LISTED_TOOLS, _IN_A_REPLY = 24, 10
_MARKS = re.compile(r"^(?:[-*•]\s+|\d{1,2}(?:[.)]\s+|[.)、](?!\d)))?(?:\*\*[^*]{1,40}:\*\*:?|\*\*[^*]{1,40}\*\*:)?\s*")


@dataclass
class MessageRequest(NltAdapter):
    """A request for some messages of one kind, all with the same labels."""

    system: str
    wording: str
    kind: str
    tools: tuple[str, ...]
    count: int

    async def messages(self, lm: Any, options: Fields) -> list[str]:
        prompt = chat(self.system, [], f"Write {self.count} {self.wording}")
        return (await self.ask(lm, Usage(), options, None, prompt))["messages"]

    def plan(self) -> ReplyPlan:
        return {"max_tokens": TOKENS_A_MESSAGE * self.count}

    def parse(self, signature: Any, completion: Response) -> Fields:
        lines = visible(text_of(completion)).strip().splitlines()
        lines = [line.strip() for line in lines[: -1 if completion.finish_reason == "length" else None]]
        listed = [line for line in lines if _MARKS.sub("", line) != line] or lines  # The rest is the model's own talk.
        messages = [_MARKS.sub("", line).strip('"“”„«»*` ') for line in listed]
        if not (messages := [text for text in messages if re.search(r"\w", text) and text[-1] not in ":："]):
            raise ReplyError("the reply has no messages")
        return {"messages": messages[: self.count]}


def requests_for(task: Task, languages: Sequence[str], per_tool: int, seed: int) -> list[MessageRequest]:
    """Kind by kind, so that under a cap every tool gets some rows."""
    requests = [request for language in languages or [""] for request in _in_language(task, language, per_tool, seed)]
    return sorted(requests, key=lambda request: ["short", "no tool", *list(_KINDS)[1:]].index(request.kind))


def _in_language(task: Task, language: str, per_tool: int, seed: int) -> Iterator[MessageRequest]:
    system, draw, codes = _system(task), random.Random(seed), _LANGUAGES.split()
    name = dict(zip(codes[::2], codes[1::2], strict=True)).get(re.split("[-_]", language.lower())[0], language)
    ending = f" Write them in {name}." if name else ""
    for tool in task.tools:
        others = [other for other in task.tools if other is not tool] if task.max_tools != 1 else []
        for kind, (share, wording) in _KINDS.items():
            if (kind == "two tools" and not others) or (kind == "near miss" and task.min_tools):
                continue
            for count in _in_parts(math.ceil(share * per_tool / PER_TOOL), 2 if kind == "two tools" else _IN_A_REPLY):
                tools = [tool, *(draw.sample(others, 1) if kind == "two tools" else [])]
                request = wording.format(*(_about(needed) for needed in tools))
                names = () if kind == "near miss" else tuple(needed.name for needed in tools)
                yield MessageRequest(system, request + ending, kind, names, count)
    for wording in () if task.min_tools else _NO_TOOL:
        for count in _in_parts(min(max(6, per_tool * len(task.tools) // PER_TOOL), 50), 4):
            yield MessageRequest(system, wording + ending, "no tool", (), count)


def _in_parts(total: int, most: int) -> list[int]:
    return [min(most, total - start) for start in range(0, total, most)]


def _system(task: Task) -> str:
    about = f"{task.name}, an assistant" + (f" for {task.context.rstrip('.')}" if task.context else "")
    tools = task.tools[:: math.ceil(len(task.tools) / _LISTED_TOOLS)]
    return (
        f"You write test messages that users might send to {about}. "
        f"{'Its tools' if len(tools) == len(task.tools) else 'Some of its tools'}:\n"
        + "\n".join(f"- {in_words(tool.name)}: {tool.description[:300]}" for tool in tools)
        + "\n\nWrite as real users type, in under 15 words, and never name a tool. "
        "Give only the messages, as a numbered list."
    )


def _about(tool: Tool) -> str:
    said = f" ({tool.description[:1000].rstrip('.')})" if tool.description else ""
    return f'the tool "{in_words(tool.name)}"{said}' + "".join(f', such as "{text}"' for text in tool.examples[:1])
