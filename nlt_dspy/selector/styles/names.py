"""One line that names the tools which apply."""

from collections.abc import Sequence

from dspy.lm15 import Response

from nlt_dspy.catalog.tool import Tool
from nlt_dspy.models.local.plan import Plan, Question
from nlt_dspy.program.row import Demo
from nlt_dspy.selector.exchange import whole_text
from nlt_dspy.selector.parsers.names import read_names
from nlt_dspy.selector.styles.base import Reading, StyleExchange
from nlt_dspy.selector.styles.logprobs import Tokens, share_of


class Names(StyleExchange):
    uses_logprobs = True

    @property
    def nothing(self) -> str:
        return "no tool" if any(name.casefold() == "none" for name in self.names) else "none"

    def form(self) -> str:
        line = f"Tools: <the names of the tools needed, with commas between them, or {self.nothing}>"
        return self.layout("Reply in this form only:", line)

    def example(self, demo: Demo, tools: Sequence[Tool]) -> str:
        return f"Tools: {', '.join(demo.tools) or self.nothing}"

    def plan(self) -> Plan:
        if self.style.generate:
            return super().plan()
        # The endings tell a name from a longer one that it begins.
        options = [[f" {name}\n", f" {name},"] for name in [*self.names, self.nothing]]
        return {**self.lead(), "questions": [Question(stem="Tools:", options=options)]}

    def understand(self, response: Response) -> Reading:
        if "chances" in (data := response.provider_data or {}):
            return Reading(
                self._against_rivals(data["chances"][0]), "probabilities", {}, self.scored_thinking(response)
            )
        text = whole_text(response)
        named, start, thinking = read_names(text, self.names)
        if not (tokens := Tokens(response, text)):
            return Reading({name: float(name in named) for name in self.names}, "verdict", {}, thinking)
        # A tool had its chance wherever a name began; the named ones stay above one half, the others below.
        chances = [share_of(self.names, tokens.alternatives(offset)) for offset in {start, *named.values()}]
        best = dict(zip(self.names, (min(1.0, max(shares)) for shares in zip(*chances, strict=True)), strict=True))
        scores = {name: 0.5 + chance / 2 if name in named else min(chance, 0.49) for name, chance in best.items()}
        return Reading(scores, "probabilities", {}, thinking)

    def _against_rivals(self, chances: list[float]) -> dict[str, float]:
        """Names compete to come first, so one passes if it beats "none" and has half the best rival's chance."""
        *tools, nothing = chances
        first, second = [*sorted(tools, reverse=True), 0.0][:2]
        rivals = [max(nothing, (second if chance == first else first) / 2, 1e-300) for chance in tools]
        return {name: p / (p + rival) for name, p, rival in zip(self.names, tools, rivals, strict=True)}
