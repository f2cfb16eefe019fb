"""What an artifact of format 1 needs so that it opens, and gives the prompts that it gave."""

import warnings
from typing import Any

from nlt_dspy.program.conversation import Conversation
from nlt_dspy.program.program import Program


def upgraded(data: dict[str, Any], where: str) -> Program:
    program = Program.parse(data | {"layout": 1}, where)
    fitted = program.fitted_for
    # This format does not say whether calibration was kept, so a lost one cannot be refused outright.
    if fitted and not program.calibration and (fitted.basis in ("probabilities", "scale") or program.screen):
        warnings.warn(
            f"{where}: calibration: is missing, so every threshold is 0.5. Restore the file if it was edited, or "
            "compile it again.",
            stacklevel=5,
        )
    return program


def transcript(conversation: Conversation) -> str:
    """Spoken turns only, uncut and as they were typed."""
    earlier = "\n".join(f"{turn.role.capitalize()}: {turn.content}" for turn in conversation.spoken)
    return f"Earlier in the conversation:\n{earlier}\n\n" * bool(earlier) + f"Message: {conversation.message}"
