"""Print a table of docs/benchmarks.md, in Markdown."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from nlt_dspy import NltError

# Each is a module with `add_arguments` and `run`.
COMMANDS = {
    "accuracy": "micro-F1 on single messages",
    "dialogue": "micro-F1 on the user turns of chat logs",
    "mentions": "tools that are refused, or only spoken of",
    "search": "finding tools for a query, beside BM25",
    "calls": "whole calls on BFCL and chat logs, beside native calls",
    "unasked": "calls that nobody asked for, behind the gateway and in the agent",
    "optimizers": "what demos, GEPA and both gain on confusable tools",
    "held_back": "how often a model searches for a tool that is held back",
    "review": "planted wrong labels that review shows first, and the gain from mending them",
    "gateway": "the gateway's bill, what a short list keeps, and the time that it adds",
    "load": "the gateway's small requests and memory, while large requests arrive",
    "chat_log": "the size of the chat log, and the time to read it",
    "speed": "selecting, serving, generating and compiling",
    "study": "a finished sweep, paired with a baseline",
    "sample": "draw a set like hotel-desk or trip-desk from its source",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.bench", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        # Only the chosen module is imported, so one that needs no internals also runs with another release.
        if name in arguments[:1]:
            module = import_module(f"{__package__}.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> None:
    args = parse(arguments)
    try:
        args.run(args)
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is missing. docs/benchmarks.md says where each set comes from.")
    except NltError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
