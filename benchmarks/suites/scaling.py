"""`HEIIndex` and `Collection` at each size and dimension, and just after installing."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import sets
from benchmarks.harness import (
    Bench,
    Corpus,
    Table,
    exact_top,
    recall,
    seconds,
    time_each,
)
from benchmarks.indexes import flat_searcher
from benchmarks.suites.durability import load, reopen
from hei_store import Collection, HEIIndex

SIZES = 1000, 10_000, 100_000, 500_000, 1_000_000
DIMENSIONS, WIDE_ROWS = (384, 768, 1536), 50_000
DEPTHS = 1, 10, 100
ROUNDS = 5

_FIRST_USE = """
import sys, time
import numpy as np
from hei_store import Collection

vectors = np.load(sys.argv[1], mmap_mode="r")[: int(sys.argv[2])]
start = time.perf_counter()
docs = Collection()
docs.upsert(map(str, range(len(vectors))), vectors)
docs.search(vectors[0])
print(time.perf_counter() - start)
"""


def _searches(search: Callable[[np.ndarray, int], object], corpus: Corpus) -> list[str]:
    cells = []
    for k in DEPTHS:
        timing = time_each(partial(search, k=k), corpus.queries[:500])
        found = recall(timing.results, exact_top(corpus.vectors, corpus.queries[:500], k))
        cells.append(f"{timing.percentiles} ({found:.3f})")
    return cells


def _shapes(bench: Bench) -> Iterator[Table]:
    depths = [f"k={k}" for k in DEPTHS]
    title = "p50 / p95 / p99 ms (recall), default settings"
    arrays = Table(f"HEIIndex: {title}", ["Set", "Rows", "Dimensions", "Build, s", *depths])
    stored = Table(f"Collection: {title}", ["Rows", "Dimensions", *depths])
    costs = ["Load, s", "File, MB", "Memory, MB", "Add one, ms", "Delete one, ms"]
    firsts = [f"{cache}: {what}" for cache in ("Warm", "Cold") for what in ("first hit, s", "next")]
    opened = Table(
        "A new process; the next 200 as p50 / p95 / p99 ms", ["Rows", "Dimensions", *firsts]
    )
    files = Table("Collection: costs", ["Rows", "Dimensions", *costs])
    for make in (
        *(partial(sets.of_size, bench, rows) for rows in SIZES),
        *(partial(sets.of_dimension, bench, dimension, WIDE_ROWS) for dimension in DIMENSIONS),
    ):
        (label, corpus), built = make(), []
        shape, path = corpus.vectors.shape, bench.scratch / "shape.hei"
        taken = seconds(lambda: built.append(HEIIndex.build(corpus.vectors)))  # noqa: B023
        arrays.add(label, *shape, taken, *_searches(partial(_rows, built.pop()), corpus))
        with Collection(path) as docs:
            taken = load(docs, corpus)
        size = path.stat().st_size
        cold, warm = (reopen(path, corpus.queries[:201], cached=cached) for cached in (False, True))
        opened.add(*shape, warm.first_hit, warm.later, cold.first_hit, cold.later)
        with Collection(path) as docs:
            stored.add(*shape, *_searches(partial(_ids, docs), corpus))
            added = time_each(partial(_add, docs, corpus), range(100))
            deleted = time_each(lambda n, docs=docs: docs.delete([f"new {n}"]), range(100))
        files.add(*shape, taken, size / 1e6, warm.memory / 1e6, added.median, deleted.median)
        path.unlink()
    yield from (arrays, stored, files, opened)


def _rows(index: HEIIndex, query: np.ndarray, k: int) -> np.ndarray:
    return index.search(query, k)[0]


def _ids(docs: Collection, query: np.ndarray, k: int) -> list[str]:
    return [hit.id for hit in docs.search(query, k)]


def _add(docs: Collection, corpus: Corpus, n: int) -> None:
    docs.upsert([f"new {n}"], corpus.queries[[n]], [corpus.questions[n]], [{"n": n}])


def _exact(corpus: Corpus, index: HEIIndex) -> Table:
    searchers = partial(index.search, recall=1.0), flat_searcher(corpus.vectors)
    rounds = [[time_each(s, corpus.queries, 0.5).median for s in searchers] for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0).tolist()
    columns = ["hei_store, ms", "FAISS flat, ms", "Times faster"]
    return Table(f"Exact search of {len(index):,} rows", columns, [(ours, theirs, theirs / ours)])


def _first_use(bench: Bench) -> Table:
    table = Table(
        "Load and first search, after imports: seconds", ["Rows", "After install", "Later"]
    )
    for rows in (100, 20_000):
        command = [sys.executable, "-c", _FIRST_USE, bench.vectors / "qqp.npy", str(rows)]
        fresh = os.environ | {"NUMBA_CACHE_DIR": str(bench.scratch / f"cache {rows}")}
        table.add(rows, *(float(subprocess.check_output(command, env=fresh)) for _ in range(2)))
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield _first_use(bench)
    corpus = bench.corpus("qqp", 100_000)
    index = HEIIndex.build(corpus.vectors)
    yield _exact(corpus, index)
    yield from _shapes(bench)
