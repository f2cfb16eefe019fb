"""A simulated model that is wrong by chance. Each prompt flips its own random verdicts, so none is better by design."""

import random
from dataclasses import dataclass

import nlt_dspy as nlt
from support.scripted import asked, grid_reply, grid_text, prompt_of, scripted_lm


@dataclass(frozen=True)
class NoisyWorld:
    """With `gain`, any prompt that has demos is that much better in micro-F1."""

    tools: int
    seed: int
    probabilities: bool
    gain: float = 0.0
    flips: float = 0.2

    @property
    def names(self):
        return [f"Tool {letter}" for letter in "ABCDEFGH"[: self.tools]]

    def needs(self, message):
        draw = random.Random(f"{self.seed} {message}")
        return [name for name in self.names if draw.random() < 1 / self.tools]

    def rows(self, count, start=0):
        return [{"message": f"case {n}", "tools": self.needs(f"case {n}")} for n in range(start, start + count)]

    def true_f1(self, flips):
        return 2 * (1 - flips) / (2 * (1 - flips) + flips * self.tools)

    @property
    def flips_with_demos(self):
        better = self.true_f1(self.flips) + self.gain
        return 2 * (1 - better) / (2 * (1 - better) + better * self.tools)

    def reply(self, request):
        needed, draw = self.needs(asked(request).rpartition("Message: ")[2]), random.Random(prompt_of(request))
        flips = self.flips_with_demos if len(request.messages) > 1 else self.flips
        said = {name: (name in needed) != (draw.random() < flips) for name in self.names}
        if "Tools: <the names" in request.system:
            return f"Tools: {', '.join(name for name in said if said[name]) or 'none'}"
        if not self.probabilities:
            return grid_text(said)
        return grid_reply({name: abs(yes - draw.uniform(0.02, 0.4)) for name, yes in said.items()})

    def selector(self, **task):
        return nlt.Selector(
            self.names, lm=scripted_lm(self.reply), **{"name": f"World {self.seed}", "screen": "off"} | task
        )
