"""Each feature through each interface, small and large, on text that nothing was tuned on."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from llama_index.core import QueryBundle
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode

from benchmarks.harness import (
    Bench,
    Corpus,
    Table,
    exact_top,
    rate_on_threads,
    recall,
    seconds,
    time_each,
)
from benchmarks.suites.frameworks import LangChain, LlamaIndex, LlamaLookup, Lookup, Row, rows_of
from hei_store import Collection, HEIVectorStore, Record
from hei_store.adapters.llama_index import HEIVectorStoreIndex

OPTIONS: dict[str, dict[str, Any]] = {
    "Filter, 50%": {"filter": {"year": {"$gte": 2012}}},
    "Hybrid": {"mode": "hybrid"},
    "MMR of 40": {"mmr": 0.5},
    "Best chunk per source": {"group_by": "$source"},
    "Window of 2": {"window": 2},
}
SEARCHES = {
    **{f"k={k}": {"k": k} for k in (1, 10, 100)},
    "Keyword": {"mode": "keyword"},
    **OPTIONS,
    "Those five together": {name: v for options in OPTIONS.values() for name, v in options.items()},
}
Search = Callable[[int], list[str]]  # from a question's number to ids


class Plain:
    """`Collection`. Each interface's `items` are made before the clock starts."""

    def __init__(self, path: Path, corpus: Corpus, model: Lookup) -> None:
        self.corpus, self.model, self.docs = corpus, model, Collection(path)

    def items(self, rows: list[Row]) -> list[Any]:
        vectors = np.array(self.model.embed_documents([text for _, text, _ in rows]), np.float32)
        return [
            Record(key, vector, text, metadata, metadata["source"])
            for (key, text, metadata), vector in zip(rows, vectors, strict=True)
        ]

    def add(self, items: list[Any]) -> None:
        self.docs.put(items)

    def delete(self, key: str) -> None:
        self.docs.delete([key])

    def searcher(self, **options: Any) -> Search:
        search, asked = partial(self.docs.search, **options), self.corpus
        return lambda n: [hit.id for hit in search(asked.queries[n], text=asked.questions[n])]

    def batch(self, count: int) -> object:
        return self.docs.search_many(self.corpus.queries[:count])


class ThroughLangChain(Plain):
    def __init__(self, path: Path, corpus: Corpus, model: Lookup) -> None:
        self.corpus, self.store = corpus, HEIVectorStore(model, path=path)
        self.docs = self.store.collection

    def items(self, rows: list[Row]) -> list[Any]:
        return list(map(LangChain.item, rows))

    def add(self, items: list[Any]) -> None:
        self.store.add_documents(items)

    def delete(self, key: str) -> None:
        self.store.delete([key])

    def searcher(self, **options: Any) -> Search:
        invoke = self.store.as_retriever(**options).invoke
        return lambda n: [document.id for document in invoke(self.corpus.questions[n])]

    def batch(self, count: int) -> object:
        return self.store.as_retriever(k=10).batch(self.corpus.questions[:count])


class ThroughLlamaIndex(Plain):
    def __init__(self, path: Path, corpus: Corpus, model: Lookup) -> None:
        self.corpus, self.model = corpus, model
        table = LlamaLookup(table=model, embed_batch_size=2048)
        self.index = HEIVectorStoreIndex(path=path, embed_model=table)
        self.docs = self.index.vector_store.client

    def items(self, rows: list[Row]) -> list[TextNode]:
        nodes = list(map(LlamaIndex.item, rows))
        for node in nodes:
            source = RelatedNodeInfo(node_id=node.metadata["source"])
            node.relationships[NodeRelationship.SOURCE] = source
        return nodes

    def add(self, items: list[Any]) -> None:
        self.index.insert_nodes(items)

    def delete(self, key: str) -> None:
        self.index.delete_nodes([key])

    def searcher(self, k: int, **options: Any) -> Search:
        retrieve = self.index.as_retriever(similarity_top_k=k, **options).retrieve

        def search(n: int) -> list[str]:
            question = self.corpus.questions[n]
            bundle = QueryBundle(question, embedding=self.model.embed_query(question))
            return [found.node_id for found in retrieve(bundle)]

        return search

    batch = None  # its retrievers have no such call


INTERFACES = {"Collection": Plain, "LangChain": ThroughLangChain, "LlamaIndex": ThroughLlamaIndex}


def _measure(kind: type[Plain], path: Path, corpus: Corpus) -> dict[str, Any]:
    model, rows, asked = Lookup(corpus), rows_of(corpus.texts), range(len(corpus.queries))
    interface, results = kind(path, corpus, model), {}

    def searcher(**options: Any) -> Search:
        return interface.searcher(**{"k": 10, "mode": "dense"} | options)

    def reopen() -> None:
        nonlocal interface
        interface = kind(path, corpus, model)
        searcher()(0)

    items, spent = interface.items(rows), model.spent
    results["Load, s"] = seconds(partial(interface.add, items)) - (model.spent - spent)
    interface.docs.close()
    results["Open and first query, s"] = seconds(reopen)
    for name, options in SEARCHES.items():
        results[name] = time_each(searcher(**options), asked, 1).percentiles
    truth = exact_top(corpus.vectors, corpus.queries)
    results["Recall@10"] = f"{recall(map(searcher(), asked), truth):.4f}"
    batches = [seconds(partial(interface.batch, 100)) for _ in range(5 * bool(interface.batch))]
    results["Batch of 100, ms a query"] = 10 * min(batches, default=np.nan)
    one, two = rate_on_threads(searcher(), asked)
    results["Two threads, times one"] = two / one
    new = interface.items(rows_of(corpus.questions[:300], len(rows)))
    results["Add one"] = time_each(lambda item: interface.add([item]), new).percentiles
    results["Delete one"] = time_each(interface.delete, [row[0] for row in rows[:300]]).percentiles
    for start in range(0, len(rows) // 2, 500):
        interface.add(items[start : start + 500])
    results["k=10 after rewriting half the rows"] = time_each(searcher(), asked, 1).percentiles
    interface.docs.close()
    return results


def run(bench: Bench) -> Iterator[Table]:
    name = "manuals" if (bench.vectors / "manuals.npy").exists() else "qqp"
    _measure(Plain, bench.scratch / "warm-up", bench.corpus(name, 20_000))
    for rows in (1000, None):
        corpus = bench.corpus(name, rows)
        columns = [
            _measure(kind, bench.scratch / f"{label} {rows}", corpus)
            for label, kind in INTERFACES.items()
        ]
        yield Table(
            f"{len(corpus.vectors):,} {name} rows: p50 / p95 / p99 ms unless stated",
            ["", *INTERFACES],
            [(measure, *(column[measure] for column in columns)) for measure in columns[0]],
        )
