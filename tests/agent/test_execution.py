import asyncio
import sys
import threading

import pytest
from support.scripted import NAMES, PERSON, RETURN, STATUS

import nlt_dspy as nlt


@pytest.fixture
def agent_of(desk):
    """An agent whose tools take no arguments, and whose model selects those that have a function."""

    def make(functions, **options):
        desk.needed = list(functions)
        return desk.agent(functions, catalog=NAMES, **options)

    return make


def test_sync_and_async_tools_all_run_at_once(agent_of, ask):
    all_running = threading.Barrier(3, timeout=10)

    async def awaited():
        return await asyncio.to_thread(all_running.wait)

    answer = ask(agent_of({RETURN: lambda: all_running.wait(), STATUS: awaited, PERSON: awaited}), "Everything")
    assert [(call.name, call.status) for call in answer.calls] == [(name, "ok") for name in NAMES]


def test_an_async_tool_runs_from_a_blocking_call_inside_a_running_loop(agent_of):
    async def tool():
        return "Soon"

    async def notebook():
        return agent_of({PERSON: tool})("A person")

    assert asyncio.run(notebook()).calls[0].result == "Soon"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: {}["41"], "KeyError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: next(iter([])), "had an error"),
    ],
)
def test_a_failure_is_a_result_and_is_not_retried(desk, agent_of, ask, fault, said):
    tries = []
    answer = ask(agent_of({STATUS: lambda: (tries.append(1), fault()), PERSON: lambda: "Soon"}, timeout=5), "Both")
    assert ([call.status for call in answer.calls], tries) == (["failed", "ok"], [1])
    assert said in desk.told and "Soon" in desk.told


def test_a_hung_tool_times_out_without_holding_up_the_answer(desk, agent_of, ask):
    release = threading.Event()
    answer = ask(agent_of({STATUS: lambda: release.wait(20), PERSON: lambda: "Soon"}, timeout=0.5), "Both")
    release.set()
    assert [call.status for call in answer.calls] == ["timeout", "ok"]
    assert "may or may not have been done" in desk.told


@pytest.mark.parametrize("awaited", [False, True])
def test_approve_sees_every_call_before_any_runs_and_can_veto(desk, agent_of, ask, awaited):
    events = []

    def approve(call):
        events.append(call)
        return call.name != RETURN

    async def approve_later(call):
        return approve(call)

    functions = {RETURN: lambda: events.append("refund"), PERSON: lambda: events.append("ring")}
    answer = ask(agent_of(functions, approve=approve_later if awaited else approve), "Both")
    assert events == [nlt.Call(RETURN, {}), nlt.Call(PERSON, {}), "ring"]
    assert answer.calls[0].status == "denied" and "not approved" in desk.told


def test_nothing_runs_when_approve_raises(agent_of, ask):
    ran = []
    agent = agent_of({RETURN: lambda: ran.append(1), PERSON: lambda: 1}, approve=lambda call: {RETURN: True}[call.name])
    with pytest.raises(KeyError):
        ask(agent, "Both")
    assert not ran


def test_an_oversized_result_is_cut_visibly(desk, agent_of):
    agent_of({STATUS: lambda: "x" * 1100}, max_result_chars=100)("Where?")
    assert f" {'x' * 100} [cut: 1,000 more characters]" in desk.told


def test_a_selected_tool_without_a_function_is_reported(desk):
    desk.needed = [STATUS]
    answer = desk.agent(None)("Where is 41?")
    assert (answer.calls[0].status, answer.usage.calls) == ("unavailable", 2)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": float("nan")}, {"max_result_chars": 0}])
def test_senseless_bounds_are_refused(desk, options):
    with pytest.raises(nlt.InputError, match="above zero"):
        desk.agent(None, **options)


@pytest.mark.parametrize("verdict", ["Not allowed", 1, ["no"], None, False])
def test_only_true_approves(desk, ask, verdict):
    ran = []
    desk.needed = [PERSON]
    answer = ask(desk.agent({PERSON: lambda: ran.append(1)}, approve=lambda call: verdict), "Get me a person")
    assert ([call.status for call in answer.calls], ran) == (["denied"], [])
