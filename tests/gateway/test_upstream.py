"""What reaches the upstream: keys, other routes and compressed bodies. And what happens when it is silent."""

import asyncio
import gzip
import http.client
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import openai
import pytest
import zstandard
from starlette.exceptions import HTTPException
from support.command import SHOP
from support.serving import serving

import nlt_dspy as nlt
from nlt_dspy import limits
from nlt_dspy.serve.bodies import ByteLimit

pytestmark = [pytest.mark.slow, pytest.mark.model]
CHAT, TOKEN, KEY, SILENCE = "/v1/chat/completions", "a-token-for-tests", "the-operators-key", 1.5
TOOLS = [
    {"type": "function", "function": {"name": tool.name.lower().replace(" ", "_"), "description": tool.description}}
    for tool in nlt.load(SHOP, "none").tools
]
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Where is my parcel?"}], "tools": TOOLS}
BODY = json.dumps(ASKED).encode()
PACKERS = {"gzip": gzip.compress, "zstd": zstandard.compress}


class Recorder(BaseHTTPRequestHandler):
    def answer(self):
        manner = self.headers.get("x-manner")
        if manner == "hung":
            self.server.closing.wait()
            return
        body = self.chunks() if self.headers["transfer-encoding"] else self.rfile.read(self.length())
        self.server.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
        pieces = [b" "] * (4 if manner else 0) + [b"{}"]
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(b"".join(pieces))))
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)
            if manner == "stalls":
                self.server.closing.wait()
                return
            time.sleep(SILENCE / 3 if manner else 0)

    def length(self):
        return int(self.headers["content-length"] or 0)

    def chunks(self):
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass

    do_GET = do_POST = do_DELETE = do_PATCH = answer


@pytest.fixture(scope="module")
def gateway():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.seen, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/team/v1?api-version=1&key={KEY}"
        options = "--upstream", url, "--top", 1, "--upstream-timeout", SILENCE
        with serving(SHOP, *options, token=TOKEN, key=KEY) as running:
            running.seen = server.seen
            yield running
        server.closing.set()
        server.shutdown()


def sent_as_typed(gateway, method, path):
    """httpx would tidy the path."""
    connection = http.client.HTTPConnection(gateway.base_url.host, gateway.base_url.port)
    connection.request(method, path, headers={"x-api-key": TOKEN})
    status = connection.getresponse().status
    connection.close()
    return status


def not_narrowed(gateway):
    lines = gateway.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("nlt_requests_not_narrowed_total"))


@pytest.mark.parametrize("header", ["x-nlt-token", "x-api-key", "api-key"])
def test_the_token_may_come_in_any_clients_header_and_the_operators_key_takes_its_place(gateway, header):
    others = {"authorization": "Bearer theirs", "x-http-method-override": "GET"}
    assert gateway.post(CHAT, json=ASKED, headers=others | {header: "wrong"}).status_code == 401
    assert gateway.post(CHAT, json=ASKED, headers=others | {header: TOKEN}).status_code == 200
    seen = gateway.seen[-1]
    assert seen.headers.get_all("authorization") == [f"Bearer {KEY}"] and "x-http-method-override" not in seen.headers
    assert TOKEN not in str(seen.headers) and seen.path == f"/team/v1/chat/completions?api-version=1&key={KEY}"


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "/v1/models"), ("POST", "/v1/messages"), ("POST", "/v1/messages/count_tokens")]
)
def test_anthropics_api_gets_the_key_in_its_own_header(gateway, method, path):
    headers = [("anthropic-version", "2023-06-01"), ("anthropic-beta", "a"), ("anthropic-beta", "b")]
    gateway.request(method, path, headers=[*headers, ("x-api-key", TOKEN)])
    assert gateway.seen[-1].headers.get_all("x-api-key") == [KEY]
    assert gateway.seen[-1].headers.get_all("anthropic-beta") == ["a", "b"]


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("DELETE", "/v1/files/file-1"),
        ("GET", CHAT),  # It lists the stored completions.
        ("POST", f"{CHAT}/"),
        ("DELETE", "/v1/models/ft%3Aorg%2Fmine"),
        ("GET", "/v1/models%3F"),
        ("PATCH", "/v1/responses"),
    ],
)
def test_another_route_goes_on_as_typed_with_no_key_of_the_operators(gateway, method, path):
    assert sent_as_typed(gateway, method, f"{path}?limit=2&key={TOKEN}") == 200
    seen = gateway.seen[-1]
    assert (seen.method, seen.path) == (method, f"/team{path}?api-version=1&limit=2")
    assert KEY not in str(seen.headers) and TOKEN not in str(seen.headers)


@pytest.mark.parametrize("path", ["/v1/../admin", "/v1/models/%2e%2e/%2E%2E/admin", "/v1/..%5Cadmin", "/v1%2Ffiles"])
def test_a_path_cannot_leave_the_upstreams_address(gateway, path):
    before = len(gateway.seen)
    assert sent_as_typed(gateway, "GET", path) == 400 and len(gateway.seen) == before


def test_an_upload_past_the_gateways_limit_goes_on_with_the_callers_key(gateway):
    content = bytes(range(256)) * (limits.GATEWAY_BODY_BYTES // 256 + 1)
    client = openai.OpenAI(base_url=gateway.api, api_key="theirs", default_headers={"x-nlt-token": TOKEN})
    client.files.create(file=("rows.bin", content), purpose="batch")
    seen = gateway.seen.pop()
    assert seen.headers["content-type"].startswith("multipart/form-data; boundary=") and content in seen.body
    assert seen.headers["authorization"] == "Bearer theirs" and TOKEN not in str(seen.headers)
    gateway.post("/v1/uploads", content=iter([b"in ", b"chunks"]))
    assert gateway.seen[-1].body == b"in chunks"
    assert gateway.get("/v1/files", headers={"authorization": "Bearer theirs"}).status_code == 401


@pytest.mark.parametrize("encoding", PACKERS)
@pytest.mark.parametrize("padding", [0, 2 * limits.LARGE_BODY_BYTES])
def test_a_compressed_body_is_narrowed(gateway, encoding, padding):
    packed = PACKERS[encoding](BODY[:50]) + PACKERS[encoding](BODY[50:] + b" " * padding)
    assert gateway.post(CHAT, content=packed, headers={"content-encoding": encoding.upper()}).status_code == 200
    seen = gateway.seen[-1]
    assert len(json.loads(seen.body)["tools"]) < len(TOOLS) and "content-encoding" not in seen.headers


@pytest.mark.parametrize("encoding", PACKERS)
def test_the_limit_holds_for_the_unpacked_body(gateway, encoding):
    packed = PACKERS[encoding](b" " * (limits.GATEWAY_BODY_BYTES + 1))
    assert gateway.post(CHAT, content=packed, headers={"content-encoding": encoding}).status_code == 413


@pytest.mark.parametrize(
    ("encoding", "body"),
    [("br", b"\x0b\x01"), ("gzip", gzip.compress(BODY)[:-20]), ("zstd", BODY[:-20])],
    ids=["unknown", "cut gzip", "no zstd"],
)
def test_a_body_that_cannot_be_unpacked_goes_on_as_it_came_and_is_counted(gateway, encoding, body):
    before, headers = not_narrowed(gateway), {"content-encoding": encoding}
    assert gateway.post(CHAT, content=body, headers=headers).status_code == 200
    assert (gateway.seen[-1].body, gateway.seen[-1].headers["content-encoding"]) == (body, encoding)
    assert not_narrowed(gateway) == before + 1
    assert gateway.post("/select", content=body, headers=headers).status_code == 415


@pytest.mark.parametrize("padding", [0, 30 * 2**20], ids=["taken", "never taken"])
def test_a_silent_upstream_gives_504(gateway, padding):
    reply = gateway.post("/v1/embeddings", content=BODY + b" " * padding, headers={"x-manner": "hung"})
    assert reply.status_code == 504 and "--upstream-timeout" in reply.json()["error"]["message"]


def test_a_reply_may_last_longer_than_the_silence_but_one_that_stalls_is_broken_off(gateway):
    assert gateway.get("/v1/batches", headers={"x-manner": "slow"}).json() == {}
    with pytest.raises(httpx.RemoteProtocolError):
        gateway.get("/v1/batches", headers={"x-manner": "stalls"})


def test_large_bodies_wait_for_room_and_leave_some_for_smaller_ones():
    async def crowd():
        room = ByteLimit(places=9, queue=1, size=100)
        await room.take("first", 40)
        second = asyncio.create_task(room.take("second", 40))
        await asyncio.sleep(0)
        await room.take("smaller", 10)
        with pytest.raises(HTTPException, match="503"):
            await room.take("third", 40)
        assert not second.done()
        room.keep("first", 0)
        await asyncio.wait_for(second, 5)

    asyncio.run(crowd())
