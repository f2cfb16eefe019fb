"""DSPy keeps its last 10,000 calls, with their text. Of this package's calls, only the last few stay."""

import threading
from collections import deque
from typing import Any

import dspy
from dspy.clients.base_lm import GLOBAL_HISTORY
from dspy.dsp.utils.settings import DEFAULT_CONFIG, main_thread_config
from dspy.lm15 import Response

KEPT_CALLS = 20


class _Recent:
    """Takes an entry out of the lists that hold it once enough newer ones have come. Others' entries stay."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Any, list[list[Any]]]] = deque()
        self._lock = threading.Lock()

    def add(self, entry: Any, holders: list[list[Any]]) -> None:
        size = dspy.settings.max_history_size
        if entry is None or (size > KEPT_CALLS and size != DEFAULT_CONFIG["max_history_size"]):  # The caller's choice.
            return
        with self._lock:
            self._entries.append((entry, holders))
            if len(self._entries) > KEPT_CALLS:
                _remove(*self._entries.popleft())


def _remove(entry: Any, holders: list[list[Any]]) -> None:
    for holder in holders:
        for back, other in enumerate(reversed(holder), 1):
            if other is entry:
                del holder[-back]
                break


_CALLS = _Recent()  # In the histories of LMs and modules.
_STEPS = _Recent()  # In the trace.


def trim_history(lm: dspy.BaseLM, response: Response) -> None:
    """After the call that gave this response."""
    if not dspy.settings.disable_history:
        entry = next((entry for entry in reversed(GLOBAL_HISTORY) if entry.get("response") is response), None)
        owners = [lm, *(dspy.settings.caller_modules or ())]
        _CALLS.add(entry, [GLOBAL_HISTORY, *(owner.history for owner in owners)])


def trim_trace(prediction: dspy.Prediction) -> None:
    """After the step that gave this prediction. An optimizer sets a trace of its own, which stays whole."""
    if (trace := dspy.settings.trace) and trace is main_thread_config["trace"]:
        _STEPS.add(next((step for step in reversed(trace) if step[-1] is prediction), None), [trace])
