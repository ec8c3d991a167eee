"""Syncing chunks that the caller has already made: records, documents or nodes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.embedding.vectors import NO_VECTOR
from hei_store.ingest.engine import Source, Sync, SyncReport, digest_of
from hei_store.model.batches import check_records
from hei_store.model.checks import as_floats, checked_text, listed, names
from hei_store.model.errors import InputError
from hei_store.model.records import Record

if TYPE_CHECKING:
    from langchain_core.documents import Document
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.schema import BaseNode

    from hei_store.adapters import langchain, llama_index


def sync(
    collection: Collection,
    records: Iterable[Record],
    embedder: Embedder,
    *,
    name: str,
    keep: Iterable[str] = (),
    dry_run: bool = False,
    check_model: bool = True,
) -> SyncReport:
    """Make `records` the only rows of the sync called `name`. No other rows are touched.

    Each source is replaced whole or not at all, so after an interruption just call it again. Every
    record needs a source. One with an empty vector is embedded, unless its text is already stored;
    one with an empty id is given a stable id. The sources in `keep`, such as those that you failed
    to load, are not removed. Any other that is absent is, so no records at all empties the sync.

    With `check_model=False`, a collection that has recorded no model takes any, and records none.
    """
    owner, kept = "name:" + checked_text("A sync's name", name), set(names("keep", keep))
    records = listed("records", records)
    for key, count in Counter(record.id for record in records if record.id).items():
        if count > 1:
            raise InputError(f"The id {key!r} is given {count} times.")
    chunks: dict[str, list[Record]] = {}
    contents: dict[str, list[str]] = {}  # a digest of each chunk, by source
    for row, (record, fields) in enumerate(zip(records, check_records(records), strict=True)):
        vector = NO_VECTOR if record.vector is None else as_floats(record.vector, f"Row {row}")
        if record.source is None:
            raise InputError(f"Row {row} has no source.")
        if record.text is None and not vector.size:
            raise InputError(f"Row {row} has neither a text nor a vector.")
        chunk = record if vector is record.vector else replace(record, vector=vector)
        chunks.setdefault(record.source, []).append(chunk)
        contents.setdefault(record.source, []).append(digest_of(tuple(fields), vector.tobytes()))
    sources = [Source(key, digest_of(contents[key]), chunks[key].copy) for key in chunks]
    payloads = any(record.payload for record in records)
    run = Sync(collection, owner, dry_run=dry_run, payloads=payloads, check_model=check_model)
    return run.run(sources, embedder, kept.__contains__)


def sync_documents(
    store: langchain.HEIVectorStore,
    documents: Iterable[Document],
    *,
    name: str,
    keep: Iterable[Any] = (),
    dry_run: bool = False,
) -> SyncReport:
    """`sync` for LangChain's documents, already split, each with the store's `source_key`."""
    from hei_store.adapters.langchain import embedder_of
    from hei_store.adapters.langchain.documents import checked_documents, name_of, source_of
    from hei_store.adapters.langchain.sources import sources_named

    if store.embeddings is None:
        raise InputError("The store needs an embedding model to sync documents.")
    records, keys = [], store.source_key
    for row, document in enumerate(checked_documents(documents)):
        if (source := source_of(document.metadata, keys)) is None:
            wanted = " and ".join(f'metadata["{key}"]' for key in keys)
            raise InputError(f"Row {row} has no source. Set {wanted}.")
        key = name_of(document.id) or ""
        records.append(Record(key, NO_VECTOR, document.page_content, document.metadata, source))
    keep = sources_named(store.collection, keys, "keep", keep)
    embedder = embedder_of(store.embeddings)
    return sync(
        store.collection,
        records,
        embedder,
        name=name,
        keep=keep,
        dry_run=dry_run,
        check_model=store.check_model,
    )


def sync_nodes(
    store: llama_index.HEIVectorStore,
    nodes: Iterable[BaseNode],
    embed_model: BaseEmbedding,
    *,
    name: str,
    keep: Iterable[str] = (),
    dry_run: bool = False,
    check_model: bool = True,
) -> SyncReport:
    """`sync` for LlamaIndex's nodes. A source is a `ref_doc_id`, or an unsplit node's own id.

    Nodes that differ only in their random ids count as updated, but are not embedded again.
    """
    from hei_store.adapters.llama_index import embedder_of, records_of
    from hei_store.adapters.llama_index.nodes import document_of

    records = [replace(record, source=document_of(record)) for record in records_of(nodes)]
    embedder = replace(
        embedder_of(embed_model), embed_passages=embed_model.get_text_embedding_batch
    )
    return sync(
        store.client,
        records,
        embedder,
        name=name,
        keep=keep,
        dry_run=dry_run,
        check_model=check_model,
    )
