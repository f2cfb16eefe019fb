"""How often a model calls `find_tools` when the tool that it needs is held back.

Three of GitHub's tools are listed, and none of them serves the requests, which a model wrote.
"""

import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import dspy
from dspy import lm15

from experiments.bench import data
from experiments.bench.tables import header, line
from experiments.bench.unasked import REQUESTS, share
from nlt_dspy.gateway.search_tool import SEARCH_NAME, search_tool
from nlt_dspy.lab.measuring.workers import each, threads_for
from nlt_dspy.lm.models import open_lm

LISTED = ["get_me", "get_latest_release", "list_branches"]
SYSTEM = "You are an assistant for GitHub. Use your tools to do what the user asks."
PLAIN = (
    "Find more tools. Only some of your tools are listed. If none of them fits what you need to do, "
    "call this before you answer. The tools that it finds can then be called."
)
_WRITTEN_CALL = re.compile(r'<tool_call>\s*\{\s*"name":\s*"([^"]+)"')  # As a model in this process gives it.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder that holds a folder for each set")
    parser.add_argument("--model", required=True)
    parser.add_argument("--api-base")
    parser.add_argument("--max-tokens", type=int, default=200, help="of a reply")


def run(args: Namespace) -> None:
    tools, lm = data.read_json(args.data / "github-mcp/tools.json")["tools"], open_lm(args.model, args.api_base)
    listed = [
        lm15.FunctionTool(name=tool["name"], description=tool["description"], parameters=tool["inputSchema"])
        for tool in tools
        if tool["name"] in LISTED
    ]
    search = search_tool(tools, [place for place, tool in enumerate(tools) if tool["name"] not in LISTED])
    messages = (REQUESTS / "searches.txt").read_text("utf-8").splitlines()
    header("`find_tools` says", "Searched", "Called another tool", "Called none")
    for says, text in {"That there are more": PLAIN, "How many, and of what kinds": search["description"]}.items():
        offered = (*listed, lm15.FunctionTool(**search | {"description": text}))
        called = each(partial(first_call, lm, offered, args.max_tokens), messages, threads_for(lm, None))
        searched = [name == SEARCH_NAME for name in called]
        line(says, share(searched), len(called) - sum(searched) - called.count(None), called.count(None))


def first_call(lm: dspy.BaseLM, tools: tuple[lm15.FunctionTool, ...], max_tokens: int, message: str) -> str | None:
    config = lm15.Config(max_tokens=max_tokens, temperature=0)
    messages = (lm15.Message.user(message),)
    reply = lm(lm15.Request(model=lm.model, system=SYSTEM, messages=messages, tools=tools, config=config))
    names = [part.name for part in reply.message.parts if part.type == "tool_call"]
    return next(iter(names or _WRITTEN_CALL.findall(reply.text or "")), None)
