"""Selecting for many unlabelled messages."""

import json
from collections.abc import Iterator
from typing import Any

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.encoder.reading import THREADS
from nlt_dspy.errors import ModelError, ReplyError
from nlt_dspy.lab.measuring.workers import each, threads_for
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.models import api_base_of
from nlt_dspy.selection import as_row
from nlt_dspy.selector import Selector
from nlt_dspy.settings import digest

Asked = tuple[str, list[Any], str]  # A message, its history, and where it is from.
_A_THREAD = 32  # Messages in a chunk, for each thread.


def answers_key(selector: Selector, asked: list[Asked]) -> str:
    lm = selector.get_lm()
    return digest([selector.program.to_json(), lm and (lm.model, api_base_of(lm)), asked[0]])


def answers(
    selector: Selector, asked: list[Asked], threads: int | None, journal: Journal | None, failures: list[str]
) -> Iterator[dict[str, Any]]:
    """Rows in order. A message with no usable reply goes to `failures`, since no tools would read as "needs none"."""
    lm = selector.get_lm()

    def one(item: Asked) -> dict[str, Any] | None:
        message, history, where = item
        if journal is not None and (found := journal.get(digest(item[:2]))):
            return json.loads(found[0])
        try:
            row = as_row(Conversation.of(message, history), selector(message=message, history=history))
        except ModelError as error:
            if not isinstance(cause := capabilities(lm).health.in_a_batch(error) if lm else error, ReplyError):
                raise cause from None
            failures.append(f"{where}{error}")
            return None
        if journal is not None and row["source"] != "fallback":
            journal.put(digest(item[:2]), json.dumps(row))
        return row

    threads = threads_for(lm, threads) if lm else threads or THREADS
    for start in range(0, len(asked), _A_THREAD * threads):
        yield from filter(None, each(one, asked[start : start + _A_THREAD * threads], threads))
