"""One reader for tools, whatever form they come in."""

import runpy
from collections.abc import Iterable, Mapping
from inspect import isfunction
from os import PathLike
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.catalog.functions import from_object
from nlt_dspy.catalog.tool import Tool
from nlt_dspy.errors import InputError
from nlt_dspy.files import read_bytes, read_json, read_yaml

_SCHEMA_KEYS = ("input_schema", "inputSchema")
_PROVIDER_KEYS = ("type", "cache_control", "annotations", "title", *_SCHEMA_KEYS)


def read_tools(source: Any) -> list[Tool]:
    """Tools from a JSON, YAML or Python file, a list, or a mapping of name to description or function.

    A list may mix OpenAI, Anthropic and MCP definitions, functions, `dspy.Tool`s and LangChain tools.
    """
    if not isinstance(source, str | PathLike):
        return tools_from(source, "tools")
    path = Path(source)
    reader = {".py": _from_module, ".yaml": read_yaml, ".yml": read_yaml}.get(path.suffix.lower(), read_json)
    return tools_from(reader(path), str(path))


def tools_from(source: Any, where: str) -> list[Tool]:
    for wrapper in ("result", "tools", "functions"):
        if isinstance(source, Mapping) and isinstance(source.get(wrapper), list | dict):
            source = source[wrapper]
    if isinstance(source, Mapping):
        source = [_named(str(name), item, where) for name, item in source.items()]
    if isinstance(source, str) or not isinstance(source, Iterable) or hasattr(source, "name"):
        raise InputError(f"{where}: expected a list of tools, each with a name and a description.")
    items = list(source)
    limits.at_most(len(items), limits.TOOLS, f"{where}: number of tools", "Split the catalog.")
    return [_one(item, f"{where}, tool {number}") for number, item in enumerate(items, 1)]


def _named(name: str, item: Any, where: str) -> Any:
    if item is None or isinstance(item, str):
        return {"name": name, "description": item}
    if isinstance(item, Mapping):
        return {"name": name, **item}
    return Tool.parse(dict(_one(item, f"{where}, {name!r}")) | {"name": name}, where)


def _one(item: Any, where: str) -> Tool:
    if isinstance(item, Tool):
        return item
    if isinstance(item, str | int):
        return Tool.parse({"name": item}, where)
    if isinstance(item, Mapping):
        return Tool.parse(_from_json(item), where)
    if callable(item) or hasattr(item, "ainvoke"):
        return from_object(item)
    raise InputError(f"{where}: {item!r:.60} is no tool. Give a name and a description, or a function.")


def _from_json(item: Mapping[str, Any]) -> dict[str, Any]:
    for kind in ("function", "custom"):
        if isinstance(item.get(kind), Mapping):
            item = {"type": "function", **item[kind]}
    if not any(key in item for key in _PROVIDER_KEYS):
        return dict(item)
    # Providers add keys of their own all the time, so only our own form is checked for typos.
    schema = next(({"parameters": item[key]} for key in _SCHEMA_KEYS if key in item), {})
    return {key: value for key, value in item.items() if key in Tool.model_fields} | schema


def _from_module(path: Path) -> Any:
    """The file's TOOLS if it has that, else the public functions and tool objects that it defines."""
    read_bytes(path)
    try:
        names = runpy.run_path(str(path), run_name="nlt_tools")
    except Exception as error:
        raise InputError(f"{path}: running it raised {type(error).__name__}: {error}. Correct the file.") from error
    if "TOOLS" in names:
        return names["TOOLS"]
    public = [value for name, value in names.items() if not name.startswith("_") and not isinstance(value, type)]
    return [v for v in public if (isfunction(v) and v.__module__ == "nlt_tools") or hasattr(v, "args")]
