"""Sending `strict` with native tools. DSPy has no place for it, so the tools go as a provider's own field."""

from collections.abc import Collection
from typing import Any

import dspy
from dspy.clients.backend_selection import select_backend
from dspy.clients.engines.lm15_engine import AsyncLM15Engine, timeouts_for
from dspy.clients.errors import error_boundary
from dspy.lm15 import Request, Response, RouterConfig

from nlt_dspy.models.features import with_config


async def send_strictly(lm: dspy.BaseLM, request: Request, names: Collection[str]) -> Response:
    backend = select_backend(lm, request=request)
    adapter = backend.resolution.adapter if backend.native else "OpenAIChatLM"
    if adapter not in ("OpenAIChatLM", "OpenAILM", "AnthropicLM"):
        return await lm.acall(request, cache=False)
    tools = [_written(tool, tool.name in names, adapter) for tool in request.tools]
    request = with_config(request, extensions={**(request.config.extensions or {}), "tools": tools})
    if not backend.native:
        return await lm.acall(request, cache=False)
    # The LM itself would hand a request with such a field to LiteLLM, which may not be installed.
    provider, clients = backend.resolution.provider, backend.clients
    url = clients.get("api_base") or clients.get("base_url")
    config = RouterConfig(
        api_keys={provider: clients["api_key"]} if "api_key" in clients else None,
        base_urls={provider: url} if url else None,
        timeouts=timeouts_for(clients.get("timeout")),
    )
    engine = AsyncLM15Engine(config, model_type=lm.model_type)
    try:
        with error_boundary(lm.model, unexpected=True):
            return await engine.complete(request)
    finally:
        await engine.aclose()


def _written(tool: Any, strict: bool, adapter: str) -> dict[str, Any]:
    schema = "input_schema" if adapter == "AnthropicLM" else "parameters"
    function = {"name": tool.name, "description": tool.description or "", schema: tool.parameters, "strict": strict}
    if adapter == "OpenAIChatLM":
        return {"type": "function", "function": function}
    return function if adapter == "AnthropicLM" else {"type": "function", **function}
