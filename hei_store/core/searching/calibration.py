"""From the recall that a user asks for to the effort that delivers it.

Sample queries are answered by a full scan. For each true neighbour we note how low a floor would
have found it. A recall target then reads its depth off those notes, at a
lower confidence bound.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hei_store.core.arrays import Array
from hei_store.core.learning.codes import Codes
from hei_store.core.learning.generation import Generation
from hei_store.core.searching import neighbours
from hei_store.core.searching.plan import EXACT, KS, NEVER, Plan, expected_promise
from hei_store.model.checks import as_matrix
from hei_store.model.config import DEFAULT_RECALL, Metric
from hei_store.model.errors import InputError

QUERIES = 1024
MIN_QUERIES = 32
MISSES = np.geomspace(0.0002, 0.5, 40)  # the shares of neighbours lost that the curves cover
# Of the misses that a target allows, those left to the calibrated floor. Sketches lose some too,
# and the other stopping rules win some back, for which calibration takes no credit.
_PROBE_SHARE = 0.8
_FAR = 0.35  # of the usual closeness; hits below that owe their rank to chance or to their norms
_MARGIN = 0.005  # real questions are a little harder than stored passages of the same closeness
_CONFIDENCE = 1.64  # standard errors: 95%, one-sided
_SIBLINGS, _SIBLING_GAP = 5, 0.1  # so many rows, this much closer than all others, are one document


class Calibration(NamedTuple):
    """Curves over `MISSES` for each of `KS` in turn, with infinity where the sample cannot tell."""

    depths: tuple[float, ...]
    easy: float
    hardest: float
    fit: float  # the queries' mean cosine to their strongest atoms, which falls as the data drifts


def plan_for(calibration: Calibration | None, recall: float, budget: int = 0) -> Plan:
    if recall == 1:
        return EXACT
    miss = 1 - recall
    # A sketch loses a neighbour this often at worst, when the neighbour lies right at the bar.
    slack, scan_slack = max(_deviations(miss / 2.5), 1.0), _deviations(miss / 10)
    if calibration is None:
        return Plan(NEVER, budget, 0.0, 0.0, 0.0, 0.0, scan_slack, scan_slack)
    curves, easy, hardest, fit = calibration
    depths = _MARGIN + _read_off(curves, miss * _PROBE_SHARE)
    hardest = max(hardest, _FAR * easy * fit)
    caution = max(_deviations(miss) - 0.5, 0.0) / (_deviations(1 - DEFAULT_RECALL) - 0.5)
    return Plan(tuple(depths.tolist()), budget, easy, hardest, fit, caution, slack, scan_slack)


def _deviations(share: float) -> float:
    """How far above its mean a normal variable lies this often, in standard deviations."""
    return -NormalDist().inv_cdf(min(max(share, 1e-15), 0.5))


def _read_off(curves: tuple[float, ...], miss: float) -> Array:
    by_k = np.reshape(curves, (len(KS), len(MISSES)))
    values = np.array([np.interp(miss, MISSES, curve, left=np.inf) for curve in by_k])
    return np.where(np.isnan(values), np.inf, values)


def _curve(needs: Array) -> Array:
    """For each of `MISSES`, the least setting that loses no more of `needs` (queries, k)."""
    queries, k = needs.shape
    settings = np.quantile(needs, 1 - np.geomspace(0.6, 5e-5, 200), method="higher")
    places = settings.searchsorted(needs) + 201 * np.arange(queries)[:, None]
    met = np.bincount(places.ravel(), minlength=201 * queries).reshape(queries, 201).cumsum(1)
    lost = 1 - met[:, :200] / k
    bound = lost.mean(0) + _CONFIDENCE * lost.std(0) / queries**0.5 + 1 / (queries * k)
    return np.array([settings[bound <= miss].min(initial=np.inf) for miss in MISSES])


def _needed_closeness(facts: Array) -> Array:
    """`narrowing.needed_closeness`, for each query that has these neighbours as its top `k`."""
    score, close, _, norms = facts
    return (close - (score - score[:, -1:]) / norms).min(1).clip(-1)  # type: ignore[no-any-return]


def _depths(fits: Array, facts: Array) -> Array:
    """The depths that find these neighbours, each query's top `k`."""
    expected = expected_promise.py_func(_needed_closeness(facts), fits)  # type: ignore[attr-defined]
    return _curve(expected[:, None] - facts[neighbours.PROMISE])


def _past_siblings(facts: Array, k: int) -> Array:
    """Each query's first `k` neighbours after any that stand apart as chunks of its document."""
    close = facts[neighbours.CLOSENESS]
    before = np.minimum.accumulate(close, axis=1)[:, :-k]
    after = np.maximum.accumulate(close[:, ::-1], axis=1)[:, ::-1][:, 1:]
    counts = np.arange(1, before.shape[1] + 1)
    apart = (before - after[:, : len(counts)] > _SIBLING_GAP) & (counts >= _SIBLINGS)
    skipped = (apart * counts).max(1, keepdims=True)
    return np.take_along_axis(facts, (skipped + np.arange(k))[None], 2)


def calibrate(
    generation: Generation, codes: Codes, live: Array, queries: Array, stored: bool
) -> Calibration | None:
    """Calibrate on the slots in the bitmap `live`. None means that searches should scan.

    A `stored` row finds the other chunks of its document far more easily than a question would,
    so such queries must meet the target both with those neighbours and without.
    """
    if not len(generation.pair_atoms.gram):
        return None
    fits, facts = neighbours.survey(generation, codes, live, queries)
    if len(fits) < MIN_QUERIES:
        return None
    curves = np.hstack([_depths(fits, facts[:, :, :k]) for k in KS])
    if stored:
        apart = np.hstack([_depths(fits, _past_siblings(facts, k)) for k in KS])
        curves = np.maximum(curves, apart)
    near, far = (_needed_closeness(facts[:, :, :k]) for k in (KS[0], KS[-1]))
    return Calibration(
        depths=tuple(curves.tolist()),
        easy=float(np.quantile(near / (fits + 1e-9), 0.7)),
        hardest=float(np.quantile(far, 0.02)) - 0.05,
        fit=float(fits.mean()),
    )


def sample_queries(rows: int, seed: int = 1) -> Array:
    """Which of this many stored rows to use as queries, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(rows, min(rows, QUERIES), replace=False))


def as_queries(queries: ArrayLike, metric: Metric, dimension: int | None) -> Array:
    """Check a user's sample of queries, and thin it to a size that calibrates quickly."""
    matrix = as_matrix(queries, metric, dimension)
    if len(matrix) < MIN_QUERIES:
        raise InputError(f"Calibration needs at least {MIN_QUERIES} queries, not {len(matrix)}.")
    return np.ascontiguousarray(matrix[:: len(matrix) // QUERIES or 1])
