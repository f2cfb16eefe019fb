import datetime
import json

import pytest
from support.scripted import PERSON, RETURN, STATUS, asked, prompt_of

import nlt_dspy as nlt
from nlt_dspy.tools.tool import written_call


def order_status(order_id: str):
    return f"Order {order_id} is in Leeds."


def outcomes(answer):
    return [(call.name, call.arguments, call.status) for call in answer.calls]


def test_only_the_selected_tools_parameters_are_shown(desk, ask):
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "41"}]']}
    answer = ask(desk.agent([order_status]), "Where is order 41?")
    assert outcomes(answer) == [(STATUS, {"order_id": "41"}, "ok")]
    assert (answer.text, answer.selection.tools, answer.usage.calls) == ("Here you are.", [STATUS], 3)
    assert "Order 41 is in Leeds." in desk.told
    prompt = prompt_of(desk.requests["arguments"][0])
    assert "order_id" in prompt and RETURN not in prompt and "item" not in prompt


def test_the_nearest_demo_stands_next_to_a_question_that_names_the_tool(desk):
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "41"}]']}
    agent, status = desk.agent([order_status]), {"name": STATUS, "arguments": {"order_id": "7"}}
    agent.arguments.demos = [{"message": "Where is order 7?", "calls": [status]}]
    agent.arguments.demos += [{"message": "Find 7, and call me.", "calls": [status, {"name": PERSON}]}] * 5
    agent("Where is order 41?")
    *earlier, demo, values, question = (message.text for message in desk.requests["arguments"][0].messages)
    assert (len(earlier), values) == (4, '[{"order_id": "7"}]')
    assert "Where is order 7?" in demo and question.endswith(f"Which values are for {STATUS}?")


def test_a_tool_without_parameters_skips_the_step(desk):
    desk.needed = [PERSON]
    answer = desk.agent({PERSON: lambda: None})("A person, please")
    assert (answer.calls[0].result, answer.usage.calls) == ("Done.", 3) and not desk.requests["arguments"]


def test_one_tool_may_be_called_twice_but_not_with_the_same_values(desk):
    desk.needed, desk.values = [STATUS], {STATUS: [json.dumps([{"order_id": n} for n in ("41", "52", "41")])]}
    answer = desk.agent([order_status])("Where are 41 and 52?")
    assert [call.arguments["order_id"] for call in answer.calls] == ["41", "52"]
    assert "Order 41 is" in desk.told and "Order 52 is" in desk.told


@pytest.mark.parametrize(
    "reply",
    [
        '{"order_id": 41}',
        'Sure:\n```json\n[{"order_id": "41"}]\n```',
        '[{"name": "Order status", "arguments": {"order_id": "41"}}]',
        "ACTION: Order status(order_id=41)",
        '<think>[{"order_id": "4"}]</think>[{"order_id": "41"}]',
    ],
)
def test_values_are_read_in_the_forms_that_models_write(desk, reply):
    desk.needed, desk.values = [STATUS], {STATUS: [reply]}
    assert outcomes(desk.agent([order_status])("Where is 41?")) == [(STATUS, {"order_id": "41"}, "ok")]


def test_an_invalid_call_gets_one_repair_that_shows_the_error(desk):
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "41", "speed": 9}]', '[{"order_id": "41"}]']}
    answer = desk.agent([order_status])("Where is 41?")
    assert (answer.calls[0].status, answer.usage.retried) == ("ok", 1)
    again = asked(desk.requests["arguments"][1])
    assert "'speed' was unexpected" in again and "no other keys than order_id" in again


def test_a_call_that_stays_invalid_never_runs_and_the_others_do(desk, ask):
    ran = []
    desk.needed, desk.values = [STATUS, PERSON], {STATUS: ['[{"order_id": ["41"]}]'] * 2}
    answer = ask(desk.agent({STATUS: lambda order_id: ran.append(order_id), PERSON: lambda: "Soon"}), "Where is 41?")
    assert ([call.status for call in answer.calls], ran) == (["invalid", "ok"], [])


@pytest.mark.parametrize("demand", [{"minProperties": 1}, {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}])
def test_a_schema_that_lists_no_properties_is_still_enforced(desk, demand):
    ran = []
    tool = nlt.Tool(name=PERSON, parameters={"type": "object", **demand}, function=lambda **given: ran.append(given))
    desk.needed = [PERSON]
    assert (desk.agent(None, catalog=[tool])("A person, please").calls[0].status, ran) == ("invalid", [])


@pytest.mark.parametrize("values", [{}, {"order_id": None}, {"order_id": "unknown"}, {"order_id": "12345"}])
def test_a_value_that_was_never_given_is_asked_for(desk, values):
    desk.needed, desk.values = [STATUS], {STATUS: [json.dumps([values])]}
    assert outcomes(desk.agent([order_status])("Where is my parcel?")) == [(STATUS, {}, "missing")]
    assert "Ask the user for the order id" in desk.told


def test_a_value_from_an_earlier_turn_is_used(desk, ask):
    agent = desk.agent([order_status])
    first = ask(agent, "I placed order 41 today")
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": "41"}]']}
    second = ask(agent, "Where is it?", first.history)
    assert second.calls[0].status == "ok"
    assert [turn["role"] for turn in second.history] == ["user", "assistant"] * 2
    assert len(first.history) == 2
    assert all("order 41 today" in prompt_of(requests[-1]) for requests in desk.requests.values())


def test_a_style_that_writes_calls_needs_no_second_step(desk):
    desk.select = lambda _: f'ACTION: {STATUS}(order_id="41")'
    answer = desk.agent([order_status], style="action")("Where is 41?")
    assert outcomes(answer) == [(STATUS, {"order_id": "41"}, "ok")] and not desk.requests["arguments"]


def test_a_function_that_needs_more_than_the_task_declares_gets_it_in_its_own_types(desk):
    def contact_an_agent(day: datetime.date, minutes: int = 5):
        return [day.strftime("%A"), minutes + 1]

    desk.needed, desk.values = [PERSON], {PERSON: ['[{"day": "2027-01-04", "minutes": "10"}]']}
    assert desk.agent([contact_an_agent])("Ring on 4 January for 10 minutes").calls[0].result == '["Monday", 11]'


@pytest.mark.parametrize(
    ("tools", "said"), [({"Order stats": order_status}, "Did you mean 'Order status'"), ([STATUS], "no function")]
)
def test_a_function_that_serves_no_tool_is_refused(desk, tools, said):
    with pytest.raises(nlt.InputError, match=said):
        desk.agent(tools)


def test_parameters_behind_a_reference_are_filled(desk):
    order = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
    catalog = [{"name": STATUS, "parameters": {"$ref": "#/$defs/order", "$defs": {"order": order}}}]
    desk.needed, desk.values = [STATUS], {STATUS: ['[{"order_id": 41}]']}
    answer = desk.agent([order_status], catalog=catalog)("Where is order 41?")
    assert outcomes(answer) == [(STATUS, {"order_id": "41"}, "ok")]


@pytest.mark.parametrize(
    ("description", "written", "status"),
    [
        ("The service. 1 for a washing service, '2' represents an ironing service.", 2, "ok"),
        ("The service. 1 for a washing service, '2' represents an ironing service.", 1, "missing"),
        ("The service, such as 2 for ironing.", 2, "missing"),
        ("The service, such as 1 or 2, of the ironing shop.", 2, "missing"),
    ],
)
def test_an_id_may_come_from_a_descriptions_list_of_codes(desk, description, written, status):
    properties = {"service_id": {"type": "integer", "description": description}, "rush": {"enum": ["True", "False"]}}
    tool = nlt.Tool(name=STATUS, parameters={"type": "object", "properties": properties, "required": ["service_id"]})
    desk.select = lambda _: f"{STATUS} - YES"
    desk.values = {STATUS: [json.dumps([{"service_id": written, "rush": True}])]}
    (call,) = desk.agent({STATUS: lambda **_: "Booked."}, catalog=[tool])("I need an ironing service, fast.").calls
    assert (call.status, call.arguments) == (status, {"service_id": 2, "rush": "True"} if status == "ok" else {})


def product_return(item: str):
    return f"The {item} can go back."


def calls(*pairs):
    return "\n".join(f"ACTION: {written_call(*pair)}" for pair in pairs)


def test_several_tools_are_filled_in_one_request(desk, ask):
    desk.needed = [RETURN, STATUS]
    desk.together = calls((STATUS, {"order_id": "41"}), (RETURN, {"item": "hat"}), (STATUS, {"order_id": "52"}))
    answer = ask(desk.agent([order_status, product_return]), "Where is 41? Take the hat back. And where is 52?")
    assert [call.arguments for call in answer.calls] == [{"item": "hat"}, {"order_id": "41"}, {"order_id": "52"}]
    assert (len(desk.asked_together), desk.requests["arguments"]) == (1, [])


@pytest.mark.parametrize(
    "for_status",
    [[], [{}], [{"id": "41"}], [{"order_id": "41"}, {"order_id": "52", "speed": 9}], [{"order_id": "41"}] * 9],
)
def test_a_tool_that_the_joint_reply_leaves_out_or_gets_wrong_is_asked_about_alone(desk, for_status):
    desk.needed, desk.values = [RETURN, STATUS], {STATUS: ['[{"order_id": "41"}, {"order_id": "52"}]']}
    desk.together = calls((RETURN, {"item": "hat"}), *((STATUS, values) for values in for_status))
    answer = desk.agent([order_status, product_return])("Take the hat back. Where are 41 and 52?")
    assert [call.arguments for call in answer.calls] == [{"item": "hat"}, {"order_id": "41"}, {"order_id": "52"}]
    [alone] = desk.requests["arguments"]
    assert asked(alone).endswith(f"Those of {RETURN} are listed elsewhere.")


def test_a_joint_reply_gets_the_same_checks(desk):
    desk.needed, desk.together = [RETURN, STATUS], calls((RETURN, {"item": "hat"}), (STATUS, {"order_id": "999"}))
    desk.values = {STATUS: ['[{"order_id": "999"}]']}
    desk.check = lambda request: "No" if f"The tool: {RETURN}" in asked(request) else "Yes"
    answer = desk.agent([order_status, product_return])("Don't take the hat back. Where is my order?")
    assert [call.status for call in answer.calls] == ["declined", "missing"]


@pytest.mark.parametrize(
    "reply", ['[{"order_id": "41", "cost": null}]', "ACTION: Order status(order_id=41, cost=null)"]
)
def test_an_invented_key_that_is_null_needs_no_repair(desk, reply):
    desk.needed, desk.values = [STATUS], {STATUS: [reply]}
    assert outcomes(desk.agent([order_status])("Where is 41?")) == [(STATUS, {"order_id": "41"}, "ok")]
