"""Filters beside Chroma, and hybrid search beside LanceDB."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import FTS, HnswSq
from langchain_chroma import Chroma

from benchmarks.harness import Bench, Corpus, Table, exact_top, recall, seconds, time_each
from benchmarks.suites.frameworks import COSINE, Lookup, chroma_client
from hei_store import Collection, HEIVectorStore

ROWS, ASKED, CHUNKS = 100_000, 300, 10
Case = Callable[
    [int], tuple[dict[str, Any], np.ndarray]
]  # a query's filter, and the rows it allows


def _columns(corpus: Corpus) -> dict[str, np.ndarray]:
    """Random metadata, and a "topic" that follows the vectors: the nearest of 20 rows."""
    rng, rows = np.random.default_rng(0), len(corpus.vectors)
    return {
        "tenant": rng.integers(100, size=rows),
        "half": rng.integers(2, size=rows),
        "stamp": rng.permutation(rows),
        "topic": (corpus.vectors @ corpus.vectors[:: rows // 20].T).argmax(1),
    }


def _cases(corpus: Corpus, columns: dict[str, np.ndarray]) -> dict[str, Case]:
    tenant, half, stamp, topic = columns.values()
    rows, nearest = len(stamp), exact_top(corpus.vectors, corpus.queries[:ASKED], 1)[:, 0]

    def between(i: int) -> tuple[dict[str, Any], np.ndarray]:
        low = i * rows // (2 * ASKED)
        bounds = [{"stamp": {"$gte": low}}, {"stamp": {"$lt": low + rows // 5}}]
        return {"$and": bounds}, (low <= stamp) & (stamp < low + rows // 5)

    def two_keys(i: int) -> tuple[dict[str, Any], np.ndarray]:
        both = [{"half": i % 2}, {"tenant": {"$gte": i % 90}}]
        return {"$and": both}, (half == i % 2) & (tenant >= i % 90)

    def elsewhere(i: int) -> tuple[dict[str, Any], np.ndarray]:
        own = int(topic[nearest[i]])
        return {"topic": {"$ne": own}}, topic != own

    def hidden(i: int) -> tuple[dict[str, Any], np.ndarray]:
        near = stamp[exact_top(corpus.vectors, corpus.queries[i : i + 1], 200)[0]]
        return {"stamp": {"$nin": near.tolist()}}, ~np.isin(stamp, near)

    return {
        "Equality, 1%": lambda i: ({"tenant": i % 100}, tenant == i % 100),
        "Equality, 50%": lambda i: ({"half": i % 2}, half == i % 2),
        "Range, 20%": between,
        "Two keys": two_keys,
        "Not the query's topic": elsewhere,
        "Not the 200 nearest": hidden,
    }


def _filters(corpus: Corpus, cases: dict[str, Case], ours: Any, chroma: Any) -> Table:
    table = Table(
        f"LangChain retriever with a filter, {len(corpus.vectors):,} rows, k = 10",
        ["Filter", "Ours, p50 / p95 / p99 ms", "Recall", "Chroma, ms", "Recall", "Times faster"],
    )
    scores = corpus.queries[:ASKED] @ corpus.vectors.T
    for name, case in cases.items():
        specs, masks = zip(*map(case, range(ASKED)), strict=True)
        truth = np.argpartition(np.where(masks, scores, -np.inf), -10)[:, -10:]
        results = []
        for store in (ours, chroma):
            invoke = store.as_retriever(search_kwargs={"k": 10}).invoke
            asked = list(zip(corpus.questions, specs, strict=False))
            timing = time_each(lambda pair, invoke=invoke: invoke(pair[0], filter=pair[1]), asked)
            found = recall(([item.id for item in items] for items in timing.results), truth)
            results.append((timing, f"{found:.4f}"))
        (fast, our_recall), (slow, their_recall) = results
        ratio = slow.median / fast.median
        table.add(name, fast.percentiles, our_recall, slow.median, their_recall, ratio)
    return table


def _hybrid(bench: Bench, corpus: Corpus, docs: Collection) -> Table:
    """LanceDB has both of its indexes, and returns ids and texts. Its fusion is by rank."""
    vectors = pa.FixedSizeListArray.from_arrays(corpus.vectors.ravel(), corpus.vectors.shape[1])
    data = pa.table({"id": np.arange(len(vectors)), "text": corpus.texts, "vector": vectors})
    lance = lancedb.connect(bench.scratch / "lance").create_table("docs", data)
    lance.create_index("vector", config=HnswSq(distance_type="cosine"))
    lance.create_index("text", config=FTS())

    def lance_hybrid(vector: np.ndarray, text: str) -> Any:
        query = lance.search(query_type="hybrid").vector(vector).text(text)
        return query.distance_type("cosine").select(["id", "text"]).limit(10).to_arrow()

    def lance_keyword(_: np.ndarray, text: str) -> Any:
        query = lance.search(text, query_type="fts")
        return query.select(["id", "text", "_score"]).limit(10).to_arrow()

    table = Table(
        "Natural questions, k = 10: p50 / p95 / p99 ms",
        ["Search", "Ours", "LanceDB", "Times faster"],
    )
    questions = (text.replace('"', "") for text in corpus.questions)  # syntax, to LanceDB
    asked = list(zip(corpus.queries, questions, strict=True))
    for mode, theirs in (("hybrid", lance_hybrid), ("keyword", lance_keyword)):
        fast = time_each(
            lambda pair, mode=mode: docs.search(pair[0], text=pair[1], mode=mode), asked
        )
        time_each(lambda pair, theirs=theirs: theirs(*pair), asked, 10)  # fills its index cache
        slow = time_each(lambda pair, theirs=theirs: theirs(*pair), asked)
        table.add(mode, fast.percentiles, slow.percentiles, slow.median / fast.median)
    return table


def _first_searches(corpus: Corpus, docs: Collection) -> Table:
    table, query = Table("First searches", ["Search", "Median ms"]), corpus.queries[0]
    first_uses, after_writes = [], []
    for _ in range(5):
        with Collection(docs.path) as fresh:
            fresh.search(query)
            first_uses.append(seconds(partial(fresh.search, query, filter={"tenant": 0})))
    for i, vector in enumerate(corpus.queries[:100]):
        docs.upsert([f"new {i}"], [vector], ["new"], [{"tenant": i}])
        after_writes.append(seconds(partial(docs.search, vector, filter={"tenant": i})))
    table.add("A key's first use after opening", 1000 * float(np.median(first_uses)))
    table.add("Filtered, right after a write", 1000 * float(np.median(after_writes)))
    return table


def run(bench: Bench) -> Iterator[Table]:
    corpus, path = bench.corpus("qqp", ROWS), bench.scratch / "docs.hei"
    columns, model = _columns(corpus), Lookup(corpus)
    ids = [str(row) for row in range(len(corpus.vectors))]
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    metadatas = [dict(zip(columns, row, strict=True)) for row in values]
    with Collection(path) as docs:
        sources = [f"doc {row // CHUNKS}" for row in range(len(ids))]
        docs.upsert(ids, corpus.vectors, corpus.texts, metadatas, sources)
        yield _hybrid(bench, corpus, docs)
        client = chroma_client(bench.scratch / "chroma")
        chroma = Chroma("docs", model, client=client, collection_configuration=COSINE)
        for start in range(0, len(ids), size := client.get_max_batch_size()):
            part = slice(start, start + size)
            chroma.add_texts(corpus.texts[part], metadatas[part], ids[part])
        with HEIVectorStore(model, path=path) as ours:
            yield _filters(corpus, _cases(corpus, columns), ours, chroma)
        client.close()
        yield _first_searches(corpus, docs)
