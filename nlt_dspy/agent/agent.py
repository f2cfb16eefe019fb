"""The Agent: select, fill in arguments, run the tools, answer."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import dspy

from nlt_dspy.agent.arguments import ArgumentPredictor
from nlt_dspy.agent.execution import Approve, CallRecord, Executor, Result
from nlt_dspy.agent.planning import AgentTurn, Planner
from nlt_dspy.concurrency import blocking, in_thread
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.dates import on_day
from nlt_dspy.conversation.turns import Turn, write_turns
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.lm import streaming
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.lm.sending import Usage
from nlt_dspy.predictors import NltModule
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.task import Task
from nlt_dspy.responder import AgentContext, Responder
from nlt_dspy.selection import Selection
from nlt_dspy.selector import Selector
from nlt_dspy.tools.sources import read_tools_and_approve
from nlt_dspy.tools.tool import NameIndex, Tool


class Answer(dspy.Prediction):
    text: str
    calls: list[Result]
    selection: Selection  # The first, where there were several steps.
    messages: list[dict[str, Any]]  # With this turn, its calls and their results added: the next call's history.
    history: list[dict[str, Any]]  # The same, with spoken turns only.
    usage: Usage


class Agent(NltModule):
    """Answers a message with the help of tools.

    `tools` is a list of functions, or a mapping from a tool's name to its function. `approve` sees each call before
    it runs, and lets it run by returning True. With `draft`, the answer for "no tool" is written while the selector
    runs, which costs an unused call whenever a tool is needed. With `max_steps` above 1, it selects again after
    seeing results. Whatever it raises has `calls`: those that had already run.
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
        max_steps: int = 1,
    ) -> None:
        super().__init__()
        if type(max_steps) is not int or max_steps < 1:
            raise InputError(f"max_steps must be a whole number from 1, not {max_steps!r}.")
        self._max_steps = max_steps
        self.selector, self.arguments, self._draft = selector, ArgumentPredictor(self._tools, self.get_lm), draft
        self.responder = responder.deepcopy() if responder else Responder()
        self.responder.respond.owner = self._lent
        functions, own_approve = read_tools_and_approve(tools or [])
        self._functions = [tool for tool in selector.tools if tool.function] + functions
        self._executor = Executor(approve or own_approve, timeout, max_result_chars)
        self._tools()  # A function that serves no tool is refused now.
        tuned = self.responder.respond.learned  # A tuned responder's prompt wins over the program's.
        self.restore_steps()
        if tuned.but(model=None, needs_api_base=False) != Responder().respond.learned:
            saved = self.responder.respond.learned
            self.responder.respond.restore(tuned.but(model=saved.model, needs_api_base=saved.needs_api_base))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with CallRecord().kept():
            return super().__call__(*args, **kwargs)

    async def acall(self, *args: Any, **kwargs: Any) -> Any:
        with CallRecord().kept():
            return await super().acall(*args, **kwargs)

    def forward(self, message: str, history: Any = None, today: date | str | None = None) -> Answer:
        with self._turn(message, history, today) as work:
            inputs = work.conversation.inputs
            draft = self._draft and in_thread(lambda: streaming.unstreamed(self.responder, **inputs, results={}))
            while work.wants_selection:
                work.selected(self.selector(**work.conversation.inputs))
                while planned := blocking(work.next_calls()):
                    work.record(self._executor.run(planned, work.tools))
            results = _labelled(work.results)
            return _answer(work, draft.result() if draft and not results else self.responder(**inputs, results=results))

    async def aforward(self, message: str, history: Any = None, today: date | str | None = None) -> Answer:
        with self._turn(message, history, today) as work:
            inputs = work.conversation.inputs
            with streaming.drafted(self.responder, inputs, self._draft) as draft:
                while work.wants_selection:
                    work.selected(await self.selector.acall(**work.conversation.inputs))
                    while planned := await work.next_calls():
                        work.record(await self._executor.arun(planned, work.tools))
                results = _labelled(work.results)
                written = draft if draft and not results else self.responder.acall(**inputs, results=results)
                return _answer(work, await written)

    def stream(self, message: str, history: Any = None, today: date | str | None = None) -> Iterator[Any]:
        """Pieces of the answer's text as they are written, then the Answer."""
        pieces, record = streaming.stream(self, message=message, history=history, **_if_set(today)), CallRecord()
        while True:
            # The reader too may be interrupted while it waits. Between pieces, the context is the reader's own.
            with record.kept():
                if (piece := next(pieces, None)) is None:
                    return
            yield piece

    async def astream(self, message: str, history: Any = None, today: date | str | None = None) -> AsyncIterator[Any]:
        record = CallRecord()
        async with aclosing(streaming.astream(self, message=message, history=history, **_if_set(today))) as pieces:
            while True:
                with record.kept():
                    if (piece := await anext(pieces, None)) is None:
                        return
                yield piece

    def get_lm(self) -> dspy.BaseLM | None:
        """The model that writes the arguments: the selector's, unless it has none or one that can only decide."""
        lm = self.selector.get_lm()
        return lm if lm and capabilities(lm).writes else self.responder.respond.own_lm

    def save(self, path: str | Path) -> None:
        """Write all three steps as one program. Functions are not saved: give them again after `load`."""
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
        program = self.selector.program
        self.arguments.restore(program.steps.get("arguments", Learned()))
        self.responder.respond.restore(program.steps.get("respond", Learned()))

    def _tools(self) -> dict[str, Tool]:
        """Worked out for each message, since a parent module's `load` can change the task."""
        return bind_functions(self.selector.task, self._functions)

    def _lent(self) -> AgentContext:
        task = self.selector.task
        return AgentContext(self.responder.respond.own_lm or self.get_lm(), task.name, task.context)

    @contextmanager
    def _turn(self, message: str, history: Any, today: date | str | None) -> Iterator[AgentTurn]:
        conversation, tools = Conversation.of(message, history), self._tools()
        if (lent := self._lent()).lm is None:
            raise InputError(
                "An agent needs a model that writes, for its arguments and answers. Load the program with one, or "
                "name a second model with --answer-model or Responder(lm)."
            )
        planner = Planner(self.selector.program, self.arguments, self.get_lm(), Usage())
        with on_day(today), dspy.context(nlt_agent=lent):
            yield AgentTurn(conversation, planner, tools, self._max_steps)


def _if_set(today: date | str | None) -> dict[str, Any]:
    """A subclass's own `forward` need not take a date."""
    return {} if today is None else {"today": today}


def _labelled(results: list[Result]) -> dict[str, str]:
    """Results by tool, and by arguments too where a tool was called more than once."""
    shown: dict[str, str] = {}
    names = [result.name for result in results]
    for result in results:
        values = ", ".join(map(str, result.arguments.values()))
        label = f"{result.name} ({values})" if values and names.count(result.name) > 1 else result.name
        shown[label] = f"{shown[label]}\n{result.result}" if label in shown else result.result
    return shown


def _answer(work: AgentTurn, written: Any) -> Answer:
    usage, turns = work.planner.usage, (*work.turns, Turn("assistant", written.text))
    usage.add(written.get("usage") or Usage())
    told = {"history": write_turns(Conversation("", turns).spoken), "messages": write_turns(turns)}
    return Answer(text=written.text, calls=work.results, selection=work.selections[0], usage=usage, **told)


def bind_functions(task: Task, functions: Sequence[Tool]) -> dict[str, Tool]:
    """The task's tools by name, each with its function if it has one. `order_status` serves "Order status"."""
    tools, names = dict(task.by_name), NameIndex([*task.names, *task.aliases])
    for given in functions:
        if (name := names.get(given.name)) is None:
            raise InputError(f"tools: the program has no tool called {given.name!r}. {suggest(given.name, task.names)}")
        if given.function is None:
            raise InputError(f"tools: {given.name!r} has no function. Give functions, not definitions.")
        declared = task.by_name[task.aliases.get(name, name)]
        parameters = declared.parameters if _can_take(given, declared) else given.parameters
        tools[declared.name] = declared.but(function=given.function, parameters=parameters)
    return tools


def _can_take(function: Tool, declared: Tool) -> bool:
    """The task's schema is usually the richer one, but only serves if the function accepts all that it allows."""
    is_open = function.parameters.get("additionalProperties") is True
    accepts = is_open or declared.properties.keys() <= function.properties.keys()
    says_enough = set(function.required) <= set(declared.required) and (declared.properties or not function.properties)
    return bool(accepts and says_enough)
