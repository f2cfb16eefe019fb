"""Secrets in rows, a private server's messages, and libraries' calls to outside hosts."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import world
from support.command import at, nlt
from support.server import ChatServer

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.lab.sweep.driver import on_ray
from nlt_dspy.lab.tracking.tracker import start_tracing
from nlt_dspy.program.opening import open_program
from nlt_dspy.program.row import Row
from nlt_dspy.redaction import redacted
from nlt_dspy.telemetry import RAY_NO_PROBE

CARD, SPACED = "4539578763621486", "4539 5787 6362 1486"
BODY = "Zq7Xw2Lm9Rt4Yk8Vn3Hs6Jp1"
KEY = f"sk-proj-{BODY}"
HEX = "9f86d081884c7d659a2feaa0c55ad015"


def shape(text):
    return re.sub("[A-Z]", "A", re.sub("[a-z]", "a", re.sub(r"\d", "0", text)))


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        (f"card {SPACED} 12 27", "5787"),
        (f"order 1234 {SPACED.replace(' ', '-')}.", "6362"),
        (f"卡号{CARD}。", CARD),
        ("3782 822463 10005", "822463"),
        (f"use {KEY}, please", BODY),
        (f"ghp_{BODY}", BODY),
        ("AKIA" + "Q7XW2LM9RT4YK8VN", "Q7XW2"),
        (f"eyJ{BODY}.{BODY}.{BODY}", BODY),
        (f"Authorization: Bearer {BODY}", BODY),
        ("api_key=9f8e7d6c5b4a39281706f5e4", "9f8e7d"),
        (f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END PRIVATE KEY-----", BODY),
        ("postgres://ann:swordfish@db/shop", "swordfish"),
        ("My password is hunter22.", "hunter22"),
        (f"ghp_{BODY}{CARD}", BODY),
        (f"token: {CARD}", CARD),
        (f"PIN {SPACED}", "5787"),
        ("CVV 905", "905"),
        ("DE89 3704 0044 0532 0130 00", "3704"),
        (f"what is {BODY}{BODY}?", BODY),
        (f"The API key for prod is {HEX}, rotate it", HEX),
        (f"Our **key** ({HEX}) leaked", HEX),
        (f"{HEX} is my token", HEX),
        (f"Mein API-Schlüssel ist „{HEX}“", HEX),
        (f"key-{HEX}", HEX),
        ("my key, 3f2504e0-4f89-41d3-9a0c-0305e82c3301, fails", "0305e82c"),
        ("AKIA" + "Q7XW2LM9RT4YK8VN wq8xkfjeutnd/K7MDWNG/bPxRfiCYqwmzpqlaKEY", "bPxRfi"),
        ("password – “hunter22”", "hunter22"),
        (f"{BODY[:12]}/{BODY[12:]}/im8b79HEq2=", "im8b79"),
        ("password: zz’xywv123", "xywv"),
        (f"my API key stopped working: {BODY}+im8b79HEq2=", "im8b79"),
        (SPACED.replace(" ", "_"), "5787"),
        (f"?card={SPACED.replace(' ', '+')}&", "5787"),
        (f"token eyJ{BODY}{BODY}.{BODY}{HEX}.{BODY}", BODY),
    ],
)
def test_a_secret_gets_a_stand_in_of_its_shape(text, secret):
    safe = redacted(text)
    assert secret not in safe
    assert (shape(safe), redacted(safe)) == (shape(text), safe)


@pytest.mark.parametrize(
    "text",
    [
        "My password is wrong!",
        "Order 4539578763621487 of 2024-05-06, call +49 170 1234567",
        "GetEC2InstanceConsoleOutputForRegion2",
        "the sk-learn-compatible-estimators page",
        "commit 9f8e7d6c5b4a39281706f5e49f8e7d6c5b4a3928",
        "CreateEC2InstanceS3Key",
        "Reset my password - ann.lee@example.com",
        "The key file is src/components/v2/auth/oauth2/LoginForms.tsx",
        "the key for my-project-2024-production-eu is lost",
    ],
)
def test_other_text_stays(text):
    assert redacted(text) == text


@given(
    st.lists(
        st.sampled_from([CARD, SPACED, KEY, "5555555555554444", HEX, "key", "pin 8841", "password: x9!kfjq", "and"])
    )
)
def test_a_stand_in_is_not_replaced_again(words):
    safe = redacted(", ".join(words))
    assert redacted(safe) == safe


def test_a_stand_in_is_alike_in_the_message_and_the_arguments():
    arguments = {"old": int(CARD), "new": "5555555555554444", "password": "swordfish", "key": KEY}
    message = f"{SPACED}|5555555555554444|swordfish|{KEY}"
    row = Row(message=message, calls=[{"name": "swap", "arguments": arguments}]).redacted()
    old, new, password, key = row.message.split("|")
    assert row.calls[0].arguments == {"old": int(old.replace(" ", "")), "new": new, "password": password, "key": key}
    assert not {old, new, password, key} & set(message.split("|"))


def test_an_argument_called_key_is_a_secret_only_if_it_looks_like_one():
    assert redacted({"key": HEX})["key"] != HEX
    assert redacted({"key": "SHOP-20418", "trace": HEX}) == {"key": "SHOP-20418", "trace": HEX}


@pytest.mark.model
def test_no_secret_reaches_a_program_a_report_or_mlflow():
    world.task_folder(train=30, test=6, screen="on")
    for file in Path("desk").glob("*.jsonl"):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(r | {"message": f"{r['message']} {CARD} {KEY}"}) + "\n" for r in rows))
    with ChatServer(world.served) as server:
        assert nlt("compile", "desk", "--optimizer", "labeled", *at(server)).code == 0
        assert CARD not in json.dumps(server.requests)
        assert nlt("eval", "desk.json", "--data", "desk/test.jsonl", *at(server)).code == 0
        nlt_dspy.load("desk.json", api_base=server.url)  # With no warning that its prompt has changed.
    written = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "desk"]
    assert len([path for path in written if path.name == "run.json"]) == 4
    for path in written:
        assert not re.search(f"{CARD}|{BODY}".encode(), path.read_bytes(), re.I), path


def test_no_secret_reaches_a_trace(own_tracing):
    import mlflow

    start_tracing("Desk")
    try:
        world.selector()(f"refund to {CARD}")
        mlflow.flush_trace_async_logging()
        trace = mlflow.get_trace(mlflow.get_last_active_trace_id()).to_json()
    finally:
        mlflow.dspy.autolog(disable=True)
    assert "refund to" in trace and CARD not in trace


def test_a_private_servers_model_is_not_sought_at_its_provider(monkeypatch):
    world.task_folder(train=20, test=4)
    with ChatServer(world.served) as server:
        assert nlt("compile", "desk", "--optimizer", "none", "--no-track", *at(server)).code == 0
        assert "127.0.0.1" not in Path("desk.json").read_text()
        assert nlt("select", "desk.json", "Hello", "--api-base", server.url).code == 0
        with dspy.context(lm=dspy.LM("openai/served", api_base=server.url)):
            assert nlt_dspy.load("desk.json").get_lm()
        responder = nlt_dspy.Responder(dspy.LM("openai/writer", api_base=server.url))
        nlt_dspy.Agent(world.selector(), responder=responder).save("agent.json")
    # Only the choice of a model is tried from here on, so that a fault could send nothing.
    loaded, agent = nlt_dspy.load("desk.json"), nlt_dspy.Agent(nlt_dspy.load("agent.json"))
    for choose in (loaded.get_lm, agent.responder.get_lm, lambda: nlt_dspy.load("desk.json", "openai/served")):
        with pytest.raises(InputError, match="api_base="):
            choose()
    assert loaded.thresholds and loaded.messages("Hello")
    assert nlt_dspy.load("desk.json", "none").get_lm() is None
    monkeypatch.setenv("OPENAI_API_BASE", server.url)
    assert loaded.get_lm()


def test_a_responders_address_from_the_environment_counts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", "http://127.0.0.1:1/v1")
    nlt_dspy.Agent(world.selector(), responder=nlt_dspy.Responder("openai/writer")).save("agent.json")
    monkeypatch.delenv("OPENAI_API_BASE")
    with pytest.raises(InputError, match="api_base="):
        nlt_dspy.Agent(nlt_dspy.load("agent.json")).responder.get_lm()


@pytest.fixture
def compiled_with(monkeypatch):
    """What each compile was given. None is run, so that a fault could send nothing."""
    given = []

    def stop(inputs, *_):
        given.append(inputs)
        raise NltError("stopped")

    # The pipeline comes last, or a module that is first imported here would keep the stand-in for good.
    for module in ("api", "sweep.trial", "compiling.pipeline"):
        monkeypatch.setattr(f"nlt_dspy.lab.{module}.compile_program", stop)
    return given


def test_a_teacher_named_like_the_served_model_is_on_its_server(compiled_with):
    world.task_folder(train=20, test=4)
    Path("sweep.yaml").write_text("tasks: [desk]\noptimizers: [copro]\nteacher: openai/own\n")
    own, other = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"
    served = "--model", "openai/own", "--api-base", own, "--no-track"
    nlt("compile", "desk", "--teacher", "openai/own", *served)
    nlt("sweep", "sweep.yaml", *served)
    with pytest.raises(NltError, match="stopped"):
        lab.compile(nlt_dspy.load("desk", "openai/own", api_base=own), world.rows(), teacher="openai/own")
    nlt("sweep", "sweep.yaml", *served, "--teacher-api-base", other)
    assert [inputs.teacher.kwargs.get("api_base") for inputs in compiled_with] == [own, own, own, other]


def test_a_task_is_not_compiled_again_without_the_address_that_it_had(compiled_with):
    world.task_folder(train=20, test=4, model="openai/own")
    program = open_program("desk")
    program.but(task=program.task.but(needs_api_base=True)).save("desk.json")
    assert "--api-base" in nlt("compile", "desk").err and not compiled_with
    assert "stopped" in nlt("compile", "desk", "--force").err


@pytest.mark.model
def test_a_gateway_needs_no_address_for_the_programs_model(monkeypatch):
    world.task_folder(model="openai/served", needs_api_base=True)
    monkeypatch.setattr("uvicorn.Server.run", lambda _, listeners: listeners[0].close())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with ChatServer([""]) as upstream:
        assert nlt("serve", "desk", "--port", "0", "--upstream", upstream.url).code == 0
    assert "--api-base" in nlt("serve", "desk", "--port", "0").err


def test_ray_is_started_without_its_probe(monkeypatch):
    """Ray is a mock here, so that a fault could reach no outside address."""
    [name], seen = RAY_NO_PROBE, []

    def init(address, runtime_env, **_):
        seen.extend([os.environ[name], runtime_env["env_vars"][name]])
        raise RuntimeError("stopped")

    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != name})
    monkeypatch.setattr("nlt_dspy.lab.sweep.driver.require", lambda _: None)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init))
    with socket.create_server(("127.0.0.1", 0)) as head, pytest.raises(NltError, match="stopped"):
        list(on_ray([], f"127.0.0.1:{head.getsockname()[1]}"))
    with pytest.raises(InputError, match="--workers"):
        list(on_ray([], "local"))
    assert seen == ["0", "0"]


@pytest.mark.slow
def test_onnx_runtime_is_imported_with_its_telemetry_off():
    Path("onnxruntime.py").write_text("import os\nprint(os.environ['ORT_DISABLE_TELEMETRY'])\nraise SystemExit")
    code = "from nlt_dspy.telemetry import import_onnxruntime; import_onnxruntime()"
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


@pytest.mark.parametrize("card", ["4111/1111/1111/1111", "４" + "１" * 15, "٤" + "١" * 15, 4111111111111111.0])
def test_a_card_is_found_however_it_was_typed(card):
    plain, other = redacted(["4111111111111111", card])
    assert plain != "4111111111111111"
    assert str(other).replace("/", "").removesuffix(".0") == plain
