"""One reader for tools, whatever form they come in."""

import inspect
import runpy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import isfunction
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo

from nlt_dspy import limits
from nlt_dspy.errors import InputError, ToolError
from nlt_dspy.files import read_bytes, read_json, read_yaml
from nlt_dspy.tools.definitions import SCHEMA_KEYS, schema_in, ungrouped, unwrapped
from nlt_dspy.tools.openapi import is_openapi, openapi_tools
from nlt_dspy.tools.tool import Call, Tool

WRAPPERS = ("result", "tools", "functions")  # Keys that a list of tools may stand under.
_PROVIDER_KEYS = ("type", "cache_control", "annotations", "title", *SCHEMA_KEYS[1:])


class NoToolsError(InputError):
    def __init__(self, where: str, cause: str = "") -> None:
        super().__init__(
            f"{where}: no tools were found{cause}. Give a list of tools, each with a name and a description."
        )


def read_tools(source: Any) -> list[Tool]:
    """Tools from a JSON, YAML or Python file, a list, or a mapping of name to description or function.

    A file or mapping may be an OpenAPI document. A list may mix OpenAI, Anthropic and MCP definitions, functions,
    `dspy.Tool`s and LangChain tools.
    """
    return read_tools_and_approve(source)[0]


def read_tools_and_approve(source: Any) -> tuple[list[Tool], Any]:
    """The tools, and the function that approves calls if the source is a Python file that has one."""
    if not isinstance(source, str | PathLike):
        return tools_from(source, "tools"), None
    path = Path(source)
    if path.suffix.lower() == ".py":
        return _from_module(path)
    reader = read_yaml if path.suffix.lower() in (".yaml", ".yml") else read_json
    return tools_from(reader(path), str(path)), None


def tools_from(source: Any, where: str) -> list[Tool]:
    if is_openapi(source):
        return openapi_tools(source, where)
    for wrapper in WRAPPERS:
        if isinstance(source, Mapping) and isinstance(source.get(wrapper), list | dict):
            source = source[wrapper]
    if isinstance(source, Mapping):
        source = [_named(str(name), item, where) for name, item in source.items()]
    if isinstance(source, str) or not isinstance(source, Iterable) or hasattr(source, "name"):
        raise NoToolsError(where)
    items = ungrouped(source)
    limits.at_most(len(items), limits.TOOLS, f"{where}: number of tools", "Split the catalog.")
    return [_one(item, f"{where}, tool {number}") for number, item in enumerate(items, 1)]


def _named(name: str, item: Any, where: str) -> Any:
    if item is None or isinstance(item, str):
        return {"name": name, "description": item}
    if isinstance(item, Mapping):
        return {"name": name, **item}
    if isinstance(item, bool | int | float | list):
        raise NoToolsError(where, f", as {name!r} holds {item!r:.40}")
    return Tool.parse(dict(_one(item, f"{where}, {name!r}")) | {"name": name}, where)


def _one(item: Any, where: str) -> Tool:
    if isinstance(item, Tool):
        return item
    if isinstance(item, str | int):
        return Tool.parse({"name": item}, where)
    if isinstance(item, Mapping):
        return Tool.parse(_from_json(item), where)
    if _is_a(item, "langchain_core", "BaseTool"):
        return _from_langchain(item)
    if callable(item):
        return _from_dspy(item) if _is_a(item, "dspy", "Tool") else _from_function(item)
    raise InputError(f"{where}: {item!r:.60} is no tool. Give a name and a description, or a function.")


def _from_json(item: Mapping[str, Any]) -> dict[str, Any]:
    fields = unwrapped(item)
    if fields is item and not any(key in item for key in _PROVIDER_KEYS):
        return dict(item)
    # Providers add keys of their own all the time, so only our own form is checked for typos.
    known = {key: value for key, value in fields.items() if key in Tool.model_fields}
    hints = fields.get("annotations")
    if isinstance(hints, Mapping) and hints.get("readOnlyHint") is True:
        known.setdefault("read_only", True)
    return known | {"parameters": schema_in(fields) or {}}


def _from_module(path: Path) -> tuple[list[Tool], Any]:
    """The file's TOOLS if it has that, else the public functions and tool objects that it defines."""
    read_bytes(path)
    try:
        names = runpy.run_path(str(path), run_name="nlt_tools")
    except Exception as error:
        raise InputError(f"{path}: running it raised {type(error).__name__}: {error}. Correct the file.") from error
    approve = names.pop("approve") if _takes_a_call(names.get("approve")) else None
    public = [value for name, value in names.items() if not name.startswith("_") and not isinstance(value, type)]
    defined = [v for v in public if (isfunction(v) and v.__module__ == "nlt_tools") or hasattr(v, "args")]
    tools = tools_from(names.get("TOOLS", [value for value in defined if value is not approve]), str(path))
    if callable(names.get("approve")) and not any("approve" in tool.name.casefold() for tool in tools):
        raise InputError(
            f"{path}: `approve` is not among the tools, nor is it `approve(call)`. Write that, or rename it."
        )
    return tools, approve


def _takes_a_call(function: Any) -> bool:
    """A tool too may be called `approve`."""
    parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
    return any(first.name == "call" or first.annotation in (Call, "Call", "nlt.Call") for first in parameters[:1])


def _is_a(source: Any, package: str, name: str) -> bool:
    # By name, so that a library that the user does not use is never imported.
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(source).__mro__)


def _from_function(function: Callable[..., Any]) -> Tool:
    import docstring_parser

    origin = function.func if isinstance(function, partial) else function
    name = getattr(origin, "__name__", type(origin).__name__)
    doc = docstring_parser.parse(inspect.getdoc(origin) or "")
    try:
        model = _parameter_model(function, origin, {item.arg_name: item.description for item in doc.params})
        schema = model.model_json_schema()
    except (NameError, TypeError, ValueError, PydanticUserError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"{name}: its parameters have no JSON Schema ({problem}). Use plain types.") from None
    schema.pop("title")
    for parameter in schema["properties"].values():
        parameter.pop("title", None)
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values()):
        schema["additionalProperties"] = True
    fields = {"name": name, "description": (doc.description or "").strip(), "parameters": schema}
    return Tool.parse(fields | {"function": _typed(function, model)}, name)


def _parameter_model(function: Any, origin: Any, about: dict[str, str | None]) -> type[BaseModel]:
    hints = get_type_hints(origin if inspect.isroutine(origin) else origin.__call__, include_extras=True)
    bound = getattr(function, "keywords", {})
    fields: dict[str, Any] = {}
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in bound:
            default = ... if parameter.default is parameter.empty else parameter.default
            # Aliases let a parameter be called `schema` or `model_config`.
            described: dict[str, Any] = {"description": about[name]} if about.get(name) else {}
            field = default if isinstance(default, FieldInfo) else Field(default)
            fields[f"field_{index}"] = Annotated[hints.get(name, Any), field, Field(alias=name, **described)]
    return create_model("Arguments", **fields)


def _typed(function: Callable[..., Any], model: type[BaseModel]) -> Callable[..., Any]:
    """Turns JSON values into the annotated types (dates, enums, models) before the call."""
    parameters = inspect.signature(function).parameters

    def call(**arguments: Any) -> Any:
        try:
            values = model.model_validate(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            raise ToolError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
        for key, field in model.model_fields.items():
            # A function's own default is left to it, unless that default is a pydantic Field.
            if key in values.model_fields_set or isinstance(parameters[str(field.alias)].default, FieldInfo):
                arguments[str(field.alias)] = getattr(values, key)
        placed = [arguments.pop(name, p.default) for name, p in parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return function(*placed, **arguments)

    async def awaited(**arguments: Any) -> Any:
        return await call(**arguments)

    return awaited if inspect.iscoroutinefunction(function) else call


def _from_dspy(tool: Any) -> Tool:
    parameters = tool.as_function_tool().parameters
    function = tool.acall if inspect.iscoroutinefunction(tool.func) else tool
    fields = {"name": tool.name, "description": (tool.desc or "").strip(), "parameters": parameters}
    return Tool.parse(fields | {"function": function}, str(tool.name))


def _from_langchain(tool: Any) -> Tool:
    schema = tool.tool_call_schema if tool.args_schema else None
    if schema is None:
        schema = {"type": "object", "properties": tool.args, "required": list(tool.args)}
    elif not isinstance(schema, dict):
        schema = schema.model_json_schema()

    async def function(**arguments: Any) -> Any:
        try:
            return await tool.ainvoke(arguments)
        except Exception as error:
            if _is_a(error, "langchain_core", "ToolException"):  # LangChain's text for the model.
                raise ToolError(str(error)) from error
            raise

    fields = {"name": tool.name, "description": tool.description, "parameters": schema, "function": function}
    return Tool.parse(fields, tool.name)
