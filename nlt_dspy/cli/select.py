"""nlt select"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nlt_dspy import limits
from nlt_dspy.cli import options
from nlt_dspy.cli.printing import show, show_json, tell
from nlt_dspy.errors import InputError, ReplyError

if TYPE_CHECKING:
    from nlt_dspy.selector.selector import Selector

Asked = tuple[str, list[Any], str]  # A message, its history, and where it is from.
_BATCH = 32


def select(
    program: options.Source,
    message: Annotated[str | None, Argument(help="Without one, messages come from --input or from stdin.")] = None,
    input: Annotated[str | None, Option(help="A data file, or a .txt file with one message a line.")] = None,
    out: Annotated[Path | None, Option(help="Write the rows to a .jsonl or .csv file, ready to correct.")] = None,
    uncertain_first: Annotated[bool, Option("--uncertain-first", help="Put the least certain messages first.")] = False,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print the prompt, and call no model.")] = False,
    history: options.History = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    temperature: options.Temperature = None,
    reply_tokens: options.ReplyTokens = None,
    reasoning_effort: options.Effort = None,
    fallback: options.Fallback = False,
    threads: options.Threads = None,
    message_column: options.MessageColumn = None,
    trace: options.Trace = False,
    as_json: options.AsJson = False,
) -> None:
    """Pick the tools that a message needs. Several messages give JSON lines, which compile can read.

    \b
    nlt select shop.json "Where is my parcel?"
    nlt select shop --model none --input inbox.txt --uncertain-first --out to-correct.csv
    """
    from nlt_dspy.selector.selector import load

    if message is not None and input:
        raise InputError("Give a message or --input, not both.")
    if history and message is None:
        raise InputError("--history goes with one message. In a data file, give each row a history of its own.")
    if out and (out.suffix.lower() not in (".jsonl", ".csv") or (input and out.resolve() == Path(input).resolve())):
        raise InputError(f"--out {out}: name a .jsonl or .csv file other than the input.")
    settings = options.lm_settings(temperature, reply_tokens, reasoning_effort)
    selector = load(program, model, api_base=api_base, fallback=fallback, **settings)
    asked = _read(input, message_column) if message is None else [(message, options.read_history(history), "")]
    if show_prompt:
        return _show_prompts(selector, asked, as_json)
    if trace:
        options.trace_to_mlflow(selector)
    failures: list[str] = []
    rows = _rows(selector, asked, threads, failures)
    if uncertain_first:
        cuts = selector.thresholds
        rows = iter(sorted(rows, key=lambda row: min(abs(row["scores"][name] - cut) for name, cut in cuts.items())))
    if out:
        _write(out, list(rows))
    for row in rows:
        show_json(row) if as_json or message is None else _show_selection(row)
    if failures:
        raise ReplyError(
            "\n".join(failures[:20]) + (f"\nMessages left out: {len(failures)}." if message is None else "")
        )
    return None


def _read(source: str | None, column: str | None) -> list[Asked]:
    from nlt_dspy.files import decode
    from nlt_dspy.lab.data import tables
    from nlt_dspy.lab.data.columns import Columns
    from nlt_dspy.lab.data.reading import examples_from

    columns = Columns(column)
    if source not in (None, "-"):
        records = tables.from_path(str(source), columns)
    elif sys.stdin.isatty():
        raise InputError("There is no message. Give one, or --input FILE.")
    else:
        source, data = "stdin", sys.stdin.buffer.read(limits.FILE_BYTES + 1)
        limits.at_most(len(data), limits.FILE_BYTES, "stdin: size in bytes", "Send less.")
        records = tables.from_text(decode(data, source), source, columns)
    examples = examples_from(records, str(source), columns, labelled=False)
    return [(own.message, own.get("history", []), f"{own.place}: ") for own in examples]


def _rows(
    selector: "Selector", asked: list[Asked], threads: int | None, failures: list[str]
) -> Iterator[dict[str, Any]]:
    from nlt_dspy.lab.measuring.workers import each, threads_for
    from nlt_dspy.program.conversation import Conversation
    from nlt_dspy.selector.selection import as_row

    def row(item: Asked) -> dict[str, Any] | None:
        message, history, where = item
        try:
            return as_row(Conversation.of(message, history), selector(message=message, history=history))
        except ReplyError as error:  # A row with no tools would read as "needs none".
            failures.append(f"{where}{error}")
            return None

    threads = threads_for(selector.get_lm(), threads)
    for start in range(0, len(asked), _BATCH * threads):
        yield from filter(None, each(row, asked[start : start + _BATCH * threads], threads))


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    from nlt_dspy.files import write_text
    from nlt_dspy.lab.data.writing import csv_text

    def cells(row: dict[str, Any]) -> list[str]:
        likeliest = sorted(row["scores"].items(), key=lambda pair: -pair[1])[:3]
        scores = "; ".join(f"{name} {score:.2f}" for name, score in likeliest)
        history = json.dumps(row["history"], ensure_ascii=False) if "history" in row else ""
        return [row["message"], " | ".join(row["tools"]), scores, history]

    if path.suffix.lower() == ".csv":
        write_text(path, csv_text(["message", "tools", "likeliest", "history"], map(cells, rows)))
    else:
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    tell(f"Wrote {len(rows)} rows to {path}.")


def _show_prompts(selector: "Selector", asked: list[Asked], as_json: bool) -> None:
    from nlt_dspy.program.conversation import chat_text

    for message, history, _ in asked:
        turns = selector.messages(message, history)
        show_json(turns) if as_json else show(chat_text(turns))


def _show_selection(row: dict[str, Any]) -> None:
    if row.get("thinking"):
        show(f"Thinking: {row['thinking']}")
    chosen = ", ".join(f"{name} ({row['scores'][name]:.2f})" for name in row["tools"])
    show(f"{chosen or 'No tool'}  [{row['source']}]")
    for name, reason in row.get("reasons", {}).items():
        show(f"  {name}: {reason}")
