import asyncio
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from support.scripted import NAMES, RETURN, STATUS, TOOLS, grid_for, scripted_lm
from support.server import DROP, HANG, ChatServer, Fault, Say, say_grid

import nlt_dspy as nlt

GOOD = grid_for(STATUS)
NOW = {"Retry-After": "0"}
KEY = "made-up-key-0123456789"


@pytest.fixture(params=["sync", "async"])
def select(request):
    def call(server, **options):
        selector = nlt.Selector(TOOLS, lm=server.lm(**options))
        return selector("Where is it?") if request.param == "sync" else asyncio.run(selector.acall("Where is it?"))

    return call


@pytest.mark.parametrize(
    "fault", [Fault(429, "slow down", NOW), Fault(500, headers=NOW), DROP], ids=["429", "500", "dropped"]
)
def test_a_passing_fault_is_retried(select, fault):
    with ChatServer([fault, GOOD]) as server:
        assert select(server).tools == [STATUS]
    assert len(server.requests) == 2


def test_a_lasting_fault_raises_after_the_models_own_number_of_retries(select):
    with ChatServer([Fault(500, "disk on fire", NOW)]) as server, pytest.raises(nlt.ModelError) as caught:
        select(server, num_retries=2)
    assert "disk on fire" in str(caught.value) and "tried 3 times" in str(caught.value)
    assert len(server.requests) == 3 and not isinstance(caught.value, nlt.ReplyError)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (Fault(429, "slow down", {"Retry-After": "86400"}), "86400 s"),
        (Fault(429, {"error": {"message": "No more", "code": "insufficient_quota"}}, NOW), "quota"),
        (Fault(401, "bad key"), "key was refused"),
    ],
    ids=["a day", "quota", "key"],
)
def test_a_fault_that_waiting_cannot_mend_is_not_retried(select, fault, said):
    with ChatServer([fault]) as server, pytest.raises(nlt.ModelError, match=said):
        select(server)
    assert len(server.requests) == 1


def test_a_hang_ends_at_the_timeout(select):
    with ChatServer([HANG]) as server, pytest.raises(nlt.ModelError, match=r"(?i)time"):
        select(server, timeout=0.2, num_retries=0)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Say(None), "no text"),
        (Say(""), "no text"),
        (Say(None, finish_reason="length"), "cut off"),
        (Say(f"{RETURN} – NO\nOrder sta", finish_reason="length"), "cut off"),
    ],
    ids=["null", "empty", "all reasoning", "cut off"],
)
def test_an_empty_or_cut_off_reply_is_retried_once_and_is_never_no(select, reply, said):
    with ChatServer([reply]) as server, pytest.raises(nlt.ReplyError, match=said):
        select(server)
    assert len(server.requests) == 2


@pytest.mark.parametrize("body", [{}, {"choices": []}, {"error": {"message": "upstream failed"}}])
def test_a_200_that_is_no_completion_is_a_model_error(select, body):
    with ChatServer([Fault(200, body)]) as server, pytest.raises(nlt.ModelError):
        select(server, num_retries=0)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, {"error": {"message": "Too long", "code": "context_length_exceeded"}}),
        Fault(400, "the request exceeds the available context size, try increasing it"),
        Fault(500, "Context size has been exceeded."),
    ],
)
def test_a_context_overflow_fails_that_message_only_and_is_not_retried(select, fault):
    with ChatServer([fault]) as server, pytest.raises(nlt.ReplyError, match="shorten the history"):
        select(server)
    assert len(server.requests) == 1


def test_logprobs_are_used_when_sent_and_their_absence_shows(select):
    chances = dict(zip(NAMES, [0.2, 0.7, 0.4], strict=True))
    with ChatServer([say_grid(chances), GOOD]) as server:
        assert select(server).scores == pytest.approx(chances)
        assert select(server).basis == "verdict"
    assert server.requests[0]["top_logprobs"] <= 5


def test_rejected_logprobs_are_not_asked_for_again():
    with ChatServer(lambda body: Fault(400, "unknown field") if body.get("logprobs") else GOOD) as server:
        selector = nlt.Selector(TOOLS, lm=server.lm())
        assert [selector("Where is it?").basis for _ in range(2)] == ["verdict", "verdict"]
    assert [bool(body.get("logprobs")) for body in server.requests] == [True, False, True, False]


def test_another_refusal_is_not_blamed_on_logprobs():
    refusal = Fault(400, "content policy")
    with ChatServer([refusal, say_grid(dict.fromkeys(NAMES, 0.3))]) as server:
        selector = nlt.Selector(TOOLS, lm=server.lm())
        with pytest.raises(nlt.ModelError, match="content policy"):
            selector("Hello")
        assert selector("Hello").basis == "probabilities"


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_key_that_the_server_echoes_stays_out_of_the_error(select, status):
    with ChatServer([Fault(status, f"Incorrect key: {KEY}")]) as server, pytest.raises(nlt.ModelError) as caught:
        select(server, api_key=KEY, num_retries=0)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_one_servers_answer_is_never_served_for_another():
    for tool in (RETURN, STATUS):
        with ChatServer([grid_for(tool)]) as server:
            assert nlt.Selector(TOOLS, lm=server.lm(cache=True))("Hello").tools == [tool]


def test_two_selectors_keep_their_own_models_and_styles_across_threads_and_tasks():
    all_in_flight = threading.Barrier(8, timeout=20)

    def reply(body):
        all_in_flight.wait()
        system, tool = body["messages"][0]["content"], body["messages"][-1]["content"].removeprefix("Message: ")
        if ("YES or NO" in system) != (body["model"] == "grid"):
            return Fault(400, "another selector's prompt")
        return grid_for(tool) if body["model"] == "grid" else f"Tools: {tool}"

    async def as_tasks():
        return await asyncio.gather(*(selector.acall(tool) for selector, tool in jobs))

    with ChatServer(reply) as server, ThreadPoolExecutor(8) as pool:
        selectors = [nlt.Selector(TOOLS, lm=server.lm(f"openai/{kind}"), style=kind) for kind in ("grid", "names")]
        jobs = [(selectors[number % 2], NAMES[number % 3]) for number in range(24)]
        selections = [*pool.map(lambda job: job[0](job[1]), jobs), *asyncio.run(as_tasks())]
    assert [(found.tools, found.usage.calls) for found in selections] == [([tool], 1) for _, tool in jobs] * 2
    assert dspy.settings.adapter is None and dspy.settings.lm is None


def test_the_callers_model_wins_over_the_programs_which_wins_over_dspys():
    given, configured = scripted_lm([], "scripted/given"), scripted_lm([], "scripted/configured")
    assert nlt.Selector(TOOLS).get_lm() is None
    for selector in (nlt.Selector(TOOLS, lm="local"), nlt.Selector(TOOLS, model="Local")):
        assert selector.get_lm().model == "local/HuggingFaceTB/SmolLM2-360M-Instruct"
    with pytest.raises(nlt.InputError, match="Name the server's model"):
        nlt.Selector(TOOLS, api_base="http://127.0.0.1:1/v1").get_lm()
    with dspy.context(lm=configured):
        assert nlt.Selector(TOOLS, lm=given, model="local/saved").get_lm() is given
        assert nlt.Selector(TOOLS, model="local/saved").get_lm().model == "local/saved"
        assert nlt.Selector(TOOLS).get_lm() is configured
        assert nlt.Selector(TOOLS, lm="none").get_lm() is None


@pytest.mark.parametrize(
    ("lm", "api_base", "said"),
    [("", None, "no model"), ("openai/x", "127.0.0.1:8000", "no URL"), ("local/x", "http://127.0.0.1", "no API base")],
)
def test_a_wrong_model_or_api_base_fails_on_loading(lm, api_base, said):
    nlt.Selector(TOOLS).save("shop.json")
    with pytest.raises(nlt.InputError, match=said):
        nlt.load("shop.json", lm, api_base=api_base)
