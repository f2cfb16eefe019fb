"""What the benchmark scripts share. Importing it switches the libraries' telemetry off."""

import os
from collections.abc import Iterable
from typing import Any

from nlt_dspy.telemetry import NO_TELEMETRY

os.environ.update(NO_TELEMETRY, HF_HUB_DISABLE_PROGRESS_BARS="1")

SMALL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "local/HuggingFaceTB/SmolLM3-3B"


def line(*cells: Any) -> None:
    """One row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(titles: Iterable[str]) -> None:
    titles = list(titles)
    line(*titles)
    print("|" + "---|" * len(titles))
