"""The entry point: the verbs, and errors as one line and an exit code."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from nlt_dspy.cli import options, registry
from nlt_dspy.cli.ask import ask
from nlt_dspy.cli.compile import compile
from nlt_dspy.cli.eval import eval, report
from nlt_dspy.cli.export import export
from nlt_dspy.cli.init import init
from nlt_dspy.cli.mcp import mcp
from nlt_dspy.cli.output import tell
from nlt_dspy.cli.review import review
from nlt_dspy.cli.select import select
from nlt_dspy.cli.serve import serve
from nlt_dspy.cli.sweep import sweep
from nlt_dspy.cli.sync import sync
from nlt_dspy.cli.teach import teach
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.telemetry import NO_TELEMETRY

_LIBRARY_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "1",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _verb in (init, sync, teach, review, select, ask, compile, eval, sweep, report, export, serve, mcp):
    app.command()(options.with_groups(_verb))
app.add_typer(registry.app, name="registry")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("nlt-dspy"))
        raise typer.Exit


@app.callback()
def _nlt(_: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False) -> None:
    """Natural Language Tools: compile a program that picks the tools a message needs.

    \b
    nlt init shop --sample shop
    nlt compile shop
    nlt select shop.json "Where is my parcel?"
    """


def _warn(message: Any, *_: Any, **__: Any) -> None:
    tell(f"Warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # With the usual 700, the collector takes a twentieth of the time of the imports.
    atexit.register(gc.freeze)  # Or Python collects every library's objects on the way out, for a quarter of a second.
    for name, value in (NO_TELEMETRY | _LIBRARY_DEFAULTS).items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would fill a log.
    logging.getLogger("huggingface_hub").addFilter(lambda record: record.levelno > logging.WARNING)
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)  # Cut-off replies are counted and reported.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # On Windows a pipe cannot carry every character.
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        try:
            app(arguments, prog_name="nlt")
        except NltError as error:
            tell(f"Error: {error}")
            for call in error.calls:
                tell(f"  Already run: {call.name} -> {call.status}: {call.result}")
            sys.exit(2 if isinstance(error, InputError) else 1)
        except OSError as error:  # Such as a message given in place of a path, and too long for one.
            tell(f"Error: {error!s:.200}")
            sys.exit(2 if error.filename else 1)
