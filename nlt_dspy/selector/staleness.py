"""Noticing that thresholds were fitted for another model, prompt, tool or kind of score."""

import warnings
from pathlib import Path

from nlt_dspy.errors import ModelError, StaleWarning
from nlt_dspy.models.names import NO_MODEL
from nlt_dspy.program.decision import Basis
from nlt_dspy.program.program import Program
from nlt_dspy.selector.choice import Choice


def warn_if_stale(choice: Choice, model: str, where: str | Path) -> None:
    program, causes = choice.adopted, []
    if (fitted := program.fitted_for) is None:
        return
    if model.lower() not in (NO_MODEL, fitted.model.lower()):
        causes.append(f"they were fitted for {fitted.model}, not {model}")
    if unfitted := [d.subject for d in program.scored_task.demands if fitted.demands.get(d.subject) != d.setting]:
        causes.append(f"there is a new max_false_calls, min_recall or min_precision: {', '.join(unfitted)}")
    if program.changed_tools:
        causes.append(f"these tools were added or reworded: {', '.join(program.changed_tools)}")
    elif program.lm_route in program.calibration and fitted.prompt != choice.prompt_hash:
        causes.append("the prompt has changed")
    if causes:
        warnings.warn(f"{where}: the thresholds are stale: {'; '.join(causes)}. Compile again.", StaleWarning, 4)


def trusted_basis(program: Program, model: str, basis: Basis | None) -> Basis | None:
    """None if the calibration was fitted on scores of another kind."""
    fitted = program.fitted_for
    if program.lm_route not in program.calibration or fitted is None or basis in (None, fitted.basis):
        return basis
    if fitted.basis == "probabilities" and model == fitted.model:
        raise ModelError(
            f"The thresholds were fitted on token probabilities, and the server of {model} now gives no "
            "logprobs. Use a server that does, or compile again against this one."
        )
    warnings.warn(
        f"The thresholds are stale: they were fitted on {fitted.basis} scores, and {model} gives "
        f"{basis} scores. Its own verdicts are used. Compile again.",
        StaleWarning,
        stacklevel=2,
    )
    return None
