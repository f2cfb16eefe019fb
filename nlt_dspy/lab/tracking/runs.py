"""What MLflow is told of a compile, an evaluation and a trial."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nlt_dspy.conversation.conversation import Conversation, chat_text
from nlt_dspy.lab.measuring.outcome import costs
from nlt_dspy.lab.measuring.run import HELD_OUT, Run
from nlt_dspy.lab.report.page import run_files
from nlt_dspy.lab.tracking.tracker import Entry, Tracker, metric_name
from nlt_dspy.lm.models import NO_MODEL
from nlt_dspy.predictors import ToolPredictor
from nlt_dspy.program.opening import PROGRAM_FILE
from nlt_dspy.program.program import Learned, Program
from nlt_dspy.program.row import Row
from nlt_dspy.redaction import redacted

if TYPE_CHECKING:
    from nlt_dspy.lab.compiling.pipeline import Compiled

_OF_ROWS = ("rows", "failed", "false_call_rate")
_FOR_OTHER_LINES = ("micro_f1", "exact_match", "lm_share", "latency")
_IN_SUMMARY, _TOOLS_IN_SUMMARY = ("precision", "recall", "f1", "threshold"), 20


def track_compile(compiled: "Compiled", files: dict[str, str] | None = None) -> str | None:
    """Gives the run's id, or None if it could not be recorded. Each candidate is a child run."""
    program, run, spent = compiled.program, compiled.run, compiled.spent
    tracker, has_lm = Tracker(program.task.name), program.task.model not in (None, NO_MODEL)
    model = str(program.task.model).rpartition("/")[2] if has_lm else "screen alone"
    name = f"compile {program.provenance['optimizer']}, {model}"
    parent = tracker.start(name, seconds_ago=spent.seconds)
    for tried in compiled.tried:
        figures = {"held_out/micro_f1": tried.micro_f1, "held_out/gain": tried.gain, "held_out/rows": tried.rows}
        prompt = {"prompt.txt": _prompt(tried.candidate.program)}
        tracker.log(Entry(tried.candidate.name, {"outcome": compiled.outcome_of(tried)}, figures, prompt), parent)
    figures = {"compile/calls": spent.calls, "compile/tokens": spent.tokens, "compile/seconds": spent.seconds}
    files = (files or (run_files(run) if run else {})) | {"changes.txt": compiled.summary} | program_files(program)
    entry = Entry(
        name,
        params=run.settings if run else {},
        metrics=(run_metrics(run) if run else {}) | figures,
        files=files,
        note=summary(run, compiled.notes) if run else as_note(compiled.notes),
        datasets=compiled.rows,
        program=program,
        prompt=files["prompt.txt"] if has_lm else None,
    )
    return tracker.finish(parent, entry)


def track_evaluation(run: Run, program: Program, rows: list[Row], files: dict[str, str] | None = None) -> str | None:
    files = (files or run_files(run)) | program_files(program)
    params = run.settings | {"data_hash": run.settings["test_hash"]}
    entry = Entry("eval", params, run_metrics(run), files, summary(run, run.notes), datasets={"test": rows})
    return Tracker(program.task.name).log(entry)


def track_responder(learned: Learned, params: dict[str, Any], notes: list[str]) -> None:
    files = {"responder.json": learned.redacted().model_dump_json(indent=1)}
    Tracker("Responder").log(Entry("compile respond", params, {}, files, as_note(notes)))


def run_metrics(run: Run) -> dict[str, Any]:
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
    choice, message = ToolPredictor(program.redacted()), "{{message}}"
    tools = program.scored.tuned.tools[: program.task.shortlist if program.screen else None]
    return chat_text(choice.messages(Conversation(message), tools, choice.demos_for(message)))


def summary(run: Run, notes: Sequence[str]) -> str:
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
    return "\n\n".join([as_note([headline]), "\n".join(tools), as_note([*rest, *notes])])


def as_note(notes: Sequence[str]) -> str:
    """MLflow shows this as Markdown, and notes hold tools' names."""
    return "\n\n".join(
        re.sub(r"[\\`*_\[\]<>!|&~#]", lambda mark: f"&#{ord(mark[0])};", redacted(note)) for note in notes
    )
