"""Replies in DSPy's cache, where the caller asks for it with the setting `nlt_cache`.

DSPy's own use of it ignores the server's address, and keeps replies that could not be read.
"""

import json
from collections.abc import Mapping
from typing import Any

import dspy
from dspy.clients.call_result import CallResult
from dspy.clients.execution import PreparedCall
from dspy.lm15 import Request, Response

from nlt_dspy.lm.models import api_base_of
from nlt_dspy.settings import digest

# DSPy makes a key for an LM, but the key's `request` does not depend on it.
_ANY_LM = dspy.LM("any", model_type="chat")


def request_key(endpoint: str, request: Request) -> str:
    call = PreparedCall(request, None, {}, cache=False, rollout_id=None, n=1, asynchronous=False)
    return digest([endpoint, call.key(_ANY_LM)["request"]])


def dump_response(response: Response) -> str:
    [reply] = CallResult((response,)).dump()["responses"]
    return json.dumps(reply, default=str)


def load_response(text: str) -> Response:
    return CallResult.load(CallResult().dump() | {"responses": [json.loads(text)]}).responses[0]


def key_for(lm: dspy.BaseLM, request: Request, options: Mapping[str, Any]) -> str | None:
    """None if this call is not to be cached. An optimizer sets `rollout_id` to get a new sample."""
    if not (dspy.settings.get("nlt_cache") and options.get("cache", lm.cache)):
        return None
    engine = lm.engine if isinstance(lm.engine, str) else type(lm.engine).__qualname__
    rollout = options.get("rollout_id", lm.kwargs.get("rollout_id"))
    return request_key(str([engine, api_base_of(lm), rollout]), request)


def get(key: str) -> Response | None:
    text = dspy.cache.get({"nlt_dspy": key})
    return load_response(text) if text else None


def put(key: str, response: Response) -> None:
    dspy.cache.put({"nlt_dspy": key}, dump_response(response))
