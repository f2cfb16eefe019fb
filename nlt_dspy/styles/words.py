"""Finding tool names in a reply, however they are spaced, cased or marked up."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

# A word keeps its accents and vowel signs; CJK has no spaces, so there each character is a word.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff\u0e31-\u0e4e"
_TOKEN = re.compile(rf"(?:[^\W_{_CJK}]|[{_MARKS}])+|[^\s_*`\u200b-\u200d\ufe0f\ufeff]")
_DASHES = str.maketrans("‐‑‒–—―−’", "-------'")
_END = ""


class Word(NamedTuple):
    text: str
    start: int
    end: int
    typed: str


def words(line: str, offset: int = 0) -> list[Word]:
    return [
        Word(_fold(found[0]), offset + found.start(), offset + found.end(), found[0]) for found in _TOKEN.finditer(line)
    ]


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold().translate(_DASHES)


class NameTrie:
    """A trie of names by their letters. A match starts and ends at the edges of words."""

    def __init__(self, names: Sequence[str]) -> None:
        self._root: dict[str, Any] = {}
        for name in names:
            node = self._root
            for char in "".join(word.text for word in words(name) if word.text != "-"):
                node = node.setdefault(char, {})
            node.setdefault(_END, []).append(name)

    def at(self, line: list[Word], start: int) -> list[tuple[str, int]]:
        """Names that begin at this word, longest first, each with the index of the word after it."""
        found: list[tuple[str, int]] = []
        node, dashes = self._root, 0
        for index in range(start, len(line)):
            dashes = dashes + 1 if line[index].text == "-" else 0
            if dashes > 2 or (dashes and index == start):
                break
            if dashes:
                continue
            for char in line[index].text:
                if char not in node:
                    return found[::-1]
                node = node[char]
            if _END in node:
                found.append((_as_spelled(node[_END], line[start : index + 1]), index + 1))
        return found[::-1]


def _as_spelled(alike: list[str], spelled: list[Word]) -> str:
    def likeness(name: str) -> tuple[bool, bool]:
        parts = words(name)
        as_typed = [word.typed for word in parts] == [word.typed for word in spelled]
        return as_typed, [word.text for word in parts] == [word.text for word in spelled]

    return alike[0] if len(alike) == 1 else max(alike, key=likeness)


@lru_cache(maxsize=256)
def names_trie(names: tuple[str, ...]) -> NameTrie:
    return NameTrie(names)
