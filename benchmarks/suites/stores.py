"""Our LangChain store beside the other stores' own clients, which spares them a framework's cost.

Every store keeps text and metadata with each vector, returns them, and writes to disk.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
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
        self.path, self.model = path, Lookup(corpus)
        self.open()

    def open(self) -> None:
        self.store = HEIVectorStore(self.model, path=self.path)
        self.close = self.store.close

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        pairs = zip(texts, vectors, strict=True)
        self.store.add_embeddings(pairs, metadatas=[{"n": int(n)} for n in ids], ids=ids)

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[str]:
        return [found.id for found in self.store.similarity_search_by_vector(query, k)]

    def filtered(self, _: None, query: np.ndarray, below: int) -> object:
        return self.store.similarity_search_by_vector(query, 10, filter={"n": {"$lt": below}})

    def delete(self, key: str) -> None:
        self.store.delete([key])


class Chroma:
    settings = (None,)  # its default of ef_search 100; a new one applies only after a restart

    def __init__(self, path: Path, _: Corpus) -> None:
        self.path = path
        self.open()

    def open(self) -> None:
        self.client = chroma_client(self.path)
        self.rows = self.client.get_or_create_collection("bench", configuration=COSINE)
        self.close = self.client.close

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        size = self.client.get_max_batch_size()
        for part in (slice(at, at + size) for at in range(0, len(ids), size)):
            self.rows.add(ids[part], vectors[part], [{"n": int(n)} for n in ids[part]], texts[part])

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[str]:
        return self.rows.query(query[None], n_results=k)["ids"][0]

    def filtered(self, _: None, query: np.ndarray, below: int) -> object:
        return self.rows.query(query[None], n_results=10, where={"n": {"$lt": below}})

    def delete(self, key: str) -> None:
        self.rows.delete([key])


class LanceDB:
    settings = 20, 40, 80, 160, 320  # ef, in a graph over 8-bit codes

    def __init__(self, path: Path, _: Corpus) -> None:
        self.path, self.database, self.can_filter = path, lancedb.connect(path), False

    def open(self) -> None:
        self.rows = lancedb.connect(self.path).open_table("bench")

    def close(self) -> None:
        del self.rows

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

    def search(self, ef: int, query: np.ndarray, k: int = 10, where: str = "") -> list[str]:
        asked = self.rows.search(query).distance_type("cosine").ef(max(ef, 2 * k)).refine_factor(2)
        asked = asked.where(where) if where else asked
        return asked.select(["id", "text", "n", "_distance"]).limit(k).to_arrow()["id"].to_pylist()

    def filtered(self, ef: int, query: np.ndarray, below: int) -> object:
        if not self.can_filter:  # on the warm-up call, which is not timed
            self.rows.create_index("n", config=BTree())
            self.can_filter = True
        return self.search(ef, query, where=f"n < {below}")

    def delete(self, key: str) -> None:
        self.rows.delete(f"id = '{int(key)}'")


class SqliteVec:
    settings = (None,)  # always exact

    def __init__(self, path: Path, corpus: Corpus) -> None:
        self.path = path
        self.columns = f"vector float[{corpus.vectors.shape[1]}], +text text, +metadata text"
        self.open()
        self.sql.execute(f"CREATE VIRTUAL TABLE bench USING vec0({self.columns})")

    def open(self) -> None:
        self.sql = apsw.Connection(str(self.path))
        self.sql.enable_load_extension(True)
        self.sql.load_extension(sqlite_vec.loadable_path())
        self.sql.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA mmap_size = 2000000000"
        ).fetchall()
        self.close = self.sql.close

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

    def filtered(self, _: None, query: np.ndarray, below: int) -> object:
        """A column to filter on slows its writes, so only this copy has one. It is not timed."""
        if not self.sql.table_exists(None, "copy"):
            self.sql.execute(
                f"CREATE VIRTUAL TABLE copy USING vec0({self.columns}, n integer);"
                "INSERT INTO copy(vector, text, metadata, n)"
                " SELECT vector, text, metadata, rowid FROM bench"
            )
        asked = "SELECT rowid, text, metadata FROM copy WHERE vector MATCH ? AND k = 10 AND n < ?"
        return self.sql.execute(asked, (query.data, below)).fetchall()

    def delete(self, key: str) -> None:
        with self.sql:
            self.sql.execute("DELETE FROM bench WHERE rowid = ?", (int(key),))


STORES = {"hei_store": Ours, "Chroma": Chroma, "LanceDB": LanceDB, "sqlite-vec": SqliteVec}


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
    results["Filtered to half, ms"] = median(partial(store.filtered, setting, below=rows // 2))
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
