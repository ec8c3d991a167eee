"""The docstore, in the collection's file and in step with its records."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from llama_index.core.data_structs import IndexDict
from llama_index.core.schema import BaseNode
from llama_index.core.storage.docstore import BaseDocumentStore
from llama_index.core.storage.docstore.keyval_docstore import KVDocumentStore
from llama_index.core.storage.index_store.types import BaseIndexStore

from hei_store.adapters.common import threaded
from hei_store.adapters.llama_index.filters import unsplit
from hei_store.adapters.llama_index.index_store import HEIIndexStore
from hei_store.adapters.llama_index.kvstore import HEIKVStore, Value
from hei_store.adapters.llama_index.nodes import document_of, node_of, stamp_of
from hei_store.collection import Collection
from hei_store.model.errors import InputError
from hei_store.model.records import Record

UNKNOWN_HASH = "unknown"  # matches no document, so one that has it is replaced


class HEIDocumentStore(KVDocumentStore):
    """The docstore for a collection's own vector store.

    It reads the collection's nodes as well as the ones added to it, so neither is stored twice.

    LlamaIndex skips a document whose hash the docstore knows. So a hash is reported only while the
    collection has the document's chunks, or the docstore has nodes of it for another index. A
    refresh then restores chunks that were deleted, and replaces any that came without a hash.

    The hash comes from the *stamp* on the chunks, or else from the document's entry here. An entry
    may be marked "chunkless" (the document is meant to have no chunks), "whole" (it is in the
    docstore unsplit, and had no chunks) or "dropped" (an index deleted it from the docstore, while
    the collection kept its chunks).
    """

    def __init__(self, collection: Collection) -> None:
        self._collection, self._values = collection, HEIKVStore(collection)
        self._indexes = HEIIndexStore(collection)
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

    def _chunks(self, doc_ids: list[str], page_size: int) -> Iterator[Record]:
        chunks = self._collection.records({"$source": {"$in": doc_ids}}, page_size=page_size)
        return chain(unsplit(self._collection, doc_ids), chunks)

    def _entry(self, doc_id: str) -> Value:
        return self._values.get(doc_id, self._metadata_collection) or {}

    def get_document_hash(self, doc_id: str) -> str | None:
        entry = self._entry(doc_id)
        if "whole" in entry or ("doc_hash" in entry and self.ref_doc_exists(doc_id)):
            return str(entry["doc_hash"])  # another index's nodes decide, not the chunks
        if (chunk := next(self._chunks([doc_id], 1), None)) and "dropped" in entry:
            return UNKNOWN_HASH
        return (chunk and stamp_of(chunk)) or self.hash_without_stamp(doc_id, chunk is not None)

    def hash_without_stamp(self, doc_id: str, has_chunks: bool) -> str | None:
        """The hash of a document whose chunks, if it has any, carry no stamp."""
        entry = self._entry(doc_id)
        if not has_chunks:
            return entry["doc_hash"] if "chunkless" in entry or "ref_doc_id" in entry else None
        # A pipeline may be fed one document's chunks over many runs. Given a hash for the
        # document, each run would delete the earlier chunks.
        return entry.get("doc_hash") or (None if self.ref_doc_exists(doc_id) else UNKNOWN_HASH)

    def set_document_hash(self, doc_id: str, doc_hash: str) -> None:
        entry = self._entry(doc_id)
        old = entry.get("doc_hash")
        if old not in (None, doc_hash) and self.ref_doc_exists(doc_id):
            # LlamaIndex leaves the old nodes in the docstore if the vector store holds the text.
            remove_outdated(self, self._indexes, [doc_id], lambda made_from: made_from == old)
        whole = {"whole": True} if "whole" in entry and old == doc_hash else {}
        self._values.put(doc_id, {"doc_hash": doc_hash} | whole, self._metadata_collection)

    def add_documents(
        self,
        docs: Sequence[BaseNode],
        allow_update: bool = True,
        batch_size: int | None = None,
        store_text: bool = True,
    ) -> None:
        super().add_documents(docs, allow_update, batch_size, store_text)
        if hashes := {node.node_id: node.hash for node in docs if node.source_node is None}:
            chunked = self.stamps(list(hashes))
            self._mark("whole", {key: hashes[key] for key in hashes if key not in chunked})

    def is_unused(self) -> bool:
        """Whether nothing has been added to it."""
        return self._values.is_empty(self._metadata_collection)

    def update_copies(self, records: list[Record]) -> None:
        """Replace any nodes that were added to the docstore under these records' ids."""
        copies = self._values.get_many([record.id for record in records], self._node_collection)
        self.add_documents([node_of(record) for record in records if record.id in copies])

    def stamps(self, doc_ids: list[str] | None = None) -> dict[str, str | None]:
        """The hash on the first chunk of each of these documents, or of all, that has chunks."""
        stamps: dict[str, str | None] = {}
        for record in (
            self._collection.records() if doc_ids is None else self._chunks(doc_ids, 1000)
        ):
            if (document := document_of(record)) not in stamps:
                stamps[document] = stamp_of(record)
        return stamps

    def get_all_document_hashes(self) -> dict[str, str]:
        """The id for each hash. It reads every record."""
        stamps, listed = self.stamps(), listed_ids(self._indexes)
        hashes = {
            key: entry["doc_hash"]
            for key, entry in self._values.get_all(self._metadata_collection).items()
            # A pipeline may delete the ids that it finds here, so other indexes' are left out.
            if "doc_hash" in entry and (key in stamps or key not in listed)
            if entry.get("ref_doc_id", key) in stamps or entry.keys() & {"chunkless", "whole"}
        } | {key: stamped for key, stamped in stamps.items() if stamped}
        return {value: key for key, value in hashes.items()}

    def note_written(self, doc_ids: list[str], chunkless: Mapping[str, str]) -> None:
        """Drop the old hashes of replaced documents, and note those of any that have no chunks."""
        entries = self._values.get_many(doc_ids, self._metadata_collection)
        copies = self._values.get_many(list(entries), self._node_collection)
        outdated = [key for key in entries if key not in copies and not self.ref_doc_exists(key)]
        self._values.delete_all(outdated, self._metadata_collection)
        self._mark("chunkless", chunkless)

    def _mark(self, mark: str, hashes: Mapping[str, str]) -> None:
        entries = [(key, {"doc_hash": value, mark: True}) for key, value in hashes.items()]
        self._values.put_all(entries, self._metadata_collection)

    def delete_document(self, doc_id: str, raise_error: bool = True) -> None:
        """Delete what was added to the docstore under this id. The collection keeps its chunks."""
        if raise_error and not (self.get_document_hash(doc_id) or self.document_exists(doc_id)):
            raise _missing(doc_id)
        super().delete_document(doc_id, raise_error=False)
        # The async methods of a `DocumentSummaryIndex` leave a summary's vector behind.
        if self._collection.get([doc_id]) and doc_id in self._indexes.summary_ids():
            self._collection.delete([doc_id])

    def delete_ref_doc(self, ref_doc_id: str, raise_error: bool = True) -> None:
        if self.ref_doc_exists(ref_doc_id):
            super().delete_ref_doc(ref_doc_id)
        else:
            self.delete_document(ref_doc_id, raise_error)
        if any(self._chunks([ref_doc_id], 1)):
            self._values.put(ref_doc_id, {"dropped": True}, self._metadata_collection)

    async_add_documents = threaded(add_documents)
    aset_document_hash = threaded(set_document_hash)
    aget_document = threaded(get_document)
    adocument_exists = threaded(document_exists)
    aget_document_hash = threaded(get_document_hash)
    aget_all_document_hashes = threaded(get_all_document_hashes)
    adelete_document = threaded(delete_document)
    adelete_ref_doc = threaded(delete_ref_doc)


def _missing(doc_id: str) -> InputError:
    """LlamaIndex's callers expect a `ValueError`."""
    return InputError(f"There is no document or node {doc_id!r}.")


def remove_outdated(
    docstore: BaseDocumentStore,
    indexes: BaseIndexStore,
    doc_ids: Iterable[str],
    is_outdated: Callable[[str | None], bool],
) -> None:
    """Delete these documents' nodes, such as a hierarchy's parents, if made from an old hash.

    A node that a summary, keyword, tree or other index lists is left for that index to replace.
    """
    outdated = []
    for doc_id in doc_ids:
        info = docstore.get_ref_doc_info(doc_id)
        for key in *(info.node_ids if info else ()), doc_id:
            node = docstore.get_document(key, raise_error=False)
            if node and is_outdated((node.source_node or node).hash):
                outdated.append(key)
    for key in set(outdated) - listed_ids(indexes) if outdated else ():
        docstore.delete_document(key, raise_error=False)


def listed_ids(indexes: BaseIndexStore) -> set[str]:
    """Every string in the structs of indexes other than vector ones, and so each id they list."""
    structs = [struct for struct in indexes.index_structs() if type(struct) is not IndexDict]
    return {text for struct in structs for text in _strings(json.loads(struct.to_json()))}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)
