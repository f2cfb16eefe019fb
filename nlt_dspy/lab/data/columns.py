"""Which column of a table means what."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from nlt_dspy.catalog.tool import name_key
from nlt_dspy.errors import InputError

# Earlier names are surer: a file with both `message` and `text` means the first.
_MESSAGE = "message text query utterance messages queries utterances usermessage question sentence input prompt request"
_MESSAGE += " body"
_LABELS = "tools tool labels label intents intent toolnames toolname expected categories category classes class"
# What numbers a column of a family: "Label 1", "Tool.1", "Label (2)", "Label B" or "Second intent".
_NUMBER = re.compile(r"[\s_.#(-]{0,4}\d{1,9}\)?$")
_ORDERED = re.compile(
    r"(?:(?:first|second|third|primary|secondary)[\s_-]+)?(tool|label|intent)s?(?:[\s_.-][a-e])?", re.I
)
_OTHERS = {
    "history": "history",
    "calls": "calls",
    "results": "results",
    "mustmention": "must_mention",
    "group": "group",
}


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

    def fields_in(self, header: list[str], where: str) -> dict[str, str]:
        """A row's field for each column that has one."""
        message = self.message_in(header)
        labels = self.labels_in(name for name in header if name != message)
        found = ", ".join(map(repr, header[:12]))
        if message is None:
            raise InputError(
                f"{where}: no column is called {self.message or 'message'!r} (found {found}). "
                "Add a header, or name the column with --message-column."
            )
        if not labels and self.labels:
            raise InputError(f"{where}: no column is called {self.labels!r} (found {found}). Check --label-column.")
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


def _stem(name: str) -> str:
    ordered = _ORDERED.fullmatch(name)
    return name_key(ordered[1] if ordered and not name.isalpha() else _NUMBER.sub("", name))
