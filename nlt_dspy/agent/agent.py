"""The Agent: select, fill in arguments, run the tools, answer."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import dspy

from nlt_dspy.agent import streaming
from nlt_dspy.agent.arguments import Filler
from nlt_dspy.agent.binding import bind_functions
from nlt_dspy.agent.execution import Approve, Executor, Result
from nlt_dspy.agent.planning import Planner
from nlt_dspy.agent.responder import Host, Responder
from nlt_dspy.catalog.sources import read_tools
from nlt_dspy.catalog.tool import Call, Tool
from nlt_dspy.concurrency import blocking, in_thread
from nlt_dspy.errors import InputError
from nlt_dspy.models.sending import Usage
from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.turns import Turn, write_turns
from nlt_dspy.selector.bridge import Part
from nlt_dspy.selector.selection import Selection
from nlt_dspy.selector.selector import Selector


class Answer(dspy.Prediction):
    text: str
    calls: list[Result]
    selection: Selection
    history: list[dict[str, Any]]  # With this turn added, ready for the next call.
    usage: Usage


class Agent(Part):
    """Answers a message with the help of tools.

    `tools` is a list of functions, or a mapping from a tool's name to its function. `approve` sees each call before
    it runs, and vetoes it by returning False. With `draft`, the answer for "no tool" is written while the selector
    runs, which costs an unused call whenever a tool is needed.
    """

    def __init__(
        self,
        selector: Selector,
        tools: Any = None,
        *,
        responder: Responder | None = None,
        approve: Approve | None = None,
        timeout: float = 30.0,
        max_result_chars: int = 4000,
        draft: bool = False,
    ) -> None:
        super().__init__()
        self.selector, self.arguments, self._draft = selector, Filler(), draft
        self.responder = responder.deepcopy() if responder else Responder()
        self._functions = [tool for tool in selector.tools if tool.function] + (read_tools(tools) if tools else [])
        self._executor = Executor(approve, timeout, max_result_chars)
        self._tools()  # A function that serves no tool is refused now.
        tuned = self.responder.respond.learned
        self.restore_steps()
        if tuned.but(model=None) != Responder().respond.learned:
            self.responder.respond.restore(tuned.but(model=self.responder.respond.learned.model))

    def forward(self, message: str, history: Any = None) -> Answer:
        conversation = Conversation.of(message, history)
        inputs = conversation.inputs
        with dspy.context(nlt_host=self._host()):
            draft = (
                in_thread(lambda: streaming.unstreamed(self.responder, **inputs, results={})) if self._draft else None
            )
            selection = self.selector(**inputs)
            tools, usage = self._tools(), replace(selection.usage)
            results = self._executor.run(blocking(self._plan(tools, selection, conversation, usage)), tools)
            written = draft.result() if draft and not results else self.responder(**inputs, results=_labelled(results))
        return _answer(conversation, selection, results, written, usage)

    async def aforward(self, message: str, history: Any = None) -> Answer:
        conversation = Conversation.of(message, history)
        inputs, respond = conversation.inputs, self.responder.acall
        with dspy.context(nlt_host=self._host()), streaming.drafted(self.responder, inputs, self._draft) as draft:
            selection = await self.selector.acall(**inputs)
            tools, usage = self._tools(), replace(selection.usage)
            results = await self._executor.arun(await self._plan(tools, selection, conversation, usage), tools)
            written = await (draft if draft and not results else respond(**inputs, results=_labelled(results)))
        return _answer(conversation, selection, results, written, usage)

    def stream(self, message: str, history: Any = None) -> Iterator[Any]:
        """Pieces of the answer's text as they are written, then the Answer."""
        return streaming.stream(self, message=message, history=history)

    def astream(self, message: str, history: Any = None) -> AsyncIterator[Any]:
        return streaming.astream(self, message=message, history=history)

    def get_lm(self) -> dspy.BaseLM | None:
        return self.selector.get_lm() or self.responder.respond.own_lm

    def save(self, path: str | Path) -> None:
        """Write all three steps as one artifact. Functions are not saved: give them again after `load`."""
        self.program.save(path)

    def load(self, path: str | Path) -> None:
        self.selector.load(path)
        self.restore_steps()

    @property
    def program(self) -> Program:
        program = self.selector.program.with_step("arguments", self.arguments.learned)
        return program.with_step("respond", self.responder.respond.learned)

    def restore_steps(self) -> None:
        """Take the prompts of the other two steps from the selector's program."""
        program = self.selector.choice.adopted
        self.arguments.restore(program.steps.get("arguments", Learned()))
        self.responder.respond.restore(program.steps.get("respond", Learned()))

    def _tools(self) -> dict[str, Tool]:
        """Worked out for each message, since a parent module's `load` can change the task."""
        return bind_functions(self.selector.choice.adopted.task, self._functions)

    def _host(self) -> Host:
        task, lm = self.selector.choice.adopted.task, self.responder.respond.own_lm or self.selector.get_lm()
        if lm is None:
            raise InputError(
                "An agent needs a model to write answers. Load the program with one, or give Responder(lm)."
            )
        return Host(lm, task.name, task.context)

    async def _plan(
        self, tools: dict[str, Tool], selection: Selection, conversation: Conversation, usage: Usage
    ) -> list[Call | Result]:
        planner = Planner(self.selector.choice.adopted, self.arguments, self.get_lm(), usage)
        usable = [tools[name] for name in selection.tools if tools[name].function]
        absent = [name for name in selection.tools if not tools[name].function]
        planned = await planner.plan(usable, conversation, selection.calls)
        return planned + [Result(name, {}, "unavailable", "Not available here.") for name in absent]


def _labelled(results: list[Result]) -> dict[str, str]:
    """Results by tool, and by arguments too where a tool was called more than once."""
    shown: dict[str, str] = {}
    names = [result.name for result in results]
    for result in results:
        values = ", ".join(map(str, result.arguments.values()))
        label = f"{result.name} ({values})" if values and names.count(result.name) > 1 else result.name
        shown[label] = f"{shown[label]}\n{result.result}" if label in shown else result.result
    return shown


def _answer(
    conversation: Conversation, selection: Selection, results: list[Result], written: Any, usage: Usage
) -> Answer:
    usage.add(written.get("usage") or Usage())
    history = write_turns([*conversation.spoken, Turn("user", conversation.message), Turn("assistant", written.text)])
    return Answer(text=written.text, calls=results, selection=selection, history=history, usage=usage)
