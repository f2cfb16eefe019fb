from itertools import compress

import numpy as np
import pytest

import nlt_dspy as nlt
from nlt_dspy.lab.compiling.calibrate import fit_bound
from nlt_dspy.lab.data.scores import DecisionTable, micro_f1
from nlt_dspy.lab.fitting.calibration import calibrate
from nlt_dspy.lab.fitting.demands import demand_notes, lower_bound, promise
from nlt_dspy.program.decision import Decider, features, sigmoid
from nlt_dspy.program.row import Row


def task_of(*demands):
    return nlt.Selector([{"name": f"t{index}", **own} for index, own in enumerate(demands)]).program.task


def drawn(count, rates, leans, seed, gap=4):
    random = np.random.default_rng(seed)
    truth = random.random((count, len(rates))) < rates
    scores = sigmoid(random.normal(gap * (truth - 0.5) + leans))
    rows = [Row(message=str(n), tools=[f"t{i}" for i in np.flatnonzero(own)]) for n, own in enumerate(truth)]
    return rows, features("lm", scores, None, "probabilities"), truth


def fitted_and_tested(task, count, rates, leans, gap=4):
    fit = calibrate(task, *drawn(count, rates, leans, 0, gap)[:2], 0)
    decider, (_, fresh, truth) = Decider(task, fit.calibration), drawn(4000, rates, leans, 1, gap)
    return fit, decider.choose(decider.calibrate(fresh)), truth


def test_calibration_undoes_each_tools_own_lean():
    _, chosen, truth = fitted_and_tested(task_of({}, {}, {}), 200, [0.3] * 3, [4, 0, -4])
    assert micro_f1(chosen, truth) > 0.94


def test_a_rare_tool_borrows_from_the_others():
    fit, chosen, truth = fitted_and_tested(task_of({}, {}, {}), 100, [0.3, 0.3, 0.01], [3, 3, 3])
    assert fit.calibration.tools["t2"].weights == pytest.approx(fit.calibration.pooled.weights, abs=0.2)
    assert chosen[truth[:, 2], 2].mean() > 0.8


def test_demands_hold_on_new_rows():
    task = task_of({"min_recall": 0.95}, {"min_precision": 0.9}, {}, {"threshold": 0.999})
    _, chosen, truth = fitted_and_tested(task, 1500, [0.3] * 4, [0] * 4, gap=2)
    recall, precision = ((chosen & truth).sum(axis=0) / np.maximum(own.sum(axis=0), 1) for own in (truth, chosen))
    assert recall[0] >= 0.95 > recall[2]
    assert precision[1] >= 0.9 > precision[2]
    assert recall[3] < 0.02


def table_of(chosen, truth, **row):
    names = [f"t{index}" for index in range(truth.shape[1])]
    rows = [Row(**{"message": str(n), "tools": list(compress(names, t))} | row) for n, t in enumerate(truth)]
    return DecisionTable(rows, names, chosen * 1.0, chosen, chosen)


def test_a_promise_says_how_many_more_rows_it_takes():
    task, right = task_of({"min_recall": 0.95}), np.ones((59, 1), bool)
    demand, ten = task.demands[0], right[:10]
    told = promise(demand, table_of(ten, ten))
    assert told.bound == pytest.approx(0.05**0.1)
    assert told.more_rows == 49  # 0.95 ** 59 is the first power under 0.05.
    assert "49 more labelled rows" in demand_notes(task, table_of(ten, ten))[0]
    assert promise(demand, table_of(right, right)).more_rows == 0
    assert promise(demand, table_of(np.arange(10)[:, None] < 8, ten)).more_rows is None
    assert lower_bound(0, 5) == 0


@pytest.mark.parametrize("tie", [{"message": "the same"}, {"group": "one chat"}])
def test_duplicates_and_groups_count_once_in_a_bound(tie):
    right = np.ones((100, 1), bool)
    told = promise(task_of({"min_recall": 0.95}).demands[0], table_of(right, right, **tie))
    assert (told.bound, told.more_rows) == (pytest.approx(0.05), 58)


def test_max_false_calls_holds_on_new_rows():
    free, demanding = task_of({}, {}, {}), task_of({}, {}, {}).but(max_false_calls=0.05)
    rates = []
    for task in (free, demanding):
        _, chosen, truth = fitted_and_tested(task, 800, [0.2] * 3, [0] * 3, gap=2)
        rates.append(chosen[~truth.any(axis=1)].any(axis=1).mean())
    assert rates[0] > 0.15 and 0.01 < rates[1] <= 0.05


def test_rows_of_one_class_fit_nothing():
    assert calibrate(task_of({}), *drawn(20, [0.0], [0], 0)[:2], 0) is None


def test_the_screen_answers_only_down_to_where_it_costs_accuracy_or_a_demanded_recall():
    sureness, truth = np.linspace(0.5, 0.999, 1000), np.ones((1000, 2), bool)
    truth[:, 1] = np.arange(1000) % 100 == 0
    by_screen = truth & (sureness > 0.7)[:, None]
    assert fit_bound(task_of({}, {}), sureness, by_screen, table_of(truth, truth)) == pytest.approx(0.7, abs=0.011)
    by_screen[800, 1] = False
    assert fit_bound(task_of({}, {}), sureness, by_screen, table_of(truth, truth)) < 0.72
    assert fit_bound(task_of({}, {"min_recall": 0.9}), sureness, by_screen, table_of(truth, truth)) == pytest.approx(
        0.9, abs=0.011
    )
