"""One line that names the tools which apply."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dspy.lm15 import Response

from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.adapter import Fields, whole_text
from nlt_dspy.lm.local.plan import Question, ReplyPlan
from nlt_dspy.lm.replies import thinking_in, visible
from nlt_dspy.program.row import Demo
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.grid_parser import NameFinder
from nlt_dspy.styles.logprobs import ReplyTokens, share_of
from nlt_dspy.tools.tool import Tool


class Names(StyleAdapter):
    uses_logprobs = True

    @property
    def nothing(self) -> str:
        return "no tool" if any(name.casefold() == "none" for name in self.names) else "none"

    def form(self) -> str:
        line = f"Tools: <the names of the tools needed, with commas between them, or {self.nothing}>"
        return self.reply_form("Reply in this form only:", line)

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        return f"Tools: {', '.join(demo.tools) or self.nothing}"

    def plan(self) -> ReplyPlan:
        if self.style.generate:
            return super().plan()
        # The endings tell a name from a longer one that it begins.
        options = [[f" {name}\n", f" {name},"] for name in [*self.names, self.nothing]]
        return {**self.lead(), "questions": [Question(stem="Tools:", options=options)]}

    def read(self, response: Response) -> Fields:
        if "chances" in (data := response.provider_data or {}):
            scores = self._against_rivals(data["chances"][0])
            return self.fields(scores, "probabilities", self.scored_thinking(response))
        named, start, thinking = read_names(whole_text(response), self.names)
        if not (tokens := ReplyTokens(response)):
            return self.fields({name: float(name in named) for name in self.names}, "verdict", thinking)
        # A tool had its chance wherever a name began; the named ones stay above one half, the others below.
        chances = [share_of(self.names, tokens.alternatives(offset)) for offset in {start, *named.values()}]
        best = dict(zip(self.names, (min(1.0, max(shares)) for shares in zip(*chances, strict=True)), strict=True))
        scores = {name: 0.5 + chance / 2 if name in named else min(chance, 0.49) for name, chance in best.items()}
        return self.fields(scores, "probabilities", thinking)

    def _against_rivals(self, chances: list[float]) -> dict[str, float]:
        """Names compete to come first, so one passes if it beats "none" and has half the best rival's chance."""
        *tools, nothing = chances
        first, second = [*sorted(tools, reverse=True), 0.0][:2]
        rivals = [max(nothing, (second if chance == first else first) / 2, 1e-300) for chance in tools]
        return {name: p / (p + rival) for name, p, rival in zip(self.names, tools, rivals, strict=True)}


_LABEL = re.compile(r"^[^\w\n]{0,8}tools?(?: needed)?[*_ ]{0,3}[:：]", re.I | re.M)
_BULLETS = re.compile(r"[^\n]*(?:\n[ \t]*+[-*•][^\n]*+)*+")
_PIECE = re.compile(r"\([^()]*\)?|([^\W_]+)|[^\s_*`-]")  # An aside, a word or a symbol.
_NONE = (["none"], ["no", "tool"], ["no", "tools"], ["none", "needed"])


class Named(NamedTuple):
    tools: dict[str, int]  # Each tool named, and its offset in the reply.
    start: int  # The offset of the list.
    thinking: str


def read_names(reply: str, tool_names: Sequence[str]) -> Named:
    text = visible(reply)
    labels = list(_LABEL.finditer(text))
    opening, start = labels[-1].span() if labels else (len(text) - len(text.lstrip()),) * 2
    listed = _BULLETS.match(text, start)
    names, stop = NameFinder(text, tool_names), listed.end() if listed else start
    found, unknown, starts = {}, [], []
    while piece := _PIECE.search(names.text, start, stop):
        starts.append(piece.start())
        start = piece.end()
        if named := names.at(piece.start(), stop):
            name, start = named[0]
            found[name] = piece.start()
        elif piece[1] and piece[1].lower() != "and":
            unknown.append(piece[1].lower())
    # Any other word may be an invented tool or a "not", so the line is not guessed at.
    if unknown if found else unknown not in _NONE:
        raise ReplyError('the reply has no line "Tools: " followed only by listed names, or by "none"')
    return Named(found, starts[0], thinking_in(text[:opening]))
