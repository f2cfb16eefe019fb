"""Ranking tools for a query: by the screen's scores, by words, and by name."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nlt_dspy import limits
from nlt_dspy.program.decision import logit
from nlt_dspy.screen.features import in_words, words_in
from nlt_dspy.tools.definitions import definition_of
from nlt_dspy.tools.tool import Tool, name_key

# In logits, beside the screen's. Set on the development queries of `python -m experiments.bench search`.
_WORDS, _PART_OF_NAME = 5.0, 3.0
# Nothing fits if the best tool is under the first score, and the fit is doubtful under the second. That was
# set on development queries whose tool was taken away: it doubts three quarters of those, and a third of the others.
_LEAST_SCORE, _GOOD_SCORE = -2.5, 2.7
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's usual k1 and b.
_PIECE_CHARS, _SHORTEST_PART, _CACHED_INDEXES = 4, 3, 8
_TEXT_CHARS, _MOST_PARAMETERS = 2000, 30  # Bounds on the time for one tool.
_WRITTEN_NAME = re.compile(r"\w+(?:[_./:-]+\w+)+|[A-Za-z][a-z]+[A-Z]\w*")  # As no ordinary word is.
_UNNAMED, _AFTER_SERVER, _IN_WORDS, _AS_WRITTEN = range(4)  # How closely a query names a tool.


class Ranking(NamedTuple):
    places: list[int]  # The best first.
    fits: bool  # Whether even the best one does.
    fits_well: bool = False

    def found(self, top: int) -> list[int]:
        return self.places[:top] if self.fits else []


class SearchEntry(NamedTuple):
    name: str
    title: str  # Its server and its name, in words.
    text: str  # All else that is known of it.


def entry_of(tool: Any, known: Tool | None) -> SearchEntry:
    """`known` is the program's tool of that name. A schema may be malformed, since nothing has checked it."""
    name, description, properties = definition_of(tool)
    parameters = []
    for key, schema in islice(properties.items(), _MOST_PARAMETERS):
        schema = schema if isinstance(schema, dict) else {}
        choices = schema["enum"] if isinstance(schema.get("enum"), list) else ()
        parameters += [key, *choices, schema.get("description")]
    known = tool if isinstance(tool, Tool) else known
    server = (tool.get("server") if isinstance(tool, Mapping) else None) or (known.server if known else "")
    title = name if not isinstance(server, str) or name_key(server) in name_key(name) else f"{server} {name}"
    texts = [description, " ".join(text for text in parameters if isinstance(text, str))]
    texts += [known.description, " ".join(known.examples)] if known else []
    said = " ".join(text[:_TEXT_CHARS] for text in dict.fromkeys(texts))
    return SearchEntry(name[: limits.NAME_CHARS], _spaced(title[: 2 * limits.NAME_CHARS]), said)


class WordIndex:
    """BM25 over pieces of words, scaled so that scores compare across catalogs and queries."""

    def __init__(self, texts: list[str]) -> None:
        self._size, counted = len(texts), [_counted(text) for text in texts]
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), [len(pieces) for pieces, _ in counted])
        pieces, counts = (np.concatenate(column) for column in zip(*counted, strict=True))
        lengths = np.bincount(owners, counts, len(texts))
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / max(lengths.mean(), 1))
        weights = counts * (_SATURATION + 1) / (counts + damping[owners])
        order = np.argsort(pieces)
        self._pieces, self._owners, self._weights = pieces[order], owners[order], weights[order].astype(np.float32)

    def scores(self, text: str) -> np.ndarray:
        asked, scores = list(dict.fromkeys(_pieces_in(text))), np.zeros(self._size)
        starts, ends = self._pieces.searchsorted(asked), self._pieces.searchsorted(asked, "right")
        rarities = np.log((self._size + 1) / (ends - starts + 0.5)) / np.log(self._size + 1)
        for start, end, rarity in zip(starts, ends, rarities, strict=True):
            scores[self._owners[start:end]] += rarity * self._weights[start:end]
        return scores / np.sqrt(max(len(asked), 1))


class SearchIndex:
    def __init__(self, entries: tuple[SearchEntry, ...]) -> None:
        self._words = WordIndex([f"{entry.title} {entry.title} {entry.text}" for entry in entries])
        self._written_names = np.array([entry.name for entry in entries])
        self._titles = np.array([entry.title for entry in entries])
        self._joined_names = np.array([_spaced(entry.name).replace(" ", "") for entry in entries])

    def rank(self, query: str, among: np.ndarray, relevance: np.ndarray) -> Ranking:
        """`relevance` is the screen's. A tool that the query names comes before all others."""
        by_meaning = logit(relevance, 1e-9)
        by_words = _WORDS * self._words.scores(query) + _PART_OF_NAME * self._holds(query)
        named = self._named(query)
        order = among[np.lexsort((-(by_meaning + by_words)[among], -named[among]))]
        # Shared words find the nearest tool, but say less of whether it does the job.
        best = np.inf if named[order[0]] else float((by_meaning + by_words / 2)[order[0]])
        return Ranking(order.tolist(), best >= _LEAST_SCORE, best >= _GOOD_SCORE)

    def _holds(self, query: str) -> np.ndarray:
        """Whether each tool's name holds the whole query, from the start of a word."""
        part = _spaced(query).rstrip()
        return (np.strings.find(self._titles, part) >= 0) & (len(part) > _SHORTEST_PART)

    def _named(self, query: str) -> np.ndarray:
        named = np.full(len(self._titles), _UNNAMED)
        for name in {query.strip("`'\""), *_WRITTEN_NAME.findall(query)}:
            if not (words := _spaced(name)).strip():
                continue
            levels = {
                _AS_WRITTEN: self._written_names == name,
                _IN_WORDS: (self._joined_names == words.replace(" ", "")) | (self._titles == words),
                _AFTER_SERVER: np.strings.endswith(self._titles, words) & ("_" in name),
            }
            named = np.maximum(named, np.select(list(levels.values()), list(levels), _UNNAMED))
        return named


index_of = lru_cache(_CACHED_INDEXES)(SearchIndex)


def with_names_in_words(query: str) -> str:
    return _WRITTEN_NAME.sub(lambda name: in_words(name[0]), query)


@lru_cache(2 * limits.TOOLS)
def _counted(text: str) -> tuple[np.ndarray, np.ndarray]:
    counts = Counter(_pieces_in(text))
    return np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.float32)


def _pieces_in(text: str) -> list[int]:
    return [piece for word in words_in(in_words(text)) for piece in _pieces_of(word)]


@lru_cache(20_000)
def _pieces_of(word: str) -> list[int]:
    """Hashes of each run of four letters. They match across endings, typos and joined words, in any language."""
    return [hash(f"<{word}>"[i : i + _PIECE_CHARS]) for i in range(max(1, len(word) + 3 - _PIECE_CHARS))]


def _spaced(name: str) -> str:
    """Its words in lower case, with a space on both sides of each."""
    return f" {' '.join(words_in(in_words(name)))} "
