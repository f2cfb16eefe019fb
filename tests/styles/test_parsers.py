import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nlt_dspy as nlt
from nlt_dspy.program.task import SCALES
from nlt_dspy.styles.names import read_names

CASES = Path(__file__).parents[1] / "cases"
TOOLS = ["Order", "Order status", "No-show fee"]


def cases(name):
    rows = map(json.loads, (CASES / name).read_text().splitlines())
    return [pytest.param(row, id=row["id"]) for row in rows]


def tool(name="send", **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


@pytest.mark.parametrize("case", cases("grid.jsonl"))
def test_a_grid_is_read_as_a_person_would(case):
    assert nlt.parse_grid(case["reply"], case["tools"], case["scale"]) == case["expect"]


@pytest.mark.parametrize("case", cases("action.jsonl"))
def test_action_lines_are_read_as_a_person_would(case):
    if case["expect"] == "invalid":
        with pytest.raises(nlt.InvalidCallError):
            nlt.parse_actions(case["reply"], case["tools"])
    else:
        assert [call._asdict() for call in nlt.parse_actions(case["reply"], case["tools"])] == case["expect"]


@pytest.mark.parametrize(
    ("reply", "scale", "expected"),
    [
        ("A – No idea\nB – YES or NO", "yes_no", [None, None]),
        ("A – [YES]\nB – **no**, they said so", "yes_no", ["YES", "NO"]),
        ("A – YES\nB – NO\nRedo:\nA – NO\nB – ", "yes_no", ["NO", None]),
        ("A – YES\n  they ask for it\nB – NO\n  not asked", "yes_no", ["YES", "NO"]),
        ("A – YES\nB – NO\nAssessment complete.\nB – YES would need a request.", "yes_no", ["YES", "NO"]),
        ("Thinking: B – YES, perhaps.\nA – NO", "yes_no", ["NO", None]),
        ("A – 3.5\nB – 4/10", "five_point", [None, None]),
        ("A – -1\nB - 4 out of 5", "five_point", [None, "4"]),
        ("A – LOW/MEDIUM/HIGH\nB – HIGH confidence", "three_level", [None, "HIGH"]),
        ("A – LOW, MEDIUM or HIGH\nB – medium-high", "three_level", [None, None]),
        ("A (the first of the tools) – YES\nB (other) – YES", "yes_no", ["YES", None]),
        ("A – NO (if so, B – YES)\n1. B – NO", "yes_no", ["NO", "NO"]),
        ("Answer: A – YES (asked), B – NO (not asked)", "yes_no", ["YES", "NO"]),
        ("**A** – **-1**\nB? -1", "five_point", [None, None]),
        ('{"tools": {"A": "yes", "B": false}}', "yes_no", ["YES", "NO"]),
    ],
)
def test_unclear_verdicts_are_none_and_clear_ones_are_kept(reply, scale, expected):
    assert list(nlt.parse_grid(reply, ["A", "B"], scale).values()) == expected


@given(
    st.sampled_from(list(SCALES)),
    st.sampled_from([" – ", ": ", " -> ", "="]),
    st.sampled_from(["", "- ", "1. "]),
    st.integers(),
)
def test_any_written_grid_reads_back(scale, separator, bullet, seed):
    rng = random.Random(seed)
    verdicts = {name: rng.choice(SCALES[scale]) for name in rng.sample(TOOLS, len(TOOLS))}
    reply = "\n".join(f"{bullet}{name}{separator}{verdict}" for name, verdict in verdicts.items())
    assert nlt.parse_grid(f"Thinking: hmm.\n{reply}\nAssessment complete.", TOOLS, scale) == verdicts


PIECES = [*TOOLS, "YES", "NO", " ", "\n", "ACTION: ", "send", "text=", "<think>", "</think>", *"-–:()[]{}\"',/\\5"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join))
def test_any_text_gives_verdicts_and_valid_calls_or_a_refusal(reply):
    assert set(nlt.parse_grid(reply, TOOLS).values()) <= {"YES", "NO", None}
    try:
        calls = nlt.parse_actions(reply, [tool(text={"type": "string"})])
    except nlt.InvalidCallError:
        calls = []
    assert all(isinstance(value, str) for call in calls for value in call.arguments.values())


@given(st.text(), st.integers(), st.lists(st.booleans()))
def test_any_written_call_reads_back(text, count, flags):
    schema = tool(
        text={"type": "string"}, count={"type": "integer"}, flags={"type": "array", "items": {"type": "boolean"}}
    )
    reply = f"ACTION: send(text={json.dumps(text)}, count={count}, flags={flags})"
    assert nlt.parse_actions(reply, [schema]) == [("send", {"text": text, "count": count, "flags": flags})]


def test_a_name_may_begin_with_a_symbol_hold_a_dot_or_be_written_with_another_dash():
    reply = "1. #ops – YES\n2. web.search – NO\n3. Check‑in – YES"
    found = nlt.parse_grid(reply, ["#ops", "web.search", "search", "Check-in"])
    assert list(found.values()) == ["YES", "NO", None, "YES"]


@pytest.mark.parametrize("value", ["2.5", "1e999", "true", "[" * 500])
def test_a_value_that_would_lose_something_is_refused(value):
    with pytest.raises(nlt.InvalidCallError):
        nlt.parse_actions(f"ACTION: send(n={value})", [tool(n={"type": "integer"}, x={"type": "number"})])


def test_a_reply_past_the_limit_is_refused():
    with pytest.raises(nlt.ReplyError, match="over the limit"):
        nlt.parse_grid("x" * 1_000_001, TOOLS)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Thinking: an Order?\nTools: order_status and No-show fee.", ["Order status", "No-show fee"]),
        ("**Tools:** none", []),
        ("Tools:\n- Order\n- Order status (not No-show fee)", ["Order", "Order status"]),
        ("Order", ["Order"]),
    ],
)
def test_a_names_line_is_read(reply, expected):
    assert list(read_names(reply, TOOLS).tools) == expected


@pytest.mark.parametrize("reply", ["", "Tools:", "Tools: not Order", "Tools: Refund", "I cannot help."])
def test_an_unclear_names_line_is_never_no_tools(reply):
    with pytest.raises(nlt.ReplyError):
        read_names(reply, TOOLS)
