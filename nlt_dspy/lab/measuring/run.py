"""A run: one table of outcomes, with what produced it. Saved as `run.json` in a run folder."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from nlt_dspy.errors import InputError
from nlt_dspy.files import read_json, write_text
from nlt_dspy.lab.fitting.demands import MEASURES, as_success, cases
from nlt_dspy.lab.measuring.bill import SimulatedBill
from nlt_dspy.lab.measuring.outcome import CONTESTED, HEADLINES, Outcome, Table, argument_figures, costs
from nlt_dspy.program.opening import check_kind, without_format
from nlt_dspy.program.program import FORMAT
from nlt_dspy.program.row import TEACHER, WRITTEN, Row
from nlt_dspy.program.task import Demand
from nlt_dspy.settings import Frozen

RUN_FILE = "run.json"
HELD_OUT = "Out of fold"  # The name of a run on training rows, each answered by a fit that left it out.
BARE_VERDICTS = "The model gave bare verdicts with no token probabilities, so its answers have no threshold to tune."


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def origin_notes(rows: Sequence[Row]) -> list[str]:
    origins = Counter(row.origin for row in rows)
    notes = {
        WRITTEN: "were written by a model. Such rows are easier than real messages, so expect lower figures in use.",
        TEACHER: "were labelled by a model, so the figures show agreement with that model.",
    }
    return [
        f"{origins[kind]} of the {len(rows)} rows behind these figures {notes[kind]}" for kind in notes if origins[kind]
    ]


class Run(Frozen):
    """`micro_f1`, `macro_f1`, `exact_match` and `per_tool` are the main figures; `metrics` has them all."""

    format: int = FORMAT
    name: str
    settings: dict[str, Any] = Field(default_factory=dict)
    thresholds: dict[str, float]
    outcomes: tuple[Outcome, ...] = Field(min_length=1, repr=False)
    others: tuple["Run", ...] = Field(default=(), repr=False)  # The same rows, answered in other ways.
    validation: float | None = None  # Micro F1 on rows that were neither trained on nor tested.
    curve: tuple[tuple[int, float], ...] = ()  # The screen's out-of-fold micro F1, by number of rows.
    demands: tuple[Demand, ...] = ()
    narrowing: dict[str, float] = Field(default_factory=dict)
    bill: SimulatedBill | None = None
    training_rows: dict[str, int] = Field(default_factory=dict)  # For each tool.
    undescribed: tuple[str, ...] = ()  # Tools with no description.
    suspects: tuple[Outcome, ...] = Field(default=(), repr=False)  # Training rows that look mislabelled.
    notes: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _known_tools(self) -> Self:
        named = {name for outcome in self.outcomes for name in (*outcome.expected, *outcome.tools, *outcome.scores)}
        if unknown := named.union(demand.tool for demand in self.demands if demand.tool) - self.thresholds.keys():
            raise ValueError(f"{min(unknown)!r} is not among its tools. Restore the file.")
        return self

    @cached_property
    def table(self) -> Table:
        return Table(self.outcomes, list(self.thresholds))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        table = self.table
        per_tool = {name: found | {"threshold": self.thresholds[name]} for name, found in table.per_tool().items()}
        bases = sorted({outcome.basis for outcome in self.outcomes if outcome.basis})
        return {
            **dict(zip(HEADLINES, table.headlines()[0].tolist(), strict=True)),
            "intervals": table.intervals(),
            "calibration_error": table.calibration_error(),
            "contested_calibration_error": table.calibration_error(CONTESTED),
            **costs(self.outcomes),
            **{f"narrowing_{name}": value for name, value in self.narrowing.items()},
            **{f"bill_{name}": value for name, value in self.bill or ()},
            **argument_figures(self.outcomes),
            **({"repeat_variance": float(np.var(self.repeats, ddof=1))} if len(self.repeats) > 1 else {}),
            "basis": ", ".join(bases) or None,
            "per_tool": per_tool,
            "demands": list(map(self._checked, self.demands)),
        }

    @property
    def missed_demands(self) -> list[str]:
        """A sentence for each demand that these rows miss."""
        return [
            f"Missed: {demand.subject}: {demand.setting}, but the {MEASURES[demand.key]} on these rows is "
            f"{found['observed']:.2f} ({found['cases']} cases)."
            for demand in self.demands
            if (found := self._checked(demand))["met"] is False
        ]

    @property
    def demand_notes(self) -> list[str]:
        unseen = [demand for demand in self.demands if self._checked(demand)["met"] is None]
        return self.missed_demands + [f"Not checked, as no row can show it: {d.subject}: {d.setting}." for d in unseen]

    def _checked(self, demand: Demand) -> dict[str, Any]:
        """`met` is None where no row can show it."""
        table = self.table
        columns = [table.names.index(demand.tool)] if demand.tool else slice(None)
        truth, chosen = (matrix[:, columns].sum(axis=1)[:, None] > 0 for matrix in (table.truth, table.chosen))
        counted, right = cases(demand, [demand.subject], truth, chosen)
        share = float(right[counted].mean()) if counted.any() else None
        observed = None if share is None else as_success(demand, share)
        met = None if share is None else share >= as_success(demand, demand.wanted) - 1e-9
        return demand.model_dump() | {"observed": observed, "cases": int(counted.sum()), "met": met}

    @cached_property
    def repeats(self) -> list[float]:
        """Each repeat's exact match."""
        repeat = np.array([outcome.repeat for outcome in self.outcomes])
        return [float(self.table.exact[repeat == number].mean()) for number in np.unique(repeat)]

    @property
    def micro_f1(self) -> float:
        return self.metrics["micro_f1"]

    @property
    def macro_f1(self) -> float:
        return self.metrics["macro_f1"]

    @property
    def exact_match(self) -> float:
        return self.metrics["exact_match"]

    @property
    def per_tool(self) -> dict[str, dict[str, Any]]:
        return self.metrics["per_tool"]

    @property
    def tokens(self) -> float:
        """Read and written, for one message."""
        return self.metrics["input_tokens"] + self.metrics["output_tokens"]

    def shown_figures(self, tool: str) -> dict[str, Any]:
        """With None for a figure that no row gives, such as the precision of a tool that was never called."""
        calls, support = self.per_tool[tool]["calls"], self.per_tool[tool]["support"]
        exists = {"precision": calls, "recall": support, "f1": calls + support}
        return self.per_tool[tool] | {name: None for name, count in exists.items() if not count}

    @cached_property
    def worst_first(self) -> list[str]:
        """The tools that some row needs or got."""
        seen = [name for name, figures in self.per_tool.items() if figures["support"] or figures["calls"]]
        return sorted(seen, key=lambda name: self.per_tool[name]["f1"])

    @property
    def wrong(self) -> list[Outcome]:
        """Rows that failed, or got the wrong tools or arguments."""
        return [row for row in self.outcomes if not row.exact or (row.arguments and not row.arguments.success)]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self.model_dump(mode="json", exclude_defaults=True)}

    def to_text(self) -> str:
        return json.dumps(self.to_json(), ensure_ascii=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write the run into a folder that `nlt report` reads."""
        write_text(Path(folder, RUN_FILE), self.to_text(), private=True)


def read_run(path: Path) -> Run:
    file = path / RUN_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"{path}: this is no run. Name a folder with a {RUN_FILE}, which compile and eval write.")
    check_kind(data := read_json(file) if file.suffix.lower() == ".json" else None, "outcomes", str(file))
    return Run.parse(without_format(data, str(file))[1], str(file))
