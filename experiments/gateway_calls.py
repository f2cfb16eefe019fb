"""Real requests through the gateway, with the openai client. It prints the calls that each one gets."""

import argparse
import time
from pathlib import Path

import openai
from common import header, line
from loading import serving

import nlt_dspy as nlt

SHOP = {
    "Where is order 48213?": "Order status",
    "Please cancel order 77120, I ordered it by mistake.": "Cancel order",
    "Do you have the trail runner in size 42?": "Stock check",
    "I want to send back the blue jacket.": "Product return",
    "Is there a promo code I can use?": "Discounts",
    "Can a real person call me?": "Contact an agent",
    "Has order 3391 shipped, and are there any sales on?": "Order status, Discounts",
    "Thanks, that is all.": "",
}
GITHUB = {
    "List the branches of acme/widgets.": "list_branches",
    "What is the latest release of acme/widgets?": "get_latest_release",
    "Merge pull request 12 in acme/widgets.": "merge_pull_request",
    "Star the repository acme/widgets.": "star_repository",
    "Show me the file README.md from acme/widgets.": "get_file_contents",
    "Which GitHub user am I signed in as?": "get_me",
    "Fork acme/widgets to my account.": "fork_repository",
    "Do I have any notifications?": "list_notifications",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="an OpenAI-compatible server")
parser.add_argument("model")
parser.add_argument("--github", type=Path, help="narrow these tools for the server; else call the shop's through NLT")
parser.add_argument("--program", help="the compiled shop sample, in place of no program")
args = parser.parse_args()

tools = nlt.read_tools(args.github) if args.github else nlt.load(Path(__file__).parents[1] / "datasets/shop").tools
functions = [
    {"name": t.name.replace(" ", "_"), "description": t.description, "parameters": t.parameters} for t in tools
]
own = ["--model", f"hosted_vllm/{args.model}", "--api-base", args.url, *filter(None, [args.program])]
header(["Request", "Needs", "Tools sent", "Got", "Seconds"])
with serving(*(["--upstream", args.url, "--top", "5"] if args.github else own)) as (port, _):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=1800, max_retries=0)
    for request, needed in (GITHUB if args.github else SHOP).items():
        started, offered = time.perf_counter(), [{"type": "function", "function": function} for function in functions]
        try:
            raw = client.chat.completions.with_raw_response.create(
                model=args.model,
                messages=[{"role": "user", "content": request}],
                tools=offered,
                temperature=0,
                max_tokens=200,
            )
            said = raw.parse().choices[0].message
            got = "; ".join(f"{call.function.name} {call.function.arguments}" for call in said.tool_calls or ())
            cells = raw.headers.get("x-nlt-tools", ""), got or f"text: {said.content!r:.100}"
        except openai.APIStatusError as error:
            cells = "", f"error: {error.message:.200}"
        line(request, needed, *cells, round(time.perf_counter() - started))
