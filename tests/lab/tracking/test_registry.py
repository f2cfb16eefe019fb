"""Against one real `mlflow server` on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from support import world
from support.command import nlt
from support.server import ChatServer

import nlt_dspy
from nlt_dspy.lab.tracking.registry import signature
from nlt_dspy.lab.tracking.tracker import Entry, track

KEY = "sk-kept-out-of-the-registry"

pytestmark = pytest.mark.slow


@contextmanager
def mlflow_serving(*arguments, folder, **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    command = ["mlflow", *arguments, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = os.environ | environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with log.open("w") as out:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out, start_new_session=True)
    try:
        for _ in range(1500):
            assert process.poll() is None, log.read_text()
            with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                break
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    options = "server", "--backend-store-uri", "sqlite:///store.db"
    with mlflow_serving(*options, folder=folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as url:
        yield url, folder


@pytest.fixture(scope="module")
def server():
    with ChatServer(world.served) as server:
        yield server


@pytest.fixture(scope="module")
def pushed(store, server, tmp_path_factory):
    """Version 1 is the champion. Version 2, the challenger, knows the slang."""
    folder = tmp_path_factory.mktemp("programs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", store[0])
        patch.setenv("OPENAI_API_KEY", KEY)
        lm = server.lm(api_key=KEY)
        world.selector(lm, model=lm.model).save("desk.json")
        world.selector(lm, model=lm.model, tools=world.TOOLS | {"Refund": "dosh"}).save("slang.json")
        assert nlt("registry", "push", "desk.json").out == "Pushed version 1: models:/desk@champion\n"
        second = nlt("registry", "push", "slang.json", "--name", "desk", "--alias", "challenger")
        assert second.out == "Pushed version 2: models:/desk@challenger\n"
        assert "Warning" not in second.err
    return folder


@pytest.fixture
def registry(store, pushed, server, monkeypatch, own_folder):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store[0])
    monkeypatch.setenv("NLT_API_BASE", server.url)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Loading a model puts its copy of the package first.
    return pushed


@pytest.mark.parametrize(
    ("model", "file"), [("desk", "desk.json"), ("desk@challenger", "slang.json"), ("models:/desk/1", "desk.json")]
)
def test_pull_gives_the_plain_json_back(registry, model, file):
    assert nlt("registry", "pull", model).out == "Wrote desk.json\n"
    assert Path("desk.json").read_text() == (registry / file).read_text()


def test_load_follows_the_alias(registry, server):
    assert nlt_dspy.load("models:/desk@champion", api_base=server.url)(world.SLANG).tools == []
    assert nlt_dspy.load("models:/desk@challenger", api_base=server.url)(world.SLANG).tools == ["Refund"]


def test_pyfunc_takes_messages_in_each_form(registry, server):
    model, messages = mlflow.pyfunc.load_model("models:/desk@champion"), ["a parcel", "lunch"]
    rows = [{"message": message} for message in messages]
    for given in (messages, rows, {"message": messages}, pd.DataFrame(rows)):
        assert [own["tools"] for own in model.predict(given)] == [["Parcel"], []]
    for given in (pd.Series(messages), pd.DataFrame({"said": messages, "id": [1, 2]}), pd.Series(messages).to_numpy()):
        assert [own["tools"] for own in model.predict(given)] == [["Parcel"], []]
    history = [{"role": "user", "content": "said earlier"}, {"role": "assistant", "content": None}]
    for given in ({"message": "a parcel", "history": history}, {"message": ["a parcel"], "history": [history]}):
        assert model.predict(given)[0]["tools"] == ["Parcel"]
        assert "said earlier" in str(server.requests[-1])
    odd = pd.DataFrame({"message": messages, "history": history[:1] * 2})
    assert [own["tools"] for own in model.predict(odd)] == [["Parcel"], []]
    [answer] = model.predict("a human")
    assert (answer["tools"], answer["source"], list(answer["scores"])) == (["Human"], "lm", list(world.TOOLS))


def test_unity_catalog_gets_a_signature_with_inputs(registry, server, monkeypatch):
    from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

    # No Databricks is at hand, so its model is pushed to the local store.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///unity.db")
    monkeypatch.setattr("nlt_dspy.lab.tracking.registry.signature", lambda _: signature(unity_catalog=True))
    assert nlt("registry", "push", registry / "desk.json").code == 0
    UcModelRegistryStore._validate_model_signature(None, mlflow.artifacts.download_artifacts("models:/desk/1"))
    model = mlflow.pyfunc.load_model("models:/desk/1")
    assert model.metadata.signature.inputs.required_input_names() == ["message"]
    history = [{"role": "user", "content": "said earlier"}, {"role": "assistant", "content": "yes"}]
    assert [own["tools"] for own in model.predict({"message": ["a parcel", "lunch"]})] == [["Parcel"], []]
    row = {"message": "a parcel", "history": history}
    for given in (row, [row], pd.DataFrame([row])):
        assert [own["tools"] for own in model.predict(given)] == [["Parcel"]]
        assert "said earlier" in str(server.requests[-1])


def test_mlflow_serves_the_model(registry, server, tmp_path):
    history = [{"role": "user", "content": "said earlier"}, {"role": "assistant", "content": "yes"}]
    rows = [{"message": "a parcel"}, {"message": "a human", "history": history}]
    table = {"dataframe_split": {"columns": ["said"], "data": [["a parcel"], ["a human"]]}}
    options = "models", "serve", "-m", "models:/desk@champion", "--env-manager", "local"
    with mlflow_serving(*options, folder=tmp_path) as url:
        for body in ({"inputs": ["a parcel", "a human"]}, {"inputs": rows}, {"dataframe_records": rows}, table):
            request = urllib.request.Request(
                f"{url}/invocations", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request) as reply:
                assert [own["tools"] for own in json.load(reply)["predictions"]] == [["Parcel"], ["Human"]]
            assert ("said earlier" in str(server.requests[-1])) == ("history" in str(body))


def test_the_store_holds_no_pickle_key_or_endpoint(registry, store, server):
    files = {path: path.read_bytes() for path in store[1].rglob("*") if path.is_file()}
    assert sum(path.name == "program.json" for path in files) == 2
    for path, data in files.items():
        assert path.suffix not in (".pkl", ".pickle", ".pyc")
        assert not data.startswith(b"\x80")
        assert KEY.encode() not in data
        assert server.url.encode() not in data


@pytest.mark.parametrize("model", ["absent", "desk@absent", "desk/9"])
def test_pulling_what_is_not_there_names_it(registry, model):
    ran = nlt("registry", "pull", model)
    assert ran.code == 1
    assert f"models:/{model}" in ran.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("option", [("--alias", "latest"), ("--alias", "v2"), ("--alias", "a b"), ("--name", "a/b")])
def test_a_name_that_mlflow_would_refuse_is_refused_first(option):
    assert nlt("registry", "push", world.task_folder(), *option).code == 2
    assert not Path("mlflow.db").exists()


def test_a_registry_that_is_down_fails_at_once(monkeypatch):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{taken.getsockname()[1]}")
        for ran in (nlt("registry", "push", world.task_folder()), nlt("registry", "pull", "desk")):
            assert ran.code == 1
            assert "does not answer" in ran.err


def test_runs_and_their_files_reach_a_server(registry):
    run = track("Remote", Entry("eval", {"model": "m"}, {"micro_f1": 0.5}, {"prompt.txt": "नमस्ते"}))
    assert mlflow.get_run(run).data.metrics == {"micro_f1": 0.5}
    assert mlflow.artifacts.load_text(f"runs:/{run}/prompt.txt") == "नमस्ते"
