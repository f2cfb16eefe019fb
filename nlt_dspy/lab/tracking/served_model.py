"""The code of a registered model. MLflow stores this file and runs it on load, so nothing is pickled."""

import os
from typing import Any

import dspy
import mlflow

import nlt_dspy


class SelectorModel(mlflow.pyfunc.PythonModel):
    _skip_type_hint_validation = True  # Or MLflow asks for annotations at every push and load.

    def load_context(self, context: Any) -> None:
        model, api_base = os.environ.get("NLT_MODEL"), os.environ.get("NLT_API_BASE")
        self.selector = nlt_dspy.load(context.artifacts["program"], model, api_base=api_base)

    # MLflow would enforce annotations here, and the input has several forms.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        with dspy.context(disable_history=True, trace=None):
            return [self._select(row) for row in _rows(model_input)]

    def _select(self, row: Any) -> dict[str, Any]:
        row = row if isinstance(row, dict) else {"message": row}
        history = _plain(row.get("history"))
        selection = self.selector(_plain(row.get("message")), history if isinstance(history, list) else None)
        return {"tools": selection.tools, "scores": selection.scores, "source": selection.source}


def _rows(given: Any) -> list[Any]:
    """A message, a row, a list of either, a table, or a mapping of columns."""
    if hasattr(given, "columns"):
        return _reshaped(given.to_dict("records")) if "message" in given else given.iloc[:, 0].tolist()
    if isinstance(given, dict) and isinstance(_plain(given.get("message")), list):
        return [dict(zip(given, row, strict=True)) for row in zip(*map(_plain, given.values()), strict=True)]
    return _plain(given) if isinstance(_plain(given), list) else [given]


def _reshaped(rows: list[Any]) -> list[Any]:
    """Given a signature with inputs, MLflow makes columns one row, and spreads one row over its history's turns."""
    if len(rows) == 1 and isinstance(_plain(rows[0]["message"]), list):
        return _rows(rows[0])
    turns = [row.get("history") for row in rows]
    if all(isinstance(turn, dict) and "role" in turn for turn in turns) and len({row["message"] for row in rows}) == 1:
        return [rows[0] | {"history": turns}]
    return rows


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


mlflow.models.set_model(SelectorModel())
