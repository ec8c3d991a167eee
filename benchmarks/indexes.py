"""Our index and the peers', each behind the same calls.

Builds may use every core. Searches take one query a call, on one thread.
"""

import json
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import faiss
import numpy as np
import zvec
from rabitqlib import SymqgIndex
from turbovec import TurboQuantIndex

from benchmarks.harness import CORES, K, Timing, time_each
from hei_store import HEIIndex

Search = Callable[[np.ndarray], Any]  # gives the rows that it found
# These have no wheels for our Python, so uv gives each an environment of its own.
ISOLATED = {"ScaNN": ("scann", "1.4.2"), "DiskANN": ("diskannpy", "0.7.0")}


class Tunable(NamedTuple):
    settings: Sequence[Any]  # in rising order of effort
    searcher: Callable[[Any, int], Search]  # for a setting and k

    def time(self, setting: Any, queries: np.ndarray, limit: float) -> Timing:
        return time_each(self.searcher(setting, K), queries, limit)


def _python_with(peer: str) -> list[str]:
    uv = [os.environ.get("UV", "uv"), "run", "--quiet", "--no-project", "--isolated"]
    return [*uv, "--python", "3.11", "--with", "==".join(ISOLATED[peer]), "python"]


def why_unavailable(peer: str) -> str | None:
    """Make a peer's environment, if it needs one, and say what went wrong."""
    if peer not in ISOLATED:
        return None
    command = [*_python_with(peer), "-c", f"import {ISOLATED[peer][0]}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        return f"cannot run uv: {error}"
    return f"exit status {done.returncode}: {done.stderr}" if done.returncode else None


class Worker:
    """Like a `Tunable`, but another process builds and times it, so the pipe costs it nothing."""

    def __init__(
        self, vectors: np.ndarray, peer: str, settings: Sequence[int], **options: Any
    ) -> None:
        self.peer, self.settings = peer, settings
        self._folder = Path(tempfile.mkdtemp(prefix="hei-bench-"))
        weakref.finalize(self, shutil.rmtree, self._folder)
        np.save(self._folder / "vectors.npy", vectors)
        arguments = ISOLATED[peer][0], self._folder, json.dumps(options)
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*_python_with(peer), "-m", "benchmarks.worker", *arguments],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        weakref.finalize(self, self._process.communicate)  # it ends when its input does
        self.build_seconds: float = self._reply()

    def _reply(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        log = (self._folder / "log").read_text(errors="replace")[-2000:]
        raise RuntimeError(f"{self.peer} ended with status {self._process.wait()}:\n{log}")

    def time(self, setting: int, queries: np.ndarray, limit: float) -> Timing:
        np.save(self._folder / "queries.npy", queries)
        print(json.dumps([setting, limit]), file=self._process.stdin, flush=True)
        milliseconds, found = self._reply()
        return Timing(np.array(milliseconds), found)


Index = Tunable | Worker


def _ladder(low: int, high: int) -> list[int]:
    return np.unique(np.geomspace(low, high, 20).astype(int)).tolist()


def build_hei(vectors: np.ndarray) -> Tunable:
    index = HEIIndex.build(vectors)
    recalls = (1 - np.geomspace(0.4, 0.002, 17)).tolist()
    return Tunable(recalls, lambda recall, k: lambda query: index.search(query, k, recall)[0])


def build_scann(vectors: np.ndarray, soar: float | None) -> Worker:
    return Worker(vectors, "ScaNN", _ladder(1, round(len(vectors) ** 0.5)), soar=soar)


def build_diskann(vectors: np.ndarray) -> Worker:
    return Worker(vectors, "DiskANN", _ladder(10, 2000))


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


def zvec_field(dimension: int) -> zvec.VectorSchema:
    """The quickest of its indexes that we found: a Vamana graph over 7-bit codes."""
    graph = zvec.VamanaIndexParam(
        zvec.MetricType.L2,
        max_degree=48,
        search_list_size=100,
        use_contiguous_memory=True,
        quantize_type=zvec.QuantizeType.UNIFORM_UINT7,
        use_flat_contiguous_memory=True,
        flat_data_type=zvec.DataType.VECTOR_FP16,
    )
    return zvec.VectorSchema("vector", zvec.DataType.VECTOR_FP32, dimension, index_param=graph)


def zvec_effort(ef: int) -> zvec.VamanaQueryParam:
    ahead = {"prefetch_offset": 48, "prefetch_lines": 6}
    return zvec.VamanaQueryParam(ef, is_using_refiner=True, extra_params=ahead, scale_factor=1.5)


def build_zvec(vectors: np.ndarray) -> Tunable:
    folder = tempfile.mkdtemp(prefix="hei-bench-")
    schema = zvec.CollectionSchema("bench", vectors=zvec_field(vectors.shape[1]))
    rows = zvec.create_and_open(f"{folder}/rows", schema)
    for part in batched(enumerate(vectors), 1000, strict=False):
        rows.insert([zvec.Doc(str(n), vectors={"vector": vector}) for n, vector in part])
    rows.optimize()
    rows.close()
    rows = zvec.open(f"{folder}/rows", zvec.CollectionOption(read_only=True))

    def searcher(ef: int, k: int) -> Search:
        room = vectors[0].copy()  # so that one query object serves every call
        asked = zvec.Query("vector", vector=room, param=zvec_effort(ef))

        def search(query: np.ndarray) -> np.ndarray:
            room[:] = query
            return rows.query_internal_ids(asked, topk=k)

        return search

    weakref.finalize(searcher, shutil.rmtree, folder)
    return Tunable(_ladder(10, 2000), searcher)


def build_turbovec(vectors: np.ndarray) -> Tunable:
    """A scan of 4-bit codes. It keeps no vectors, so we score its best few exactly."""
    with patch.dict(os.environ, RAYON_NUM_THREADS="1"):  # or one query would use every core
        index = TurboQuantIndex(vectors.shape[1], 4)
        index.add(vectors)
        index.prepare()

    def searcher(extra: int, k: int) -> Search:
        def search(query: np.ndarray) -> np.ndarray:
            rows = index.search(query[None], k + extra)[1][0]
            return rows[(vectors[rows] @ query).argsort()[-k:]] if extra else rows

        return search

    return Tunable((0, 1, 2, 4, 8, 16, 32), searcher)


def flat_searcher(vectors: np.ndarray, k: int = 10) -> Search:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    faiss.omp_set_num_threads(1)
    return lambda query: index.search(query[None], k)[1][0]


OURS = "hei_store"
BUILDERS: dict[str, list[Callable[[np.ndarray], Index]]] = {  # each peer is judged by its best
    OURS: [build_hei],
    "zvec": [build_zvec],
    "SymphonyQG": [partial(build_symphony, metric="l2", degree=degree) for degree in (32, 64)],
    "turbovec": [build_turbovec],
    "ScaNN": [partial(build_scann, soar=soar) for soar in (None, 1.5)],
    "DiskANN": [build_diskann],
    "FAISS fast-scan": [partial(build_fast_scan, refine=refine) for refine in (2, 4)],
}
