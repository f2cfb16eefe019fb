"""The task: what a user writes in task.yaml."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from nlt_dspy.errors import InputError
from nlt_dspy.settings import Frozen, Texts
from nlt_dspy.tools.listing import Listing
from nlt_dspy.tools.sources import read_tools, tools_from
from nlt_dspy.tools.tool import Share, Tool, aliases_of, check_catalog, match_names

Scale = Literal["yes_no", "yes_maybe_no", "three_level", "five_point"]
# Each scale's verdicts, from no to yes.
SCALES = {
    "yes_no": ("NO", "YES"),
    "yes_maybe_no": ("NO", "MAYBE", "YES"),
    "three_level": ("LOW", "MEDIUM", "HIGH"),
    "five_point": ("1", "2", "3", "4", "5"),
}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Temperature = Annotated[float, Field(ge=0, le=2)]
DEFAULT_EMBEDDER = "built-in"  # The encoder that the package ships.
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_SHORTLIST = 12
_FITS_A_PROMPT = 20  # A catalog of up to so many tools gets no shortlist.


class Style(Frozen):
    """How tools are shown to the model, and how it answers."""

    kind: Literal["grid", "ask", "names", "decide", "action", "json", "native"] = "grid"
    scale: Scale = "yes_no"
    thinking: Literal["none", "brief", "steps"] = "none"
    reasons: bool = False
    listing: Listing = "lean"
    marker: str | None = "Assessment complete."
    gate: bool = False
    generate: bool = False

    @model_validator(mode="before")
    @classmethod
    def _kind_alone(cls, data: Any) -> Any:
        return {"kind": data.strip().lower()} if isinstance(data, str) else data

    @field_validator("marker", mode="before")
    @classmethod
    def _no_marker(cls, marker: Any) -> Any:
        return None if str(marker).strip().lower() in ("", "none", "false") else marker

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind != "grid" and (self.scale != "yes_no" or self.reasons):
            raise ValueError(f"scale and reasons belong to the grid, not to {self.kind!r}. Remove them.")
        if self.kind == "ask" and self.thinking != "none":
            raise ValueError("the ask style answers in one word, so it has no thinking. Remove it, or use the grid.")
        if self.kind == "decide" and (self.thinking != "none" or self.gate):
            raise ValueError("a decision model writes no text, so the decide style has no thinking or gate. Remove it.")
        return self

    @property
    def writes_calls(self) -> bool:
        """Whether the reply holds arguments as well as tools."""
        return self.kind in ("action", "json", "native")


class ScreenSettings(Frozen):
    use: Literal["auto", "on", "off"] = "auto"
    embedder: str = DEFAULT_EMBEDDER
    shortlist: int | None = Field(default=None, ge=1)
    max_loss: Share = 0.01
    fallback: bool = False

    @model_validator(mode="before")
    @classmethod
    def _use_alone(cls, data: Any) -> Any:
        if isinstance(data, bool):
            return {"use": "on" if data else "off"}
        return {"use": data.strip().lower()} if isinstance(data, str) else data


class Demand(Frozen):
    """A tool's `min_recall` or `min_precision`, or the task's `max_false_calls`."""

    key: Literal["min_recall", "min_precision", "max_false_calls"]
    wanted: float
    tool: str | None = None

    @property
    def subject(self) -> str:
        return self.tool or "Messages that need no tool"

    @property
    def setting(self) -> str:
        return f"{self.key} {self.wanted:g}"


class Task(Frozen):
    name: str = Field(min_length=1)
    context: str = ""
    instructions: str | None = None
    model: str | None = None
    # The model is on a server whose address is not saved, and must not be sought at its provider's.
    needs_api_base: bool = Field(default=False, exclude_if=lambda needed: not needed)
    temperature: Temperature | None = None
    deadline: PositiveFloat | None = None  # Seconds for one selection, with its retries.
    reply_tokens: PositiveInt | None = None
    reasoning_effort: Effort | None = None
    style: Style = Style()
    screen: ScreenSettings = ScreenSettings()
    max_tools: int | None = Field(default=None, ge=1)
    min_tools: int = Field(default=0, ge=0, le=1)
    max_false_calls: float | None = Field(default=None, gt=0, le=1)
    narrow_recall: float = Field(default=0.98, gt=0, lt=1)
    tools: tuple[Tool, ...]
    retired: Texts = ()  # Names of removed tools, which old rows may still hold.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_tools and self.max_false_calls:
            raise ValueError("min_tools gives every message a tool, so max_false_calls cannot hold. Keep one.")
        if in_use := {name for tool in self.tools for name in tool.all_names}.intersection(self.retired):
            raise ValueError(f"retired: {min(in_use)!r} still names a tool. Remove the tool, or take it off this list.")
        return self

    @field_validator("tools")
    @classmethod
    def _distinct(cls, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        check_catalog(tools)
        return tools

    @cached_property
    def names(self) -> list[str]:
        return [tool.name for tool in self.tools]

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The present name for each former one."""
        return aliases_of(self.tools)

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """The tool that each of these names means, for those that mean one. No tool is used twice."""
        return match_names(names, self.names, self.aliases)

    def with_descriptions(self, texts: Mapping[str, str]) -> Self:
        if not texts:
            return self
        tools = (tool.but(description=texts[tool.name]) if tool.name in texts else tool for tool in self.tools)
        return self.but(tools=tuple(tools))

    @cached_property
    def demands(self) -> list[Demand]:
        demands = []
        for tool in self.tools:
            if tool.min_recall:
                demands.append(Demand(key="min_recall", wanted=tool.min_recall, tool=tool.name))
            if tool.min_precision:
                demands.append(Demand(key="min_precision", wanted=tool.min_precision, tool=tool.name))
        if self.max_false_calls:
            demands.append(Demand(key="max_false_calls", wanted=self.max_false_calls))
        return demands

    @property
    def lm_options(self) -> dict[str, Any]:
        """As DSPy spells them."""
        return {
            "temperature": self.temperature,
            "max_tokens": self.reply_tokens,
            "reasoning_effort": self.reasoning_effort,
            "timeout": self.deadline,
        }

    @property
    def shortlist(self) -> int | None:
        """How many tools the LM sees once there is a screen; None for all of them."""
        size = self.screen.shortlist or (_SHORTLIST if len(self.tools) > _FITS_A_PROMPT else None)
        return size if size and size < len(self.tools) else None


def parse_task(data: Any, path: Path) -> Task:
    if not isinstance(data, dict):
        raise InputError(f"{path}: a task is a set of keys, with at least `name` and `tools`.")
    key = next((key for key in data if str(key).lower() == "tools"), None)
    if isinstance(tools := data.get(key), str) and tools.lower().endswith(".py"):
        raise InputError(f"{path}: tools: opening a task never runs code. Convert it with: nlt init DIR --from {tools}")
    if tools is not None:
        data = data | {key: read_tools(path.parent / tools) if isinstance(tools, str) else tools_from(tools, str(path))}
    return Task.parse(data, str(path))
