"""Right calls get past the guards, and wrong ones do not."""

import pytest
from support.scripted import grid_text

import nlt_dspy as nlt
from nlt_dspy.tools.definitions import offered
from nlt_dspy.tools.grounding import Incomplete, ground, plain_ids
from nlt_dspy.tools.repeats import Repeats

TEXT, NULL, PLANS = {"type": "string"}, {"type": "null"}, {"enum": ["basic", "pro plus", "none"]}
DEFINITIONS = {"Plan": PLANS, "Old plan/v1": {"anyOf": [PLANS, NULL]}}


def tool_with(properties, required=None, **fields):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required, "$defs": DEFINITIONS}
    return nlt.Tool(name="edit", parameters=schema, **fields)


@pytest.mark.parametrize(
    "schema", [TEXT, {"anyOf": [TEXT, NULL]}, {}, TEXT | {"pattern": "^[a-z]*$"}, TEXT | {"format": "markdown"}]
)
def test_empty_text_is_a_value(schema):
    assert ground(tool_with({"note": schema}), {"note": ""}, "Clear the note").arguments == {"note": ""}


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        *((name, TEXT) for name in ("order_id", "email", "uuid", "order_no", "userIds")),
        ("size", {"type": "integer"}),
        ("day", TEXT | {"format": "date"}),
    ],
)
def test_an_empty_id_number_or_date_is_missing(name, schema):
    assert ground(tool_with({name: schema}), {name: ""}, "Do it") == Incomplete("edit", (name,))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Plan"},
        {"anyOf": [{"$ref": "#/$defs/Plan"}, NULL]},
        {"$ref": "#/$defs/Old%20plan~1v1/anyOf/0"},
        {"allOf": [PLANS]},
        {"oneOf": [{"const": choice} for choice in PLANS["enum"]]},
        {"anyOf": [PLANS, TEXT]},
    ],
)
@pytest.mark.parametrize("written", ["Pro Plus", "none"])
def test_a_listed_id_is_not_made_up(schema, written):
    tool = tool_with({"plan_id": schema})
    call = ground(tool, {"plan_id": written}, "Change my plan")
    assert call.arguments == {"plan_id": written.lower()} and not plain_ids(tool, call, "Change my plan")


@pytest.mark.parametrize("schema", [{"anyOf": [PLANS, TEXT]}, {"anyOf": [TEXT, NULL]}])
def test_an_unlisted_id_must_still_be_copied(schema):
    assert isinstance(ground(tool_with({"plan_id": schema}), {"plan_id": "p77"}, "Upgrade"), Incomplete)


def test_a_wrong_choice_of_an_optional_id_is_refused_and_not_left_out():
    with pytest.raises(nlt.InvalidCallError, match="not one of"):
        ground(tool_with({"plan_id": PLANS}, []), {"plan_id": "premium"}, "Upgrade")


def test_multiples_are_decimal():
    tool = tool_with({"price": {"type": "number", "multipleOf": 0.01}})
    assert all(ground(tool, {"price": cents / 100}, "").arguments for cents in range(1900, 2100))
    with pytest.raises(nlt.InvalidCallError, match="multiple"):
        ground(tool, {"price": 19.995}, "")


@pytest.mark.parametrize("written", [{}, {"unit": None}, {"unit": "unknown"}])
def test_a_required_value_with_a_default_is_not_asked_for(written):
    assert ground(tool_with({"unit": TEXT | {"default": "kg"}}), written, "Weigh it").arguments == {"unit": "kg"}


def test_a_strict_call_has_every_key_at_every_depth():
    maybe = {"type": ["string", "null"]}
    line = {"type": "object", "properties": {"item": TEXT, "colour": maybe}, "required": ["item", "colour"]}
    tool = tool_with({"lines": {"type": "array", "items": line}, "coupon_id": maybe, "note": maybe}, strict=True)
    call = ground(tool, {"lines": [{"item": "hat"}], "coupon_id": "c77"}, "A hat")
    assert call.arguments == {"lines": [{"item": "hat", "colour": None}], "coupon_id": None, "note": None}


def test_a_strict_choice_is_null_if_its_type_allows_that():
    tool = tool_with({"unit": {"type": ["string", "null"], "enum": ["C", "F"]}}, strict=True)
    assert ground(tool, {}, "How warm is it?").arguments == {"unit": None}
    with pytest.raises(nlt.InvalidCallError, match="not one of"):
        ground(tool, {"unit": "K"}, "How warm is it?")


def test_an_undescribed_tool_has_no_description():
    assert offered(nlt.Tool(name="ping")).description == ""


NAMES = ["run_tests", "fix_file", "charge_card", "send_email", "send_invoice", "show_file"]
TOOLS = {name: nlt.Tool(name=name, read_only=name == "show_file") for name in NAMES}


@pytest.mark.parametrize(
    ("message", "name", "times"),
    [
        ("Run the tests, fix the file, and run them again", "run_tests", 2),
        ("Run the tests, fix the file, and run them again", "fix_file", 1),
        ("Please run the tests. Fix a.py, then rerun the tests.", "run_tests", 2),
        ("Run the tests three times", "run_tests", 3),
        ("Run the tests, fix the file and run them again to make sure they pass", "run_tests", 2),
        ("Can you run the skipped tests twice in a row, please?", "run_tests", 2),
        ("Run the tests, fix the file if needed, and run them again", "run_tests", 2),
        ("Send the invoice because you charged me twice", "send_invoice", 1),
        ("Send the invoice that I paid twice", "send_invoice", 1),
        ("Send the invoice billed to me three times", "send_invoice", 1),
        ("Charge my card twice the usual amount", "charge_card", 1),
        ("Send the email twice a week", "send_email", 1),
        ("Charge my card. If it fails, wait and charge it again", "charge_card", 1),
        ("Charge my card, and charge it again, if it bounces", "charge_card", 1),
        ("Charge my card. Should it bounce, charge it again", "charge_card", 1),
        ("Send the invoice. Send the email, if you can. Send it again.", "send_invoice", 1),
        ("Charge, email, charge", "charge_card", 1),
        ("Charge my card again", "charge_card", 1),
        ("Charge my card and send the email again", "charge_card", 1),
        ("Charge my card, and don't charge it twice", "charge_card", 1),
        ("My card bounced twice. Charge it again.", "charge_card", 1),
        ("Charge my card. If it bounces, charge it again.", "charge_card", 1),
        ("Send the invoice, send the email, and send the email again", "send_invoice", 1),
    ],
)
def test_a_change_is_repeated_only_as_often_as_the_message_says(message, name, times):
    call = nlt.Call(name, {})
    allowed = [Repeats(message, TOOLS, [[call]] * made).allows(call) for made in range(5)]
    assert allowed == [True] * times + [False] * (5 - times)


@pytest.mark.parametrize("message", ["Charge Ann, charge Bob, and charge Bob again", "Charge Ann and charge Bob twice"])
def test_an_order_to_repeat_one_call_covers_no_other_call_of_that_tool(message):
    ann, bob = (nlt.Call("charge_card", {"person": person, "sum": 5}) for person in ("Ann", "Bob"))
    made = Repeats(message, TOOLS, [[ann, bob]])
    assert (made.allows(ann), made.allows(bob)) == (False, True)


def test_a_default_or_a_null_does_not_make_another_call():
    tool = tool_with({"sum": {}, "unit": {"default": "EUR"}, "note": {}}, ["sum"])
    made = Repeats("Pay", {"edit": tool}, [[nlt.Call("edit", {"sum": 5})]])
    assert not made.allows(nlt.Call("edit", {"sum": 5.0, "unit": "EUR", "note": None}))
    assert made.allows(nlt.Call("edit", {"sum": 6}))


@pytest.mark.parametrize(
    ("message", "steps", "ran"),
    [
        ("Mend it", "show_file fix_file show_file show_file", "show_file fix_file show_file"),
        ("Charge me and tell me", "charge_card send_email charge_card", "charge_card send_email"),
        (
            "Run the tests, fix the file, and run them again",
            "run_tests fix_file+run_tests",
            "run_tests fix_file run_tests",
        ),
    ],
)
def test_an_agent_repeats_a_call_only_with_a_reason(desk, ask, message, steps, ran):
    calls, picks = [], iter(steps.split())

    def select(_):
        picked = next(picks, "")
        return grid_text({name: name in picked for name in NAMES})

    desk.select = select
    desk.respond = lambda _: "Yes"
    functions = {name: lambda name=name: calls.append(name) for name in NAMES}
    functions = [TOOLS[name].but(function=function) for name, function in functions.items()]
    ask(desk.agent(functions, catalog=list(TOOLS.values()), max_steps=9), message)
    assert calls == ran.split()


@pytest.mark.parametrize("called_as", ["Charge card", "charge_card", "Bill", "mcp__pay__charge_card"])
def test_a_call_that_the_history_has_under_another_name_is_not_made_again(called_as):
    tools = {"Charge card": nlt.Tool(name="Charge card", aliases="Bill")}
    made = Repeats("Charge me", tools, [[nlt.Call(called_as, {"sum": 5})]])
    assert [made.allows(nlt.Call("Charge card", {"sum": amount})) for amount in (5, 6)] == [False, True]
