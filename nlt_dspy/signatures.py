"""The program's DSPy signatures. Every prompt is rendered from one of them."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, Self

import dspy

from nlt_dspy.errors import InputError
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.task import SCALES, Style, Task
from nlt_dspy.tools.grounding import Incomplete
from nlt_dspy.tools.tool import Call, Tool

AFFIRMATIVE = ("YES", "HIGH", "4", "5")


class SelectTools(dspy.Signature):
    """Decide which tools the latest message needs. It may need several, or none."""

    # `selection_signature` adds the output fields: a YES or NO for each tool.
    message: str = dspy.InputField(desc="the user's latest message")
    history: list = dspy.InputField(desc="the turns before it")


class FindValues(dspy.Signature):
    """Find the values for this tool in the conversation. Ignore the parts that are meant for other tools."""

    message: str = dspy.InputField(desc="the user's latest message")
    history: list = dspy.InputField(desc="the turns before it")
    tool: str = dspy.InputField(desc="the tool to be called")
    calls: list = dspy.OutputField(desc="its calls, with their arguments")


class Respond(dspy.Signature):
    """Answer the user briefly, in plain text. Pass on every tool result, with its exact numbers, codes and dates.
    If a tool failed, say so; if it needs something, ask for it. Never invent a fact."""

    message: str = dspy.InputField(desc="the user's latest message")
    history: list = dspy.InputField(desc="the turns before it")
    results: dict = dspy.InputField(desc="what each tool returned")
    text: str = dspy.OutputField(desc="the answer")


class Verdict(str):
    """The value of a tool's field, such as "YES". Demos and optimizers see plain text, and the Selector the score."""

    score: float  # From 0 to 1, before calibration.
    basis: Basis

    @classmethod
    def of(cls, word: str, score: float, basis: Basis) -> Self:
        verdict = cls(word)
        verdict.score, verdict.basis = score, basis
        return verdict

    @property
    def is_yes(self) -> bool:
        return self in AFFIRMATIVE


class Calls(list[dict[str, Any]]):
    """The value of a `calls` field: the whole calls, as plain data. `written` also has those that lack a value."""

    def __init__(self, written: Sequence[Call | Incomplete] = ()) -> None:
        self.written = list(written)
        super().__init__(call._asdict() for call in self.written if isinstance(call, Call))


def selection_signature(task: Task, tools: Sequence[Tool], instructions: str) -> Any:
    """`SelectTools`, with an output field for each of these tools of the task, and those that its style adds."""
    style, names = task.style, field_names(task)
    fields: dict[str, Any] = {name: (field.annotation, field) for name, field in SelectTools.fields.items()}
    if style.gate:
        fields["notes"] = (str, dspy.InputField(desc="why some tool seems to be needed"))
    if style.thinking != "none":
        fields["thinking"] = (str, dspy.OutputField(desc="reasoning about the message"))
    for tool in tools:
        fields[names[tool.name]] = (verdict_type(style), dspy.OutputField(desc=tool.description))
    if style.reasons:
        fields["reasons"] = (dict, dspy.OutputField(desc="one sentence for each tool"))
    if style.writes_calls:
        fields["calls"] = (list, dspy.OutputField(desc="the calls, with their arguments"))
    # Labelled rows have this field, and an optimizer shows its proposer only the fields of the signature.
    fields["tools"] = (list, dspy.OutputField(desc="the names of the tools that are needed"))
    return dspy.make_signature(fields, instructions, SelectTools.__name__)


def verdict_type(style: Style) -> Any:
    """`Literal["YES", "NO"]`, or the values of another scale."""
    return Literal[SCALES[style.scale][::-1]]


def check_tool_fields(signature: Any, task: Task) -> None:
    """Refuses what a program cannot hold, since a save would lose it."""
    fields, verdict = signature.output_fields, verdict_type(task.style)
    for name in field_names(task).values():
        if name not in fields:
            fix = "To drop a tool, load the program with tools=."
            raise InputError(f"signature: the field {name!r} is missing. {fix}")
        if fields[name].annotation != verdict:
            fix = "For other verdicts, set the style's scale."
            raise InputError(f"signature: the field {name!r} must keep its type. {fix}")


def default_instructions(task: Task) -> str:
    count = "exactly one" if task.max_tools == 1 else "at least one"
    some = f"Decide which tools the latest message needs. It needs {count}."
    return task.instructions or (some if task.min_tools else SelectTools.instructions)


def field_names(task: Task) -> dict[str, str]:
    """Each tool's field, such as `use_order_status`, since a bare name may clash with DSPy's."""
    return _field_names(tuple(task.names))


@lru_cache(maxsize=256)
def _field_names(tools: tuple[str, ...]) -> dict[str, str]:
    """Similar names get a checksum."""
    slugs = {tool: re.sub(r"[^a-z0-9]+", "_", tool.lower()).strip("_")[:40] for tool in tools}
    uses = Counter(slugs.values())
    return {
        tool: f"use_{slug}" if slug and uses[slug] == 1 else f"use_{slug}_{zlib.crc32(tool.encode()):08x}"
        for tool, slug in slugs.items()
    }


def descriptions(signature: Any) -> dict[str, str | None]:
    """None for a field that has none, where DSPy puts its name in braces."""
    found = {name: field.json_schema_extra["desc"] for name, field in signature.fields.items()}
    return {name: None if text == f"${{{name}}}" else text for name, text in found.items()}


def edited_descriptions(signature: Any, task: Task) -> dict[str, str]:
    """By tool, where a field's description is not the task's."""
    now = descriptions(signature)
    told = {name: text for name, field in field_names(task).items() if (text := now.get(field)) is not None}
    return {name: text for name, text in told.items() if text != task.by_name[name].description}
