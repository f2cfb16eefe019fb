"""The screen's features. Each is a named function from a view of a conversation and a catalog to one number a tool.

To add one, write its function and list it in `FEATURES`. If it reads an array that is learned from rows, make that in
`_Training.catalog`, in `lab/fitting/screen.py`. A stored screen has no weight for it, and so never computes it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nlt_dspy.encoder.heads import gist_of
from nlt_dspy.encoder.reading import each, unit
from nlt_dspy.program.weights import PEAKS
from nlt_dspy.tools.tool import Tool

Arrays = dict[str, np.ndarray]
Feature = Callable[["View", "ToolIndex"], np.ndarray]
# Set by hand on development rows.
_KERNEL_SHARPNESS, _SAMPLED_TOOLS = 3, 5
_DESCRIPTION_WEIGHT = 2  # Beside one of the tool's examples.

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[_.]")
# In scripts with no spaces each character is a word, so that pairs of them are terms too.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]{{1,40}}")
_PIECE = "#"  # Marks pieces apart from words, which cannot hold it.


class View(NamedTuple):
    """A message, or a part of one, as the embedder reads it."""

    text: str
    vector: np.ndarray
    tokens: np.ndarray  # A unit vector for each token, in order.


class Vocabulary:
    """TF-IDF over words, pairs of words, and pieces of words."""

    def __init__(self, terms: list[str], idf: np.ndarray) -> None:
        self.terms, self.idf = terms, idf
        self._index = {term: index for index, term in enumerate(terms)}
        self._is_piece = np.array([term.startswith(_PIECE) for term in terms], np.intp)
        self.encode = lru_cache(1)(self._encode)  # Several features read each view in turn.

    @classmethod
    def of(cls, texts: Iterable[str], size: int, pieces: bool = True) -> "Vocabulary":
        counts: Counter[str] = Counter()
        total = 0
        for text in texts:
            counts.update(term for term in dict.fromkeys(_terms_in(text)) if pieces or term[0] != _PIECE)
            total += 1
        common = counts.most_common(size) or [("none", 1)]
        idf = np.log((1 + total) / (1 + np.array([count for _, count in common]))) + 1
        return cls([term for term, _ in common], idf.astype(np.float16).astype(np.float32))

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The indices and weights of a text's terms. Words and pieces each have length one."""
        known = set(map(self._index.get, _terms_in(text))) - {None}
        indices = np.array(sorted(known), np.intp)  # type: ignore[type-var]
        weights, kinds = self.idf[indices], self._is_piece[indices]
        return indices, weights / np.sqrt(np.bincount(kinds, weights * weights, 2)).astype(np.float32)[kinds]

    def dot(self, text: str, table: np.ndarray) -> np.ndarray:
        """With each row of a table that has a column for each term. It is fastest in column-major order."""
        indices, weights = self.encode(text)
        return weights @ table.T[indices]

    def coverage(self, text: str) -> float:
        """The share of a text's words that it knows. It is near 0 for another language than the rows'."""
        words = [word for word in words_in(text) if not word.isdigit()]
        return sum(word in self._index for word in words) / len(words) if words else 1.0


class ToolIndex(NamedTuple):
    """A catalog, as the arrays that a view is compared with."""

    vocabulary: Vocabulary
    by_tool: Arrays  # Each has a row for each tool.
    shared: Arrays
    baseline: float  # The encoder's.


def description(view: View, catalog: ToolIndex) -> np.ndarray:
    """Cosine with the tool's description and examples."""
    return catalog.by_tool["description"] @ view.vector


def name_token(view: View, catalog: ToolIndex) -> np.ndarray:
    """Cosine of the tool's name with the token nearest to it."""
    return (view.tokens @ catalog.by_tool["name"].T).max(axis=0)


def description_terms(view: View, catalog: ToolIndex) -> np.ndarray:
    """TF-IDF overlap with the tool's description and examples."""
    return catalog.vocabulary.dot(view.text, catalog.by_tool["description_terms"])


def name_terms(view: View, catalog: ToolIndex) -> np.ndarray:
    """TF-IDF overlap with the tool's name."""
    return catalog.vocabulary.dot(view.text, catalog.by_tool["name_terms"])


def ridge_head(view: View, catalog: ToolIndex) -> np.ndarray:
    """The tool's ridge regression on the view's vector, its peaks and its terms."""
    dense = np.concatenate([view.vector, unit(peaks(view) - catalog.shared["peak_centre"])])
    head = catalog.by_tool["head"]
    return head[:, : len(dense)] @ dense + catalog.vocabulary.dot(view.text, head[:, len(dense) :]) + head[:, -1]


def nearest_rows(view: View, catalog: ToolIndex) -> np.ndarray:
    """The tool's kernel ridge regression on a sample of the rows, the anchors."""
    return catalog.by_tool["kernel_weights"] @ kernel(catalog.shared["anchors"] @ view.vector, catalog.baseline)


def keyword(view: View, catalog: ToolIndex) -> np.ndarray:
    """Cosine of the direction that the tool's ridge head learned with the token nearest to it."""
    return (view.tokens @ catalog.by_tool["keyword"].T).max(axis=0)


# Programs store weights under these functions' names.
FEATURES = (description, name_token, description_terms, name_terms, ridge_head, nearest_rows, keyword)
WITHOUT_ROWS = (description, name_token, description_terms, name_terms)
WITHOUT_WORDS = (description, name_token, nearest_rows)


def measure(views: Sequence[View], catalog: ToolIndex, features: Sequence[Feature] = FEATURES) -> Arrays:
    """Each feature by name, as views by tools."""
    values = np.array([[feature(view, catalog) for feature in features] for view in views])
    return {feature.__name__: values[:, index] for index, feature in enumerate(features)}


def kernel(cosines: np.ndarray, baseline: float) -> np.ndarray:
    """1 for the same text, and near 0 for unrelated ones, whatever the embedder."""
    return np.exp(_KERNEL_SHARPNESS * (cosines - 1) / (1 - baseline))


def peaks(view: View) -> np.ndarray:
    """The strongest token along many fixed directions. A mean loses the one word that matters; this keeps it."""
    return (view.tokens @ _directions(view.tokens.shape[1])).max(axis=0)


@cache
def _directions(width: int) -> np.ndarray:
    # Saved screens depend on these numbers, and NumPy freezes the stream of RandomState alone.
    return np.random.RandomState(0).standard_normal((width, PEAKS)).astype(np.float32)


def in_words(name: str) -> str:
    return _WORD_BREAK.sub(" ", name)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def texts_about(tool: Tool) -> list[str]:
    """The tool's description, its name, and then its examples."""
    name = in_words(tool.name)
    return [f"{name}: {tool.description}" if tool.description else name, name, *tool.examples]


def vectors_about(embed: Callable[[list[str]], np.ndarray], tools: Sequence[Tool]) -> Arrays:
    texts = [texts_about(tool) for tool in tools]
    vectors = np.split(embed([text for some in texts for text in some]), np.cumsum(list(map(len, texts)))[:-1])
    described = [unit(_DESCRIPTION_WEIGHT * of_tool[0] + of_tool[2:].sum(axis=0)) for of_tool in vectors]
    return {"description": np.array(described), "name": np.array([of_tool[1] for of_tool in vectors])}


def gists_about(tools: Sequence[Tool]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the encoder's heads: the gist of each tool, and the sum and the count of those of its examples."""

    def of_tool(tool: Tool) -> np.ndarray:
        about, _, *examples = texts_about(tool)
        return np.array([gist_of(text)[0] for text in (about, *examples)])

    gists = each(of_tool, tools)
    sums, counts = [rows[1:].sum(axis=0) for rows in gists], [len(rows) - 1 for rows in gists]
    return np.array([rows[0] for rows in gists]), np.array(sums), np.array(counts)


def are_foreign(tools: Sequence[Tool]) -> bool:
    """Whether most of the tools are described in a language that the encoder cannot read."""
    some = tools[:: 1 + len(tools) // _SAMPLED_TOOLS]
    return sum(gist_of(texts_about(tool)[0])[1] for tool in some) > len(some) / 2


def terms_about(vocabulary: Vocabulary, tools: Sequence[Tool]) -> Arrays:
    described, named = (np.zeros((len(tools), len(vocabulary.terms)), np.float32, order="F") for _ in range(2))
    for row, (about, name, *examples) in enumerate(map(texts_about, tools)):
        for table, text in ((described, " ".join([about, *examples])), (named, name)):
            indices, weights = vocabulary.encode(text)
            table[row, indices] = weights / 2  # The mean of two cosines: by words, and by pieces.
    return {"description_terms": described, "name_terms": named}


def _terms_in(text: str) -> list[str]:
    words = words_in(text)
    return [*words, *map(" ".join, pairwise(words)), *(piece for word in words for piece in _pieces(word))]


@lru_cache(maxsize=20_000)
def _pieces(word: str) -> tuple[str, ...]:
    edged = f"<{word}>"
    return tuple(_PIECE + edged[i : i + size] for size in (3, 4, 5) for i in range(len(edged) - size + 1))
