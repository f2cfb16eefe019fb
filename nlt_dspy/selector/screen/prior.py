"""Deciding with no rows at all, from what the tools say about themselves."""

import re

import numpy as np

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.selector.screen.signals import in_words, lead_over_rivals

_JOIN = re.compile(r",? (?:and|then|also|plus|as well as)(?: then| also)? ")
_SHORTEST_CLAUSE, _MOST_CLAUSES = 3, 4  # In words, and in number.


def described(tool: Tool) -> Tool:
    """With its parameters' names after its description. A server's name is read as part of the tool's own."""
    takes = ", ".join(map(in_words, list(tool.properties)[:8]))
    return tool.but(description=f"{tool.description} ({takes})".strip()) if takes else tool


def clauses_in(message: str) -> list[str]:
    """The parts of a request that joins several needs in one sentence. Only English joining words are known."""
    parts = [part for part in _JOIN.split(message[:600]) if len(part.split()) >= _SHORTEST_CLAUSE]
    return parts if 1 < len(parts) <= _MOST_CLAUSES else []


def unfitted(logits: np.ndarray) -> np.ndarray:
    """One logit a tool, from those of the whole message and then its parts.

    The larger the catalog, the more tools resemble a message by chance. So the nearer a tool must be to the likeliest.
    """
    whole, parts, margin = logits[0], logits[1:], 24 / logits.shape[1] ** 0.8
    relative = whole - whole.max() + margin
    if len(parts):  # A part speaks for its own likeliest tool, if it does so nearly as strongly as the whole.
        leading = np.minimum(lead_over_rivals(parts) + margin - 0.5, parts - whole.max() + margin)
        relative = np.maximum(relative, leading.max(axis=0))
    return np.minimum(logits.max(axis=0), 3 * relative)
