"""The person's own words in a user turn. Agents' harnesses write there too, in tags that they name as they like.

The markup is parsed here. The encoder says which parts of it are the person's, so no tag is known by its name.
"""

import re
from collections import Counter
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from nlt_dspy.encoder.reading import LIKELY, reader

_NAME = r"[^\W\d][\w:.-]{0,80}+"
_MARKUP = re.compile(
    rf"<{{1,3}}\|?(?P<end>/?)(?P<name>{_NAME})(?P<rest>(?:\s[^<>]{{0,2000}}+)?/?)\|?>{{1,3}}"
    rf"|\[(?P<square_end>/?)(?P<square>{_NAME}(?: \w{{1,30}}+){{0,3}})\]"
    r"|<!--|-->|(?P<quoted>(?:^>.*+\n?)++)",
    re.M,
)
_QUOTE_MARK = re.compile(r"^>[> ]*", re.M)
# Bounds on time. A harness adds a few blocks at either end, and a request stands at an end of its block.
_MOST_LEVELS, _MOST_BLOCKS, _END_CHARS, _CACHED_CHARS = 3, 12, 300, 4_000_000
_CLEAR = 0.85  # Text outside the markup that is less likely to be the point may only introduce a block.
_PHRASE = re.compile(r"[^\W\d]+(?:[ ,'’]+[^\W\d]+){0,3},?")  # So short a block, in a line, is only formatting.


class _Block(NamedTuple):
    name: str
    start: int
    end: int
    body: str


def heard(message: str) -> str:
    """The text that the screen should weigh. It is empty for a message that holds only a harness's notes."""
    return _heard(message)[0] if ">" in message or "[/" in message else message


def may_be_notes(text: str) -> bool:
    """Whether it is all in markup, and none of that is the person's."""
    return bool(text.strip()) and not heard(text)


def untagged(text: str) -> str:
    """Without its tagged blocks, unless it is all in tags."""
    outside = _outside(text, _blocks_in(text)) if "</" in text else text
    return outside if outside.strip() else text


def is_caption(text: str) -> bool:
    """Whether the text beside a picture, after a tool's result, only passes that picture on."""
    return not heard(text).strip() or _point_chance(heard(text)) < LIKELY


# A conversation's earlier turns come again with each new one.
@cached(LRUCache(_CACHED_CHARS, lambda found: found[1]), lock=Lock())
def _heard(message: str) -> tuple[str, int]:
    """With its size in the cache."""
    return _spoken(message, 0), 2 * len(message) + 200


def _spoken(text: str, level: int) -> str:
    """What stands outside the markup. Where that makes no point, as in "Please handle this:", the likeliest block."""
    if level == _MOST_LEVELS or not (blocks := _blocks_in(text)):
        return text
    outside = _outside(text, blocks)
    has_words = any(map(str.isalnum, outside))
    if (outside_chance := _point_chance(outside) if has_words else 0) >= _CLEAR:
        return outside
    judged = blocks if len(blocks) <= _MOST_BLOCKS else blocks[: _MOST_BLOCKS // 2] + blocks[-_MOST_BLOCKS // 2 :]
    chances = {b: _point_chance(b.body if b.name == ">" else text[b.start : b.end]) for b in judged}
    best = max(judged, key=chances.__getitem__)
    if chances[best] < LIKELY:
        return outside if has_words else ""
    bodies = [block.body.strip() for block in judged if block.name == best.name and chances[block] >= LIKELY]
    spoken = [_spoken(body, level + 1) or body for body in bodies]
    return "\n".join([*spoken, outside] if outside_chance >= LIKELY else spoken)


def _point_chance(text: str) -> float:
    ends = text if len(text) <= 2 * _END_CHARS else f"{text[:_END_CHARS]} {text[-_END_CHARS:]}"
    return reader().read(ends).point_chance


def _blocks_in(text: str) -> list[_Block]:
    """The outermost ones. A tag that is never closed is only text, as in `List<String>`."""
    spans, opened = list[tuple[str, int, int, slice]](), list[tuple[str, int, int]]()
    waiting, heading = Counter[str](), dict[str, bool]()
    for tag in _MARKUP.finditer(text):
        name = (tag["name"] or tag["square"] or "<!--").lower()
        starts_line = not text[max(0, tag.start() - 20) : tag.start()].rpartition("\n")[2].strip()
        if tag["quoted"]:
            spans.append((">", tag.start(), tag.end(), slice(*tag.span())))
        elif tag["end"] or tag["square_end"] or tag[0] == "-->":
            if not waiting[name]:
                continue
            while True:
                other, start, inside = opened.pop()
                waiting[other] -= 1
                if other == name:
                    break
            while spans and spans[-1][1] > start:
                spans.pop()
            spans.append((name, start, tag.end(), slice(inside, tag.start())))
        elif (tag["rest"] or "").endswith("/"):
            spans.append((name, tag.start(), tag.end(), slice(0)))
        elif starts_line or not (waiting[name] and heading[name]):  # Notes may speak of their own tag.
            opened.append((name, tag.start(), tag.end()))
            waiting[name] += 1
            heading[name] = text[tag.end() : tag.end() + 1] in ("\n", "\r")
    return [
        _Block(name, start, end, _QUOTE_MARK.sub("", text[body]) if name == ">" else text[body])
        for name, start, end, body in spans
    ]


def _outside(text: str, blocks: list[_Block]) -> str:
    pieces, start = [], 0
    for block in blocks:
        before, after = text[max(0, block.start - 2) : block.start], text[block.end : block.end + 2]
        goes_on = before.rstrip(" ")[-1:].isalpha() or after.lstrip(" ")[:1].islower()
        pieces += [text[start : block.start], block.body if goes_on and _PHRASE.fullmatch(block.body) else " "]
        start = block.end
    return "".join([*pieces, text[start:]]).strip()
