"""nlt report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nlt_dspy.cli.printing import show, tell
from nlt_dspy.errors import InputError
from nlt_dspy.extras import require

if TYPE_CHECKING:
    from nlt_dspy.lab.measuring.run import Run

_ROWS_SHOWN = 30


def report(
    runs: Annotated[list[Path], Argument(help="Folders that compile, eval or sweep wrote.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Write an HTML report. Given two runs, compare them and list the rows that changed.

    \b
    nlt report runs/before runs/after
    """
    require("lab")
    from nlt_dspy.files import write_text
    from nlt_dspy.lab.measuring.run import read_run
    from nlt_dspy.lab.report.page import rank, report_of
    from nlt_dspy.lab.sweep.folder import INDEX_FILE, SweepFolder

    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: the report is a page. End the name with .html")
    sweeps = {path: SweepFolder(path).read() for path in runs if (path / INDEX_FILE).exists()}
    for path, (_, trials) in sweeps.items():
        if not trials:
            raise InputError(f"{path}: no trial of this sweep has finished. Run it again.")
    if len(runs) == 1:
        index, found = sweeps.get(runs[0]) or (None, [read_run(runs[0])])
        page = report_of(found, index.name, index.notes, ranked=True) if index else report_of(found)
    else:  # Among other runs, a sweep stands for its winner.
        found = [(min(sweeps[p][1], key=rank) if p in sweeps else read_run(p)).but(name=str(p)) for p in runs]
        page = report_of(found)
    write_text(out, page)
    if len(runs) == 2:
        _show_changes(*found)
    tell(f"Report: {out}")


def _show_changes(before: "Run", after: "Run") -> None:
    from nlt_dspy.lab.measuring.metrics import difference_in_words, paired_difference
    from nlt_dspy.lab.report.page import changed_rows

    if (paired := paired_difference(after.table, before.table)) is None:
        return show("The runs have no message in common, so nothing can be paired.")
    changed = changed_rows(before, after)
    show(f"{after.name} against {before.name}: {difference_in_words(paired)}. Rows that changed: {len(changed)}.")
    for old, new in changed[:_ROWS_SHOWN]:
        fate = "fixed" if new.exact else "broke" if old.exact else "still wrong"
        was, now = ("failed" if own.error else ", ".join(own.tools) or "no tool" for own in (old, new))
        show(f"  {fate}: {new.message[:70]!r}: {was} -> {now}")
    return None
