"""What a compile tells the user: what changed, and when the model adds nothing to the screen."""

import difflib

from nlt_dspy.lab.data.scores import DecisionTable
from nlt_dspy.lab.fitting.comparison import wins
from nlt_dspy.lab.measuring.scorer import f1_gains
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.program.program import Learned, Program

FEWEST_ROWS = 30  # To show that the screen helps the LM, or can stand in for it.
_WITHOUT_IT = 'To ship without it, use --model none, or nlt.load(PATH, "none").'
_DEMOS_LISTED = 40


def changes(before: Program, after: Program) -> list[str]:
    """Lines that begin with - or +."""
    lines = difflib.unified_diff(_told(before, after), _told(after, before), n=0, lineterm="")
    return [f"{line[0]} {line[1:]}" for line in list(lines)[2:] if not line.startswith("@@")]


def _told(program: Program, other: Program) -> list[str]:
    task, style = program.scored.tuned, program.task.style
    lines = [] if task.model in (None, NO_MODEL) else [f"language model: {task.model}"]
    lines.append(f"style: {style.kind}" if style.scale == "yes_no" else f"style: {style.kind}, {style.scale}")
    lines += [f"{tool.name}: {' '.join(tool.description.split())}" for tool in task.tools]
    for step, learned in sorted(program.steps.items()):
        prefix = "" if step == "select" else f"{step} "
        if step in other.steps:
            lines += [f"{prefix}instructions: {line}" for line in (learned.instructions or "").splitlines() if line]
        if step != "arguments":
            lines += [prefix + line for line in _demos(learned)]
        elif learned.demos:  # There are many, and a request sees only the nearest few.
            lines.append(f"arguments: demos from {len(learned.demos)} rows' calls")
    parts = {
        "screen: shortlists tools" if task.shortlist else "screen: scores every tool": program.screen,
        "screen: its embedder is tuned": program.screen and program.screen.tuned,
        "screen: its scores are combined with the language model's": "both" in program.calibration,
        "screen: answers alone where it is sure": program.sure is not None,
        "scores and thresholds: calibrated": program.calibration,
    }
    return lines + [line for line, is_there in parts.items() if is_there]


def _demos(learned: Learned) -> list[str]:
    if learned.nearest:
        return [f"demos: the {learned.nearest} nearest of {len(learned.demos)} rows, chosen for each message"]
    told = []
    for demo in learned.demos[:_DEMOS_LISTED]:
        answer = demo.text or ", ".join(demo.tools) or "no tool"
        told.append(f"demo: {_short(demo.message)} -> {_short(answer)}")
    return told


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 60 else f"{text[:59]}…"


def held_out_note(with_lm: DecisionTable, alone: DecisionTable) -> str | None:
    """If the language model does not clearly add to the screen."""
    alone = alone.take(with_lm.of_user.rows)
    with_lm, level = with_lm.take(alone.rows), alone.micro_f1
    gains = f1_gains(with_lm, alone)
    if len(gains) < FEWEST_ROWS or wins([dict(zip((row.id for row in alone.rows), gains, strict=True))], alone.rows)[0]:
        return None
    return (
        f"The language model adds nothing to the screen that {len(gains)} held-out rows can show: micro-F1 is "
        f"{with_lm.micro_f1:.3f} with it, and {level:.3f} without. {_WITHOUT_IT}"
    )


def too_few_note(with_lm: DecisionTable, alone: DecisionTable, screen_answers: bool) -> str:
    figures = (
        f"On the {len(alone.rows)} held-out rows that the language model answered, its micro-F1 is "
        f"{with_lm.micro_f1:.2f}, and the screen's is {alone.micro_f1:.2f}. Sharing the work out takes {FEWEST_ROWS}"
    )
    return f"{figures}, so the {'screen' if screen_answers else 'language model'} answers."
