"""nlt ask"""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

import nlt_dspy as nlt
from nlt_dspy.cli import options
from nlt_dspy.cli.output import plain, show, show_json, tell
from nlt_dspy.errors import InputError


def ask(
    program: options.Source,
    message: Annotated[str, Argument(help="What the user said.")],
    tools: Annotated[Path | None, Option(help="A Python file of the tools' functions. It is run.")] = None,
    approve: Annotated[
        bool, Option("--approve", help="Ask before each call that the file's own approve lets through.")
    ] = False,
    timeout: Annotated[float, Option(help="Seconds that a tool may take.")] = 30.0,
    max_steps: options.MaxSteps = 1,
    history: options.History = None,
    today: Annotated[str | None, Option(help="The date, as 2025-03-31. By default this machine's.")] = None,
    *,
    model: options.Model,
    answer_model: options.AnswerModel = None,
    trace: options.Trace = False,
    as_json: options.AsJson = False,
) -> None:
    """Answer a message: select tools, fill in their arguments, run them, and reply.

    \b
    nlt ask shop.json "Cancel order 55102" --tools shop/tools.py
    """
    from nlt_dspy.agent.execution import finished
    from nlt_dspy.conversation.conversation import Conversation
    from nlt_dspy.selection import as_row
    from nlt_dspy.tools.sources import read_tools_and_approve
    from nlt_dspy.tools.tool import written_call

    def confirmed(call: "nlt.Call") -> bool:
        if check and (verdict := finished(check(call))) is not True:
            return verdict
        return confirm(plain(f"Run {written_call(call.name, call.arguments)}?"), err=True)

    if tools is None:
        raise InputError("Name the file that holds the tools' functions, as in: --tools shop/tools.py")
    selector, turns = model.load(program), options.read_history(history)
    with redirect_stdout(sys.stderr):  # What the user's own code prints is no result.
        functions, check = read_tools_and_approve(tools)
    responder, guard = nlt.Responder(answer_model), confirmed if approve else check
    agent = nlt.Agent(selector, functions, responder=responder, approve=guard, timeout=timeout, max_steps=max_steps)
    if trace:
        options.trace_to_mlflow(selector)
    if as_json:
        with redirect_stdout(sys.stderr):
            answer = agent(message=message, history=turns, today=today)
        calls, selection = list(map(asdict, answer.calls)), as_row(Conversation.of(message), answer.selection)
        return show_json({"text": answer.text, "calls": calls, "selection": selection, "messages": answer.messages})
    for piece in agent.stream(message, turns, today):
        if isinstance(piece, str):
            show(piece, end="")
        else:
            show()
            for call in piece.calls:
                tell(f"  {written_call(call.name, call.arguments)} -> {call.status}: {call.result}")
    return None
