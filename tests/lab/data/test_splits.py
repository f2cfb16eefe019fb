from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nlt_dspy.lab.data.splits import covering, folds, hold_out_test, sample, split
from nlt_dspy.program.row import Row

ROWS = st.lists(
    st.builds(
        Row,
        message=st.sampled_from([f"{word} {number}" for word in ("hi", "HI ", "bye") for number in range(8)]),
        tools=st.lists(st.sampled_from("ABC"), unique=True),
        group=st.sampled_from([None, None, "x", "y"]),
    ),
    min_size=2,
)


def labelled(**counts):
    return [
        Row(message=f"{tools} {n}", tools=list(tools.strip("_")))
        for tools, count in counts.items()
        for n in range(count)
    ]


@given(ROWS, st.integers(0, 5))
def test_duplicates_and_groups_never_straddle_a_split(rows, seed):
    first, second = split(rows, len(rows) // 2, seed)
    assert len(first) + len(second) == len(rows)
    assert not {row.key for row in first} & {row.key for row in second}
    assert not ({row.group for row in first} & {row.group for row in second}) - {None}


def test_each_fold_gets_its_share_of_every_label():
    rows = labelled(A=100, AB=5, C=5, _=20)
    parts = folds(rows, 5, 0)
    for part in range(5):
        counts = Counter(tool for row, own in zip(rows, parts, strict=True) if own == part for tool in row.tools or "_")
        assert counts == {"A": 21, "B": 1, "C": 1, "_": 4}


def test_the_seed_decides_the_split():
    rows = labelled(A=20, B=20)
    assert split(rows, 10, 1) == split(rows, 10, 1) != split(rows, 10, 2)


def test_many_tools_with_few_rows_each_still_give_a_whole_test():
    rows = [Row(message=f"{tool} {number}", tools=[f"T{tool}"]) for tool in range(500) for number in range(2)]
    train, test = hold_out_test(rows, 0)
    assert (len(train), len(test)) == (800, 200)


@pytest.mark.parametrize("size", [8, 24])
def test_a_sample_smaller_than_the_catalog_is_not_the_top_of_the_file(size):
    rows = [Row(message=f"{tool} {number}", tools=[f"T{tool}"]) for tool in range(77) for number in range(30)]
    chosen = sample(rows, size, 0)
    assert len(chosen) == size and len({row.tools for row in chosen}) > size / 2


def test_demos_reach_a_rare_tool_and_no_tool():
    chosen = covering(labelled(A=300, B=1, C=3, _=1), 4, 0)
    assert sorted(row.tools for row in chosen) == [(), ("A",), ("B",), ("C",)]
