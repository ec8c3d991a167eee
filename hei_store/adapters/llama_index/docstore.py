"""The docstore and the index store, in the collection's file and in step with its records."""

from asyncio import to_thread
from collections.abc import Mapping

from llama_index.core.data_structs.data_structs import IndexDict, IndexStruct
from llama_index.core.schema import BaseNode
from llama_index.core.storage.docstore.keyval_docstore import KVDocumentStore
from llama_index.core.storage.index_store.keyval_index_store import KVIndexStore

from hei_store.adapters.llama_index.filters import in_documents
from hei_store.adapters.llama_index.kvstore import HEIKVStore
from hei_store.adapters.llama_index.nodes import document_of, node_of, stamp_of
from hei_store.collection import Collection
from hei_store.errors import InputError

UNKNOWN_HASH = "unknown"  # matches no document, so one that has it is replaced
DEFAULT_INDEX_ID = "default"


class HEIDocumentStore(KVDocumentStore):
    """The docstore for a collection's own vector store.

    It reads the collection's nodes as well as the ones added to it, so neither is stored twice.
    A document's hash counts only while the collection has its chunks: however they were deleted,
    a refresh brings them back, and chunks that came without a hash are replaced, not doubled.
    """

    def __init__(self, collection: Collection) -> None:
        self._collection, self._values = collection, HEIKVStore(collection)
        super().__init__(self._values)

    @property
    def docs(self) -> dict[str, BaseNode]:
        return {record.id: node_of(record) for record in self._collection.records()} | super().docs

    def get_document(self, doc_id: str, raise_error: bool = True) -> BaseNode | None:
        node = super().get_document(doc_id, raise_error=False)
        node = node or next(map(node_of, self._collection.get([doc_id])), None)
        if node is None and raise_error:
            raise _missing(doc_id)
        return node

    def document_exists(self, doc_id: str) -> bool:
        return self.get_document(doc_id, raise_error=False) is not None

    def get_document_hash(self, doc_id: str) -> str | None:
        chunks = self._collection.records(in_documents(self._collection, [doc_id]), page_size=1)
        chunk = next(chunks, None)
        return (chunk and stamp_of(chunk)) or self.hash_without_stamp(doc_id, chunk is not None)

    def hash_without_stamp(self, doc_id: str, has_chunks: bool) -> str | None:
        entry = self._values.get(doc_id, self._metadata_collection) or {}
        if not has_chunks:
            return entry["doc_hash"] if "chunkless" in entry or "ref_doc_id" in entry else None
        # A pipeline that is fed chunks, not documents, may add to one document over many runs.
        return entry.get("doc_hash") or (None if self.ref_doc_exists(doc_id) else UNKNOWN_HASH)

    def stamps(self, doc_ids: list[str] | None = None) -> dict[str, str | None]:
        """For each of the documents that has chunks, the hash on its first, in one pass."""
        tree = None if doc_ids is None else in_documents(self._collection, doc_ids)
        stamps: dict[str, str | None] = {}
        for record in self._collection.records(tree):
            if (document := document_of(record)) not in stamps:
                stamps[document] = stamp_of(record)
        return stamps

    def get_all_document_hashes(self) -> dict[str, str]:
        """The id for each hash. It reads every record."""
        stamps = self.stamps()
        hashes = {
            key: entry["doc_hash"]
            for key, entry in self._values.get_all(self._metadata_collection).items()
            if entry.get("ref_doc_id", key) in stamps or "chunkless" in entry
        } | {key: stamped for key, stamped in stamps.items() if stamped}
        return {value: key for key, value in hashes.items()}

    def set_chunkless(self, hashes: Mapping[str, str]) -> None:
        """Set the hashes of documents that are meant to have no chunks, such as empty ones."""
        entries = [(key, {"doc_hash": value, "chunkless": True}) for key, value in hashes.items()]
        self._values.put_all(entries, self._metadata_collection)

    def delete_document(self, doc_id: str, raise_error: bool = True) -> None:
        """Delete what was added to the docstore under this id. The collection keeps its nodes."""
        if raise_error and not (self.get_document_hash(doc_id) or self.document_exists(doc_id)):
            raise _missing(doc_id)
        super().delete_document(doc_id, raise_error=False)

    def delete_ref_doc(self, ref_doc_id: str, raise_error: bool = True) -> None:
        if self.ref_doc_exists(ref_doc_id):
            super().delete_ref_doc(ref_doc_id)
        else:
            self.delete_document(ref_doc_id, raise_error)

    async def aget_document(self, doc_id: str, raise_error: bool = True) -> BaseNode | None:
        return await to_thread(self.get_document, doc_id, raise_error)

    async def adocument_exists(self, doc_id: str) -> bool:
        return await to_thread(self.document_exists, doc_id)

    async def aget_document_hash(self, doc_id: str) -> str | None:
        return await to_thread(self.get_document_hash, doc_id)

    async def aget_all_document_hashes(self) -> dict[str, str]:
        return await to_thread(self.get_all_document_hashes)

    async def adelete_document(self, doc_id: str, raise_error: bool = True) -> None:
        await to_thread(self.delete_document, doc_id, raise_error)

    async def adelete_ref_doc(self, ref_doc_id: str, raise_error: bool = True) -> None:
        await to_thread(self.delete_ref_doc, ref_doc_id, raise_error)


def _missing(doc_id: str) -> InputError:
    """LlamaIndex's callers expect a `ValueError`."""
    return InputError(f"There is no document or node {doc_id!r}.")


class HEIIndexStore(KVIndexStore):
    """The index store for a collection.

    Any collection is a vector index, so one that has no struct is given a blank one, and opening an
    index writes nothing.
    """

    def __init__(self, collection: Collection) -> None:
        self._records = collection
        super().__init__(HEIKVStore(collection))

    def index_structs(self) -> list[IndexStruct]:
        stored = super().index_structs()
        described = any(isinstance(struct, IndexDict) for struct in stored)
        return stored if described or (stored and not self._records.count()) else [*stored, blank()]

    def get_index_struct(self, struct_id: str | None = None) -> IndexStruct | None:
        stored = super().get_index_struct(struct_id)
        return blank() if stored is None and struct_id == DEFAULT_INDEX_ID else stored

    def add_index_struct(self, index_struct: IndexStruct) -> None:
        if index_struct != self.get_index_struct(index_struct.index_id):
            super().add_index_struct(index_struct)

    async def async_index_structs(self) -> list[IndexStruct]:
        return await to_thread(self.index_structs)

    async def aget_index_struct(self, struct_id: str | None = None) -> IndexStruct | None:
        return await to_thread(self.get_index_struct, struct_id)

    async def async_add_index_struct(self, index_struct: IndexStruct) -> None:
        await to_thread(self.add_index_struct, index_struct)


def blank() -> IndexDict:
    return IndexDict(index_id=DEFAULT_INDEX_ID)
