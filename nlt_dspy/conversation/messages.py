"""What one message says, as a role and a list of parts, in any format that a provider or a framework writes.

Roles and types are compared by `name_key`, so `tool-call`, `tool_call` and `toolCall` are one. Nothing is refused
here. What is not known becomes a part of that kind, and the caller decides what to do about it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from nlt_dspy import limits
from nlt_dspy.tokenizer import encodable
from nlt_dspy.tools.tool import Call, name_key

Fields = Mapping[str, Any]
Kind = Literal["text", "attachment", "call", "result", "built-in", "unspoken", "unknown"]

NAME_KEYS = ("name", "toolName", "tool_name", "tool", "function_name")
ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "params", "kwargs", "tool_input", "toolInput")
ID_KEYS = ("tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "call_id", "id")
ROLE_KEYS = ("role", "from", "type", "kind")
CONTENT_KEYS = ("parts", "content", "value", "text")
CALL_LISTS = ("tool_calls", "toolCalls", "toolInvocations", "function_call", "invalid_tool_calls")
_OUTPUT_KEYS = ("content", "output", "result", "response", "value", "text", "parts")
_BESIDE_CONTENT = {*CALL_LISTS, "additional_kwargs", "refusal"}
_TYPE_KEYS = ("type", "part_kind", "kind")
_ROLES = {
    "user": "user|human|request",
    "assistant": "assistant|ai|gpt|model|chatbot|bot|response",
    "tool": "tool|function|observation|ipython|functionresponse|toolresult|toolresponse",
    "system": "system|developer|reasoning",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split("|")}
_TYPES: dict[Kind, str] = {
    "text": r"(?:input|output)?text|refusal|userprompt|(?:guard|citations|text|structured)content",
    "attachment": r"(?:input|output)?(?:image|audio|video|file|document|blob|uri|binary|inline)(?:url|data)?"
    r"|uploadedfile",
    "call": r"(?:mcp)?tooluse|(?:tool|function|customtool|invalidtool|mcp)call|mcpapprovalrequest|dynamictool"
    r"|toolinvocation",
    "result": r"(?:mcp)?toolresult|toolcallresponse|toolreturn|functionresponse|retryprompt"
    r"|(?:function|customtool)calloutput",
    # A call to one of the provider's own tools.
    "built-in": r"(?:websearch|filesearch|codeinterpreter|imagegeneration|computer|localshell|shell|applypatch)call"
    r"|servertool(?:use|call)|builtintoolcall|executablecode",
    "unspoken": r"(?:redacted)?thinking|reasoning(?:content|text)?|systemprompt|stepstart|source(?:url|document)?"
    r"|compaction|cachepoint|citations?|mcplisttools|mcpapprovalresponse|toolapproval(?:request|response)"
    r"|containerupload|toolsearch(?:call|output)|(?:computer|localshell|shell|applypatch)calloutput"
    r"|codeexecutionresult|(?:websearch|webfetch|toolsearch|server|\w*codeexecution)toolresult|builtintoolreturn"
    r"|servertoolcallresponse|thought(?:signature)?",
}
_NO_FIELDS: Fields = {}
# Of a picture or a file, it writes the type and not the bytes.
_ENCODER = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=lambda x: str(getattr(x, "media_type", x)))
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.S)


class Part(NamedTuple):
    kind: Kind
    path: str  # Within its message, such as ".content[2]".
    fields: Fields = _NO_FIELDS  # As it was given.
    type: str = ""  # As it was given too.
    text: str = ""  # What was said, or a result.
    call: Call = Call("", {})  # Of a result, only the name is known, if that.
    id: str = ""  # Of the call.


class Message(NamedTuple):
    role: str  # "user", "assistant", "tool" or "system". It is empty if this is no message of a known kind.
    parts: list[Part]
    fields: Fields = _NO_FIELDS  # As it was given, unless it is all one part, as an item of the Responses API is.


def read_message(given: Any) -> Message:
    fields = _unwrapped(given)
    named, role, kind = _role_and_kind(str(first_of(fields, ROLE_KEYS))[:60])
    key = next(filter(fields.get, CONTENT_KEYS), "content")
    content = fields.get(key)
    if kind == "call" and key in fields and not first_of(fields, NAME_KEYS):  # ShareGPT's are JSON text.
        calls = _THINKING.sub("", content) if isinstance(content, str) else content
        return Message("assistant", list(calls_in(calls, f".{key}")))
    if role in ("user", "assistant"):
        parts = _parts(content, f".{key}")
        return Message(role, parts if _BESIDE_CONTENT.isdisjoint(fields) else _with_listed_calls(parts, fields), fields)
    if role == "tool":
        wrapped = _parts(content, f".{key}") if isinstance(content, list) else ()
        return Message(role, [part for part in wrapped if part.kind == "result"] or [_result(fields, "")])
    if kind == "call":
        return Message("assistant", list(calls_in(fields, "", named)))
    if not role and kind != "unknown" and "role" not in fields:
        return Message("assistant", _parts(fields, ""))
    return Message(role, [], fields)


def is_message(item: Any) -> bool:
    fields = _unwrapped(item)
    if "role" in fields or {"from", "value"} <= fields.keys():
        return True
    _, role, kind = _role_and_kind(str(first_of(fields, ROLE_KEYS))[:60])
    return kind in ("call", "result") or bool(role and fields.keys() & CONTENT_KEYS)


def calls_in(given: Any, path: str, type_name: str = "") -> Iterator[Part]:
    """Of one call or a list of them, each with its result if it holds that too. A call's name may be missing."""
    given = given if isinstance(given, (dict, list)) else decoded(given)
    for call in map(_fields, given if isinstance(given, list) else [given]):
        name, arguments = name_and_arguments(call)
        named = encodable(name) if isinstance(name, str) and name.strip() else ""
        yield Part("call", path, call, type_name, call=Call(named, _arguments(arguments)), id=_id(call))
        if (output := first_of(call, ("output", "result", "errorText"))) is not None:
            yield _result({"id": _id(call), "output": output}, path, type_name)


def name_and_arguments(call: Fields) -> tuple[Any, Any]:
    """As they were written, and unchecked."""
    for wrapper in ("function", "custom", "toolInvocation"):
        if wrapper in call and (inner := _fields(call[wrapper])):
            return name_and_arguments(inner)
    return first_of(call, (*NAME_KEYS, "function")), first_of(call, ARGUMENT_KEYS)


def first_of(fields: Fields, keys: Iterable[str]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def decoded(value: Any) -> Any:
    """Tables and spans hold lists and objects as JSON text, and Python callers may give an SDK's objects."""
    if isinstance(value, str):
        if value.lstrip()[:1] in ("[", "{"):
            with suppress(ValueError, RecursionError):
                found = json.loads(value)
                return value if limits.too_deep(found) else found
        return value
    return value.model_dump() if hasattr(value, "model_dump") else value


def _fields(value: Any) -> Fields:
    """Of a mapping, an SDK's object or JSON text. Anything else has none."""
    if value is None or isinstance(value, dict):  # Nearly all are, and the other tests are slow.
        return value or _NO_FIELDS
    if isinstance(value := decoded(value) if isinstance(value, str) else value, Mapping):
        return value
    return dict(value) if hasattr(value, "model_dump") else vars(value) if is_dataclass(value) else {}


def _unwrapped(message: Any) -> Fields:
    """LangChain saves a message's fields under `data`, or under `kwargs` beside its class's path."""
    if "role" in (fields := _fields(message)):
        return fields
    if fields.keys() == {"parts"}:  # Gemini needs no role for a lone message.
        return {"role": "user", **fields}
    if isinstance(fields.get("data"), Mapping) and "type" in fields:
        return {"type": fields["type"], **fields["data"]}
    if "lc" in fields and isinstance(fields.get("kwargs"), Mapping) and isinstance(fields.get("id"), list):
        return {"type": "".join(map(str, fields["id"][-1:])), **fields["kwargs"]}
    return fields


@lru_cache(maxsize=256)
def _role_and_kind(written: str) -> tuple[str, str, Kind]:
    """After the name itself, in its plain form."""
    named = name_key(written).removesuffix("chunk").removesuffix("message")
    return named, _ROLE_OF.get(named, ""), _kind_of(named)


@lru_cache(maxsize=256)
def _kind_of(type_name: str) -> Kind:
    return next((kind for kind, names in _TYPES.items() if re.fullmatch(names, name_key(type_name))), "unknown")


def _parts(content: Any, path: str, depth: int = 0) -> list[Part]:
    if isinstance(content, (str, int, float)):
        return [Part("text", path, _NO_FIELDS, "", str(content))] if content != "" else []
    if depth > limits.NESTING:
        return [Part("unknown", path)]
    if isinstance(content, (list, tuple)):
        return [part for index, item in enumerate(content) for part in _parts(item, f"{path}[{index}]", depth + 1)]
    return [] if content is None else list(_typed_parts(_fields(content), path, depth))


def _typed_parts(part: Fields, path: str, depth: int) -> Iterator[Part]:
    if (type_name := first_of(part, _TYPE_KEYS)) is None:  # Gemini and Bedrock name a part by its key.
        known = [key for key, value in part.items() if value is not None and _kind_of(str(key)[:60]) != "unknown"]
        type_name = min(known, key=lambda key: _kind_of(str(key)[:60]) == "unspoken", default="")
        part = part[type_name] if isinstance(part.get(type_name), Mapping) else part
    kind = _kind_of(type_name := str(type_name)[:60])
    if part.get("builtin"):
        yield Part("built-in" if kind == "call" else "unspoken", path, part, type_name)
    elif kind == "text" and not part.get("thought"):
        said = first_of(part, ("text", "content", "refusal"))
        said = first_of(said, ("value", "text")) if isinstance(said, dict) else said
        if isinstance(said, str):
            yield Part(kind, path, part, type_name, said)
        else:
            yield from _parts(said, path, depth + 1)
    elif kind == "call":
        yield from calls_in(part.get("toolInvocation") or part, path, type_name)
    elif kind == "result" and (type_name != "retry-prompt" or part.get("tool_name")):
        yield _result(part, path, type_name)
    elif type_name.startswith("tool-") and "toolCallId" in part:  # The AI SDK puts the tool's name in the type.
        yield from calls_in({**part, "name": type_name.removeprefix("tool-")}, path)
    else:  # A text that is left is a thought, and a result that is left answers no call.
        yield Part("unspoken" if kind in ("text", "result") else kind, path, part, type_name)


def _with_listed_calls(parts: list[Part], message: Fields) -> list[Part]:
    """LangChain keeps a call in up to three places. The first list has its arguments, and the parts have its order."""
    holder = message if any(map(message.get, CALL_LISTS)) else _fields(message.get("additional_kwargs"))
    if not (key := next(filter(holder.get, CALL_LISTS), None)):
        return parts or _parts(message.get("refusal"), ".refusal")
    listed = list(calls_in(holder[key], f".{key}"))
    if not parts:
        return listed
    unplaced = {(part.kind, part.id): part for part in listed if part.id}
    placed = [unplaced.pop((part.kind, part.id), part) for part in parts if part.id or part.kind != "call"]
    return placed + [part for part in listed if not part.id or (part.kind, part.id) in unplaced]


def _result(fields: Fields, path: str, type_name: str = "") -> Part:
    output = first_of(fields, _OUTPUT_KEYS)
    if isinstance(output, dict) and output.keys() == {"type", "value"}:  # The AI SDK's wrapper.
        output = output["value"]
    if isinstance(output, list) and all("type" in _fields(item) for item in output):
        output = "\n".join(str(part["text"]) for part in map(_fields, output) if "text" in part)
    elif not isinstance(output, str):
        output = "" if output is None or limits.too_deep(output) else _json(output)
    tool = Call(encodable(str(first_of(fields, NAME_KEYS) or "")), {})
    return Part("result", path, fields, type_name, output, tool, _id(fields))


def _arguments(written: Any) -> dict[str, Any]:
    """Arguments that cannot be read are left out: the call was still made."""
    try:
        text = written if isinstance(written, str) else _json(written)
        arguments = json.loads(text)
        if text.count("{") + text.count("[") > limits.NESTING and limits.too_deep(arguments):
            return {}
        if "\\u" in text or not text.isascii():  # It may hold half of a surrogate pair.
            arguments = json.loads(_json(arguments))
    except (ValueError, TypeError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _id(fields: Fields) -> str:
    return encodable(str(next(filter(None, map(fields.get, ID_KEYS)), "")))


def _json(value: Any) -> str:
    return encodable(_ENCODER.encode(value))
