"""How far live messages are from what the compile saw. They are looked at in the background, and at a bounded rate."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge

from nlt_dspy import limits
from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.program.baseline import is_doubtful
from nlt_dspy.program.program import Program
from nlt_dspy.screen.screen import screen_of
from nlt_dspy.screen.views import LONG_CHARS, look_at
from nlt_dspy.tokenizer import encodable
from nlt_dspy.tools.tool import tools_meant

_A_MINUTE = 300  # The most messages that are looked at in a minute, and that may wait for it.
_NAMED_TOOLS = 50  # Callers choose these names, and each is a series.
_OTHER_TOOLS = "(others)"


class SeenMessage(NamedTuple):
    via: Literal["select", "gateway"]
    conversation: Conversation
    used: Sequence[str]  # The tools that were selected or called for it.
    named: Sequence[str]  # Those that its request offered, or that its history calls.
    scores: Mapping[str, float] | None = None


class Drift:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="nlt_drift", labelnames=["via"], registry=registry)
        expected = partial(Gauge, namespace="nlt_drift_expected", labelnames=["via"], registry=registry)
        by_tool = partial(counter, labelnames=["via", "tool"])
        self._messages = counter("messages", "Users' messages that were compared with the compile's rows")
        self._tools = by_tool("tool_messages", "Those for which a tool was selected or called")
        self._doubtful = counter("doubtful_messages", "Those with a score that could go either way")
        self._unlike = counter("unlike_messages", "Those that are unlike any row")
        self._unknown = by_tool("unknown_tool_messages", "Those that came with a tool that the program lacks")
        self._usual_tools = expected("tool_share", "The tool's share at the compile", labelnames=["via", "tool"])
        self._usual_doubtful = expected("doubtful_share", "The share of doubtful rows at the compile")
        self._usual_unlike = expected("unlike_share", "The share of rows that were unlike any other")
        self._strangers: set[str] = set()
        self._worker = ThreadPoolExecutor(1)
        self._latest = deque[Future[float]](maxlen=_A_MINUTE)  # Each gives the time at which it was done.

    def expect(self, program: Program) -> None:
        """Compare with this program's rows from now on."""
        for gauge in (self._usual_tools, self._usual_doubtful, self._usual_unlike):
            gauge.clear()
        if (baseline := program.baseline) is None:
            return
        for via in ("select", "gateway"):
            # Counters start at zero, or a tool that is never used would have no series to alert on.
            for counter in (self._messages, self._doubtful, self._unlike):
                counter.labels(via)
            shares = baseline.selected if via == "select" else baseline.needed
            for name, scored in program.scored.names.items():
                self._tools.labels(via, name)
                self._usual_tools.labels(via, name).set(shares.get(scored, 0))
            if program.screen or via == "select":
                self._usual_doubtful.labels(via).set(baseline.doubtful)
            if baseline.unlike is not None:
                self._usual_unlike.labels(via).set(baseline.unlike)

    def see(self, program: Program, seen: SeenMessage) -> None:
        if not program.task.tools or seen.conversation.steps:
            return
        latest = self._latest
        if len(latest) < _A_MINUTE or (latest[0].done() and time.monotonic() - latest[0].result() > 60):
            seen = seen._replace(conversation=_shortened(seen.conversation))
            latest.append(self._worker.submit(self._look, program, seen))

    def _look(self, program: Program, seen: SeenMessage) -> float:
        try:
            self._count(program, seen)
        except Exception as error:
            logging.getLogger(__name__).warning("Drift missed a message: %s: %.200s", type(error).__name__, error)
        return time.monotonic()

    def _count(self, program: Program, seen: SeenMessage) -> None:
        doubtful, unlike = _judged(program, seen)
        names = list(dict.fromkeys([*seen.used, *seen.named]))
        known = tools_meant(names, program.task.tools)
        self._messages.labels(seen.via).inc()
        self._doubtful.labels(seen.via).inc(doubtful)
        self._unlike.labels(seen.via).inc(unlike)
        for name in {known[name] for name in seen.used if name in known}:
            self._tools.labels(seen.via, name).inc()
        for label in {self._label(name) for name in names if name not in known}:
            self._unknown.labels(seen.via, label).inc()

    def _label(self, name: str) -> str:
        name = encodable(name[: limits.NAME_CHARS])
        if len(self._strangers) < _NAMED_TOOLS:
            self._strangers.add(name)
        return name if name in self._strangers else _OTHER_TOOLS


def _shortened(conversation: Conversation) -> Conversation:
    """So that the backlog holds little, however large the requests."""
    history = (turn._replace(content=turn.content[:LONG_CHARS]) for turn in conversation.history[-KEPT_TURNS:])
    return Conversation(conversation.message[: limits.MESSAGE_CHARS], tuple(history))


def _judged(program: Program, seen: SeenMessage) -> tuple[bool, bool]:
    """Whether the message is doubtful, and whether it is unlike any row."""
    if program.screen is None:
        return bool(is_doubtful(np.array(list((seen.scores or {}).values())))), False
    screen = screen_of(program)
    doubtful = bool(is_doubtful(screen.judge([seen.conversation])[0].scores))
    if program.baseline is None or program.baseline.least_cosine is None:
        return doubtful, False
    vector = look_at(screen.encoder, [Conversation(seen.conversation.heard.message)])[0].whole.vector
    return doubtful, bool((screen.catalog.shared["anchors"] @ vector).max() < program.baseline.least_cosine)
