"""The data files that lie beside a task."""

from pathlib import Path

from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.rasa import is_rasa
from nlt_dspy.lab.data.tables import SUFFIXES
from nlt_dspy.program.opening import task_file


def data_beside(task: str | Path, split: str) -> Path | None:
    """The task folder's `train.*`, `dev.*` or `test.*`."""
    folder = task_file(Path(task)).parent
    files = list(folder.iterdir()) if folder.is_dir() else []
    found = sorted(path for path in files if path.stem.lower() == split and path.suffix.lower() in SUFFIXES)
    found = found or sorted(path for path in files if path.stem.lower() == split and is_rasa(path))
    if len(found) > 1:
        raise InputError(f"{folder}: both {found[0].name} and {found[1].name} are there. Keep one, or name the file.")
    return found[0] if found else None
