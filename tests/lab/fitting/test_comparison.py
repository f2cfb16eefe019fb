import numpy as np

from nlt_dspy.lab.fitting.comparison import FALSE_WINS, beyond_chance


def share_with_a_winner(true_gain, trials=300):
    draws = np.random.default_rng(0).normal(size=(trials, 6, 40))
    draws[:, 0] += true_gain
    return np.mean([any(beyond_chance(gains, FALSE_WINS)) for gains in draws])


def test_of_six_useless_challengers_one_wins_about_once_in_ten():
    assert 0.05 < share_with_a_winner(0) < 0.15


def test_a_true_gain_mostly_wins():
    assert share_with_a_winner(0.5, trials=50) > 0.75


def test_a_challenger_that_changes_nothing_never_wins():
    assert beyond_chance(np.zeros((2, 5)), FALSE_WINS) == [False, False]
