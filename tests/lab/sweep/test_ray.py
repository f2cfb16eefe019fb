"""Two real Ray nodes on 127.0.0.1."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import world
from support.command import NLT, nlt
from support.server import ChatServer

from nlt_dspy.lab.measuring.run import read_run

pytest.importorskip("ray")

# `ray start --address` refuses to join a cluster that is held to loopback, so this uses Ray's own test cluster.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "resources": {"TPU": 0}}  # A TPU would be looked up online.
cluster.add_node(**node, include_dashboard=False, no_monitor=True, temp_dir=sys.argv[1])
second = cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.readline()
cluster.remove_node(second, allow_graceful=False)
print("killed", flush=True)
sys.stdin.read()
cluster.shutdown()
"""
SWEEP = """
tasks: [desk]
models: [openai/a, openai/b]
optimizers: [labeled]
styles: [grid]
validation_rows: 10
test_rows: 6
"""

pytestmark = pytest.mark.slow


def on_loopback(home, sink):
    """Ray's defaults reach outside in three ways, even with its usage statistics off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),  # Without that file, the head asks cloud metadata addresses where it runs.
        "RAY_USAGE_STATS_REPORT_URL": sink,  # The head reports once that statistics are off.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Each process would find its address by a route to 8.8.8.8.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_TMPDIR": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
    }


@contextmanager
def two_nodes():
    # Not under tmp_path, which is too long for Ray's socket files.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, ChatServer([""]) as sink:
        environment, folder = on_loopback(Path(home), sink.url), Path(home, "work")
        folder.mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", CLUSTER, f"{home}/ray"]
        with subprocess.Popen(command, env=environment, cwd=folder, start_new_session=True, **pipes) as cluster:
            try:
                yield cluster, environment, folder
            finally:
                with suppress(subprocess.TimeoutExpired):
                    cluster.communicate(timeout=60)
                with suppress(ProcessLookupError):
                    os.killpg(cluster.pid, signal.SIGKILL)


def results(folder):
    """Each trial's program, and what it answered."""
    return {
        trial.name: (
            (trial / "program.json").read_text(),
            (run := read_run(trial)).validation,
            [(own.message, own.tools, own.scores) for own in run.outcomes],
        )
        for trial in Path(folder, "trials").iterdir()
    }


def test_a_cluster_that_loses_a_node_gives_the_results_of_local_workers():
    world.task_folder()
    Path("sweep.yaml").write_text(SWEEP)
    opened, both_busy, waiting = threading.Event(), threading.Event(), []

    def reply(body):
        if not opened.is_set():
            waiting.append(body["model"])
            if len(set(waiting)) > 1:
                both_busy.set()
            opened.wait()
        return world.served(body)

    with ChatServer(reply) as server:
        opened.set()
        options = ["sweep", "sweep.yaml", "--json", "--no-track", "--api-base", server.url]
        assert nlt(*options, "--out", "local").json["ran"] == 2
        opened.clear()
        with two_nodes() as (cluster, environment, workers_folder):
            command = [NLT, *options, "--out", "ray", "--ray", cluster.stdout.readline().strip()]
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as driver:
                try:
                    assert both_busy.wait(180)  # Each node has one CPU, so two trials at once means one on each.
                    shutil.rmtree("desk")
                    Path("sweep.yaml").unlink()
                    print(file=cluster.stdin, flush=True)
                    assert cluster.stdout.readline() == "killed\n"
                    opened.set()
                    swept = json.loads(driver.communicate(timeout=300)[0])
                finally:
                    opened.set()
                    driver.kill()
            assert not list(workers_folder.iterdir())
    assert (swept["ran"], swept["failed"]) == (2, 0), swept["notes"]
    assert results("ray") == results("local")
    asked = Counter(body["model"] for body in server.requests)
    assert asked["a"] != asked["b"]  # One of the two began again.


def test_an_address_where_no_cluster_listens_is_refused():
    world.task_folder()
    Path("sweep.yaml").write_text(SWEEP)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        ran = nlt("sweep", "sweep.yaml", "--no-track", "--ray", f"127.0.0.1:{taken.getsockname()[1]}")
    assert ran.code == 1
    assert "No Ray cluster answers" in ran.err
