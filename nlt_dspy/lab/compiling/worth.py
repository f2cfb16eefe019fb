"""Telling the user when the model adds nothing to the screen."""

from nlt_dspy.lab.data.scores import DecisionTable
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.measuring.metrics import paired_difference
from nlt_dspy.lab.measuring.run import Run
from nlt_dspy.lab.measuring.runner import SCREEN
from nlt_dspy.lab.measuring.scorer import parts_in_f1

FEWEST_ROWS = 30  # To show that the screen helps the LM, or can stand in for it.
WITHOUT_IT = 'To ship without it, use --model none, or nlt.load(PATH, "none").'


def held_out_notes(with_lm: DecisionTable, alone: DecisionTable) -> list[str]:
    alone = alone.take(with_lm.of_user.rows)
    with_lm, level = with_lm.take(alone.rows), alone.micro_f1
    gains = parts_in_f1(with_lm, level) - parts_in_f1(alone, level)
    if len(gains) < FEWEST_ROWS or wins([dict(zip((row.id for row in alone.rows), gains, strict=True))], alone.rows)[0]:
        return []
    return [
        f"The model adds nothing to the screen that {len(gains)} held-out rows can show: micro-F1 is "
        f"{with_lm.micro_f1:.3f} with it, and {level:.3f} without. {WITHOUT_IT}"
    ]


def tested_notes(run: Run) -> list[str]:
    """A gain on held-out training rows may not last. This is only advice, so the test rows still choose nothing."""
    alone = next((line for line in run.others if line.name == SCREEN), None)
    paired = alone and paired_difference(run.table, alone.table)
    if not paired or len(run.outcomes) < FEWEST_ROWS or paired["micro_f1"]["difference"] > 0:
        return []
    return [f"The model adds nothing to the screen on the test rows. {WITHOUT_IT}"]
