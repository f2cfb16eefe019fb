"""The ways in which providers and servers differ."""

import json
from pathlib import Path

import dspy
import pytest
from support import world
from support.command import at
from support.command import nlt as command
from support.scripted import NAMES, PERSON, RETURN, STATUS, TOOLS, grid_for
from support.server import ChatServer, Fault, Say, say_grid

import nlt_dspy as nlt
from nlt_dspy import lab

GOOD, SCORED = grid_for(STATUS), say_grid({name: 0.9 if name == STATUS else 0.1 for name in NAMES})
HISTORY = [{"role": role, "content": "Hi"} for role in ("assistant", "user")]


def selected(replies, **task):
    with ChatServer(replies) as server:
        return nlt.Selector(TOOLS, lm="hosted_vllm/m", api_base=server.url, **task)("Where is order 41?"), server


def roles(body):
    return [message["role"] for message in body["messages"]]


@pytest.mark.parametrize(
    ("uses", "refusal"),
    [
        (lambda body: "temperature" in body, Fault(400, "'temperature' can only be 1 for this model.")),
        (lambda body: "logprobs" in body, Fault(403, "This model does not allow logprobs to be requested")),
        (lambda body: "reasoning_effort" in body, Fault(400, "reasoning_effort is not supported")),
        (lambda body: "system" in roles(body), Fault(400, "System role not supported")),
        (lambda body: "system" in roles(body), Fault(500, "Conversation roles must alternate user/assistant")),
    ],
)
def test_a_refused_feature_is_learned_once(uses, refusal):
    with ChatServer(lambda body: refusal if uses(body) else GOOD) as server:
        selector = nlt.Selector(TOOLS, lm="openai/alias", api_base=server.url, reasoning_effort="low")
        assert [selector("Where is it?").tools for _ in range(2)] == [[STATUS]] * 2
    assert list(map(uses, server.requests)) == [True, False, False]


def test_turns_are_made_to_alternate_for_a_template_that_needs_it():
    def reply(body):
        return "Hello." if roles(body)[1:] == ["user", "assistant", "user"] else Fault(400, "roles must alternate")

    with ChatServer(reply) as server:
        assert nlt.Responder(server.lm())("Hello", HISTORY).text == "Hello."


@pytest.mark.parametrize("said", ["it hiccuped", "Unexpected input from upstream", "q3-thinking is still loading"])
def test_a_passing_400_about_something_else_teaches_nothing(said):
    with ChatServer([Fault(400, said), SCORED]) as server:
        selector = nlt.Selector(TOOLS, lm=server.lm("openai/q3-thinking", temperature=0), reasoning_effort="low")
        assert [selector("Where is it?").basis for _ in range(2)] == ["probabilities"] * 2
    assert {"logprobs", "temperature", "reasoning_effort"} <= server.requests[-1].keys()


def test_a_refusal_that_echoes_the_request_teaches_only_its_cause_and_warns():
    def reply(body):
        return Fault(400, f"reasoning_effort is wrong in {sorted(body)}") if "reasoning_effort" in body else SCORED

    with ChatServer(reply) as server, pytest.warns(UserWarning, match="refuses the reasoning setting"):
        selector = nlt.Selector(TOOLS, lm=server.lm(temperature=0), reasoning_effort="low")
        assert [selector("Where is it?").basis for _ in range(2)] == ["probabilities"] * 2
    assert {"logprobs", "temperature"} <= server.requests[-1].keys()


@pytest.mark.parametrize(
    "limit",
    [
        Fault(429, "The limit is reached. For higher limits see your billing page", {"Retry-After": "0"}),
        Fault(429, "Your current quota is exceeded; see your plan and billing. Retry in 10ms."),
        Fault(429, {"error": {"code": 429, "message": "Your current quota is exceeded; see billing."}}),
    ],
)
def test_a_limit_for_the_minute_is_no_spent_quota(limit):
    assert selected([limit, GOOD])[0].tools == [STATUS]


@pytest.mark.parametrize(
    "refusal",
    [
        Fault(403, "Your input was flagged by moderation"),
        Fault(403, "Request blocked by guardrail"),
        Fault(400, "Content Exists Risk"),
        Fault(400, {"error": {"message": "The response was filtered", "code": "content_filter"}}),
        Say(GOOD, finish_reason="content_filter"),
        Fault(200, {"choices": [{"message": {"role": "assistant", "content": None, "refusal": "I can't help."}}]}),
    ],
)
def test_a_filtered_message_fails_its_own_row(refusal):
    rows = [{"message": message, "tools": [STATUS]} for message in ("rude words", "Where is it?")]
    with ChatServer(lambda body: refusal if "rude" in str(body) else GOOD) as server:
        run = lab.evaluate(nlt.Selector(TOOLS, lm=server.lm()), rows, track=False, progress=False)
    assert [outcome.exact for outcome in run.outcomes] == [False, True] and len(server.requests) == 2
    assert "refused this message" in run.outcomes[0].error


def test_a_draft_in_thinking_that_was_cut_off_is_no_answer():
    draft = GOOD.replace("Assessment complete.", "Wait, that is wrong, so I should")
    with pytest.raises(nlt.ReplyError, match="cut off"):
        selected([Say(draft, finish_reason="length")])


@pytest.mark.parametrize(
    ("style", "draft", "answer"),
    [("grid", grid_for(PERSON), GOOD), ("names", f"Tools: {PERSON}", f"Tools: {STATUS}")],
)
def test_bracketed_thinking_is_private(style, draft, answer):
    assert selected([f"[THINK]First:\n{draft}\nNo.[/THINK]{answer}"], style=style)[0].tools == [STATUS]


@pytest.mark.parametrize(("lines", "tools"), [(f"{STATUS} – YES\n", [STATUS]), ("", [])])
def test_a_grid_of_only_yes_lines_is_whole_with_its_marker(lines, tools):
    selection, _ = selected([f"{lines}Assessment complete."])
    assert (selection.tools, selection.usage.short, selection.usage.calls) == (tools, 1, 1)


@pytest.mark.parametrize(
    "reply",
    [
        f"{STATUS} – YES",
        f"{STATUS} – YES\n{RETURN} – NO\nAssessment complete.",
        f"{STATUS} – YES\nPerhaps a return too\nAssessment complete.",
        "They want their order.\nAssessment complete.",
    ],
)
def test_any_other_partial_grid_is_retried(reply):
    assert selected([reply, GOOD])[0].usage.retried == 1


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "Order_status", "arguments": {"order_id": "41"}}\n</tool_call>',
        '[TOOL_CALLS][{"name": "Order_status", "arguments": {"order_id": "41"}}]',
        '[TOOL_CALLS]Order_status[ARGS]{"order_id": "41"}',
        '<function=Order_status>{"order_id": "41"}</function>',
        '```json\n{"name": "Order_status", "parameters": {"order_id": "41"}}\n```',
    ],
)
def test_a_native_call_left_in_the_text_is_read(text):
    assert selected([text], style="native")[0].calls == [(STATUS, {"order_id": "41"})]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "Order_st',
        '[Order_status(order_id="41")]',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.Order_status:0<|tool_call_argument_begin|>{}",
        '<|START_ACTION|>[{"tool_name": "Order_st',
        "<start_function_call>call:Order_status{}",
        "functions.Order_status({})",
        "Action: Order_status\nAction Input: {}",
        "Order_status[ARGS]{}",
        "I will check. Order_status()",
    ],
)
def test_an_unreadable_native_call_is_never_no_tool(text):
    with pytest.raises(nlt.ReplyError):
        selected([text], style="native")


def test_strict_is_passed_on():
    tools = [{"type": "function", "function": TOOLS[1] | {"strict": True}}, TOOLS[2]]
    with ChatServer([Say(calls=[("Order_status", {"order_id": "41"})])]) as server:
        selector = nlt.Selector(tools, lm=server.lm(), style="native")
        assert selector("Where is 41?").tools == [STATUS]
        assert (
            lab.evaluate(selector, [{"message": "41?", "tools": [STATUS]}], track=False, progress=False).micro_f1 == 1
        )
    assert [[tool["function"]["strict"] for tool in body["tools"]] for body in server.requests] == [[True, False]] * 2


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
@pytest.mark.parametrize("model", ["ollama/m", "ollama_chat/m"])
def test_ollamas_address_works_with_or_without_v1(model, suffix):
    with ChatServer([GOOD]) as server:
        assert nlt.Selector(TOOLS, lm=model, api_base=server.url[:-3] + suffix)("Where?").tools == [STATUS]


@pytest.mark.parametrize("suffix", ["", "/v1"])
def test_anthropic_gets_a_cache_mark_after_the_demos_and_reports_cached_tokens(suffix, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 9}
    reply = {"type": "message", "content": [{"type": "text", "text": GOOD}], "stop_reason": "end_turn", "usage": usage}
    with ChatServer([Fault(200, reply)]) as server:
        selector = nlt.Selector(TOOLS, lm="anthropic/claude-x", api_base=server.url[:-3] + suffix)
        selector.choice.demos = [dspy.Example(message="These pinch", tools=[RETURN])]
        selection = selector("Where is it?")
    assert (selection.tools, selection.usage.cached_tokens, server.paths) == ([STATUS], 90, ["/v1/messages"])
    assert ["cache_control" in str(message) for message in server.requests[0]["messages"]] == [False, True, False]


@pytest.mark.parametrize(
    "model", ["openai/claude-x", "hosted_vllm/claude-x", "openrouter/anthropic/claude-x", "litellm_proxy/claude-x"]
)
def test_claude_behind_a_proxy_gets_a_cache_mark_unless_that_is_refused(model, monkeypatch):
    for variable in ("OPENROUTER_API_KEY", "LITELLM_PROXY_API_KEY"):
        monkeypatch.setenv(variable, "none")
    with ChatServer([GOOD, GOOD, Fault(400, "Unknown field: cache_control"), GOOD]) as server:
        selector = nlt.Selector(TOOLS, lm=model, api_base=server.url)
        selector("Where is it?")
        selector.choice.demos = [dspy.Example(message="These pinch", tools=[RETURN])]
        assert selector("Where is it?").tools == selector("Where is it?").tools == [STATUS]
    marks = [[at for at, own in enumerate(body["messages"]) if "cache_control" in str(own)] for body in server.requests]
    assert marks == [[0], [2], [2], []]
    assert not any(key in str(server.requests) for key in ("prompt_cache", "injection_points"))


def test_a_name_that_only_litellm_knows_works(monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", "none")
    with ChatServer([GOOD]) as server:
        for model in ("mistral/mistral-small-latest", "lm_studio/m"):
            assert nlt.Selector(TOOLS, lm=model, api_base=server.url)("Where?").tools == [STATUS]


@pytest.mark.parametrize(("model", "variable"), [("openai/m", "OPENAI_API_KEY"), ("together_ai/m", "TOGETHER_API_KEY")])
def test_a_key_that_would_travel_in_the_clear_gets_a_warning(monkeypatch, model, variable):
    monkeypatch.setenv(variable, "made-up")
    address = "http://models.invalid/v1"  # Nothing is sent.
    for given in ({"lm": model, "api_base": address}, {"lm": dspy.LM(model, api_base=address)}):
        with pytest.warns(UserWarning, match=f"{variable} will go to models.invalid over plain HTTP"):
            nlt.Selector(TOOLS, **given).get_lm()


def test_your_own_server_gets_its_key(monkeypatch):
    monkeypatch.setenv("HOSTED_VLLM_API_KEY", "made-up-key")
    assert selected([GOOD])[1].request_headers[0]["Authorization"] == "Bearer made-up-key"


def test_prose_that_names_a_tool_is_no_call():
    assert (
        selected(["Order_status is not needed (yet).", Say(calls=[("Order_status", {})])], style="native")[0].tools
        == []
    )


def test_select_goes_on_after_a_refusal_in_unknown_words():
    Path("inbox.txt").write_text("Where is it?\nrude words\nWhere now?\n")
    Path("task.json").write_text(json.dumps({"name": "Desk", "tools": [STATUS]}))
    with ChatServer(lambda body: Fault(400, "Nope") if "rude" in str(body) else f"{STATUS} – YES") as server:
        result = command("select", "task.json", "--input", "inbox.txt", *at(server))
    assert len(result.out.splitlines()) == 2 and "Nope" in result.err


def test_the_flags_reach_the_request_and_the_artifact():
    flags = "--temperature", "0.3", "--reply-tokens", "300", "--reasoning-effort", "Low"
    with ChatServer(world.served) as server:
        ran = command("compile", world.task_folder(train=12), "--optimizer", "none", "--no-track", *flags, *at(server))
        assert ran.code == 0 and command("select", "desk.json", "a parcel", *at(server)).code == 0
    sent = {(b["temperature"], b["max_completion_tokens"], b["reasoning_effort"]) for b in server.requests}
    assert sent == {(0.3, 300, "low")}


def test_a_sweep_varies_the_temperature(tmp_path):
    sweep = {"tasks": [str(world.task_folder())], "optimizers": ["untuned"], "temperature": [0, 0.5], "test_rows": 2}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    with ChatServer(world.served) as server:
        trials = command("sweep", "sweep.yaml", "--json", "--no-track", *at(server)).json["trials"]
    assert [trial["name"] for trial in trials] == ["temperature 0.0", "temperature 0.5"]
    assert {body["temperature"] for body in server.requests} == {0, 0.5}


def test_the_effort_none_turns_claudes_thinking_off_unless_that_is_refused(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    reply = Fault(200, {"type": "message", "content": [{"type": "text", "text": GOOD}], "stop_reason": "end_turn"})
    refusal = Fault(400, '"thinking.type.disabled" is not supported for this model.')
    with ChatServer([reply, refusal, reply]) as server:
        selector = nlt.Selector(TOOLS, lm="anthropic/claude-sonnet-5", api_base=server.url, reasoning_effort="none")
        selector("Where is it?")
        with pytest.warns(UserWarning, match="refuses the reasoning"):
            assert selector("Where is it?").tools == [STATUS]
    assert [body.get("thinking") for body in server.requests] == [{"type": "disabled"}, {"type": "disabled"}, None]


def test_an_effort_that_openai_refuses_only_by_its_param_is_left_out():
    error = {"message": "Unsupported value: 'none' is not supported with this model.", "param": "reasoning.effort"}
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": GOOD}]}]

    def reply(body):
        return Fault(400, {"error": error}) if "reasoning" in body else Fault(200, {"output": output})

    with ChatServer(reply) as server, pytest.warns(UserWarning, match="refuses the reasoning"):
        lm = server.lm("openai/gpt-6-luna", model_type="responses")
        assert nlt.Selector(TOOLS, lm=lm, reasoning_effort="none")("Where is it?").tools == [STATUS]
    assert (server.paths[-1], "reasoning" in server.requests[-1]) == ("/v1/responses", False)
