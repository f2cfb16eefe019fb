"""DSPy keeps its last 10,000 calls, with their text. Of this package's calls, only the last few stay."""

import threading
from collections import deque
from typing import Any

import dspy
from dspy.clients.base_lm import GLOBAL_HISTORY
from dspy.dsp.utils.settings import DEFAULT_CONFIG, main_thread_config
from dspy.lm15 import Response

KEPT_CALLS = 20
_CALLS: deque[tuple[Any, list[list[Any]]]] = deque()  # Each with the histories of LMs and modules that hold it.
_STEPS: deque[tuple[Any, list[list[Any]]]] = deque()  # In the trace.
_LOCK = threading.Lock()


def _keep(recent: deque[Any], entry: Any, holders: list[list[Any]]) -> None:
    """Takes the oldest of our entries out of the lists that hold it. Others' entries stay."""
    size = dspy.settings.max_history_size
    if entry is None or (size > KEPT_CALLS and size != DEFAULT_CONFIG["max_history_size"]):  # The caller's choice.
        return
    with _LOCK:
        recent.append((entry, holders))
        oldest, holders = recent.popleft() if len(recent) > KEPT_CALLS else (None, [])
        for holder in holders:
            if back := next((back for back, other in enumerate(reversed(holder), 1) if other is oldest), 0):
                del holder[-back]


def trim_history(lm: dspy.BaseLM, response: Response) -> None:
    """After the call that gave this response."""
    if not dspy.settings.disable_history:
        entry = next((entry for entry in reversed(GLOBAL_HISTORY) if entry.get("response") is response), None)
        owners = [lm, *(dspy.settings.caller_modules or ())]
        _keep(_CALLS, entry, [GLOBAL_HISTORY, *(owner.history for owner in owners)])


def trim_trace(prediction: dspy.Prediction) -> None:
    """After the step that gave this prediction. An optimizer sets a trace of its own, which stays whole."""
    if (trace := dspy.settings.trace) and trace is main_thread_config["trace"]:
        _keep(_STEPS, next((step for step in reversed(trace) if step[-1] is prediction), None), [trace])
