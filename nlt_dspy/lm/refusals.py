"""Parts of a request that some servers refuse, and the request without each."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from dspy.lm15 import Message, Request

from nlt_dspy.errors import NltError, ReplyError
from nlt_dspy.lm.faults import RejectedError, server_message

STRICT = "nlt_strict"  # Among a request's extensions: the names of its strict tools.


def with_config(request: Request, **changes: Any) -> Request:
    return replace(request, config=replace(request.config, **changes))


def with_extensions(request: Request, extensions: dict[str, Any]) -> Request:
    return with_config(request, extensions={**(request.config.extensions or {}), **extensions})


def not_strict(request: Request) -> Request:
    kept = {key: value for key, value in (request.config.extensions or {}).items() if key != STRICT}
    return with_config(request, extensions=kept or None)


def _alternating(request: Request) -> Request:
    turns = [] if request.messages[0].role == "user" else [Message.user("(The conversation begins.)")]
    for message in request.messages:
        if turns and message.role == turns[-1].role and message.text and turns[-1].text:
            turns[-1] = getattr(Message, message.role)(f"{turns[-1].text}\n\n{message.text}")
        else:
            turns.append(message)
    return replace(request, messages=tuple(turns))


def _without_system(request: Request) -> Request:
    if not request.system:
        return request
    return _alternating(replace(request, system=None, messages=(Message.user(request.system), *request.messages)))


class Feature(NamedTuple):
    named_by: str  # A pattern for the server's error message.
    without: Callable[[Request], Request]


# Some templates complain about the order of turns when the cause is the system turn.
FEATURES = {
    "logprobs": Feature(r"log.?prob", lambda request: with_config(request, logprobs=None)),
    "temperature": Feature(r"temperature", lambda request: with_config(request, temperature=None)),
    "reasoning": Feature(r"reasoning|thinking", lambda request: with_config(request, reasoning=None)),
    "cache": Feature(r"cach(e|ing)", lambda request: with_config(request, cache=None)),
    "strict": Feature(r"strict|additionalProperties", not_strict),
    "repeated roles": Feature(r"alternat|first message must|start with a user", _alternating),
    "system role": Feature(
        r"system.{0,3}(role|message|prompt|instruction)|role.{0,30}system|developer instruction|alternat|only user and",
        _without_system,
    ),
}


def without(request: Request, features: Collection[str]) -> Request:
    for name, feature in FEATURES.items():
        request = feature.without(request) if name in features else request
    return request


def blamed(error: Exception, fault: NltError, request: Request) -> tuple[str, bool] | None:
    """The feature of this request to leave out next, and whether the refusal names it and no other."""
    said, status = server_message(error), getattr(error, "status", None)
    if isinstance(fault, ReplyError) or not (isinstance(fault, RejectedError) or status in (403, 500, 501)):
        return None
    said = said.partition("] ")[2] or said
    if len(model := request.model.rpartition("/")[2]) > 8:  # A model may be called "qwen3-thinking".
        said = re.sub(re.escape(model), "", said, flags=re.I)
    used = [name for name, feature in FEATURES.items() if feature.without(request) != request]
    # llama.cpp reports a template's complaint as a 500.
    suspects = [name for name in used if status != 500 or name in ("logprobs", "repeated roles", "system role")]
    if named := [name for name in suspects if re.search(FEATURES[name].named_by, said, re.I)]:
        return named[0], len(named) == 1
    return ("logprobs", False) if "logprobs" in used and isinstance(fault, RejectedError) else None
