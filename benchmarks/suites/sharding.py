"""What sharding costs: fan-out time and memory at 1, 2 and 4 shards, on two local Ray nodes.

The nodes share this machine's cores, so this shows overhead, and no gain from more machines.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import ray

from benchmarks.harness import Bench, Corpus, Table, exact_top, recall, seconds, time_each
from hei_store import Collection, ShardedCollection
from hei_store.sharding import calls
from tests.sharding.cluster import two_nodes

BATCH = 10_000


def private_megabytes(_: object) -> float:
    """The calling process's own memory, without libraries and Ray's shared object store."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def memory(suffix: str) -> float:
    actors = [actor for name, actor in calls.running().items() if name.endswith(suffix)]
    return float(np.mean(ray.get([a.__ray_call__.remote(private_megabytes) for a in actors])))


def load(store: Collection, corpus: Corpus) -> None:
    with store.bulk():
        for start in range(0, len(corpus.vectors), BATCH):
            rows = slice(start, start + BATCH)
            ids = map(str, range(len(corpus.vectors))[rows])
            store.upsert(ids, corpus.vectors[rows], corpus.texts[rows])


def run(bench: Bench) -> Iterator[Table]:
    corpus = bench.corpus("qqp", 200_000)
    rows, truth = len(corpus.vectors), exact_top(corpus.vectors, corpus.queries)
    speed = Table(
        f"Fan-out: qqp, {rows:,} rows, k=10, two Ray nodes on one machine",
        ["store", "load, s", "recall", "ms, p50 / p95 / p99", "overhead, ms", "hybrid, ms"],
    )
    sizes = Table(
        "Private memory of each actor, reopened and after dense searches",
        ["shards", "rows a shard", "shard, MB", "of which before searching", "coordinator, MB"],
    )

    def searches(store: Collection) -> tuple[float, float, str]:
        timing = time_each(store.search, corpus.queries)
        found = ([hit.id for hit in hits] for hits in timing.results)
        return timing.median, recall(found, truth), timing.percentiles

    def hybrid(store: Collection) -> float:
        pairs = list(zip(corpus.queries, corpus.questions, strict=True))
        return time_each(lambda pair: store.search(pair[0], text=pair[1]), pairs, 2).median

    with Collection(bench.scratch / "single.hei") as single:
        loading = seconds(partial(load, single, corpus))
        baseline, *quality = searches(single)
        speed.add("one file", loading, *quality, "-", hybrid(single))
    with two_nodes():
        for shards in (1, 2, 4):
            store = ShardedCollection(bench.scratch, shards=shards)
            loading = seconds(partial(load, store, corpus))
            store.stop()
            store = ShardedCollection(bench.scratch)
            idle = memory(".hei")
            median, *quality = searches(store)
            sizes.add(shards, rows // shards, memory(".hei"), idle, memory("coordinator"))
            label = f"{shards} shard{'s' * (shards > 1)}"
            speed.add(label, loading, *quality, median - baseline, hybrid(store))
            store.drop()
    yield speed
    yield sizes
