"""Runs as one self-contained page, and the CSV and JSON files that go with it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape
from sklearn.metrics import precision_recall_curve

from nlt_dspy.gateway.bill import INSTRUCTION_TOKENS
from nlt_dspy.lab.data.spreadsheets import csv_text
from nlt_dspy.lab.measuring.evaluation import side_by_side
from nlt_dspy.lab.measuring.outcome import Outcome, paired_difference, suspects
from nlt_dspy.lab.measuring.run import RUN_FILE, Run
from nlt_dspy.lab.report import plots
from nlt_dspy.tools.tool import written_call

REPORT_FILE = "report.html"
_MOST_ROWS, _MOST_TOOLS, _CURVE_POINTS = 1000, 24, 200
_PAGES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
_PAGES.filters["written"] = lambda call: written_call(call["name"], call["arguments"])
# A name such as get_order_status may break between its words.
_PAGES.filters["name"] = lambda name: Markup("<wbr>").join(re.split(r"(?<=[_./])|(?<=[a-z])(?=[A-Z])", name))
_PAGES.filters["coded"] = lambda note: Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(note))))
TOOLS_FILE, WRONG_FILE = "tools.csv", "wrong.csv"
RUN_FILES = (REPORT_FILE, TOOLS_FILE, WRONG_FILE, RUN_FILE)
ENOUGH_ROWS = 10
_SHOWN = 5
_TOOL_FIGURES = ("precision", "recall", "f1", "support", "threshold")
_RUN_FIGURES = (
    *("micro_f1", "macro_f1", "exact_match", "full_success", "repeat_variance", "rows"),
    *("malformed", "retried", "failed", "lm_share", "input_tokens", "output_tokens", "latency"),
    *("short", "cached_tokens"),
)


def report_of(runs: Sequence[Run], title: str | None = None, notes: Sequence[str] = (), ranked: bool = False) -> str:
    """One run is shown with its other lines, and two with the rows that changed. `ranked` sorts by validation."""
    tasks: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        tasks[run.settings.get("task", "")].append(run)
    compared = len(runs) == 2 and not ranked
    if compared:
        sections = [_section(" and ".join(tasks), list(runs), runs[1], runs[0]) | {"changed": changed_rows(*runs)}]
    elif ranked or len(runs) > 1:
        groups = {task: sorted(own, key=rank) if ranked else own for task, own in tasks.items()}
        sections = [_section(task, own, own[0], own[0]) for task, own in groups.items()]
    else:
        sections = [_section(next(iter(tasks)), side_by_side(runs[0]), runs[0], runs[0])]
    context = {
        "title": title or " and ".join(tasks),
        "notes": notes,
        "ranked": ranked,
        "most_rows": _MOST_ROWS,
        "enough_rows": ENOUGH_ROWS,
        "instruction_tokens": INSTRUCTION_TOKENS,
    }
    return _PAGES.get_template("report.html.j2").render(sections=sections, **context)


def rank(run: Run) -> tuple[float, float]:
    """Best first, by validation and never by test. Of equals, the one with the shorter prompt."""
    return -(run.validation or 0), run.settings.get("validation_tokens", 0)


def changed_rows(before: Run, after: Run) -> list[tuple[Outcome, Outcome]]:
    """Those that broke come first. A change that recurs over repeats is given once."""
    earlier = {(outcome.key, outcome.repeat): outcome for outcome in before.outcomes}
    pairs = [(earlier[own.key, own.repeat], own) for own in after.outcomes if (own.key, own.repeat) in earlier]
    changed = [(a, b) for a, b in pairs if set(a.tools) != set(b.tools) or a.exact != b.exact]
    distinct = {(b.key, a.tools, b.tools, a.exact, b.exact): (a, b) for a, b in changed}
    return sorted(distinct.values(), key=lambda pair: pair[1].exact - pair[0].exact)


def _section(task: str, runs: list[Run], focus: Run, reference: Run) -> dict[str, Any]:
    drawn = {
        "Accuracy against tokens": plots.against_cost(runs, False),
        "Accuracy against latency": plots.against_cost(runs, True),
        "Variance over repeats": plots.repeats(runs),
        "Learning curve": plots.learning(runs),
    }
    details = {"Reliability": plots.reliability(focus), "Which tools are confused": plots.confusions(focus)}
    differences = [None if run is reference else paired_difference(run.table, reference.table) for run in runs]
    wrong = _once_each(focus.wrong)
    return {
        "task": task,
        "board": list(zip(runs, differences, strict=True)),
        "has": {key for run in runs for key, value in run.metrics.items() if value is not None},
        "reference": reference,
        "focus": focus,
        "plots": drawn,
        "details": details,
        "advice": advice_for(focus),
        "tools": _tools(focus),
        "untested": [name for name, own in focus.per_tool.items() if not own["support"]],
        "wrong": wrong,
        "mistaken": sorted({name for own, _ in wrong[:_MOST_ROWS] for name in (*own.missed, *own.extra)}),
    }


def _once_each(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, int]]:
    """Each mistake, with the number of times that it was made."""
    alike: dict[Any, list[Outcome]] = defaultdict(list)
    for own in outcomes:
        alike[own.key, own.expected, own.tools, own.error].append(own)
    return [(same[0], len(same)) for same in alike.values()]


def _tools(run: Run) -> list[dict[str, Any]]:
    """Those that some row needs, the worst first. In a large catalog only the worst get a curve."""
    chosen = {name for outcome in run.outcomes for name in outcome.tools}
    names = sorted((name for name, own in run.per_tool.items() if own["support"]), key=lambda n: run.per_tool[n]["f1"])
    return [
        {"name": name, "curve": _curve(run, name) if place < _MOST_TOOLS else None, **run.per_tool[name]}
        | ({} if name in chosen else {"precision": None})
        for place, name in enumerate(names)
    ]


def _curve(run: Run, name: str) -> str:
    """The points of a precision-recall curve, in a box 100 wide and high."""
    truth = [name in outcome.expected for outcome in run.outcomes]
    if not any(name in outcome.scores for outcome in run.outcomes if name in outcome.expected):
        return ""
    precision, recall, _ = precision_recall_curve(truth, [own.scores.get(name, 0) for own in run.outcomes])
    kept = np.unique(np.linspace(0, len(recall) - 1, _CURVE_POINTS).astype(int))
    # In steps, since a slope between two thresholds would show precision that no threshold reaches.
    corners = zip(np.repeat(recall[kept], 2)[1:-1], np.repeat(precision[kept[:-1]], 2), strict=True)
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in corners)


class Advice(NamedTuple):
    confused: list[tuple[str, str, int]]
    scarce: list[tuple[str, int]]  # With its training rows or, where those are not known, its test rows.
    scarce_count: int
    suspects: list[tuple[Outcome, str]]  # With the part of the data that it is in.


def advice_for(run: Run) -> Advice:
    answered = {own.key: own for own in run.outcomes if own.error is None}.values()
    pairs = Counter((min(a, b), max(a, b)) for own in answered for a in own.missed for b in own.extra)
    mistakes = Counter(name for own in answered for name in (*own.missed, *own.extra))
    rows = run.training_rows or {name: own["support"] // len(run.repeats) for name, own in run.per_tool.items()}
    scarce = sorted((name for name in rows if rows[name] < ENOUGH_ROWS), key=lambda name: (-mistakes[name], rows[name]))
    doubted = {own.key: (own, "test") for own in suspects(list(answered))}
    doubted |= {own.key: (own, "training") for own in run.suspects}
    return Advice(
        [(a, b, count) for (a, b), count in pairs.most_common(_SHOWN)],
        [(name, rows[name]) for name in scarce[:_SHOWN]],
        len(scarce),
        sorted(doubted.values(), key=lambda pair: -pair[0].surprise)[:_SHOWN],
    )


def run_files(run: Run) -> dict[str, str]:
    tools = ([name, *(own[figure] for figure in _TOOL_FIGURES)] for name, own in run.per_tool.items())
    wrong = ([o.message, " | ".join(o.expected), " | ".join(o.tools), o.error or o.thinking] for o in run.wrong)
    return {
        REPORT_FILE: report_of([run]),
        TOOLS_FILE: csv_text(["tool", *_TOOL_FIGURES], tools),
        WRONG_FILE: csv_text(["message", "tools", "selected", "reasoning"], wrong),
        RUN_FILE: json.dumps(run.to_json(), ensure_ascii=False) + "\n",
    }


def leaderboard_csv(runs: Sequence[Run]) -> str:
    runs = sorted(runs, key=lambda run: (run.settings["task"], rank(run)))
    rows = ([run.settings["task"], run.name, run.validation, *map(run.metrics.get, _RUN_FIGURES)] for run in runs)
    return csv_text(["task", "trial", "validation_f1", *_RUN_FIGURES], rows)
