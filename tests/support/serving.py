"""A real `nlt serve` on loopback."""

import os
import subprocess
from contextlib import contextmanager

import httpx
from fastapi.testclient import TestClient

from nlt_dspy.serve.app import make_app
from support.command import NLT


@contextmanager
def serving(*arguments, token="", key=""):
    command, env = [NLT, "serve", *map(str, arguments), "--port", "0"], {"NLT_TOKEN": token, "NLT_UPSTREAM_KEY": key}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                client.process, client.api = process, f"{url}/v1"
                yield client
        finally:
            process.kill()


def in_process(service, **options):
    """A client of the same routes, with no new process. Use it in a `with` if the service has an upstream."""
    return TestClient(make_app(service), base_url="http://127.0.0.1", **options)
