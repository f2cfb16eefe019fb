import json
import subprocess
import sys
import warnings
from pathlib import Path

import dspy
import pytest
from support.scripted import NAMES, PERSON, RETURN, STATUS, TOOLS, asked, grid_for, grid_reply, scripted_lm
from support.server import ChatServer, Fault, say_grid

import nlt_dspy as nlt
from nlt_dspy.program.decision import Calibration, Fit
from nlt_dspy.program.program import FittedFor

CHANCES = {RETURN: 0.3, STATUS: 0.9, PERSON: 0.6}
THRESHOLDS = {RETURN: 0.2, STATUS: 0.5, PERSON: 0.7}
KEY = "made-up-key-0123456789"


def steady(model="scripted/model"):
    return scripted_lm(lambda _: grid_reply(CHANCES), model)


def fitted(lm, **task):
    """A selector as compile leaves it: a demo, a tuned description and thresholds of its own."""
    selector = nlt.Selector(TOOLS, lm=lm, name="Shoe Desk", **task)
    selector.choice.demos = [dspy.Example(message="These pinch", tools=[RETURN])]
    fits = {name: Fit(weights=(1, 0), bias=0, threshold=cut) for name, cut in THRESHOLDS.items()}
    calibration = {"lm": Calibration(pooled=fits[STATUS], tools=fits)}
    selector.adopt(selector.program.but(descriptions={STATUS: "tracking"}, calibration=calibration))
    wording = {tool.name: tool.wording for tool in selector.tools}
    stamp = FittedFor(model=lm.model, prompt=selector.choice.prompt.hash, basis="probabilities", tools=wording)
    selector.adopt(selector.program.but(fitted_for=stamp))
    return selector


def edit(change):
    body = json.loads(Path("shop.json").read_text())
    change(body)
    Path("shop.json").write_text(json.dumps(body))


class Desk(dspy.Module):
    def __init__(self, selector):
        super().__init__()
        self.route = selector

    def forward(self, message):
        return self.route(message)


@pytest.fixture
def saved():
    selector = fitted(steady())
    selector.save("shop.json")
    return selector


def test_a_loaded_selector_has_the_same_prompt_and_decisions_and_no_warning(saved):
    with warnings.catch_warnings():
        warnings.simplefilter("error", nlt.StaleWarning)
        loaded = nlt.load("shop.json", lm=steady())
    assert loaded.messages("Hello") == saved.messages("Hello")
    assert loaded.thresholds == THRESHOLDS
    assert loaded("Hello").tools == [RETURN, STATUS]


@pytest.mark.filterwarnings("ignore::nlt_dspy.StaleWarning")
def test_what_was_learned_follows_the_names_when_tools_are_reordered(saved):
    loaded = nlt.load("shop.json", lm=steady(), tools=TOOLS[::-1])
    assert loaded.thresholds == THRESHOLDS
    assert loaded("Hello").tools == [STATUS, RETURN]
    system, _, demo, _ = (turn["content"] for turn in loaded.messages("Hello"))
    assert f"{STATUS}: tracking" in system and f"{RETURN} – YES" in demo and f"{PERSON} – NO" in demo


def test_a_reworded_or_new_tool_is_named_and_loses_only_its_own_tuning(saved):
    tools = [TOOLS[0], TOOLS[1] | {"description": "delivery dates"}, "Gift cards"]
    with pytest.warns(nlt.StaleWarning, match="Order status, Gift cards"):
        loaded = nlt.load("shop.json", lm=steady(), tools=tools)
    assert f"{STATUS}: delivery dates" in loaded.messages("Hello")[0]["content"]
    assert loaded.thresholds == {RETURN: 0.2, STATUS: 0.5, "Gift cards": 0.5}


@pytest.mark.parametrize(
    "load",
    [lambda lm: nlt.load("shop.json", lm=lm), lambda lm: nlt.Selector(["a"], lm=lm).load("shop.json")],
    ids=["function", "method"],
)
def test_loading_with_another_model_warns_the_caller(saved, load):
    with pytest.warns(nlt.StaleWarning, match="scripted/model, not scripted/other") as caught:
        load(steady("scripted/other"))
    assert caught[0].filename == __file__


def test_an_edited_prompt_warns(saved):
    edit(lambda body: body["steps"]["select"].update(instructions="Say YES to all."))
    with pytest.warns(nlt.StaleWarning, match="prompt has changed"):
        nlt.load("shop.json", lm=steady())


@pytest.mark.parametrize("replies", [[grid_for(STATUS)], [Fault(400, "logprobs is not supported"), grid_for(STATUS)]])
def test_a_program_calibrated_on_logprobs_does_not_go_on_without_them(replies):
    with ChatServer(replies) as server, pytest.raises(nlt.ModelError, match="gives no logprobs"):
        fitted(server.lm())("Hello")


def test_another_model_without_logprobs_warns_and_keeps_its_own_verdicts(saved):
    saved.set_lm(scripted_lm([grid_for(PERSON)], "scripted/other"))
    with pytest.warns(nlt.StaleWarning, match="verdict"):
        assert saved("Hello").tools == [PERSON]


def test_a_nested_selector_survives_its_parents_save_and_load(saved):
    saved._compiled = True  # As optimizers mark it; DSPy leaves such children out.
    Desk(saved).save("desk.json")
    desk = Desk(nlt.Selector(TOOLS[::-1], lm=steady()))
    desk.load("desk.json")
    assert desk.route.messages("Hello") == saved.messages("Hello")
    assert desk("Hello").tools == [RETURN, STATUS]


def test_a_nested_selector_loaded_for_another_model_warns(saved):
    Desk(saved).save("desk.json")
    desk = Desk(nlt.Selector(TOOLS, lm=steady("scripted/other")))
    with pytest.warns(nlt.StaleWarning, match="not scripted/other"):
        desk.load("desk.json")


@pytest.mark.parametrize("had_gate", [True, False])
def test_a_tuned_gate_comes_back_with_the_parent(had_gate):
    selector = nlt.Selector(TOOLS, style={"gate": True})
    selector.gate.signature = selector.gate.signature.with_instructions("Be strict.")
    Desk(selector).save("desk.json")
    lm = scripted_lm(["Any tool needed – NO"])
    desk = Desk(nlt.Selector(TOOLS, lm=lm, style={"gate": had_gate}))
    desk.load("desk.json")
    assert desk("Hello").tools == []
    assert "Be strict." in lm.engine.requests[0].system
    assert [name for name, _ in desk.named_predictors()] == ["route.choice", "route.gate"]


def test_no_key_or_endpoint_is_saved():
    with ChatServer([say_grid(CHANCES)]) as server:
        lm = server.lm(api_key=KEY)
        selector = fitted(lm)
        selector.set_lm(lm)
        selector("Hello")
    lm.kwargs["extra_headers"] = {"Authorization": f"Bearer {KEY}"}
    agent = nlt.Agent(selector, responder=nlt.Responder(lm))
    agent.set_lm(lm)
    for module in (selector, agent, Desk(selector), Desk(agent)):
        module.save("saved.json")
        text = Path("saved.json").read_text()
        assert STATUS in text and KEY not in text and "127.0.0.1" not in text


@pytest.mark.slow
def test_a_new_process_gives_the_same_prompt_and_scores_without_the_heavy_libraries():
    script = """
import json, sys, nlt_dspy as nlt
selector = nlt.load("shop.json", "openai/served", api_base=sys.argv[1])
scores = selector("Hello").scores
print(json.dumps([scores, sorted({"mlflow", "datasets", "sklearn", "torch"} & sys.modules.keys())]))
"""
    with ChatServer([say_grid(CHANCES)]) as server:
        selector = fitted(server.lm())
        selector.save("shop.json")
        scores = selector("Hello").scores
        done = subprocess.run([sys.executable, "-c", script, server.url], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [scores, []]
    assert server.requests[0]["messages"] == server.requests[1]["messages"]
    assert "stale" not in done.stderr


ROWS = {"Send these back": [RETURN], "Where is it?": [STATUS], "Hello": [], "Get me a person": [PERSON]}
EXAMPLES = [dspy.Example(message=message, tools=tools).with_inputs("message") for message, tools in ROWS.items()]


def misses_the_person(request):
    if "Any tool needed" in request.system:
        return "Thinking: Perhaps.\nAny tool needed – YES"
    tools = ROWS[asked(request).removeprefix("Message: ").splitlines()[0]]
    return grid_reply({name: 0.9 if name in tools and name != PERSON else 0.1 for name in NAMES})


def exact(example, selection, trace=None):
    return example.tools == selection.tools


def test_dspys_evaluate_scores_a_selector_with_the_configured_model():
    with dspy.context(lm=scripted_lm(misses_the_person)):
        assert dspy.Evaluate(devset=EXAMPLES, metric=exact, num_threads=2)(nlt.Selector(TOOLS)).score == 75


@pytest.mark.parametrize("gate", [False, True])
def test_dspys_bootstrap_keeps_the_right_answers_as_demos_and_they_are_saved(gate):
    selector = nlt.Selector(TOOLS, lm=scripted_lm(misses_the_person), style={"gate": gate})
    tuned = dspy.BootstrapFewShot(metric=exact, max_labeled_demos=0).compile(selector, trainset=EXAMPLES)
    assert {demo.message: list(demo.tools) for demo in tuned.choice.all_demos} == dict(list(ROWS.items())[:3])
    assert not selector.choice.demos
    tuned.save("shop.json")
    assert "logprob" not in Path("shop.json").read_text()
    assert nlt.load("shop.json", lm=steady()).messages("Hello") == tuned.messages("Hello")
    assert dspy.settings.adapter is None
