"""The adapters follow the gateway's plan inside LangChain and pydantic-ai."""

import asyncio

import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.settings import ToolOrOutput
from support import clients
from support.provider import BINDING_BETA, SIGNING, STALE, Answer, Provider
from support.server import ChatServer, Fault, Say

import nlt_dspy as nlt
from nlt_dspy.gateway.dialects.base import TOOL_LIMIT
from nlt_dspy.gateway.search_tool import FOUND
from nlt_dspy.integrations.langchain import SelectorMiddleware
from nlt_dspy.integrations.pydantic_ai import SelectorCapability
from nlt_dspy.program.plans import PlanRule

pytestmark = pytest.mark.model
ASKED = "Find my latest order"
ABOUT = {"find_order": "Find the user's latest order.", "get_weather": "The weather forecast for a city."}


def tool(name, description):
    def function() -> str:
        return f"{name} ran"

    function.__name__, function.__doc__ = name, description
    return function


def catalog(size):
    shelves = {f"count_shelf_{number}": f"Count the stock on shelf {number}." for number in range(size - len(ABOUT))}
    return [tool(*pair) for pair in (ABOUT | shelves).items()]


def search(query, name="find_tools"):
    return Say(calls=[(name, {"query": query})])


def sent(server):
    return [[tool["function"]["name"] for tool in body["tools"]] for body in server.requests]


def in_langchain(server, functions, selector, **settings):
    model = ChatOpenAI(model="m", base_url=server.url, api_key="none")
    agent = create_agent(model, functions, middleware=[SelectorMiddleware(selector, **settings)])
    return [message.content for message in agent.invoke({"messages": ASKED})["messages"] if message.type == "tool"]


def pydantic_agent(server, functions, selector, **settings):
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=server.url, api_key="none"))
    return pydantic_ai.Agent(model, tools=functions, capabilities=[SelectorCapability(selector, **settings)])


def in_pydantic_ai(server, functions, selector, **settings):
    history = asyncio.run(pydantic_agent(server, functions, selector, **settings).run(ASKED)).all_messages()
    return [part.content for message in history for part in message.parts if part.part_kind == "tool-return"]


each_framework = pytest.mark.parametrize("run", [in_langchain, in_pydantic_ai])


@pytest.fixture(scope="module")
def selector():
    return nlt.Selector(catalog(30), lm="none")


@each_framework
def test_a_list_that_no_plan_makes_cheaper_goes_whole_with_no_search_tool(run, selector):
    with ChatServer(["Done."]) as server:
        run(server, catalog(2), selector)
    assert sent(server) == [list(ABOUT)]


@each_framework
def test_a_programs_plan_is_followed_with_no_top(run, selector):
    planned = nlt.Selector(selector.program.but(plans=(PlanRule(core=("get_weather",)),)), lm="none")
    with ChatServer(["Done."]) as server:
        run(server, catalog(30), planned, cache_price=1)
    assert sent(server) == [["get_weather", "find_tools"]]


@each_framework
def test_a_tool_that_was_held_back_is_found_and_called_and_the_list_then_holds_still(run, selector):
    with ChatServer([search("weather forecast"), Say(calls=[("get_weather", {})]), "Done."]) as server:
        results = run(server, catalog(30), selector, top=1)
    first, second, third = sent(server)
    assert first == ["find_order", "find_tools"] and "get_weather" in second and len(second) < 10
    assert "get_weather" in results[0] and results[1] == "get_weather ran" and third[: len(second)] == second


@each_framework
@pytest.mark.parametrize("size", [30, TOOL_LIMIT + 30])
def test_each_search_brings_other_tools(run, selector, size):
    with ChatServer([*[search("stock on a shelf")] * 3, "Done."]) as server:
        run(server, catalog(size), selector, top=1)
    assert [len(set(names)) for names in sent(server)] == [2 + FOUND * searches for searches in range(4)]


@each_framework
def test_the_users_own_find_tools_is_run_as_any_other(run, selector):
    functions = [*catalog(30), tool("find_tools", "Find hammers and saws in the shed.")]
    with ChatServer([Say(calls=[("find_tools", {})]), "Done."]) as server:
        assert run(server, functions, selector, top=1) == ["find_tools ran"]
    assert "nlt_find_tools" in sent(server)[0] if run is in_pydantic_ai else len(sent(server)[0]) == len(functions)


ADAPTERS = [(clients.langchain, SelectorMiddleware), (clients.pydantic, SelectorCapability)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("api", "name"), [("chat", "m"), ("responses", "m"), ("messages", "m"), ("messages", SIGNING)])
@pytest.mark.parametrize(("client", "adapter"), ADAPTERS)
def test_the_strict_provider_takes_a_conversation_that_needs_a_held_tool(client, adapter, api, name, stream):
    with Provider(clients.model) as provider:
        answers = client(provider.url, api, name, stream, adapter(nlt.Selector(clients.FUNCTIONS), 1))
    assert answers == clients.ANSWERS and not provider.refusals
    first, most = provider.requests[0], max(len(clients.loaded_in(body)) for body in provider.requests)
    if (client, name) == (clients.langchain, SIGNING):  # This address is not known to defer tools.
        assert len(clients.loaded_in(first)) == most == len(clients.FUNCTIONS)
    else:
        assert clients.loaded_in(first) == ["find_order", "find_tools"] and most < len(clients.FUNCTIONS) / 2
        assert "Up to 22 of your tools" in str(first) and "weather" in str(first)


def test_langchain_searches_only_what_other_middleware_let_through_also_under_asyncio(selector):
    @wrap_model_call
    async def without_weather(request, handler):
        return await handler(request.override(tools=[tool for tool in request.tools if tool.name != "get_weather"]))

    async def run():
        async with openai.DefaultAsyncHttpxClient() as client:
            model = ChatOpenAI(model="m", base_url=server.url, api_key="none", http_async_client=client)
            agent = create_agent(model, catalog(30), middleware=[without_weather, SelectorMiddleware(selector, 1)])
            await agent.ainvoke({"messages": ASKED})

    with ChatServer([search("weather forecast, stock on shelf 7"), "Done."]) as server:
        asyncio.run(run())
    assert "count_shelf_7" in sent(server)[1] and "get_weather" not in str(server.requests)


def test_langchain_sends_a_refused_request_again_as_it_came(selector):
    with ChatServer([Fault(400), "Done."]) as server:
        in_langchain(server, catalog(30), selector, top=1)
    assert list(map(len, sent(server))) == [2, 30]


def test_what_langchain_found_outlasts_a_checkpoint(selector):
    with ChatServer([search("weather forecast"), "Done.", "Done."]) as server:
        model, middleware = ChatOpenAI(model="m", base_url=server.url, api_key="none"), SelectorMiddleware(selector, 1)
        agent = create_agent(model, catalog(30), middleware=[middleware], checkpointer=InMemorySaver())
        for _ in range(2):
            agent.invoke({"messages": ASKED}, {"configurable": {"thread_id": "1"}})
    assert "get_weather" in sent(server)[-1]


def test_langchain_uses_anthropics_own_deferred_tools(selector):
    listed = []

    @wrap_model_call
    def instead_of_sending(request, handler):
        listed.extend(request.model.bind_tools(request.tools).kwargs["tools"])
        return AIMessage("Done.")

    model = ChatAnthropic(model="claude-sonnet-4-5", base_url="https://api.anthropic.com", api_key="none")
    middleware = [SelectorMiddleware(selector, top=1), instead_of_sending]
    create_agent(model, catalog(30), middleware=middleware).invoke({"messages": ASKED})
    assert [tool["name"] for tool in listed if not tool.get("defer_loading")] == ["find_order", "tool_search_tool_bm25"]
    assert len(listed) == 31


def test_an_agent_that_defers_tools_itself_is_left_alone(selector):
    *others, last = catalog(30)
    with ChatServer(["Done.", "Done."]) as server:
        in_langchain(
            server, [*others, StructuredTool.from_function(last, extras={"defer_loading": True})], selector, top=1
        )
        in_pydantic_ai(server, [*others, pydantic_ai.Tool(last, defer_loading=True)], selector, top=1)
    assert all(len(names) == 30 and "find_tools" not in names for names in sent(server))


@pytest.mark.parametrize("choice", [["get_weather"], ToolOrOutput(["get_weather"])])
def test_pydantic_ais_tool_choice_keeps_its_tool(selector, choice):
    def settings(context):
        return {"tool_choice": choice} if context.run_step == 1 else {}

    with ChatServer([Say(calls=[("get_weather", {})]), "Done."]) as server:
        asyncio.run(pydantic_agent(server, catalog(30), selector, top=1).run(ASKED, model_settings=settings))
    assert "get_weather" in sent(server)[0] and "get_weather ran" in str(server.requests[1])


def test_pydantic_ais_text_content_is_read_as_text(selector):
    with ChatServer(["Done."]) as server:
        prompt = [pydantic_ai.TextContent(ASKED), pydantic_ai.CachePoint()]
        asyncio.run(pydantic_agent(server, catalog(30), selector, top=1).run(prompt))
    assert sent(server) == [["find_order", "find_tools"]]


@pytest.mark.parametrize("adapter", [SelectorMiddleware, SelectorCapability])
@pytest.mark.parametrize("setting", [{"top": 0}, {"cache_price": 10}])
def test_a_wrong_setting_is_refused_at_once(selector, adapter, setting):
    with pytest.raises(nlt.InputError, match=next(iter(setting))):
        adapter(selector, **setting)


@pytest.mark.parametrize("settings", [{}, {"thinking": {"type": "adaptive"}, "betas": ["some-beta"]}])
def test_langchain_drops_thinking_that_was_signed_under_another_plan(selector, settings):
    stale = AIMessage([{"type": "thinking", "thinking": "Hm.", "signature": "other"}, {"type": "text", "text": "Hi"}])
    with Provider([Answer("Done.")]) as provider:
        model = ChatAnthropic(model=SIGNING, base_url=provider.url.removesuffix("/v1"), api_key="none", **settings)
        agent = create_agent(model, catalog(30), middleware=[SelectorMiddleware(selector, top=1)])
        assert agent.invoke({"messages": [("user", "Hi"), stale, ("user", ASKED)]})["messages"][-1].text == "Done."
    assert provider.refusals == [STALE]
    assert provider.request_headers[-1]["anthropic-beta"].split(",") == [*settings.get("betas", ()), BINDING_BETA]
