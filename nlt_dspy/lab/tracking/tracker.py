"""Writing runs to MLflow. A store that is down costs a warning, never a result."""

import json
import math
import os
import re
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, LiveSpan, LoggedModelOutput, Metric, Param

from nlt_dspy.errors import NltError, without_passwords
from nlt_dspy.lab.report.advice import files_of
from nlt_dspy.program.opening import PROGRAM_FILE, check_store
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.redaction import redacted
from nlt_dspy.settings import digest

# With this, the UI lists the experiment's runs in its sidebar.
_SHOW_RUNS = {"mlflow.experimentKind": "custom_model_development"}
PROGRAM_TAG = "nlt_program"  # On a logged model: the hash of its program, by which a push finds it.


class Entry(NamedTuple):
    """One run."""

    name: str
    params: Mapping[str, Any] = {}
    metrics: Mapping[str, Any] = {}  # None for a figure that does not exist.
    files: Mapping[str, str] = {}
    note: str = ""
    failed: bool = False
    seconds: float = 0  # How long ago it began.
    datasets: Mapping[str, Sequence[Row]] = {}  # By use. The metrics are for the last.
    program: Program | None = None  # To log as a model, with these params and metrics.
    prompt: str | None = None  # A tuned one, for the prompt registry.
    children: Iterable["Entry"] = ()


def track(experiment: str, entry: Entry) -> str | None:
    """Gives the run's id, or None if it could not be recorded. Inside a user's own run, it is a child of that one."""
    try:
        check_store()
        client = mlflow.MlflowClient()
        if outer := mlflow.active_run():
            return record(client, outer.info.experiment_id, entry, outer.info.run_id)
        return record(client, experiment_id(client, experiment), entry)
    except Exception as error:
        cause = without_passwords(" ".join(str(error).split()))[:300]
        warnings.warn(f"This run is not recorded in MLflow. {cause}", stacklevel=4)
        return None


def experiment_id(client: mlflow.MlflowClient, default: str) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or storable(default[:200])
    given = os.environ.get("MLFLOW_EXPERIMENT_ID")
    found = client.get_experiment(given) if given else client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "deleted":
        raise NltError(
            f"The experiment {found.name} was deleted. Run: mlflow experiments restore -x {found.experiment_id}"
        )
    return found.experiment_id if found else client.create_experiment(name, tags=_SHOW_RUNS)


def storable(text: str) -> str:
    """Half of a surrogate pair cannot be encoded, and PostgreSQL refuses a NUL."""
    return text.replace("\0", "").encode("utf-8", "backslashreplace").decode()


def metric_name(text: str) -> str:
    """One name that MLflow refuses loses the whole batch. The checksum keeps changed names apart."""
    plain = re.sub(r"[^\w\- ]+", "_", text)[:150]
    return plain if plain == text else f"{plain}_{zlib.crc32(storable(text).encode()):08x}"


def record(client: mlflow.MlflowClient, experiment: str, entry: Entry, parent: str | None = None) -> str:
    now, tags = int(time.time() * 1000), {"mlflow.parentRunId": parent, "mlflow.note.content": entry.note}
    tags = {key: storable(text)[:5000] for key, text in tags.items() if text}
    run = client.create_run(experiment, now - int(entry.seconds * 1000), tags, storable(entry.name)[:200]).info.run_id
    params = {key: storable(str(value))[:6000] for key, value in entry.params.items()}
    model = _log_model(client, experiment, run, entry.program, params) if entry.program else None
    datasets = [_dataset(use, rows) for use, rows in entry.datasets.items() if rows]
    if datasets:
        client.log_inputs(run, datasets)
    name, checksum = (datasets[-1].dataset.name, datasets[-1].dataset.digest) if datasets else (None, None)
    numbers = {k: v for k, v in entry.metrics.items() if isinstance(v, int | float) and math.isfinite(v)}
    metrics = [Metric(key, value, now, 0, model, name, checksum) for key, value in numbers.items()]
    client.log_batch(run, metrics, [Param(*pair) for pair in params.items()])
    for file, text in entry.files.items():
        client.log_text(run, storable(text), file)
    for child in entry.children:
        record(client, experiment, child, run)
    client.set_terminated(run, "FAILED" if entry.failed else "FINISHED")
    if entry.program and entry.prompt and model:
        _register_prompt(client, entry.program.task.name, storable(entry.prompt), run, model)
    return run


def _log_model(client: mlflow.MlflowClient, experiment: str, run: str, program: Program, params: dict[str, str]) -> str:
    """With the program alone, which is quick. A push adds the code that serves it."""
    tags = {PROGRAM_TAG: digest(program.to_text())}
    model = client.create_logged_model(experiment, "selector", run, tags, params).model_id
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "artifacts", PROGRAM_FILE))
        client.log_model_artifacts(model, folder)
    client.finalize_logged_model(model, "READY")
    client.log_outputs(run, [LoggedModelOutput(model, 0)])
    return model


def _dataset(use: str, rows: Sequence[Row]) -> DatasetInput:
    """Its files, size and hash. The rows themselves stay where they are."""
    files = storable(", ".join(files_of(rows)))
    kind, source = ("local", json.dumps({"uri": files[:2000]})) if files else ("code", '{"tags": {}}')
    profile = json.dumps({"num_rows": len(rows)})
    dataset = Dataset(f"{use}: {files}"[:400] if files else use, digest(rows), kind, source, None, profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", use)])


def _register_prompt(client: mlflow.MlflowClient, task: str, text: str, run: str, model: str) -> None:
    plain = re.sub(r"[^A-Za-z0-9]+", "-", task).strip("-").lower()[:100]
    name = f"{plain}-prompt" if task.isascii() else f"{plain}{digest(task)}-prompt"
    version = client.register_prompt(name, text, commit_message=f"Compiled in run {run}")
    client.link_prompt_version_to_run(run, version)
    client.link_prompt_version_to_model(name, str(version.version), model)


def start_tracing(experiment: str) -> None:
    check_store()
    mlflow.set_experiment(experiment_id=experiment_id(mlflow.MlflowClient(), experiment))
    mlflow.tracing.configure(span_processors=[_redact])
    mlflow.dspy.autolog()


def _redact(span: LiveSpan) -> None:
    attributes = span.attributes  # With its inputs and outputs.
    span.set_attributes({key: safe for key, safe in redacted(attributes).items() if safe != attributes.get(key)})
