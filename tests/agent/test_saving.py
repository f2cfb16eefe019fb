import json
from pathlib import Path

import dspy
import pytest
from support.scripted import PERSON, STATUS, TOOLS, prompt_of

import nlt_dspy as nlt

FUNCTIONS = {STATUS: lambda order_id: "Leeds"}


class Office(dspy.Module):
    def __init__(self, agent):
        super().__init__()
        self.agent = agent

    def forward(self, message):
        return self.agent(message)


def taught(desk, **options):
    agent = desk.agent(FUNCTIONS, **options)
    for number, step in enumerate(agent.predictors()):
        step.signature = step.signature.with_instructions(f"Rule {number}.")
        calls = [{"name": STATUS, "arguments": {"order_id": "7"}}]
        step.demos = [dspy.Example(message="Seen 7?", tools=[STATUS], calls=calls, text="In York.")]
    return agent


def prompts(desk, module):
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "41"}]']}
    assert [call.result for call in module("Where is 41?").calls] == ["Leeds"]
    return [prompt_of(requests[-1]) for requests in desk.requests.values()]


def test_all_three_steps_are_saved_as_one_artifact(desk):
    agent = taught(desk)
    agent.save("shop.json")
    before = prompts(desk, agent)
    assert all("Rule" in prompt and "Seen 7?" in prompt for prompt in before)
    assert prompts(desk, nlt.Agent(nlt.load("shop.json", desk.lm), FUNCTIONS)) == before


@pytest.mark.parametrize("nest", [lambda agent: agent, Office], ids=["alone", "nested"])
def test_loading_replaces_the_name_the_tools_and_the_prompts_and_keeps_the_functions(desk, nest):
    agent = taught(desk)
    agent._compiled = True  # As optimizers mark it; DSPy leaves such children out.
    nest(agent).save("saved.json")
    blank = nest(nlt.Agent(nlt.Selector([STATUS], lm=desk.lm, name="Old name"), FUNCTIONS))
    blank.load("saved.json")
    assert prompts(desk, blank) == prompts(desk, agent)
    desk.needed = [PERSON]
    assert blank("A person").calls[0].status == "unavailable"


@pytest.mark.parametrize("nest", [lambda agent: agent, Office], ids=["alone", "nested"])
def test_the_responders_own_model_is_saved_by_name(desk, nest):
    nest(taught(desk, responder=nlt.Responder("local/writer"))).save("saved.json")
    blank = desk.agent(FUNCTIONS)
    nest(blank).load("saved.json")
    assert blank.responder.respond.own_lm.model == "local/writer"
    blank.save("again.json")
    assert json.loads(Path("again.json").read_text())["steps"]["respond"]["model"] == "local/writer"


def test_functions_given_to_the_selector_outlive_a_load(desk):
    def order_status(order_id: str):
        return "Leeds"

    desk.agent(None, catalog=TOOLS).save("shop.json")
    agent = desk.agent(None, catalog=[order_status])
    agent.load("shop.json")
    assert prompts(desk, agent)


def test_dspys_bootstrap_teaches_every_step_of_a_copy(desk):
    agent = desk.agent(FUNCTIONS)
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "7"}]']}
    examples = [dspy.Example(message="Seen 7?").with_inputs("message")]
    dspy.BootstrapFewShot(metric=lambda *_: True).compile(agent, trainset=examples).save("shop.json")
    assert all("Seen 7?" in text for text in prompts(desk, nlt.Agent(nlt.load("shop.json", desk.lm), FUNCTIONS)))
    assert not any("Seen 7?" in text for text in prompts(desk, agent))
