"""A server's questions and instructions reach the client, whichever protocol each of them speaks."""

import anyio
import pytest
from mcp import types
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from support.mcp_in_process import proxied, served

from nlt_dspy.tools.mcp_config import ServerConfig

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*deprecated as of")]
FORM = {"type": "object", "properties": {"seat": {"type": "string"}}}
HELLO = types.SamplingMessage(role="user", content=types.TextContent(type="text", text="Hello"))
QUESTIONS = {
    "elicit": types.ElicitRequest(params=types.ElicitRequestFormParams(message="Which seat?", requested_schema=FORM)),
    "sample": types.CreateMessageRequest(params=types.CreateMessageRequestParams(messages=[HELLO], max_tokens=9)),
    "roots": types.ListRootsRequest(),
}
ANSWERS = {"elicit": types.ElicitResult, "sample": types.CreateMessageResult, "roots": types.ListRootsResult}


class Asking:
    """Its tool `ask` puts all three questions, and gives the answers. `abilities` tells what its client declared."""

    def __init__(self, protocol):
        self.protocol, self.begun, self.roots_changed = protocol, 0, []

    def __call__(self, origin):
        server = Server("asking", instructions="Book early.", on_list_tools=self.list_tools, on_call_tool=self.call)
        server.middleware.append(self.refuse_the_newest_protocol)
        return server.streamable_http_app()

    async def refuse_the_newest_protocol(self, context, call_next):
        if context.method == "server/discover" and self.protocol == "legacy":
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
        if context.method == "notifications/roots/list_changed":
            self.roots_changed.append(await context.session.send_request(QUESTIONS["roots"], ANSWERS["roots"]))
        return await call_next(context)

    async def list_tools(self, context, params):
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in ("ask", "abilities")]
        return types.ListToolsResult(tools=tools)

    async def call(self, context, params):
        if params.name == "abilities":
            return said(",".join(sorted(context.session.client_capabilities.model_dump(exclude_none=True))))
        if params.input_responses:
            return said(str(params.input_responses))
        self.begun += 1
        if self.protocol != "legacy":
            return types.InputRequiredResult(input_requests=QUESTIONS)
        related = ServerMessageMetadata(related_request_id=context.request_id)
        send = context.session.send_request
        return said(str([await send(QUESTIONS[key], ANSWERS[key], metadata=related) for key in QUESTIONS]))


def said(text):
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)])


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"seat": f"12A, for {params.message}"})


async def sample(context, params):
    reply = types.TextContent(type="text", text=f"{params.messages[0].content.text} to you")
    return types.CreateMessageResult(role="assistant", content=reply, model="mine")


async def roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///srv/trips")])


ABLE = {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": roots}


@pytest.fixture(scope="module", params=["legacy", "auto"], ids=["older-server", "newest-server"])
def server(request):
    with served(asking := Asking(request.param)) as url:
        asking.configs = [ServerConfig(name="trips", url=url)]
        yield asking


@pytest.fixture(params=["legacy", "auto"], ids=["older-client", "newest-client"])
def mode(request):
    return request.param


async def test_elicitation_sampling_and_roots_are_answered_by_the_client_and_the_call_is_made_once(server, mode):
    before = server.begun
    async with proxied(server.configs, mode=mode, **ABLE) as client:
        result = await client.call_tool("call_tool", {"name": "ask"})
    text = result.content[0].text
    assert "12A, for Which seat?" in text and "Hello to you" in text and "file:///srv/trips" in text
    assert server.begun == before + 1


async def test_a_server_is_told_only_what_the_one_client_can_do_and_its_instructions_pass(server, mode):
    async with proxied(server.configs, mode=mode, elicitation_callback=elicit) as client:
        assert "trips" in client.instructions and "Book early." in client.instructions
        assert (await client.call_tool("abilities")).content[0].text == "elicitation"


@pytest.mark.model
async def test_a_server_that_missed_the_handshake_gives_its_instructions_with_its_tools(server, monkeypatch):
    monkeypatch.setattr("nlt_dspy.gateway.mcp.proxy._HANDSHAKE_SECONDS", 0)
    async with proxied(server.configs, mode="legacy") as client:
        found = await client.call_tool("find_tools", {"query": "abilities"})
        assert not client.instructions and found.structured_content["instructions"] == {"trips": "Book early."}


async def test_among_several_clients_one_that_cannot_answer_gets_an_error_that_says_so(server, mode):
    async with proxied(server.configs, one_client=False, mode=mode) as client:
        with pytest.raises(MCPError, match="does not support"):
            await client.call_tool("ask")


async def test_an_answer_to_no_question_runs_nothing(server):
    before = server.begun
    async with proxied(server.configs, **ABLE) as client:
        with pytest.raises(MCPError, match="has ended"):
            await client.call_tool("ask", request_state="stale")
    assert server.begun == before


async def test_a_server_can_ask_for_roots_outside_a_call_when_they_change():
    with served(asking := Asking("legacy")) as url:
        async with proxied([ServerConfig(name="trips", url=url)], mode="legacy", **ABLE) as client:
            for times in (1, 2):  # Once for the new client, and once for its notice.
                while len(asking.roots_changed) < times:
                    await anyio.sleep(0.02)
                await client.send_roots_list_changed()
    assert [str(answer.roots[0].uri) for answer in asking.roots_changed[:2]] == ["file:///srv/trips"] * 2
