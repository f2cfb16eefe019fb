"""Who may call a service that was started with no NLT_TOKEN."""

import json
import subprocess
from pathlib import Path

import dspy
import httpx
import pytest
from support import world
from support.command import NLT
from support.provider import Answer, Provider
from support.serving import in_process

import nlt_dspy as nlt
from nlt_dspy.errors import InputError
from nlt_dspy.gateway.access import stored_token
from nlt_dspy.gateway.upstream import Upstream
from nlt_dspy.serve.service import Served, Service

CHAT, ASKED = "/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("NLT_TOKEN", raising=False)
    return tmp_path / "nlt" / "token"


def bearer(token_file):
    return {"Authorization": f"Bearer {token_file.read_text().strip()}"}


def test_the_token_is_made_once_for_its_owner_and_its_place_is_told(token_file):
    told = []
    assert stored_token(told.append) == stored_token(told.append) == token_file.read_text().strip()
    assert str(token_file) in told[0] and token_file.read_text().strip() not in told[0]
    assert (token_file.stat().st_mode & 0o777, list(token_file.parent.iterdir())) == (0o600, [token_file])
    token_file.chmod(0o644)
    with pytest.raises(InputError, match="others can read it"):
        stored_token(told.append)


def test_running_tools_needs_the_token_and_selecting_does_not(token_file):
    Path("tools.py").write_text("def parcel():\n    open('ran', 'w').close()\n")
    selector = world.selector()
    client, asked = in_process(Service(Served(selector, nlt.Agent(selector, "tools.py")))), {"message": "a parcel"}
    assert client.post("/select", json=asked).json()["tools"] == ["Parcel"]
    assert client.post("/ask", json=asked).status_code == 401 and not Path("ran").exists()
    client.post("/ask", json=asked, headers=bearer(token_file))
    assert Path("ran").exists()


@pytest.mark.parametrize(("key", "query"), [("secret", ""), (None, "?key=secret")])
def test_a_gateway_that_lends_a_key_needs_the_token_and_does_not_pass_it_on(token_file, key, query):
    with Provider([Answer("Hello")]) as provider:
        service = Service(Served(world.selector()), upstream=Upstream(provider.url + query, key))
        with in_process(service) as client:
            assert client.post(CHAT, json=ASKED).status_code == 401 and not provider.requests
            assert client.post(CHAT, json=ASKED, headers=bearer(token_file)).status_code == 200
    assert "secret" in str([provider.paths, provider.request_headers])
    assert token_file.read_text().strip() not in str(provider.request_headers)


def test_a_gateway_that_passes_on_the_callers_key_needs_none(token_file):
    with Provider([Answer("Hello")]) as provider:
        service = Service(Served(world.selector()), upstream=Upstream(provider.url + "?api-version=1"))
        with in_process(service) as client:
            assert client.post(CHAT, json=ASKED).status_code == 200 and not token_file.exists()


@pytest.mark.parametrize(
    ("options", "variable", "status"),
    [
        ({}, "", 401),
        ({"api_base": "http://127.0.0.1:9/v1", "api_key": "secret"}, "", 401),
        ({"api_base": "http://127.0.0.1:9/v1"}, "secret", 401),
        ({"api_base": "http://127.0.0.1:9/v1"}, "", 200),
    ],
)
def test_tool_calling_needs_the_token_once_a_program_has_a_model_with_a_key(options, variable, status, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", variable)
    service = Service(Served(world.selector()))
    service.take_up(Served(world.selector(dspy.LM("openai/m", **options))))
    assert in_process(service).get("/v1/models").status_code == status  # This route calls no model.


@pytest.mark.parametrize(("model", "variable"), [("gemini/m", "GOOGLE_API_KEY"), ("typesafe:m", "TYPESAFE_API_KEY")])
def test_a_key_counts_under_each_name_that_its_provider_reads(model, variable, monkeypatch):
    monkeypatch.setenv(variable, "secret")
    service = Service(Served(world.selector(dspy.LM(model, api_base="http://127.0.0.1:9/v1"))))
    assert in_process(service).get("/v1/models").status_code == 401


def test_another_sites_page_or_name_is_refused():
    client = in_process(Service(Served(world.selector())))
    origins = {"http://localhost:3000": 200, "https://shop.example": 403, "http://[": 403}
    hosts = {"localhost:8000": 200, "[::1]:8000": 200, "shop.example:8000": 421, "[": 421}
    for header, cases in (("Origin", origins), ("Host", hosts)):
        for value, status in cases.items():
            assert client.post("/select", json={"message": "Hi"}, headers={header: value}).status_code == status
            assert client.get("/docs", headers={header: value}).status_code == status


@pytest.mark.slow
def test_the_mcp_proxy_on_a_port_needs_the_same_token(token_file):
    Path("servers.json").write_text(json.dumps({"mcpServers": {"gone": {"command": "false"}}}))
    with subprocess.Popen([NLT, "mcp", "servers.json", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            with httpx.Client(trust_env=False, timeout=60) as client:
                assert client.post(url, json={}).status_code == 401
                assert client.post(url, json={}, headers=bearer(token_file)).status_code == 400
        finally:
            process.kill()
