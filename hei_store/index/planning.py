"""Holding a recall target under a filter.

A search probes deeper under a filter, which is enough while the filter only thins the rows. If it
hides the query's own neighbourhood, the answers share few hyperedges with the query, and only a
scan is sure to find them.
"""

from math import ceil

import numpy as np

from hei_store.core.arrays import holds
from hei_store.core.machine.pinning import Pinned
from hei_store.core.searching.plan import Plan
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.model.checks import Array

_SCAN_BELOW = 25_000  # matching rows, which take about as long to scan as to probe for
_LEAST_SHARE = 0.03  # of the rows; with fewer, probes find almost only rows that do not match
_EXPECTED = 12  # matches among the nearest rows; chance gives under a third once in 400 times


def plan_among(snapshot: Snapshot, query: Array, recall: float, allowed: Allowed) -> Pinned[Plan]:
    """The plan that meets `recall` among the `allowed` rows."""
    if allowed.size == snapshot.live.size or recall == 1 or snapshot.calibration is None:
        return snapshot.plan(recall)
    share = allowed.size / snapshot.live.size
    if allowed.size >= _SCAN_BELOW and share >= _LEAST_SHARE:
        near = snapshot.shortlist(query, ceil(_EXPECTED / share), snapshot.plan(0.5), snapshot.live)
        if 3 * np.count_nonzero(holds(allowed.bitmap, near)) >= share * len(near):
            return snapshot.plan(recall)
    return snapshot.scan_plan(recall)
