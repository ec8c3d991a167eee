"""Build and time a peer that has no wheels for our Python, in an environment of its own.

`indexes.Worker` runs this on Python 3.11 with only NumPy and the peer installed, so this module
and `harness` may need no more. Requests and replies are lines of JSON, and arrays come as files.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, K, time_each

Searcher = Callable[[int], Callable[[np.ndarray], np.ndarray]]  # for a setting


def build_scann(scann: Any, vectors: np.ndarray, folder: Path, soar: float | None) -> Searcher:
    """A tree of sqrt(rows) leaves, 4-bit codes of two dimensions each, then exact scores."""
    index = (
        scann.scann_ops_pybind.builder(vectors, K, "dot_product")
        .tree(
            round(len(vectors) ** 0.5),
            num_leaves_to_search=1,
            min_partition_size=10,
            spherical=True,
            quantize_centroids=True,
            soar_lambda=soar,
        )
        .score_ah(2, anisotropic_quantization_threshold=0.2, training_sample_size=20_000)
        .reorder(3 * K)
        .set_n_training_threads(CORES)
        .build()
    )
    # Any fixed number of exact scores would cap the recall, so it grows with the leaves.
    return lambda leaves: lambda query: index.search(query, K, 3 * K + leaves, leaves)[0]


def build_diskann(diskannpy: Any, vectors: np.ndarray, folder: Path) -> Searcher:
    """A Vamana graph in memory, at the quick end of the ranges that its documentation gives."""
    diskannpy.build_memory_index(
        vectors, "l2", str(folder), complexity=75, graph_degree=60, num_threads=CORES
    )
    index = diskannpy.StaticMemoryIndex(str(folder), num_threads=1, initial_search_complexity=100)
    return lambda complexity: lambda query: index.search(query, K, complexity).identifiers


def main(package: str, folder: Path, options: dict[str, Any]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # or what the peer prints would be read as a reply
    build = {"scann": build_scann, "diskannpy": build_diskann}[package]
    peer, vectors = import_module(package), np.load(folder / "vectors.npy")
    start = time.perf_counter()
    searcher = build(peer, vectors, folder, **options)
    print(time.perf_counter() - start, file=replies)
    for setting, limit in map(json.loads, sys.stdin):
        times, found = time_each(searcher(setting), np.load(folder / "queries.npy"), limit)
        print(json.dumps([times.tolist(), [rows.tolist() for rows in found]]), file=replies)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
