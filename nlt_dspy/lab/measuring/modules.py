"""Finding the Selector in a module, and running a user's own module as if it were one."""

import inspect
from contextlib import suppress
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from nlt_dspy.agent.agent import Agent
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Program
from nlt_dspy.selection import Selection
from nlt_dspy.selector import Selector
from nlt_dspy.tools.tool import NameIndex


def selector_of(module: Any) -> Selector:
    found = dict(module.named_sub_modules(Selector)) if isinstance(module, dspy.Module) else {}
    if not found:
        raise InputError(f"{module!r:.60} is no Selector or Agent, and holds none. Open one with nlt_dspy.load(PATH).")
    if len(found) > 1:
        raise InputError(f"This module holds several selectors: {', '.join(found)}. Give each one on its own.")
    return next(iter(found.values()))


def program_of(module: dspy.Module) -> Program:
    return module.program if isinstance(module, Agent) else selector_of(module).program


def own_module(module: dspy.Module) -> dspy.Module | None:
    """The module whose `forward` is the user's and picks the tools, if there is one."""
    picking = selector_of(module) if isinstance(module, Agent) else module
    if not hasattr(type(picking), "forward"):
        raise InputError(f"{type(picking).__name__} has no `forward`. Give it one that takes the message.")
    return None if type(picking).forward is Selector.forward else picking


def select_with(module: dspy.Module, message: str, history: Any) -> Selection:
    """The module's `tools`, with the scores and usage of the selections that it made."""
    name, recorder, call = type(module).__name__, _Selections(), _arguments(module, message, history)
    with dspy.context(callbacks=[*dspy.settings.callbacks, recorder]):
        prediction = module(*call.args[1:], **call.kwargs)
    returned = prediction.get("tools") if isinstance(prediction, dict) else getattr(prediction, "tools", None)
    if returned is None:
        raise InputError(f"{name}.forward returned no `tools`. Return dspy.Prediction(tools=[...]).")
    names = selector_of(module).task.names
    index, chosen = NameIndex(names), set()
    for tool in [returned] if isinstance(returned, str) else returned:
        if (known := index.get(label := str(getattr(tool, "name", tool)))) is None:
            raise InputError(f"{name}.forward returned {label!r}, which is no tool. {suggest(label, names)}")
        chosen.add(known)
    usage, scores = Usage(), {tool: float(tool in chosen) for tool in names}
    for selection in recorder.found:
        usage.add(selection.usage)
    unasked = {"scores": scores, "thinking": "", "reasons": {}, "source": "screen", "basis": None, "calls": None}
    last = dict(recorder.found[-1]) if recorder.found else unasked
    return Selection(**last | {"tools": [tool for tool in names if tool in chosen], "usage": usage})


def _arguments(module: dspy.Module, message: str, history: Any) -> inspect.BoundArguments:
    """For `forward`, with `self`. The message goes by name if it can, and else first."""
    name, signature = type(module).__name__, inspect.signature(type(module).forward)
    takes_any = any(given.kind is given.VAR_KEYWORD for given in signature.parameters.values())
    rest = {"history": history} if takes_any or "history" in signature.parameters else {}
    if history and not rest:
        raise InputError(f"A row has a history, and {name}.forward takes none. Give it the parameter `history`.")
    with suppress(TypeError):
        return signature.bind(module, message=message, **rest)
    try:
        return signature.bind(module, message, **rest)
    except TypeError as error:
        raise InputError(f"{name}.forward must take the message alone, with defaults for the rest: {error}.") from None


class _Selections(BaseCallback):
    def __init__(self) -> None:
        self.found: list[Selection] = []

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        # A parent that passes a selection on gives the same one again.
        if isinstance(outputs, Selection) and all(outputs.usage is not known.usage for known in self.found):
            self.found.append(outputs)
