"""The size of the chat log of one conversation, and the time to read it back, beside a log of whole requests."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from nlt_dspy import lab
from nlt_dspy.conversation.turns import Turn, write_turns
from nlt_dspy.gateway.chat_log import ChatLog, Handled
from nlt_dspy.tools.tool import Call

_TOOLS = [{"name": f"tool_{number}", "description": "It does a thing. " * 10} for number in range(20)]
_WORDS = "some words " * 190
_NO_ROTATION_MEGABYTES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, nargs="+", default=[10, 100, 1000])


def _requests(count: int) -> Iterator[Handled]:
    turns: list[Turn] = []
    for number in range(count):
        name, ids = f"tool_{number % len(_TOOLS)}", (f"call_{number}",)
        turns.append(Turn("user", f"Question {number}: {_WORDS}"))
        call = Turn("assistant", "", (Call(name, {"number": number}),), ids)
        yield Handled(list(turns), [call], _TOOLS)
        turns += [call, Turn("tool", f"Result {number}: {_WORDS}", (), ids, name)]


def _figures(count: int, path: Path) -> str:
    log, said, repeated = ChatLog(path, "--chat-log", _NO_ROTATION_MEGABYTES), 0, 0
    for handled in _requests(count):
        log.append(handled)
        said = len(json.dumps(write_turns([*(handled.turns or ()), *handled.answer])))
        repeated += said + len(json.dumps(_TOOLS))
    start = time.process_time()
    lab.read_data(path)
    seconds = time.process_time() - start
    sizes = " | ".join(f"{size / 1000:,.0f} KB" for size in (said, path.stat().st_size, repeated))
    return f"| {count:,} | {sizes} | {seconds:.2f} s |"


def run(args: argparse.Namespace) -> None:
    print("| Requests | The conversation | The log | Each request in full | CPU time to read the log |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        _figures(1, Path(folder, "imports.jsonl"))  # The first read also imports the readers.
        for count in args.requests:
            print(_figures(count, Path(folder, f"chats_{count}.jsonl")))
