"""A real `nlt serve` on loopback, in front of a scripted model server."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from support import world
from support.command import SHOP, at, nlt
from support.server import ChatServer, Fault
from support.serving import serving

from nlt_dspy import lab, limits

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-tests"
HISTORY = [{"role": "user", "content": "Earlier, in a café"}]


class Model:
    """Holds back its reply to a message that says "slowly" until it is released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, body):
        system, message = body["messages"][0]["content"], body["messages"][-1]["content"]
        if "slowly" in message:
            self.reached.set()
            self.released.wait(60)
        if "locked" in message:
            return Fault(401, "bad key \ud83d")
        if "about to use a tool" in system:
            return "Yes"
        return world.served(body) if system.startswith("You choose tools") else "It is on its way \ud83d"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    desk = world.task_folder(tmp_path_factory.mktemp("desk"))
    (desk / "tools.py").write_text("def parcel():\n    return 'Arrives Thursday'\n")
    return desk


@pytest.fixture(scope="module")
def client(folder):
    options = "--tools", folder / "tools.py", "--log", folder / "log.jsonl"
    with ChatServer(Model()) as server, serving(folder, *at(server), *options, token=TOKEN) as running:
        running.model_requests = server.requests
        yield running


def test_select_gives_tools_and_scores_and_passes_on_the_history(client):
    found = client.post("/select", json={"message": "a refund and a human", "history": HISTORY}).json()
    assert (found["tools"], found["source"], list(found["scores"])) == (["Refund", "Human"], "lm", list(world.TOOLS))
    assert "in a café" in str(client.model_requests[-1]["messages"])


def test_a_body_that_curl_labels_as_a_form_is_read_as_json(client):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.post("/select", content='{"message": "a parcel"}', headers=form).json()["tools"] == ["Parcel"]


def test_ask_runs_the_tools_and_answers(client):
    found = client.post("/ask", json={"message": "a parcel"}).json()
    assert found["text"].startswith("It is on its way") and found["selection"]["tools"] == ["Parcel"]
    assert found["calls"] == [{"name": "Parcel", "arguments": {}, "status": "ok", "result": "Arrives Thursday"}]


@pytest.mark.parametrize("given", [b"", b"Bearer wrong", b"Basic " + TOKEN.encode(), b"Bearer caf\xe9"])
def test_work_and_metrics_need_the_token_and_health_does_not(client, given):
    for method, path in (("POST", "/select"), ("POST", "/select/"), ("POST", "/ask"), ("GET", "/metrics")):
        reply = client.request(method, path, json={"message": "hi"}, headers={"Authorization": given})
        assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert client.get("/health", headers={"Authorization": given}).json() == {"status": "ok"}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_413(client, chunked):
    def status(size):
        body = b'{"message": "hi"}'.ljust(size)
        return client.post("/select", content=iter([body[:9], body[9:]]) if chunked else body).status_code

    most = limits.BODY_BYTES
    assert (status(most + 1), status(5 * most), status(most)) == (413, 413, 200)


BAD_BODIES = {
    "empty": b"",
    "cut off": b'{"message": "hi',
    "not text": b'{"message": "\xff"}',
    "a list": b"[]",
    "a number": b'{"message": 7}',
    "a huge number": b'{"message": %s}' % (b"7" * 5000),
    "blank": b'{"message": " "}',
    "too long": b'{"message": "%s"}' % (b"a" * (limits.MESSAGE_CHARS + 1)),
    "unknown key": b'{"message": "hi", "\\ud83d": 1}',
    "bad turn": b'{"message": "hi", "history": ["hello"]}',
    "deep": b"[" * 100_000,
}


@pytest.mark.parametrize("kind", BAD_BODIES)
def test_a_bad_body_gets_422_and_a_short_reason(client, kind):
    reply = client.post("/select", content=BAD_BODIES[kind])
    assert reply.status_code == 422 and 20 < len(reply.json()["detail"]) < 300


def test_history_nested_to_the_edge_of_the_stack_gets_422(client):
    for depth in range(900, 1000, 3):
        body = '{"message": "hi", "history": [{"role": %s}]}' % ("[" * depth + "]" * depth)
        assert client.post("/select", content=body).status_code == 422


def test_half_a_surrogate_pair_is_replaced(client):
    found = client.post("/select", content='{"message": "a parcel \\ud83d"}').json()
    assert (found["message"], found["tools"]) == ("a parcel ?", ["Parcel"])


def test_a_model_that_fails_is_502(client):
    reply = client.post("/select", json={"message": "locked"})
    assert reply.status_code == 502 and "bad key" in reply.json()["detail"]


def test_metrics_count_requests_and_tools(client):
    def counts():
        lines = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines())
        names = 'nlt_requests_total{route="/select",status="200"}', 'nlt_tools_selected_total{tool="Human"}'
        return [float(lines.get(name, 0)) for name in names]

    before = counts()
    for message in ("a human", "lunch", ""):
        client.post("/select", json={"message": message})
    assert counts() == [before[0] + 2, before[1] + 1]


def test_the_decision_log_is_a_data_file(client, folder):
    messages = [f"parcel {n}\n\u2028é" for n in range(30)]
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda text: client.post("/select", json={"message": text, "history": HISTORY}), messages))
    logged = [(row.message, row.tools, row.history) for row in lab.read_data(folder / "log.jsonl")[-30:]]
    assert sorted(logged) == [(message, ["Parcel"], HISTORY) for message in sorted(messages)]


def test_a_full_queue_gets_503_and_what_was_accepted_is_answered_before_shutdown(folder):
    model, small = Model(), ("--concurrency", 1, "--queue", 1)
    with ChatServer(model) as server, serving(folder, *at(server), *small) as client, ThreadPoolExecutor(3) as pool:
        sent = [pool.submit(client.post, "/select", json={"message": "a parcel, slowly"}) for _ in range(3)]
        refused = next(as_completed(sent)).result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert model.reached.wait(60) and client.get("/health").status_code == 200 and len(server.requests) == 1
        client.process.terminate()
        with suppress(httpx.TransportError):
            while True:  # Until it takes no more.
                client.get("/health")
        model.released.set()
        assert sorted(own.result().status_code for own in sent) == [200, 200, 503]
        assert (client.process.wait(60), client.process.stderr.read()) == (0, "")


def test_the_screen_alone_answers_with_no_token():
    with serving(SHOP, "--model", "none") as client:
        asked = {"message": "Where is my parcel?"}
        found = client.post("/select", json=asked).json()
        assert (found["tools"], found["source"]) == (["Order status"], "screen")
        assert client.post("/ask", json=asked).status_code == 404


def test_the_screen_can_answer_when_the_model_is_down():
    with ChatServer([Fault(503, headers={"Retry-After": 0})]) as server:
        selector = world.selector(world.model("openai/served"), screen="on")
        lab.compile(selector, world.rows(), optimizer="none", track=False, progress=False).save("desk.json")
        never_sure = json.loads(Path("desk.json").read_text()) | {"sure": None}
        Path("desk.json").write_text(json.dumps(never_sure))
        with serving("desk.json", *at(server), "--fallback") as client:
            found = client.post("/select", json={"message": "Note 99: about a parcel"}).json()
        assert (found["tools"], found["source"]) == (["Parcel"], "fallback") and server.requests


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_any_address_but_loopback_is_refused_without_a_token(host, monkeypatch):
    monkeypatch.setenv("NLT_TOKEN", " ")
    ran = nlt("serve", "missing.json", "--host", host)  # With no program, nothing could be bound.
    assert ran.code == 2 and "NLT_TOKEN" in ran.err


def test_a_service_that_cannot_start_says_why():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve = "serve", SHOP, "--model", "none", "--port", taken.getsockname()[1]
        for arguments, code, said in [
            ([], 1, "Choose another --port"),
            (["--log", "."], 2, "--log"),
            (["--tools", SHOP / "tools.py"], 2, "needs a model"),
        ]:
            ran = nlt(*serve, *arguments)
            assert ran.code == code and said in ran.err
