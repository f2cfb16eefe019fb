"""A labelled message. A demo is a row too, with what a model wrote for it."""

from collections.abc import Iterable, Mapping
from datetime import date
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, field_serializer, field_validator

from nlt_dspy.conversation.conversation import Conversation, check_message
from nlt_dspy.conversation.dates import read_date
from nlt_dspy.conversation.turns import Turn, read_turns, write_turns
from nlt_dspy.redaction import redacted
from nlt_dspy.settings import Frozen, Texts, digest
from nlt_dspy.tools.tool import Call

BUILT_IN = "built-in"  # The origin of the small talk that a compile adds. No figure counts it.
WRITTEN = "written"  # The origin of a row that a model wrote.
TEACHER = "teacher"  # The origin of a row that a model labelled.
LOGGED = "log:"  # Begins the group of a chat log's rows. A hash follows, and then the line's own group, if any.
_NAMES = {"tools", "offered", "group", "origin"}


class Row(Frozen):
    message: Annotated[str, BeforeValidator(check_message)]
    tools: tuple[str, ...] = ()
    history: Annotated[tuple[Turn, ...], PlainValidator(read_turns), PlainSerializer(write_turns)] = ()
    calls: tuple[Call, ...] | None = None
    results: dict[str, Any] | None = None
    must_mention: Texts = ()
    # The tools that the logged agent could choose from. Of any other, it is not known whether it was needed.
    offered: tuple[str, ...] | None = Field(default=None, exclude_if=lambda offered: offered is None)
    today: Annotated[date | None, BeforeValidator(read_date)] = Field(default=None, exclude_if=lambda day: day is None)
    group: str | None = None
    origin: str | None = Field(default=None, exclude_if=lambda origin: origin is None)
    place: str = Field(default="", exclude=True)  # Its file and line, for messages.
    reviewed: bool = Field(default=False, exclude=True)  # A person gave or confirmed its labels in a review.

    @field_validator("calls", mode="before")
    @classmethod
    def _arguments_optional(cls, calls: Any) -> Any:
        if not isinstance(calls, list | tuple):
            return calls
        return [call | {"arguments": call.get("arguments") or {}} if isinstance(call, dict) else call for call in calls]

    @field_serializer("calls")
    def _calls_as_objects(self, calls: tuple[Call, ...] | None) -> list[dict[str, Any]] | None:
        return None if calls is None else [call._asdict() for call in calls]

    def redacted(self) -> Self:
        """With stand-ins for secrets, email addresses and phone numbers, alike in its turns, calls and results."""
        texts = self.model_dump(exclude=_NAMES, exclude_defaults=True)
        if (safe := redacted(texts, contacts=True)) == texts:
            return self
        # Not parsed afresh, since the stand-ins keep the lengths and types that were checked.
        if "history" in safe:
            safe["history"] = read_turns(safe["history"])
        if self.calls is not None:
            safe["calls"] = tuple(Call(**call) for call in safe["calls"])
        return self.but(**safe)

    @property
    def by_model(self) -> bool:
        return self.origin in (WRITTEN, TEACHER)

    @property
    def split_group(self) -> str | None:
        """What keeps it on one side of a split with other rows."""
        if self.group and self.group.startswith(LOGGED):
            return self.group.partition(" ")[2] or self.group
        return self.group

    def unknown_among(self, names: Iterable[str]) -> list[str]:
        """The tools of which the label says nothing."""
        if self.offered is None:
            return []
        known = {*self.offered, *self.tools}
        return [name for name in names if name not in known]

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.message, self.history)

    @cached_property
    def id(self) -> str:
        """A hash of what is asked, so that scores are found again in any copy of the row."""
        return digest([self.message, self.history])

    @cached_property
    def key(self) -> str:
        """Equal for duplicates: the same words after the same turns, whatever their case and spacing."""
        said = [*(turn.content + "".join(call.name for call in turn.calls) for turn in self.history), self.message]
        return digest([text.casefold().split() for text in said])


class Demo(Row):
    thinking: str = ""
    reasons: dict[str, str] = Field(default={})
    text: str = ""  # The answer, in a demo of the Response step.

    def relabelled(self, names: Mapping[str, str]) -> "Demo":
        """With other names in its labels. Its history stays, so that it is still known as the same row."""
        calls = self.calls and tuple(call._replace(name=names.get(call.name, call.name)) for call in self.calls)
        reasons = {names.get(name, name): reason for name, reason in self.reasons.items()}
        tools = tuple(names.get(name, name) for name in self.tools)
        offered = self.offered and tuple(names.get(name, name) for name in self.offered)
        return self.but(tools=tools, calls=calls, reasons=reasons, offered=offered)
