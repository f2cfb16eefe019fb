"""Traces from OpenTelemetry, OpenInference, MLflow and Langfuse, and the records of MLflow's evaluation datasets.

Each call to a model becomes a line of a chat log, and each record of a dataset becomes a row.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.messages import decoded, first_of
from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.columns import Record
from nlt_dspy.lab.data.log_lines import EXPECTED, conversation_key, expected_calls, read_lines
from nlt_dspy.lab.data.log_messages import refusal
from nlt_dspy.settings import digest

_NESTING = ("resourceSpans", "resource_spans", "scopeSpans", "scope_spans", "traces", "trace", "data", "spans")
_KIND_KEYS = ("mlflow.spanType", "gen_ai.operation.name", "openinference.span.kind")
_MODEL_KINDS = ("chat", "generate_content", "text_completion", "CHAT_MODEL", "LLM", "GENERATION")
_TOOL_KINDS = ("execute_tool", "TOOL")
_LANGFUSE_KINDS = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EMBEDDING", "GUARDRAIL")
_TRACE_KEYS = ("traceId", "trace_id")
# A request and its reply. A span may follow several conventions, and the first that it has is read.
_CONTENT = {
    "mlflow.spanInputs": "mlflow.spanOutputs",
    "gen_ai.input.messages": "gen_ai.output.messages",
    "input.value": "output.value",
}
_REPLIES = ("outputs", "output")  # The second is Langfuse's.
_TOOL_KEYS = ("mlflow.chat.tools", "gen_ai.tool.definitions")


class _Span(NamedTuple):
    record: Record
    trace: str
    kind: str
    name: str
    expected: Any = None  # The calls that a person said its trace should have made.


def with_traces_read(records: Sequence[Record], where: str) -> list[Record]:
    """Other records stay as they are."""
    others, traces = [], defaultdict(list)
    for record in records:
        spans = list(_spans_in(record.cells, record.where))
        for span in spans:
            traces[span.trace or record.where].append(span)
        if not spans:
            others.append(_dataset_row(record) if {"inputs", "expectations"} <= record.cells.keys() else record)
    lines = [line for spans in traces.values() for line in _lines_of(spans)]
    if traces and not lines:
        raise InputError(
            f"{where}: no span holds a model's messages, as {' or '.join(_CONTENT)}. "
            "Turn on the recording of message content, and export the traces again."
        )
    calls = (span.record for spans in traces.values() for span in spans if span.kind in _MODEL_KINDS)
    if unread := [call.where for call in calls if not (conversation_key(call) and first_of(call.cells, _REPLIES))]:
        count = f"Such calls to a model: {len(unread):,}."
        warnings.warn(f"{unread[0]}: its request or reply was not recorded, so it makes no row. {count}", stacklevel=2)
    return others + lines


def is_trace(record: Record) -> bool:
    return {"inputs", "expectations"} <= record.cells.keys() or any(_spans_in(record.cells, record.where))


def _dataset_row(record: Record) -> Record:
    """Its `outputs` are an agent's last words, which say nothing of its calls. So only `expectations` give labels."""
    inputs, expectations = (decoded(record.cells[key]) or {} for key in ("inputs", "expectations"))
    if not isinstance(expectations, Mapping):
        raise InputError(f"{record.where}: expectations: should be an object with the key {EXPECTED}.")
    cells = dict(inputs) if isinstance(inputs, Mapping) else {"message": inputs}
    if conversation_key(request := Record(record.where, cells)):
        *_, line = read_lines(request)
        conversation = Conversation.ending(line.turns) or Conversation("")
        cells = conversation.inputs | {"offered": line.offer.tools or None}
    cells.pop("tools", None)  # Among the inputs, these are the tools on offer.
    cells |= expected_calls(expectations.get(EXPECTED), record.where) or {}
    return Record(record.where, dict(expectations) | cells)


def _lines_of(spans: list[_Span]) -> list[Record]:
    """An agent's span repeats those of its calls to the model, so it counts only where they are missing."""
    chats = [span for span in spans if span.kind not in _TOOL_KINDS and conversation_key(span.record)]
    chats = [span for span in chats if span.kind in _MODEL_KINDS] or chats
    lines = list({digest(span.record.cells): span.record for span in chats}.values())
    if (expected := spans[0].expected) is not None:
        if not lines:
            cells = {"inputs": spans[0].record.cells.get("inputs"), "expectations": {EXPECTED: expected}}
            return [_dataset_row(spans[0].record._replace(cells=cells))]
        # A trace may also ask a model for a title or a summary, with no tools.
        asked = next((line for line in lines if any(read.offer.tools for read in read_lines(line))), lines[0])
        asked.cells[EXPECTED] = expected
    elif lines and (ran := next((span for span in spans if span.kind in _TOOL_KINDS), None)):
        read = (line for record in lines for line in read_lines(record))
        if not any(line.is_reply_unread or any(turn.calls for turn in line.turns) for line in read):
            raise refusal(ran.record.where, f"the tool {ran.name!r} ran, but no model's reply calls it")
    return lines


def _spans_in(value: Any, where: str) -> Iterator[_Span]:
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _spans_in(item, f"{where}, span {number}" if _is_span(item) else where)
    elif _is_span(value):
        yield _span(value, where)
    elif isinstance(value, Mapping):
        if value.get("type") in _LANGFUSE_KINDS and value.keys() & {"input", *_TRACE_KEYS}:
            trace = str(first_of(value, _TRACE_KEYS) or "")
            yield _Span(Record(where, dict(value)), trace, value["type"], str(value.get("name")))
        elif key := next((key for key in _NESTING if isinstance(decoded(value.get(key)), list | Mapping)), None):
            expected = _expectation_of(value)
            for span in _spans_in(decoded(value[key]), where):
                yield span if expected is None else span._replace(expected=expected)


def _expectation_of(trace: Mapping[str, Any]) -> Any:
    """The latest one that was not withdrawn, nor written by a model."""
    match trace:
        case {"info": {"assessments": [*assessments]}} | {"assessments": [*assessments]}:
            pass
        case _:
            return None
    found = {}
    for assessment in assessments:
        match assessment:
            case {"valid": False} | {"source": {"source_type": "LLM_JUDGE"}}:
                continue
            case {"expectation": {"serialized_value": {"value": value}} | {"value": value}}:
                if assessment.get("assessment_name") == EXPECTED:
                    found[str(assessment.get("last_update_time"))] = decoded(value)
    return found[max(found)] if found else None


def _is_span(value: Any) -> bool:
    if not isinstance(value, Mapping) or "messages" in value:
        return False
    if "name" in value and value.keys() & {"spanId", "span_id", "context"} and value.keys() & {"attributes", "kind"}:
        return True
    return bool(_attributes(decoded(value.get("attributes"))).keys() & {*_CONTENT, *_CONTENT.values()})


def _span(span: Mapping[str, Any], where: str) -> _Span:
    attributes = _attributes(decoded(span.get("attributes")))
    for event in events if isinstance(events := span.get("events"), list) else ():  # Content may be in an event.
        attributes = _attributes(event.get("attributes") if isinstance(event, Mapping) else None) | attributes
    key = next((key for key in _CONTENT if key in attributes), "")
    given = attributes.get(key), attributes.get(_CONTENT.get(key, "")), first_of(attributes, _TOOL_KEYS)
    cells = dict(zip(("inputs", "outputs", "tools"), map(_unquoted, given), strict=True))
    if key.startswith("gen_ai") and isinstance(cells["inputs"], str):
        raise InputError(f"{where}, {key}: it is no JSON. Raise the limit on an attribute's length.")
    context = context if isinstance(context := span.get("context"), Mapping) else span
    kind, name = _unquoted(first_of(attributes, _KIND_KEYS)), attributes.get("gen_ai.tool.name") or span.get("name")
    return _Span(Record(where, cells), str(first_of(context, _TRACE_KEYS) or ""), str(kind), str(name))


def _unquoted(value: Any) -> Any:
    """MLflow saves each attribute as JSON, even a string."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return None if value == "null" else decoded(value)


def _attributes(given: Any) -> dict[str, Any]:
    if isinstance(given, list):  # OTLP lists them, and wraps each value in its type.
        return {str(item.get("key")): _plain(item.get("value")) for item in given if isinstance(item, Mapping)}
    return dict(given) if isinstance(given, Mapping) else {}


def _plain(wrapped: Any) -> Any:
    if not isinstance(wrapped, Mapping) or not wrapped:
        return wrapped or None
    kind, value = next(iter(wrapped.items()))
    if isinstance(value, Mapping):
        items = value.get("values") or []
        return _attributes(items) if kind.startswith("kvlist") else list(map(_plain, items))
    return int(value) if kind.startswith("int") and str(value).lstrip("-").isdecimal() else value
