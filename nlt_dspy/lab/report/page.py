"""Runs as one self-contained page, and the CSV and JSON files that go with it."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup, escape

from nlt_dspy.gateway.bill import INSTRUCTION_TOKENS
from nlt_dspy.lab.data.spreadsheets import csv_text
from nlt_dspy.lab.measuring.evaluation import side_by_side
from nlt_dspy.lab.measuring.outcome import Outcome, leads, paired_difference
from nlt_dspy.lab.measuring.run import RUN_FILE, Run
from nlt_dspy.lab.report import plots
from nlt_dspy.lab.report.advice import fixes_for, rank, sweep_verdict, verdict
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
_TURN_CHARS = 300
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
        groups = {task: sorted(group, key=rank) if ranked else group for task, group in tasks.items()}
        sections = [
            _section(task, group, group[0], group[0]) | {"winner": sweep_verdict(group) if ranked else None}
            for task, group in groups.items()
        ]
    else:
        sections = [_section(next(iter(tasks)), side_by_side(runs[0]), runs[0], runs[0])]
    context = {
        "title": title or " and ".join(tasks),
        "notes": notes,
        "ranked": ranked,
        "most_rows": _MOST_ROWS,
        "told": _told,
        "instruction_tokens": INSTRUCTION_TOKENS,
    }
    return _PAGES.get_template("report.html.j2").render(sections=sections, **context)


def changed_rows(before: Run, after: Run) -> list[tuple[Outcome, Outcome]]:
    """Those that broke come first. A change that recurs over repeats is given once."""
    earlier = {(outcome.key, outcome.repeat): outcome for outcome in before.outcomes}
    pairs = [(earlier[row.key, row.repeat], row) for row in after.outcomes if (row.key, row.repeat) in earlier]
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
    clear = [
        run is not reference and (leads(run.table, reference.table) or leads(reference.table, run.table))
        for run in runs
    ]
    wrong = _once_each(focus.wrong)
    return {
        "task": task,
        "board": list(zip(runs, differences, clear, strict=True)),
        "has": {key for run in runs for key, value in run.metrics.items() if value is not None},
        "reference": reference,
        "focus": focus,
        "plots": drawn,
        "details": details,
        "verdict": verdict(focus),
        "fixes": fixes_for(focus),
        "anchors": {row.key: number for number, (row, _) in enumerate(wrong[:_MOST_ROWS], 1)},
        "tools": _tools(focus),
        "untested": [name for name, figures in focus.per_tool.items() if not (figures["support"] or figures["calls"])],
        "wrong": wrong,
        "mistaken": sorted({name for row, _ in wrong[:_MOST_ROWS] for name in (*row.missed, *row.extra)}),
    }


def _once_each(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, int]]:
    """Each mistake, with the number of times that it was made."""
    alike: dict[Any, list[Outcome]] = defaultdict(list)
    for row in outcomes:
        alike[row.key, row.expected, row.tools, row.error].append(row)
    return [(same[0], len(same)) for same in alike.values()]


def _tools(run: Run) -> list[dict[str, Any]]:
    """The worst first. In a large catalog only the worst get a curve."""
    return [
        {"name": name, "curve": _curve(run, name) if place < _MOST_TOOLS else None, **run.shown_figures(name)}
        for place, name in enumerate(run.worst_first)
    ]


def _curve(run: Run, name: str) -> str:
    """The points of a precision-recall curve, in a box 100 wide and high."""
    if not any(name in outcome.scores for outcome in run.outcomes if name in outcome.expected):
        return ""
    scores = np.array([outcome.scores.get(name, 0) for outcome in run.outcomes])
    truth = np.array([name in outcome.expected for outcome in run.outcomes])
    cuts = np.unique(scores)
    passed = scores >= cuts[np.unique(np.linspace(0, len(cuts) - 1, _CURVE_POINTS).astype(int)), None]
    hits = (passed & truth).sum(axis=1)
    # In steps, since a slope between two thresholds would show precision that no threshold reaches.
    recall, precision = np.append(hits / truth.sum(), 0), hits / passed.sum(axis=1)
    corners = zip(np.repeat(recall, 2)[1:-1], np.repeat(precision, 2), strict=True)
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in corners)


def _told(turn: dict[str, Any]) -> str:
    """A turn in one line, be it words, calls or a result."""
    if turn["role"] == "tool":
        return f"{turn.get('name', 'the tool')} returned: {turn['content']}"
    calls = [f"{call['function']['name']} {call['function']['arguments']}" for call in turn.get("tool_calls", ())]
    return f"{turn['role']}: " + " ".join(filter(None, [turn["content"], *(f"called {call}" for call in calls)]))


def run_files(run: Run) -> dict[str, str]:
    tools = ([name, *(figures[key] for key in _TOOL_FIGURES)] for name, figures in run.per_tool.items())
    wrong = (
        [
            *(row.message, " | ".join(row.expected), " | ".join(row.tools), row.error or row.thinking, row.place),
            *("\n".join(_told(turn)[:_TURN_CHARS] for turn in turns) for turns in (row.earlier[-2:], row.steps)),
        ]
        for row in run.wrong
    )
    return {
        REPORT_FILE: report_of([run]),
        TOOLS_FILE: csv_text(["tool", *_TOOL_FIGURES], tools),
        WRONG_FILE: csv_text(
            ["message", "tools", "selected", "reasoning", "place", "said before", "done since"], wrong
        ),
        RUN_FILE: json.dumps(run.to_json(), ensure_ascii=False) + "\n",
    }


def leaderboard_csv(runs: Sequence[Run]) -> str:
    runs = sorted(runs, key=lambda run: (run.settings["task"], rank(run)))
    rows = ([run.settings["task"], run.name, run.validation, *map(run.metrics.get, _RUN_FIGURES)] for run in runs)
    return csv_text(["task", "trial", "validation_f1", *_RUN_FIGURES], rows)
