"""The gateway's bill, what a short list keeps, the time that it adds, and the calls that a model makes behind it."""

import asyncio
import json
import re
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, product
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

import nlt_dspy as nlt
from experiments.bench import billing, data, scoring, traffic
from experiments.bench.tables import header, line, percent
from nlt_dspy import lab
from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.gateway.dialects.base import without
from nlt_dspy.screen.screen import screen_of

CHAT = "/v1/chat/completions"
BILLED = {"airline": billing.airline, "even": billing.even_use}
NARROWED = {"metatool": data.metatool, "trip-desk": data.chat_logs}
# Chosen for a model on a CPU: their five tools have short schemas, and neighbours share them, so its cache holds.
GITHUB_ANSWERED = {"Who am I?": "get_me"}
GITHUB_MISSED = {
    "Do I have any notifications?": "list_notifications",
    "Any notifications?": "list_notifications",
    "Check my notifications.": "list_notifications",
    "Are there notifications for me?": "list_notifications",
    "Clear my inbox.": "mark_all_notifications_read",
    "Wipe my inbox.": "mark_all_notifications_read",
    "Remove acme/widgets from my favourites.": "unstar_repository",
    "What is my name?": "get_me",
}
APIS = ("chat", "responses", "anthropic")
TOP, MAX_TOKENS = 5, 60


def add_arguments(parser: ArgumentParser) -> None:
    usual = [*BILLED, *NARROWED, "overhead"]
    scoring.add_data_arguments(parser, [*usual, "github"], usual)
    parser.add_argument("--programs", type=Path, help="for airline and even: keep the programs here, and reuse them")
    parser.add_argument("--requests", type=int, default=10_000, help="for overhead")
    parser.add_argument("--api-base", help="for github: an OpenAI-compatible server")
    parser.add_argument("--model", help="for github: the model's name on that server")


def run(args: Namespace) -> None:
    if "github" in args.only and not (args.api_base and args.model):
        sys.exit("github asks a real model. Give --api-base and --model.")
    if cases := [case for name in args.only if name in BILLED for case in BILLED[name](args.data, args.split)]:
        with tempfile.TemporaryDirectory() as folder:
            billing.bills(cases, (args.programs or Path(folder)) / args.split)
    if sets := [name for name in args.only if name in NARROWED]:
        header("Data", "Needed tools kept", "Tools sent", "Tool tokens saved")
        for name in sets:
            narrowing(name, NARROWED[name](args.data / name, args.split))
    github = args.data / "github-mcp" / "tools.json"
    if "overhead" in args.only:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(overhead(nlt.read_tools(github), Path(folder, "program.json"), args.requests))
    if "github" in args.only:
        with traffic.serving("--upstream", args.api_base, "--top", TOP) as service:
            searches(service, args.model, billing.as_functions(nlt.read_tools(github)))


def narrowing(name: str, benchmark: data.Benchmark) -> None:
    selector = benchmark.screen_alone()
    figures = lab.evaluate(selector, benchmark.test, track=False, progress=False).narrowing
    line(
        name, f"{figures['recall']:.1%}", f"{figures['tools']:.1f} of {len(selector.tools)}", percent(figures["saved"])
    )


async def overhead(tools: Sequence[nlt.Tool], program: Path, requests: int) -> None:
    """The upstream is a stand-in that answers at once. No two messages are alike, so that no score is cached."""
    offered = json.dumps(billing.as_functions(tools))

    def row(number: int) -> dict[str, Any]:
        name = tools[number % len(tools)].name
        return {"message": f"Could you {name.replace('_', ' ')} for ticket {number}?", "tools": [name]}

    def exchange(number: int) -> list[dict[str, Any]]:
        function = {"name": row(number)["tools"][0], "arguments": json.dumps({"ticket": number})}
        return [
            {"role": "user", "content": row(number)["message"]},
            {"role": "assistant", "tool_calls": [{"id": f"call_{number}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"call_{number}", "content": json.dumps({"ticket": number, "ok": True})},
            {"role": "assistant", "content": "That is done."},
        ]

    def bodies(numbers: Iterable[int], more: str = "", history: Sequence[Any] = ()) -> Iterator[bytes]:
        for number in numbers:
            turns = json.dumps([*history, {"role": "user", "content": row(number)["message"]}])
            yield f'{{"model": "m", {more}"messages": {turns}, "tools": {offered}}}'.encode()

    async def added(history: list[Any]) -> str:
        screen, direct, through = [], [], []
        for start in range(requests, requests + max(1, requests // 20), 10):  # In turn, so that load falls on all.
            numbers = range(start, start + 10)
            for number in numbers:
                asked = Conversation.of(row(number)["message"], history[-KEPT_TURNS:])
                began = time.perf_counter()
                scorer.relevance(asked)
                screen.append(time.perf_counter() - began)
            direct += (await traffic.send(upstream, 1, bodies(numbers, history=history), CHAT)).seconds
            through += (await traffic.send(service.port, 1, bodies(numbers, history=history), CHAT)).seconds
        # The quickest tenth, which other work on the machine disturbs least.
        screen_ms, direct_ms, through_ms = 1000 * np.quantile([screen, direct, through], 0.1, axis=1)
        return f"{through_ms - direct_ms - screen_ms:.1f} ms more than the screen's own {screen_ms:.1f}"

    selector = data.Benchmark({"tools": tools}, [row(number) for number in range(5 * len(tools))], []).screen_alone()
    selector.save(program)
    compiled = selector.program
    upstream, scorer = await traffic.stand_in(), screen_of(compiled)
    # With --top, the screen runs on every request. A plan may not need it, and its time could not be taken off.
    with traffic.serving(program, "--upstream", f"http://127.0.0.1:{upstream}/v1", "--top", TOP) as service:
        await traffic.send(service.port, 64, bodies(range(requests // 10)), CHAT)
        header("Measure", "Result")
        line(f"The gateway with {len(tools)} tools", await added([]))
        earlier = [message for number in range(50) for message in exchange(number % 10)]
        line(f"The same after {len(earlier)} messages, half of them calls and results", await added(earlier))
        delays = await traffic.chunk_delays(service.port, next(bodies([0], '"stream": true, ')), CHAT)
        line("The longest delay of a streamed chunk", f"{1000 * max(delays):.0f} ms")
        before = service.megabytes()
        sent = await traffic.send(service.port, 64, bodies(range(2 * requests, 3 * requests)), CHAT)
        line(
            f"{requests:,} requests from 64 clients",
            f"{sent.errors} errors, and memory went from {before} to {service.megabytes()} MB.",
        )


def searches(service: traffic.Service, model: str, tools: list[dict[str, Any]]) -> None:
    """The first requests go through every API. The others, whose tool is held back, take the APIs in turn."""
    cases = [*product(GITHUB_ANSWERED, APIS), *zip(GITHUB_MISSED, cycle(APIS))]
    url, untrained = f"http://127.0.0.1:{service.port}", nlt.Selector(["any"], lm="none")

    def rounds() -> float:
        with urlopen(f"{url}/metrics") as metrics:
            return float(re.findall(rb"\nnlt_search_rounds_total (.+)", metrics.read())[0])

    header("Request", "API", "Needs", "Sent at first", "Searches", "Got")
    for request, api in cases:
        needed, messages = (GITHUB_ANSWERED | GITHUB_MISSED)[request], [{"role": "user", "content": request}]
        sent = [tool["function"]["name"] for tool in untrained.narrow(tools, messages, top=TOP)]
        before, got = rounds(), ask_in(api, url, model, messages, tools)
        line(request, api, needed, "Yes" if needed in sent else "No", f"{rounds() - before:g}", got)


def ask_in(api: str, url: str, model: str, messages: list[Any], tools: list[dict[str, Any]]) -> str:
    """The calls or else the text that the API's own client gets."""
    import anthropic
    import openai

    connection = {"api_key": "none", "timeout": 1800, "max_retries": 0}
    asked, functions = {"model": model, "extra_body": {"temperature": 0}}, [tool["function"] for tool in tools]
    client = openai.OpenAI(base_url=f"{url}/v1", **connection)
    if api == "chat":
        reply = client.chat.completions.create(**asked, messages=messages, tools=tools, max_tokens=MAX_TOKENS)
        said = reply.choices[0].message
        calls, text = (
            [f"{call.function.name} {call.function.arguments}" for call in said.tool_calls or ()],
            said.content,
        )
    elif api == "responses":
        listed = [{"type": "function", **function} for function in functions]
        reply = client.responses.create(**asked, input=messages, tools=listed, max_output_tokens=MAX_TOKENS)
        calls = [f"{item.name} {item.arguments}" for item in reply.output if item.type == "function_call"]
        text = reply.output_text
    else:
        listed = [without(function, "parameters") | {"input_schema": function["parameters"]} for function in functions]
        client = anthropic.Anthropic(base_url=url, **connection)
        blocks = client.messages.create(**asked, messages=messages, tools=listed, max_tokens=MAX_TOKENS).content
        calls = [f"{block.name} {json.dumps(block.input)}" for block in blocks if block.type == "tool_use"]
        text = "".join(block.text for block in blocks if block.type == "text")
    return "; ".join(calls) or f"Text: {text!r:.100}"
