"""semantic-router on the stock MiniLM, with its settings and thresholds chosen on a fifth of the training rows."""

import random
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from semantic_router import IndexedRouter, Route
from semantic_router.encoders import DenseEncoder
from sklearn.metrics import f1_score

from experiments.bench.data import Rows
from nlt_dspy import Tool
from nlt_dspy.program.weights import EmbedderUsage
from nlt_dspy.screen.embedders import QUANTIZED
from nlt_dspy.screen.encoder import open_encoder
from nlt_dspy.screen.features import texts_about

FULL_PRECISION = EmbedderUsage(quantized=False)  # As semantic-router's own encoders run this model.


class RouterEncoder(DenseEncoder):
    name: str = QUANTIZED
    known: dict[str, list[float]]  # Training rows only, so that tuning is quick and a test message is not.

    def __call__(self, docs: list[str]) -> list[list[float]]:
        return [self.known.get(doc) or open_encoder(self.name, FULL_PRECISION).embed([doc])[0].tolist() for doc in docs]


def _router(tools: Sequence[Tool], rows: Rows, encoder: DenseEncoder, **settings: Any) -> IndexedRouter:
    def utterances(tool: Tool) -> list[str]:
        return [texts_about(tool)[0], *(row["message"] for row in rows if tool.name in row["tools"])]

    return IndexedRouter(encoder, [Route(name=tool.name, utterances=utterances(tool)) for tool in tools], **settings)


def tuned_router(tools: Sequence[Tool], rows: Rows) -> Callable[[str], list[str]]:
    """A function from a message to its tools."""
    texts = [*(row["message"] for row in rows), *(texts_about(tool)[0] for tool in tools)]
    encoder = RouterEncoder(
        known=dict(zip(texts, open_encoder(QUANTIZED, FULL_PRECISION).embed(texts).tolist(), strict=True))
    )
    rows = random.Random(0).sample(rows, len(rows))
    held, rest = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    truth, tried = np.array([[tool.name in row["tools"] for tool in tools] for row in held]), []
    for top_k, aggregation in product((5, 15, 40), ("mean", "max", "sum")):
        router = _router(tools, rest, encoder, top_k=top_k, aggregation=aggregation)
        found = [{choice.name: choice.confidence for choice in router(row["message"], limit=None)} for row in held]
        scores = np.array([[own[tool.name] for tool in tools] for own in found])
        first = np.eye(len(tools), dtype=bool)[scores.argmax(axis=1)]  # Of tied routes, it returns only one.
        for limit, cut in product((1, None), np.quantile(scores[scores > 0], np.linspace(0, 0.99, 60))):
            chosen = (scores >= cut) & (first if limit else True)
            tried.append((f1_score(truth.ravel(), chosen.ravel()), top_k, aggregation, limit, float(cut)))
    _, top_k, aggregation, limit, cut = max(tried, key=lambda settings: settings[0])
    router = _router(tools, rows, encoder, top_k=top_k, aggregation=aggregation, confidence_threshold=cut)

    def route(message: str) -> list[str]:
        chosen = router(message, limit=limit)
        return [choice.name for choice in ([chosen] if limit else chosen) if choice.name]

    return route
