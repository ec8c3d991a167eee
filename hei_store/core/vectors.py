"""Float vectors, and stage 2 of a search: their exact scores."""

from typing import get_args

import numpy as np

from hei_store.core.arrays import LINE, Array
from hei_store.core.machine import heap
from hei_store.core.machine.jit import f32, f64, kernel, reduction, routine, step
from hei_store.core.machine.simd import prefetch
from hei_store.model.checks import MAX_MAGNITUDE
from hei_store.model.config import Metric

METRIC_CODES: dict[Metric, int] = {metric: code for code, metric in enumerate(get_args(Metric))}
COSINE, DOT, EUCLIDEAN = METRIC_CODES.values()
ROWS_AHEAD = 16  # vectors that stage 2 asks memory for before it scores the first
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@step
def is_sound(vector: Array, metric: int) -> bool:
    limit, sound = f32(_FLOAT32_MAX if metric == COSINE else MAX_MAGNITUDE), True
    for i in range(len(vector)):
        sound &= abs(vector[i]) <= limit
    return sound


def unit(vectors: Array) -> Array:
    """Rows scaled to length 1. A zero row stays zero."""
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return np.divide(
        vectors, np.where(norms > 0, norms, 1), out=np.empty(vectors.shape, np.float32)
    )


@reduction
def dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += f64(a[i]) * f64(b[i])
    return total


@reduction
def _similarity(vector: Array, query: Array, query_energy: float, metric: int) -> float:
    product, energy = 0.0, 0.0
    if metric == EUCLIDEAN:
        for i in range(len(query)):
            gap = f64(vector[i]) - f64(query[i])
            energy += gap * gap
        return -(energy**0.5) if energy else 0.0
    for i in range(len(query)):
        product += f64(vector[i]) * f64(query[i])
        energy += f64(vector[i]) * f64(vector[i])
    if metric == COSINE and product:
        product /= (energy * query_energy) ** 0.5
    return product


@routine
def rank_slots(
    vectors: Array, slots: Array, query: Array, metric: int, best: Array, scores: Array
) -> None:
    """Fill `best` and `scores` with the nearest of `vectors[slots]`, in order.

    Ties go to the lower slot. `slots` is at least as long as `best`.
    """
    for slot in slots[:ROWS_AHEAD]:
        for line in range(vectors.shape[1] * 4 // LINE + 1):
            prefetch(vectors, slot, line)
    energy = dot(query, query)
    heap.clear(scores, best)
    for slot in slots:
        heap.offer(scores, best, f32(_similarity(vectors[slot], query, energy, metric)), slot)
    heap.sort(scores, best)


@kernel
def _rank(vectors: Array, query: Array, metric: int, best: Array, scores: Array) -> None:
    energy = dot(query, query)
    heap.clear(scores, best)
    for row in range(len(vectors)):
        heap.offer(scores, best, f32(_similarity(vectors[row], query, energy, metric)), row)
    heap.sort(scores, best)


def rank(vectors: Array, query: Array, metric: Metric, k: int) -> tuple[Array, Array]:
    """The positions and exact scores of the `k` rows nearest to `query`, best first."""
    k = min(k, len(vectors))
    best, scores = np.empty(k, np.int64), np.empty(k, np.float32)
    if k:
        _rank(vectors, query, METRIC_CODES[metric], best, scores)
    return best, scores


def similarities(queries: Array, vectors: Array, metric: Metric) -> Array:
    """The score of every query against every vector, as float64 (queries, vectors)."""
    if metric == "cosine":
        queries, vectors = unit(queries), unit(vectors)
    a, b = queries.astype(np.float64), vectors.astype(np.float64)
    scores: Array = a @ b.T
    if metric == "euclidean":
        scores = -np.sqrt(np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * scores, 0))
    return scores
