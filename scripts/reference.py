"""Writes docs/reference.md from the code: `python -m scripts.reference`."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from textwrap import wrap
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.cli.main import app
from nlt_dspy.program.task import Task

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
METHODS = {
    "Selector": ("forward", "messages", "narrow", "search", "save"),
    "Agent": ("forward", "stream"),
    "Responder": ("forward",),
    "Run": ("save",),
}
RESULTS = ("Selection", "Answer", "Call")  # Their fields say more than their constructors.
LAYOUT = """\
# Reference

<!-- `python -m scripts.reference` writes this page from the code. -->

[Commands](#commands) · [The task file](#the-task-file) · [Python](#python)

## Commands

{commands}

### Shared flags

{shared}

## The task file

Each key is shown with its default, and its type or choices. [Tasks](tasks.md#the-task-file) says what they mean.

```yaml
{task}
```

## Python

```python
import nlt_dspy as nlt
from nlt_dspy import lab

selector = nlt.load("shop.json")
selection = selector("Where is my parcel?")
print(selection.tools)  # ['Order status']
print(selection.source)  # screen
print(selection.scores["Order status"] >= selector.thresholds["Order status"])  # True
print(selector.search("promo codes", top=1)[0].name)  # Discounts

rows = [
    {{"message": "Please cancel order 41", "tools": ["Cancel order"]}},
    {{"message": "Thanks, goodbye", "tools": []}},
]
run = lab.evaluate(selector, rows, track=False, progress=False)
print(run.exact_match, run.per_tool["Cancel order"]["recall"])  # 1.0 1.0
```

These are all the public names. Call a module itself, as above, to run its `forward`. `acall` is the async form.

```py
{python}
```
"""


def commands(group: Any = None, prefix: str = "nlt") -> Iterator[tuple[str, Any]]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def flag_line(flag: Any) -> str:
    names = "/".join(f"`{name}`" for name in [*flag.opts, *flag.secondary_opts])
    has_default = not flag.is_flag and flag.default
    return f"- {names}: {flag.help}" + (f" Default: {flag.default}." if has_default else "")


def flags_of(command: Any) -> dict[str, str]:
    """The line for each flag."""
    return {item.opts[0]: flag_line(item) for item in command.params if item.param_type_name == "option"}


def command_section(name: str, command: Any, shared: list[str]) -> str:
    summary, _, examples = inspect.cleandoc(command.help).partition("\b")
    arguments = [item for item in command.params if item.param_type_name == "argument" and not item.hidden]
    usage = " ".join([name, *(item.name.upper() if item.required else f"[{item.name.upper()}]" for item in arguments)])
    flags = flags_of(command)
    also = ", ".join(f"`{flag}`" for flag, line in flags.items() if line in shared)
    parts = [
        f"### {usage}",
        " ".join(summary.split()),
        f"```sh\n{examples.strip()}\n```" if examples else "",
        "\n".join(line for line in flags.values() if line not in shared),
        f"[Shared](#shared-flags): {also}." if also else "",
    ]
    return "\n\n".join(filter(None, parts))


def kind_of(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    return ", ".join(schema["enum"]) if "enum" in schema else {"array": "list"}.get(schema["type"], schema["type"])


def task_lines(schema: dict[str, Any], definitions: dict[str, Any]) -> Iterator[str]:
    for key, field in schema["properties"].items():
        if reference := field.get("items", field).get("$ref"):
            first, *rest = task_lines(definitions[reference.rpartition("/")[2]], definitions)
            indent = "    " if "items" in field else "  "
            yield from (f"{key}:", ("  - " if "items" in field else indent) + first)
            yield from (indent + line for line in rest)
        elif key in schema.get("required", ()):
            yield f"{key}:  # required"
        elif field.get("default") is None:
            yield f"{key}: null  # {kind_of(field)}"
        else:
            yield f"{key}: {json.dumps(field['default'])}" + (f"  # {kind_of(field)}" if "enum" in field else "")


class WithoutFunctions(GenerateJsonSchema):
    """A tool's `function` is no key of a file."""

    def callable_schema(self, schema: Any) -> Any:
        raise PydanticOmit


def task_file() -> str:
    schema = Task.model_json_schema(schema_generator=WithoutFunctions)
    return "\n".join(task_lines(schema, schema["$defs"]))


def call_form(name: str, target: Any) -> str:
    function = target.__init__ if inspect.isclass(target) else target
    given = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    signature = inspect.Signature([item.replace(annotation=item.empty) for item in given])
    return "\n    ".join(wrap(f"{name}{signature}", 110))


def described(line: str, target: Any) -> str:
    """Under the first paragraph of its own docstring."""
    summary = " ".join((target.__doc__ or "").split("\n\n")[0].split())
    is_ours = summary and not summary.startswith(f"{target.__name__}(")  # A NamedTuple makes up a docstring.
    return "\n".join([*(f"# {part}" for part in wrap(summary, 110) if is_ours), line])


def python_entries() -> Iterator[str]:
    for prefix, module in (("nlt", nlt), ("lab", lab)):
        targets = {name: getattr(module, name) for name in module.__all__}
        errors = {name: kind for name, kind in targets.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
        for name, target in targets.items():
            if name in errors:
                continue
            if name in RESULTS:
                fields = ", ".join(inspect.get_annotations(target))
                yield described("\n    # ".join(wrap(f"{prefix}.{name}  # Has {fields}.", 110)), target)
            elif inspect.isclass(target) and issubclass(target, BaseModel):
                yield described(f"{prefix}.{name}", target)
            else:
                yield described(call_form(f"{prefix}.{name}", target), target)
            for method in METHODS.get(name, ()):
                yield described(call_form(f"{name.lower()}.{method}", getattr(target, method)), getattr(target, method))
        for name, kind in errors.items():
            yield described(f"class {name}({kind.__bases__[0].__name__}): ...", kind)


def page() -> str:
    counts = Counter(line for _, command in commands() for line in flags_of(command).values())
    shared = sorted(line for line, count in counts.items() if count > 1)
    return LAYOUT.format(
        commands="\n\n".join(command_section(name, command, shared) for name, command in commands()),
        shared="\n".join(shared),
        task=task_file(),
        python="\n\n".join(python_entries()),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
