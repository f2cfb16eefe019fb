"""Real clients and frameworks, each holding the same conversation of three turns, whose second needs a held tool.

Each function gives the three answers.
"""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from support.provider import Answer, deferred, names

TURNS = ["Find my latest order", "Count the stock on shelf 3", "Thanks a lot"]
ANSWERS = ["It is on its way.", "It will rain on the parcel.", "You are welcome."]


def find_order() -> str:
    """Find the user's latest order."""
    return "It arrives in Oslo."


def get_weather() -> str:
    """The weather forecast for a city."""
    return "Rain in Oslo."


def shelf_counter(number):
    def count() -> str:
        raise AssertionError

    count.__name__, count.__doc__ = f"count_shelf_{number}", f"Count the stock on shelf {number}."
    return count


FUNCTIONS = [find_order, *map(shelf_counter, range(20)), get_weather]
DEFINITIONS = [{"name": function.__name__, "description": function.__doc__} for function in FUNCTIONS]
SCHEMA = {"type": "object", "properties": {}}
_RUN = {function.__name__: function for function in FUNCTIONS}


def listed_in(body):
    """With Responses, pydantic-ai adds a found tool to the conversation rather than to the list."""
    additions = [item for item in body.get("input", ()) if item.get("type") == "additional_tools"]
    return [name for holder in [body, *additions] for name in names(holder)]


def loaded_in(body):
    return [name for name in listed_in(body) if name not in deferred(body)]


def model(body):
    """It calls only tools that it can reach, and searches for one that it lacks."""
    said = json.dumps(body.get("messages") or body["input"])
    if "arrives in Oslo" not in said:
        return Answer("", [("find_order", {})], "First the order.")
    if TURNS[1] not in said or "Rain in Oslo" in said:
        return Answer(ANSWERS[sum(turn in said for turn in TURNS) - 1], [], "I can answer.")
    has_search = any(tool.get("type", "").startswith("tool_search") for tool in body["tools"])
    if "get_weather" in (listed_in(body) if has_search or '"tool_reference"' in said else loaded_in(body)):
        return Answer("", [("get_weather", {})], "Now the weather.")
    return Answer("", [("find_tools", {"query": "weather forecast"})], "I lack a tool.")


def _by_hand(step):
    """`step` adds a reply and its calls' results to the history, and gives the answer once there is one."""
    history, answers = [], []
    for turn in TURNS:
        history.append({"role": "user", "content": turn})
        answers.append(next(filter(None, (step(history) for _ in range(3)))))
    return answers


def own_client(url, api, name, stream):
    """The `openai` or the `anthropic` package."""

    def chat(history):
        tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in DEFINITIONS]
        asked = {"model": name, "messages": history, "tools": tools}
        if stream:
            with client.chat.completions.stream(**asked) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**asked).choices[0].message
        history.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            history.append({"role": "tool", "tool_call_id": call.id, "content": _RUN[call.function.name]()})
        return message.content

    def responses(history):
        tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in DEFINITIONS]
        reply = client.responses.create(model=name, input=history, tools=tools, stream=stream)
        items = [e.item for e in reply if e.type == "response.output_item.done"] if stream else reply.output
        history += [item.model_dump(exclude_none=True) for item in items]
        for call in (item for item in items if item.type == "function_call"):
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": _RUN[call.name]()})
        return "".join(item.content[0].text for item in items if item.type == "message")

    def messages(history):
        tools = [tool | {"input_schema": SCHEMA} for tool in DEFINITIONS]
        asked = {"model": name, "max_tokens": 99, "messages": history, "tools": tools}
        if stream:
            with client.messages.stream(**asked) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**asked).content
        history.append({"role": "assistant", "content": blocks})
        if calls := [block for block in blocks if block.type == "tool_use"]:
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": _RUN[call.name]()} for call in calls]
            history.append({"role": "user", "content": results})
        return "".join(block.text for block in blocks if block.type == "text")

    kind, base = (anthropic.Anthropic, url.removesuffix("/v1")) if api == "messages" else (openai.OpenAI, url)
    with kind(base_url=base, api_key="none", max_retries=0) as client:
        return _by_hand({"chat": chat, "responses": responses, "messages": messages}[api])


def langchain(url, api, name, stream, *middleware):
    settings = {"model": name, "api_key": "none", "streaming": stream, "max_retries": 0}
    if api == "messages":
        chat = ChatAnthropic(base_url=url.removesuffix("/v1"), **settings)
    else:
        chat = ChatOpenAI(base_url=url, use_responses_api=api == "responses", **settings)
    agent, history, answers = create_agent(chat, FUNCTIONS, middleware=middleware), [], []
    for turn in TURNS:
        history = agent.invoke({"messages": [*history, ("user", turn)]})["messages"]
        answers.append(history[-1].text)
    return answers


def pydantic(url, api, name, stream, *capabilities):
    async def run():
        if api == "messages":
            chat = AnthropicModel(name, provider=AnthropicProvider(base_url=url.removesuffix("/v1"), api_key="none"))
        else:
            kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
            chat = kind(name, provider=OpenAIProvider(base_url=url, api_key="none"))
        agent = pydantic_ai.Agent(chat, tools=FUNCTIONS, capabilities=capabilities, model_settings={"max_tokens": 99})
        history, answers = [], []
        async with agent:
            for turn in TURNS:
                if stream:
                    async with agent.run_stream(turn, message_history=history) as result:
                        answers.append(await result.get_output())
                else:
                    answers.append((result := await agent.run(turn, message_history=history)).output)
                history = result.all_messages()
        return answers

    return asyncio.run(run())


def agents_sdk(url, api, name, stream):
    async def run():
        kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
        config, history, answers = agents.RunConfig(tracing_disabled=True), [], []
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            agent = agents.Agent("Desk", model=kind(name, client), tools=list(map(agents.function_tool, FUNCTIONS)))
            for turn in TURNS:
                history.append({"role": "user", "content": turn})
                if stream:
                    result = agents.Runner.run_streamed(agent, history, run_config=config)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await agents.Runner.run(agent, history, run_config=config)
                history = result.to_input_list()
                answers.append(result.final_output)
        return answers

    return asyncio.run(run())
