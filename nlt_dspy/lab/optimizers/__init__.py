"""The optimizers, and how hard they search. An optimizer is a function that offers candidates to a `PromptSearch`.

`auto.py` runs them by name. `nlt --help` reads the tables here, and must not wait for DSPy.
"""

import math
from typing import NamedTuple

BATCH_ROWS = 8  # The rows of one round of GEPA.
REWRITTEN_TOGETHER = 4  # The most descriptions in one round, each with a request of its own.


class Tier(NamedTuple):
    """The sizes that a budget stands for. Each count of rows is a ceiling."""

    candidates: int  # DSPy's `n` for the same budget.
    validation: int  # Rows that judge each candidate.
    calibration: int
    checks: int  # Rows on which an optimizer compares its own drafts.
    read: int  # Rows that GEPA reads for mistakes.
    gepa_passes: int  # GEPA may make so many passes over its checks,
    gepa_extra: int  # and so many further selections.
    words: int  # The length of new instructions.

    def gepa_calls(self, checks: int) -> int:
        return self.gepa_passes * checks + self.gepa_extra

    @property
    def gepa_rounds(self) -> int:
        """GEPA counts only selections, so a teacher that keeps failing would run on."""
        return self.gepa_extra // BATCH_ROWS

    def scaled(self, count: int) -> int:
        """A count that is right for `light`, for this tier."""
        return math.ceil(count * self.candidates / _LIGHT.candidates)


_SMALL = Tier(3, validation=96, calibration=160, checks=40, read=80, gepa_passes=4, gepa_extra=80, words=120)
_LIGHT = Tier(6, validation=400, calibration=400, checks=100, read=1000, gepa_passes=4, gepa_extra=380, words=400)
_MEDIUM = Tier(12, validation=800, calibration=800, checks=300, read=3000, gepa_passes=5, gepa_extra=690, words=600)
_HEAVY = Tier(18, validation=2000, calibration=2000, checks=1000, read=10**6, gepa_passes=7, gepa_extra=1035, words=800)


def tier_for(budget: str, slow: bool) -> Tier:
    """A slow model, such as one in this process, works one tier lower."""
    tiers = (_SMALL, _LIGHT, _MEDIUM) if slow else (_LIGHT, _MEDIUM, _HEAVY)
    return tiers[("light", "medium", "heavy").index(budget)]


class Optimizer(NamedTuple):
    """What a run takes at most at `light`: for the estimate, and because one that a cap stops gives nothing back."""

    help: str
    candidates: int = 1  # Each is scored on the validation rows.
    passes: int = 0  # Over the tier's checks.
    proposals: int = 0  # Requests for a new text.
    reflects: bool = False  # It runs GEPA's search.


OPTIMIZERS = {
    "auto": Optimizer("the others in turn, cheapest first", candidates=6, reflects=True),
    "none": Optimizer("thresholds only", candidates=0),
    "finetune": Optimizer("the screen's embedder", candidates=0),
    "labeled": Optimizer("rows as demos"),
    "bootstrap": Optimizer("bootstrapped demos", passes=1),
    "random-search": Optimizer("the best set of demos", passes=11),
    "knn": Optimizer("the nearest rows as demos"),
    "describe": Optimizer("tool descriptions", reflects=True),
    "copro": Optimizer("instructions", passes=7, proposals=5),
    "mipro": Optimizer("instructions and demos", passes=13, proposals=12),
    "simba": Optimizer("rules and demos", passes=8, proposals=8),
    "gepa": Optimizer("instructions and descriptions, by reflection", reflects=True),
}
USERS_OWN = Optimizer("an optimizer object, whose size is a guess", passes=8)
