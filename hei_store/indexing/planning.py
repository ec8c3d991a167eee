"""Holding a recall target under a filter.

Calibration measures unfiltered searches. A filter pushes the answers farther from the query, where
they share fewer hyperedges with it: a little if it thins the rows evenly, and a long way if it
hides the query's own neighbourhood.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.search import Plan
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.indexing.columns import holds

_SCAN_BELOW = 25_000  # matching rows, which take about as long to scan as to probe for
_LEAST_SHARE = 0.03  # of the rows; with fewer, probes find almost only rows that do not match
_EXPECTED = 12  # matches among the nearest rows; chance gives under a third once in 400 times
_MISS_SHARE = 0.5  # of the misses that the target allows; the rest covers even thinning


def plan_among(snapshot: Snapshot, query: Array, recall: float, allowed: Allowed) -> Plan:
    """The plan that meets `recall` among the `allowed` rows."""
    if allowed.size == snapshot.live.size or recall == 1 or snapshot.calibration is None:
        return snapshot.plan(recall)
    share = allowed.size / snapshot.live.size
    if allowed.size >= _SCAN_BELOW and share >= _LEAST_SHARE:
        near = snapshot.shortlist(query, ceil(_EXPECTED / share), snapshot.plan(0.5), snapshot.live)
        if 3 * np.count_nonzero(holds(allowed.bitmap, near)) >= share * len(near):
            return snapshot.plan(1 - _MISS_SHARE * (1 - recall))
    return replace(snapshot, calibration=None).plan(recall)  # with no calibration, a plan scans
