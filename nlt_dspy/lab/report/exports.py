"""The files of a run folder."""

import json
from collections.abc import Sequence

from nlt_dspy.lab.data.writing import csv_text
from nlt_dspy.lab.measuring.run import RUN_FILE, Run
from nlt_dspy.lab.report.page import REPORT_FILE, rank, report_of

_TOOL_FIGURES = ("precision", "recall", "f1", "support", "threshold")
_RUN_FIGURES = (
    *("micro_f1", "macro_f1", "exact_match", "full_success", "repeat_variance", "rows"),
    *("malformed", "retried", "failed", "lm_share", "input_tokens", "output_tokens", "latency"),
    *("short", "cached_tokens"),
)


def run_files(run: Run) -> dict[str, str]:
    tools = ([name, *(own[figure] for figure in _TOOL_FIGURES)] for name, own in run.per_tool.items())
    wrong = ([o.message, " | ".join(o.expected), " | ".join(o.tools), o.error or o.thinking] for o in run.wrong)
    return {
        REPORT_FILE: report_of([run]),
        "tools.csv": csv_text(["tool", *_TOOL_FIGURES], tools),
        "wrong.csv": csv_text(["message", "tools", "selected", "reasoning"], wrong),
        RUN_FILE: json.dumps(run.to_json(), ensure_ascii=False) + "\n",
    }


def leaderboard_csv(runs: Sequence[Run]) -> str:
    runs = sorted(runs, key=lambda run: (run.settings["task"], rank(run)))
    rows = ([run.settings["task"], run.name, run.validation, *map(run.metrics.get, _RUN_FIGURES)] for run in runs)
    return csv_text(["task", "trial", "validation_f1", *_RUN_FIGURES], rows)
