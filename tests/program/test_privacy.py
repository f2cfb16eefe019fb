"""One user's values never reach another's call, and a program stores none that its demos do not show the source of."""

import json
from pathlib import Path

import dspy
import pytest
from support.scripted import prompt_of, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.agent.demos import demos_from
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.program import Learned
from nlt_dspy.program.row import Demo, Row
from nlt_dspy.tools.tool import written_call

EMAIL = "alice.moreau@example.org"
PARAMETERS = {
    "type": "object",
    "properties": {"to": {}, "speed": {"enum": ["express", "slow"]}, "note": {"type": "string"}},
    "required": ["to"],
}
SEND = nlt.Tool(name="send", description="Send the invoice.", parameters=PARAMETERS)


def demo(arguments, message="Send me the invoice", **more):
    return Demo(message=message, tools=["send"], calls=[{"name": "send", "arguments": arguments}], **more)


def agent(shown, written, style="names"):
    """Its program has one demo, as an earlier release stored it, and its model writes these arguments."""

    def reply(request):
        if request.system.startswith("You choose tools"):
            return f"ACTION: {written_call('send', written)}" if style == "action" else "Tools: send"
        return json.dumps([written]) if "JSON list" in request.system else "Yes"

    program = nlt.Selector([SEND], lm="none", style=style, screen="off").program
    program = program.with_step("select" if style == "action" else "arguments", Learned(demos=(shown,)))
    return nlt.Agent(nlt.Selector(program, lm=scripted_lm(reply)), {"send": lambda **_: "Sent."})


@pytest.mark.parametrize("style", ["names", "action"])
@pytest.mark.parametrize(
    "value",
    [EMAIL, "Ann", 55100, 48.8566, ["A-1001"], {"home": {"street": "9 Elm Road"}}, [{"mobile": "+44 7700 900123"}]],
)
def test_a_value_that_only_a_demo_holds_is_missing(value, style):
    [call] = agent(demo({"to": value}), {"to": value}, style)("I cannot find the invoice, send it").calls
    assert (call.status, call.arguments) == ("missing", {})


@pytest.mark.parametrize("value", [2041, "1987", "2024-77", "20-31-12"])
def test_a_number_that_only_resembles_a_date_is_identifying(value):
    assert [call.status for call in agent(demo({"to": value}), {"to": value})("Send it").calls] == ["missing"]
    assert not demos_from([demo({"to": value})], [SEND])


@pytest.mark.parametrize(
    "written",
    [{"to": "ALICE.MOREAU@example.org"}, {"to": "me", "note": f"Copy to {EMAIL}."}, {"to": {EMAIL: 1}}, {"to": "Lyon"}],
)
def test_it_is_missing_when_reworded_inside_a_text_or_taken_from_the_demos_turns(written):
    shown = demo({"to": EMAIL}, "I am in Lyon. Send me the invoice")
    assert [call.status for call in agent(shown, written)("Send me the invoice").calls] == ["missing"]


@pytest.mark.parametrize("value", [EMAIL, "2019-03-01", "09:30", "2019-03-01T09:30:00Z", 3, "12", "express", True])
def test_the_users_own_values_dates_times_counts_and_choices_pass(value):
    [call] = agent(demo({"to": value}), {"to": value})(f"Send the invoice, I am {EMAIL}").calls
    assert (call.status, call.arguments) == ("ok", {"to": value})


@pytest.mark.parametrize(("system", "expected"), [("", {}), (f"The customer is {EMAIL}.", {"to": EMAIL})])
def test_a_forced_call_lacks_it_too_unless_the_callers_system_prompt_has_it(system, expected):
    made = agent(demo({"to": EMAIL}), {"to": EMAIL})
    planner = Planner(made.selector.program, made.arguments, made.get_lm(), Usage(), system)
    assert blocking(planner.forced(SEND, Conversation("Send me the invoice"))).arguments == expected


def test_a_call_with_a_value_from_outside_its_turns_is_no_demo():
    rows = [demo({"to": "9 Elm Road"}), demo({"to": "Lyon", "speed": "express"}, "Send it to Lyon, fast")]
    assert [kept.message for kept in demos_from(rows, [SEND])] == ["Send it to Lyon, fast"]


@pytest.mark.parametrize("step", ["select", "arguments"])
def test_a_saved_program_has_no_such_value_even_in_a_demos_earlier_calls(step):
    call = {"id": "1", "type": "function", "function": {"name": "send", "arguments": '{"to": "9 Elm Road"}'}}
    history = [
        {"role": "user", "content": "Send it home"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sent."},
    ]
    demos = (demo({"to": "9 Elm Road"}), demo({"to": "Lyon"}, "And to Lyon", history=history))
    nlt.Selector([SEND], lm="none").program.with_step(step, Learned(demos=demos)).save("saved.json")
    saved = Path("saved.json").read_text()
    assert "And to Lyon" in saved and "Elm" not in saved


def test_a_parent_modules_state_has_none_either():
    parent = dspy.Module()
    parent.agent = agent(demo({"to": "Lyon"}, "Send it to Lyon"), {})
    parent.agent.arguments.demos += [dspy.Example(**demo({"to": "9 Elm Road"}).model_dump())]
    saved = json.dumps(parent.dump_state())
    assert "Lyon" in saved and "Elm" not in saved


def test_a_compile_from_logs_keeps_an_address_out_of_the_program_and_its_prompts():
    def log(message, to):
        call = {"id": "1", "type": "function", "function": {"name": "send", "arguments": json.dumps({"to": to})}}
        system = {"role": "system", "content": "The customer lives at 9 Elm Road."}
        return {"messages": [system, {"role": "user", "content": message}, {"role": "assistant", "tool_calls": [call]}]}

    logs = [log(f"Send me invoice {n}", "9 Elm Road") for n in range(6)]
    logs += [log(f"Send invoice {n} to {EMAIL}", EMAIL) for n in range(6)]
    lm = scripted_lm(lambda _: "send - YES")
    selector = nlt.Selector([SEND], lm=lm, screen="off")
    tuned = lab.compile(selector, lab.read_data(logs), optimizer="none", track=False, progress=False)
    tuned.save("saved.json")
    seen = Path("saved.json").read_text() + "".join(map(prompt_of, lm.engine.requests))
    assert tuned.program.steps["arguments"].demos and "Elm" not in seen and "moreau" not in seen


@pytest.mark.parametrize(
    ("typed", "argument"),
    [
        (EMAIL, EMAIL),
        ("(415) 555-0132", "4155550132"),
        ("415.555.0132", "415-555-0132"),
        ("+44 20 7946 0958", "+442079460958"),
        ("06 12 34 56 78", "0612345678"),
        ("0044 20 7946 0958", "00442079460958"),
        ("555-0132", "555-0132"),
    ],
)
def test_an_email_address_or_a_phone_number_gets_one_stand_in_however_it_is_written(typed, argument):
    safe = demo({"to": argument}, f"Reach me at {typed}.").redacted()
    assert typed[-7:] not in safe.message and safe.calls[0].arguments["to"] != argument
    assert len(demos_from([safe], [SEND])) == 1 and safe.redacted() == safe


@pytest.mark.parametrize("text", ["2019-03-01 10:00", "01.03.2019 10:00", "At 48.85661403", "Order 55102", "1,250.00"])
def test_dates_amounts_and_short_numbers_get_none(text):
    assert Row(message=text).redacted().message == text
