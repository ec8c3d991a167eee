"""The best chunk of each document."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from hei_store.core.arrays import bitmap_of
from hei_store.core.snapshot import Allowed
from hei_store.index.columns import Groups
from hei_store.index.reader import Found

Ranker = Callable[[int, Allowed], list[Found]]  # gives up to so many of these rows, best first


def best_distinct(found: Iterable[Found], k: int) -> list[Found]:
    """The `k` best, with no row or group twice. Ties keep their order."""
    best: dict[Hashable, Found] = {}
    for item in sorted(found, key=lambda item: -item.score):
        best.setdefault(item.identity, item)
    return list(best.values())[:k]


def labelled(ranking: list[Found], groups: Groups) -> list[Found]:
    return [Found(*found[:-1], groups.value(found.slot)) for found in ranking]


def best_of_each(rank: Ranker, groups: Groups, k: int, allowed: Allowed) -> list[Found]:
    """The best row of each of the `k` best groups.

    Each round leaves out the groups already found, so one huge document cannot crowd out the rest.
    """
    best: list[Found] = []
    while True:
        depth = 2 * (k - len(best)) + 8
        ranking = labelled(rank(depth, allowed), groups)
        best = best_distinct([*best, *ranking], k)
        if len(best) == k or len(ranking) < depth:
            return best
        labels = np.unique(groups.labels[[found.slot for found in ranking]])
        taken = bitmap_of(groups.members(labels, allowed.bitmap), len(groups.labels))
        allowed = Allowed.of(allowed.bitmap ^ taken)
