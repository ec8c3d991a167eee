"""Importing the folder of a persistent Chroma client."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hei_store.core.config import HEIConfig, Metric
from hei_store.core.vectors import as_floats
from hei_store.errors import InputError, NotFoundError, StorageError, needs_extra
from hei_store.ingest.engine import OnProgress
from hei_store.model import Embedder
from hei_store.records import Record
from hei_store.storage.entries import Entry
from hei_store.transfer.loading import ImportReport, Manifest, PathLike, load, pages
from hei_store.transfer.rows import source_in

_DATABASE = "chroma.sqlite3"
_METRICS: dict[str, Metric] = {"l2": "euclidean", "cosine": "cosine", "ip": "dot"}


def import_chroma(
    folder: PathLike,
    path: PathLike,
    name: str | None = None,
    *,
    only: str | None = None,
    metric: Metric | None = None,
    embedder: Embedder | None = None,
    on_progress: OnProgress | None = None,
) -> list[ImportReport]:
    """Copy each of Chroma's collections, or `only` one, into the store at `path`.

    Ids, texts, metadata, vectors and the metric are kept, and so are the names, unless a single
    collection is given another. Chroma changes any folder that it opens, so this works on a copy in
    the temporary folder. The other arguments are those of `import_file`.
    """
    with _client(folder) as client:
        found = {collection.name: collection for collection in client.list_collections()}
        known = ", ".join(map(repr, sorted(found))) or "none"
        if only is not None and only not in found:
            raise NotFoundError(f"{os.fspath(folder)} has no collection {only!r}. It has: {known}.")
        chosen = [found[key] for key in (sorted(found) if only is None else [only])]
        if name is not None and len(chosen) > 1:
            raise InputError(f"Choose which collection to name {name!r} (--from): {known}.")
        return [
            load(_manifest(one), partial(_records, one), path, name, metric, embedder, on_progress)
            for one in chosen
        ]


@contextmanager
def _client(folder: PathLike) -> Iterator[Any]:
    origin = Path(folder).expanduser()
    if not (origin / _DATABASE).is_file():
        raise NotFoundError(f"{os.fspath(folder)} is not a Chroma folder: it has no {_DATABASE}.")
    with needs_extra("chroma"):
        from chromadb import PersistentClient
        from chromadb.config import Settings
        from chromadb.errors import ChromaError

    with tempfile.TemporaryDirectory(prefix="hei-chroma-") as scratch:
        # The database and each segment's folder; Chroma may share its folder with a whole project.
        segments = [file.parent for file in origin.glob("*/header.bin")]
        files = [*origin.glob(f"{_DATABASE}*"), *(f for s in segments for f in s.iterdir())]
        for file in files:
            copy = Path(scratch, file.relative_to(origin))
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        # Every setting that the environment or a .env file could point at a server is given here.
        settings = Settings(
            anonymized_telemetry=False,
            chroma_api_impl="chromadb.api.rust.RustBindingsAPI",
            chroma_otel_granularity=None,
        )
        try:
            client: Any = PersistentClient(scratch, settings)
        except Exception as error:
            raise StorageError(f"Chroma cannot open {os.fspath(folder)}: {error}") from error
        try:
            yield client
        except ChromaError as error:
            raise StorageError(f"Chroma cannot read {os.fspath(folder)}: {error}") from error
        finally:
            client.close()


def _manifest(collection: Any) -> Manifest:
    settings = collection.configuration_json
    space = (settings.get("hnsw") or settings.get("spann") or {}).get("space", "l2")
    notes = [Entry(key, json.dumps(value)) for key, value in (collection.metadata or {}).items()]
    return Manifest(collection.name, config=HEIConfig(_METRICS[space]), entries={"chroma": notes})


def _records(collection: Any) -> Iterator[Record]:
    for ids in pages(collection.get(include=[])["ids"]):
        page = collection.get(ids, include=["embeddings", "documents", "metadatas", "uris"])
        columns = (page[name] for name in ("ids", "embeddings", "documents", "metadatas", "uris"))
        for key, embedding, text, stored, uri in zip(*columns, strict=True):
            vector = as_floats(embedding, "The vector")
            values = {  # a sparse vector is the one kind of value that is not plain
                name: value.to_dict() if hasattr(value, "to_dict") else value
                for name, value in (stored or {}).items()
            }
            if uri is not None:
                values["chroma:uri"] = uri
            if "_node_content" in values:
                yield replace(_node_record(values, text), id=key, vector=vector)
            else:
                yield Record(key, vector, text, values, source_in(values))


def _node_record(values: dict[str, Any], text: str | None) -> Record:
    """LlamaIndex packs a node into Chroma's metadata. Left there, it would end up in prompts."""
    with needs_extra("llama-index"):
        from llama_index.core.vector_stores.utils import metadata_dict_to_node

        from hei_store.adapters.llama_index import records_of

    (record,) = records_of([metadata_dict_to_node(values, text)])
    packing = "_node_content", "_node_type", "document_id", "doc_id", "ref_doc_id"
    added = {key: value for key, value in values.items() if key not in packing}
    # Chroma cannot hold None, so LlamaIndex writes "" for it.
    added = {k: v for k, v in added.items() if v != "" or record.metadata.get(k, "") is not None}
    return replace(record, metadata=record.metadata | added)
