"""Asking the LM about one conversation, within the deadline."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.concurrency import off_loop
from nlt_dspy.models.faults import LateError
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.selector.choice import Choice
from nlt_dspy.selector.styles.base import Reading
from nlt_dspy.selector.styles.gate import ANY_TOOL, Gate


async def read(
    choice: Choice, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage, spent: float = 0
) -> Reading:
    """What the LM says of these tools, before calibration. `spent` seconds of the deadline are already gone."""
    if (deadline := choice.adopted.task.deadline) is None:
        return await _read(choice, lm, conversation, tools, usage)
    await off_loop(lambda: getattr(lm.engine, "network", None))  # Loading a model is no part of a selection.
    try:
        return await asyncio.wait_for(_read(choice, lm, conversation, tools, usage), deadline - spent)
    except TimeoutError:
        raise LateError(
            f"{lm.model} gave no answer within the deadline of {deadline:g} s. Check the server, or raise --deadline."
        ) from None


async def _read(choice: Choice, lm: Any, conversation: Conversation, tools: Sequence[Tool], usage: Usage) -> Reading:
    setting, message = choice.setting(conversation, tools), conversation.message
    demos = await off_loop(lambda: choice.demos_for(message)) if choice.nearest else choice.shown
    arguments = {"lm": lm, "usage": usage, "demos": demos, **conversation.inputs}
    if choice.gate and not setting.task.min_tools:
        first = (await choice.gate.acall(exchange=Gate(setting), **arguments)).result
        if first.scores[ANY_TOOL.name] < 0.5:
            return Reading({tool.name: 0.0 for tool in tools}, None, thinking=first.thinking)
        setting, arguments["notes"] = replace(setting, notes=first.thinking), first.thinking
    reading = (await choice.acall(exchange=choice.style(setting), **arguments)).result
    usage.short += reading.short
    return reading
