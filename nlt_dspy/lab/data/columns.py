"""Which column of a table means what, and the labels that its cells hold."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nlt_dspy.errors import InputError
from nlt_dspy.files import parse_json
from nlt_dspy.tools.tool import name_key

# Earlier names are surer: a file with both `message` and `text` means the first.
_MESSAGE = (
    "message text query utterance messages queries utterances usermessage question sentence input prompt request body"
)
_LABELS = "tools tool labels label intents intent toolnames toolname expected categories category classes class"
# A longer name is about its last word before these: "Date of request" is a date, and "Text (English)" a text.
_QUALIFIER = re.compile(r"[(\[]|[ _](?:of|from|by|in|to|for)[ _]", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NAME_WORDS = 3  # With more, it is a sentence: "I have a question" is a row of a file that has no header.
# What numbers a column of a family: "Label 1", "Tool.1", "Label (2)", "Label B" or "Second intent".
_NUMBER = re.compile(r"[\s_.#(-]{0,4}\d{1,9}\)?$")
_ORDERED = re.compile(
    r"(?:(?:first|second|third|primary|secondary)[\s_-]+)?(tool|label|intent)s?(?:[\s_.-][a-e])?", re.I
)
_FIELDS = ("history", "calls", "results", "must_mention", "group", "offered", "today")
_OTHERS = {name_key(field): field for field in _FIELDS}
IMPLY_LABELS = {"calls", "results"}
LABEL_SEPARATOR = re.compile(r"[|;,\n]")
NO_TOOL = {"", "none", "notool", "notools", "null"}
# The items of a list, as JSON, Python or a person prints it.
_LISTED = re.compile(r"""(?:'(.{0,400}?)'|"(.{0,400}?)")(?=\s*(?:,|$)|\s+['"])|([^,\s][^,]*)""")
YES = {"1", "yes", "y", "true", "x", "✓", "✔"}
_NO = {"", "0", "no", "n", "false", "-"}
_FORMATTED = re.compile(r"([01])(?:[.,]0*)?(?:e[+-]?0+)?")  # 1 and 0, as a spreadsheet may save them.
_TOTAL = {"total", "totals", "grandtotal", "sum"}
_NOT_TOOLS = {"id", "index", "row", "#", "no.", "fold", "split"}


class Record(NamedTuple):
    """What one row holds under each column's name, and where the row is."""

    where: str
    cells: dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, if any, for the message and label columns, and the label that means no tool."""

    message: str | None = None
    labels: str | None = None
    none: str | None = None

    def message_in(self, header: Iterable[str]) -> str | None:
        return _first([self.message] if self.message else _MESSAGE.split(), header)

    def labels_in(self, header: Iterable[str]) -> list[str]:
        """One column, or a numbered family such as "Label 1" and "Label 2"."""
        stems = {name: _stem(name.strip()) for name in header}
        if self.labels:
            return [name for name in stems if name_key(self.labels) in (name_key(name), stems[name])]
        first = _first(_LABELS.split(), stems.values())
        # On the Hugging Face hub, `label` is a number, and `label_text` its name.
        first = "labeltext" if first in (None, "label", "labels") and "labeltext" in stems.values() else first
        numbered = {name for name, stem in stems.items() if stem != name_key(name)}
        return [name for name, stem in stems.items() if stem == first or (name in numbered and f"{stem}s" == first)]

    def likely_messages(self, header: Iterable[str]) -> list[str]:
        """For a header with no usual name: those such as "Customer message"."""
        return [] if self.message else _about([*_MESSAGE.split(), "description"], header)

    def sureness(self, header: list[str]) -> int:
        """From 0 to 2, that it heads messages. A body may be a template's, and a description a tool's."""
        if usual := self.message_in(header):
            return 1 if name_key(usual) == "body" else 2
        return 1 if _about(_MESSAGE.split(), header) else 0

    def likely_labels(self, header: Iterable[str]) -> list[str]:
        return [] if self.labels else _about(_LABELS.split(), header)

    def fields_in(self, header: list[str], where: str) -> dict[str, str]:
        """A row's field for each column that has one."""
        message = self.message_in(header) or only_column(self.likely_messages(header), "message", where)
        labels = self.labels_in(name for name in header if name != message)
        if message is None and {"rasa_nlu_data", "isTemplate", "userSays", "trainingPhrases"}.intersection(header):
            raise InputError(f"{where}: the JSON of Rasa and Dialogflow is not supported. Give nlu.yml, or a table.")
        if message is None:
            found = [name[:40] for name in header[:12]]
            raise InputError(
                f"{where}: no column is called {self.message or 'message'!r} (found {found}). "
                "Add a header, or name the column with --message-column."
            )
        fields = {name: _OTHERS[name_key(name)] for name in header if name_key(name) in _OTHERS}
        fields |= {message: "message"} | dict.fromkeys(labels, "tools")
        keys = [name_key(name) for name in header]
        for name in fields:
            if keys.count(name_key(name)) > 1:
                raise InputError(f"{where}: two columns are called {name!r}. Rename or remove one.")
        return fields


def _first(wanted: list[str], header: Iterable[str]) -> str | None:
    present = {name_key(name): name for name in header}
    return next((present[key] for key in map(name_key, wanted) if key in present), None)


def _about(words: list[str], header: Iterable[str]) -> list[str]:
    worded = {name: _WORD.findall(_QUALIFIER.split(name[:100])[0]) for name in header}
    return [name for name, own in worded.items() if 0 < len(own) <= _NAME_WORDS and own[-1].lower() in words]


def only_column(names: list[str], kind: str, where: str) -> str | None:
    if len(names) > 1:
        listed = " and ".join(map(repr, names[:12]))
        raise InputError(f"{where}: {listed} could each hold the {kind}s. Name one with --{kind}-column.")
    return names[0] if names else None


def _stem(name: str) -> str:
    ordered = _ORDERED.fullmatch(name)
    return name_key(ordered[1] if ordered and not name.isalpha() else _NUMBER.sub("", name))


def label_columns(records: list[Record], header: list[str], columns: Columns) -> tuple[list[str], list[str]]:
    """The columns that list tools' names, or else those that each mark one tool.

    A label column that is empty in every row, or holds vectors of 1 and 0, yields to any other that gives labels.
    """
    listed, free = columns.labels_in(header), [name for name in header if name_key(name) not in _OTHERS]
    if columns.labels:
        return listed, []
    if len(listed) > 1 and tool_columns(records, listed, strict=False) == listed:  # As "Tool A" and "Tool B".
        return [], tool_columns(records, free)
    used = [name for name in header if not all(_names_nothing(record.cells.get(name)) for record in records)]
    if (named := columns.labels_in(used)) or IMPLY_LABELS.intersection(map(name_key, used)):
        return named, []
    marked = tool_columns(records, [name for name in free if name not in listed])
    return [] if marked else listed, marked


def _names_nothing(cell: Any) -> bool:
    return is_blank(cell) or bool(re.fullmatch(r"\[[01.,\s]*\]", str(cell).strip()))


def items_in(cell: Any, separator: re.Pattern[str], where: str) -> list[str]:
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        if "\\" in cell and "'" not in cell:
            return items_in(parse_json(cell, where), separator, where)
        cell = ["".join(parts) for parts in _LISTED.findall(cell.strip()[1:-1])]
    if isinstance(cell, dict):
        cell = [name for name, mark in cell.items() if mark_in(mark) not in _NO]
    items = separator.split(cell) if isinstance(cell, str) else cell if isinstance(cell, Iterable) else [cell]
    return [str(item).strip() for item in items if not is_blank(item)]


def tool_columns(records: list[Record], names: list[str], strict: bool = True) -> list[str]:
    """Columns that mostly hold marks. Any other value in one of them is a slip."""
    found = []
    for name in names:
        marks = [(mark_in(record.cells.get(name)), record.where) for record in records]
        odd = [(mark, where) for mark, where in marks if mark not in YES and mark not in _NO]
        ticks = sum(mark != "" for mark, _ in marks) - len(odd)
        if name.casefold() in _NOT_TOOLS or ticks <= len(odd) or (odd and not strict):
            continue
        if odd:
            raise InputError(f"{odd[0][1]}, column {name!r}: {odd[0][0][:40]!r} is neither yes nor no. Write 1 or 0.")
        found.append(name)
    return found


def mark_in(cell: Any) -> str:
    mark = "" if cell is None else str(cell).strip().casefold()
    return number[1] if (number := _FORMATTED.fullmatch(mark)) else mark


def without_total(records: list[Record], names: list[str]) -> list[Record]:
    """A last row that adds up the columns of marks is no message."""
    *rows, last = records
    if not any(isinstance(cell, str) and name_key(cell[:40]) in _TOTAL for cell in last.cells.values()):
        return records
    sums = {name: sum(mark_in(row.cells.get(name)) in YES for row in rows) for name in tool_columns(rows, names, False)}
    adds_up = all(re.fullmatch(rf"{count}([.,]0*)?", mark_in(last.cells.get(name))) for name, count in sums.items())
    return rows if sums and adds_up else records


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, list) and not cell)


@contextmanager
def read_as(source: str | Path, kind: str, fix: str) -> Iterator[None]:
    """The libraries raise errors of many kinds for a file that they cannot read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{source}: cannot be read as {kind} ({str(error)[:200]}). {fix}") from None
