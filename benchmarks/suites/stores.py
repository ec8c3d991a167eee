"""`Collection` beside the other stores' own clients."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks import sets
from benchmarks.harness import Bench, Corpus, Table, exact_top, figure, recall, seconds, time_each
from benchmarks.stores import STORES, Ours

SHAPES = (1000, 384), (100_000, 384), (20_000, 1536)
TARGET = 0.99  # each peer searches at its cheapest setting that reaches this, or else its best


def _measure(kind: type, path: Path, corpus: Corpus, truth: np.ndarray) -> dict[str, float]:
    store, rows, queries = kind(path, corpus), len(corpus.vectors), corpus.queries[: len(truth)]
    ids, results = [*map(str, range(rows))], {}
    results["Load, s"] = seconds(partial(store.load, ids, corpus.vectors, corpus.texts))
    for setting in store.settings:
        search = partial(store.search, setting)
        if (found := recall(map(search, queries), truth)) >= TARGET:
            break

    def reopen() -> float:
        store.close()
        return seconds(store.open) + seconds(partial(search, queries[0]))

    def median(call: Callable[[np.ndarray], object]) -> float:
        return min(time_each(call, queries, 0.3).median for _ in range(3))

    def add(size: int, turn: int) -> None:
        new = slice(first := turn * size % len(corpus.queries), first + size)
        keys = [str(next(numbers)) for _ in range(size)]
        store.add(keys, corpus.queries[new], corpus.questions[new])

    for k in (10, 100):
        results[f"Search k={k}, ms"] = median(partial(search, k=k))
    for share in (1, 50):
        filtered = partial(store.filtered, setting, below=rows * share // 100)
        results[f"Filtered to {share}%, ms"] = median(filtered)
    results["Open and search, ms"] = 1000 * min(reopen() for _ in range(3))
    results["Delete one, ms"] = time_each(store.delete, ids[:500], 1).median
    numbers = count(rows)
    results["Add one, ms"] = time_each(partial(add, 1), range(500), 1).median
    results["Add 100, mean ms"] = time_each(partial(add, 100), range(50)).mean
    store.close()
    return results | {"Recall@10": found}


def run(bench: Bench) -> Iterator[Table]:
    table = Table("Stores: medians (times ours)", ["Rows x dimensions", "Measure", *STORES])
    warm_up = bench.corpus("qqp", 20_000)
    _measure(Ours, bench.scratch / "warm-up", warm_up, np.zeros((60, 1), int))
    for rows, dimension in SHAPES:
        corpus = sets.of_dimension(bench, dimension, rows)[1]
        truth, shape = exact_top(corpus.vectors, corpus.queries[:300]), f"{rows:,} x {dimension:,}"
        results = [
            _measure(kind, bench.scratch / f"{name} {shape}", corpus, truth)
            for name, kind in STORES.items()
        ]
        for measure in results[0]:
            ours, *peers = (result[measure] for result in results)
            if measure == "Recall@10":
                table.add(shape, measure, *(f"{found:.3f}" for found in (ours, *peers)))
            else:
                table.add(shape, measure, ours, *(f"{figure(t)} ({t / ours:.1f}x)" for t in peers))
    yield table
