"""What DSPy's optimizers maximize."""

from collections.abc import Collection, Mapping
from typing import Any

import dspy

from nlt_dspy.tool_predictor import ToolPredictor
from nlt_dspy.tools.tool import NameIndex


def metric(example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None) -> Any:
    """A metric for a Selector, in the form that each of DSPy's optimizers expects.

    It gives partial credit for search, all or nothing for bootstrapping, and feedback in words for GEPA.
    """
    if prediction is None or "tools" not in prediction:
        return 0.0
    scores, chosen = prediction.get("scores") or {}, set(_listed(prediction["tools"]))
    names = NameIndex(sorted({*scores, *chosen}))
    needed = {names.get(label) or label for label in _listed(example.tools)}
    if (offered := example.get("offered")) is not None:  # Choosing any other tool is neither right nor wrong.
        chosen &= {*needed, *(names.get(name) or name for name in offered)}
    score = credit(needed, chosen, scores)
    if pred_name is not None:
        tasks = [step[0].prompt.task for step in trace or () if isinstance(step[0], ToolPredictor)]
        descriptions = {tool.name: tool.description for task in tasks for tool in task.tools}
        return dspy.Prediction(score=score, feedback=feedback(needed, chosen, scores, descriptions))
    return score if trace is None else needed == chosen


def credit(needed: set[str], chosen: set[str], scores: Mapping[str, float]) -> float:
    """1 for the exact set. Otherwise F1, part of it from the scores, so that coming closer counts too."""
    if needed == chosen:
        return 1.0
    hard = 2 * len(needed & chosen) / (len(needed) + len(chosen))
    soft = 2 * sum(scores.get(name, 0) for name in needed) / max(len(needed) + sum(scores.values()), 1e-9)
    return 0.7 * hard + 0.2 * soft


def feedback(
    needed: Collection[str], chosen: Collection[str], scores: Mapping[str, float], descriptions: Mapping[str, str]
) -> str:
    def fault(kind: str, name: str, truth: str) -> str:
        described = f"{name} ({descriptions[name]})" if descriptions.get(name) else name
        return with_score(f"{kind}: {described}. The message {truth} it.", scores.get(name))

    lines = [fault("Missed", name, "needs") for name in sorted(needed) if name not in chosen]
    lines += [fault("Wrongly chosen", name, "does not need") for name in sorted(chosen) if name not in needed]
    return "\n".join(lines) or "The selection is right."


def with_score(text: str, score: float | None) -> str:
    """A near miss calls for another remedy than a confident mistake."""
    return text if score is None else f"{text} The model gave it a chance of {score:.0%}."


def _listed(tools: Any) -> list[str]:
    return [tools] if isinstance(tools, str) else [str(getattr(tool, "name", tool)) for tool in tools or ()]
