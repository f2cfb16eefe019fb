"""A slow or failing server must not stall a selection, nor cost work that was paid for."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import world
from support.command import at, nlt
from support.scripted import STATUS, TOOLS, grid_for
from support.server import HANG, ChatServer, Fault, Say

import nlt_dspy
from nlt_dspy import lab, limits
from nlt_dspy.agent.execution import Executor
from nlt_dspy.concurrency import off_loop, stop_if_abandoned
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.spending.meter import Meter
from nlt_dspy.lm import health as outages
from nlt_dspy.tools.tool import Call


@pytest.fixture
def endless():
    """Its reply never ends. `piece` is sent again and again, `pause` seconds apart."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
            with suppress(ConnectionError):
                while True:
                    server.sent += self.wfile.write(server.piece)
                    time.sleep(server.pause)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.sent, server.piece, server.pause = f"http://127.0.0.1:{server.server_port}/v1", 0, b" ", 0.02
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_deadline_ends_a_trickle(endless):
    ran = nlt("select", world.task_folder(), "Hi", *at(endless), "--deadline", 0.3)
    assert ran.code == 1
    assert "deadline of 0.3 s" in ran.err


def test_the_timeout_is_for_the_whole_reply(endless):
    with pytest.raises(nlt_dspy.ModelError, match="No whole reply"):
        world.selector(ChatServer.lm(endless, timeout=0.3, num_retries=0))("Hi")


@pytest.mark.slow
def test_waiting_behind_our_own_requests_is_no_timeout():
    arrived, turns = threading.Semaphore(0), [threading.Event() for _ in range(7)]

    def one_at_a_time(_):
        number = len(server.requests) - 1
        arrived.release()
        turns[number].wait(20)
        time.sleep(0.5)
        turns[number + 1].set()
        return grid_for(STATUS)

    with ChatServer(one_at_a_time) as server, ThreadPoolExecutor(6) as pool:
        selector, selections = nlt_dspy.Selector(TOOLS, lm=server.lm(timeout=2, num_retries=0)), []
        for number in range(6):
            selections.append(pool.submit(selector, f"Where is order {number}?"))
            assert arrived.acquire(timeout=20)
        turns[0].set()
        assert [selection.result().tools for selection in selections] == [[STATUS]] * 6


@pytest.mark.slow
def test_replies_to_later_requests_do_not_keep_a_hung_one_waiting():
    with ChatServer([HANG, grid_for(STATUS)]) as server, ThreadPoolExecutor(1) as pool:
        selector = nlt_dspy.Selector(TOOLS, lm=server.lm(timeout=1, num_retries=0))
        hung = pool.submit(selector, "Hi")
        while not hung.done() and len(server.requests) < 400:
            time.sleep(0.05)
            if server.requests:
                selector("Where is it?")
        assert "No whole reply" in str(hung.exception(0))


@pytest.mark.slow
@pytest.mark.parametrize("metered", [False, True])
def test_a_model_that_writes_on_and_on_is_cut_off_and_corrected(metered):
    def reply(body):
        if "cannot be used" in str(body["messages"]):
            return grid_for(STATUS)
        limited = body.get("max_tokens") or body.get("max_completion_tokens")
        return Say("First, roast the bones", finish_reason="length") if limited else HANG

    with ChatServer(reply) as server:
        lm = server.lm(timeout=1, num_retries=1)
        selector = nlt_dspy.Selector(TOOLS, lm=Meter().wrap(lm) if metered else lm)
        assert selector("A recipe for stock? And where is my order?").tools == [STATUS]
    assert [any(key.startswith("max_") for key in body) for body in server.requests] == [False, True, False]
    second = server.requests[-1]["messages"]
    assert "roast" not in str(second) and f"{STATUS} – <YES or NO>" in second[-1]["content"]


@pytest.mark.slow
def test_arguments_that_run_on_are_cut_off_and_asked_for_again():
    def reply(body):
        system, limited = body["messages"][0]["content"], body.get("max_tokens") or body.get("max_completion_tokens")
        if not system.startswith("Find the values"):
            return grid_for(STATUS) if system.startswith("You choose tools") else "In Leeds."
        if "cannot be used" in str(body["messages"]):
            return '[{"order_id": "41"}]'
        return Say('[{"order_id": "41"}, {"order_id"', finish_reason="length") if limited else HANG

    with ChatServer(reply) as server:
        selector = nlt_dspy.Selector(TOOLS, lm=server.lm(timeout=1, num_retries=1))
        answer = nlt_dspy.Agent(selector, {STATUS: lambda order_id: "Leeds"})("Where is order 41?")
    assert [(call.arguments, call.status) for call in answer.calls] == [({"order_id": "41"}, "ok")]


@pytest.mark.slow
def test_a_long_winded_yes_is_cut_to_one_word_after_a_timeout():
    def reply(body):
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        return Say("Yes," + " and" * (limit - 1), finish_reason="length") if limit else HANG

    with ChatServer(reply) as server:
        selector = nlt_dspy.Selector(TOOLS[:1], lm=server.lm(timeout=1, num_retries=1), style="ask")
        assert len(selector("Hi").tools) == 1


def test_a_huge_reply_is_not_read_whole(endless):
    endless.piece, endless.pause = b" " * 2**20, 0
    with pytest.raises(nlt_dspy.ModelError, match="over the limit"):
        world.selector(ChatServer.lm(endless))("Hi")
    assert endless.sent < 2 * limits.REPLY_BYTES


@pytest.mark.model
def test_messages_fall_back_at_once_until_the_server_is_back(monkeypatch):
    lab.compile(
        world.selector(world.model("openai/x"), screen="on"), world.rows(20), optimizer="none", track=False
    ).save("desk.json")
    monkeypatch.setattr(outages, "_PAUSE_SECONDS", 1000)
    with ChatServer(lambda body: world.served(body) if server.up else HANG) as server:
        server.up = False
        selector = nlt_dspy.load("desk.json", server.lm("openai/x"), fallback=True, deadline=2)
        selector.adopt(selector.program.but(sure=None))
        assert [selector("a parcel").source for _ in range(5)] == ["fallback"] * 5
        assert len(server.requests) == 1
        server.up = True
        monkeypatch.setattr(outages, "_PAUSE_SECONDS", 0)
        assert any(time.sleep(0.05) or selector("a parcel").source != "fallback" for _ in range(400))


def test_a_thread_learns_that_nobody_waits_for_it():
    stopped = threading.Event()

    def work():
        try:
            while True:
                time.sleep(0.01)
                stop_if_abandoned()
        finally:
            stopped.set()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(off_loop(work), 0.05))
    assert stopped.wait(30)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [HANG, Fault(503), Fault(429, headers={"Retry-After": 50})], ids=["hung", "503", "429"]
)
def test_an_outage_under_a_time_cap_keeps_the_good_artifact(fault):
    Path("desk.json").write_text("{}")
    with ChatServer(lambda body: world.served(body) if len(server.requests) < 12 else fault) as server:
        ran = nlt("compile", world.task_folder(), *at(server), "--max-time", 8, "--no-track", "--force")
    assert (ran.code, Path("desk.json").read_text()) == (1, "{}")
    assert "resumes" in ran.err


@pytest.mark.slow
def test_a_time_cap_does_not_wait_for_the_proposer():
    with ChatServer([HANG]) as teacher:
        tuned = lab.compile(
            world.selector(), world.rows(), optimizer="copro", teacher=teacher.lm(), max_time=10, track=False
        )
    assert teacher.requests
    assert tuned("a parcel").tools == ["Parcel"]


def test_two_jobs_at_once_keep_their_own_work():
    path = Path("same.sqlite")
    with Journal(path) as first, Journal(path) as second:
        first.put("a", "1")
        first.discard()
        second.put("b", "2")
    with Journal(path) as resumed:
        assert resumed.get("b") == ("2", 0)
        resumed.discard()
    assert not list(Path().iterdir())


def test_select_resumes():
    Path("inbox.txt").write_text("".join(f"parcel {number}\n" for number in range(10)))
    with ChatServer(lambda body: Fault(401) if len(server.requests) == 7 else world.served(body)) as server:
        command = "select", world.task_folder(), "--input", "inbox.txt", "--out", "a.jsonl", "--threads", 1, *at(server)
        assert "6 finished messages" in nlt(*command).err
        assert nlt(*command).code == 0
    assert len(server.requests) == 11
    rows = map(json.loads, Path("a.jsonl").read_text().splitlines())
    assert [row["message"] for row in rows] == Path("inbox.txt").read_text().splitlines()
    assert not list(Path(".nlt").iterdir())


@pytest.mark.parametrize("way", ["run", "arun"])
def test_hung_tools_do_not_pile_up(way):
    released, started = threading.Event(), []
    tool = nlt_dspy.Tool(name="hang", function=lambda: started.append(1) or released.wait())
    executor = Executor(None, 0.1, 100)
    for _ in range(9):
        result = getattr(executor, way)([Call("hang", {})], {"hang": tool})
        [result] = asyncio.run(result) if way == "arun" else result
    released.set()
    assert 4 <= len(started) <= 5
    assert "was not made" in result.result


@pytest.mark.parametrize("count", [3, 40])
def test_an_outage_leaves_selects_file_as_it_was(count):
    Path("inbox.txt").write_text("".join(f"parcel {number}\n" for number in range(count)))
    Path("a.csv").write_text("corrected")
    with ChatServer([HANG]) as server:
        files = "--input", "inbox.txt", "--out", "a.csv", "--force"
        ran = nlt("select", world.task_folder(), *files, "--deadline", 0.1, *at(server))
    assert (ran.code, Path("a.csv").read_text()) == (1, "corrected")


def test_a_call_is_priced_in_the_history_of_the_users_lm():
    with ChatServer([grid_for(STATUS)]) as server:
        lm = server.lm("openai/gpt-4o-mini")
        nlt_dspy.Selector(TOOLS, lm=lm)("Where is it?")
    [entry] = lm.history
    assert entry["cost"] > 0
