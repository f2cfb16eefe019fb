"""Publishing a program in MLflow's model registry."""

import io
import tempfile
import warnings
from contextlib import redirect_stderr
from pathlib import Path

import mlflow
from mlflow.models import ModelSignature
from mlflow.types import DataType
from mlflow.types.schema import AnyType, Array, ColSpec, Map, Schema

import nlt_dspy
from nlt_dspy.errors import NltError, without_passwords
from nlt_dspy.extras import requirements
from nlt_dspy.lab.tracking.tracker import PROGRAM_TAG, Entry, experiment_id, record
from nlt_dspy.lm.models import extras_for
from nlt_dspy.program.opening import PROGRAM_FILE, check_store
from nlt_dspy.program.program import Program
from nlt_dspy.screen.embedders import needs_converting
from nlt_dspy.settings import digest

_SERVED_TAG = "nlt_served"
_EXPERIMENTS = 20  # The latest are searched too, since a sweep or a user's own run has an experiment of its own.
_PARAMS = ("optimizer", "budget", "teacher", "train_rows", "data_hash", "seed")


def push(program: Program, name: str, alias: str) -> int:
    """Gives the new version's number. The version is the model that the compile logged, with its figures and data."""
    check_store()
    try:
        client = mlflow.MlflowClient()
        model = _logged_model(client, program, name)
        if _SERVED_TAG not in client.get_logged_model(model).tags:  # The code of a registered version never changes.
            _add_code(model, program)
            client.set_logged_model_tags(model, {_SERVED_TAG: "true"})
        with redirect_stderr(io.StringIO()):  # MLflow announces it.
            version = mlflow.register_model(f"models:/{model}", name).version
        client.set_registered_model_alias(name, alias, version)
    except (mlflow.MlflowException, OSError) as error:
        raise NltError(f"MLflow did not take {name}@{alias}: {without_passwords(str(error))[:300]}") from None
    return int(version)


def _logged_model(client: mlflow.MlflowClient, program: Program, name: str) -> str:
    """A program that was not compiled into this store is logged now, with the figures that it carries."""
    experiment = experiment_id(client, program.task.name)
    latest = [found.experiment_id for found in client.search_experiments(max_results=_EXPERIMENTS)]
    if found := client.search_logged_models(
        [experiment, *latest], f"tags.{PROGRAM_TAG} = '{digest(program.to_text())}'"
    ):
        return found[0].model_id
    told = program.provenance
    params = {key: told[key] for key in _PARAMS if key in told} | {"model": program.task.model}
    entry = Entry(f"push {name}", params, told.get("test") or told.get("out_of_fold") or {}, program=program)
    return client.get_run(record(client, experiment, entry)).outputs.model_outputs[0].model_id


def _add_code(model: str, program: Program) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example")  # MLflow would call the model with one.
        program.save(saved := Path(folder, PROGRAM_FILE))
        mlflow.pyfunc.log_model(
            name="selector",
            model_id=model,
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"program": str(saved)},
            # The package travels with the model: a requirement on its name could fetch a stranger's.
            code_paths=[str(Path(nlt_dspy.__file__).parent)],
            pip_requirements=_requirements(program),
            signature=signature(mlflow.get_registry_uri().startswith("databricks-uc")),
        )


def signature(unity_catalog: bool) -> ModelSignature:
    """Inputs are named only where that is required, since MLflow then drops every other column."""
    inputs = Schema([ColSpec(DataType.string, "message"), ColSpec(AnyType(), "history", required=False)])
    outputs = {"tools": Array(DataType.string), "scores": Map(DataType.double), "source": DataType.string}
    columns = [ColSpec(kind, name) for name, kind in outputs.items()]
    return ModelSignature(inputs if unity_catalog else None, Schema(columns))


def _requirements(program: Program) -> list[str]:
    converting = ["convert"] if needs_converting(program.task.screen.embedder) else []
    return requirements(None, *extras_for(program.task.model), *converting)
