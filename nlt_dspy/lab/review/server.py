"""One sitting: the page, the rows in their order, and the answers, each saved as it is given."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from nlt_dspy.conversation.turns import Turn
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.corrections import append_line, content_key, line_for, remove_line
from nlt_dspy.lab.review.ordering import ReviewRow
from nlt_dspy.program.task import Task

_NOT_OURS = "Open the whole address that nlt review printed. Each review has a new one."
_TYPES = {"page.html": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ReviewSession:
    """Rows go by their content's key, so a page that was left open since an earlier review cannot answer another."""

    def __init__(self, task: Task, candidates: Sequence[ReviewRow], file: Path) -> None:
        self._task, self._file = task, file
        self._candidates = {content_key(candidate.row): candidate for candidate in candidates}
        self._saved: list[tuple[str, list[str]]] = []  # Each answer: a row's key, and its tools.

    def progress(self) -> dict[str, Any]:
        answers = dict(self._saved)
        changed = sum(tuple(tools) != self._candidates[key].row.tools for key, tools in answers.items())
        return {"answered": list(answers), "changed": changed}

    def overview(self) -> dict[str, Any]:
        tools = [{"name": tool.name, "description": tool.description} for tool in self._task.tools]
        task = {"task": self._task.name, "tools": tools, "max_tools": self._task.max_tools}
        return task | {"file": str(self._file), "rows": list(self._candidates)} | self.progress()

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
            "answer": dict(self._saved).get(key),
            "scores": [round(float(score), 4) for score in candidate.scores],
        }

    def answer(self, key: Annotated[str, Body(alias="row")], tools: list[str]) -> dict[str, Any]:
        row, chosen = self._candidate(key).row, [name for name in self._task.names if name in tools]
        if unknown := set(tools).difference(chosen):
            raise InputError(f"{min(unknown)!r:.80} is no tool of this task. Reload the page.")
        if (most := self._task.max_tools) and len(chosen) > most:
            raise InputError(f"Not saved: the task has max_tools: {most}. Untick a tool.")
        append_line(self._file, line_for(row, chosen))
        self._saved.append((key, chosen))
        return self.progress()

    def undo(self) -> dict[str, Any]:
        if not self._saved:
            raise InputError("There is nothing to undo.")
        key, tools = self._saved[-1]
        remove_line(self._file, line_for(self._candidates[key].row, tools))
        return {"row": self._saved.pop()[0]} | self.progress()

    def _candidate(self, key: str) -> ReviewRow:
        if key not in self._candidates:
            raise InputError("This row is not in the review that is running. Reload the page.")
        return self._candidates[key]


def _shown(turn: Turn) -> dict[str, Any]:
    calls = [f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in turn.calls]
    return {"role": turn.role, "text": turn.content, "calls": calls, "tool": turn.tool}


def review_app(session: ReviewSession, root: str) -> FastAPI:
    """`root` is a secret path, since every account can reach loopback."""
    app, one_at_a_time = FastAPI(openapi_url=None), asyncio.Lock()

    @app.middleware("http")
    async def guard(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
        if not _is_own_page(request, root):
            return JSONResponse({"error": _NOT_OURS}, 403, _HEADERS)
        try:
            async with one_at_a_time:
                response = await handle(request)
        except InputError as error:
            response = JSONResponse({"error": str(error)}, 400)
        response.headers.update(_HEADERS)
        return response

    app.get(root + "review")(session.overview)
    app.get(root + "rows/{key}")(session.row)
    app.post(root + "answer")(session.answer)
    app.post(root + "undo")(session.undo)
    app.get(root + "{name:path}")(_page)
    return app


def _page(name: str) -> Response:
    if (name := name or "page.html") not in _TYPES:
        return JSONResponse({"error": "There is no such page."}, 404)
    return FileResponse(Path(__file__).with_name(name), media_type=_TYPES[name])


def _is_own_page(request: Request, root: str) -> bool:
    """A site that points its name at loopback (DNS rebinding) still sends that name. Any port will do, for SSH."""
    host = request.headers.get("host", "").lower()
    has_secret = secrets.compare_digest(request.scope["raw_path"][: len(root)], root.encode())
    is_same_origin = request.headers.get("origin", f"http://{host}") == f"http://{host}"
    return has_secret and is_same_origin and host.partition(":")[0] in ("127.0.0.1", "localhost")
