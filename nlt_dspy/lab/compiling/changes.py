"""What a compile changed, as a diff that a person can read."""

import difflib

from nlt_dspy.program.program import Learned, Program

_DEMOS_LISTED = 40


def changes(before: Program, after: Program) -> list[str]:
    """Lines that begin with - or +."""
    lines = difflib.unified_diff(_told(before, after), _told(after, before), n=0, lineterm="")
    return [f"{line[0]} {line[1:]}" for line in list(lines)[2:] if not line.startswith("@@")]


def _told(program: Program, other: Program) -> list[str]:
    task = program.tuned_task
    lines = [
        f"style: {task.style.kind}" + f", {task.style.scale}" * (task.style.scale != "yes_no"),
        *(f"{tool.name}: {' '.join(tool.description.split())}" for tool in task.tools),
    ]
    for step, learned in sorted(program.steps.items()):
        prefix = "" if step == "select" else f"{step} "
        if step in other.steps:
            lines += [f"{prefix}instructions: {line}" for line in (learned.instructions or "").splitlines() if line]
        lines += [prefix + line for line in _demos(learned)]
    if program.screen:
        lines.append("screen: " + ("shortlists tools" if task.shortlist else "scores every tool"))
        lines += ["screen: its scores are combined with the LM's"] * ("both" in program.calibration)
        lines += [f"screen: answers alone when {program.sure:.0%} sure"] if program.sure else []
    return lines + ["thresholds: calibrated for each tool"] * bool(program.calibration)


def _demos(learned: Learned) -> list[str]:
    if learned.nearest:
        return [f"demos: the {learned.nearest} nearest of {len(learned.demos)} rows, chosen for each message"]
    told = []
    for demo in learned.demos[:_DEMOS_LISTED]:
        answer = demo.text or ", ".join(demo.tools or [call.name for call in demo.calls or ()]) or "no tool"
        told.append(f"demo: {_short(demo.message)} -> {_short(answer)}")
    return told


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 60 else f"{text[:59]}…"
