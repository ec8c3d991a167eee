"""From the recall that a user asks for to the effort that delivers it.

Sample queries are answered by a full scan. For each true neighbour we note how low a floor would
have found it, and how much slack its sketch needed. A recall target then reads both off, at a
lower confidence bound.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hei_store.core import heap, probes
from hei_store.core.arrays import Array
from hei_store.core.atoms import Atoms
from hei_store.core.codes import BIAS, Codes, Frame
from hei_store.core.config import Metric
from hei_store.core.generation import Generation
from hei_store.core.jit import in_chunks, kernel
from hei_store.core.probes import ProbeSpace
from hei_store.core.query import (
    SKETCH_ROOM,
    QuerySpace,
    bound_by_sketch,
    closeness,
    code_product,
    prepare,
    query_space,
)
from hei_store.core.search import EXACT, Plan
from hei_store.core.vectors import as_matrix
from hei_store.errors import InputError

QUERIES = 384
MIN_QUERIES = 32
_KS = 10, 100  # the values of k that are checked; the more demanding one counts
MISSES = np.geomspace(0.0002, 0.5, 40)  # the shares of neighbours lost that the curves cover
_PROBE_SHARE = 0.8  # of the misses that a target allows; sketches get the rest
_MARGIN = 0.005  # real questions are a little harder than stored passages of the same closeness
_CONFIDENCE = 1.64  # standard errors: 95%, one-sided
_DUPLICATE = 0.99  # a closer row is the query itself or a copy, which would flatter the result
_BLOCK = 1024  # rows that stay in cache while each query passes over them


class Calibration(NamedTuple):
    """Curves over `MISSES`, with infinity where the sample cannot tell."""

    depths: tuple[float, ...]
    slacks: tuple[float, ...]
    easy: float
    hardest: float
    fit: float  # the queries' mean cosine to their strongest atoms, which falls as the data drifts


def plan_for(calibration: Calibration | None, recall: float, budget: int = 0) -> Plan:
    if recall == 1:
        return EXACT
    miss = 1 - recall
    scan_slack = NormalDist().inv_cdf(1 - max(miss / 10, 1e-15))
    if calibration is None:
        return Plan(np.inf, budget, 0.0, 0.0, scan_slack, scan_slack)
    depth = _MARGIN + _read_off(calibration.depths, miss * _PROBE_SHARE)
    slack = min(_read_off(calibration.slacks, miss * (1 - _PROBE_SHARE)), scan_slack)
    return Plan(depth, budget, calibration.easy, calibration.hardest, max(slack, 1.0), scan_slack)


def _read_off(curve: tuple[float, ...], miss: float) -> float:
    value = float(np.interp(miss, MISSES, curve, left=np.inf))
    return np.inf if np.isnan(value) else value


@kernel
def _scan(
    frame: Frame,
    codes: Codes,
    live: Array,
    queries: Array,
    space: QuerySpace,
    scores: Array,
    slots: Array,
) -> None:
    """Each query's neighbours by int8 code, best first. Floats would reorder only near-ties."""
    for q in range(len(queries)):
        heap.clear(scores[q], slots[q])
    for start in range(0, len(live), _BLOCK):
        for q in range(len(queries)):
            query, best, best_slots = prepare(frame, queries[q], space), scores[q], slots[q]
            for slot in live[start : start + _BLOCK]:
                score = code_product(query, codes, slot) + codes.terms[slot, BIAS]
                if score > best[0] and closeness(query, codes, slot) < _DUPLICATE:
                    heap.offer(best, best_slots, score, slot)
    for q in range(len(queries)):
        heap.sort(scores[q], slots[q])


@kernel
def _observe(
    frame: Frame,
    codes: Codes,
    atoms: Atoms,
    selected: int,
    vector: Array,
    neighbours: Array,
    spaces: tuple[QuerySpace, ProbeSpace],
    out: Array,
) -> float:
    """Return a query's fit, and fill `out` with four rows of facts about its neighbours.

    They are the best promise of each, its closeness, its sketch's estimate, and that estimate plus
    one standard error. `neighbours` ends in `SKETCH_ROOM` spare entries.
    """
    query, count = prepare(frame, vector, spaces[0]), len(neighbours) - SKETCH_ROOM
    per_cosine, fit = probes.activate(atoms, query, spaces[1])
    for n in range(count):
        promise = probes.best_promise(atoms, spaces[1], codes.features[neighbours[n], :selected])
        out[0, n] = promise / per_cosine if promise else -np.inf
        out[1, n] = closeness(query, codes, neighbours[n])
    for slack in range(2):
        bound_by_sketch(query, codes.sketches, neighbours, count, slack, out[2 + slack])
    return fit


def _curve(needs: Array) -> Array:
    """For each of `MISSES`, the least setting that loses no more of `needs` (queries, k)."""
    queries, k = needs.shape
    settings = np.quantile(needs, 1 - np.geomspace(0.6, 5e-5, 200), method="higher")
    lost = (needs > settings[:, None, None]).mean(2)
    bound = lost.mean(1) + _CONFIDENCE * lost.std(1) / queries**0.5 + 1 / (queries * k)
    return np.array([settings[bound <= miss].min(initial=np.inf) for miss in MISSES])


def calibrate(
    generation: Generation, codes: Codes, live: Array, queries: Array
) -> Calibration | None:
    """Calibrate on the uint32 slots in `live`. None means that searches should scan."""
    frame, atoms = generation.frame, generation.pair_atoms
    if not len(atoms.gram):
        return None

    def study(part: slice) -> list[tuple[float, Array, Array]]:
        spaces = query_space(generation.width), probes.probe_space(len(atoms.gram))
        shape = len(queries[part]), max(_KS)
        scores, slots = np.empty(shape, np.float32), np.empty(shape, np.int64)
        _scan(frame, codes, live, queries[part], spaces[0], scores, slots)
        studied, selected = [], generation.config.views[0].k
        for vector, neighbours, truth in zip(queries[part], slots, scores, strict=True):
            if neighbours[-1] != heap.EMPTY:
                found = np.resize(neighbours.astype(np.uint32), len(neighbours) + SKETCH_ROOM)
                facts = np.empty((4, len(found)), np.float32)
                fit = _observe(frame, codes, atoms, selected, vector, found, spaces, facts)
                studied.append((fit, truth, facts[:, : len(neighbours)]))
        return studied

    studied = [query for part in in_chunks(len(queries), 64, study) for query in part]
    if len(studied) < MIN_QUERIES:
        return None
    fits, scores, facts = (np.array(column) for column in zip(*studied, strict=True))
    promise, close, estimate, above = facts.astype(float).transpose(1, 0, 2)
    depths, slacks, error = [], [], above - estimate + 1e-37
    for k in _KS:
        expected = probes.expected_promise.py_func(close[:, :k].min(1), fits)  # type: ignore[attr-defined]
        depths.append(_curve(expected[:, None] - promise[:, :k]))
        slacks.append(_curve((scores[:, [k - 1]] - estimate[:, :k]) / error[:, :k]))
    return Calibration(
        depths=tuple(np.max(depths, axis=0).tolist()),
        slacks=tuple(np.max(slacks, axis=0).tolist()),
        easy=float(np.quantile(close[:, : min(_KS)].min(1) / (fits + 1e-9), 0.7)),
        hardest=float(np.quantile(close.min(1), 0.02)) - 0.05,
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
    return np.ascontiguousarray(matrix[:: len(matrix) // (2 * QUERIES) or 1])
