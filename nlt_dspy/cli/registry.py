"""nlt registry push, and pull"""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from nlt_dspy.cli import options
from nlt_dspy.cli.destinations import save_program, slug
from nlt_dspy.cli.output import show
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import read_bytes
from nlt_dspy.outputs import Output

app = typer.Typer(help="Keep programs in MLflow's model registry.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def push(
    program: options.Source,
    name: Annotated[str | None, Option(help="The model's name. By default the file's.")] = None,
    alias: Annotated[str, Option(help="The alias that is moved to this version.")] = "champion",
) -> None:
    """Register a program as a new version.

    \b
    nlt registry push shop.json --name shop --alias champion
    """
    require("lab")
    from nlt_dspy.lab.tracking import registry
    from nlt_dspy.program.opening import open_program

    name = name or slug(Path(program).resolve().stem)
    if not re.fullmatch(r"[^/:@%]+", name) or not re.fullmatch(r"(?!v\d+$|latest$)[\w-]+", alias, re.ASCII | re.I):
        raise InputError(f"{name}@{alias}: use letters, digits, - and _, and an alias other than 'latest' or 'v1'.")
    show(f"Pushed version {registry.push(open_program(program), name, alias)}: models:/{name}@{alias}")


@app.command()
def pull(
    model: Annotated[str, Argument(help="NAME@ALIAS, NAME/VERSION or m-ID. A bare NAME means NAME@champion.")],
    out: Annotated[Path | None, Option(help="The JSON file to write. By default NAME.json here.")] = None,
    force: options.Force = False,
) -> None:
    """Get a program back as plain JSON.

    \b
    nlt registry pull shop@champion --out shop.json
    """
    require("lab")
    from nlt_dspy.program.opening import LOGGED_MODEL, open_program

    model = model.removeprefix("models:/")
    name = re.split("[@/]", model)[0]
    out = out or Path(f"{name}.json")
    is_bare = name == model and not LOGGED_MODEL.fullmatch(model)
    program = open_program(f"models:/{model}@champion" if is_bare else f"models:/{model}")
    # A program that was compiled here may never have been pushed, so only an earlier pull, or a copy, is replaced.
    is_copy = out.is_file() and read_bytes(out) == program.to_text().encode()
    file = Output(out, "pulled program", force)
    file.check(may_replace=is_copy)
    save_program(program, file)
    show(f"Wrote {out}")
