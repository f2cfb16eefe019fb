"""A suggested next step works as printed."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import world
from support.command import nlt
from support.server import ChatServer

from nlt_dspy.cli import hints
from nlt_dspy.cli.output import tell_where


def without(monkeypatch, *extras):
    monkeypatch.setattr(hints, "installed", lambda extra: extra not in extras)


@pytest.mark.model
def test_without_the_local_extra_the_screen_is_compiled(monkeypatch):
    without(monkeypatch, "local")
    command = shlex.split(hints.compile_hint(world.task_folder("my desk", screen="auto")))
    assert command == ["nlt", "compile", "my desk"]
    assert nlt(*command[1:], "--no-track").code == 0


def test_missing_extras_are_installed_first(monkeypatch):
    without(monkeypatch, "lab", "local")
    out = nlt("init", "shop", "--sample", "shop").out
    assert out.endswith('pip install "nlt-dspy[lab]" && nlt compile shop\n')
    assert hints.teach_hint("shop").endswith('"nlt-dspy[lab,local]" && nlt teach shop --out shop/train.csv')


def test_a_task_keeps_its_own_model(monkeypatch):
    without(monkeypatch, "local", "litellm")
    assert hints.compile_hint(world.task_folder("a", model="openai/gpt-4o")) == "nlt compile a"
    assert hints.compile_hint(world.task_folder("b", model="mistral/small")).endswith('[litellm]" && nlt compile b')


def test_a_compile_with_no_rows_suggests_a_whole_command():
    nlt("init", "my desk", stdin="Desk\nHelp\nParcel\nWhere a parcel is\n\n")
    command = shlex.split(nlt("compile", "my desk", "--model", "none").err.rpartition(": ")[2])
    assert command == ["nlt", "teach", "my desk", "--out", "my desk/train.csv"]
    with ChatServer(["1. Where is my parcel?"]) as server:
        nlt(*command[1:], "--teacher", "openai/served", "--teacher-api-base", server.url, "--max-calls", 20)
    assert server.requests


def next_step(ran):
    return shlex.split(ran.out.splitlines()[-1].partition(": ")[2])[1:]


def test_the_step_after_teaching_keeps_the_servers_address():
    world.task_folder(model="openai/served")
    Path("inbox.txt").write_text("Where is my parcel?\n")
    with ChatServer(world.served) as server:
        ran = nlt("teach", "desk", "--api-base", server.url, "--input", "inbox.txt", "--out", "rows.csv")
    assert next_step(ran) == ["compile", "desk", "--data", "rows.csv", "--api-base", server.url]
    assert hints.compile_hint("desk", api_base="http://ann:swordfish@127.0.0.1/v1").endswith("--api-base URL")


@pytest.mark.parametrize("sources", [[], ["--from", "rows.csv"]])
def test_the_step_after_init_works_beside_the_users_files(sources):
    Path("desk.json").write_text('[{"name": "refund", "description": "Money back"}]')
    Path("rows.csv").write_text("message,tools\n" + "".join(f"Refund order {n},refund\n" for n in range(20)))
    Path("desk").mkdir()
    Path("desk/train.tsv").write_text(Path("rows.csv").read_text().replace(",", "\t"))
    command = next_step(nlt("init", "desk", "--from", "desk.json", *sources))
    assert command[-2:] == ["--out", "desk-2.json"]
    assert nlt(*command, "--model", "none", "--dry-run").code == 0


@pytest.mark.skipif(sys.platform == "win32", reason="It runs a POSIX shell")
def test_the_printed_mlflow_command_has_telemetry_off(capsys, monkeypatch):
    monkeypatch.setattr("nlt_dspy.program.opening.store_name", lambda: "sqlite:///my runs.db")
    tell_where(None, "1")
    command = capsys.readouterr().err.partition(": ")[2]
    Path("mlflow").write_text('#!/bin/sh\necho "$MLFLOW_DISABLE_TELEMETRY $1 $3"')
    Path("mlflow").chmod(0o700)
    ran = subprocess.run(command, shell=True, env={"PATH": str(Path.cwd())}, capture_output=True, text=True)
    assert ran.stdout == "true ui sqlite:///my runs.db\n"
