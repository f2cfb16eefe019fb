"""What commands print and store. Users' and models' text is never markup, and never an escape sequence."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nlt_dspy import lab

_TOOLS_SHOWN, _WRONG_SHOWN = 50, 5
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def show(text: str = "", end: str = "\n") -> None:
    print(plain(text), end=end, flush=True)


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr)


def show_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is text, and the others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        cells = ("-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        table.add_row(*map(plain, cells))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table, "")


def show_estimate(estimate: Any, as_json: bool) -> None:
    show_json(asdict(estimate)) if as_json else show(f"This would take {estimate}.")


def rows_text(path: Path, rows: list[dict[str, Any]], header: list[str]) -> str:
    """By the file's name: JSON lines, or CSV with the columns in `header`."""
    from nlt_dspy.lab.data.spreadsheets import csv_text

    if path.suffix.lower() == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    for row in rows:
        row["tools"] = " | ".join(row["tools"])
        row["history"] = json.dumps(row["history"], ensure_ascii=False) if "history" in row else ""
    return csv_text(header, ([row.get(name, "") for name in header] for row in rows))


def as_json(run: "lab.Run") -> dict[str, Any]:
    lines = {other.name: {k: v for k, v in other.metrics.items() if k != "per_tool"} for other in run.others}
    wrong = [row.model_dump(include={"message", "expected", "tools", "error"}) for row in run.wrong]
    return run.metrics | {"line": run.name, "other_lines": lines, "wrong": wrong, "notes": run.notes}


def with_interval(run: "lab.Run", figure: str) -> str:
    low, high = run.metrics["intervals"][figure]
    return f"{run.metrics[figure]:.3f} ({low:.2f}-{high:.2f})"


def show_run(run: "lab.Run", wrong: bool = False) -> None:
    """Only what bears on this program. The report and --json have the rest."""
    from nlt_dspy.lab.measuring.evaluation import side_by_side
    from nlt_dspy.lab.measuring.run import HELD_OUT, first_few
    from nlt_dspy.lab.report.advice import verdict

    figures = run.metrics
    show(f"{verdict(run)}\n")
    header = [f"{figures['rows']} rows", "micro-F1 (95%)", "macro-F1", "exact", "LM calls", "tokens", "ms"]
    lines = side_by_side(run)
    show_table(header, ([r.name, with_interval(r, "micro_f1"), r.macro_f1, r.exact_match, *costs(r)] for r in lines))
    title, tools = "Tool", run.worst_first
    if untested := sorted(run.per_tool.keys() - set(tools)):
        show(f"No test row needs {first_few(untested, 10)}.")
    if len(tools) > _TOOLS_SHOWN:
        title, tools = "Weakest tools", tools[: _TOOLS_SHOWN // 2]
    columns = ("precision", "recall", "f1", "support", "threshold")
    show_table([title, *columns], ([name, *map(run.shown_figures(name).get, columns)] for name in tools))
    quiet = sum(not row.expected and row.error is None for row in run.outcomes) // len(run.repeats)
    kind = "held-out training" if run.name == HELD_OUT else "test"
    shares = {
        "false_call_rate": f"False calls on {quiet} {kind} row{'s' * (quiet != 1)} needing no tool",
        "argument_accuracy": "Argument accuracy",
        "full_success": "Full success",
    }
    show(" ".join(f"{title}: {figures[key]:.1%}." for key, title in shares.items() if figures.get(key) is not None))
    if any(figures[key] for key in ("malformed", "retried", "short", "failed")):
        short = f", {figures['short']} short (only YES lines)" if figures["short"] else ""
        counts = f"{figures['malformed']} malformed, {figures['retried']} retried{short}"
        show(f"Replies: {counts}. Failed rows: {figures['failed']}.")
    if kept := run.narrowing:
        show(
            f"Top-N narrowing would keep {kept['recall']:.1%} of needed tools. It sends {kept['tools']:.1f} tools on "
            f"average, and saves {kept['saved']:.0%} of their tokens."
        )
    if run.bill:
        show(run.bill.in_words)
    if figures["cached_tokens"]:
        show(f"Input tokens that were cached: {figures['cached_tokens'] / figures['input_tokens']:.0%}.")
    for row in run.wrong[:_WRONG_SHOWN] if wrong else ():
        faults = [*(f"missed {name}" for name in row.missed), *(f"wrongly {name}" for name in row.extra)]
        show(f"  {row.message[:70]!r}: {row.error or ', '.join(faults) or 'wrong arguments'}")


def tell_where(folder: Path | None, tracked: str | None) -> None:
    if folder:
        tell(f"Report: {folder / 'report.html'}")
    if tracked:
        from nlt_dspy.program.opening import store_name

        where = store_name()
        if not where.startswith(("http", "databricks")):
            where = _ui_command(where)
        tell(f"MLflow run {tracked}: {where}")


def _ui_command(store: str) -> str:
    """It runs in the user's shell, where this process's settings do not hold."""
    quiet = "MLFLOW_DISABLE_TELEMETRY=true"
    if sys.platform == "win32":  # Only this form reads the same in cmd and in PowerShell.
        return f'cmd /c "set {quiet}&& mlflow ui --backend-store-uri {store}"'
    return shlex.join([quiet, "mlflow", "ui", "--backend-store-uri", store])


def costs(run: "lab.Run") -> list[str | None]:
    figures = run.metrics
    if not figures["latency"]:  # Out-of-fold figures come from no timed run.
        return [None] * 3
    return [f"{figures['lm_share']:.0%}", f"{run.tokens:.0f}", f"{1000 * figures['latency']:.0f}"]
