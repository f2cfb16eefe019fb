"""A request's `tool_choice`, in the form of any API or framework."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from nlt_dspy.errors import InputError
from nlt_dspy.tools.definitions import name_in

Mode = Literal["auto", "none", "required"]
_MODES: dict[str, Mode] = {
    "auto": "auto",
    "validated": "auto",  # Gemini's, as is the next.
    "mode_unspecified": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
    "true": "required",  # LangChain's.
}
_WRAPPERS = ("allowed_tools", "functionCallingConfig", "function_calling_config")
_LIST_KEYS = ("tools", "allowedFunctionNames", "allowed_function_names")


class ToolChoice(NamedTuple):
    mode: Mode = "auto"
    forced: str = ""  # The one tool that must be called. It may be a provider's own, such as web_search.
    allowed: tuple[str, ...] = ()  # Empty if all are.

    @classmethod
    def of(cls, given: Any) -> Self:
        """From a word, a tool's name, a list of which one must be called, or an API's object."""
        word, name, listed = given, "", []
        if isinstance(given, list):
            word, listed = bool(given), given
        elif isinstance(given, Mapping) and isinstance(fields := _unwrapped(given), Mapping):
            word = fields.get("mode") or fields.get("type") or next(iter(fields), "")  # Bedrock's is the only key.
            name = name_in(fields) or str(fields.get("toolName") or "")
            listed = next(filter(None, map(fields.get, _LIST_KEYS)), [])
        if not isinstance(word, str | bool | None) or not isinstance(listed, list):
            raise InputError("tool_choice: should name a tool, or be one of auto, none, required.")
        allowed = tuple(filter(None, map(name_in, listed)))
        if mode := _MODES.get(str(getattr(word, "value", word) or "auto").lower()):  # An SDK's may be an enum.
            return cls(mode, "", allowed)
        return cls("required", "" if allowed else name or str(word), allowed)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.forced,) if self.forced else self.allowed

    @property
    def requires_a_call(self) -> bool:
        return self.mode == "required"


def _unwrapped(given: Mapping[str, Any]) -> Any:
    return next((given[key] for key in _WRAPPERS if key in given), given)


FREE_CHOICE = ToolChoice()
