"""A service that runs for weeks: what it records, drift, and taking up a new program."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import world
from support.command import SHOP, nlt
from support.provider import Answer, Provider, names
from support.server import Fault
from support.serving import in_process

import nlt_dspy
from nlt_dspy import lab
from nlt_dspy.gateway.chat_log import ChatLog
from nlt_dspy.gateway.upstream import Upstream
from nlt_dspy.serve.reloading import Watcher
from nlt_dspy.serve.service import Served, Service
from nlt_dspy.settings import digest

pytestmark = pytest.mark.model
CHAT = "/v1/chat/completions"
TOOLS = [
    {"type": "function", "function": {"name": tool.name.lower().replace(" ", "_"), "description": tool.description}}
    for tool in nlt_dspy.load(SHOP, "none").tools
]
STRANGE = [
    f"{verb} {thing}"
    for verb in ("Explain", "Please debug", "Summarise the research on")
    for thing in ("mitochondrial DNA repair", "my Kubernetes ingress", "Byzantine tax law", "tensor calculus")
]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.json"
    rows = lab.read_data(next(SHOP.glob("train.*")))
    lab.compile(nlt_dspy.load(SHOP, "none"), rows, track=False, progress=False).save(path)
    return path


def asking(text, tools=TOOLS, **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "tools": tools, **more}


def service_of(program, provider=None, **settings):
    upstream = provider and Upstream(provider.url)
    return Service(Served(nlt_dspy.load(program, "none")), upstream=upstream, **settings)


def log_at(name):
    return ChatLog(Path(name), "--log")


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def metric(client, name, **labels):
    samples = (own for family in text_string_to_metric_families(client.get("/metrics").text) for own in family.samples)
    [value] = [own.value for own in samples if own.name == f"nlt_{name}" and labels.items() <= own.labels.items()]
    return value


@pytest.mark.parametrize("stream", [False, True])
def test_both_logs_hold_the_tools_that_were_really_sent_and_each_search(stream):
    replies = [Answer(calls=[("find_tools", {"query": "discounts"})]), Answer(calls=[("discounts", {})]), Fault(429)]
    many = [*TOOLS, *({"type": "function", "function": {"name": f"paint_wall_{n}"}} for n in range(25))]
    with Provider(replies) as provider:
        service = service_of(SHOP, provider, top=1, log=log_at("log.jsonl"), chat_log=log_at("chats.jsonl"))
        with in_process(service) as client:
            client.post(CHAT, json=asking("Where is my parcel?", many, stream=stream), headers={"x-request-id": "r1"})
            client.post(CHAT, json=asking("Can I return it?", many))
        service.pool.shutdown()
    first, second = ([name for name in names(body) if name != "find_tools"] for body in provider.requests[:2])
    [chat], [decision, refused] = lines_of("chats.jsonl"), lines_of("log.jsonl")
    assert chat["sent"] == decision["sent"] == second and len(second) < len(many)
    assert chat["searches"] == [{"query": "discounts", "found": second[len(first) :]}]
    assert (decision["tools"], decision["called"], decision["request_id"]) == (first, ["discounts"], "r1")
    assert (refused["message"], refused["status"]) == ("Can I return it?", 429)
    for log in ("chats.jsonl", "log.jsonl"):
        assert [(row.message, row.tools) for row in lab.read_data(log)] == [("Where is my parcel?", ["discounts"])]
    assert nlt("init", "desk", "--from", "chats.jsonl").code == 0
    assert len(nlt_dspy.load("desk", "none").tools) == len(many)


def test_the_decision_log_holds_what_tool_calling_mode_chose():
    tools = [{"type": "function", "function": {"name": n, "description": d}} for n, d in world.TOOLS.items()]
    with in_process(Service(Served(world.selector()), log=log_at("log.jsonl"))) as client:
        reply = client.post(CHAT, json=asking("a parcel", tools))
        client.post(CHAT, json=asking("the weather", tools, stream=True))
    assert lines_of("log.jsonl")[0]["request_id"] == reply.headers["x-request-id"]
    assert [(row.message, row.tools) for row in lab.read_data("log.jsonl")] == [
        ("a parcel", ["Parcel"]),
        ("the weather", []),
    ]


@pytest.mark.parametrize("via", ["select", "gateway"])
def test_drift_shows_in_the_metrics(shop, via):
    usual = [row.message for row in lab.read_data(next(SHOP.glob("test.*")))][:30]
    with (
        Provider([Answer(calls=[("order_status", {})])]) as provider,
        in_process(service := service_of(shop, provider)) as client,
    ):

        def send(text, stranger=None):
            if via == "gateway":
                return client.post(CHAT, json=asking(text, TOOLS + [{"name": stranger}] * bool(stranger)))
            history = [{"role": "assistant", "tool_calls": [{"name": stranger}]}] * bool(stranger)
            return client.post("/select", json={"message": text, "history": history})

        def count(name, **labels):
            service.drift._worker.submit(int).result()  # Messages are counted in the background.
            return metric(client, f"drift_{name}", via=via, **labels)

        assert all(send(text).status_code == 200 for text in usual)
        unlike, status = count("unlike_messages_total"), count("tool_messages_total", tool="Order status")
        assert count("messages_total") == len(usual) and unlike <= len(usual) / 5
        assert 0 < count("doubtful_messages_total") < len(usual) and 0 < count("expected_doubtful_share") < 1
        assert 0 < count("expected_tool_share", tool="Order status") < 0.5
        assert status == len(usual) if via == "gateway" else 0 < status < len(usual) / 2
        assert all(send(text, "teleport").status_code == 200 for text in STRANGE)
        assert count("unlike_messages_total") - unlike >= 0.75 * len(STRANGE)
        assert count("unknown_tool_messages_total") == len(STRANGE)


def watched(source):
    def load():
        selector = nlt_dspy.load(source, "none")
        return Served(selector, None, digest(selector.program))

    told = []
    watcher, service = Watcher(source, load, told.append), Service(load())

    def settle():
        for _ in range(3):
            watcher.check(service)
        return service.served.program.task.name

    return service, settle, told


def renamed(shop, name):
    program = json.loads(shop.read_text())
    program["task"]["name"] = name
    return json.dumps(program)


def test_a_changed_file_is_taken_up_and_a_damaged_or_missing_one_is_not(shop):
    path = Path(shutil.copy(shop, "shop.json"))
    service, settle, told = watched("shop.json")
    first, client = settle(), in_process(service)
    for count, spoil in enumerate([lambda: path.write_text(shop.read_text()[:5000]), path.unlink], 1):
        spoil()
        assert settle() == first and metric(client, "reload_failed") == 1
        assert len(told) == count and "old program is kept" in told[-1] and "shop.json" in told[-1]
        assert client.post("/select", json={"message": "Where is my parcel?"}).json()["tools"] == ["Order status"]
    path.write_text(renamed(shop, "Second"))
    assert settle() == "Second" and metric(client, "reload_failed") == 0
    assert metric(client, "program_info", sha256=service.served.sha256) == 1


def test_an_old_program_is_freed_at_once(shop):
    path = Path(shutil.copy(shop, "shop.json"))
    service, settle, _ = watched("shop.json")
    service.served.selector("Where is my parcel?")
    old = weakref.ref(service.served.selector)
    path.write_text(renamed(shop, "Second"))
    gc.disable()
    try:
        assert settle() == "Second" and old() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_moved_alias_is_taken_up(shop):
    def push(name):
        Path("next.json").write_text(renamed(shop, name))
        assert nlt("registry", "push", "next.json", "--name", "shop", "--alias", "champion").code == 0

    push("First")
    _, settle, told = watched("models:/shop@champion")
    assert settle() == "First" and not told
    push("Second")
    assert settle() == "Second" and len(told) == 1
