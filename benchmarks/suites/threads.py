"""Searching on two threads, and in batches. With no peer to import, it runs free-threaded too."""

import sys
from collections.abc import Iterator
from functools import partial
from hashlib import sha256

from benchmarks.harness import Bench, Table, rate_on_threads, seconds
from hei_store import Collection, HEIIndex

SIZES = 1000, 10_000, 190_000


def run(bench: Bench) -> Iterator[Table]:
    table = Table(
        f"Queries a second, {'with' if sys._is_gil_enabled() else 'without'} the GIL",
        ["Interface", "Rows", "One thread", "Two threads, times one", "One batch, times one"],
    )
    for rows in SIZES:
        vectors, texts, queries, _ = bench.corpus("qqp", rows)
        index = HEIIndex.build(vectors)
        with Collection(bench.scratch / f"{rows}.hei") as docs:
            numbers = range(len(vectors))
            docs.upsert(map(str, numbers), vectors, texts, [{"n": n} for n in numbers])
            for name, search, batch in (
                ("HEIIndex", index.search, index.search),
                ("Collection", docs.search, docs.search_many),
            ):
                one, two = rate_on_threads(search, queries)
                at_once = len(queries) / min(seconds(partial(batch, queries)) for _ in range(5))
                table.add(name, len(vectors), one, two / one, at_once / one)
    # Hashing also releases the GIL, and shows what two cores give a pure kernel.
    one, two = rate_on_threads(lambda block: sha256(block).digest(), [bytes(2**20)] * 200)
    table.add("Hashing 1 MB", "-", one, two / one, "-")
    yield table
