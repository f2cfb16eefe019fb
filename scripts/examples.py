"""Runs the shell sessions of the README and the docs. `python -m scripts.examples` refreshes what they print.

Each page has a folder of its own, and its blocks run in order:

- In a `console` block, a line that begins with `$ ` is a command, and the lines under it are what it prints. A line
  of `...` stands for any lines that are left out.
- A block that is marked `title="PATH"` is saved as that file.
- `sh` blocks are not run, since they need a key, a browser or a cluster.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import httpx

from nlt_dspy.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SESSIONS = [page for page in PAGES if "```console" in page.read_text("utf-8")]
ELLIPSIS = "..."

# The 8-bit encoder computes differently with AVX2 and with AVX-512, and a few test rows may then change sides.
_MOST_APART = 0.15  # Two of the 17 test rows that a tool of the sample has.
_MEAN_APART = 0.05  # Over all the figures of one command.
_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.S | re.M)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.M)
_FIGURE = re.compile(r"(\d+(?:[,.]\d+)*(?:e-\d+)?)(%?)")
_VOLATILE = re.compile(
    r"""
      \d+(?=\ s\.$)             # The seconds that a compile took
    | (?<=\ \ )\d+$             # The milliseconds at the end of a table's row
    | ─+                        # A table's rule, whose width follows those
    | ;\ (?:for|against):\ .*   # The words of --explain, whose weights lie close together
    """,
    re.X,
)


class Step(NamedTuple):
    command: str
    shown: list[str]
    printed: list[str]
    span: tuple[int, int]  # Where `shown` stands in the page.


def run(page: Path) -> Iterator[Step]:
    """In the working folder, which stands for a clone."""
    shutil.copytree(ROOT / "datasets", "datasets")
    with ExitStack() as servers:
        address = ""
        for block in _BLOCK.finditer(text := page.read_text("utf-8")):
            language, title, content = block.groups()
            if title:
                Path(title).write_text(content, "utf-8")
            for found in _COMMAND.finditer(text, *block.span(3)) if language == "console" else ():
                words, printed = shlex.split(found[1], comments=True), ""
                if words[:2] == ["nlt", "serve"]:
                    address = servers.enter_context(started(*words[1:], "--port", "0"))
                else:
                    printed = _curl(address, *words[1:]) if words[0] == "curl" else _nlt(words)
                yield Step(found[1], found[2].splitlines(), printed.strip("\n").splitlines(), found.span(2))


def _nlt(words: list[str]) -> str:
    assert words[0] == "nlt", f"A console block runs only nlt and curl, not {words[0]}."
    with redirect_stdout(io.StringIO()) as screen, redirect_stderr(screen):
        try:
            main(words[1:])
        except SystemExit as stop:
            assert not stop.code, f"{shlex.join(words)} failed:\n{screen.getvalue()}"
    return screen.getvalue()


def _curl(address: str, url: str, flag: str, body: str) -> str:
    assert flag == "-d"
    headers = {"Content-Type": "application/x-www-form-urlencoded"}  # As curl sends it.
    route = url.removeprefix("localhost:8000")
    return httpx.post(address + route, content=body, headers=headers, timeout=300, trust_env=False).text


@contextmanager
def started(*arguments: str) -> Iterator[str]:
    """A command that serves until it is stopped. Gives the address that it prints."""
    command = [sys.executable, "-c", "from nlt_dspy.cli.main import main; main()", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            process.kill()


def _wording(line: str) -> str:
    return " ".join(_FIGURE.sub("#", _VOLATILE.sub("", line.rstrip())).split())


def _figures(line: str) -> list[float]:
    found = _FIGURE.findall(_VOLATILE.sub("", line.rstrip()))
    return [float(digits.replace(",", "")) / (100 if percent else 1) for digits, percent in found]


def faults(step: Step) -> list[str]:
    """Lines are matched by their wording, since a table's order follows its figures."""
    shown = {_wording(line): line for line in step.shown if _wording(line) and line != ELLIPSIS}
    printed = {_wording(line): line for line in step.printed if _wording(line)}
    found = [f"It does not print: {line}" for wording, line in shown.items() if wording not in printed]
    if ELLIPSIS not in step.shown:
        found += [f"It also prints: {line}" for wording, line in printed.items() if wording not in shown]
    gaps = [
        abs(then - now) / max(1, then)
        for wording in shown.keys() & printed.keys()
        for then, now in zip(_figures(shown[wording]), _figures(printed[wording]), strict=True)
    ]
    if gaps and (max(gaps) > _MOST_APART or mean(gaps) > _MEAN_APART):
        found.append("Its figures have moved.")
    return found


def refreshed(step: Step) -> list[str]:
    """The same excerpts, as they are printed now. One whose wording has changed is left for a person to mend."""
    places, lines = {_wording(line): place for place, line in enumerate(step.printed)}, []
    for is_gap, group in groupby(step.shown, lambda line: line == ELLIPSIS):
        excerpt = list(group)
        found = [] if is_gap else [places.get(_wording(line)) for line in excerpt if _wording(line)]
        lines += step.printed[min(found) : max(found) + 1] if found and None not in found else excerpt
    return [line.rstrip() for line in lines]


def refresh(page: Path) -> bool:
    """Whether the page now holds what its commands print."""
    text, is_current = page.read_text("utf-8"), True
    for step in reversed(list(run(page))):
        step = step._replace(shown=refreshed(step))
        text = text[: step.span[0]] + "".join(f"{line}\n" for line in step.shown) + text[step.span[1] :]
        if found := faults(step):
            is_current = False
            print(f"{page.name}: $ {step.command}", *found, "It prints:", *step.printed, "", sep="\n")
    page.write_text(text, "utf-8")
    return is_current


@contextmanager
def own_folder() -> Iterator[None]:
    """With an MLflow store of its own."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(folder, 'mlflow.db')}"
        yield


if __name__ == "__main__":
    stale = []
    for page in [Path(name).resolve() for name in sys.argv[1:]] or SESSIONS:
        with own_folder():
            if not refresh(page):
                stale.append(page.name)
    sys.exit(f"Mend by hand: {', '.join(stale)}" if stale else 0)
