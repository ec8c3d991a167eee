"""`HEIVectorStore`: opening a collection for LangChain, and writing to it."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, cast

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import run_in_executor
from numpy.typing import ArrayLike

from hei_store.adapters.langchain.claims import Listed, claimed
from hei_store.adapters.langchain.documents import (
    DEFAULT,
    Keys,
    batch_of,
    batch_of_texts,
    document_of,
    names_of,
    source_of,
)
from hei_store.adapters.langchain.embeddings import embedder_of
from hei_store.adapters.langchain.filters import DocumentFilter, tree_of
from hei_store.adapters.langchain.resuming import resuming
from hei_store.adapters.langchain.searchable import Searchable
from hei_store.adapters.langchain.sources import SourceKey, agreed_keys, checked_keys, sources_named
from hei_store.adapters.opening import (
    Closing,
    Location,
    Settings,
    check_writable,
    closed_on_error,
    open_collection,
    refuse_unknown,
)
from hei_store.adapters.threaded import threaded
from hei_store.embedding.job import Job
from hei_store.model import metadata
from hei_store.model.batches import Batch
from hei_store.model.checks import listed, whole_number
from hei_store.model.errors import InputError

Ids = Iterable[Any] | None
Metadatas = Iterable[Mapping[str, Any] | None] | None


class HEIVectorStore(Searchable, Closing):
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
        refuse_unknown(settings, "embedding")
        if embedding is not None and not hasattr(embedding, "embed_query"):
            raise InputError(
                f"embedding must be a LangChain Embeddings, not {type(embedding).__name__}."
                ' To name a file, use path="docs.hei".'
            )
        self._keys, self.check_model = checked_keys(source_key), check_model
        unchecked = embedding is None or path is None or not check_model
        embedder = None if unchecked else embedder_of(cast(Embeddings, embedding))
        opened, self._owns_collection = open_collection(path, collection, embedder, settings)
        super().__init__(opened, embedding)
        with closed_on_error(self):
            self._keys = agreed_keys(opened, self._keys)

    @property
    def source_key(self) -> Keys:
        """Read each time, since another handle may have recorded it or cleared the collection."""
        self._keys = agreed_keys(self.collection, self._keys)
        return self._keys or DEFAULT

    # Opening and adding at once

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        embedding: Embeddings,
        metadatas: Metadatas = None,
        *,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        """Open a store and add to it. What it already holds is kept."""
        return cls._holding(batch_of_texts(texts, metadatas, ids), embedding, kwargs)

    @classmethod
    def from_documents(
        cls, documents: Iterable[Document], embedding: Embeddings, *, ids: Ids = None, **kwargs: Any
    ) -> Self:
        """Open a store and add to it. What it already holds is kept."""
        return cls._holding(batch_of(documents, ids), embedding, kwargs)

    @classmethod
    def from_embeddings(
        cls,
        text_embeddings: Iterable[tuple[str, ArrayLike]],
        embedding: Embeddings | None = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        """`from_texts` for pairs of a text and its vector."""
        options = _take_add_options(kwargs)
        with closed_on_error(cls(embedding, **kwargs)) as store:
            store.add_embeddings(text_embeddings, metadatas, ids, **options)
        return store

    @classmethod
    async def afrom_texts(
        cls,
        texts: Iterable[str],
        embedding: Embeddings,
        metadatas: Metadatas = None,
        *,
        ids: Ids = None,
        **kwargs: Any,
    ) -> Self:
        batch = await run_in_executor(None, batch_of_texts, texts, metadatas, ids)
        return await cls._aholding(batch, embedding, kwargs)

    @classmethod
    async def afrom_documents(
        cls, documents: Iterable[Document], embedding: Embeddings, *, ids: Ids = None, **kwargs: Any
    ) -> Self:
        batch = await run_in_executor(None, batch_of, documents, ids)
        return await cls._aholding(batch, embedding, kwargs)

    @classmethod
    def _holding(cls, batch: Batch, embedding: Embeddings, kwargs: dict[str, Any]) -> Self:
        options = _take_add_options(kwargs)
        with closed_on_error(cls(embedding, **kwargs)) as store, resuming(store.collection, batch):
            store._add(batch, options)
        return store

    @classmethod
    async def _aholding(cls, batch: Batch, embedding: Embeddings, kwargs: dict[str, Any]) -> Self:
        options = _take_add_options(kwargs)
        store = await run_in_executor(None, cls, embedding, **kwargs)
        with closed_on_error(store), resuming(store.collection, batch):
            await store._aadd(batch, options)
        return store

    # Adding

    def add_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add all of the documents or none, replacing any with the same ids. Return the ids.

        The model is given `batch_size` texts at a time. With `replace_sources=True`, these become
        the only chunks of their sources.
        """
        return self._add(batch_of(documents, ids), kwargs)

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        return self._add(batch_of_texts(texts, metadatas, ids), kwargs)

    def add_embeddings(
        self,
        text_embeddings: Iterable[tuple[str, ArrayLike]],
        metadatas: Metadatas = None,
        ids: Ids = None,
        **kwargs: Any,
    ) -> list[str]:
        """`add_texts` for pairs of a text and its vector."""
        pairs = listed("text_embeddings", text_embeddings)
        if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
            raise InputError("add_embeddings takes pairs, as from zip(texts, vectors).")
        batch = batch_of_texts([text for text, _ in pairs], metadatas, ids)
        self._job(batch, **kwargs).give([vector for _, vector in pairs])
        return list(batch.ids)

    async def aadd_documents(
        self, documents: Iterable[Document], ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        return await self._aadd(await run_in_executor(None, batch_of, documents, ids), kwargs)

    async def aadd_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        batch = await run_in_executor(None, batch_of_texts, texts, metadatas, ids)
        return await self._aadd(batch, kwargs)

    aadd_embeddings = threaded(add_embeddings)

    def _add(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        self._job(batch, **options).run(lambda texts: self._model.embed_documents(texts))
        return list(batch.ids)

    async def _aadd(self, batch: Batch, options: dict[str, Any]) -> list[str]:
        job = await run_in_executor(None, self._job, batch, **options)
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
        check_writable(self.collection)
        if (keys := self.source_key) != DEFAULT:
            decoded = metadata.loads_all(list(batch.metadatas))
            batch = replace(batch, sources=[source_of(values, keys) for values in decoded])
        replacing = {s for s in batch.sources if s is not None} if replace_sources else ()
        write = partial(self.collection.write, claimed(batch), replacing=replacing)
        texts = [text or "" for text in batch.texts]
        return Job(self.collection, texts, whole_number("batch_size", batch_size), write)

    # The rest. The inherited async forms run these on a thread.

    def get_by_ids(self, ids: Sequence[Any], /) -> list[Document]:
        """The documents with these ids, in the same order. Unknown ids are left out."""
        return [document_of(record) for record in self.collection.get(names_of("ids", ids))]

    def count(self, filter: DocumentFilter = None) -> int:
        return self.collection.count(tree_of(filter))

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

    def close(self) -> None:
        if self._owns_collection:
            self.collection.close()

    def __copy__(self) -> Self:
        """Another handle on the same records, with the same model. Each is closed on its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), collection=copy(self.collection), _owns_collection=True)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self if self._owns_collection else copy(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.collection!r})"


def _take_add_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in ("batch_size", "replace_sources") if name in kwargs}
