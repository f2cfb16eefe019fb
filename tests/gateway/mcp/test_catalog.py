import json
from pathlib import Path
from types import SimpleNamespace

from mcp import types

import nlt_dspy as nlt
from nlt_dspy.gateway.chat_log import ChatLog
from nlt_dspy.gateway.mcp.catalog import McpCatalog
from nlt_dspy.gateway.mcp.search_log import SearchLog
from nlt_dspy.program.plans import PlanRule
from nlt_dspy.tools.mcp_config import ServerConfig


def catalog(program, *tools):
    items = tuple(types.Tool(input_schema={"type": "object"}, **tool) for tool in tools)
    connection = SimpleNamespace(name="shop", config=ServerConfig(name="shop"), lists={"tools": items})
    return McpCatalog([connection], program).entries


def program_of(tools, **learned):
    return nlt.Selector(tools, lm="none").program.but(**learned)


def test_the_core_is_the_smallest_that_needs_no_picks():
    plans = (PlanRule(core=("a", "b")), PlanRule(core=("a",)), PlanRule(picks=2))
    entries = catalog(program_of(["a", "b"], plans=plans), {"name": "a"}, {"name": "b"}, {"name": "new"})
    assert [name for name, entry in entries.items() if entry.is_core] == ["a"]


def test_tuning_is_dropped_for_a_tool_that_its_server_reworded():
    program = program_of({"a": "Old", "b": "Old"}, descriptions={"a": "Tuned", "b": "Tuned"})
    entries = catalog(program, {"name": "a", "description": "Old"}, {"name": "b", "description": "New"})
    assert [entry.shown.description for entry in entries.values()] == ["Tuned", "New"]


def test_a_name_stays_prefixed_while_the_other_server_is_away():
    assert list(catalog(program_of(["shop__search", "web__search"]), {"name": "search"})) == ["shop__search"]


def test_a_search_that_missed_gets_the_next_call_unless_that_needed_no_search():
    log = SearchLog(ChatLog(Path("log.jsonl"), "--chat-log"))
    log.searched("one", "missed", ["a"], [])
    log.searched("two", "another client's", ["b"], [])
    log.called("one", "b", is_core=False)
    log.searched("one", "given up", [], [])
    log.called("one", "core", is_core=True)
    log.searched("one", "given up for a tool in use", [], [])
    log.called("one", "b", is_core=False)
    log.close()
    lines = [json.loads(line)["turns"] for line in Path("log.jsonl").read_text().splitlines()]
    answers = {asked["content"]: [m["tool_calls"][0]["function"]["name"] for m in rest] for asked, *rest in lines}
    assert answers == {"missed": ["b"], "another client's": [], "given up": [], "given up for a tool in use": []}
