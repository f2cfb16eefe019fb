"""The gateway with an upstream."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.command import SHOP, nlt
from support.provider import CACHED_TOKENS, INPUT_TOKENS, Answer, Provider
from support.server import ChatServer, Fault, Say
from support.serving import serving

import nlt_dspy
from nlt_dspy import lab

pytestmark = [pytest.mark.slow, pytest.mark.model]
CHAT, TOKEN = "/v1/chat/completions", "a-token-for-tests"
TOOLS = [
    {"type": "function", "function": {"name": tool.name.lower().replace(" ", "_"), "description": tool.description}}
    for tool in nlt_dspy.load(SHOP, "none").tools
]


def asking(text="Where is my parcel?", **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "tools": TOOLS, **more}


def upstream(body):
    return (
        Fault(429, "slow down", {"Retry-After": "7"})
        if body["model"] == "busy"
        else Say(calls=[("discounts", {"a": 1})])
    )


@pytest.fixture(scope="module")
def gateway():
    with ChatServer(upstream) as server, serving(SHOP, "--upstream", server.url, "--top", 1, token=TOKEN) as running:
        running.server = server
        yield running


def test_only_the_tools_change_and_the_reply_comes_back_as_it_is(gateway):
    reply = gateway.post(CHAT, json=asking(model="busy", seed=2**70))
    search = gateway.server.requests[-1]["tools"].pop()
    assert search["function"]["name"] == "find_tools"
    assert gateway.server.requests[-1] == asking(model="busy", seed=2**70, tools=TOOLS[1:2])
    assert (reply.status_code, reply.headers["retry-after"], reply.json()) == (
        429,
        "7",
        {"error": {"message": "slow down"}},
    )
    assert reply.headers["x-nlt-tools"] == "1/6" and reply.headers["x-nlt-tokens-saved"] == "0"


@pytest.mark.parametrize("change", [{"n": 2}, {"messages": 7}, {"messages": []}, {"tool_choice": {"tools": 1}}])
def test_it_fails_open(gateway, change):
    assert gateway.post(CHAT, json=asking(**change)).headers["x-nlt-tools"] == "6/6"
    assert gateway.server.requests[-1] == asking(**change)


def test_the_token_is_never_forwarded_but_a_callers_key_is(gateway):
    gateway.post(CHAT, json=asking())
    gateway.post(CHAT, json=asking(), headers={"Authorization": "Bearer theirs", "X-NLT-Token": TOKEN})
    first, second = (str(headers) for headers in gateway.server.request_headers[-2:])
    assert TOKEN not in first + second and "Bearer theirs" in second
    assert (
        gateway.post(CHAT, json=asking(), headers={"Authorization": "Bearer no"}).json()["error"]["type"]
        == "authentication_error"
    )


def test_an_image_fits_and_a_larger_body_is_refused(gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000_000}}
    assert (
        gateway.post(CHAT, json=asking([{"type": "text", "text": "Where is it?"}, image])).headers["x-nlt-tools"]
        == "1/6"
    )
    assert gateway.post(CHAT, content=b" " * 34_000_000).status_code == 413


def test_shadow_mode_changes_nothing_counts_misses_and_logs_what_compile_reads():
    options = "--top", 1, "--shadow", "--chat-log", "chats.jsonl"
    with (
        ChatServer(upstream) as server,
        serving(SHOP, "--upstream", server.url, *options, token=TOKEN, key="kept-secret") as gateway,
    ):
        requests = [asking(), asking("Is there a promo code?", stream=True)]
        assert [gateway.post(CHAT, json=body).status_code for body in requests] == [200, 200]
        metrics = gateway.get("/metrics").text
    assert server.requests == requests and server.request_headers[0]["authorization"] == "Bearer kept-secret"
    assert "nlt_shadow_calls_total 2.0" in metrics and "nlt_shadow_missed_calls_total 1.0" in metrics
    assert [row.calls for row in lab.read_data("chats.jsonl")] == [[{"name": "discounts", "arguments": {"a": 1}}]] * 2
    assert nlt("init", "desk", "--from", "chats.jsonl").code == 0 and len(nlt_dspy.load("desk", "none").tools) == 6


def test_shadow_mode_reads_anthropics_replies_and_gives_both_bills():
    tools = [tool["function"] | {"input_schema": {"type": "object"}} for tool in TOOLS]
    requests = [asking(tools=tools), asking("Is there a promo code?", tools=tools, stream=True)]
    options = "--top", 1, "--shadow", "--chat-log", "chats.jsonl", "--cache-price", 0.5
    with (
        Provider([Answer("", [("discounts", {"a": 1})], "Hm")]) as server,
        serving(SHOP, "--upstream", server.url, *options) as gateway,
    ):
        assert [gateway.post("/v1/messages", json=body).status_code for body in requests] == [200, 200]
        lines = gateway.get("/metrics").text.splitlines()
    metrics = {line.split()[0]: float(line.split()[1]) for line in lines if line.startswith("nlt_") and "{" not in line}
    assert server.requests == requests and metrics["nlt_shadow_missed_calls_total"] == 1
    paid, planned = metrics["nlt_bill_without_gateway_total"], metrics["nlt_bill_with_gateway_total"]
    assert paid == 2 * (INPUT_TOKENS - CACHED_TOKENS / 2)
    assert planned > 0 and metrics["nlt_tokens_saved_total"] == pytest.approx(paid - planned)
    assert [row.calls for row in lab.read_data("chats.jsonl")] == [[{"name": "discounts", "arguments": {"a": 1}}]] * 2


def test_a_chunk_is_passed_on_at_once_and_hanging_up_cancels_the_upstream():
    cancelled = threading.Event()

    class Endless(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
            self.connection.settimeout(30)
            with suppress(ConnectionResetError):
                self.connection.recv(1)  # It returns when the gateway hangs up.
            cancelled.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), Endless) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with serving("--upstream", f"http://127.0.0.1:{server.server_port}") as gateway:
            body, seen = json.dumps(asking()), b""
            with socket.create_connection(("127.0.0.1", gateway.base_url.port), 30) as caller:
                request = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
                caller.sendall(request.encode())
                while b"first" not in seen:
                    seen += caller.recv(1000) or pytest.fail(str(seen))
            assert cancelled.wait(30)


def test_half_of_a_surrogate_pair_is_narrowed_too(gateway):
    assert gateway.post(CHAT, content=json.dumps(asking("Where is my parcel? \ud83d"))).headers["x-nlt-tools"] == "1/6"
