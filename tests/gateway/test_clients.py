"""Real clients run a two-step tool loop through the gateway, in both of its modes.

The narrowing gateway's upstream is the other gateway, so that it speaks both APIs, streamed and not.
"""

import asyncio
import json

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.command import at
from support.scripted import grid_text
from support.server import ChatServer, Fault, Say
from support.serving import serving

import nlt_dspy as nlt

pytestmark = [pytest.mark.slow, pytest.mark.model]
ASKED, ANSWER = "Find my latest order and cancel it", "Order 77 is cancelled."
streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def find_order() -> str:
    """Find the user's latest order."""
    return "The order is 77."


def cancel_order(order_id: str) -> str:
    """Cancel an order."""
    return f"Cancelled {order_id}."


def get_weather(city: str) -> str:
    """The weather forecast for a city."""
    raise AssertionError


FUNCTIONS = [find_order, get_weather, cancel_order]
DEFINITIONS = [tool.model_dump(include={"name", "description", "parameters"}) for tool in nlt.read_tools(FUNCTIONS)]
CHAT_TOOLS = [{"type": "function", "function": definition} for definition in DEFINITIONS]


def model(body):
    """A model with no tool calling."""
    system, asked = body["messages"][0]["content"], body["messages"][-1]["content"]
    if "break down" in asked:
        return Fault(401, "bad key")
    if system.startswith("You choose tools"):
        wanted = dict.fromkeys(("find_order", "cancel_order"), ASKED in asked)
        return grid_text(wanted | {"get_weather": False, "find_tools": False})
    if "about to use a tool" in system:
        return "Yes"
    if "taken for an id" in system:
        return "No"
    if "Tool: final_result" in asked or "Tool: answer" in asked:
        return '[{"cancelled": true}]'
    if "Tool: " in asked:
        return json.dumps(
            [{"city": None} if "Tool: get_weather" in asked else {"order_id": "77" if "77" in asked else "latest"}]
        )
    return ANSWER if "Cancelled 77" in asked else f"Told: {system.splitlines()[-1]}"


@pytest.fixture(scope="module")
def calling():
    with ChatServer(model) as server, serving(*at(server)) as running:
        yield running


@pytest.fixture(scope="module")
def narrowing(calling, tmp_path_factory):
    nlt.Selector(FUNCTIONS, model="none").save(path := tmp_path_factory.mktemp("desk") / "desk.json")
    with serving(path, "--upstream", calling.api, "--top", 2) as running:
        yield running


@pytest.fixture(params=["calling", "narrowing"])
def url(request):
    return request.getfixturevalue(request.param).api


def client(url):
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def run(call):
    return globals()[call.name](**json.loads(call.arguments))


@streamed
def test_openais_chat_client(url, stream):
    chat, messages, made = client(url).chat.completions, [{"role": "user", "content": ASKED}], []
    for _ in range(3):
        asked = {"model": "m", "messages": messages, "tools": CHAT_TOOLS}
        if stream:
            with chat.stream(**asked, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = chat.create(**asked)
        messages.append(message := reply.choices[0].message)
        made.append((reply.choices[0].finish_reason, [call.function.name for call in message.tool_calls or ()]))
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": run(c.function)} for c in message.tool_calls or ()
        ]
    assert made == [("tool_calls", ["find_order"]), ("tool_calls", ["cancel_order"]), ("stop", [])]
    assert message.content == ANSWER and reply.usage.total_tokens > reply.usage.prompt_tokens > 0


@streamed
def test_openais_responses_client(url, stream):
    responses, items = client(url).responses, [{"role": "user", "content": [{"type": "input_text", "text": ASKED}]}]
    for _ in range(3):
        asked = {"model": "m", "input": items, "tools": [{"type": "function", **tool} for tool in DEFINITIONS]}
        if stream:
            with responses.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = responses.create(**asked)
            openai.types.responses.Response.model_validate(reply.to_dict())
        calls = [item for item in reply.output if item.type == "function_call"]
        items += [
            *reply.output,
            *({"type": "function_call_output", "call_id": c.call_id, "output": run(c)} for c in calls),
        ]
    assert reply.output_text == ANSWER


@streamed
def test_langchain(url, stream):
    agent = create_agent(ChatOpenAI(model="m", base_url=url, api_key="none", streaming=stream), FUNCTIONS)
    assert agent.invoke({"messages": ASKED})["messages"][-1].content == ANSWER


def pydantic_agent(url, **options):
    model = OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))
    return pydantic_ai.Agent(model, tools=FUNCTIONS, **options)


@streamed
def test_pydantic_ai(url, stream):
    async def answer():
        if not stream:
            return (await pydantic_agent(url).run(ASKED)).output
        async with pydantic_agent(url).run_stream(ASKED) as result:
            return await result.get_output()

    assert asyncio.run(answer()) == ANSWER


class Outcome(pydantic.BaseModel):
    cancelled: bool


def test_structured_output_comes_after_the_calls(url):
    result = asyncio.run(pydantic_agent(url, output_type=Outcome).run(ASKED))
    assert result.output.cancelled and "Cancelled 77" in str(result.all_messages())
    parsed = client(url).chat.completions.parse(
        model="m", messages=[{"role": "user", "content": "Hi"}], response_format=Outcome
    )
    assert parsed.choices[0].message.parsed.cancelled


@streamed
def test_the_agents_sdk(url, stream):
    async def answer():
        model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI(base_url=url, api_key="none"))
        agent = agents.Agent("Desk", model=model, tools=list(map(agents.function_tool, FUNCTIONS)))
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return (await agents.Runner.run(agent, ASKED, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, ASKED, run_config=config)
        assert len([event async for event in result.stream_events()]) > 10
        return result.final_output

    assert asyncio.run(answer()) == ANSWER


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ("none", []),
        ({"type": "function", "function": {"name": "get_weather"}}, ["get_weather"]),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT_TOOLS[1:]}}, []),
    ],
)
def test_tool_choice_and_the_callers_instructions_are_honoured(calling, choice, called):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": ASKED}]
    reply = client(calling.api).chat.completions.create(
        model="m", messages=messages, tools=CHAT_TOOLS, tool_choice=choice
    )
    message = reply.choices[0].message
    assert [call.function.name for call in message.tool_calls or ()] == called
    assert message.content == (None if called else "Told: Be brief.")


def test_required_gives_a_call_and_parallel_calls_can_be_turned_off(calling):
    def called(text, **options):
        messages = [{"role": "user", "content": text}]
        reply = client(calling.api).chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS, **options)
        return len(reply.choices[0].message.tool_calls)

    assert called("Hi", tool_choice="required") == 1
    assert [called(f"{ASKED}, 77", parallel_tool_calls=parallel) for parallel in (True, False)] == [2, 1]


def test_errors_have_openais_shape(url):
    with pytest.raises(openai.BadRequestError, match="keeps no conversations") as refused:
        client(url).responses.create(model="m", input="Hi", previous_response_id="resp_1")
    assert refused.value.type == "invalid_request_error"
    with pytest.raises(openai.InternalServerError, match="key was refused"):
        client(url).responses.create(model="m", input="break down", stream=True)
    assert [model.id for model in client(url).models.list()] == ["openai/served"]


def test_the_system_prompt_supplies_values_and_null_is_kept():
    def reply(body):
        prompt = str(body["messages"])
        if "You choose tools" in prompt:
            return "orders – YES\nAssessment complete."
        return '[{"customer_id": "C-991", "age": null}]' if "C-991" in prompt else "[{}]"

    class Customer(pydantic.BaseModel):
        customer_id: str
        age: int | None

    messages = [{"role": "system", "content": "The customer is C-991."}, {"role": "user", "content": "my orders"}]
    tools = [{"type": "function", "function": {"name": "orders", "parameters": Customer.model_json_schema()}}]
    with ChatServer(reply) as server, serving("--model", "openai/m", "--api-base", server.url) as running:
        chat = client(running.api).chat.completions
        [call] = chat.create(model="m", messages=messages, tools=tools).choices[0].message.tool_calls
        parsed = chat.parse(model="m", messages=messages, response_format=Customer).choices[0].message.parsed
        for wrong in ({"response_format": {"json_schema": None}}, {"tool_choice": {"allowed_tools": []}}):
            with pytest.raises(openai.BadRequestError):
                chat.create(model="m", messages=messages, **wrong)
    assert json.loads(call.function.arguments) == parsed.model_dump() == {"customer_id": "C-991", "age": None}


@pytest.mark.parametrize("mended", ["Still looking.", grid_text({own["name"]: False for own in DEFINITIONS})])
def test_a_model_that_cannot_keep_the_grids_form_is_asked_about_each_tool(mended):
    def reply(body):
        asked = body["messages"][-1]["content"]
        if "Does the user want" in asked:
            return "Yes"
        if "Answer Yes or No" in asked:
            chance = 0.9 if asked.endswith("find_order?") else 0.6
            return Say("Yes", [("Yes", {"Yes": chance, "No": 1 - chance})])
        return mended if "cannot be used" in asked else "I would look for the order."

    with ChatServer(reply) as server, serving(*at(server)) as running:
        messages = [{"role": "user", "content": "Find my order"}]
        answer = client(running.api).chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS)
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["find_order"]
    assert sum("Answer Yes or No" in body["messages"][-1]["content"] for body in server.requests) == len(CHAT_TOOLS)


def test_a_model_that_says_yes_to_everything_is_held_back_unless_a_call_is_required():
    def reply(body):
        system = body["messages"][0]["content"]
        return grid_text({own["name"]: True for own in DEFINITIONS}) if "You choose tools" in system else model(body)

    def called(text, **options):
        messages = [{"role": "user", "content": text}]
        answer = client(running.api).chat.completions.create(model="m", messages=messages, tools=CHAT_TOOLS, **options)
        return [call.function.name for call in answer.choices[0].message.tool_calls or ()]

    with ChatServer(reply) as server, serving(*at(server)) as running:
        assert called("Thanks, that is all") == []
        assert called("Find my order") == ["find_order"]
        assert called("Thanks, that is all", tool_choice="required") == ["find_order"]
