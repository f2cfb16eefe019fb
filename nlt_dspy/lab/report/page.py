"""Runs as one self-contained page, and the CSV and JSON files that go with it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup, escape

from nlt_dspy.gateway.bill import INSTRUCTION_TOKENS
from nlt_dspy.lab.data.spreadsheets import csv_text
from nlt_dspy.lab.measuring.evaluation import side_by_side
from nlt_dspy.lab.measuring.outcome import Outcome, paired_difference
from nlt_dspy.lab.measuring.run import RUN_FILE, Run
from nlt_dspy.lab.report import plots
from nlt_dspy.lab.report.advice import fixes_for, rank, sweep_verdict, verdict
from nlt_dspy.tools.tool import written_call

REPORT_FILE = "report.html"
_MOST_ROWS = 1000
_MOST_CURVES = 24  # In a large catalog, only the worst tools get one.
_PAGES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
_PAGES.globals.update(most_rows=_MOST_ROWS, instruction_tokens=INSTRUCTION_TOKENS)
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
    if len(runs) == 2 and not ranked:
        sections = [_section(" and ".join(tasks), list(runs), runs[1], runs[0]) | {"changed": changed_rows(*runs)}]
    elif ranked or len(runs) > 1:
        groups = {task: sorted(group, key=rank) if ranked else group for task, group in tasks.items()}
        sections = [
            _section(task, group, group[0], group[0]) | {"winner": ranked and sweep_verdict(group)}
            for task, group in groups.items()
        ]
    else:
        sections = [_section(next(iter(tasks)), side_by_side(runs[0]), runs[0], runs[0])]
    return _PAGES.get_template("report.html.j2").render(
        sections=sections, title=title or " and ".join(tasks), notes=notes, ranked=ranked, told=_told
    )


def changed_rows(before: Run, after: Run) -> list[tuple[Outcome, Outcome]]:
    """Those that broke come first. A change that recurs over repeats is given once."""
    earlier = {(outcome.key, outcome.repeat): outcome for outcome in before.outcomes}
    pairs = [(earlier[row.key, row.repeat], row) for row in after.outcomes if (row.key, row.repeat) in earlier]
    changed = [(a, b) for a, b in pairs if set(a.tools) != set(b.tools) or a.exact != b.exact]
    distinct = {(b.key, a.tools, b.tools, a.exact, b.exact): (a, b) for a, b in changed}
    return sorted(distinct.values(), key=lambda pair: pair[1].exact - pair[0].exact)


def _section(task: str, runs: list[Run], focus: Run, reference: Run) -> dict[str, Any]:
    """`focus` is shown in detail, and differences are taken from `reference`."""
    alike = defaultdict(list)  # A mistake is listed once, with the number of times that it was made.
    for row in focus.wrong:
        alike[row.key, row.expected, row.tools, row.error].append(row)
    return {
        "task": task,
        "board": [(run, run is not reference and paired_difference(run.table, reference.table)) for run in runs],
        "reference": reference,
        "focus": focus,
        "plots": plots.overview(runs),
        "details": plots.reliability(focus),
        "curves": {name: plots.precision_against_recall(focus, name) for name in focus.worst_first[:_MOST_CURVES]},
        "verdict": verdict(focus),
        "fixes": fixes_for(focus),
        "wrong": list(alike.values()),
        "anchors": {key: number for number, (key, *_) in enumerate(list(alike)[:_MOST_ROWS], 1)},
        "mistaken": sorted({name for row in focus.wrong for name in (*row.missed, *row.extra)}),
    }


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
        RUN_FILE: run.to_text(),
    }


def leaderboard_csv(runs: Sequence[Run]) -> str:
    runs = sorted(runs, key=lambda run: (run.settings["task"], rank(run)))
    rows = ([run.settings["task"], run.name, run.validation, *map(run.metrics.get, _RUN_FIGURES)] for run in runs)
    return csv_text(["task", "trial", "validation_f1", *_RUN_FIGURES], rows)
