"""Our store and the peers', each through its own client and behind the same calls.

Every store keeps text and metadata with each vector, returns them, and writes to disk.
"""

import json
from functools import cache
from itertools import batched
from pathlib import Path

import apsw  # many builds of Python cannot load SQLite extensions
import lancedb
import numpy as np
import pyarrow as pa
import qdrant_edge as edge
import sqlite_vec
import zvec
from lancedb.index import BTree, HnswSq

from benchmarks.harness import Corpus
from benchmarks.indexes import zvec_effort, zvec_field
from benchmarks.suites.frameworks import COSINE, chroma_client
from hei_store import Collection


class Ours:
    settings = (None,)

    def __init__(self, path: Path, _: Corpus) -> None:
        self.path = path
        self.open()

    def open(self) -> None:
        self.rows = Collection(self.path)
        self.close = self.rows.close

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        self.rows.upsert(ids, vectors, texts, [{"n": int(n)} for n in ids])

    add = load

    def search(self, _: None, query: np.ndarray, k: int = 10) -> list[str]:
        return [found.id for found in self.rows.search(query, k)]

    def filtered(self, _: None, query: np.ndarray, below: int) -> object:
        return self.rows.search(query, 10, {"n": {"$lt": below}})

    def delete(self, key: str) -> None:
        self.rows.delete([key])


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


class Zvec:
    settings = 16, 24, 32, 48, 64, 96, 128, 192, 256  # ef

    def __init__(self, path: Path, corpus: Corpus) -> None:
        ranges = zvec.InvertIndexParam(enable_range_optimization=True)
        fields = [
            zvec.FieldSchema("text", zvec.DataType.STRING),
            zvec.FieldSchema("n", zvec.DataType.INT64, index_param=ranges),
        ]
        schema = zvec.CollectionSchema("bench", fields, zvec_field(corpus.vectors.shape[1]))
        self.path, self.efforts = str(path), cache(zvec_effort)
        self.rows = zvec.create_and_open(self.path, schema)

    def open(self) -> None:
        self.rows = zvec.open(self.path)

    def close(self) -> None:
        self.rows.close()

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        self.add(ids, vectors, texts)
        self.rows.optimize()

    def add(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        """Neither this nor Qdrant Edge is asked to flush, so their writes may not be on disk."""
        for part in batched(zip(ids, vectors, texts, strict=True), 1000, strict=False):
            self.rows.insert(
                [zvec.Doc(n, None, {"vector": v}, {"text": t, "n": int(n)}) for n, v, t in part]
            )

    def search(
        self, ef: int, query: np.ndarray, k: int = 10, where: str | None = None
    ) -> list[str]:
        asked = zvec.Query("vector", vector=query, param=self.efforts(max(ef, k)))
        return [found.id for found in self.rows.query(asked, topk=k, filter=where)]

    def filtered(self, ef: int, query: np.ndarray, below: int) -> object:
        return self.search(ef, query, where=f"n < {below}")

    def delete(self, key: str) -> None:
        self.rows.delete(key)


class QdrantEdge:
    settings = 16, 24, 32, 48, 64, 96, 128, 192, 256  # ef, in a graph over 8-bit codes

    def __init__(self, path: Path, corpus: Corpus) -> None:
        path.mkdir()
        config = edge.EdgeConfig(
            edge.EdgeVectorParams(corpus.vectors.shape[1], edge.Distance.Cosine),
            on_disk_payload=False,
            quantization_config=edge.ScalarQuantizationConfig(
                edge.ScalarType.Int8, always_ram=True
            ),
            optimizers=edge.EdgeOptimizersConfig(default_segment_number=1),
        )
        self.path, self.rows = str(path), edge.EdgeShard.create(str(path), config)
        self.rows.update(
            edge.UpdateOperation.create_field_index("n", edge.PayloadSchemaType.Integer)
        )

    def open(self) -> None:
        self.rows = edge.EdgeShard.load(self.path)

    def close(self) -> None:
        self.rows.close()

    def load(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        self.add(ids, vectors, texts)
        self.rows.optimize()

    def add(self, ids: list[str], vectors: np.ndarray, texts: list[str]) -> None:
        for part in batched(zip(map(int, ids), vectors, texts, strict=True), 1000, strict=False):
            points = [edge.Point(n, v.tolist(), {"text": t, "n": n}) for n, v, t in part]
            self.rows.update(edge.UpdateOperation.upsert_points(points))

    def search(self, ef: int, query: np.ndarray, k: int = 10, where: object = None) -> list[int]:
        codes = edge.QuantizationSearchParams(rescore=True, oversampling=1.5)
        asked = edge.SearchRequest(
            edge.Query.Nearest(query.tolist()),
            k,
            filter=where,
            params=edge.SearchParams(hnsw_ef=ef, quantization=codes),
            with_payload=True,
        )
        return [(found.id, found.payload)[0] for found in self.rows.search(asked)]

    def filtered(self, ef: int, query: np.ndarray, below: int) -> object:
        where = edge.Filter([edge.FieldCondition("n", range=edge.RangeFloat(lt=below))])
        return self.search(ef, query, where=where)

    def delete(self, key: str) -> None:
        self.rows.update(edge.UpdateOperation.delete_points([int(key)]))


STORES = {
    "hei_store": Ours,
    "zvec": Zvec,
    "Qdrant Edge": QdrantEdge,
    "Chroma": Chroma,
    "LanceDB": LanceDB,
    "sqlite-vec": SqliteVec,
}
