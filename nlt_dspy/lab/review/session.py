"""One sitting: the rows in their order, and the answers, each saved as it is given."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.corrections import append_line, content_key, line_for, remove_line
from nlt_dspy.lab.review.ordering import ReviewRow
from nlt_dspy.program.task import Task


class _Saved(NamedTuple):
    key: str
    tools: list[str]
    line: bytes


class ReviewSession:
    """Rows go by their content's key, so a page that was left open since an earlier review cannot answer another."""

    def __init__(self, task: Task, candidates: Sequence[ReviewRow], file: Path) -> None:
        self._task, self._file = task, file
        self._candidates = {content_key(candidate.row): candidate for candidate in candidates}
        self._saved: list[_Saved] = []

    @property
    def _answers(self) -> dict[str, list[str]]:
        return {saved.key: saved.tools for saved in self._saved}

    def progress(self) -> dict[str, Any]:
        answers = self._answers
        changed = sum(tuple(tools) != self._candidates[key].row.tools for key, tools in answers.items())
        return {"answered": list(answers), "changed": changed}

    def overview(self) -> dict[str, Any]:
        tools = [{"name": tool.name, "description": tool.description} for tool in self._task.tools]
        task = {"task": self._task.name, "tools": tools, "max_tools": self._task.max_tools}
        return task | {"file": str(self._file), "rows": list(self._candidates)}

    def row(self, key: str) -> dict[str, Any]:
        candidate = self._candidate(key)
        row, conversation = candidate.row, candidate.row.conversation
        return {
            "message": row.message,
            "before": list(map(_shown, conversation.earlier)),
            "after": list(map(_shown, conversation.steps)),
            "place": row.place,
            "reason": candidate.reason,
            "labels": row.tools,
            "suggested": candidate.suggested,
            "answer": self._answers.get(key),
            "scores": [round(float(score), 4) for score in candidate.scores],
        }

    def answer(self, key: str, tools: Sequence[str]) -> None:
        row, chosen = self._candidate(key).row, set(tools)
        if unknown := chosen - set(self._task.names):
            raise InputError(f"{min(unknown)!r:.80} is no tool of this task. Reload the page.")
        if (most := self._task.max_tools) and len(chosen) > most:
            raise InputError(f"Not saved: the task has max_tools: {most}. Untick a tool.")
        ordered = [name for name in self._task.names if name in chosen]
        line = line_for(row, ordered)
        append_line(self._file, line)
        self._saved.append(_Saved(key, ordered, line))

    def undo(self) -> str:
        """The key of the row whose answer was taken back."""
        if not self._saved:
            raise InputError("There is nothing to undo.")
        remove_line(self._file, self._saved[-1].line)
        return self._saved.pop().key

    def _candidate(self, key: str) -> ReviewRow:
        if key not in self._candidates:
            raise InputError("This row is not in the review that is running. Reload the page.")
        return self._candidates[key]


def _shown(turn: Turn) -> dict[str, Any]:
    calls = [f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in turn.calls]
    return {"role": turn.role, "text": turn.content, "calls": calls, "tool": turn.tool}
