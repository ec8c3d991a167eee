"""`HEIVectorStore`: a collection behind LangChain's vector store interface."""

from asyncio import to_thread
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from numpy.typing import ArrayLike

from hei_store.adapters import common
from hei_store.adapters.common import Location, Settings, closed_on_error, threaded
from hei_store.adapters.langchain.documents import (
    DEFAULT,
    SOURCE_KEY,
    Ids,
    Keys,
    Metadatas,
    batch_of,
    columns_of,
    document_of,
    names_of,
    source_of,
)
from hei_store.adapters.langchain.embeddings import embedder_of
from hei_store.adapters.langchain.filters import DocumentFilter, tree_of
from hei_store.adapters.langchain.handle import Handle
from hei_store.adapters.langchain.record_manager import Listed, claimed
from hei_store.adapters.langchain.search import HEIRetriever, Scored, Search, options_for
from hei_store.adapters.langchain.sources import SourceKey, agreed_keys, checked_keys, sources_named
from hei_store.embedding.job import Job
from hei_store.embedding.journal import outliving
from hei_store.model import metadata
from hei_store.model.batches import Batch
from hei_store.model.checks import listed, whole_number
from hei_store.model.errors import InputError
from hei_store.model.plain import mended

type Pairs = Iterable[tuple[str, ArrayLike]]  # each text, with its vector


class HEIVectorStore(VectorStore, Handle):
    """A LangChain vector store in one file, or in memory if there is no `path`.

    A file records which model made its vectors, and another is a `MismatchError`. That costs four
    embeddings at the first add or vector search; `check_model=False` skips it. Without an
    `embedding`, only keyword search and the methods that take vectors work. The `settings` are
    `Collection`'s, and `store.collection` is that collection. `path` may also be a collection that
    is already open, which then stays its owner's to close.

    `source_key` is the metadata that identifies a document: "source", unless it names another key
    or several, such as `("tenant", "source")`. The collection records it, and refuses another.
    """

    def __init__(
        self,
        embedding: Embeddings | None = None,
        path: Location = None,
        collection: str = "default",
        *,
        check_model: bool = True,
        source_key: SourceKey = None,
        **settings: Unpack[Settings],
    ) -> None:
        if embedding is not None and not hasattr(embedding, "embed_query"):
            raise InputError(
                f"embedding must be a LangChain Embeddings, not {type(embedding).__name__}."
                ' To name a file, use path="docs.hei".'
            )
        self._embedding, self.check_model, keys = embedding, check_model, checked_keys(source_key)
        checks = check_model and path is not None
        embedder = embedder_of(embedding) if checks and embedding is not None else None
        opened = common.open_collection(path, collection, embedder, settings, "embedding")
        self.collection, self._owns_collection = opened
        with closed_on_error(self):
            self._keys = agreed_keys(self.collection, keys)

    @property
    def embeddings(self) -> Embeddings | None:
        return self._embedding

    @property
    def _model(self) -> Embeddings:
        if self._embedding is None:
            raise InputError("This store has no model to embed text. Open it with embedding=.")
        return self._embedding

    @property
    def source_key(self) -> Keys:
        """Read each time, since another handle may have recorded it or cleared the collection."""
        self._keys = agreed_keys(self.collection, self._keys)
        return self._keys or DEFAULT

    # Opening a store and adding to it. What it already holds is kept.

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], embedding: Embeddings, metadatas: Metadatas = None, **kwargs: Any
    ) -> Self:
        batch, options = batch_of(texts, metadatas, kwargs.pop("ids", None)), _add_options(kwargs)
        store = cls(embedding, **kwargs)
        with closed_on_error(store), outliving(store.collection, batch.texts):
            store._add(batch, options)
        return store

    @classmethod
    async def afrom_texts(
        cls, texts: Iterable[str], embedding: Embeddings, metadatas: Metadatas = None, **kwargs: Any
    ) -> Self:
        batch = await to_thread(batch_of, texts, metadatas, kwargs.pop("ids", None))
        options, store = _add_options(kwargs), await to_thread(cls, embedding, **kwargs)
        with closed_on_error(store), outliving(store.collection, batch.texts):
            await store._aadd(batch, options)
        return store

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Embeddings, **kwargs: Any
    ) -> Self:
        texts, metadatas, kwargs["ids"] = columns_of(documents, kwargs.get("ids"))
        return cls.from_texts(texts, embedding, metadatas, **kwargs)

    @classmethod
    async def afrom_documents(
        cls, documents: Iterable[Document], embedding: Embeddings, **kwargs: Any
    ) -> Self:
        texts, metadatas, kwargs["ids"] = await to_thread(columns_of, documents, kwargs.get("ids"))
        return await cls.afrom_texts(texts, embedding, metadatas, **kwargs)

    @classmethod
    def from_embeddings(
        cls,
        text_embeddings: Pairs,
        embedding: Embeddings | None = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        options = _add_options(kwargs)
        with closed_on_error(cls(embedding, **kwargs)) as store:
            store.add_embeddings(text_embeddings, metadatas, ids, **options)
        return store

    # Adding

    def add_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add all of the documents or none, replacing any with the same ids. Return the ids.

        The model is given `batch_size` texts at a time. With `replace_sources=True`, these become
        the only chunks of their sources.
        """
        return self._add(batch_of(*columns_of(documents, ids)), kwargs)

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        return self._add(batch_of(texts, metadatas, ids), kwargs)

    def add_embeddings(
        self, text_embeddings: Pairs, metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """`add_texts` for pairs of a text and its vector."""
        pairs = listed("text_embeddings", text_embeddings)
        if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
            raise InputError("add_embeddings takes pairs, as from zip(texts, vectors).")
        batch = batch_of([text for text, _ in pairs], metadatas, ids)
        self._job(batch, **kwargs).give([vector for _, vector in pairs])
        return list(batch.ids)

    async def aadd_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        batch = await to_thread(lambda: batch_of(*columns_of(documents, ids)))
        return await self._aadd(batch, kwargs)

    async def aadd_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        return await self._aadd(await to_thread(batch_of, texts, metadatas, ids), kwargs)

    aadd_embeddings = threaded(add_embeddings)

    def _add(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        self._job(batch, **options).run(lambda texts: self._model.embed_documents(texts))
        return list(batch.ids)

    async def _aadd(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        job = await to_thread(self._job, batch, **options)
        await job.arun(lambda texts: self._model.aembed_documents(texts))
        return list(batch.ids)

    def _job(
        self,
        batch: Batch,
        /,
        batch_size: int = 512,
        replace_sources: bool = False,
        current_time: object = None,  # TimeWeightedVectorStoreRetriever passes on its own option
        **unknown: object,
    ) -> Job:
        """The job that embeds a batch, and then writes all of it in one transaction."""
        for name in unknown:
            raise InputError(f"Unknown option {name!r}. Use ids, batch_size or replace_sources.")
        common.check_writable(self.collection)
        if (keys := self.source_key) != DEFAULT:
            decoded = metadata.loads_all(list(batch.metadatas))
            batch = replace(batch, sources=[source_of(values, keys) for values in decoded])
        replacing = {s for s in batch.sources if s is not None} if replace_sources else ()
        write = partial(self.collection.write, claimed(batch), replacing=replacing)
        texts = [text or "" for text in batch.texts]
        return Job(self.collection, texts, whole_number("batch_size", batch_size), write)

    # Searching. Every method takes every option, and raises an `InputError` for an unknown one.

    def as_retriever(self, **kwargs: Any) -> HEIRetriever:
        """Takes `search_type` and `search_kwargs`, or any search option directly."""
        tags = kwargs.pop("tags", None) or self._get_retriever_tags()
        return HEIRetriever(vectorstore=self, tags=tags, **kwargs)

    def _answer(self, query: str, search: Search, relevance: bool = False) -> Scored:
        vector = self._model.embed_query(mended(query)) if search.needs_vector else None
        return search.run(self.collection, vector, relevance)

    async def _aanswer(self, query: str, search: Search, relevance: bool = False) -> Scored:
        vector = await self._model.aembed_query(mended(query)) if search.needs_vector else None
        return await to_thread(search.run, self.collection, vector, relevance)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return partial(Search(None).relevance, self.collection.config.metric)

    def search(self, query: str, search_type: str, **kwargs: Any) -> list[Document]:
        """`search_type` is one of LangChain's three, or "hybrid" or "keyword"."""
        return self.similarity_search(query, **options_for(search_type, kwargs))

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return [found for found, _ in self.similarity_search_with_score(query, k, **kwargs)]

    def similarity_search_with_score(self, query: str, k: int = 4, **kwargs: Any) -> Scored:
        """A score is the true similarity, and higher is better."""
        return self._answer(query, Search(query, k, **kwargs))

    def similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        """Scores run from 0 to 1. By default they are the cosine, clamped."""
        return self._answer(query, Search(query, k, **kwargs), relevance=True)

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        """Pick from the best `fetch_k` that pass the filter, or the best `k` if that is more."""
        return self.similarity_search(query, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs)

    async def asearch(self, query: str, search_type: str, **kwargs: Any) -> list[Document]:
        return await self.asimilarity_search(query, **options_for(search_type, kwargs))

    async def asimilarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return [found for found, _ in await self.asimilarity_search_with_score(query, k, **kwargs)]

    async def asimilarity_search_with_score(self, query: str, k: int = 4, **kwargs: Any) -> Scored:
        return await self._aanswer(query, Search(query, k, **kwargs))

    async def asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        return await self._aanswer(query, Search(query, k, **kwargs), relevance=True)

    async def amax_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        return await self.asimilarity_search(
            query, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs
        )

    # Some of LangChain's own retrievers call the private names.
    _similarity_search_with_relevance_scores = similarity_search_with_relevance_scores
    _asimilarity_search_with_relevance_scores = asimilarity_search_with_relevance_scores

    # Searching by vector. The inherited async forms run these on a thread.

    def similarity_search_by_vector(
        self, embedding: ArrayLike, k: int = 4, **kwargs: Any
    ) -> list[Document]:
        scored = self.similarity_search_with_score_by_vector(embedding, k, **kwargs)
        return [found for found, _ in scored]

    def similarity_search_with_score_by_vector(
        self, embedding: ArrayLike, k: int = 4, **kwargs: Any
    ) -> Scored:
        return Search(None, k, **kwargs).run(self.collection, embedding)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: ArrayLike,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        return self.similarity_search_by_vector(
            embedding, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs
        )

    asimilarity_search_with_score_by_vector = threaded(similarity_search_with_score_by_vector)

    # The rest. The inherited async forms run these on a thread.

    def get_by_ids(self, ids: Sequence[Any], /) -> list[Document]:
        """The documents with these ids, in the same order. Unknown ids are left out."""
        return [document_of(record) for record in self.collection.get(names_of("ids", ids))]

    def count(self, filter: DocumentFilter = None) -> int:
        return self.collection.count(tree_of(filter))

    def facets(self, key: str, filter: DocumentFilter = None) -> dict[Any, int]:
        """How many matching documents have each value of a metadata key, most common first."""
        return common.facets(self.collection, key, tree_of(filter), SOURCE_KEY)

    def delete(
        self,
        ids: Ids = None,
        *,
        filter: DocumentFilter = None,
        sources: Iterable[Any] | None = None,
        **unknown: Any,
    ) -> bool:
        """Delete the documents that meet every condition given. With none, raise an `InputError`.

        With several keys in `source_key`, a source is a tuple of their values. A name alone means
        every document of that name.

        Returns True even if nothing matched, since `index()` takes False for a failure.
        """
        for name in unknown:
            raise InputError(f"delete has no argument {name!r}. Use ids, filter or sources.")
        if isinstance(ids, Listed):
            ids = ids.doomed()
        if sources is not None:
            sources = sources_named(self.collection, self.source_key, "sources", sources)
        keys = None if ids is None else names_of("ids", ids)
        self.collection.delete(keys, filter=tree_of(filter), sources=sources)
        return True

    def clear(self) -> None:
        """Delete every document, and what any `HEIRecordManager` remembers of them."""
        keys = self.source_key
        self.collection.clear()
        agreed_keys(self.collection, keys)


def _add_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take from `kwargs` those that are for the add, and leave those for opening the store."""
    return {name: kwargs.pop(name) for name in ("batch_size", "replace_sources") if name in kwargs}
