"""`find_tools`: the tool with which a model finds those that were held back. The gateway and the adapters share it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

from nlt_dspy.program.program import Program
from nlt_dspy.screen.search import catalogs_of
from nlt_dspy.tools.definitions import offered

SEARCH_NAME = "find_tools"
FOUND = 5  # The most tools that one search finds.
SEARCH_TOOL_TOKENS = 190  # Of its definition, with the longest description.
_SUBJECT_CHARS = 300  # Every request pays for these.
_WORD = re.compile(r"[A-Z]?[a-z]+")
_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What the tool should do, in a few words."}},
    "required": ["query"],
    "additionalProperties": False,
}


def search_name(tools: Sequence[Any]) -> str:
    """A client's own tool keeps its name, and its calls."""
    name, taken = SEARCH_NAME, {offered(tool).name for tool in tools}
    while name in taken:
        name = f"nlt_{name}"
    return name


def search_tool(tools: Sequence[Any], searchable: Sequence[int]) -> dict[str, Any]:
    """Its name, description and parameters. A model seldom searches unless it knows what it might find."""
    names = tuple(offered(tools[place]).name for place in searchable)
    description = (
        f"Find more tools. Up to {len(names)} of your tools are not listed. They cover: {_subjects(names)}. "
        "If no listed tool fits what you need to do, call this before you answer. What it finds can then be called."
    )
    return {"name": search_name(tools), "description": description, "parameters": _PARAMETERS}


@lru_cache(maxsize=16)
def _subjects(names: tuple[str, ...]) -> str:
    """The names themselves if they fit, or else the words that most of them share."""
    if len(", ".join(names)) <= _SUBJECT_CHARS:
        return ", ".join(names)
    words = [word for word, _ in Counter(word for name in names for word in words_in(name)).most_common()]
    ends = accumulate(len(word) + len(", ") for word in words)
    return ", ".join(word for word, end in zip(words, ends, strict=True) if end <= _SUBJECT_CHARS)


def words_in(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def query_in(arguments: Any) -> str:
    """A small model may misname the parameter or break the JSON, so all the text that it gave is the query."""
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    values = arguments.values() if isinstance(arguments, dict) else [arguments]
    return " ".join(str(value) for value in values if value)


def find(program: Program, query: str, tools: Sequence[Any], among: Sequence[int], top: int = FOUND) -> list[int]:
    """Those of the places `among` whose tools best fit the query, best first. It is empty if none fits."""
    return catalogs_of(program)(tools).search(query, tools, among).found(top)


def search_result(found: Sequence[Any]) -> str:
    """What the model is told of the tools that a search found. Their definitions join the request's list."""
    if not found:
        return "No further tool fits. Search again in other words, use a tool that is listed, or answer without one."
    names = json.dumps([offered(tool).name for tool in found], ensure_ascii=False)
    return f"These tools can now be called: {names}. If none of them fits, search again in other words."
