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
        history = _plain(row.get("history"))
        selection = self.selector(_plain(row.get("message")), history if isinstance(history, list) else None)
        return {"tools": selection.tools, "scores": selection.scores, "source": selection.source}


def _rows(given: Any) -> list[Any]:
    """MLflow makes a table of any input. A mapping of columns may come as one row that holds lists."""
    if given.columns.empty:
        raise ValueError("Give a list of messages, or rows with a `message` and perhaps a `history`.")
    rows = (given if "message" in given else given.rename(columns={given.columns[0]: "message"})).to_dict("records")
    if rows and all(isinstance(row.get("history"), dict) for row in rows):  # One row, spread over its history's turns.
        return [rows[0] | {"history": [row["history"] for row in rows]}]
    if len(rows) == 1 and isinstance(_plain(rows[0]["message"]), list):
        return [dict(zip(rows[0], row, strict=True)) for row in zip(*map(_plain, rows[0].values()), strict=True)]
    return rows


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


mlflow.models.set_model(SelectorModel())
