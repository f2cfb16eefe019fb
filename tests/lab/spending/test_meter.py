import json
import shutil
import signal
import subprocess
import threading
from itertools import count
from pathlib import Path

import dspy
import pytest
from dspy.lm15 import Message, Request
from support import world
from support.command import NLT, at, nlt
from support.scripted import grid_reply
from support.server import HANG, ChatServer, Fault

import nlt_dspy
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import Meter
from nlt_dspy.lm.cache import load_response, request_key

NOW = {"Retry-After": "0"}
QUOTA = Fault(429, {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}})


def compile_(server, *flags, model="openai/served"):
    return nlt("compile", "desk", *at(server, model), "--no-track", "--json", *flags)


def failing_from(turn, fault):
    turns = count()
    return lambda body: fault if next(turns) >= turn else world.served(body)


def tokens(server):
    return sum(len(json.dumps([body["messages"], None])) // 4 + 13 for body in server.requests)


@pytest.fixture(autouse=True)
def desk(own_folder):
    return world.task_folder()


def test_a_dry_run_estimates_and_calls_nothing():
    with ChatServer(world.served) as server:
        estimate = compile_(server, "--optimizer", "labeled", "--dry-run", model="openai/gpt-4o-mini").json
        assert server.requests == []
        assert not Path("desk.json").exists()
        real = compile_(server, "--optimizer", "labeled", model="openai/gpt-4o-mini").json
        assert compile_(server, "--dry-run").json["cost"] is None
    assert estimate["calls"] == pytest.approx(real["calls"], rel=0.2)
    assert estimate["tokens"] == pytest.approx(real["tokens"], rel=0.4)
    assert 0.15e-6 < estimate["cost"] / estimate["tokens"] < 0.6e-6


def test_a_dry_run_says_when_a_cap_shrinks_the_compile():
    with ChatServer(world.served) as server:
        whole, tight, loose = (
            compile_(server, "--dry-run", *cap) for cap in ([], ["--max-calls", 40], ["--max-calls", 9000])
        )
    assert f"With no cap it would take about {whole.json['calls']:,} calls" in tight.err
    assert "no cap" not in whole.err + loose.err


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "cap"), [("auto", 30), ("gepa", 110), ("simba", 110), ("random-search", 110)])
def test_the_call_cap_holds_across_threads_retries_and_the_teacher(optimizer, cap):
    turns = count(1)
    with ChatServer(lambda body: world.served(body) if next(turns) % 25 else Fault(429, "slow down", NOW)) as server:
        teacher = "--teacher", "openai/big", "--teacher-api-base", server.url
        ran = compile_(server, "--optimizer", optimizer, "--max-calls", cap, *teacher)
    assert ran.json["calls"] == len(server.requests) <= cap
    assert ran.json["rows"] == 12
    assert nlt_dspy.load("desk.json").thresholds["Parcel"] != 0.5


def test_at_the_cap_the_best_so_far_is_returned_and_said():
    def hard(body):  # No prompt is perfect, so the search goes on.
        return world.served(
            body
            | {"messages": [*body["messages"][:-1], {"content": body["messages"][-1]["content"].replace("parcel", "")}]}
        )

    with ChatServer(hard) as server:
        ran = compile_(server, "--optimizer", "labeled,random-search", "--max-calls", 100)
    assert ran.json["capped"]
    assert any("stopped early" in note for note in ran.json["notes"])
    assert ran.json["per_tool"]["Refund"]["recall"] == 1


def test_the_token_and_cost_caps_hold():
    with ChatServer(world.served) as server:
        assert compile_(server, "--max-tokens", 12_000).json["rows"] == 12
    assert 5000 < tokens(server) <= 12_000
    with ChatServer(world.served) as server:
        assert compile_(server, "--max-cost", 0.002, model="openai/gpt-4o-mini").json["rows"] == 12
    assert 0.0005 < tokens(server) * 0.15e-6 <= 0.002


@pytest.mark.parametrize(
    "cap", [("--max-calls", 20), ("--max-tokens", 500), ("--max-cost", 1e-6), ("--max-time", 1e-6)]
)
def test_a_cap_too_small_to_finish_is_refused_at_the_start(cap):
    with ChatServer(world.served) as server:
        ran = compile_(server, *cap, model="openai/gpt-4o-mini")
    assert (ran.code, server.requests) == (2, [])
    assert cap[0] in ran.err
    assert "too small" in ran.err


def test_a_cost_cap_needs_a_known_price():
    with ChatServer(world.served) as server:
        ran = compile_(server, "--max-cost", 1)
    assert (ran.code, server.requests) == (2, [])
    assert "price of openai/served is not known" in ran.err


def test_passing_errors_are_never_wrong_answers():
    turns = count(1)
    with ChatServer(lambda body: world.served(body) if next(turns) % 3 else Fault(429, "slow down", NOW)) as server:
        ran = compile_(server, "--optimizer", "labeled")
    assert (ran.json["micro_f1"], ran.json["failed"]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "turn", "fault", "cause"),
    [
        ("labeled", 0, Fault(401, "bad key"), "key was refused"),
        ("labeled", 85, Fault(503, "overloaded", NOW), "overloaded"),
        ("gepa", 50, QUOTA, "quota"),
        ("simba", 50, Fault(503, "overloaded", NOW), "overloaded"),
        ("mipro", 50, Fault(401, "bad key"), "key was refused"),
    ],
)
def test_a_lasting_fault_ends_the_compile_and_leaves_the_artifact(optimizer, turn, fault, cause):
    Path("desk.json").write_text("the old one")
    with ChatServer(failing_from(turn, fault)) as server:
        ran = compile_(server, "--optimizer", optimizer, "--force")
    assert (ran.code, ran.out) == (1, "")
    assert cause in ran.err
    assert Path("desk.json").read_text() == "the old one"


def test_after_an_outage_the_same_command_resumes_to_the_same_result():
    script = [world.served]
    with ChatServer(lambda body: script[0](body)) as server:
        whole = compile_(server, "--optimizer", "labeled", "--out", "whole.json").json["calls"]
        script[0] = failing_from(60, QUOTA)
        assert "does not pay again for 60 finished calls" in compile_(server, "--optimizer", "labeled").err
        script[0], before = world.served, len(server.requests)
        assert compile_(server, "--optimizer", "labeled").json["calls"] == whole
    assert len(server.requests) - before == whole - 60
    assert Path("desk.json").read_text() == Path("whole.json").read_text()
    assert list(Path(".nlt").iterdir()) == []


@pytest.mark.parametrize("change", ["tools", "data", "endpoint"])
def test_other_tools_data_or_endpoint_reuse_nothing(change):
    script = [failing_from(30, QUOTA)]
    with ChatServer(lambda body: script[0](body)) as first, ChatServer(world.served) as second:
        assert compile_(first, "--optimizer", "none").code == 1
        script[0], before = world.served, len(first.requests)
        world.task_folder(
            **{"tools": {"tools": world.TOOLS | {"Human": "staff"}}, "data": {"train": 61}}.get(change, {})
        )
        ran = compile_(second if change == "endpoint" else first, "--optimizer", "none")
    assert ran.json["calls"] == len(first.requests) - before + len(second.requests)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_compile_resumes(stop, request):
    # A run started in the background ignores SIGINT, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    turns, reached = count(), threading.Event()

    def reply(body):
        if next(turns) == 20:
            reached.set()
            return HANG
        return world.served(body)

    with ChatServer(reply) as server:
        flags = ["compile", "desk", *at(server), "--optimizer", "none", "--threads", "1", "--no-track", "--json"]
        with subprocess.Popen([NLT, *flags], stderr=subprocess.PIPE, text=True) as process:
            assert reached.wait(120)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        ran = nlt(*flags)
    assert ran.json["calls"] == len(server.requests) - 1
    assert any("20 finished calls" in note for note in ran.json["notes"])


def test_a_stored_journal_gives_back_its_reply(tmp_path):
    stored = shutil.copy(Path(__file__).parents[2] / "formats/2/journal.sqlite", tmp_path)
    request = Request(model="scripted/model", messages=(Message.user("Where is my parcel?"),))
    with Journal(Path(stored)) as journal:
        text, seconds = journal.get(request_key("desk", request))
    assert (load_response(text), seconds) == (grid_reply({"Parcel": 0.9}), 1.5)


def test_a_journal_does_not_answer_for_another_server_that_a_variable_names(monkeypatch):
    journal = Journal()
    for said in ("From one.", "From another."):
        with ChatServer([said]) as server:
            monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.url)
            assert Meter(journal=journal).wrap(dspy.LM("hosted_vllm/served", api_key="none"))("Hi") == [said]
