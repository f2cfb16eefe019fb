"""/ask on a real server: no call is forgotten, and none runs twice."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from starlette.exceptions import HTTPException
from support import world
from support.command import at
from support.server import ChatServer, Fault
from support.serving import serving

from nlt_dspy.serve.guard import json_reply
from nlt_dspy.serve.idempotency import Replies

TOOLS = """
import itertools
_count = itertools.count(1)
def parcel(): return next(_count)
def refund(due_date: str = ""): return "Refunded"
def human(): return "Soon"
def approve(call): return {"Parcel": True, "Refund": False}[call.name]
"""


class Model:
    def __init__(self):
        self.reached, self.released, self.is_down = threading.Event(), threading.Event(), False
        self.asked = []

    def __call__(self, body):
        system, message = body["messages"][0]["content"], body["messages"][-1]["content"]
        self.asked.append(message)
        if self.is_down:
            return Fault(401, "bad key")
        if system.startswith("You choose tools"):
            return world.served(body)
        if system.startswith("Find the values"):
            return "[{}]"
        if "about to use a tool" in system:
            return "Yes"
        if "slowly" in message:
            self.reached.set()
            self.released.wait(60)
        return Fault(401, "bad key") if "unanswered" in message else "Yes"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    desk, model = world.task_folder(tmp_path_factory.mktemp("desk")), Model()
    (desk / "tools.py").write_text(TOOLS)
    with ChatServer(model) as server, serving(desk, *at(server), "--tools", desk / "tools.py", token="t") as running:
        running.model = model
        yield running


def ask(client, message, key=None):
    return client.post("/ask", json={"message": message}, headers={"Idempotency-Key": key or uuid.uuid4().hex})


def count(reply):
    return int(reply.json()["calls"][0]["result"])


@pytest.mark.slow
@pytest.mark.parametrize(("message", "status"), [("a parcel", 200), ("a parcel, unanswered", 502)])
def test_a_retry_gets_the_same_reply_and_runs_nothing(client, message, status):
    first, again = ask(client, message, str(status)), ask(client, message, str(status))
    assert (first.status_code, again.status_code, again.json()) == (status, status, first.json())
    assert ask(client, "another parcel", str(status)).status_code == 422
    assert count(client.post("/ask", json={"message": message})) == count(first) + 1


@pytest.mark.slow
def test_a_failure_before_any_call_may_be_tried_again(client):
    client.model.is_down = True
    failed, client.model.is_down = ask(client, "my parcel", "early"), False
    assert (failed.status_code, failed.json()["calls"]) == (502, [])
    assert ask(client, "my parcel", "early").status_code == 200


@pytest.mark.slow
def test_retries_join_the_work_of_a_client_that_hung_up(client):
    before = count(ask(client, "a parcel"))
    gone = HTTPConnection(client.base_url.host, client.base_url.port)
    gone.request("POST", "/ask", '{"message": "a parcel, slowly"}', {"Idempotency-Key": "gone", "x-nlt-token": "t"})
    assert client.model.reached.wait(30)
    gone.close()
    with ThreadPoolExecutor() as pool:
        retries = [pool.submit(ask, client, "a parcel, slowly", "gone") for _ in range(3)]
        assert ask(client, "another parcel", "gone").status_code == 422
        client.model.released.set()
    assert [count(retry.result()) for retry in retries] == [before + 1] * 3


@pytest.mark.slow
def test_the_files_approve_stops_a_call_and_its_error_is_not_shown(client):
    assert ask(client, "a refund").json()["calls"][0]["status"] == "denied"
    failed = ask(client, "a human")
    assert (failed.status_code, failed.json()["calls"]) == (500, []) and "Human" not in failed.text


def test_memory_is_bounded_and_a_dropped_reply_does_not_run_again():
    async def statuses():
        replies, ran = Replies(most_running=1, kept_bytes=5000), []

        async def work():
            ran.append(1)
            return json_reply("x" * 3000), False

        async def status(key):
            try:
                return (await replies.once(key, "", work)).status_code
            except HTTPException as error:
                return error.status_code

        together = await asyncio.gather(status("a"), status("b"))
        return together + [await status(key) for key in ("b", "a", "b", "")], len(ran)

    assert asyncio.run(statuses()) == ([200, 503, 200, 410, 200, 422], 2)


@pytest.mark.slow
def test_the_caller_may_say_what_day_it_is(client):
    client.post("/ask", json={"message": "a refund", "today": "2019-03-01"})
    assert any("Today is Friday, 2019-03-01." in asked for asked in client.model.asked)
    assert client.post("/ask", json={"message": "a refund", "today": "soon"}).status_code == 422
