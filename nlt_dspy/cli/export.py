"""nlt export"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from nlt_dspy.cli import options
from nlt_dspy.cli.output import show, tell
from nlt_dspy.errors import InputError
from nlt_dspy.outputs import Output

if TYPE_CHECKING:
    from nlt_dspy.tools.tool import Tool

Form = Literal["openai", "anthropic", "mcp"]


def export(
    program: options.Source,
    out: Annotated[Path, Option(help="The JSON file to write.")],
    form: Annotated[Form, Option("--as", case_sensitive=False, help="Whose form of tool to write.")] = "openai",
    force: options.Force = False,
) -> None:
    """Write a program's tools with their tuned descriptions, for use with any model.

    \b
    nlt export shop.json --out tools.json
    nlt export shop.json --out tools.json --as anthropic
    """
    from nlt_dspy.program.opening import open_program

    if out.resolve() == Path(program).resolve():
        raise InputError(f"{out} is the program itself. Choose another --out.")
    file = Output(out, "tools", force)
    file.check()
    opened = open_program(program)
    names, definitions, tuned = _allowed_names(opened.task.names, form), [], 0
    descriptions = opened.scored.by_name(opened.scored.descriptions)
    for tool in opened.task.tools:
        description = descriptions.get(tool.name, tool.description)
        tuned += description != tool.description
        definitions.append(_definition(tool, names[tool.name], description, form))
    document = {"tools": definitions} if form == "mcp" else definitions
    file.write(json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    if renamed := [f"{name} -> {new}" for name, new in names.items() if new != name]:
        tell(f"Renamed, since {form} allows fewer names: {', '.join(renamed)}.")
    show(f"Wrote {out}. Tools: {len(definitions)}. With a tuned description: {tuned}.")


def _allowed_names(names: list[str], form: Form) -> dict[str, str]:
    """A name that is allowed stays, so that the user's code still knows the calls."""
    refused, longest = (r"[^A-Za-z0-9_.-]", 128) if form == "mcp" else (r"[^A-Za-z0-9_-]", 64)
    allowed = {name: re.sub(refused, "_", name)[:longest] for name in names}
    taken = {name for name in names if allowed[name] == name}
    for name in (name for name in names if allowed[name] != name):
        plain, number = allowed[name], 1
        while allowed[name] in taken:
            number += 1
            allowed[name] = f"{plain[: longest - len(str(number)) - 1]}_{number}"
        taken.add(allowed[name])
    return allowed


def _definition(tool: "Tool", name: str, description: str, form: Form) -> dict[str, Any]:
    named = {"name": name} | ({"description": description} if description else {})
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    strict = {} if tool.strict is None else {"strict": tool.strict}
    if form == "openai":
        return {"type": "function", "function": named | {"parameters": schema} | strict}
    if form == "anthropic":
        return named | {"input_schema": schema} | strict
    return named | {"inputSchema": schema} | ({"annotations": {"readOnlyHint": True}} if tool.read_only else {})
