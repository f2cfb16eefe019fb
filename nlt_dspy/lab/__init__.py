"""Learning and measuring. Needs the `lab` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nlt_dspy.extras import require

if TYPE_CHECKING:
    from nlt_dspy.lab.api import compile, estimate, evaluate, teach
    from nlt_dspy.lab.data.reading import read_data
    from nlt_dspy.lab.measuring.run import Run
    from nlt_dspy.lab.optimizers.metric import metric

# Names load on first use, so that reading a file of messages works with the base install.
_HOMES = {
    "Run": "measuring.run",
    "compile": "api",
    "estimate": "api",
    "evaluate": "api",
    "metric": "optimizers.metric",
    "teach": "api",
    "read_data": "data.reading",
}

__all__ = ["Run", "compile", "estimate", "evaluate", "metric", "read_data", "teach"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nlt_dspy.lab' has no attribute {name!r}")
    require("lab")
    return getattr(import_module(f"nlt_dspy.lab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
