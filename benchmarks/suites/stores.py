"""Our LangChain store beside the other stores' own clients, which spares them a framework's cost.

Every store keeps text and metadata with each vector, returns them, and writes to disk.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import apsw  # many builds of Python cannot load SQLite extensions
import lancedb
import numpy as np
import pyarrow as pa
import sqlite_vec
from lancedb.index import BTree, HnswSq

from benchmarks import sets
from benchmarks.harness import Bench, Corpus, Table, exact_top, figure, recall, seconds, time_each
from benchmarks.suites.frameworks import COSINE, Lookup, chroma_client
from hei_store import HEIVectorStore

SHAPES = (1000, 384), (10_000, 384), (100_000, 384), (20_000, 768), (20_000, 1536)
TARGET = 0.99  # each peer searches at its cheapest setting that reaches this, or else its best


class Ours:
    settings = (None,)

    def __init__(self, path: Path, corpus: Corpus) -> None:
        self.store = HEIVectorStore(Lookup(corpus), path=path)

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        pairs = zip(texts, vectors, strict=True)
        self.store.add_embeddings(pairs, metadatas=[{"n": int(n)} for n in ids], ids=ids)

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[str]:
        return [found.id for found in self.store.similarity_search_by_vector(query, k)]

    def delete(self, key: str) -> None:
        self.store.delete([key])


class Chroma:
    settings = (None,)  # its default of ef_search 100; a new one applies only after a restart

    def __init__(self, path: Path, _: Corpus) -> None:
        self.client = chroma_client(path)
        self.rows = self.client.create_collection("bench", configuration=COSINE)

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        size = self.client.get_max_batch_size()
        for part in (slice(at, at + size) for at in range(0, len(ids), size)):
            self.rows.add(ids[part], vectors[part], [{"n": int(n)} for n in ids[part]], texts[part])

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[str]:
        return self.rows.query(query[None], n_results=k)["ids"][0]

    def delete(self, key: str) -> None:
        self.rows.delete([key])


class LanceDB:
    settings = 20, 40, 80, 160, 320  # ef, in a graph over 8-bit codes

    def __init__(self, path: Path, _: Corpus) -> None:
        self.database = lancedb.connect(path)

    @staticmethod
    def _table(ids: list[str], vectors: np.ndarray, texts: list[str]) -> pa.Table:
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return pa.table({"id": ids, "vector": column, "text": texts, "n": [*map(int, ids)]})

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        self.rows = self.database.create_table("bench", self._table(ids, vectors, texts))
        self.rows.create_index("vector", config=HnswSq(distance_type="cosine"))
        self.rows.create_index("id", config=BTree())

    def add(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        self.rows.add(self._table(ids, vectors, texts))

    def search(self, ef: int, query: np.ndarray, k: int = 10) -> list[str]:
        asked = self.rows.search(query).distance_type("cosine").ef(max(ef, 2 * k)).refine_factor(2)
        return asked.select(["id", "text", "n", "_distance"]).limit(k).to_arrow()["id"].to_pylist()

    def delete(self, key: str) -> None:
        self.rows.delete(f"id = '{int(key)}'")


class SqliteVec:
    settings = (None,)  # always exact

    def __init__(self, path: Path, corpus: Corpus) -> None:
        self.sql = apsw.Connection(str(path))
        self.sql.enable_load_extension(True)
        self.sql.load_extension(sqlite_vec.loadable_path())
        self.sql.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA mmap_size = 2000000000;"
            f"CREATE VIRTUAL TABLE bench USING vec0(vector float[{corpus.vectors.shape[1]}],"
            " +text text, +metadata text)"
        ).fetchall()

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        rows = zip(
            map(int, ids),
            map(memoryview, vectors),
            texts,
            (json.dumps({"n": n}) for n in ids),
            strict=True,
        )
        with self.sql:
            self.sql.executemany(
                "INSERT INTO bench(rowid, vector, text, metadata) VALUES (?, ?, ?, ?)", rows
            )

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[int]:
        asked = "SELECT rowid, text, metadata FROM bench WHERE vector MATCH ? AND k = ?"
        return [row[0] for row in self.sql.execute(asked, (query.data, k))]

    def delete(self, key: str) -> None:
        with self.sql:
            self.sql.execute("DELETE FROM bench WHERE rowid = ?", (int(key),))


STORES = {"hei_store": Ours, "Chroma": Chroma, "LanceDB": LanceDB, "sqlite-vec": SqliteVec}
MEASURES = "Load, s", "Search k=10, ms", "Search k=100, ms", "Add one, ms", "Delete one, ms"


def _measure(kind: type, path: Path, corpus: Corpus, truth: np.ndarray) -> list[float]:
    """The `MEASURES`, then the recall."""
    store, rows, queries = kind(path, corpus), len(corpus.vectors), corpus.queries[: len(truth)]
    loaded = seconds(partial(store.load, [*map(str, range(rows))], corpus.vectors, corpus.texts))
    for setting in store.settings:
        search = partial(store.search, setting)
        if (found := recall(map(search, queries), truth)) >= TARGET:
            break
    searches = [
        min(time_each(partial(search, k=k), queries, 0.3).median for _ in range(3))
        for k in (10, 100)
    ]
    new = [([str(rows + n)], queries[[n]], [corpus.questions[n]]) for n in range(51)]
    added = time_each(lambda _: store.add(*new.pop()), range(50))
    deleted = time_each(store.delete, [*map(str, range(50))])
    return [loaded, *searches, added.median, deleted.median, found]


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
        *times, recalls = zip(*results, strict=True)
        for measure, (ours, *peers) in zip(MEASURES, times, strict=True):
            table.add(shape, measure, ours, *(f"{figure(t)} ({t / ours:.1f}x)" for t in peers))
        table.add(shape, "Recall@10", *(f"{found:.3f}" for found in recalls))
    yield table
