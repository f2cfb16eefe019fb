from pathlib import Path

import pytest
from support.command import SHOP, at, nlt
from support.scripted import grid_text
from support.server import ChatServer

from nlt_dspy.program.opening import open_program

ANSWER = "It is cancelled, and we will call."
CANCELLED = "Order 55102 is cancelled. The refund takes 3 working days."


@pytest.fixture
def server():
    needed = {name: name in ("Contact an agent", "Cancel order") for name in open_program(SHOP).task.names}

    def reply(body):
        system = body["messages"][0]["content"]
        if system.startswith("You choose tools"):
            return grid_text(needed)
        if system.startswith("An assistant is about to use a tool"):
            return "Yes"
        return '[{"order_id": "55102"}]' if "JSON" in system else ANSWER

    with ChatServer(reply) as running:
        yield running


@pytest.fixture
def ask(server):
    def run(*arguments, tools=SHOP / "tools.py", **options):
        return nlt("ask", SHOP, "Cancel 55102 and call me", "--tools", tools, *at(server), *arguments, **options)

    return run


def test_the_answer_goes_to_stdout_and_the_calls_to_stderr(ask, server):
    ran = ask()
    assert (ran.code, ran.out) == (0, f"{ANSWER}\n")
    assert f'Cancel order(order_id="55102") -> ok: {CANCELLED}' in ran.err
    assert CANCELLED in server.requests[-1]["messages"][-1]["content"]


def test_json_holds_the_text_calls_and_selection_whatever_the_tools_print(ask):
    Path("tools.py").write_text("print('loading')\ndef cancel_order(order_id: str):\n    print('busy')\n    return 7\n")
    ran = ask("--json", tools="tools.py")
    assert (ran.json["text"], ran.json["selection"]["tools"]) == (ANSWER, ["Contact an agent", "Cancel order"])
    call = {"name": "Cancel order", "arguments": {"order_id": "55102"}, "status": "ok", "result": "7"}
    assert call in ran.json["calls"]
    assert "loading" in ran.err and "busy" in ran.err


def test_only_approved_calls_run(ask):
    assert [call["status"] for call in ask("--approve", "--json", stdin="y\nn\n").json["calls"]] == ["ok", "denied"]
    unanswered = ask("--approve")
    assert unanswered.code == 1 and "-> ok" not in unanswered.err


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_asking_adds_to_the_files_own_approve(ask, kind):
    functions = "def cancel_order(order_id: str): ...\ndef contact_an_agent(): ...\n"
    Path("tools.py").write_text(f"{functions}{kind} approve(call):\n    return call.name != 'Cancel order'\n")
    ran = ask("--approve", "--json", tools="tools.py", stdin="y\ny\n")
    assert [call["status"] for call in ran.json["calls"]] == ["ok", "denied"]
    assert "Run Contact an agent" in ran.err and "Run Cancel order" not in ran.err


@pytest.mark.parametrize(
    ("code", "arguments", "said"),
    [
        ("def broken(:", [], "SyntaxError"),
        ("def discount_s(): ...\ndef cancel_ordr(): ...", [], "Cancel order"),
        ("def discounts(): ...", ["--timeout", "0"], "timeout"),
    ],
)
def test_bad_input_is_exit_2_before_any_call(ask, server, code, arguments, said):
    Path("tools.py").write_text(code)
    ran = ask(*arguments, tools="tools.py")
    assert (ran.code, ran.out, server.requests) == (2, "", []) and said in ran.err


def test_an_answer_needs_tools_and_a_model():
    assert "--tools" in nlt("ask", SHOP, "hi").err
    ran = nlt("ask", SHOP, "hi", "--tools", SHOP / "tools.py", "--model", "none")
    assert ran.code == 2 and "needs a model" in ran.err
