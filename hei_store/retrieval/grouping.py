"""The best chunk of each document."""

from collections.abc import Callable

import numpy as np

from hei_store.core.arrays import Array, bitmap_of, pack
from hei_store.core.snapshot import Allowed
from hei_store.indexing.columns import ABSENT
from hei_store.indexing.reader import Found

Ranker = Callable[[int, Allowed], list[Found]]


def group_of(found: Found, groups: Array) -> int:
    """A row without the key is a group of its own."""
    group = int(groups[found.slot])
    return -1 - found.slot if group == ABSENT else group


def best_of_each(rank: Ranker, groups: Array, k: int, allowed: Allowed) -> list[Found]:
    """The best row of each of the `k` best groups.

    Each round leaves out the groups already found, so one huge document cannot crowd out the rest.
    """
    best: dict[int, Found] = {}
    while True:
        depth = 2 * (k - len(best)) + 8
        ranking = rank(depth, allowed)
        for found in ranking:
            best.setdefault(group_of(found, groups), found)
        if len(best) >= k or len(ranking) < depth:
            return sorted(best.values(), key=lambda found: -found.score)[:k]
        taken = pack(np.isin(groups, [group for group in best if group > 0]))
        taken |= bitmap_of(np.array([found.slot for found in ranking]), len(groups))
        allowed = Allowed.of(allowed.bitmap & ~taken)
