"""Checks for optional dependencies."""

import re
import shlex
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from nlt_dspy.errors import InputError

_DISTRIBUTIONS = {
    "lab": ("scikit-learn", "mlflow", "datasets", "openpyxl", "ruamel.yaml"),
    "local": ("torch", "transformers", "llguidance"),
    "serve": ("aiohttp", "fastapi", "uvicorn", "prometheus-client", "zstandard"),
    "mcp": ("mcp", "python-dotenv"),
    "convert": ("torch", "transformers", "onnx"),
    "finetune": ("torch", "transformers", "onnx"),
    "langchain": ("langchain",),
    "pydantic-ai": ("pydantic-ai-slim",),
    "ray": ("ray",),
    "openai": ("openai",),
    "litellm": ("litellm",),
}


def requirements(*extras: str | None) -> list[str]:
    """What these extras install. None stands for the base install."""
    from importlib.metadata import requires

    found = []
    for line in requires("nlt-dspy") or ():
        package, _, marker = line.partition(";")
        named = re.search(r"extra == ['\"](.+?)['\"]", marker)
        if (named[1] if named else None) in extras:
            found.append(package.strip())
    return list(dict.fromkeys(found))


def install_command(*extras: str) -> str:
    """It works in any folder. The pip of this environment finds nlt-dspy installed, and fetches only the extras."""
    if find_spec("pip") is None:  # As in an environment that uv made.
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements(*extras)])
    is_ours = Path(shutil.which("pip") or "").parent == Path(sys.executable).parent
    pip = "pip" if is_ours else f"{shlex.quote(sys.executable)} -m pip"
    return f'{pip} install "nlt-dspy[{",".join(extras)}]"'


def installed(extra: str) -> bool:
    try:
        require(extra)
    except InputError:
        return False
    return True


@cache
def require(extra: str, why: str = "") -> None:
    from importlib.metadata import PackageNotFoundError, distribution  # It is a quarter of `nlt --help`.

    # By distribution, because a folder called `datasets` imports as an empty package.
    for name in _DISTRIBUTIONS[extra]:
        try:
            distribution(name)
        except PackageNotFoundError:
            needs = f"This needs the {extra!r} extra ({name} is missing). Run: {install_command(extra)}"
            raise InputError(f"{why} {needs}".lstrip()) from None
