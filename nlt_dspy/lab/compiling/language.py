"""Choosing an embedder that reads the language of the rows."""

from collections.abc import Callable, Sequence

from nlt_dspy.encoder.heads import gist_of
from nlt_dspy.errors import ModelError
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.program.task import DEFAULT_EMBEDDER, MULTILINGUAL_EMBEDDER
from nlt_dspy.screen.encoder import Encoder, open_encoder

_SAMPLE_ROWS = 60
# The built-in embedder needs no download and no second pass, so a few foreign rows do not outweigh it.
_FOREIGN_SHARE = 0.25


def unreadable_share(encoder: Encoder, rows: Sequence[Row]) -> float:
    if not encoder.knows_only_english:
        return 0.0
    messages = [row.conversation.heard.message for row in rows[:: 1 + len(rows) // _SAMPLE_ROWS]]
    return sum(gist_of(message)[1] for message in messages) / len(messages)


def with_fitting_embedder(program: Program, rows: Sequence[Row], note: Callable[[str], None]) -> Program:
    """A task that names its embedder keeps it, and so does a program that was compiled."""
    settings = program.task.screen
    if "embedder" in settings.model_fields_set or program.fitted_for or program.screen:
        return program
    try:
        if unreadable_share(open_encoder(settings.embedder), rows) <= _FOREIGN_SHARE:
            return program
    except ModelError:
        return program  # Whatever needs the embedder reports this.
    try:
        open_encoder(MULTILINGUAL_EMBEDDER)
    except ModelError as error:
        note(f"Many rows are not in English, but the English embedder stays. {error}")
        return program
    note(
        f"Many rows are not in English, so the embedder is {MULTILINGUAL_EMBEDDER}. "
        f"To keep the English one, set screen.embedder to {DEFAULT_EMBEDDER}."
    )
    return program.with_embedder(MULTILINGUAL_EMBEDDER)
