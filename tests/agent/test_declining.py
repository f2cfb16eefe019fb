"""Calls that the user did not ask for."""

import pytest
from support.scripted import PERSON, RETURN, STATUS, TOOLS, asked, response, scripted_lm

import nlt_dspy as nlt
from nlt_dspy.agent.consent import Consent
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lm.sending import Usage

CALL_ME = "I want to speak to a person"
OFFER = [
    {"role": "user", "content": "Nothing on the site helps."},
    {"role": "assistant", "content": "Would you like me to get a person to speak to you?"},
]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def functions(ran):
    def product_return(item: str):
        ran.append(RETURN)

    def order_status(order_id: str):
        ran.append(STATUS)

    def contact_an_agent():
        ran.append(PERSON)
        return "The item is the red boots."

    return [product_return, order_status, contact_an_agent]


def statuses(answer):
    return {call.name: call.status for call in answer.calls}


def test_the_argument_step_declines_with_an_empty_list(desk, functions, ran, ask):
    desk.needed, desk.values = [RETURN, STATUS], {RETURN: ["[]"], STATUS: ['[{"order_id": "41"}]']}
    answer = ask(desk.agent(functions, approve=lambda call: call.name == STATUS or 1 / 0), "Where is order 41?")
    assert (statuses(answer), ran) == ({RETURN: "declined", STATUS: "ok"}, [STATUS])
    assert "did not ask" in desk.told and not desk.checks


def test_an_empty_list_inside_a_broken_reply_declines_nothing(desk, functions):
    desk.needed, desk.values = [RETURN], {RETURN: ["item=[]", '[{"item": "hat"}]']}
    assert statuses(desk.agent(functions)("Return the hat")) == {RETURN: "ok"}


@pytest.mark.parametrize(("said", "status"), [("No.", "declined"), ("Yes", "ok")])
def test_a_tool_without_parameters_is_checked(desk, functions, ran, said, status):
    desk.needed, desk.check = [PERSON], lambda _: said
    assert statuses(desk.agent(functions)("Thanks, that is all")) == {PERSON: status}
    assert bool(ran) == (status == "ok") and "speaking to a person" in asked(desk.checks[0])


@pytest.mark.parametrize(
    ("style", "reply"),
    [("action", f'ACTION: {RETURN}(item="hat")'), ("json", f'[{{"name": "{RETURN}", "args": {{"item": "hat"}}}}]')],
)
def test_a_call_that_a_style_wrote_is_checked(desk, functions, ran, style, reply):
    desk.select, desk.check = lambda _: reply, lambda _: "No"
    assert (statuses(desk.agent(functions, style=style)("I love the hat")), ran) == ({RETURN: "declined"}, [])


def test_a_message_with_a_reservation_is_checked_before_any_values_are_written(desk, functions):
    desk.needed, desk.check = [RETURN], lambda _: "No"
    assert statuses(desk.agent(functions)("Don't send the hat back")) == {RETURN: "declined"}


def test_a_tool_that_passed_the_check_is_not_declined_afterwards(desk, functions):
    desk.needed, desk.values = [RETURN], {RETURN: ["[]", '[{"item": "hat"}]']}
    assert statuses(desk.agent(functions)("The hat doesn't fit")) == {RETURN: "ok"}


def test_a_tool_that_has_run_is_not_also_reported_as_declined(desk, functions, ask):
    verdicts = iter(["Yes", "No"])
    desk.needed, desk.check = [PERSON], lambda _: next(verdicts)
    answer = ask(desk.agent(functions, max_steps=3), CALL_ME)
    assert [call.status for call in answer.calls] == ["ok"] and "Not done" not in desk.told


def test_a_read_only_tool_is_not_checked(desk, functions):
    desk.needed, desk.check = [PERSON], lambda _: "No"
    agent = desk.agent(functions, catalog=[tool | {"read_only": True} for tool in TOOLS])
    assert statuses(agent("No idea who to ask")) == {PERSON: "ok"} and not desk.checks


@pytest.mark.parametrize(("is_lookup", "calls"), [("Yes", [PERSON, RETURN]), ("No", [])])
def test_a_lookup_that_another_call_needs_is_not_declined(desk, functions, ran, is_lookup, calls):
    desk.needed, desk.values = [RETURN, PERSON], {RETURN: ['[{"item": null}]', '[{"item": "red boots"}]']}
    desk.check = lambda request: is_lookup if "Lacks a value" in asked(request) else "No"
    desk.agent(functions)("Return what I bought on Monday")
    assert ran == calls


@pytest.mark.model
@pytest.mark.parametrize(("reply", "calls"), [("Yes, please", [PERSON]), ("No thanks", [])])
def test_a_confirmed_offer_is_not_declined_and_covers_no_other_tool(desk, functions, ran, reply, calls):
    desk.needed, desk.values, desk.check = [RETURN, PERSON], {RETURN: ["[]"]}, lambda _: "No"
    desk.agent(functions)(reply, OFFER)
    assert ran == calls


@pytest.mark.parametrize(
    ("message", "reply", "status"),
    [
        ("A person, please", response("No, wait", finish_reason="length"), "invalid"),
        ("A person, please", response("Yes, but", finish_reason="length"), "invalid"),
        ("A person, please", "No, wait. Yes.", "invalid"),
        ("Don't ring me", "Here you are.", "invalid"),
        ("A person, please", "Here you are.", "ok"),
    ],
)
def test_with_no_verdict_a_call_runs_only_if_nothing_puts_it_in_doubt(desk, functions, message, reply, status):
    desk.needed, desk.check = [PERSON], lambda _: reply
    assert statuses(desk.agent(functions)(message)) == {PERSON: status}
    assert len(desk.checks) == 2


@pytest.mark.model
@pytest.mark.parametrize(
    ("message", "chance", "is_wanted"),
    [("Thanks, bye", 0.7, False), ("Thanks, bye", 0.99, True), (CALL_ME, 0.4, True), (CALL_ME, 0.01, False)],
)
def test_the_screen_tips_the_balance_only_where_the_model_is_unsure(message, chance, is_wanted):
    said = "Yes" if chance > 0.5 else "No"
    selector = nlt.Selector(TOOLS, lm=scripted_lm([response(said, [(said, {"Yes": chance, "No": 1 - chance})])]))
    consent = Consent(selector.program, Conversation(message), selector.get_lm(), Usage(), screens=True)
    assert blocking(consent.is_wanted(selector.task.by_name[PERSON])) == is_wanted


@pytest.mark.model
@pytest.mark.parametrize(
    ("message", "screen", "chance", "is_wanted"),
    [
        ("I don't want to speak to a person.", "auto", 0.9, False),
        ("I don't want to speak to a person.", "auto", 0.99, True),
        ("I don't want to speak to a person.", "off", 0.9, True),
        (f"Don't send the item back. {CALL_ME}.", "auto", 0.3, True),
        (f"Don't send the item back. {CALL_ME}.", "auto", 0.15, False),
        (f"Don't send the item back. {CALL_ME}.", "off", 0.3, False),
        ("What happens if I speak to a person?", "auto", 0.3, False),
        ("Who said I want to speak to a person?", "auto", 0.3, False),
    ],
)
def test_a_screen_with_no_rows_tells_an_unsure_model_what_is_refused(message, screen, chance, is_wanted):
    said = "Yes" if chance > 0.5 else "No"
    lm = scripted_lm([response(said, [(said, {"Yes": chance, "No": 1 - chance})])])
    selector = nlt.Selector(TOOLS, lm=lm, screen=screen)
    consent = Consent(selector.program, Conversation(message), lm, Usage())
    assert blocking(consent.is_wanted(selector.task.by_name[PERSON])) == is_wanted


@pytest.mark.model
@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("I want to send the hat back", "ok"),
        ("Don't send the hat back", "declined"),
        ("What happens if I return the hat?", "declined"),
        ("My sister thinks I should return the hat", "declined"),
        ("Den Hut bitte nicht zurückschicken", "declined"),
    ],
)
@pytest.mark.filterwarnings("ignore:A message is")
def test_the_encoder_decides_when_the_model_takes_a_second_look(desk, functions, message, status):
    desk.needed, desk.values, desk.check = [RETURN], {RETURN: ['[{"item": "hat"}]']}, lambda _: "No"
    assert statuses(desk.agent(functions)(message)) == {RETURN: status}
