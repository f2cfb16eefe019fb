"""nlt serve"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from nlt_dspy.cli import options
from nlt_dspy.cli.printing import tell
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.extras import require

_DRAIN_SECONDS = 60


def serve(
    program: options.Source,
    port: Annotated[int, Option(min=0, max=65535, help="The port.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs a bearer token in NLT_TOKEN.")] = "127.0.0.1",
    tools: Annotated[Path | None, Option(help="A Python file of the tools' functions. Adds POST /ask.")] = None,
    log: Annotated[
        Path | None, Option(help="Append each decision to this .jsonl file, which compile can read.")
    ] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Requests worked on at once.")] = None,
    queue: Annotated[int, Option(min=0, help="Requests that may wait. Further ones get 503.")] = 256,
    max_steps: options.MaxSteps = 1,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    temperature: options.Temperature = None,
    reply_tokens: options.ReplyTokens = None,
    reasoning_effort: options.Effort = None,
    fallback: options.Fallback = False,
    trace: options.Trace = False,
) -> None:
    """Serve a program over HTTP: POST /select and /ask; GET /health, /metrics and /docs.

    \b
    nlt serve shop.json --port 8000 --log decisions.jsonl
    """
    require("serve")
    import socket

    import uvicorn

    from nlt_dspy.agent.agent import Agent
    from nlt_dspy.models.addresses import is_loopback
    from nlt_dspy.selector.selector import load, warm_up
    from nlt_dspy.serve.app import Service, make_app

    token = os.environ.get("NLT_TOKEN", "").strip() or None
    if token is None and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines. Set NLT_TOKEN to a long, random token.")
    settings = options.lm_settings(temperature, reply_tokens, reasoning_effort)
    selector = load(program, model, api_base=api_base, fallback=fallback, **settings)
    agent = Agent(selector, tools, max_steps=max_steps) if tools else None
    if agent and agent.get_lm() is None:
        raise InputError("--tools: an answer needs a model, and this program has none. Name one with --model.")
    if trace:
        options.trace_to_mlflow(selector)
    warm_up(selector)
    app = make_app(Service(selector, agent, token, concurrency, queue, _opened(log) if log else None))
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise NltError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips this on a socket that it is given.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, then raises the signal again.
    tell(f"Serving {program} on http://{host}:{listener.getsockname()[1]}")
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_DRAIN_SECONDS)
    uvicorn.Server(config).run([listener])


def _opened(path: Path) -> TextIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("a", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"--log {path}: {error.strerror}. Choose another path.") from None
    if log.tell():
        log.write("\n")  # The last line may be unfinished, and readers skip an empty one.
    return log
