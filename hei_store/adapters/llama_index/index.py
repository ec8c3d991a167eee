"""`HEIVectorStoreIndex`: a `VectorStoreIndex` whose whole state is in one file."""

import os
from asyncio import to_thread
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from hashlib import sha256
from typing import Any, Self

from llama_index.core import Settings, StorageContext, VectorStoreIndex
from llama_index.core.async_utils import asyncio_run
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.callbacks import CallbackManager
from llama_index.core.data_structs.data_structs import IndexDict
from llama_index.core.embeddings.utils import EmbedType, resolve_embed_model
from llama_index.core.ingestion import arun_transformations, run_transformations
from llama_index.core.schema import BaseNode, Document, IndexNode, MetadataMode, TransformComponent
from llama_index.core.storage.docstore.types import RefDocInfo
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from hei_store.adapters.common import Closing, Location, check_writable, closed_on_error, threaded
from hei_store.adapters.llama_index.docstore import HEIDocumentStore, listed_ids, remove_outdated
from hei_store.adapters.llama_index.embeddings import embedder_of
from hei_store.adapters.llama_index.filters import unsplit
from hei_store.adapters.llama_index.index_store import blank
from hei_store.adapters.llama_index.nodes import document_of, records_of, stamp
from hei_store.adapters.llama_index.search import HEIRetriever, MaxSimRetriever, take_store_options
from hei_store.adapters.llama_index.store import HEIVectorStore
from hei_store.embedding.job import Job
from hei_store.model.batches import check_records
from hei_store.model.checks import Array, listed, names, whole_number
from hei_store.model.errors import InputError
from hei_store.model.plain import mended
from hei_store.model.records import Record


class HEIVectorStoreIndex(VectorStoreIndex, Closing):
    """Opens the index at `path`, or a new one in memory, and adds any `nodes` to it.

    Each write is all or nothing, and a document replaces any earlier one with its id. A file
    records which model made its vectors, and another is a `MismatchError`. That costs four
    embeddings before the first write or vector search; `check_model=False` skips it. `options` are
    `HEIVectorStore`'s.
    """

    _vector_store: HEIVectorStore

    def __init__(
        self,
        nodes: Sequence[BaseNode] | None = None,
        *,
        path: Location = None,
        embed_model: EmbedType | None = None,
        check_model: bool = True,
        objects: Sequence[IndexNode] | None = None,
        storage_context: StorageContext | None = None,
        transformations: list[TransformComponent] | None = None,
        callback_manager: CallbackManager | None = None,
        insert_batch_size: int = 2048,
        use_async: bool = False,
        show_progress: bool = False,
        store_nodes_override: bool = False,  # has no effect: the docstore reads every node anyway
        **options: Any,
    ) -> None:
        if isinstance(nodes, str | os.PathLike):
            raise InputError(f"The first argument is a list of nodes. Use path={str(nodes)!r}.")
        model = resolve_embed_model(embed_model or Settings.embed_model, callback_manager)
        self._check_model = check_model
        with ExitStack() as on_error:
            if storage_context is None:
                checked = model if check_model else None
                store = HEIVectorStore(path, embed_model=checked, **options)
                on_error.callback(store.close)
                storage_context = store.storage_context()
            else:
                store = _ours(storage_context.vector_store)
                for name in options.keys() | ({"path"} if path is not None else set()):
                    raise InputError(f"Give {name} to the storage context's HEIVectorStore.")
                if check_model:
                    store.client.expect_model(embedder_of(model))
            structs = storage_context.index_store.index_structs()
            super().__init__(
                use_async=use_async,
                embed_model=model,
                insert_batch_size=whole_number("insert_batch_size", insert_batch_size),
                objects=objects,
                index_struct=next((s for s in structs if type(s) is IndexDict), blank()),
                storage_context=storage_context,
                callback_manager=callback_manager,
                transformations=transformations,
                show_progress=show_progress,
            )
            self._own_docstore = store.docstore  # `_docstore` may be the user's own
            if nodes or objects:
                self.insert_nodes([*(nodes or ()), *(objects or ())])
            on_error.pop_all()

    @classmethod
    def from_documents(
        cls,
        documents: Sequence[Document],
        storage_context: StorageContext | None = None,
        show_progress: bool = False,
        callback_manager: CallbackManager | None = None,
        transformations: list[TransformComponent] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Open an index and add to it. Other documents that it already holds are kept."""
        kwargs |= {"callback_manager": callback_manager, "transformations": transformations}
        index = cls(storage_context=storage_context, show_progress=show_progress, **kwargs)
        with closed_on_error(index) if storage_context is None else nullcontext():
            index._put_documents("index_construction", documents, {})
        return index

    @classmethod
    def from_vector_store(
        cls,
        vector_store: BasePydanticVectorStore,
        embed_model: EmbedType | None = None,
        **kwargs: Any,
    ) -> Self:
        kwargs["storage_context"] = _ours(vector_store).storage_context()
        return cls(embed_model=embed_model, **kwargs)

    @property
    def vector_store(self) -> HEIVectorStore:
        return self._vector_store

    def _check(self, model: Any) -> None:
        if self._check_model:
            self._vector_store.client.use_model(embedder_of(model))

    def _check_ready(self) -> None:
        check_writable(self._vector_store.client)
        self._check(self._embed_model)

    # Reading

    def as_retriever(self, **kwargs: Any) -> BaseRetriever:
        """Takes the options of `HEIVectorStore.query` beside those of `VectorIndexRetriever`.

        A name that neither they nor an engine knows is an `InputError`. Every filter given holds.
        """
        options = kwargs["vector_store_kwargs"] = take_store_options(kwargs)
        if kwargs.get("node_ids") is not None and not names("node_ids", kwargs["node_ids"]):
            kwargs["doc_ids"] = []  # to the store, no node ids would mean every node
        kwargs.setdefault("callback_manager", self._callback_manager)
        kwargs.setdefault("object_map", self._object_map)
        kind = MaxSimRetriever if options.get("mode") == "maxsim" else HEIRetriever
        retriever = kind(self, **kwargs)
        if retriever._needs_embedding():
            self._check(retriever._embed_model)
        return retriever

    @property
    def ref_doc_info(self) -> dict[str, RefDocInfo]:
        """Each document's chunks in order, and the first one's metadata. It reads every record."""
        chunks: dict[str, list[tuple[int, str, dict[str, Any]]]] = defaultdict(list)
        for record in self._vector_store.client.records():
            chunks[document_of(record)].append((record.position or 0, record.id, record.metadata))
        return {
            source: RefDocInfo([key for _, key, _ in sorted(own)], min(own)[2])
            for source, own in chunks.items()
        }

    # Writing nodes

    def insert_nodes(self, nodes: Sequence[BaseNode], **insert_kwargs: Any) -> None:
        with self._callback_manager.as_trace("insert_nodes"):
            self._put(nodes, ())

    async def ainsert_nodes(self, nodes: Sequence[BaseNode], **insert_kwargs: Any) -> None:
        with self._callback_manager.as_trace("insert_nodes"):
            await self._aput(nodes, ())

    def _put(self, nodes: Sequence[BaseNode], documents: Sequence[Document]) -> None:
        """Write the nodes, as the only chunks of these documents."""
        if self._use_async:
            asyncio_run(self._aput(nodes, documents))
        else:
            self._job(nodes, documents).run(self._embed_model.get_text_embedding_batch)

    async def _aput(self, nodes: Sequence[BaseNode], documents: Sequence[Document]) -> None:
        model = self._embed_model
        at_once = max(1, self._insert_batch_size // model.embed_batch_size)
        if model.num_workers and model.num_workers > 1:
            at_once = min(at_once, model.num_workers)
        job = await to_thread(self._job, nodes, documents)
        await job.arun(model.aget_text_embedding_batch, at_once)

    def _job(self, nodes: Sequence[BaseNode], documents: Sequence[Document]) -> Job:
        """The job that embeds and writes the nodes. Bad ones are refused before it is paid for."""
        nodes = listed("nodes", nodes)
        self._validate_serializable(nodes)
        records, waiting, texts = [], [], []
        for record, node in zip(records_of(nodes), nodes, strict=True):
            if not record.vector.size:
                if not (text := node.get_content(MetadataMode.EMBED)):
                    continue  # services refuse empty text
                waiting.append(record)
                texts.append(text)
            records.append(record)
        if waiting:
            check_records(records)
        self._check_ready()

        def write(vectors: Array) -> None:
            for record, vector in zip(waiting, vectors, strict=True):
                record.vector = vector
            self._write(records, documents)

        def describe(row: int) -> str:
            return f"The embedding of {waiting[row].id!r}"

        size = min(self._insert_batch_size, self._embed_model.embed_batch_size)
        return Job(self._vector_store.client, texts, size, write, describe=describe)

    def _write(self, records: list[Record], documents: Sequence[Document]) -> None:
        collection, hashes = self._vector_store.client, _hashes_of(documents)
        chunkless = stamp(records, hashes) if hashes else {}
        # A pipeline or another index may have put copies of the old nodes in the docstore.
        ours = self._own_docstore
        is_shared = not (isinstance(self._docstore, HEIDocumentStore) and ours.is_unused())
        replaced = ours.stamps(list(hashes)) if is_shared and hashes else {}
        collection.put(records, replacing=list(hashes))
        if hashes and (old := unsplit(collection, hashes.keys() - {r.id for r in records})):
            collection.delete(record.id for record in old)
        if is_shared:
            ours.update_copies(records)
            indexes, current = self._storage_context.index_store, {d.hash for d in documents}
            remove_outdated(self._docstore, indexes, replaced, lambda made: made not in current)
        if is_shared or chunkless:
            ours.note_written(list(hashes), chunkless)

    # Writing documents

    def insert(self, document: Document, **insert_kwargs: Any) -> None:
        self._put_documents("insert", [document], insert_kwargs)

    async def ainsert(self, document: Document, **insert_kwargs: Any) -> None:
        await self._aput_documents("ainsert", [document], insert_kwargs)

    def update_ref_doc(self, document: Document, **update_kwargs: Any) -> None:
        """Replace a document. A reader sees its old chunks or its new ones."""
        self.insert(document, **update_kwargs.get("insert_kwargs", {}))

    async def aupdate_ref_doc(self, document: Document, **update_kwargs: Any) -> None:
        await self.ainsert(document, **update_kwargs.get("insert_kwargs", {}))

    def refresh_ref_docs(self, documents: Sequence[Document], **options: Any) -> list[bool]:
        """Write the documents that are new or changed, all at once, and say which they were."""
        stale, flags = self._stale(documents)
        self._put_documents("refresh_ref_docs", stale, options.get("insert_kwargs", {}))
        return flags

    async def arefresh_ref_docs(self, documents: Sequence[Document], **options: Any) -> list[bool]:
        stale, flags = await to_thread(self._stale, documents)
        await self._aput_documents("arefresh_ref_docs", stale, options.get("insert_kwargs", {}))
        return flags

    def _stale(self, documents: Sequence[Document]) -> tuple[list[Document], list[bool]]:
        """The documents that are new or changed, and a flag for each of those given."""
        documents = _checked(documents)
        hashes, ours = _hashes_of(documents), self._own_docstore
        stamps = ours.stamps(list(hashes))
        stored = {k: stamps.get(k) or ours.hash_without_stamp(k, k in stamps) for k in hashes}
        changed = {key for key in hashes if hashes[key] != stored[key]}
        return [d for d in documents if d.id_ in changed], [d.id_ in changed for d in documents]

    def _put_documents(self, trace: str, documents: Sequence[Document], options: Any) -> None:
        """Transform the documents with these options, and write their chunks."""
        with self._callback_manager.as_trace(trace):
            if documents := _checked(documents):
                self._check_ready()  # transformations may call models too
                options = {"show_progress": self._show_progress} | options
                nodes = run_transformations(documents, self._transformations, **options)
                self._put(nodes, documents)

    async def _aput_documents(
        self, trace: str, documents: Sequence[Document], options: Any
    ) -> None:
        with self._callback_manager.as_trace(trace):
            if documents := _checked(documents):
                await to_thread(self._check_ready)
                options = {"show_progress": self._show_progress} | options
                nodes = await arun_transformations(documents, self._transformations, **options)
                await self._aput(nodes, documents)

    # Deleting

    def delete_ref_doc(
        self, ref_doc_id: str, delete_from_docstore: bool = False, **delete_kwargs: Any
    ) -> None:
        """Delete a document's chunks, and a pipeline's copy of it, which would be left stale.

        Its other nodes in the docstore, which other indexes may need, go only if that is asked.
        """
        self._vector_store.delete_unchecked(ref_doc_id, **delete_kwargs)
        docstore, indexes = self._docstore, self._storage_context.index_store
        if delete_from_docstore:
            docstore.delete_ref_doc(ref_doc_id, raise_error=False)
        elif not (docstore.get_ref_doc_info(ref_doc_id) or ref_doc_id in listed_ids(indexes)):
            docstore.delete_document(ref_doc_id, raise_error=False)

    def delete_nodes(
        self, node_ids: list[str], delete_from_docstore: bool = False, **delete_kwargs: Any
    ) -> None:
        if delete_from_docstore and delete_kwargs.get("filters") is not None:
            node_ids = [n.node_id for n in self._vector_store.get_nodes(node_ids, **delete_kwargs)]
        self._vector_store.delete_nodes(node_ids, **delete_kwargs)
        for key in node_ids if delete_from_docstore else ():
            self._docstore.delete_document(key, raise_error=False)

    adelete_ref_doc = threaded(delete_ref_doc)
    adelete_nodes = threaded(delete_nodes)

    def close(self) -> None:
        self._vector_store.close()


def _ours(store: BasePydanticVectorStore) -> HEIVectorStore:
    if not isinstance(store, HEIVectorStore):
        raise InputError(f"This index needs a HEIVectorStore, not {type(store).__name__}.")
    return store


def _checked(documents: Sequence[Document]) -> list[Document]:
    """Check the documents, and copy any with lone surrogates to mend it, so that it hashes."""
    documents = listed("documents", documents)
    for row, document in enumerate(documents):
        if not isinstance(document, BaseNode):
            raise InputError(f"Row {row} is a {type(document).__name__}, not a Document.")
        if isinstance(document, Document) and (text := mended(document.text)) != document.text:
            documents[row] = document.model_copy()
            documents[row].set_content(text)
    return documents


def _hashes_of(documents: Sequence[Document]) -> dict[str, str]:
    """Each document's hash. Documents that share an id, such as pages, count as one."""
    hashes: dict[str, str] = {}
    for document in documents:
        key, own = document.id_, document.hash
        hashes[key] = sha256((hashes[key] + own).encode()).hexdigest() if key in hashes else own
    return hashes
