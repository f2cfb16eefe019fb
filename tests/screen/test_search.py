import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.encoder.reading import Reader
from nlt_dspy.gateway.plan import Chooser
from nlt_dspy.gateway.search_tool import find

pytestmark = pytest.mark.model


def tool(name, description, **properties):
    return {"name": name, "description": description, "inputSchema": {"type": "object", "properties": properties}}


TOOLS = [
    tool("files__read_file", "Give the text of a file on disk.", path={"type": "string"}),
    tool("files__read_files", "Read file after file: read file contents in bulk."),
    tool("files__move_file", "Move or rename a file."),
    tool("mail__send", "Send an email.", to={"type": "string", "description": "The recipient's address"}),
    tool("ops__control", "Act on a machine.", action={"enum": ["reboot", "take_snapshot"]}),
    tool("ops__status", "Show how a machine is doing.", unit={"description": "Celsius or Fahrenheit temperature"}),
    tool("diary__createCalendarEvent", "Put a meeting in the diary."),
    tool("rail__tickets", "查询火车票余票信息"),
]


@pytest.fixture(scope="module")
def selector():
    return nlt.Selector(TOOLS, lm="none")


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("rename file", "files__move_file"),
        ("Could you let Maria know by email that I'm late?", "mail__send"),
        ("schedule a meetnig", "diary__createCalendarEvent"),
        ("files__read_file", "files__read_file"),
        ("read_file", "files__read_file"),
        ("I need `read_files` to rename or move a file", "files__read_files"),
        ("create_calendar", "diary__createCalendarEvent"),
        ("snapshot", "ops__control"),
        ("temperature", "ops__status"),
        ("火车票", "rail__tickets"),
    ],
)
def test_the_right_tool_comes_first(selector, query, name):
    assert selector.search(query)[0].name == name


def test_the_server_tells_like_tools_apart(selector):
    servers = {"post": "slack", "publish": "discord"}
    tools = [nlt.Tool(name=name, description="Write to a channel.", server=own) for name, own in servers.items()]
    assert [selector.search(f"{own} message", tools)[0].name for own in servers.values()] == list(servers)


def test_nothing_is_found_where_nothing_fits_but_a_list_can_still_be_filled(selector):
    program, query = selector.program, "capital of Peru"
    assert selector.search(query) == selector.search("owls", []) == find(program, query, TOOLS, [0, 3]) == []
    assert len(Chooser(program, TOOLS).best_that_fit([query], 128).sent) == len(TOOLS)
    assert find(program, " ", TOOLS, [5, 2]) == [5, 2]
    with pytest.raises(nlt.InputError, match="top"):
        selector.search("owls", top=0)


def test_odd_tools_and_queries_are_searched_too(selector):
    odd = [{"type": "web_search"}, tool("?", "\ud800", a=True, b={"enum": 3}, c={"enum": [None], "description": 7})]
    assert selector.search("send an email \ud800", [*odd, TOOLS[3]], top=1)[0] is TOOLS[3]
    assert selector.search("?!", TOOLS) == []


def test_a_changed_list_reads_only_the_changed_tool(selector, monkeypatch):
    selector.search("email", TOOLS)
    read, gist = [], Reader.gist
    monkeypatch.setattr(Reader, "gist", lambda self, text: read.append(text) or gist(self, text))
    changed = copy.deepcopy(TOOLS)
    changed[3]["description"] = "Send a fax."
    assert selector.search("fax", changed)[0] is changed[3]
    assert read == ["mail  send: Send a fax."]


def test_searches_at_the_same_time_share_the_indexing(selector, monkeypatch):
    read, gist = [], Reader.gist
    monkeypatch.setattr(Reader, "gist", lambda self, text: read.append(text) or time.sleep(0.05) or gist(self, text))
    tools = [tool("water_plants", "Give the plants some water.")]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: selector.search("watering", tools), range(3))) == [tools] * 3
    assert read == ["water plants: Give the plants some water."]


def test_an_indirect_sentence_is_not_told_that_nothing_fits(selector):
    assert selector.search("Tell Priya that I'm running late.")[0].name == "mail__send"


def test_logged_searches_teach_it_and_other_tools_are_still_found(selector):
    queries = ["zap the box", "zap prod", "zap staging now", "zap the web box", "please zap db2"]
    rows = [{"message": query, "tools": ["ops__control"]} for query in queries]
    rows += [{"message": f"ping {name}", "tools": ["mail__send"]} for name in ("Ana", "Bo", "Cy", "the team", "Di")]
    compiled = lab.compile(selector, rows, optimizer="none", track=False, progress=False)
    assert selector.search("ping Eve")[0].name != "mail__send"
    assert compiled.search("ping Eve")[0].name == "mail__send"
    assert compiled.search("zap qa")[0].name == "ops__control"
    assert compiled.search("rename file")[0].name == "files__move_file"
    added = [*TOOLS, tool("files__delete_file", "Remove a file.")]
    assert compiled.search("erase a file", added)[0] is added[-1]
    assert compiled.search("zap qa", added)[0] is TOOLS[4]
