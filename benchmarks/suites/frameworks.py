"""Each framework's own calls, on us and on Chroma. The model is a table, and is not timed."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chromadb
import numpy as np
from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import QueryBundle, StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode
from llama_index.vector_stores.chroma import ChromaVectorStore

from benchmarks.harness import Bench, Corpus, Table, exact_top, figure, recall, seconds, time_each
from hei_store.adapters import langchain, llama_index
from hei_store.local_model import LocalModel

ROWS = 100_000
DEPTHS = 1, 10, 100
SINGLE_WRITES = 100
ROUNDS = 3
COSINE = {"hnsw": {"space": "cosine"}}  # Chroma's other settings are its defaults
Row = tuple[str, str, dict[str, Any]]  # an id, a text and its metadata


class Lookup(Embeddings):
    """Gives lists of floats, as real models do. `spent` is the seconds it took over passages."""

    def __init__(self, corpus: Corpus) -> None:
        self.spent, self._vectors = 0.0, np.vstack([corpus.vectors, corpus.queries])
        self._rows = {text: row for row, text in enumerate(corpus.texts + corpus.questions)}
        self._questions = dict(zip(corpus.questions, corpus.queries.tolist(), strict=True))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        start = time.perf_counter()
        # The only unknown texts are those of our model check.
        vectors = self._vectors[[self._rows.get(text, 0) for text in texts]].tolist()
        self.spent += time.perf_counter() - start
        return vectors

    def embed_query(self, text: str) -> list[float]:
        return self._questions.get(text) or self.embed_documents([text])[0]


class LlamaLookup(BaseEmbedding):
    table: Any

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self.table.embed_documents(texts)

    def _get_query_embedding(self, query: str) -> list[float]:
        return self.table.embed_query(query)

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self.table.embed_query(query)

    _get_text_embedding = _get_query_embedding


def chroma_client(path: Path) -> Any:
    return chromadb.PersistentClient(path, chromadb.Settings(anonymized_telemetry=False))


class LangChain:
    """One store, driven through LangChain."""

    def __init__(self, ours: bool, path: Path, model: Lookup) -> None:
        self.ours, self.path, self.model = ours, path, model

    @staticmethod
    def item(row: Row) -> Document:
        return Document(row[1], id=row[0], metadata=row[2])

    def open(self, documents: list[Document] | None = None) -> None:
        if self.ours:
            self.store = langchain.HEIVectorStore.from_documents(
                documents or [], self.model, path=self.path
            )
            self.close = self.store.close
        else:
            client = chroma_client(self.path)
            options = {"client": client, "collection_configuration": COSINE}
            self.store = (
                Chroma.from_documents(documents, self.model, **options)
                if documents
                else Chroma(embedding_function=self.model, **options)
            )
            self.close = client.close

    def add(self, document: Document) -> None:
        self.store.add_documents([document])

    def delete(self, key: str) -> None:
        self.store.delete([key])

    def retriever(self, k: int, mmr: bool = False) -> Callable[[str], list[str]]:
        options = {"k": k, "fetch_k": 4 * k} if mmr else {"k": k}
        search_type = "mmr" if mmr else "similarity"
        invoke = self.store.as_retriever(search_type=search_type, search_kwargs=options).invoke
        return lambda question: [document.id for document in invoke(question)]


class LlamaIndex:
    """One store, driven through LlamaIndex."""

    def __init__(self, ours: bool, path: Path, model: Lookup) -> None:
        self.ours, self.path, self.model = ours, path, model

    @staticmethod
    def item(row: Row) -> TextNode:
        key, text, metadata = row
        return TextNode(
            id_=key, text=text, metadata=metadata, excluded_embed_metadata_keys=list(metadata)
        )

    def open(self, nodes: list[TextNode] | None = None) -> None:
        model = LlamaLookup(table=self.model, embed_batch_size=2048)
        if self.ours:
            store = llama_index.HEIVectorStore(path=self.path)
            self.close = store.close
        else:
            client = chroma_client(self.path)
            store = ChromaVectorStore(
                client.get_or_create_collection("bench", configuration=COSINE)
            )
            self.close = client.close
        context = StorageContext.from_defaults(vector_store=store)
        self.index = VectorStoreIndex(nodes or [], storage_context=context, embed_model=model)

    def add(self, node: TextNode) -> None:
        self.index.insert_nodes([node])

    def delete(self, key: str) -> None:
        self.index.delete_nodes([key])

    def retriever(self, k: int, mmr: bool = False) -> Callable[[str], list[str]]:
        retrieve = self.index.as_retriever(
            similarity_top_k=k, vector_store_query_mode="mmr" if mmr else "default"
        ).retrieve
        return lambda question: [
            found.node_id
            for found in retrieve(QueryBundle(question, embedding=self.model.embed_query(question)))
        ]


class OwnIndex(LlamaIndex):
    """Our index class, which writes all of the nodes at once."""

    def open(self, nodes: list[TextNode] | None = None) -> None:
        model = LlamaLookup(table=self.model, embed_batch_size=2048)
        self.index = llama_index.HEIVectorStoreIndex(nodes, path=self.path, embed_model=model)
        self.close = self.index.close


Driver = LangChain | LlamaIndex


def rows_of(texts: list[str], start: int = 0) -> list[Row]:
    return [
        (str(row), text, {"source": f"{row // 10}.txt", "year": 2000 + row % 25})
        for row, text in enumerate(texts, start)
    ]


def _load(driver: Driver, rows: list[Row]) -> float:
    items, spent = list(map(driver.item, rows)), driver.model.spent
    elapsed = seconds(partial(driver.open, items))
    return elapsed - (driver.model.spent - spent)


def _reopen(driver: Driver, question: str) -> float:
    driver.close()
    return seconds(driver.open) + seconds(lambda: driver.retriever(10)(question))


def _add_times(table: Table, what: str, times: list[float]) -> None:
    ours, theirs = times
    table.add(what, ours, theirs, f"{figure(theirs / ours)}x")


def _compare(kind: type[Driver], corpus: Corpus, scratch: Path) -> Table:
    model, questions, rows = Lookup(corpus), corpus.questions, rows_of(corpus.texts)
    warm_up, ours, theirs = (
        kind(name != "chroma", scratch / f"{kind.__name__}-{name}", model)
        for name in ("warm-up", "hei", "chroma")
    )
    _load(warm_up, rows[:20_000])  # compiling is timed on its own
    warm_up.retriever(10, mmr=True)(questions[0])
    warm_up.close()

    both = ours, theirs
    title = f"Through {kind.__name__}: {len(rows):,} qqp rows, default settings"
    table = Table(title, ["", "hei_store", "Chroma", "Times faster"])
    loads = [_load(driver, rows) for driver in both]
    _add_times(table, "Load, s", loads)
    if kind is LlamaIndex:
        own_index = OwnIndex(True, scratch / "own-index", model)
        _add_times(table, "Load with HEIVectorStoreIndex, s", [_load(own_index, rows), loads[1]])
        own_index.close()
    _add_times(table, "Open and first query, s", [_reopen(d, questions[0]) for d in both])
    for k, mmr in [*((k, False) for k in DEPTHS), (10, True)]:
        retrievers = [driver.retriever(k, mmr) for driver in both]
        # The stores take turns, and each keeps its best round, so that noise favours neither.
        rounds = [[time_each(r, questions, 0.5).median for r in retrievers] for _ in range(ROUNDS)]
        what = f"{'MMR' if mmr else 'Retrieve'} k={k}, median ms"
        _add_times(table, what, np.min(rounds, axis=0).tolist())
    # An application embeds each question first, which leaves the processor's caches cold.
    embed, retrievers = LocalModel().embed_query, [driver.retriever(10) for driver in both]
    rounds = [[time_each(r, questions, 1, embed).median for r in retrievers] for _ in range(ROUNDS)]
    _add_times(table, "Retrieve k=10 after the model, median ms", np.min(rounds, axis=0).tolist())
    truth = exact_top(corpus.vectors, corpus.queries)
    recalls = [recall(map(driver.retriever(10), questions), truth) for driver in both]
    table.add("Recall@10", *(f"{found:.4f}" for found in recalls), "")

    new, doomed = (
        rows_of(questions[:SINGLE_WRITES], len(rows)),
        [r[0] for r in rows[:SINGLE_WRITES]],
    )
    adds = [time_each(driver.add, list(map(kind.item, new))).median for driver in both]
    _add_times(table, "Add one, median ms", adds)
    _add_times(table, "Delete one, median ms", [time_each(d.delete, doomed).median for d in both])
    for driver in both:
        driver.close()
    return table


def run(bench: Bench) -> Iterator[Table]:
    corpus = bench.corpus("qqp", ROWS)
    for kind in (LangChain, LlamaIndex):
        yield _compare(kind, corpus, bench.scratch)
