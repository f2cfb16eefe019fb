"""The service: as a real `nlt serve`, on loopback in this process, or with no socket at all."""

import os
import socket
import subprocess
import threading
from contextlib import contextmanager

import httpx
import uvicorn
from fastapi.testclient import TestClient

from nlt_dspy.gateway.upstream import Upstream
from nlt_dspy.serve.app import make_app
from nlt_dspy.serve.service import Served, Service
from support.command import NLT


@contextmanager
def serving(*arguments, token="", key=""):
    command, env = [NLT, "serve", *map(str, arguments), "--port", "0"], {"NLT_TOKEN": token, "NLT_UPSTREAM_KEY": key}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            with _client(url, token) as client:
                client.process = process
                yield client
        finally:
            process.kill()


@contextmanager
def on_loopback(service):
    """For clients that need an address. It is seconds quicker than `serving`."""
    server = uvicorn.Server(uvicorn.Config(make_app(service), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            with _client(f"http://127.0.0.1:{listener.getsockname()[1]}", service.token) as client:
                client.service = service
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


def in_process(service):
    """Use it in a `with` if the service has an upstream."""
    return TestClient(make_app(service), base_url="http://127.0.0.1")


def gateway_to(provider, selector, host="127.0.0.1", **settings):
    """`host` is only what the gateway takes the provider for: requests still go to loopback."""
    upstream = Upstream(provider.url)
    upstream.host = host
    return Service(Served(selector), upstream=upstream, **settings)


def metric(client, name):
    return next(float(line.split()[-1]) for line in client.get("/metrics").text.splitlines() if line.startswith(name))


@contextmanager
def _client(url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
        client.api = f"{url}/v1"
        yield client
