"""The proxy's tools, in front of a server that breaks the protocol as real ones do."""

import json

import pytest
from starlette.responses import Response
from support.mcp_in_process import RawServer, proxied, served

from nlt_dspy.tools.mcp_config import ServerConfig

pytestmark = pytest.mark.anyio
DONE = {"content": [{"type": "text", "text": "shelf 4"}]}


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


@pytest.fixture
def raw():
    with served(server := RawServer({"tools/list": {"tools": [tool("find_book")]}, "tools/call": DONE}, 400)) as url:
        server.proxied = lambda mode="legacy", **lists: proxied(
            [ServerConfig(name="library", url=url, tool_lists=lists)], mode=mode
        )
        yield server


async def listed(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools[3:]}


async def test_a_session_that_is_lost_with_status_400_is_opened_again_within_the_call(raw):
    async with raw.proxied() as client:
        await client.call_tool("find_book")
        raw.sessions.clear()
        assert (await client.call_tool("find_book")).content[0].text == "shelf 4"
    assert raw.calls == ["find_book"] * 2


async def test_a_result_that_is_only_structured_gets_its_json_as_text(raw):
    raw.replies["tools/call"] = {"content": [], "structuredContent": {"notes": ["buy stamps"]}}
    async with raw.proxied() as client:
        result = await client.call_tool("call_tool", {"name": "find_book"})
    assert json.loads(result.content[0].text) == result.structured_content == {"notes": ["buy stamps"]}


@pytest.mark.parametrize("reply", [{"content": "shelf 4"}, Response("{shelf", media_type="application/json")])
async def test_a_malformed_result_says_that_the_call_may_have_run(raw, reply):
    raw.replies["tools/call"] = lambda _: reply
    async with raw.proxied() as client:
        result = await client.call_tool("find_book")
    assert result.is_error and "may have run" in result.content[0].text and raw.calls == ["find_book"]


async def test_a_bad_definition_costs_no_other_tool_and_one_that_cannot_run_is_named(raw, caplog):
    raw.replies["tools/list"]["tools"] += [
        tool("untyped", inputSchema={"properties": {"title": {"type": "string"}}}),
        tool("listed", inputSchema=[], outputSchema={"type": "array"}),
        tool("research", execution={"taskSupport": "required"}),
        tool("refresh", _meta={"ui": {"visibility": ["app"]}}),
        {"description": "It has no name."},
    ]
    async with raw.proxied(pinnedTools=["*"]) as client:
        tools = await listed(client)
        assert not (await client.call_tool("listed", {"any": 1})).is_error
    assert list(tools) == ["find_book", "untyped", "listed"] and "title" in tools["untyped"].input_schema["properties"]
    assert "'research' is not offered" in caplog.text and "'untyped' has a schema" in caplog.text


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["a"], ""), "": (["b"], "2"), "2": (["c"], None)},
        {None: (["a", "b", "c"], ""), "": (["a", "b", "c"], "")},
    ],
    ids=["as-a-cursor", "as-an-end"],
)
async def test_an_empty_cursor_does_not_end_a_listing_nor_make_it_endless(raw, pages):
    def page(params):
        names, cursor = pages[params.get("cursor")]
        return {"tools": list(map(tool, names))} | ({} if cursor is None else {"nextCursor": cursor})

    raw.replies["tools/list"] = page
    async with raw.proxied(pinnedTools=["*"]) as client:
        assert list(await listed(client)) == ["a", "b", "c"]


async def test_pinned_tools_are_listed_with_no_program_and_a_misspelt_switch_fails_closed(raw, caplog):
    raw.replies["tools/list"]["tools"] += [tool("lend"), tool("delete_book")]
    async with raw.proxied(pinnedTools=["lend", "delete_book"], disabledTools=["delete_bok"]) as client:
        assert list(await listed(client)) == ["lend"]
        assert (await client.call_tool("delete_book")).is_error and not (await client.call_tool("lend")).is_error
    assert raw.calls == ["lend"] and "disabledTools has 'delete_bok'" in caplog.text
