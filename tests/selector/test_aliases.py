"""A renamed tool is the same tool, and a retired one is forgotten."""

from types import SimpleNamespace

import pytest
from mcp import types
from support import world
from support.scripted import prompt_of

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.gateway.mcp.catalog import McpCatalog
from nlt_dspy.lab.data.labels import rows_for
from nlt_dspy.program.program import Program
from nlt_dspy.program.task import Task
from nlt_dspy.screen.search import catalogs_of
from nlt_dspy.tools.mcp_config import ServerConfig
from nlt_dspy.tools.tool import match_names

RENAMED = [
    {"name": "Repay", "aliases": "Refund", "description": world.TOOLS["Refund"]},
    *({"name": name, "description": world.TOOLS[name]} for name in ("Parcel", "Human")),
]
CALLED = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "Refund", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "Paid."},
    {"role": "assistant", "content": "Done."},
]


def task(**keys):
    return Task.parse({"name": "Desk", "tools": RENAMED, **keys}, "task")


def test_rows_follow_an_alias_and_drop_what_is_retired():
    rows = [
        {"message": "a", "tools": ["refund", "Repay"]},
        {"message": "b", "tools": ["old_fax", "Parcel"], "calls": [{"name": "Old fax"}, {"name": "Parcel"}]},
        {"message": "c", "tools": ["mcp__shop__Refund"]},
        {"message": "d", "tools": ["Old fax"]},
    ]
    read = rows_for(task(retired="Old fax"), rows)
    assert [row.tools for row in read] == [("Repay",), ("Parcel",), ("Repay",), ()]
    assert [call.name for call in read[1].calls] == ["Parcel"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"retired": ["Parcel"]}, "'Parcel' still names a tool"),
        ({"retired": ["Refund"]}, "'Refund' still names a tool"),
        ({"tools": [*RENAMED, {"name": "Refund"}]}, "'Refund' would mean both"),
    ],
)
def test_a_name_has_one_meaning(keys, said):
    with pytest.raises(nlt.InputError, match=said):
        task(**keys)


def test_a_present_name_wins_over_a_former_one():
    assert match_names(["old", "new"], ["new"], {"old": "new"}) == {"new": "new"}


def test_a_request_may_offer_or_call_a_tool_under_either_name():
    program = Program(task=task())
    old, new = (catalogs_of(program)([{"name": "Parcel"}, {"name": name}]) for name in ("Refund", "Repay"))
    assert old.known == new.known == {0: "Parcel", 1: "Repay"}
    assert old.called(["Refund", "Repay"]) == new.called(["Refund", "Repay"]) == {"Refund": 1, "Repay": 1}


def test_the_model_sees_an_old_call_under_the_present_name():
    prompt = str(world.selector(tools=RENAMED).messages("And again?", CALLED))
    assert prompt == str(world.selector(tools=RENAMED).messages("And again?", renamed_history()))
    assert "Refund" not in prompt


def renamed_history():
    call = {"id": "1", "function": {"name": "Repay", "arguments": "{}"}}
    return [CALLED[0], {"role": "assistant", "tool_calls": [call]}, *CALLED[2:]]


@pytest.mark.filterwarnings("error::nlt_dspy.StaleWarning")
def test_a_program_keeps_all_that_it_learned_under_the_old_name():
    compiled = lab.compile(world.selector(), world.rows(), optimizer="describe", track=False)
    compiled.save("desk.json")
    before = nlt.load("desk.json", world.model())(world.SLANG)
    lm = world.model()
    after = nlt.load("desk.json", lm, tools=RENAMED)(world.SLANG)
    assert (before.tools, after.tools) == (["Refund"], ["Repay"])
    assert after.scores["Repay"] == before.scores["Refund"] and "dosh" in prompt_of(
        lm.engine.requests[-1]
    ).removesuffix(world.SLANG)


@pytest.mark.model
@pytest.mark.filterwarnings("error::nlt_dspy.StaleWarning")
def test_a_screen_scores_narrows_and_finds_a_renamed_tool_as_before():
    lab.compile(world.selector("none", screen="on"), world.rows(), track=False).save("desk.json")
    before, after = nlt.load("desk.json", "none"), nlt.load("desk.json", "none", tools=RENAMED)
    assert after(world.SLANG, renamed_history()).scores["Repay"] == before(world.SLANG, CALLED).scores["Refund"]
    messages = [{"role": "user", "content": world.SLANG}]
    assert after.narrow(RENAMED, messages, top=1) == after.search("Refund", RENAMED, top=1) == RENAMED[:1]


@pytest.mark.parametrize("listed", ["Refund", "Repay"])
def test_the_mcp_proxy_takes_a_call_under_either_name(listed):
    lists = {"tools": [types.Tool(name=listed, input_schema={"type": "object"})]}
    server = SimpleNamespace(name="shop", lists=lists, config=ServerConfig(name="shop", command="unused"))
    catalog = McpCatalog([server], Program(task=task()))
    assert catalog.entry("Refund").listed_name == catalog.entry("Repay").listed_name == listed
