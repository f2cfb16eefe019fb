"""Markdown tables, printed a line at a time so that a long run shows its progress."""

from nlt_dspy import lab


def header(*titles: str) -> None:
    print()
    line(*titles)
    print("|" + "---|" * len(titles))


def line(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def points(share: float | None) -> str:
    return "" if share is None else f"{share:.3f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def micro_f1(run: lab.Run) -> str:
    """With its 95% interval."""
    low, high = run.metrics["intervals"]["micro_f1"]
    return f"{points(run.micro_f1)} ({low:.2f}-{high:.2f})"
