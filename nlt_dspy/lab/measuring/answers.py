"""Selecting for many unlabelled messages."""

import json
from collections.abc import Iterator
from typing import Any

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import ModelError, ReplyError
from nlt_dspy.lab.measuring.workers import each, threads_for
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.screen.screen import screen_of
from nlt_dspy.selector import Selection, Selector, as_row
from nlt_dspy.settings import digest

Asked = tuple[str, list[Any], str]  # A message, its history, and where it is from.
_A_THREAD = 32  # Messages in a chunk, for each thread.
_BY_SCREEN = 128  # Messages in a chunk, where the screen works alone.


def answers_key(selector: Selector, asked: list[Asked]) -> str:
    lm = selector.get_lm()
    return digest([selector.program.to_json(), lm and (lm.model, lm.kwargs.get("api_base")), asked[0]])


def answers(
    selector: Selector,
    asked: list[Asked],
    threads: int | None,
    journal: Journal | None,
    failures: list[str],
    batched: bool,
) -> Iterator[dict[str, Any]]:
    """Rows in order. A message with no usable reply goes to `failures`, since no tools would read as "needs none"."""

    def keep(pairs: list[tuple[Asked, dict[str, Any]]]) -> None:
        if journal is not None:
            journal.keep((digest(item[:2]), json.dumps(row)) for item, row in pairs if row["source"] != "fallback")

    def one(item: Asked) -> dict[str, Any] | None:
        message, history, where = item
        try:
            row = as_row(Conversation.of(message, history), selector(message=message, history=history))
        except ModelError as error:
            lm = selector.get_lm()
            cause = capabilities(lm).health.in_a_batch(error) if lm else error
            if not isinstance(cause, ReplyError):
                raise cause from None
            failures.append(f"{where}{error}")
            return None
        keep([(item, row)])
        return row

    def many(items: list[Asked]) -> list[Any]:
        program, conversations = selector.program, [Conversation.of(*item[:2]) for item in items]
        scored = zip(conversations, screen_of(program).judge(conversations), strict=True)
        rows = [as_row(conversation, Selection.of(program, seen)) for conversation, seen in scored]
        keep(list(zip(items, rows, strict=True)))
        return rows

    threads, batched = threads_for(selector.get_lm(), threads), batched and selector.get_lm() is None
    size, resuming = _BY_SCREEN if batched else _A_THREAD * threads, journal if journal and len(journal) else None
    for start in range(0, len(asked), size):
        chunk = asked[start : start + size]
        known = [resuming.recall(digest(item[:2])) if resuming else None for item in chunk]
        wanted = [item for item, found in zip(chunk, known, strict=True) if not found]
        fresh = iter(many(wanted) if batched and wanted else each(one, wanted, threads))
        yield from filter(None, (json.loads(found[0]) if found else next(fresh) for found in known))
