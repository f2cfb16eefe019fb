"""nlt review"""

import secrets
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nlt_dspy.cli import options
from nlt_dspy.cli.hints import compile_hint
from nlt_dspy.cli.output import show, tell
from nlt_dspy.cli.serve import listen
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require
from nlt_dspy.files import check_writable


def review(
    task: Annotated[Path, Argument(help="A task folder or file.")],
    program: Annotated[str | None, Option(help="A compiled program, to score the rows that are new to it.")] = None,
    data: Annotated[
        list[str] | None, Option(help="Labelled rows; may be repeated. By default the task's train.*")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="By default a free one.")] = 0,
    *,
    columns: options.ColumnNames,
) -> None:
    """Correct labels in a page, the likeliest mistakes first. Answers go to the task's corrections.jsonl.

    \b
    nlt review shop
    nlt review shop --program shop.json --data chats.jsonl
    """
    require("lab")
    import uvicorn

    from nlt_dspy.lab.data.corrections import FILE_NAME, Corrections
    from nlt_dspy.lab.data.reading import NoRowsError
    from nlt_dspy.lab.data.tables import data_beside
    from nlt_dspy.lab.progress import Progress
    from nlt_dspy.lab.review.ordering import review_order
    from nlt_dspy.lab.review.server import ReviewSession, review_app
    from nlt_dspy.program.opening import open_program, task_file
    from nlt_dspy.program.row import Row

    opened, compiled = open_program(task).task, open_program(program) if program else None
    check_writable(file := task_file(task).parent / FILE_NAME)
    train = data_beside(task, "train")
    if not (sources := data or ([str(train)] if train else [])):
        raise InputError(f"{task}: there are no labelled rows. Put some in train.csv beside the task, or give --data.")
    rows, answered = columns.rows(opened, sources, task), Corrections.beside(*sources, task)
    earlier: list[Row] = []
    if train and not _is_among(train, sources):
        try:
            earlier = columns.rows(opened, [train], task)
        except NoRowsError:
            train = None
        except InputError as error:
            tell(f"The task's own rows will not help to score these. {error}")
    with Progress(True) as progress:
        progress.stage("Scoring the rows")
        candidates, scored = review_order(opened, rows, answered, compiled, progress.share, earlier)
    if scored < len(rows):
        tell(f"Scored {scored:,} of the {len(rows):,} rows. After some answers, a new review draws another sample.")
    if not candidates:
        return show(f"There is nothing left to review: {file} has an answer for each row.")
    session, root = ReviewSession(opened, candidates, file), f"/{secrets.token_hex(16)}/"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen("127.0.0.1", port) as listening, suppress(KeyboardInterrupt):
        wrong = sum(candidate.reason == "wrong" for candidate in candidates)
        url = f"http://127.0.0.1:{listening.getsockname()[1]}{root}"
        print(f"Labels that are likely wrong: {wrong}. Open {url} and stop with Ctrl+C.", flush=True)
        uvicorn.Server(uvicorn.Config(review_app(session, root), log_config=None)).run([listening])
    done = session.progress()
    show(f"Answered {len(done['answered'])} and changed {done['changed']}, in {file}.")
    # New rows add to the old, and rows that are kept for measuring stay out.
    held_out = [path for split in ("dev", "test") if (path := data_beside(task, split))]
    added = [source for source in sources if not _is_among(source, [*held_out, *filter(None, [train])])]
    flags = [f"--data={source}" for source in filter(None, [train, *added])] if added else []
    flags += [f"--{key.replace('_', '-')}={value}" for key, value in asdict(columns).items() if value is not None]
    return show(f"Next: {compile_hint(task, *flags)}")


def _is_among(source: str | Path, others: Iterable[str | Path]) -> bool:
    return Path(source).resolve() in {Path(other).resolve() for other in others}
