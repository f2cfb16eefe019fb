"""Catalogs as they are found in the field."""

import pytest
from support.scripted import grid_text, scripted_lm

import nlt_dspy as nlt


def parsed(schema, value):
    return nlt.parse_actions(
        f"ACTION: edit(it={value})", [{"name": "edit", "parameters": {"properties": {"it": schema}}}]
    )[0][1]["it"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^[\p{L} ]+$"}, "Zoë", "a1"),
        ({"type": "string", "pattern": r"^(?<year>\d{4})$"}, "2026", "26"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}, [1, "a"], ["a", "a"]),
        ({"type": "object", "properties": {"a": {"type": "integer", "required": True}}}, {"a": 1}, {}),
        ({"type": "ARRAY", "items": {"anyOf": [{"type": "INTEGER"}, {"type": "NULL"}]}}, [1], ["one"]),
    ],
)
def test_javascript_patterns_and_older_drafts_are_enforced(schema, good, bad):
    assert parsed(schema, repr(good)) == good
    with pytest.raises(nlt.InvalidCallError):
        parsed(schema, repr(bad))


def test_json_in_a_string_is_parsed_only_where_text_is_not_allowed():
    assert parsed({"type": "object"}, """'{"title": "Lamp"}'""") == {"title": "Lamp"}
    assert parsed({"type": "array", "items": {"type": "integer"}}, "'[1, 2]'") == [1, 2]
    assert parsed({"type": ["object", "string"]}, "'{}'") == "{}"


@pytest.mark.parametrize("twins", [("getUserSubmissions", "get_user_submissions"), ("Search", "search")])
def test_names_that_differ_only_in_case_or_separators_stay_apart(twins):
    for name in twins:
        replies = {
            "grid": grid_text({twin: twin == name for twin in twins}),
            "names": f"Tools: {name}",
            "action": f"ACTION: {name}()",
        }
        for style, reply in replies.items():
            assert nlt.Selector(twins, lm=scripted_lm([reply]), style=style)("Hi").tools == [name]
