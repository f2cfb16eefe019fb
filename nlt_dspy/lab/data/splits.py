"""Splitting rows by seed: stratified over several labels, with duplicates and groups kept together."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nlt_dspy.program.row import LOGGED, Row

AnyRow = TypeVar("AnyRow", bound=Row)
_FEWEST_OWN = 10  # With fewer rows of the user's, the test takes a model's too.
_FEW_ROWS = 30  # A smaller test says little.
_COMMON_OPENER = 5  # A first message of this many conversations is a greeting, and does not tie them together.
_ROUNDING = 10  # A split may fall short by this many rows, so that a small file keeps them for training.
_NO_TOOL = ""  # The label by which rows that need no tool are stratified.


@dataclass(frozen=True)
class Splits:
    """Optimizers may learn from `teach`, and never from `held`."""

    teach: list[Row]
    held: list[Row]

    @classmethod
    def of(cls, rows: Sequence[Row], demos: int, held_out: int, seed: int) -> Self:
        # A rare tool's row is worth most as a demo, so demos come before the split, unless each would take its group.
        shown = [] if any(row.group for row in rows) else covering(rows, min(demos, len(rows) // 2), seed)
        held, teach = split(apart_from(rows, shown), min(held_out, 2 * len(rows) // 3), seed)
        return cls([*shown, *sample(teach, len(teach), seed)], sample(held, len(held), seed))

    def unseen(self, used: Sequence[Row]) -> list[Row]:
        """All the rows that may judge or calibrate a prompt which learned from `used`, those of `held` first."""
        return apart_from([*self.held, *self.teach[::-1]], used)


def hold_out_test(rows: Sequence[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Training rows and a fifth for the test, at most 300. Where the user has enough of their own, it is of those."""
    by_user = [row for row in rows if not row.by_model]
    if _FEWEST_OWN <= len(by_user) < len(rows):
        # Rows from a model carry the training, so more of the user's can be spared.
        test = split(by_user, min(300, max(round(len(by_user) / 5), min(_FEW_ROWS, (len(by_user) + 1) // 2))), seed)[0]
        return apart_from(rows, test), test
    if clusters(rows).max() < 4:
        return list(rows), []
    test, train = split(rows, min(300, round(len(rows) / 5)), seed)
    return (train, test) if len(train) >= len(test) else (list(rows), [])


def label_matrix(rows: Sequence[Row], names: Sequence[str]) -> np.ndarray:
    column, truth = {name: index for index, name in enumerate(names)}, np.zeros((len(rows), len(names)), bool)
    for index, row in enumerate(rows):
        truth[index, [column[name] for name in row.tools]] = True
    return truth


def unknown_matrix(rows: Sequence[Row], names: Sequence[str]) -> np.ndarray:
    """Marks each tool that a row's request did not offer. Nothing is fitted or measured on those cells."""
    column, unknown = {name: index for index, name in enumerate(names)}, np.zeros((len(rows), len(names)), bool)
    for index, row in enumerate(rows):
        unknown[index, [column[name] for name in row.unknown_among(names)]] = True
    return unknown


def clusters(rows: Sequence[Row]) -> np.ndarray:
    """A number for each row, shared by rows that a common message or group links."""
    first: dict[tuple[str, str], int] = {}
    # Many conversations open with "hi", and are no more alike for that.
    sizes, openers = Counter(row.group for row in rows), [row for row in rows if not row.history]
    logged = {(r.key, r.group) for r in openers if (r.group or "").startswith(LOGGED) and sizes[r.group] > 1}
    common = {key for key, count in Counter(key for key, _ in logged).items() if count >= _COMMON_OPENER}
    links = [
        (index, first.setdefault(tie, index))
        for index, row in enumerate(rows)
        for tie in (("message", row.key), *([("group", row.split_group)] if row.split_group else []))
        if tie[1] not in common or not row.group
    ]
    ends = np.array(links, int).reshape(-1, 2).T
    return connected_components(coo_array((np.ones(len(links)), ends), (len(rows), len(rows))), directed=False)[1]


def assign(rows: Sequence[Row], shares: Sequence[float], seed: int) -> np.ndarray:
    """Each row's part. Rarest labels are placed first, each in the part that lacks them most."""
    members = defaultdict(list)
    for index, cluster in enumerate(clusters(rows)):
        members[cluster].append(index)
    labels = [row.tools or (_NO_TOOL,) for row in rows]
    totals = Counter(label for found in labels for label in found)
    wanted = {label: [share * total for share in shares] for label, total in totals.items()}
    room, parts = [share * len(rows) for share in shares], np.zeros(len(rows), int)
    rng, blocks = random.Random(seed), list(members.values())
    rng.shuffle(blocks)
    rarest = [min((totals[label], label) for index in block for label in labels[index]) for block in blocks]
    for (_, label), block in sorted(zip(rarest, blocks, strict=True), key=lambda pair: (-len(pair[1]), pair[0])):
        part = max(range(len(shares)), key=lambda p: (wanted[label][p], room[p], rng.random()))
        parts[block] = part
        room[part] -= len(block)
        for index in block:
            for name in labels[index]:
                wanted[name][part] -= 1
    return parts


def folds(rows: Sequence[Row], count: int, seed: int) -> np.ndarray:
    return assign(rows, [1 / count] * count, seed)


def split(rows: Sequence[Row], size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """About `size` rows, and the rest."""
    if not 0 < size < len(rows):
        return (list(rows), []) if size > 0 else ([], list(rows))
    parts = assign(rows, [size / len(rows), 1 - size / len(rows)], seed)
    # Each label's share is rounded, which leaves the first part nearly empty where most labels are rare.
    if (missing := size - np.sum(parts == 0)) > max(size / 2, _ROUNDING):
        cluster = clusters(rows)
        sizes, free = np.bincount(cluster), np.random.default_rng(seed).permutation(np.unique(cluster[parts == 1]))
        parts[np.isin(cluster, free[np.cumsum(sizes[free]) <= missing])] = 0
    first, second = ([row for row, part in zip(rows, parts, strict=True) if part == side] for side in (0, 1))
    return first, second


def sample(rows: Sequence[Row], size: int, seed: int) -> list[Row]:
    """At most `size` rows, stratified, in random order so that any first few are a fair sample too."""
    chosen, rest = split(rows, size, seed)
    for part in (chosen, rest):
        random.Random(seed).shuffle(part)
    return (chosen + rest)[: max(size, 0)]


def apart_from(rows: Sequence[AnyRow], others: Sequence[Row]) -> list[AnyRow]:
    """The rows that share no message and no group with the others."""
    keys, groups = {row.key for row in others}, {row.split_group for row in others} - {None}
    return [row for row in rows if row.key not in keys and row.split_group not in groups]


def covering(rows: Sequence[Row], size: int, seed: int) -> list[Row]:
    """Rows that show every tool, and no tool, as evenly as `size` allows."""
    pool = list({row.key: row for row in rows}.values())
    random.Random(seed).shuffle(pool)
    # Rows with calls can be shown in every style, and long ones would be paid for on every request.
    pool = sorted(
        pool, key=lambda row: (len(row.message) > 300 or len(row.history) > 6, bool(row.tools) and row.calls is None)
    )[:2000]
    shown, chosen = Counter[str](), list[Row]()

    def gain(row: Row) -> float:
        if not row.tools:
            return 1.5 / (1 + shown[_NO_TOOL]) ** 2
        least = sorted(shown[name] for name in row.tools)
        return 1 / (1 + least[0]) ** 2 + (0.1 if least[1:2] == [0] else 0)

    while pool and len(chosen) < size:
        chosen.append(pool.pop(max(range(len(pool)), key=lambda index: gain(pool[index]))))
        shown.update(chosen[-1].tools or (_NO_TOOL,))
    random.Random(seed).shuffle(chosen)
    return chosen
