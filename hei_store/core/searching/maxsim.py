"""Bounds on MaxSim from int8 codes: several query vectors against documents of several rows."""

from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.learning.codes import Codes, Frame
from hei_store.core.machine.jit import f32, kernel, u64
from hei_store.core.machine.simd import prefetch_row
from hei_store.core.searching.query import QuerySpace, code_score, prepare, query_space
from hei_store.core.vectors import DOT, EUCLIDEAN

_BLOCK = 1024  # rows that stay in cache while each query vector passes over them
_AHEAD = 8


class Bounds(NamedTuple):
    """Two (query vectors, rows) matrices of ranking scores, with the truth between them."""

    low: Array
    high: Array


@kernel
def _bound(
    frame: Frame,
    codes: Codes,
    queries: Array,
    slots: Array,
    spread: float,
    space: QuerySpace,
    out: Bounds,
) -> None:
    for start in range(0, len(slots), _BLOCK):
        stop = min(start + _BLOCK, len(slots))
        for q in range(len(queries)):
            query, low, high = prepare(frame, queries[q], space), out.low[q], out.high[q]
            for at in range(u64(start), u64(stop)):
                if q == 0 and at + u64(_AHEAD) < u64(stop):
                    prefetch_row(codes.int8, slots[at + u64(_AHEAD)])
                score, error = code_score(query, codes, slots[at], f32(spread))
                low[at], high[at] = score - error, score + error


def bounds(frame: Frame, codes: Codes, queries: Array, slots: Array, spread: float) -> Bounds:
    """Bound each query vector's score at each uint32 slot.

    `spread` is the share of the worst-case error to allow for, so 1 gives certainty.
    """
    out = Bounds(*np.empty((2, len(queries), len(slots)), np.float32))
    _bound(frame, codes, queries, slots, spread, query_space(len(frame.shuffle)), out)
    return out


def lowest(frame: Frame, codes: Codes, queries: Array, slots: list[Array]) -> Array:
    """Each query vector's lowest estimated score among its own uint32 slots."""
    space, scores = query_space(len(frame.shuffle)), np.empty(len(queries), np.float32)
    for q, own in enumerate(slots):
        out = Bounds(*np.empty((2, 1, len(own)), np.float32))
        _bound(frame, codes, queries[q : q + 1], own, 0.0, space, out)
        scores[q] = out.low.min()
    return scores


def summed(frame: Frame, queries: Array, scores: Array) -> Array:
    """Add up each column of ranking scores as similarities, give or take one constant."""
    queries = queries.astype(np.float64)
    if frame.metric == EUCLIDEAN:
        energies = np.square(queries - frame.mean).sum(1, keepdims=True)
        total = -np.sqrt(np.maximum(energies - 2 * scores, 0)).sum(0)
    elif frame.metric == DOT:  # the frame gave every query vector the same length
        total = np.einsum("q,qd", np.linalg.norm(queries, axis=1) / frame.radius, scores)
    else:
        total = scores.sum(0, dtype=np.float64)
    return np.asarray(total)
