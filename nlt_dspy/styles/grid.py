"""The grid: a verdict line for each tool."""

from collections.abc import Sequence
from typing import Any

from dspy.lm15 import Request, Response

from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.adapter import CUT_OFF, Fields, asking_instead, text_of
from nlt_dspy.lm.local.plan import Question, ReplyPlan
from nlt_dspy.lm.replies import thinking_in, visible
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.row import Demo
from nlt_dspy.program.task import SCALES, Style, Task
from nlt_dspy.signatures import field_names, selection_signature
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.grid_parser import Entry, has_ended, is_marker, read_grid
from nlt_dspy.styles.logprobs import ReplyTokens, share_of
from nlt_dspy.tools.tool import Tool

_BLANKS = {
    "yes_no": "<YES or NO>",
    "yes_maybe_no": "<YES, MAYBE or NO>",
    "three_level": "<LOW, MEDIUM or HIGH>",
    "five_point": "<a number, from 1 for surely not needed to 5 for surely needed>",
}


class Grid(StyleAdapter):
    uses_logprobs = True

    @property
    def levels(self) -> tuple[str, ...]:
        return SCALES[self.style.scale]

    def form(self) -> str:
        # A shortlist differs by message, and the form is part of what stays cached.
        lines = [self.blank_line(name) for name in (["<tool name>"] if self.shortlisted else self.names)]
        return self.reply_form("Reply in this form only, with one line for every tool:", *lines, *self.marker())

    def blank_line(self, name: str) -> str:
        return self._line(name, _BLANKS[self.style.scale], "<reason, in one sentence>")

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        asked, lines = super().question(conversation, tools), "\n".join(self.blank_line(tool.name) for tool in tools)
        return f"{asked}\n\nFill in these lines:\n{lines}" if self.shortlisted else asked

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        lines, absent = [], demo.unknown_among(tool.name for tool in tools)
        for tool in tools:
            needed = tool.name in demo.tools
            reason = demo.reasons.get(tool.name) or f"the message {'asks' if needed else 'does not ask'} for this"
            reason = "it is not available" if tool.name in absent else reason
            lines.append(self._line(tool.name, self.levels[-1 if needed else 0], reason))
        return "\n".join([*lines, *self.marker()])

    def plan(self) -> ReplyPlan:
        if self.style.generate:
            return {**super().plan(), "until": self.style.marker or ""}
        options = [[f" {level}"] for level in self.levels]
        questions = [Question(stem=self._stem(name), options=options) for name in self.names]
        return {**self.lead(), "questions": questions, "in_turn": True, "reasons": self.style.reasons}

    def second_try(self, request: Request, response: Response, error: ReplyError) -> Request:
        """A small model keeps to the form when that is the last thing it reads."""
        again = f"An earlier reply cannot be used: {error}. Do not answer the message. Only fill in all these lines:"
        form = self.reply_form(again, *map(self.blank_line, self.names), *self.marker())
        return asking_instead(request, f"{self.asked}\n\n{form}")

    def read(self, response: Response) -> Fields:
        if "chances" in (data := response.provider_data or {}):
            chances = dict(zip(self.names, data["chances"], strict=True))
            verdicts = {name: self.levels[shares.index(max(shares))] for name, shares in chances.items()}
            reasons = dict(zip(self.names, data.get("reasons", ()), strict=False))
            scores = {name: _expected(shares) for name, shares in chances.items()}
            fields = self.fields(scores, "probabilities", self.scored_thinking(response), verdicts)
        else:
            fields, reasons = self._from_text(response)
        return fields | {"reasons": reasons} if self.style.reasons else fields

    def _from_text(self, response: Response) -> tuple[Fields, dict[str, str]]:
        """With each tool's reason."""
        text, is_cut_off = visible(text_of(response)), response.finish_reason == "length"
        entries = read_grid(text, self.names, self.style.scale, self.style.marker)
        verdicts = {name: entry.verdict for name, entry in entries.items() if entry.verdict}
        starts = sorted(entry.start for entry in entries.values()) or [0]
        if is_cut_off and not has_ended(text[starts[-1] :], self.style.marker):
            raise ReplyError(CUT_OFF)  # The grid may be a draft inside thinking that the template opened.
        if missing := [name for name in self.names if name not in verdicts]:
            if is_cut_off or not self._lists_only_yes(text[starts[0] :], entries):
                raise ReplyError(f"the reply has no clear verdict for {', '.join(missing[:20])}")
            self.usage.short += 1
        tokens, scores, reasons = ReplyTokens(response), dict.fromkeys(self.names, 0.0), {}
        for name, verdict in verdicts.items():
            shares, said = share_of(self.levels, tokens.alternatives(entries[name].at)), self.levels.index(verdict)
            scores[name] = _expected(shares) if shares[said] else said / (len(self.levels) - 1)
            stop = next((start for start in starts if start > entries[name].at), None)
            reasons[name] = text[entries[name].end : stop].partition("\n")[0].strip(" \t\r-–—:,|()*")
        basis: Basis = "probabilities" if tokens else "verdict" if len(self.levels) == 2 else "scale"
        return self.fields(scores, basis, thinking_in(text[: starts[0]]), verdicts), reasons

    def _lists_only_yes(self, text: str, entries: dict[str, Entry]) -> bool:
        """Whether the text is a YES line for each entry, and then the marker."""
        *lines, last = [line for line in text.splitlines() if any(map(str.isalnum, line))] or [""]
        closed = is_marker(last, self.style.marker) and len(lines) == len(entries)
        return closed and all(entry.verdict == "YES" for entry in entries.values())

    def _stem(self, name: str) -> str:
        return f"{name} –" + (" CONFIDENCE:" if self.style.scale == "three_level" else "")

    def _line(self, name: str, verdict: str, reason: str) -> str:
        return f"{self._stem(name)} {verdict}" + (f" ({reason})" if self.style.reasons else "")

    def marker(self) -> list[str]:
        return [self.style.marker] if self.style.marker else []


def _expected(shares: list[float]) -> float:
    """The mean position on the scale, from 0 to 1."""
    return sum(index * share for index, share in enumerate(shares)) / sum(shares) / (len(shares) - 1)


ANY_TOOL = Tool(name="Any tool needed", description="the message needs at least one of the tools")
GATE_TASK = Task(name="Gate", tools=(ANY_TOOL,), style=Style(thinking="brief", marker=None))


def gate_signature() -> Any:
    return selection_signature(GATE_TASK, [ANY_TOOL], "Decide whether the latest message needs any tool at all.")


class Gate(Grid):
    """A grid of one line, under the real list of tools."""

    def __init__(self, task: Task, tools: Sequence[Tool], keeps_demos: bool = True) -> None:
        style = GATE_TASK.style.but(listing=task.style.listing, generate=task.style.generate)
        super().__init__(task.but(style=style), logprobs=False, keeps_demos=keeps_demos)
        self._listed = tools

    def field_names(self) -> dict[str, str]:
        return field_names(GATE_TASK)

    def listed_tools(self, signature: Any) -> Sequence[Tool]:
        return self._listed

    def form(self) -> str:
        return self.reply_form("Reply in this form only:", f"{ANY_TOOL.name} – <YES or NO>")

    def question(self, conversation: str, tools: Sequence[Tool]) -> str:
        return StyleAdapter.question(self, conversation, tools)

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        return f"{ANY_TOOL.name} – {'YES' if demo.tools else 'NO'}"
