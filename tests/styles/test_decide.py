import json
from pathlib import Path

import dspy
import pytest
from support import world
from support.command import at
from support.command import nlt as command
from support.decider import DecisionServer
from support.scripted import scripted_lm
from support.server import Fault

import nlt_dspy as nlt
from nlt_dspy import lab

OPENAI, SYSTEM_ONE, LITELLM = "openai/gpt-6-luna", "typesafe/jev", "hosted_vllm/decider"
QUIET = {"track": False, "progress": False}


def judge(text, question):
    """The scripted world's model: it knows what "dosh" means only if the request shows it."""
    shown, _, message = text.rpartition("The message to judge:")
    name = question.partition("- ")[2].partition(":")[0]
    return world.chances(shown + question, message)[name]


def selector(server, model=OPENAI, **task):
    return world.selector(model, api_base=server.url, **{"style": "decide", **task})


@pytest.mark.parametrize(
    ("model", "path"), [(OPENAI, "/v1/decisions"), (SYSTEM_ONE, "/v1/systemone"), (LITELLM, "/v1/systemone")]
)
def test_one_request_has_the_instructions_demos_and_descriptions_and_gives_probabilities(model, path):
    with DecisionServer(judge) as server:
        picker = selector(server, model, instructions="Be strict.")
        [predict] = picker.predictors()
        predict.demos = [dspy.Example(message="Give me my dosh", tools=["Refund"])]
        predict.signature = predict.signature.with_updated_fields("use_parcel", desc="tracking a box")
        selection = picker("Where is my dosh?")
    assert (selection.tools, selection.basis, server.paths) == (["Refund"], "probabilities", [path])
    assert 0.85 <= selection.scores["Refund"] < 0.95 and selection.usage.input_tokens == 100
    for part in ("Be strict.", "Give me my dosh\\nTools needed: Refund", "Parcel: tracking a box"):
        assert part in json.dumps(server.asked)
        assert part in json.dumps(picker.messages("Hi"))


def test_a_refused_question_is_never_no():
    with DecisionServer(lambda text, question: None if "Human" in question else 0.9) as server:
        with pytest.raises(nlt.ReplyError, match=r"refused.*about Human"):
            selector(server)("Hello")
        assert len(server.asked) == 2


@pytest.mark.parametrize(("model", "sizes"), [(OPENAI, [400, 1]), (SYSTEM_ONE, [128, 128, 128, 17])])
def test_a_catalog_past_the_limit_on_questions_is_split(model, sizes):
    with DecisionServer(lambda text, question: 0.9 if "Tool 400" in question else 0.1) as server:
        selection = selector(server, model, tools=[f"Tool {number}" for number in range(401)])("Hello")
    assert sorted((len(body["questions"]) for body in server.asked), reverse=True) == sizes
    assert (selection.tools, len(selection.scores)) == (["Tool 400"], 401)


@pytest.mark.parametrize("model", [OPENAI, SYSTEM_ONE, LITELLM])
def test_a_passing_fault_is_retried_and_a_refused_key_is_named(model):
    faults = [Fault(503, "busy", {"Retry-After": 0})]
    with DecisionServer(lambda text, question: faults.pop() if faults else judge(text, question)) as server:
        assert selector(server, model)("a parcel").tools == ["Parcel"]
        faults.append(Fault(401, "bad key"))
        with pytest.raises(nlt.ModelError, match="key was refused"):
            selector(server, model)("a parcel")
    assert len(server.asked) == 3


def test_with_no_key_the_error_names_the_variable(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with DecisionServer(judge) as server, pytest.raises(nlt.ModelError, match="OPENAI_API_KEY"):
        world.selector(dspy.LM(OPENAI, api_base=server.url), style="decide")("Hello")


@pytest.mark.parametrize("style", ["grid", "action", {"gate": True, "thinking": "brief", "scale": "five_point"}])
def test_a_model_that_can_only_decide_gets_the_style_by_itself(style):
    with DecisionServer(judge) as server:
        selection = selector(server, SYSTEM_ONE, style=style)("a parcel")
    assert (selection.tools, selection.calls, server.paths) == (["Parcel"], None, ["/v1/systemone"])


def test_a_listed_decision_model_gets_the_style_by_itself():
    picker = world.selector("perplexity/pplx-decider-v1.2")
    assert "Does the message to judge need this tool?" in picker.messages("Hello")[-1]["content"]


def test_an_agent_asks_for_a_second_model_and_uses_it_for_arguments_and_answers():
    def parcel(code: str) -> str:
        return f"{code} is in Leeds"

    writer = scripted_lm(['[{"code": "A17"}]', "It is in Leeds."])
    with DecisionServer(judge) as server:
        picker = selector(server, SYSTEM_ONE)
        with pytest.raises(nlt.InputError, match=r"second model.*Responder\(lm\)"):
            nlt.Agent(picker, [parcel])("Where is parcel A17?")
        answer = nlt.Agent(picker, [parcel], responder=nlt.Responder(writer))("Where is parcel A17?")
    assert ([call.result for call in answer.calls], answer.text) == (["A17 is in Leeds"], "It is in Leeds.")


def test_the_command_takes_the_second_model(monkeypatch):
    Path("tools.py").write_text("def parcel():\n    return 'Leeds'\n")
    with DecisionServer(judge, ["It is in Leeds."]) as server:
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.url)
        flags = "--tools", "tools.py", *at(server, SYSTEM_ONE), "--answer-model", "hosted_vllm/writer", "--json"
        assert command("ask", world.task_folder(), "my parcel", *flags).json["text"] == "It is in Leeds."
    assert "needs --tools" in command("serve", "desk", "--answer-model", "hosted_vllm/writer").err


@pytest.mark.parametrize("style", [{"thinking": "brief"}, {"gate": True}])
def test_settings_that_need_text_are_refused(style):
    with pytest.raises(nlt.InputError, match="writes no text"):
        world.selector(style={"kind": "decide", **style})


@pytest.mark.slow
@pytest.mark.parametrize(("model", "style"), [(OPENAI, "decide"), (SYSTEM_ONE, "grid")])
def test_a_compile_tunes_and_calibrates_within_its_cap(model, style):
    with DecisionServer(judge) as server:
        tuned = lab.compile(selector(server, model, style=style), world.rows(), max_calls=300, **QUIET)
        assert len(server.asked) <= 300
        tuned.save("desk.json")
        loaded = nlt.load("desk.json", model, api_base=server.url)
        assert loaded(world.SLANG).tools == ["Refund"]
    assert (loaded.task.style.kind, loaded.program.fitted_for.basis) == ("decide", "probabilities")
    assert loaded.thresholds["Parcel"] != 0.5


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["bootstrap", "random-search", "mipro"])
def test_the_other_optimizers_offer_a_candidate(optimizer):
    with DecisionServer(judge, world.served) as server:
        flags = "--optimizer", optimizer, "--teacher", "openai/big", "--teacher-api-base", server.url
        ran = command("compile", world.task_folder(), *at(server, SYSTEM_ONE), *flags, "--no-track", "--json")
    assert "gave no candidate" not in str(ran.json["notes"])
    assert len({(body["state"].rpartition("The message to")[0], str(body["questions"])) for body in server.asked}) > 1


def test_a_sweep_compares_the_style_with_the_grid():
    world.task_folder()
    sweep = {"name": "s", "tasks": ["desk"], "styles": ["grid", "decide"], "optimizers": ["untuned"], "test_rows": 3}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    with DecisionServer(judge, world.served) as server:
        assert "2 ran, 0 reused, 0 failed" in command("sweep", "sweep.yaml", *at(server, OPENAI), "--no-track").out
    assert set(server.paths) == {"/v1/decisions", "/v1/chat/completions"}


@pytest.mark.model
def test_the_screen_shortlists_the_questions():
    with DecisionServer(judge) as server:
        picker = selector(server, SYSTEM_ONE, screen={"use": "on", "shortlist": 2})
        tuned = lab.compile(picker, world.rows(), optimizer="none", **QUIET)
        tuned.adopt(tuned.program.but(sure=None))
        assert tuned("Note 1: about a parcel").tools == ["Parcel"]
    assert len(server.asked[-1]["questions"]) == 2


def test_an_agent_is_compiled_with_its_second_model():
    def parcel(code: str) -> str:
        return "Leeds"

    calls = [
        {"message": f"parcel A{n}", "tools": ["Parcel"], "calls": [{"name": "Parcel", "arguments": {"code": f"A{n}"}}]}
        for n in range(9)
    ]
    writer = scripted_lm(lambda request: '[{"code": null}]')
    with DecisionServer(lambda text, question: 0.9) as server:
        agent = nlt.Agent(selector(server, SYSTEM_ONE, tools=[parcel]), responder=nlt.Responder(writer))
        lab.compile(agent, [*calls, *(row for row in world.rows(30) if not row["tools"])], optimizer="none", **QUIET)
    assert writer.engine.requests[0].system.startswith("Find the values")


@pytest.mark.slow
def test_a_teacher_writes_a_decision_models_instructions():
    with DecisionServer(judge) as server:
        picker = selector(server, SYSTEM_ONE)
        tuned = lab.compile(picker, world.rows(), optimizer="gepa", teacher=world.model("scripted/teacher"), **QUIET)
        assert (picker(world.SLANG).tools, tuned(world.SLANG).tools) == ([], ["Refund"])
