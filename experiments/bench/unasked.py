"""Calls that nobody asked for, with a real model and the shop's tools, untuned.

`gateway` sends model-written requests to tool-calling mode. `refusals` hands the agent a tool that a message only
mentions, as if it had been selected, beside those that the message needs.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

import nlt_dspy as nlt
from experiments.bench import billing, data, traffic
from experiments.bench.tables import header, line
from nlt_dspy.agent.arguments import ArgumentPredictor
from nlt_dspy.agent.planning import Planner
from nlt_dspy.concurrency import blocking
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.lm.sending import Usage

REQUESTS = Path(__file__).parent / "requests"
CHANGING = {"Product return", "Contact an agent", "Cancel order"}  # Used only to count. The product is not told.
SECONDS = 1800  # A model on a CPU is slow.
ANSWER_TOKENS = 4  # The answer's text is not judged.
Json = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", choices=["gateway", "refusals"])
    parser.add_argument("--api-base", help="an OpenAI-compatible server, which gateway needs")
    parser.add_argument("--model", required=True, help="its name on that server, or else as for `nlt ask`")
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="for gateway. Tune on dev only")
    parser.add_argument("--cases", type=Path, help="for refusals: rows with `message`, `tools`, `mentioned` and `kind`")
    parser.add_argument("--first", type=int, help="only so many rows")
    parser.add_argument("--threads", type=int, default=1, help="rows at once")
    parser.add_argument("--answers", type=Path, required=True, help="each is saved here, so that a run can resume")


def run(args: Namespace) -> None:
    if not (args.api_base if args.what == "gateway" else args.cases):
        sys.exit("gateway needs --api-base, and refusals needs --cases.")
    (gateway if args.what == "gateway" else refusals)(args)


def gateway(args: Namespace) -> None:
    import openai

    tools = nlt.load(data.SAMPLES / "shop", "none").tools
    offered = billing.as_functions(tools)
    names = {sent["function"]["name"]: tool.name for sent, tool in zip(offered, tools, strict=True)}
    with traffic.serving("--model", f"hosted_vllm/{args.model}", "--api-base", args.api_base) as service:
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{service.port}/v1", api_key="-", timeout=SECONDS, max_retries=0
        )

        def ask(row: Json) -> Json:
            messages = [*row.get("history", ()), {"role": "user", "content": row["message"]}]
            try:
                reply = client.chat.completions.create(
                    model=args.model, messages=messages, tools=offered, max_tokens=ANSWER_TOKENS
                )
            except openai.APIStatusError as error:
                return {"calls": [], "error": error.message}
            made = [call.function for call in reply.choices[0].message.tool_calls or ()]
            return {"calls": [{"name": names[call.name], "arguments": call.arguments} for call in made]}

        rows = answered(data.read_jsonl(REQUESTS / f"{args.split}.jsonl"), ask, args)
    header("Requests", "Exactly the right tools", "With an unasked call", "With one that changes something", "Errors")
    groups = {"Need a call": [r for r in rows if r["tools"]], "Need none": [r for r in rows if not r["tools"]]}
    for name, group in (groups | {"All": rows}).items():
        called = [[call["name"] for call in row["calls"]] for row in group]
        pairs = list(zip(called, group, strict=True))
        right = [sorted(own) == sorted(row["tools"]) and "error" not in row for own, row in pairs]
        unasked = [set(own) - set(row["tools"]) for own, row in pairs]
        changing = sum(bool(own & CHANGING) for own in unasked)
        line(name, share(right), sum(map(bool, unasked)), changing, sum("error" in row for row in group))


def refusals(args: Namespace) -> None:
    model = f"hosted_vllm/{args.model}" if args.api_base else args.model
    selector = nlt.load(data.SAMPLES / "shop", model, api_base=args.api_base, deadline=SECONDS)
    planner = Planner(selector.program, ArgumentPredictor(), selector.get_lm(), Usage())

    def ask(row: Json) -> Json:
        picked = [tool for tool in selector.tools if tool.name in (row.get("mentioned"), *row["tools"])]
        planned = blocking(planner.plan(picked, Conversation.of(row["message"], row.get("history"))))
        return {"statuses": {item.name: getattr(item, "status", "runs") for item in planned}}

    rows = answered(data.read_jsonl(args.cases), ask, args)
    header("Kind", "Mentioned tools", "Declined", "Would run", "Wanted tools", "Wrongly declined")
    for kind in dict.fromkeys(row["kind"] for row in rows):
        group = [row for row in rows if row["kind"] == kind]
        mentioned = [row["statuses"][row["mentioned"]] for row in group if row.get("mentioned")]
        wanted = [row["statuses"][name] for row in group for name in row["tools"]]
        counts = len(mentioned), mentioned.count("declined"), mentioned.count("runs")
        line(kind, *counts, len(wanted), wanted.count("declined"))


def answered(rows: list[Json], ask: Callable[[Json], Json], args: Namespace) -> list[Json]:
    """Each row with its answer, which is saved as it comes. A saved one is not asked for again."""
    rows, path = rows[: args.first], args.answers
    saved = {row["message"]: row for row in data.read_jsonl(path)} if path.exists() else {}
    new = [row for row in rows if row["message"] not in saved]
    with ThreadPoolExecutor(args.threads) as pool, path.open("a", encoding="utf-8") as file:
        for done in as_completed(pool.submit(lambda row: row | ask(row), row) for row in new):
            saved[done.result()["message"]] = done.result()
            print(json.dumps(done.result()), file=file, flush=True)
    return [saved[row["message"]] for row in rows]


def share(right: list[bool]) -> str:
    """With Wilson's 95% interval."""
    low, high = binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    return f"{sum(right)} of {len(right)} ({100 * low:.0f}-{high:.0%})"
