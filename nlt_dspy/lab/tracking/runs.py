"""What MLflow is told of a compile, an evaluation and a trial."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nlt_dspy.conversation.conversation import Conversation, chat_text
from nlt_dspy.lab.measuring.outcome import costs
from nlt_dspy.lab.measuring.run import HELD_OUT, Run
from nlt_dspy.lab.report.page import run_files
from nlt_dspy.lab.tracking.tracker import Entry, metric_name, track
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.program.opening import PROGRAM_FILE
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row
from nlt_dspy.prompt import SelectionPrompt
from nlt_dspy.redaction import redacted

if TYPE_CHECKING:  # An eval need not wait for scikit-learn.
    from nlt_dspy.lab.compiling.pipeline import Compiled

_OF_ROWS = ("rows", "failed", "false_call_rate")
_FOR_OTHER_LINES = ("micro_f1", "exact_match", "lm_share", "latency")
_IN_SUMMARY, _TOOLS_IN_SUMMARY = ("precision", "recall", "f1", "threshold"), 20


def track_compile(compiled: "Compiled") -> str | None:
    """Each candidate is a child run."""
    program, run, spent = compiled.program, compiled.run, compiled.spent
    has_lm = program.task.model not in (None, NO_MODEL)
    model = str(program.task.model).rpartition("/")[2] if has_lm else "screen alone"
    name = f"compile {program.provenance['optimizer']}, {model}"
    entry = (
        entry_of(name, run, program) if run else Entry(name, {}, {}, program_files(program), as_note(compiled.notes))
    )
    candidates = (
        Entry(
            tried.candidate.name,
            {"outcome": compiled.outcome_of(tried)},
            {"held_out/micro_f1": tried.micro_f1, "held_out/gain": tried.gain, "held_out/rows": tried.rows},
            {"prompt.txt": _prompt(tried.candidate.program)},
        )
        for tried in compiled.tried
    )
    entry = entry._replace(
        metrics={**entry.metrics, **{f"compile/{key}": getattr(spent, key) for key in ("calls", "tokens", "seconds")}},
        files={**entry.files, "changes.txt": compiled.summary},
        seconds=spent.seconds,
        datasets=compiled.rows,
        program=program,
        prompt=entry.files["prompt.txt"] if has_lm else None,
        children=candidates,
    )
    return track(program.task.name, entry)


def track_evaluation(run: Run, program: Program, rows: list[Row]) -> str | None:
    params = run.settings | {"data_hash": run.settings["test_hash"]}
    return track(program.task.name, entry_of("eval", run, program)._replace(params=params, datasets={"test": rows}))


def entry_of(name: str, run: Run, program: Program) -> Entry:
    return Entry(name, run.settings, _metrics(run), run_files(run) | program_files(program), _summary(run))


def _metrics(run: Run) -> dict[str, Any]:
    metrics = run.metrics | {"validation_f1": run.validation}
    if run.name == HELD_OUT:  # These rows were not run through the finished program, so nothing was timed or counted.
        metrics = {key: value for key, value in metrics.items() if key not in costs(run.outcomes) or key in _OF_ROWS}
    for name, (low, high) in run.metrics["intervals"].items():
        metrics |= {f"{name}_low": low, f"{name}_high": high}
    for tool in run.per_tool:
        metrics |= {f"{figure}/{metric_name(tool)}": value for figure, value in run.shown_figures(tool).items()}
    for other in run.others:
        metrics |= {f"{other.name}/{figure}": other.metrics[figure] for figure in _FOR_OTHER_LINES}
    return metrics


def program_files(program: Program) -> dict[str, str]:
    return {PROGRAM_FILE: program.to_text(), "prompt.txt": _prompt(program)}


def _prompt(program: Program) -> str:
    tools = program.scored.tuned.tools[: program.task.shortlist if program.screen else None]
    return chat_text(SelectionPrompt(program.redacted()).messages(Conversation("{{message}}"), tools))


def _summary(run: Run) -> str:
    """The top of a run's page. Its list of metrics is long, and cannot spell every tool's name."""
    low, high = run.metrics["intervals"]["micro_f1"]
    headline = (
        f"{run.name}, {run.metrics['rows']} rows: micro-F1 {run.micro_f1:.3f} ({low:.2f} to {high:.2f}), "
        f"exact match {run.exact_match:.3f}. The artifacts hold the report, the prompt and the program."
    )
    tools = []
    for name in run.worst_first[:_TOOLS_IN_SUMMARY]:
        figures = [(key, run.shown_figures(name)[key]) for key in _IN_SUMMARY]
        tools.append(f"- {as_note([name])}: {', '.join(f'{key} {v:.3f}' for key, v in figures if v is not None)}")
    rest = ["tools.csv has the other tools."] if len(run.per_tool) > len(tools) else []
    return "\n\n".join([as_note([headline]), "\n".join(tools), as_note([*rest, *run.notes])])


def as_note(notes: Sequence[str]) -> str:
    """MLflow shows this as Markdown, and notes hold tools' names."""
    return "\n\n".join(
        re.sub(r"[\\`*_\[\]<>!|&~#]", lambda mark: f"&#{ord(mark[0])};", redacted(note)) for note in notes
    )
