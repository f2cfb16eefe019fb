"""The style in which the model writes `ACTION: name(arguments)` lines, and their parser."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from dspy.lm15 import Response

from nlt_dspy import limits
from nlt_dspy.errors import InvalidCallError
from nlt_dspy.lm.adapter import Fields, whole_text
from nlt_dspy.lm.replies import thinking_in, visible
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.calls import UNKNOWN_VALUES, CallStyle, ToolIndex
from nlt_dspy.styles.json import OPENS_A_CALL, leaked_calls, server_calls
from nlt_dspy.tools.schema import Bare, conform
from nlt_dspy.tools.sources import read_tools
from nlt_dspy.tools.tool import Call, Tool, written_call

# A label opens its line, after any markup; in capitals it may also follow a sentence.
_LABEL = re.compile(
    r"(?:^[^\w\n]{0,12}(?:\d{1,3}[.)][ *`]{0,4})?(?i:action)|(?<=[.!?] )ACTION)[*_` ]{0,3}:[*_` \t]*+", re.M
)
_NO_CALL = re.compile(r"(?:none|no action|no tools?|n/a|null)(?:\(\))?(?![\w(])", re.I)
_NAME = re.compile(rf"[^(\n]{{0,{2 * limits.NAME_CHARS}}}+")
_SPACE = re.compile(r"\s*+")
_KEYWORD = re.compile(r"""["']?+([^\W\d][\w.$-]{0,200}+)["']?+\s*+(?:=(?!=)|:(?=[\s"'[{]))""")
_KEY = re.compile(r"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|“([^”]*+)”|([\w-]++))\s*+[:=]""")
_QUOTED = {
    '"""': re.compile(r'"""((?:[^"\\]|\\.|"(?!""))*+)"""', re.S),
    '"': re.compile(r'"((?:[^"\\]|\\.)*+)"', re.S),
    # An apostrophe ends the text only where a value can end.
    "'": re.compile(r"'((?:[^'\\]|\\.|'(?!\s*+[,)\]}:]))*+)'", re.S),
    "“": re.compile(r"“([^”]*+)”"),
}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\.", re.S)
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "t": "\t", "r": "\r", '"': '"', "'": "'", "\\": "\\", "/": "/"}
_BARE_STOP = re.compile(r"[][(){},\n]")
_BARE_CALL = re.compile(r"^[^\w\n]{0,8}([^(\n]{1,200})\(", re.M)


class Action(CallStyle):
    def form(self) -> str:
        form = self.reply_form(
            "Reply with one line for each call, in this form:", 'ACTION: <tool name>(<parameter>="<value>", ...)'
        )
        return f"{form}\n{UNKNOWN_VALUES} If no tool applies, reply:\nACTION: none"

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str | None:
        if (calls := self.calls_of(demo)) is None:
            return None
        return "\n".join(f"ACTION: {written_call(*call)}" for call in calls) or "ACTION: none"

    def read(self, response: Response) -> Fields:
        text = whole_text(response)
        written, start = read_actions(text, self.tools)
        text, catalog = visible(text), ToolIndex(self.tools)
        # Prose means no call, but a call without its label, or a reply that is all reasoning, does not.
        if start is None and (not text.strip() or any(catalog.get(found[1]) for found in _BARE_CALL.finditer(text))):
            raise InvalidCallError('the reply has no line that begins with "ACTION:"')
        calls = [Call(tool.name, arguments) for tool, arguments in written] or server_calls(response)
        if not calls and (start is None or OPENS_A_CALL.search(text)):
            calls = leaked_calls(text, self.names)  # A model may fall back on the form that it was trained on.
        return self.call_fields(calls, thinking_in(text[:start]))


def parse_actions(reply: str, tools: Iterable[Any]) -> list[Call]:
    """The calls in a reply, coerced and validated against the tools' schemas. Raises InvalidCallError."""
    written, _ = read_actions(reply or "", read_tools(tools))
    return [Call(tool.name, conform(tool.name, arguments, tool.parameters)) for tool, arguments in written]


def read_actions(reply: str, tools: Sequence[Tool]) -> tuple[list[tuple[Tool, dict[str, Any]]], int | None]:
    """The calls as they were written, and the offset of the first ACTION line if there is one."""
    text, calls, position = visible(reply), [], 0
    first, catalog = _LABEL.search(text), ToolIndex(tools)
    while label := _LABEL.search(text, position):
        reader = _Reader(text, label.end())
        tool = reader.tool(catalog)
        if tool is not None:
            calls.append((tool, reader.arguments(tool)))
        position = reader.position
    return calls, first.start() if first else None


class _Reader:
    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def tool(self, catalog: ToolIndex) -> Tool | None:
        start, name = self.position, self._take(_NAME) or ""
        # A name may hold brackets of its own, as in "Refund (full)".
        close = self.text.find(")", self.position, self.position + limits.NAME_CHARS)
        if close > 0 and (tool := catalog.get(self.text[start : close + 1])):
            self.position = close + 1
            return tool
        name = name.strip().rstrip(".")
        if catalog.get(name) is None and _NO_CALL.match(self.text, start):
            return None
        return catalog[name]

    def arguments(self, tool: Tool) -> dict[str, Any]:
        if not self._skip("("):
            return {}
        arguments: dict[str, Any] = {}
        order = iter(tool.properties)
        while self._more(")"):
            keyword = self._take(_KEYWORD)
            value = self._value(1)
            if keyword is None and isinstance(value, dict) and not arguments and value.keys() <= tool.properties.keys():
                arguments = value  # All the arguments, as one object.
                continue
            name = keyword or next(order, None)
            if name is None or name in arguments:
                raise InvalidCallError(f"{tool.name}: too many arguments, or one given twice")
            arguments[name] = value
        return arguments

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        """The group that matched."""
        if (match := pattern.match(self.text, self.position)) is None:
            return None
        self.position = match.end()
        return match[match.lastindex or 0]

    def _skip(self, mark: str) -> bool:
        if found := self.text.startswith(mark, self.position):
            self.position += len(mark)
        return found

    def _more(self, close: str) -> bool:
        self._take(_SPACE)
        if self.position >= len(self.text):
            raise InvalidCallError("the call is cut off before its closing bracket")
        return not self._skip(close)

    def _value(self, depth: int) -> Any:
        """One value, and the comma after it."""
        if depth > limits.NESTING:
            raise InvalidCallError(f"the arguments nest deeper than {limits.NESTING} levels")
        self._take(_SPACE)
        value: Any
        if self._skip("["):
            value = []
            while self._more("]"):
                value.append(self._value(depth + 1))
        elif self._skip("{"):
            value = {}
            while self._more("}"):
                key = self._text(_KEY, "an object must be written as {key: value}")
                value[key] = self._value(depth + 1)
        elif quote := next((quote for quote in _QUOTED if self.text.startswith(quote, self.position)), None):
            value = self._text(_QUOTED[quote], "a quoted value is never closed")
        else:
            value = self._bare()
        self._take(_SPACE)
        if not self._skip(",") and self.text[self.position : self.position + 1] not in ")]}":
            raise InvalidCallError("a comma or a closing bracket is missing after a value")
        return value

    def _text(self, pattern: re.Pattern[str], fault: str) -> str:
        if (text := self._take(pattern)) is None:
            raise InvalidCallError(fault)
        return _ESCAPE.sub(_unescape, text)

    def _bare(self) -> Bare:
        start, depth = self.position, 0
        for stop in _BARE_STOP.finditer(self.text, start):
            if stop[0] in "([{":
                depth += 1
            elif depth and stop[0] != "\n":
                depth -= stop[0] != ","
            elif text := self.text[start : stop.start()].strip():
                self.position = stop.start()
                return Bare(text)
            else:
                raise InvalidCallError("a value is missing")
        raise InvalidCallError("the call is cut off before its closing bracket")


def _unescape(match: re.Match[str]) -> str:
    if len(match[0]) > 2:
        return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")
    return _ESCAPES.get(match[0][1], match[0])
