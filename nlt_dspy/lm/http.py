"""DSPy's native engine, with what it has no setting for: a limit on a reply's bytes, strict tools, and cache marks."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dspy
from dspy import lm15
from dspy.clients.backend_selection import CLIENT_KEYS, BackendSelection, select_backend
from dspy.clients.costs import estimate_cost
from dspy.clients.engines.lm15_engine import AsyncLM15Engine, timeouts_for
from dspy.clients.errors import error_boundary
from dspy.clients.lm15_boundary import request_kwargs

from nlt_dspy import limits
from nlt_dspy.lm.decisions import DecisionEngine, is_decision
from nlt_dspy.lm.faults import OversizeError
from nlt_dspy.lm.refusals import STRICT, not_strict, with_config, with_extensions

Engines = dict[tuple[asyncio.AbstractEventLoop, str], Any]
_MARK_AT = "cache_control_injection_points"  # LiteLLM's setting. On the native route, `_marked` carries it out.


async def post(lm: dspy.BaseLM, request: lm15.Request, engines: Engines) -> lm15.Response:
    """One request to an LM with no engine of its own. `engines` holds its connection pools between calls."""
    if is_decision(request) and not lm.supports_decision_requests:
        return await _through(_pooled(engines, ["decisions", lm.kwargs], lambda: DecisionEngine(lm)), lm, request)
    strict, request = (request.config.extensions or {}).get(STRICT), not_strict(request)
    with error_boundary(lm.model):
        backend = select_backend(lm, request=request)
        key = [lm.model, lm.model_type, backend.clients]
        engine = _pooled(engines, key, lambda: _native_engine(lm, backend)) if backend.native else None
        if engine and _needs_litellm(lm, backend, engine, request):
            engine = None
    adapter = backend.resolution.adapter if engine else "OpenAIChatLM"
    if strict:
        request = _with_strict_tools(request, strict, adapter)
    if adapter == "AnthropicLM" and request.config.reasoning and request.config.reasoning.is_off:
        # DSPy sends nothing for the effort "none", and Claude 5 thinks unless it is told not to.
        off = {"thinking": {"type": "disabled"}}
        request = with_config(request, extensions=off | (request.config.extensions or {}))
    is_signed = engine is not None and "bedrock" in backend.resolution.provider  # Its body must not change.
    if adapter == "OpenAIChatLM" and "claude" in lm.model.lower() and not is_signed:
        request = _with_claudes_mark(request)
    if engine is None:  # LiteLLM has no hook for a limit on a reply's bytes.
        return await lm.acall(request, cache=False)
    response = await _through(engine, lm, request)
    if not dspy.settings.disable_history:
        await _price_in_history(lm, backend.resolution, response)
    return response


async def _through(engine: Any, lm: dspy.BaseLM, request: lm15.Request) -> lm15.Response:
    """As a call of the LM, so that DSPy's history and callbacks have it."""
    served = lm.copy(engine=None, async_engine=engine, **dict.fromkeys(CLIENT_KEYS & lm.kwargs.keys()))
    served.history = lm.history
    return await served.acall(request, cache=False)


def _pooled(engines: Engines, settings: Any, make: Callable[[], Any]) -> Any:
    """One engine for each event loop, since connections belong to the loop that opened them."""
    if (key := (asyncio.get_running_loop(), repr(settings))) not in engines:
        for closed in [other for other in list(engines) if other[0].is_closed()]:
            engines.pop(closed, None)
        engines[key] = make()
    return engines[key]


def _native_engine(lm: dspy.BaseLM, backend: BackendSelection) -> AsyncLM15Engine:
    provider, clients = backend.resolution.provider, backend.clients
    url = clients.get("api_base") or clients.get("base_url")
    config = lm15.RouterConfig(
        api_keys={provider: clients["api_key"]} if "api_key" in clients else None,
        base_urls={provider: url} if url else None,
        transport=_BoundedTransport(timeouts_for(clients.get("timeout"))),
        providers=tuple(registered.definition for registered in lm15.registered_providers()),
    )
    return AsyncLM15Engine(config, model_type=lm.model_type)


def _needs_litellm(lm: dspy.BaseLM, backend: BackendSelection, engine: AsyncLM15Engine, request: lm15.Request) -> bool:
    """DSPy's own rule: what the native route cannot express goes through LiteLLM."""
    if lm.engine != "auto" or request.config.cache or backend.resolution.declared:
        return False
    try:
        engine.plan(request)
    except lm15.UnsupportedFeatureError:
        return True
    return False


async def _price_in_history(lm: dspy.BaseLM, route: lm15.Resolution, response: lm15.Response) -> None:
    """DSPy leaves the cost blank for a custom engine."""
    if entry := next((entry for entry in reversed(lm.history) if entry.get("response") is response), None):
        declared = {provider.id: provider.metadata_namespaces for provider in lm15.registered_providers()}
        price = partial(estimate_cost, response, provider=route.provider, requested_model=route.model)
        entry["cost"], entry["cost_details"] = await asyncio.to_thread(price, namespaces=declared.get(route.provider))


def _with_strict_tools(request: lm15.Request, names: Collection[str], adapter: str) -> lm15.Request:
    """lm15's tools have no `strict`, so they are written here in the provider's form."""
    if adapter not in ("OpenAIChatLM", "OpenAILM", "AnthropicLM"):
        return request
    tools = []
    for tool in request.tools:
        function = {"name": tool.name, "description": tool.description or "", "strict": tool.name in names}
        function["input_schema" if adapter == "AnthropicLM" else "parameters"] = tool.parameters
        if adapter == "OpenAIChatLM":
            function = {"function": function}
        tools.append(function if adapter == "AnthropicLM" else {"type": "function", **function})
    return with_extensions(request, {"tools": tools})


def _with_claudes_mark(request: lm15.Request) -> lm15.Request:
    """In OpenAI's form, lm15 writes OpenAI's mark or none. Proxies pass only `cache_control` on to Claude."""
    cache, plain = request.config.cache, with_config(request, cache=None)
    if cache is None or (cache.prefix_until_index is None and cache.prefix != "stable"):
        return request
    fixed = int(bool(request.system))
    if cache.prefix_until_index is not None:  # A message with several results becomes several.
        prefix = replace(plain, messages=plain.messages[: cache.prefix_until_index + 1])
        fixed = len(request_kwargs(prefix, "chat")["messages"])
    if not fixed:
        return plain
    return with_extensions(plain, {_MARK_AT: [{"location": "message", "index": fixed - 1}]})


def _marked(sent: Any) -> Any:
    """An HTTP request with its mark set, as LiteLLM would set it."""
    if _MARK_AT.encode() not in sent.body or _MARK_AT not in (body := json.loads(sent.body)):
        return sent
    fixed = body["messages"][: body.pop(_MARK_AT)[0]["index"] + 1]
    if texts := [turn for turn in fixed if turn["content"] and isinstance(turn["content"], str)]:
        texts[-1]["content"] = [{"type": "text", "text": texts[-1]["content"], "cache_control": {"type": "ephemeral"}}]
    return replace(sent, body=json.dumps(body).encode())


class _BoundedTransport:
    """For `RouterConfig(transport=...)`."""

    def __init__(self, timeouts: lm15.Timeouts | None) -> None:
        # DSPy exports its transport only as a provider's attribute. This provider is never called.
        router = lm15.AsyncLMRouter(lm15.RouterConfig(env={}, api_keys={"openai": "unused"}, timeouts=timeouts))
        self._transport = router.lm("openai:unused").transport

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator["_BoundedBody"]:
        async with self._transport.stream(_marked(request)) as response:
            yield _BoundedBody(response)


class _BoundedBody:
    def __init__(self, response: Any) -> None:
        self._response, self.headers = response, response.headers
        self.status, self.reason, self.http_version = response.status, response.reason, response.http_version

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async with aclosing(aiter(self._response)) as chunks:
            async for chunk in chunks:
                size += len(chunk)
                if size > limits.REPLY_BYTES:
                    raise OversizeError
                yield chunk

    async def read(self) -> bytes:
        data = b"".join([chunk async for chunk in self])
        return _plain_error(data) if self.status >= 400 else data


def _plain_error(data: bytes) -> bytes:
    """DSPy keeps only an error's message and code."""
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        body = json.loads(data)
        if isinstance(body, list):  # Gemini wraps its error in an array.
            body = body[0]
        if param := body["error"].get("param"):  # OpenAI may name what it refuses nowhere else.
            body["error"]["message"] += f" (param: {param})"
        return json.dumps(body).encode()
    return data
