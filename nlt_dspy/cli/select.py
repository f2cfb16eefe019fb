"""nlt select"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import nlt_dspy as nlt
from nlt_dspy.cli import options
from nlt_dspy.cli.output import rows_text, show, show_json, tell
from nlt_dspy.errors import InputError, ReplyError
from nlt_dspy.outputs import Output

_RUNNERS_UP = 2
_PUNCTUATION = ".,;:!?¿¡…\"'“”‘’«»()[]"


def select(
    program: options.Source,
    message: Annotated[str | None, Argument(help="Without one, messages come from --input or from stdin.")] = None,
    input: Annotated[str | None, Option(help="A data file, or a .txt file with one message a line.")] = None,
    out: Annotated[Path | None, Option(help="Write the rows to a .jsonl or .csv file, ready to correct.")] = None,
    uncertain_first: Annotated[bool, Option("--uncertain-first", help="Put the least certain messages first.")] = False,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print the prompt, and call no model.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show each likely tool's threshold and telling words.")] = False,
    history: options.History = None,
    *,
    model: options.Model,
    fallback: options.Fallback = False,
    threads: options.Threads = None,
    message_column: options.MessageColumn = None,
    trace: options.Trace = False,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Pick the tools that a message needs. Several messages give JSON lines, which compile can read.

    \b
    nlt select shop.json "Where is my parcel?"
    nlt select shop --input inbox.txt --uncertain-first --out to-correct.csv
    """
    options.limit_numpy_threads()
    from nlt_dspy.lab.measuring.answers import answers, answers_key
    from nlt_dspy.lab.spending.journal import resumable

    if message is not None and input:
        raise InputError("Give a message or --input, not both.")
    if history and message is None:
        raise InputError("--history goes with one message. In a data file, give each row a history of its own.")
    if out and (out.suffix.lower() not in (".jsonl", ".csv") or (input and out.resolve() == Path(input).resolve())):
        raise InputError(f"--out {out}: name a .jsonl or .csv file other than the input.")
    file = Output(out, "selections", force, private=True) if out else None
    if file and not show_prompt:
        file.check()
    selector = model.load(program, fallback)
    if message is None:
        examples = options.unlabelled(input, message_column)
        asked = [(row.message, row.get("history", []), f"{row.place}: ") for row in examples]
    else:
        asked = [(message, options.read_history(history), "")]
    if show_prompt:
        return _show_prompts(selector, asked, as_json)
    if trace:
        options.trace_to_mlflow(selector)
    kept = Path(".nlt", f"{answers_key(selector, asked)}.sqlite") if out else None
    with resumable(kept, tell, "messages") as journal:
        failures: list[str] = []
        rows = answers(selector, asked, threads, journal if out else None, failures)
        if uncertain_first:
            cuts = selector.thresholds
            rows = iter(sorted(rows, key=lambda row: min(abs(row["scores"][name] - cut) for name, cut in cuts.items())))
        if file and (finished := list(rows)):
            _write(file, finished)
            if spared := sum(row["source"] == "fallback" for row in finished):
                tell(f"The model was down, so the screen answered {spared}. The same command asks again for those.")
                journal.wanted = True
        for row in rows:
            row |= {"explained": _explained(selector, row)} if explain else {}
            show_json(row) if as_json or message is None else _show_selection(row)
        if failures:
            left_out = f"\nMessages left out: {len(failures)}." if message is None else ""
            raise ReplyError("\n".join(failures[:20]) + left_out)
    return None


def _write(file: Output, rows: list[dict[str, Any]]) -> None:
    if file.path.suffix.lower() == ".csv":
        for row in rows:
            likeliest = sorted(row["scores"].items(), key=lambda pair: -pair[1])[:3]
            row["likeliest"] = "; ".join(f"{name} {score:.2f}" for name, score in likeliest)
    file.write(rows_text(file.path, rows, ["message", "tools", "likeliest", "history"]))
    tell(f"Wrote {len(rows)} rows to {file.path}.")


def _show_prompts(selector: "nlt.Selector", asked: list[Any], as_json: bool) -> None:
    from nlt_dspy.conversation.conversation import chat_text

    for message, history, _ in asked:
        turns = selector.messages(message, history)
        show_json(turns) if as_json else show(chat_text(turns))


def _explained(selector: "nlt.Selector", row: dict[str, Any]) -> list[dict[str, Any]]:
    """The chosen tools, and the likeliest of the others."""
    from nlt_dspy.conversation.conversation import Conversation
    from nlt_dspy.screen.screen import screen_of

    program, scores = selector.program, row["scores"]
    words = program.scored.by_name(
        screen_of(program).telling_words(Conversation.of(row["message"], row.get("history")))
    )
    cuts = program.thresholds(with_lm=row["source"] in ("lm", "both"))
    others = [name for name in sorted(scores, key=lambda name: -scores[name]) if name not in row["tools"]]
    return [
        {"tool": name, "score": scores[name], "threshold": cuts[name], **words[name]}
        for name in [*row["tools"], *others[:_RUNNERS_UP]]
    ]


def _show_selection(row: dict[str, Any]) -> None:
    if row.get("thinking"):
        show(f"Thinking: {row['thinking']}")
    chosen = ", ".join(f"{name} ({row['scores'][name]:.2f})" for name in row["tools"])
    show(f"{chosen or 'No tool'}  [{row['source']}]")
    for name, reason in row.get("reasons", {}).items():
        show(f"  {name}: {reason}")
    for why in row.get("explained", ()):
        words = {side: [word.strip(_PUNCTUATION) for word in why[side]] for side in ("for", "against")}
        sides = [f"{side}: {', '.join(filter(None, bare))}" for side, bare in words.items() if any(bare)]
        show("; ".join([f"  {why['tool']}: score {why['score']:.2f}, threshold {why['threshold']:.2f}", *sides]))
