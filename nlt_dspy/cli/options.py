"""The flags that several commands share, and the reading of what they name."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import nlt_dspy as nlt
from nlt_dspy import limits
from nlt_dspy.cli.output import tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import decode, read_json

if TYPE_CHECKING:
    from nlt_dspy.program.row import Row
    from nlt_dspy.program.task import Task

Source = Annotated[str, Argument(help="A compiled program, a task folder or file, or models:/NAME@ALIAS.")]
ModelName = Annotated[
    str | None,
    Option(help="A DSPy model name, local, or local/<hub id or folder>. With none, the screen works alone."),
]
AnswerModel = Annotated[
    str | None, Option(help="A second model for answers, and for arguments if --model writes none.")
]
ApiBase = Annotated[str | None, Option(help="The model's server, such as http://127.0.0.1:8000/v1.")]
Temperature = Annotated[float | None, Option(help="The model's temperature. By default 0, where the model allows it.")]
Effort = Annotated[str | None, Option(help="For a reasoning model: none, minimal, low, medium, high, xhigh or max.")]
MaxSteps = Annotated[int, Option(min=1, help="Above 1, the agent selects again after seeing results.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
History = Annotated[
    Path | None, Option(help="A JSON file of the turns before the message, or the output of nlt ask --json.")
]
MessageColumn = Annotated[str | None, Option(help="The column that holds messages, if it has an unusual name.")]
LabelColumn = Annotated[str | None, Option(help="The column that holds labels, if it has an unusual name.")]
NoneLabel = Annotated[str | None, Option(help="The label that means no tool, such as other or out_of_scope.")]
Threads = Annotated[
    int | None, Option(min=1, help="Calls at once. By default 8. A local/ model works on them in one batch.")
]
Track = Annotated[bool, Option(help="Record the run in MLflow.")]
RunFolder = Annotated[Path | None, Option("--run", help="Where the report goes. By default a new folder under runs/.")]
Force = Annotated[bool, Option("--force", help="Replace a file that this command did not write, or that has changed.")]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate calls, tokens and cost, and call no model.")]
Fallback = Annotated[bool, Option("--fallback", help="Let the screen answer when the model is down.")]
Trace = Annotated[bool, Option("--trace", help="Send traces, which hold the messages' text, to MLflow.")]


@dataclass
class ModelSettings:
    temperature: Temperature = None
    reply_tokens: Annotated[int | None, Option(help="The most tokens in one reply, with its reasoning.")] = None
    reasoning_effort: Effort = None
    deadline: Annotated[float | None, Option(help="The most seconds for one selection, with its retries.")] = None

    def __post_init__(self) -> None:
        self.reasoning_effort = self.reasoning_effort and self.reasoning_effort.lower()


@dataclass(kw_only=True)
class Model:
    model: ModelName = None
    api_base: ApiBase = None
    settings: ModelSettings

    def load(self, program: str, fallback: bool = False) -> "nlt.Selector":
        return nlt.load(program, self.model, api_base=self.api_base, fallback=fallback, **asdict(self.settings))


@dataclass
class Caps:
    max_calls: Annotated[int | None, Option(help="Cap on model calls, with retries and the teacher's.")] = None
    max_tokens: Annotated[int | None, Option(help="Cap on tokens read and written.")] = None
    max_cost: Annotated[float | None, Option(help="Cap in US dollars.")] = None
    max_time: Annotated[float | None, Option(help="Cap in seconds.")] = None


@dataclass
class ColumnNames:
    message_column: MessageColumn = None
    label_column: LabelColumn = None
    none_label: NoneLabel = None

    def read(self, source: str | Path) -> list[Any]:
        from nlt_dspy.lab.data.reading import read_data, summary

        examples = read_data(source, **asdict(self))
        tell(summary(examples, str(source)))
        return examples

    def rows(self, task: "Task", sources: Sequence[str | Path], program: str | Path) -> list["Row"]:
        """With the corrections that lie beside the sources or the program. Those of desk.json may be in desk/."""
        from nlt_dspy.lab.data.corrections import Corrections
        from nlt_dspy.lab.data.labels import rows_for

        corrections = Corrections.beside(*sources, str(program).removesuffix(".json"), program)
        rows = rows_for(task, [example for source in sources for example in self.read(source)], corrections)
        if corrections:
            tell(corrections.summary)
        return rows


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of flags. Here a parameter whose type is a dataclass stands for one flag a field."""

    def flags(target: Any) -> Iterator[inspect.Parameter]:
        for parameter in inspect.signature(target).parameters.values():
            yield from (
                flags(parameter.annotation)
                if is_dataclass(parameter.annotation)
                else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
            )

    def call(target: Any, values: dict[str, Any]) -> Any:
        types = {name: parameter.annotation for name, parameter in inspect.signature(target).parameters.items()}
        groups = {name: call(group, values) for name, group in types.items() if is_dataclass(group)}
        return target(**{name: (values | groups)[name] for name in types})

    flat: Any = wraps(command)(lambda **values: call(command, values))
    flat.__signature__ = inspect.Signature(list(flags(command)))
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags(command)}
    return flat


def unlabelled(source: str | None, column: str | None) -> list[Any]:
    """From stdin where `source` is None or "-"."""
    from nlt_dspy.lab.data import tables
    from nlt_dspy.lab.data.columns import Columns
    from nlt_dspy.lab.data.reading import examples_from, summary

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
    tell(summary(examples, str(source), labelled=False))
    return examples


def read_history(path: Path | None) -> list[dict[str, Any]]:
    from nlt_dspy.conversation.turns import read_turns, write_turns

    turns = read_json(path) if path else None
    try:
        return write_turns(read_turns(turns))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def trace_to_mlflow(selector: "nlt.Selector") -> None:
    require("lab")
    from nlt_dspy.lab.tracking.tracker import start_tracing

    start_tracing(selector.task.name)


def limit_numpy_threads() -> None:
    """The screen's matrices are small, and NumPy's idle threads would spin on the cores that the embedder needs."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
