"""nlt serve"""

import hashlib
import os
import signal
import socket
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nlt_dspy as nlt
from nlt_dspy import limits
from nlt_dspy.cli import options
from nlt_dspy.cli.output import tell
from nlt_dspy.errors import InputError, NltError
from nlt_dspy.extras import require
from nlt_dspy.lm.addresses import is_loopback, warn_if_exposed

_DRAIN_SECONDS = 60


def serve(
    program: Annotated[str | None, Argument(help="A compiled program, a task, or models:/NAME@ALIAS.")] = None,
    upstream: Annotated[
        str | None, Option(metavar="URL", help="Narrow each request's tools, and forward it here.")
    ] = None,
    top: Annotated[int | None, Option(min=1, help="The most tools that one turn adds to the list.")] = None,
    cache_price: Annotated[
        float, Option(min=0, max=1, help="What a cached token costs beside a fresh one. 1 means no cache.")
    ] = 0.1,
    upstream_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long the upstream may be silent. Then callers get 504.")
    ] = limits.SILENCE_SECONDS,
    shadow: Annotated[
        bool, Option("--shadow", help="Forward requests whole, and count what narrowing would lose.")
    ] = False,
    chat_log: Annotated[Path | None, Option(help="Append the upstream's conversations to this .jsonl file.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs a bearer token in NLT_TOKEN.")] = "127.0.0.1",
    tools: Annotated[Path | None, Option(help="A Python file of the tools' functions. Adds POST /ask.")] = None,
    log: Annotated[
        Path | None, Option(help="Append each decision to this .jsonl file, which compile can read.")
    ] = None,
    log_size: Annotated[
        float, Option(min=0.001, metavar="MB", help="A log of this size is renamed and kept, and a new one begins.")
    ] = 100,
    concurrency: Annotated[int | None, Option(min=1, help="Requests worked on at once.")] = None,
    queue: Annotated[int, Option(min=0, help="Requests that may wait. Further ones get 503.")] = 256,
    max_steps: options.MaxSteps = 1,
    *,
    model: options.Model,
    answer_model: options.AnswerModel = None,
    fallback: options.Fallback = False,
    trace: options.Trace = False,
) -> None:
    """Serve a program over HTTP: /select, /ask, and OpenAI's and Anthropic's APIs under /v1.

    \b
    nlt serve shop.json --port 8000 --log decisions.jsonl
    nlt serve --upstream https://api.openai.com/v1 --shadow --chat-log chats.jsonl
    """
    require("serve")
    options.limit_numpy_threads()
    import dspy
    import uvicorn

    from nlt_dspy.gateway.access import given_token
    from nlt_dspy.gateway.chat_log import ChatLog
    from nlt_dspy.gateway.upstream import Upstream
    from nlt_dspy.lm.models import lacks_api_base
    from nlt_dspy.selector import warm_up
    from nlt_dspy.serve.app import make_app
    from nlt_dspy.serve.reloading import Watcher
    from nlt_dspy.serve.service import Served, Service

    token = given_token()
    if token is None and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines. Set NLT_TOKEN to a long, random token.")
    if (shadow or chat_log) and not upstream:
        raise InputError("--shadow and --chat-log watch another server's calls. Name it with --upstream.")
    if not program and (not (upstream or model.model) or tools or fallback):
        raise InputError("Name a program. Only a gateway, with --upstream or --model, runs without one.")
    if answer_model and not tools:
        raise InputError("--answer-model writes the answers of /ask, which needs --tools. Add that, or leave it out.")
    key = os.environ.get("NLT_UPSTREAM_KEY", "").strip()
    behind = Upstream(upstream, key, upstream_timeout) if upstream else None
    warn_if_exposed(upstream or "", "NLT_UPSTREAM_KEY")

    def load() -> Served:
        selector = model.load(program, fallback) if program else _without_tools(model, bool(upstream))
        lm, task = selector.choice.chosen_lm(), selector.task
        if program and upstream and not tools and task.needs_api_base and lacks_api_base(lm, task.model):
            tell(f"With no --api-base for {task.model}, the screen alone answers /select. The gateway needs no model.")
            selector = replace(model, model="none").load(program)
        agent = (
            nlt.Agent(selector, tools, responder=nlt.Responder(answer_model), max_steps=max_steps) if tools else None
        )
        if agent and agent.get_lm() is None:
            raise InputError(
                "--tools: an answer needs a model, and this program has none. Name one with --model or --answer-model."
            )
        is_file = program and Path(program).is_file()
        saved = Path(str(program)).read_bytes() if is_file else selector.program.to_text().encode()
        warm_up(selector, narrows=bool(upstream))
        return Served(selector, agent, hashlib.sha256(saved).hexdigest())  # As `sha256sum` gives it.

    watcher = Watcher(program, load, tell) if program else None
    service = Service(
        load(),
        token=token,
        concurrency=concurrency,
        queue=queue,
        log=ChatLog(log, "--log", log_size) if log else None,
        upstream=behind,
        top=top,
        shadow=shadow,
        chat_log=ChatLog(chat_log, "--chat-log", log_size) if chat_log else None,
        cache_price=cache_price,
        tell=tell,
    )
    if trace:
        options.trace_to_mlflow(service.served.selector)
    app = make_app(service)
    listener = listen(host, port)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn drains, then raises the signal again.
    name = f"[{host}]" if listener.family == socket.AF_INET6 else host
    tell(f"Serving {program or 'the gateway'} on http://{name}:{listener.getsockname()[1]}")
    if watcher:
        watcher.start(service)
    dspy.configure(disable_history=True, trace=None)  # It would keep the last 10,000 calls.
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_DRAIN_SECONDS)
    uvicorn.Server(config).run([listener])


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise NltError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips this on a socket that it is given.
    return listener


def _without_tools(model: options.Model, has_upstream: bool) -> "nlt.Selector":
    """For a gateway that knows only the tools that each request brings."""
    blank = nlt.Selector(["any"], **asdict(model.settings)).program
    name, api_base = ("none", None) if has_upstream or model.model == "none" else (model.model, model.api_base)
    return nlt.Selector(blank.but(task=blank.task.but(tools=())), lm=name, api_base=api_base)
