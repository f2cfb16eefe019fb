"""What a run comes to: a verdict in a sentence, and the fixes that would remove the most errors."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nlt_dspy.lab.measuring.outcome import Outcome, difference_in_words, paired_difference, suspects
from nlt_dspy.lab.measuring.run import Run, first_few
from nlt_dspy.program.row import Row

_ENOUGH_ROWS = 10  # For a tool to be learned.
_NAMED = 5  # Tools in one item.
_PAIRS = 3  # Of confused tools. One row is no pattern.


def verdict(run: Run) -> str:
    """Beside the best answer that never looks at the message."""
    [(usual, count)] = Counter(frozenset(outcome.expected) for outcome in run.outcomes).most_common(1)
    return (
        f"It picks exactly the right tools for {run.exact_match:.1%} of {len(run.outcomes) // len(run.repeats)} rows. "
        f"Always choosing {' and '.join(sorted(usual)) or 'no tool'} would get {count / len(run.outcomes):.1%}."
    )


def rank(run: Run) -> tuple[float, float, float]:
    """Best first, by validation and never by test. Of equals, the one with the shorter prompt.

    A trial with fewer training rows is a point on a learning curve and no rival, so the most rows come first.
    """
    return -run.settings.get("train_rows", 0), -(run.validation or 0), run.settings.get("validation_tokens", 0)


def sweep_verdict(runs: Sequence[Run]) -> str:
    """The test rows had no part in choosing the winner, so they can tell whether its lead is real."""
    winner, *others = sorted(runs, key=rank)
    chosen = f"The validation rows chose “{winner.name}” as the winner."
    if others and rank(others[0])[0] != rank(winner)[0]:
        chosen = f"“{winner.name}” is the winner, as the only trial with that many training rows."
    if not others or not (paired := paired_difference(winner.table, others[0].table)):
        return chosen
    gap = paired["micro_f1"]["difference"]
    side = "ahead of" if gap > 0 else "behind" if gap < 0 else "level with"
    chance = "is more than chance" if paired["micro_f1"]["lead"] else "could be chance"
    return f"{chosen} On the test rows it is {side} “{others[0].name}”, which {chance}: {difference_in_words(paired)}."


class Fix(NamedTuple):
    title: str
    advice: str
    command: str
    errors: list[Outcome]  # The wrong rows of the run that it is about.
    training: Sequence[Outcome] = ()  # Training rows to look at too.


def fixes_for(run: Run) -> list[Fix]:
    """The one with the most errors first. A row may count for several."""
    wrong = list({row.key: row for row in run.outcomes if row.error is None and not row.exact}.values())
    task = _task_folder(run)
    return sorted([*_label_fixes(run, wrong, task), *_tool_fixes(run, wrong, task)], key=lambda fix: -len(fix.errors))


def _tool_fixes(run: Run, wrong: list[Outcome], task: str) -> Iterator[Fix]:
    by_tool, by_pair = defaultdict[str, list[Outcome]](list), defaultdict[tuple[str, str], list[Outcome]](list)
    for row in wrong:
        for name in (*row.missed, *row.extra):
            by_tool[name].append(row)
        for pair in {(min(a, b), max(a, b)) for a in row.missed for b in row.extra}:
            by_pair[pair].append(row)

    def about(names: Sequence[str]) -> tuple[str, list[Outcome]]:
        worst = sorted(names, key=lambda name: -len(by_tool.get(name, ())))
        return first_few(worst, _NAMED), [row for row in wrong if {*row.missed, *row.extra} & set(names)]

    again = f"nlt compile {task}"
    if by_tool:
        worst, rows = max(by_tool.items(), key=lambda item: len(item[1]))
        missed = sum(worst in row.missed for row in rows)
        advice = f"It was missed in {missed} and wrongly chosen in {len(rows) - missed}. Add training rows like these."
        yield Fix(f"The worst tool is {worst}", advice, again, rows)
    if false_calls := [row for row in wrong if not row.expected]:
        advice = "Add training rows like these with no tool, or set max_false_calls in the task, which costs recall."
        yield Fix("Messages that need no tool get one", advice, again, false_calls)
    for (first, second), rows in sorted(by_pair.items(), key=lambda item: -len(item[1]))[:_PAIRS]:
        advice = "Say in their descriptions how they differ, or add rows that tell them apart."
        if len(rows) > 1:
            yield Fix(f"{first} and {second} are confused", advice, again, rows)
    if run.undescribed:
        names, rows = about(run.undescribed)
        advice = "In the task file (task.yaml), give each a `description` that says when it is needed."
        yield Fix(f"No description: {names}", advice, again, rows)
    if scarce := [name for name, count in run.training_rows.items() if count < _ENOUGH_ROWS]:
        names, rows = about(scarce)
        command = f"nlt teach {task} --teacher MODEL --out written.csv"
        yield Fix(f"Under {_ENOUGH_ROWS} training rows: {names}", "Add some, or have them written.", command, rows)


def _label_fixes(run: Run, wrong: list[Outcome], task: str) -> Iterator[Fix]:
    def is_put_off(row: Outcome) -> bool:
        return not row.expected and not row.reviewed and bool(set(row.extra) & set(row.next_tools))

    in_run = {row.key for row in run.outcomes}
    rows = [*wrong, *(row for row in run.suspects if row.key not in in_run)]

    def to_review(title: str, advice: str, found: list[Outcome]) -> Fix:
        files = (f"--data {shlex.quote(file)}" for file in files_of(found))
        errors, training = ([row for row in found if (row.key in in_run) == side] for side in (True, False))
        return Fix(title, advice, " ".join([f"nlt review {task}", *files]), errors, training)

    if found := list(filter(is_put_off, rows)):
        advice = (
            "The logged agent first asked for a value, and called the tool one turn later. If the tool should be "
            "chosen at once, label these rows with it."
        )
        yield to_review("Clear requests are labelled “no tool”", advice, found)
    if found := suspects([row for row in rows if not is_put_off(row)]):
        advice = "The program is sure of another answer. Correct each label or confirm it, and it is not listed again."
        yield to_review("Labels that may be wrong", advice, found)


def files_of(rows: Sequence[Row | Outcome]) -> list[str]:
    """Rows that were given in Python have none."""
    sources = dict.fromkeys(re.sub(r", (sheet|line|row) .*", "", row.place) for row in rows)
    return [source for source in sources if Path(source).suffix]


def _task_folder(run: Run) -> str:
    """A program records no path, so this is the folder of its rows, where that holds a task."""
    folders = (Path(file).parent for file in files_of([*run.outcomes, *run.suspects]))
    return next((shlex.quote(str(folder)) for folder in folders if any(folder.glob("task.*"))), "TASK")
