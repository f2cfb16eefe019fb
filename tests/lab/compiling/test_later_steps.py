import json
import re

import pytest
from support import world
from support.scripted import asked, grid_reply, prompt_of, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.agent.demos import nearest
from nlt_dspy.conversation.conversation import Conversation

QUIET = {"track": False, "progress": False}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "Weather", "parameters": CITY}]
ROWS = [
    {
        "message": f"Rain in town{number}?",
        "calls": [{"name": "Weather", "arguments": {"city": f"town{number}"}}],
        "results": {"Weather": f"Code W{number}."},
        "must_mention": [f"W{number}"],
    }
    for number in range(12)
]


def learner(request):
    """It copies values and results only after a demo from the rows, or when told of dosh."""
    if request.system is None:
        return "I cannot write a prompt."
    text = asked(request)
    taught = any("town" in demo.text for demo in request.messages[:-1]) or "dosh" in (request.system or "")
    if prompt_of(request).startswith("You choose tools"):
        return grid_reply({"Weather": 0.9})
    if "Reply with a JSON list" in request.system:
        return json.dumps([{"city": re.search(r"town\d+", text)[0] if taught else "Rain"}])
    return f"Sure. {re.search(r'Code.*', text)[0]}" if taught else "Sure."


def weather(city: str):
    return f"Code {city.upper()}."


def test_arguments_and_answers_improve_and_are_saved_in_one_artifact():
    agent = nlt.Agent(nlt.Selector(TOOLS, lm=scripted_lm(learner), screen="off"), [weather])
    lab.compile(agent, ROWS, optimizer="none", **QUIET).save("agent.json")
    answer = nlt.Agent(nlt.load("agent.json", scripted_lm(learner)), [weather])("Rain in town99?")
    assert (answer.calls[0].arguments, answer.text) == ({"city": "town99"}, "Sure. Code TOWN99.")
    untuned = agent("Rain in town99?")
    assert (untuned.calls[0].arguments, untuned.text) == ({"city": "Rain"}, "Sure.")


def test_argument_demos_favour_messages_with_several_requests():
    mixed = [
        {"message": f"{row['message']} And the news.", "calls": [*row["calls"], {"name": "News", "arguments": {}}]}
        for row in ROWS
    ]
    lm = scripted_lm(learner)
    agent = nlt.Agent(nlt.Selector([*TOOLS, {"name": "News"}], lm=lm), {"Weather": weather})
    tuned = lab.compile(agent, [*ROWS, *mixed], steps="arguments", **QUIET)
    shown = nearest(tuned.selector.tools[0], tuned.arguments.all_demos, Conversation(ROWS[0]["message"]))
    assert ["And the news." in demo.message for demo in shown] == [True, False, False]


def test_a_compile_with_a_model_keeps_logged_calls_as_demos_without_being_asked():
    lm = scripted_lm(lambda _: "Weather - YES")
    program = lab.compile(nlt.Selector(TOOLS[:1], lm=lm, screen="off"), ROWS, optimizer="none", **QUIET).program
    kept = program.steps["arguments"].demos
    assert kept and all(demo.calls[0].name == "Weather" for demo in kept)


def test_a_teacher_writes_the_responders_demos():
    teacher = scripted_lm(lambda request: f"Gladly! {re.search(r'Code.*', asked(request))[0]}", "scripted/teacher")
    lm = scripted_lm(learner)
    lab.compile(nlt.Responder(lm), ROWS, teacher=teacher, **QUIET)("Hi", results={"Weather": "Code 1."})
    assert lm.engine.requests[-1].messages[1].text.startswith("Gladly! Code W")


@pytest.mark.parametrize("step", ["arguments", "respond"])
def test_a_teacher_rewrites_instructions_where_demos_do_not_help(step):
    def deaf_to_demos(request):
        return learner(type(request)(request.model, request.messages[-1:], request.system))

    agent = nlt.Agent(nlt.Selector(TOOLS, lm=scripted_lm(deaf_to_demos)), [weather])
    tuned = lab.compile(agent, ROWS, steps=step, teacher=world.model("scripted/teacher"), **QUIET)
    answer = tuned("Rain in town99?")
    assert (answer.calls[0].arguments["city"] == "town99", "Code" in answer.text) == (
        step == "arguments",
        step == "respond",
    )


def test_a_users_metric_decides_what_is_kept():
    def brief(example, prediction):
        return 1 / len(prediction.text)

    rows = [{key: row[key] for key in ("message", "results")} for row in ROWS]
    tuned = lab.compile(nlt.Responder(scripted_lm(learner)), rows, metric=brief, **QUIET)
    assert tuned("Hi", results={"Weather": "Code 1."}).text == "Sure."
    tuned = lab.compile(tuned, rows, metric=lambda example, prediction: "Code" in prediction.text, **QUIET)
    assert tuned("Hi", results={"Weather": "Code 1."}).text == "Sure. Code 1."


def test_an_argument_demo_that_is_now_a_test_row_is_dropped():
    agent = nlt.Agent(nlt.Selector(TOOLS, lm=scripted_lm(learner), screen="off"), [weather])
    tuned = lab.compile(agent, ROWS, optimizer="none", **QUIET)
    shown = {demo.message for step in tuned.predictors() for demo in step.demos}
    test = [row for row in ROWS if row["message"] in shown]
    again = lab.compile(tuned, ROWS, test=test, optimizer="none", **QUIET)
    assert shown and not shown & {demo.message for step in again.predictors() for demo in step.demos}
