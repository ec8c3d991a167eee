"""Float vectors: checking them at the boundary, and stage 2, their exact scores."""

from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from hei_store.core import heap
from hei_store.core.arrays import LINE, Array
from hei_store.core.config import Metric
from hei_store.core.jit import f32, f64, kernel, reduction, step
from hei_store.core.simd import prefetch
from hei_store.errors import InputError, MismatchError

METRIC_CODES: dict[Metric, int] = {metric: code for code, metric in enumerate(get_args(Metric))}
COSINE, DOT, EUCLIDEAN = METRIC_CODES.values()
MAX_MAGNITUDE = 1e15  # for dot and Euclidean scores to stay within float32
_FLOAT32 = np.dtype(np.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_floats(values: ArrayLike, what: str) -> Array:
    """A float32 array of the one layout that kernels are compiled for; a copy only if need be."""
    if type(values) is np.ndarray and values.dtype == _FLOAT32 and values.flags.carray:
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:  # as is a pandas column with a vector in each cell
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise InputError(_ragged(values, what)) from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{what} must hold only real numbers, not values of type {array.dtype}.")
    with np.errstate(over="ignore"):  # too large a value becomes infinite, and is refused as such
        return np.require(array, np.float32, ["C", "A", "W", "E"])


def _ragged(rows: Any, what: str) -> str:
    lengths = [len(row) if hasattr(row, "__len__") else 0 for row in rows]
    usual = max(dict.fromkeys(lengths), key=lengths.count)
    for row, length in enumerate(lengths):
        if length != usual:
            return f"Row {row} has {length} dimensions, but other rows have {usual}."
    return f"{what} must hold only numbers."


def as_matrix(vectors: ArrayLike, metric: Metric, dimension: int | None = None) -> Array:
    """Check a batch of vectors. An `InputError` names the first bad row."""
    matrix = as_floats(vectors, "Vectors")
    if matrix.shape == (0,):
        return matrix.reshape(0, dimension or 0)
    if matrix.ndim != 2:
        raise InputError(f"Vectors must form a matrix, one row each, not shape {matrix.shape}.")
    if dimension is not None and matrix.shape[1] != dimension:
        raise MismatchError(f"Row 0 has {matrix.shape[1]} dimensions; expected {dimension}.")
    row = _first_unsound(matrix, METRIC_CODES[metric])
    if row >= 0:
        raise InputError(f"Row {row} {_fault(matrix[row])}.")
    return matrix


def as_query(vector: ArrayLike, metric: Metric, dimension: int | None) -> Array:
    """Check one query vector."""
    query = as_floats(vector, "The query")
    if query.ndim != 1:
        raise InputError(f"The query must be one vector, not an array of shape {query.shape}.")
    if dimension is not None and len(query) != dimension:
        raise MismatchError(f"The query has {len(query)} dimensions; expected {dimension}.")
    if _first_unsound(query[None], METRIC_CODES[metric]) >= 0:
        raise InputError(f"The query {_fault(query)}.")
    return query


def _fault(vector: Array) -> str:
    if np.isnan(vector).any():
        return "holds a NaN"
    if np.isinf(vector).any():
        return "holds an infinite value, or one too large for float32"
    return f"holds a value beyond {MAX_MAGNITUDE:g}, the limit for dot and Euclidean scores"


@step
def is_sound(vector: Array, metric: int) -> bool:
    limit, sound = f32(_FLOAT32_MAX if metric == COSINE else MAX_MAGNITUDE), True
    for i in range(len(vector)):
        sound &= abs(vector[i]) <= limit
    return sound


@kernel
def _first_unsound(matrix: Array, metric: int) -> int:
    for row in range(len(matrix)):
        if not is_sound(matrix[row], metric):
            return row
    return -1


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


@kernel
def rank_slots(
    vectors: Array, slots: Array, query: Array, metric: int, best: Array, scores: Array
) -> None:
    """Fill `best` and `scores` with the nearest of `vectors[slots]`, in order.

    Ties go to the lower slot. `slots` is at least as long as `best`.
    """
    for slot in slots[:16]:
        for line in range(vectors.shape[1] * 4 // LINE + 1):
            prefetch(vectors, slot, line)
    energy = dot(query, query)
    heap.clear(scores, best)
    for slot in slots:
        heap.offer(scores, best, f32(_similarity(vectors[slot], query, energy, metric)), slot)
    heap.sort(scores, best)


def rank(vectors: Array, query: Array, metric: Metric, k: int) -> tuple[Array, Array]:
    """The positions and exact scores of the `k` rows nearest to `query`, best first."""
    k = min(k, len(vectors))
    best, scores = np.empty(k, np.int64), np.empty(k, np.float32)
    if k:
        slots = np.arange(len(vectors), dtype=np.uint32)
        rank_slots(vectors, slots, query, METRIC_CODES[metric], best, scores)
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
