"""Opening a program: a task folder, a task file, a compiled file, or a version in MLflow's registry."""

import re
import shlex
import sqlite3
import tempfile
import urllib.request
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from nlt_dspy import limits
from nlt_dspy.errors import InputError, NltError, without_passwords
from nlt_dspy.extras import require
from nlt_dspy.files import make_folder, read_json, read_yaml, write_text
from nlt_dspy.program.migrate import migrated
from nlt_dspy.program.program import FORMAT, Program
from nlt_dspy.program.task import parse_task
from nlt_dspy.settings import digest

PROGRAM_FILE = "program.json"
LOGGED_MODEL = re.compile("m-[0-9a-f]{32}")  # The id of a model that a compile logged.
_PROGRAM = "a task or a compiled program"
_KINDS = {
    "task": _PROGRAM,
    "tools": _PROGRAM,
    "outcomes": "a run",
    "trials": "a sweep's index",
    "tasks": "a sweep file",
}
_TASK_FILES = ("task.yaml", "task.yml", "task.json", PROGRAM_FILE)


def open_program(source: str | Path) -> Program:
    if str(source).startswith("models:/"):
        return _from_registry(str(source))
    path = task_file(Path(source))
    if path.suffix.lower() in (".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".html", ".py", ".pkl"):
        raise InputError(
            f"{path}: a {path.suffix} file is not {_PROGRAM}. To make a task, use: nlt init DIR --from FILE"
        )
    data = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    if (kind := _kind_of(data)) not in (None, _PROGRAM):
        raise InputError(f"{path}: this is {kind}, not {_PROGRAM}. Name a task folder, or the file that compile saved.")
    program = parse_program(data, str(path)) if is_compiled(data) else Program(task=parse_task(data, path))
    beside = path.parent / program.task.screen.embedder
    return program.with_embedder(str(beside.resolve())) if beside.is_dir() else program


def is_compiled(data: Any) -> bool:
    """Whether a file's content is a program, and not a task."""
    return isinstance(data, dict) and ("format" in data or "task" in data)


def _kind_of(data: Any) -> str | None:
    keys = data.keys() if isinstance(data, dict) else ()
    return next((kind for key, kind in _KINDS.items() if key in keys), None)


def check_kind(data: Any, key: str, where: str) -> None:
    """A stored file of the kind that has this key."""
    if (kind := _kind_of(data)) != _KINDS[key] and (kind or not isinstance(data, dict) or "format" not in data):
        raise InputError(f"{where}: this is {kind or 'some other kind of file'}, not {_KINDS[key]}. Check the path.")


def parse_program(data: Any, where: str) -> Program:
    version, body = without_format(data, where)
    tools = body["task"].get("tools") if isinstance(body.get("task"), dict) else None
    limits.at_most(len(tools) if isinstance(tools, list) else 0, limits.TOOLS, f"{where}: number of tools", "Split it.")
    return Program.parse(migrated(version, body, where), where)


def without_format(data: Any, where: str) -> tuple[int, dict[str, Any]]:
    """A stored file's format, if this release reads it, and the rest of the file."""
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{where}: format: should be a whole number from 1. Check that nlt-dspy saved this file.")
    if version > FORMAT:
        raise InputError(
            f"{where}: its format, {version}, is newer than this release reads ({FORMAT}). Upgrade nlt-dspy."
        )
    return version, {key: value for key, value in data.items() if key not in ("format", "checksum")}


def was_edited(path: Path) -> bool | None:
    """Whether a program's file was changed after it was saved, wherever it has moved. None if it has no checksum.

    Spacing, line ends and the order of keys do not count.
    """
    data = read_json(path)
    body = without_format(data, str(path))[1]
    return data["checksum"] != digest(body) if "checksum" in data else None


def task_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    present = {child.name.lower(): child for child in path.iterdir()}
    for name in _TASK_FILES:
        if name in present:
            return present[name]
    raise InputError(f"{path}: there is no task.yaml in this folder. Start one with: nlt init {shlex.quote(str(path))}")


def _from_registry(uri: str) -> Program:
    require("lab")
    import mlflow

    check_store()
    with tempfile.TemporaryDirectory() as folder:
        try:  # Only the JSON is fetched: the model's code is never run.
            name = uri.removeprefix("models:/")
            root = mlflow.get_logged_model(name).artifact_location if LOGGED_MODEL.fullmatch(name) else uri
            path = mlflow.artifacts.download_artifacts(f"{root}/artifacts/{PROGRAM_FILE}", dst_path=folder)
        except (mlflow.MlflowException, OSError) as error:
            cause = without_passwords(str(error))[:300]
            raise NltError(f"{uri}: {cause} Check the name, and that `nlt registry push` made it.") from None
        return parse_program(read_json(Path(path)), uri)


_PATIENCE_SECONDS = 5


def store_name() -> str:
    import mlflow

    return without_passwords(mlflow.get_tracking_uri())


def _start_store() -> None:
    """A new SQLite store appears whole or not at all: MLflow can never open one that it left half made.

    Reports and traces hold users' text, so the default store is its owner's alone.
    """
    import mlflow

    if not (uri := mlflow.get_tracking_uri()).startswith("sqlite:///"):
        return
    import sqlalchemy

    file, is_default = Path(sqlalchemy.make_url(uri).database or ""), not mlflow.is_tracking_uri_set()
    if file.suffix and not file.exists():
        if is_default:
            make_folder(Path("mlruns"), private=True)
        tables = _empty_store()
        if not file.exists():  # Another process may have been quicker.
            write_text(file, tables, private=is_default)


@cache
def _empty_store() -> bytes:
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    with closing(sqlite3.connect(":memory:")) as memory:
        _initialize_tables(sqlalchemy.create_engine("sqlite://", creator=lambda: memory))
        return memory.serialize()


def check_store() -> None:
    """Call it before any use of the store. MLflow's client would retry a dead server for minutes."""
    _start_store()
    if (uri := store_name()).startswith(("http://", "https://")):
        try:
            urllib.request.urlopen(f"{uri.rstrip('/')}/health", timeout=_PATIENCE_SECONDS).close()
        except OSError as error:
            # A refusal, or a certificate that only MLflow's own settings trust, shows that a server is there.
            if getattr(error, "code", 500) >= 500 and "CERTIFICATE" not in str(error):
                raise NltError(f"MLflow at {uri} does not answer ({error}). Check MLFLOW_TRACKING_URI.") from None
