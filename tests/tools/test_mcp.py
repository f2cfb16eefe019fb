import asyncio
import json
import sys
from pathlib import Path

import pytest
from mcp import types
from mcp.server.lowlevel import Server
from support.command import ROOT
from support.mcp_in_process import served
from support.scripted import scripted_lm

import nlt_dspy as nlt
from nlt_dspy.tools.mcp import tools_of_servers

SERVER = [sys.executable, str(ROOT / "tests" / "support" / "paged_server.py")]


@pytest.fixture(scope="module")
def tools():
    with nlt.mcp_tools(SERVER) as listed:
        yield listed


def test_every_page_is_listed_with_whole_schemas(tools):
    assert [tool.name for tool in tools] == [f"times_{n}" for n in range(5)]
    assert (tools[4].description, tools[4].properties["count"]["minimum"]) == ("Multiply by 4.", 0)


def test_an_agent_calls_the_server_sync_and_async_and_sees_its_errors(tools):
    lm = scripted_lm(["ACTION: times_0(count=7)\nACTION: times_3(count=7)", "Yes", "Yes", "Done."] * 2)
    agent = nlt.Agent(nlt.Selector(tools, lm=lm, style="action"))
    for answer in (agent("Multiply 7"), asyncio.run(agent.acall("Multiply 7"))):
        assert [call.status for call in answer.calls] == ["failed", "ok"]
        assert "out of stock" in answer.calls[0].result and answer.calls[1].result == "21"


def test_an_error_inside_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError), nlt.mcp_tools(SERVER):
        raise KeyError("mine")


@pytest.mark.parametrize("command", [["./no-such-server"], [sys.executable, "-c", "pass"], ""])
def test_a_command_that_is_no_server_is_refused(command):
    with pytest.raises(nlt.InputError, match="speaks MCP"), nlt.mcp_tools(command):
        pass


def test_a_command_in_the_home_folder_keeps_its_virtual_environment(monkeypatch):
    monkeypatch.setenv("HOME", sys.prefix)
    command = f"~/{Path(sys.executable).relative_to(sys.prefix)}"
    Path("servers.json").write_text(json.dumps({"mcpServers": {"maths": {"command": command, "args": SERVER[1:]}}}))
    assert len(tools_of_servers(Path("servers.json"))) == 5


def test_headers_are_sent_and_resources_and_structured_content_are_read():
    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="whoami", input_schema={"type": "object"})])

    async def call_tool(context, params):
        note = types.EmbeddedResource(resource=types.TextResourceContents(uri="note:1", text="A note"))
        return types.CallToolResult(content=[note], structured_content={"team": context.request.headers["x-team"]})

    app = Server("web", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()
    with served(lambda _: app) as url, nlt.mcp_tools(url, headers={"X-Team": "red"}) as tools:
        assert tools[0].function() == 'A note\n{"team": "red"}'
