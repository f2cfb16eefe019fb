"""A sweep's folder: a subfolder for each trial, and an index of those that the sweep last asked for."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from nlt_dspy.errors import InputError
from nlt_dspy.files import read_json, write_text
from nlt_dspy.lab.measuring.run import RUN_FILE, Run, read_run
from nlt_dspy.lab.sweep.trial import Finished
from nlt_dspy.program.opening import PROGRAM_FILE, open_program, without_format
from nlt_dspy.program.program import FORMAT
from nlt_dspy.settings import Frozen

INDEX_FILE, ERROR_FILE = "sweep.json", "error.txt"


class Listed(Frozen):
    key: str = Field(pattern="^[0-9a-f]+$")
    name: str
    settings: dict[str, Any]  # Labels, which are no part of the hash.


class Index(Frozen):
    format: int = FORMAT
    name: str
    trials: tuple[Listed, ...]
    notes: tuple[str, ...] = ()


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def trial(self, key: str) -> Path:
        return self.path / "trials" / key

    def finished(self, listed: Listed) -> Run | None:
        """None for a trial that has not run, failed, or whose files are damaged."""
        try:
            run = read_run(self.trial(listed.key))
            open_program(self.trial(listed.key) / PROGRAM_FILE)
        except InputError:
            return None
        return run.but(name=listed.name, settings=run.settings | listed.settings)

    def record(self, listed: Listed, finished: Finished) -> None:
        folder = self.trial(listed.key)
        if finished.run is None:
            write_text(folder / ERROR_FILE, f"{finished.error}\n")
            return
        write_text(folder / PROGRAM_FILE, finished.program)
        # Last, since it marks the trial as finished.
        write_text(folder / RUN_FILE, json.dumps(finished.run | {"name": listed.name}, ensure_ascii=False) + "\n")
        (folder / ERROR_FILE).unlink(missing_ok=True)

    def write_index(self, index: Index) -> None:
        write_text(self.path / INDEX_FILE, index.model_dump_json(indent=1) + "\n")

    def read(self) -> tuple[Index, list[Run]]:
        data, where = read_json(self.path / INDEX_FILE), str(self.path / INDEX_FILE)
        index = Index.parse(without_format(data, where)[1], where)
        return index, list(filter(None, map(self.finished, index.trials)))
