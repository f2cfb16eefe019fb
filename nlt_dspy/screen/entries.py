"""What the search knows of one tool: its texts, their vectors, and the pieces of their words."""

import re
import threading
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from nlt_dspy import limits
from nlt_dspy.conversation.messages import encodable
from nlt_dspy.screen.encoder import Encoder, unit
from nlt_dspy.screen.features import in_words, words_in
from nlt_dspy.tools.offered import definition_of
from nlt_dspy.tools.tool import Tool, name_key

TOKEN_SCALE = 127  # Token vectors are kept in 8 bits.
_PIECE_CHARS = 4
# Bounds on the time and memory for one tool.
_TEXT_CHARS, _EMBEDDED_CHARS, _PARAMETER_CHARS, _OUTLINE_CHARS = 2000, 500, 300, 120
_MOST_PARAMETERS, _MOST_CHOICES, _MOST_EMBEDDED, _CHOICE_CHARS = 30, 20, 10, 60
_SORTING = {"sort", "sortby", "sortorder", "order", "orderby", "direction"}  # Their choices name no job.
_SENTENCE_END, _SENTENCE_WORDS = re.compile(r"(?<=[.!?])\s+|[。\n]"), 3


class SearchEntry(NamedTuple):
    name: str
    server: str
    description: str
    parameters: str  # Their names, then their choices, then their descriptions.
    choices: tuple[str, ...]  # The values of its enums. One tool often does several jobs, chosen by such a value.
    extras: tuple[str, ...]  # What only the program knows: examples, and its own description.

    @property
    def title(self) -> str:
        has_server = name_key(self.server) in name_key(self.name)
        return " ".join(in_words(self.name if has_server else f"{self.server} {self.name}").split())


class Indexed(NamedTuple):
    name: np.ndarray
    summary: np.ndarray  # Of the name and the description's first sentence.
    parameters: np.ndarray
    passages: np.ndarray  # Of the name and description, and then of each choice and extra.
    tokens: np.ndarray  # Of the name and description.
    pieces: np.ndarray  # Their hashes, each once.
    counts: np.ndarray


def entry_of(tool: Any, own: Tool | None) -> SearchEntry:
    """`own` is the program's tool of that name. A schema may be malformed, since nothing has checked it."""
    name, description, properties = definition_of(tool)
    keys, notes, values, choices = [], [], [], []
    for key, schema in islice(properties.items(), _MOST_PARAMETERS):
        keys.append(str(key))
        if isinstance(schema, dict):
            notes.append(str(schema.get("description") or "")[:_PARAMETER_CHARS])
            if isinstance(listed := schema.get("enum"), list):
                texts = [value[:_CHOICE_CHARS] for value in listed[:_MOST_CHOICES] if isinstance(value, str)]
                values += texts
                choices += [] if name_key(str(key)) in _SORTING else texts
    server = tool.get("server") if isinstance(tool, Mapping) else getattr(tool, "server", "")
    extras = getattr(tool if isinstance(tool, Tool) else own, "examples", ())
    if own:
        server, description = server or own.server, description or own.description
        extras = (own.description, *extras) if own.description not in ("", description) else extras
    return SearchEntry(
        name[: limits.NAME_CHARS],
        server[: limits.NAME_CHARS] if isinstance(server, str) else "",
        description[:_TEXT_CHARS],
        " ".join([*keys, *values, *notes])[:_TEXT_CHARS],
        tuple(choices[:_MOST_EMBEDDED]),
        extras[:_MOST_EMBEDDED],
    )


@cached(LRUCache(2 * limits.TOOLS), condition=threading.Condition())
def indexed(encoder: Encoder, entry: SearchEntry) -> Indexed:
    """Each tool is embedded once, though lists change and several searches may come at the same time."""
    title = entry.title
    whole = f"{title}: {entry.description}" if entry.description else title
    sentences = (own for own in _SENTENCE_END.split(entry.description) if len(own.split()) >= _SENTENCE_WORDS)
    summary = f"{title}: {first.strip()}" if (first := next(sentences, "")) else whole
    outline = entry.parameters[:_OUTLINE_CHARS]  # Embedding all of it doubles the time, and finds no more.
    parameters = f"{title}: {in_words(outline)}" if outline else whole
    choices = [f"{title}: {in_words(choice)}" for choice in entry.choices]
    texts = [encodable(text[:_EMBEDDED_CHARS]) for text in (title, summary, parameters, whole, *choices, *entry.extras)]
    distinct = list(dict.fromkeys(texts))
    windows = {text: own[0] for text, own in zip(distinct, encoder.windows(distinct), strict=True)}
    vectors = unit(np.array([windows[text].pooled for text in texts]))
    tokens = np.round(TOKEN_SCALE * unit(windows[texts[3]].tokens)).astype(np.int8)
    counts = Counter(pieces_in(" ".join([title, whole, entry.parameters, *entry.extras])))  # The title counts twice.
    pieces = np.fromiter(counts, np.int64)
    return Indexed(vectors[0], vectors[1], vectors[2], vectors[3:], tokens, pieces, np.fromiter(counts.values(), "f4"))


def pieces_in(text: str) -> list[int]:
    """Hashes of each run of four letters. They match across endings, typos and joined words, in any language."""
    edged = [f"<{word}>" for word in words_in(in_words(text))]
    return [hash(word[i : i + _PIECE_CHARS]) for word in edged for i in range(max(1, len(word) - _PIECE_CHARS + 1))]
