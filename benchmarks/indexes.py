"""Our index and the peers', each behind the same two calls.

Builds may use every core. Searches take one query a call, on one thread.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import faiss
import hnswlib
import numpy as np
from rabitqlib import SymqgIndex

from hei_store import HEIIndex

Search = Callable[[np.ndarray], Any]  # gives the rows that it found
CORES = os.cpu_count() or 1


class Tunable(NamedTuple):
    settings: Sequence[Any]  # in rising order of effort
    searcher: Callable[[Any, int], Search]  # for a setting and k


def _ladder(low: int, high: int) -> list[int]:
    return np.unique(np.geomspace(low, high, 20).astype(int)).tolist()


def build_hei(vectors: np.ndarray) -> Tunable:
    index = HEIIndex.build(vectors)
    recalls = (1 - np.geomspace(0.3, 0.002, 16)).tolist()
    return Tunable(recalls, lambda recall, k: lambda query: index.search(query, k, recall)[0])


def build_hnswlib(vectors: np.ndarray, degree: int) -> Tunable:
    graph = hnswlib.Index("ip", vectors.shape[1])
    graph.init_index(len(vectors), M=degree, ef_construction=200)
    graph.add_items(vectors, num_threads=CORES)

    def searcher(ef: int, k: int) -> Search:
        graph.set_ef(ef)
        return lambda query: graph.knn_query(query, k, num_threads=1)[0][0]

    return Tunable(_ladder(10, 2000), searcher)


def build_fast_scan(vectors: np.ndarray, refine: int) -> Tunable:
    """IVF with 4-bit codes of two dimensions each, then exact scores for `refine` times k rows."""
    rows, dimension = vectors.shape
    lists = 2 ** round(np.log2(2 * rows**0.5))
    recipe = f"IVF{lists},PQ{dimension // 2}x4fs,RFlat"
    index = faiss.index_factory(dimension, recipe, faiss.METRIC_INNER_PRODUCT)
    faiss.omp_set_num_threads(CORES)
    index.train(vectors[: max(64 * lists, 10_000)])
    index.add(vectors)
    index.k_factor = refine

    def searcher(probes: int, k: int) -> Search:
        faiss.omp_set_num_threads(1)
        faiss.extract_index_ivf(index).nprobe = probes
        return lambda query: index.search(query[None], k)[1][0]

    return Tunable(_ladder(1, lists), searcher)


def build_symphony(vectors: np.ndarray, metric: str, degree: int) -> Tunable:
    graph = SymqgIndex(
        vectors.shape[1], max_degree=degree, ef_construction=200, metric=metric, seed=0
    )
    graph.add(vectors, num_threads=CORES)

    def searcher(ef: int, k: int) -> Search:
        return lambda query: graph.search(query[None], k, max(ef, k), num_threads=1)[0][0]

    return Tunable(_ladder(10, 2000), searcher)


def flat_searcher(vectors: np.ndarray, k: int = 10) -> Search:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    faiss.omp_set_num_threads(1)
    return lambda query: index.search(query[None], k)[1][0]


OURS = "hei_store"
BUILDERS: dict[str, list[Callable[[np.ndarray], Tunable]]] = {  # each peer is judged by its best
    OURS: [build_hei],
    "hnswlib": [partial(build_hnswlib, degree=degree) for degree in (16, 32)],
    "FAISS fast-scan": [partial(build_fast_scan, refine=refine) for refine in (2, 4, 10)],
    "SymphonyQG": [
        partial(build_symphony, metric=metric, degree=degree)
        for metric, degree in (("ip", 32), ("l2", 32), ("l2", 64))
    ],
}
