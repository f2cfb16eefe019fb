"""Passing requests to a server, and its answers, progress and questions (elicitation, sampling, roots) back."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from cachetools import TTLCache
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from pydantic import ValidationError

from nlt_dspy import limits
from nlt_dspy.tools.mcp_connection import Connection

ALL_ABILITIES = types.ClientCapabilities.model_validate(
    {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
)
_KEPT_SESSIONS = 100
_WAITING_CALLS = 1000
_QUESTION = "question"
_NO_ANSWER = types.ErrorData(code=types.INVALID_REQUEST, message="The client gave no valid answer.")
GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError)


class Relay:
    """Passes a client's request to a server, and that server's questions back to the client.

    The newest protocol has no requests from a server. There the question is the result, and the client repeats its
    request with the answer. Meanwhile the call to the server waits here, so that it is never made twice.
    """

    def __init__(self) -> None:
        self._waiting: TTLCache[str, _Caller] = TTLCache(_WAITING_CALLS, limits.SILENCE_SECONDS)
        self.sessions = deque[Any](maxlen=_KEPT_SESSIONS)  # Only the older protocols have them.

    async def ask(self, request: Any) -> Any:
        """Outside any call, the newest client answers."""
        return await _ask(self.sessions[-1], request) if self.sessions else _unable(request)

    async def request(self, context: Any, connection: Connection, method: str, *arguments: Any) -> Any:
        if state := (context.params or {}).get("requestState"):
            if (caller := self._waiting.pop(state, None)) is None:
                raise MCPError(types.INVALID_PARAMS, "The call that asked has ended. Part of it may have run.")
            caller.resume(context)
        else:
            caller = _Caller(context, partial(connection.request, method, *arguments))
        try:
            await asyncio.wait([caller.call, caller.question], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            caller.call.cancel()
            raise
        if caller.call.done():
            return _passed_on(caller.call, connection.config.secrets.hide)
        self._waiting[state := secrets.token_urlsafe()] = caller
        return types.InputRequiredResult(input_requests={_QUESTION: caller.question.result()}, request_state=state)


def _passed_on(call: asyncio.Task[Any], hide: Callable[[Any], Any]) -> Any:
    """The server's answer, whole but for secrets in an error."""
    try:
        result = call.result()
    except MCPError as error:
        raise MCPError(error.code, hide(error.message), hide(error.data)) from None
    if result.meta:  # The client's peer is the proxy, which signs the result itself.
        result.meta = {key: value for key, value in result.meta.items() if key != types.SERVER_INFO_META_KEY} or None
    if getattr(result, "is_error", False):
        return result.model_validate(hide(result.model_dump(mode="json", by_alias=True, exclude_unset=True)))
    return result


class _Caller:
    """The client of one call. `context` is that of its latest request."""

    def __init__(self, context: Any, send: Callable[..., Any]) -> None:
        self._context, self._asking = context, asyncio.Lock()
        self.question, self._answer = asyncio.Future[Any](), asyncio.Future[Any]()
        self.call = asyncio.create_task(send(peer=self))

    async def report_progress(self, *report: Any) -> None:
        if not self.question.done():  # Until the client answers, it has no request to report on.
            await self._context.session.report_progress(*report)

    async def ask(self, request: Any) -> Any:
        session = self._context.session
        if session.can_send_request or not _can_answer(session, request):
            return await _ask(session, request, ServerMessageMetadata(related_request_id=self._context.request_id))
        async with self._asking:
            if self.question.done():  # The server withdrew that one, and the client is still answering it.
                await asyncio.wait([self._answer])
            self.question.set_result(request)
            await asyncio.wait([answer := self._answer, self.call], return_when=asyncio.FIRST_COMPLETED)
        with suppress(ValidationError):
            return _answer_type(request).model_validate(answer.result() if answer.done() else None)
        return _NO_ANSWER

    def resume(self, context: Any) -> None:
        self._answer.set_result((context.params.get("inputResponses") or {}).get(_QUESTION))
        self._context, self.question, self._answer = context, asyncio.Future(), asyncio.Future()


async def _ask(session: Any, request: Any, metadata: Any = None) -> Any:
    if not _can_answer(session, request):
        return _unable(request)
    try:
        return await session.send_request(request, _answer_type(request), metadata=metadata)
    except MCPError as error:
        return error.error
    except (ValidationError, *GONE):
        return _NO_ANSWER


def _can_answer(session: Any, request: Any) -> bool:
    """Each ability is named as its method begins, as in `roots/list`."""
    return getattr(session.client_capabilities, request.method.partition("/")[0], None) is not None


def _unable(request: Any) -> Any:
    if isinstance(request, types.ListRootsRequest):
        return types.ListRootsResult(roots=[])
    return types.ErrorData(code=types.METHOD_NOT_FOUND, message=f"The client does not support {request.method}.")


def _answer_type(request: Any) -> Any:
    if isinstance(request, types.CreateMessageRequest):
        return types.CreateMessageResultWithTools if request.params.tools else types.CreateMessageResult
    return types.ElicitResult if isinstance(request, types.ElicitRequest) else types.ListRootsResult
