"""The grid: a verdict line for each tool."""

from collections.abc import Sequence

from dspy.lm15 import Response

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.errors import ReplyError
from nlt_dspy.models.local.plan import Plan, Question
from nlt_dspy.program.row import Demo
from nlt_dspy.selector.exchange import text_of
from nlt_dspy.selector.parsers.grid import SCALES, read_grid
from nlt_dspy.selector.styles.base import Reading, StyleExchange
from nlt_dspy.selector.styles.logprobs import Tokens, share_of

_BLANKS = {
    "yes_no": "<YES or NO>",
    "yes_maybe_no": "<YES, MAYBE or NO>",
    "three_level": "<LOW, MEDIUM or HIGH>",
    "five_point": "<a number, from 1 for surely not needed to 5 for surely needed>",
}


class Grid(StyleExchange):
    uses_logprobs = True

    @property
    def levels(self) -> tuple[str, ...]:
        return SCALES[self.style.scale]

    def form(self) -> str:
        line = self._line("<tool name>", _BLANKS[self.style.scale], "<reason, in one sentence>")
        return self.layout("Reply in this form only, with one line for every tool:", line, *self._marker())

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        lines = []
        for tool in tools:
            needed = tool.name in demo.tools
            reason = demo.reasons.get(tool.name) or f"the message {'asks' if needed else 'does not ask'} for this"
            lines.append(self._line(tool.name, self.levels[-1 if needed else 0], reason))
        return "\n".join([*lines, *self._marker()])

    def plan(self) -> Plan:
        if self.style.generate:
            return {**super().plan(), "until": self.style.marker or ""}
        options = [[f" {level}"] for level in self.levels]
        questions = [Question(stem=self._stem(name), options=options) for name in self.names]
        return {**self.lead(), "questions": questions, "reasons": self.style.reasons}

    def understand(self, response: Response) -> Reading:
        if "chances" in (data := response.provider_data or {}):
            chances = dict(zip(self.names, data["chances"], strict=True))
            verdicts = {name: self.levels[shares.index(max(shares))] for name, shares in chances.items()}
            reasons = dict(zip(self.names, data.get("reasons", ()), strict=False))
            scores = {name: _expected(shares) for name, shares in chances.items()}
            return Reading(scores, "probabilities", verdicts, self.scored_thinking(response), reasons)
        return self._from_text(response)

    def _from_text(self, response: Response) -> Reading:
        text = text_of(response)
        entries, thinking = read_grid(text, self.names, self.style.scale, self.style.marker)
        verdicts = {name: entry.verdict for name, entry in entries.items() if entry.verdict}
        if missing := [name for name in self.names if name not in verdicts]:
            raise ReplyError(f"the reply has no clear verdict for {', '.join(missing[:20])}")
        tokens, scores = Tokens(response, text), {}
        for name in self.names:
            shares = share_of(list(self.levels), tokens.alternatives(entries[name].at))
            said = self.levels.index(verdicts[name])
            scores[name] = _expected(shares) if shares[said] else said / (len(self.levels) - 1)
        reasons = {name: entries[name].reason for name in self.names} if self.style.reasons else {}
        if tokens:
            return Reading(scores, "probabilities", verdicts, thinking, reasons)
        return Reading(scores, "verdict" if len(self.levels) == 2 else "scale", verdicts, thinking, reasons)

    def _stem(self, name: str) -> str:
        return f"{name} –" + (" CONFIDENCE:" if self.style.scale == "three_level" else "")

    def _line(self, name: str, verdict: str, reason: str) -> str:
        return f"{self._stem(name)} {verdict}" + (f" ({reason})" if self.style.reasons else "")

    def _marker(self) -> list[str]:
        return [self.style.marker] if self.style.marker else []


def _expected(shares: list[float]) -> float:
    """The mean position on the scale, from 0 to 1."""
    return sum(index * share for index, share in enumerate(shares)) / sum(shares) / (len(shares) - 1)
