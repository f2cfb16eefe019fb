"""Matching the user's functions to a task's tools."""

from collections.abc import Sequence

from nlt_dspy.catalog.tool import NameIndex, Tool
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.program.task import Task


def bind_functions(task: Task, functions: Sequence[Tool]) -> dict[str, Tool]:
    """The task's tools by name, each with its function if it has one. `order_status` serves "Order status"."""
    tools, names = dict(task.by_name), NameIndex(task.names)
    for given in functions:
        if (name := names.get(given.name)) is None:
            raise InputError(f"tools: the program has no tool called {given.name!r}. {suggest(given.name, task.names)}")
        if given.function is None:
            raise InputError(f"tools: {given.name!r} has no function. Give functions, not definitions.")
        declared = task.by_name[name]
        parameters = declared.parameters if _can_take(given, declared) else given.parameters
        tools[name] = declared.but(function=given.function, parameters=parameters)
    return tools


def _can_take(function: Tool, declared: Tool) -> bool:
    """The task's schema is usually the richer one, but only serves if the function accepts all that it allows."""
    accepts = (
        function.parameters.get("additionalProperties") is True
        or declared.properties.keys() <= function.properties.keys()
    )
    return (
        accepts
        and set(function.required) <= set(declared.required)
        and bool(declared.properties or not function.properties)
    )
