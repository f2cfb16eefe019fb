"""The DSPy engine. A request may carry a `Plan`, which asks for scores or for constrained text."""

import threading
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from dspy import lm15

from nlt_dspy.concurrency import off_loop
from nlt_dspy.extras import require

if TYPE_CHECKING:
    from nlt_dspy.lm.local.network import Network

_LOADING = threading.Lock()
_WHY_EXTRA = "{} would run in this process, unless you name another model."


@cache
def _load(source: str, device: str | None, dtype: str | None) -> "Network":
    require("local", _WHY_EXTRA.format(source))
    from nlt_dspy.lm.local.network import Network

    return Network(source, device, dtype)


class LocalEngine:
    """Loads its weights on first use, once a process however often it is copied."""

    declared_capabilities: ClassVar = {"in_process": True, "follows_plans": True, "slow": True}

    def __init__(self, source: str, device: str | None = None, dtype: str | None = None) -> None:
        self.source, self.device, self.dtype = source, device, dtype

    @property
    def network(self) -> "Network":
        with _LOADING:
            return _load(self.source, self.device, self.dtype)

    @property
    def takes_tools(self) -> bool:
        """Loads only the chat template."""
        require("local", _WHY_EXTRA.format(self.source))
        from nlt_dspy.lm.local.template import open_template

        return open_template(self.source).takes_tools

    def complete(self, request: lm15.Request) -> lm15.Response:
        with self.network.batcher.replying():
            reply = self._reply(request)
            return reply.response("".join(reply.pieces()))

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        reply = self._reply(request)
        yield lm15.StreamStartEvent(model=request.model)
        for piece in reply.pieces():
            yield lm15.StreamDeltaEvent(lm15.TextDelta(piece))
        end = reply.response("")
        yield lm15.StreamEndEvent(end.finish_reason, end.usage, end.provider_data)

    def _reply(self, request: lm15.Request) -> Any:
        network = self.network  # First, since it checks for the extra.
        from nlt_dspy.lm.local.replies import Reply

        return Reply(network, request)

    def dump_state(self) -> dict[str, Any]:
        return {"source": self.source}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["source"])


class AsyncLocalEngine(LocalEngine):
    async def complete(self, request: lm15.Request) -> lm15.Response:
        return await off_loop(partial(super().complete, request))

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:  # type: ignore[override]
        events = super().stream(request)
        while (event := await off_loop(lambda: next(events, None))) is not None:
            yield event
