"""The best chunk of each document."""

from collections.abc import Callable

import numpy as np

from hei_store.core.arrays import pack
from hei_store.core.snapshot import Allowed
from hei_store.indexing.columns import Groups
from hei_store.indexing.reader import Found

Ranker = Callable[[int, Allowed], list[Found]]


def group_of(found: Found, groups: Groups) -> int:
    return int(groups.labels[found.slot])


def best_of_each(rank: Ranker, groups: Groups, k: int, allowed: Allowed) -> list[Found]:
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
        taken = pack(np.isin(groups.labels, list(best)))
        allowed = Allowed.of(allowed.bitmap & ~taken)
