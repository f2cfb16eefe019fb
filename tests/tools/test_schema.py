import pytest
from support.server import ChatServer

import nlt_dspy as nlt
from nlt_dspy.tools.grounding import Incomplete, ground
from nlt_dspy.tools.listing import list_tool
from nlt_dspy.tools.schema import conform


def taking(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        ({"type": "integer"}, "41", 41),
        ({"type": "integer"}, 41.0, 41),
        ({"type": "integer"}, "9007199254740993", 9007199254740993),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "False", False),
        ({"type": "string"}, 41, "41"),
        ({"type": "string"}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"enum": ["Post", "Van"]}, "van", "Van"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"type": "array", "items": taking(n={"$ref": "#/$defs/count"})}, [{"n": "2"}], [{"n": 2}]),
    ],
)
def test_a_value_is_coerced_where_nothing_is_lost(schema, given, expected):
    found = conform("t", {"x": given}, taking(x=schema) | {"$defs": {"count": {"type": "integer"}}})["x"]
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        ({"type": "integer"}, 1.5),
        ({"type": "integer"}, True),
        ({"type": "integer", "minimum": 1}, 0),
        ({"type": "number"}, float("nan")),
        ({"type": "boolean"}, "perhaps"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "a1"),
        ({"type": "array", "uniqueItems": True}, [1, 1]),
        (taking(["city"]), {}),
        ({"$ref": "#/properties/x"}, 1),
        ({"$ref": "#/$defs/absent"}, 1),
    ],
)
def test_a_value_that_breaks_any_part_of_the_schema_is_refused(schema, given):
    with pytest.raises(nlt.InvalidCallError):
        conform("t", {"x": given}, taking(x=schema))


def test_a_remote_reference_is_never_fetched():
    with ChatServer([]) as server:
        connections = []
        server.verify_request = lambda *request: connections.append(request)
        with pytest.raises(nlt.InvalidCallError, match="remote"):
            conform("t", {"x": 1}, taking(x={"$ref": f"{server.url}/schema.json"}))
    assert not connections


@pytest.mark.parametrize(
    ("name", "value", "said", "held"),
    [
        ("order_id", "AB-41", "order ab 41, please", True),
        ("order_id", "41", "order #41.", True),
        ("order_id", "41", "order A41", True),
        ("phone", "07700900123", "ring 07700 900 123", True),
        ("order_id", "1", "order 41", False),
        ("order_id", "123", "order 12345", False),
        ("email", "user@example.com", "mail me", False),
        ("city", "New York", "I live in NYC", True),
        ("city", "<city>", "what is the weather?", False),
        ("city", "unknown", "what is the weather?", False),
        ("city", "N/A", "send an apple on a van", False),
        ("city", "<city>", "the weather in my city", False),
    ],
)
def test_identifiers_must_be_copied_and_placeholders_are_no_values(name, value, said, held):
    tool = nlt.Tool(name="t", parameters=taking([name], **{name: {"type": "string"}}))
    assert ground(tool, {name: value}, said) == (nlt.Call("t", {name: value}) if held else Incomplete("t", (name,)))


def test_an_optional_value_that_was_not_given_is_left_out():
    tool = nlt.Tool(name="t", parameters=taking(order_id={"type": "string"}, note={"type": "string"}))
    assert ground(tool, {"order_id": "999", "note": None}, "my parcel") == nlt.Call("t", {})


def test_the_lean_listing_puts_nested_and_recursive_parameters_in_words():
    schema = taking(["tags"], tags={"type": "array", "items": {"enum": ["a", "b"]}}, parent={"$ref": "#"})
    listed = list_tool(nlt.Tool(name="t", parameters=schema), "lean")
    assert "tags (list of one of a, b, required)" in listed and "parent (object with tags" in listed
    assert "{" not in listed
