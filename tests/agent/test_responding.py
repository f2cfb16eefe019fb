import asyncio
import threading

import dspy
import pytest
from support.scripted import PERSON, STATUS, TOOLS, grid_for, prompt_of, response, scripted_lm
from support.server import ChatServer, Fault, Say

import nlt_dspy as nlt


@pytest.fixture(params=["sync", "async"])
def stream(request):
    async def collect(module, message):
        return [item async for item in module.astream(message)]

    if request.param == "sync":
        return lambda module, message: list(module.stream(message))
    return lambda module, message: asyncio.run(collect(module, message))


def test_the_responder_sees_history_and_results_and_hides_private_reasoning():
    lm = scripted_lm(["<think>Hm.</think> It is in Leeds."])
    history = [{"role": "user", "content": "Order 41"}, {"role": "assistant", "content": "What of it?"}]
    assert nlt.Responder(lm)("Where?", history, {"Status": {"city": "Leeds"}}).text == "It is in Leeds."
    assert [message.role for message in lm.engine.requests[0].messages] == ["user", "assistant", "user"]
    assert 'Status: {"city": "Leeds"}' in prompt_of(lm.engine.requests[0])


def test_an_empty_answer_is_retried_and_a_cut_one_is_marked():
    lm = scripted_lm(["<think>Hm.</think>", response("It is in", finish_reason="length")])
    assert nlt.Responder(lm)("Where?").text == "It is in […]"


def test_dspys_bootstrap_teaches_a_responder():
    lm = scripted_lm(lambda _: "It is in Leeds.")
    example = dspy.Example(message="Where?", results={"Status": "Leeds"}).with_inputs("message", "results")
    tuned = dspy.BootstrapFewShot(metric=lambda *_: True).compile(nlt.Responder(lm), trainset=[example])
    tuned("And now?")
    assert [message.text for message in lm.engine.requests[-1].messages[1:]] == ["It is in Leeds.", "And now?"]


def test_a_responder_with_its_own_model_writes_the_answer(desk):
    own = scripted_lm(["Good day."], "scripted/writer")
    assert desk.agent(None, responder=nlt.Responder(own))("Hello").text == "Good day."
    assert not desk.requests["respond"] and "Shoe Desk" in own.engine.requests[0].system


def test_an_agent_without_any_model_says_so():
    with pytest.raises(nlt.InputError, match="needs a model"):
        nlt.Agent(nlt.Selector(TOOLS, lm="none"))("Hello")


def test_a_draft_is_written_while_the_selector_runs(desk, ask):
    both_running = threading.Barrier(2, timeout=10)
    desk.select = lambda _: (both_running.wait(), grid_for())[1]
    desk.respond = lambda _: (both_running.wait(), "Hello!")[1]
    answer = ask(desk.agent(None, draft=True), "Hello")
    assert (answer.text, len(desk.requests["respond"])) == ("Hello!", 1)


def test_a_draft_is_neither_awaited_nor_used_when_a_tool_is_needed(desk, ask):
    answered = threading.Event()
    desk.needed = [PERSON]
    desk.respond = lambda request: "We ring at 3." if "At 3" in prompt_of(request) else str(answered.wait(20))
    assert ask(desk.agent({PERSON: lambda: "At 3"}, draft=True), "Ring me").text == "We ring at 3."
    answered.set()


@pytest.mark.parametrize("draft", [False, True])
def test_only_the_final_answer_is_streamed(stream, draft):
    def reply(body):
        if body["messages"][0]["content"].startswith("You choose tools"):
            return grid_for(PERSON)
        return "We ring at 3." if "At 3" in body["messages"][-1]["content"] else "A draft."

    with ChatServer(reply) as server:
        agent = nlt.Agent(nlt.Selector(TOOLS, lm=server.lm()), {PERSON: lambda: "At 3"}, draft=draft)
        for _ in range(2):  # The second runs on another event loop.
            *pieces, answer = stream(agent, "Ring me")
            assert (pieces, answer.text) == (["We", " ring", " at", " 3."], "We ring at 3.")


@pytest.mark.parametrize(
    "reply", [Say("<think> Secret plan. </think> It is here."), Say("It is", finish_reason="length"), Say("<3 to you")]
)
def test_the_streamed_pieces_add_up_to_the_answer(stream, reply):
    with ChatServer([reply]) as server:
        *pieces, answer = stream(nlt.Responder(server.lm()), "Where?")
    assert "".join(pieces) == answer.text and len(pieces) > 1


def test_a_model_that_cannot_stream_gives_the_answer_in_one_piece(desk, stream):
    assert stream(desk.agent(None), "Hello")[:-1] == ["Here you are."]


def test_a_stream_is_retried_only_until_text_has_been_shown(stream):
    with ChatServer([Fault(500, headers={"Retry-After": 0}), Say("It is here.", drop_after=2)]) as server:
        responder = nlt.Responder(server.lm())
        with pytest.raises(nlt.ModelError):
            stream(responder, "Where?")
    assert len(server.requests) == 2


def test_a_subclasss_forward_is_honoured_however_the_agent_is_called(desk):
    class Shouting(nlt.Responder):
        def forward(self, message, history=None, results=None):
            return dspy.Prediction(text=super().forward(message, history, results).text.upper())

    class Never(nlt.Selector):
        def forward(self, message, history=None):
            selection = super().forward(message, history)
            selection.tools = []
            return selection

    desk.needed = [STATUS]
    agent = nlt.Agent(Never(TOOLS, lm=desk.lm), responder=Shouting())
    for answer in (agent("Hi"), asyncio.run(agent.acall("Hi")), list(agent.stream("Hi"))[-1]):
        assert answer.text.isupper() and answer.calls == []
