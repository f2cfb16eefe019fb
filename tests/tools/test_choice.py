from enum import Enum

import pytest

from nlt_dspy import InputError
from nlt_dspy.tools.choice import ToolChoice

A, B = ({"type": "function", "function": {"name": name}} for name in "ab")
GeminiMode = Enum("GeminiMode", {"AUTO": "AUTO"}, type=str)
FORMS = {
    ToolChoice("auto"): [None, False, "auto", {}, {"type": "auto"}, {"auto": {}}, {"mode": "VALIDATED"}],
    ToolChoice("none"): ["none", {"type": "none"}, {"mode": "NONE"}],
    ToolChoice("required"): [True, "required", "any", {"type": "any"}, {"any": {}}, {"mode": "ANY"}],
    ToolChoice("required", forced="a"): [
        "a",
        A,
        {"name": "a"},
        {"type": "function", "name": "a"},
        {"type": "tool", "name": "a"},
        {"type": "tool", "toolName": "a"},
        {"tool": {"name": "a"}},
    ],
    ToolChoice("required", forced="web_search"): [{"type": "web_search"}],
    ToolChoice("required", allowed=("a", "b")): [
        ["a", "b"],
        {"mode": "ANY", "allowedFunctionNames": ["a", "b"]},
        {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["a", "b"]}},
        {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["a", "b"]}},
    ],
    ToolChoice("auto", allowed=("a", "b")): [
        {"mode": GeminiMode.AUTO, "allowed_function_names": ["a", "b"]},
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [A, B]}},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": name} for name in "ab"]},
    ],
}


@pytest.mark.parametrize(("given", "meant"), [(given, meant) for meant in FORMS for given in FORMS[meant]], ids=str)
def test_each_form_is_read(given, meant):
    assert ToolChoice.of(given) == meant


@pytest.mark.parametrize("given", [7, {"tools": 1}, {"allowed_tools": []}, {"type": ["auto"]}], ids=str)
def test_what_is_in_no_form_is_refused(given):
    with pytest.raises(InputError, match="tool_choice"):
        ToolChoice.of(given)
