"""Importing the folder of a persistent Chroma client."""

import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from hei_store.embedding.embedder import Embedder
from hei_store.model.checks import as_floats
from hei_store.model.config import HEIConfig, Metric
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError, NotFoundError, StorageError, needs_extra
from hei_store.model.records import Record
from hei_store.runtime.progress import OnProgress
from hei_store.transfer.loading import PAGE, ImportReport, Manifest, PathLike, Read, load
from hei_store.transfer.rows import source_in

_DATABASE = "chroma.sqlite3"
_METRICS: dict[str, Metric] = {"l2": "euclidean", "cosine": "cosine", "ip": "dot"}
# Before 1.0, Chroma searched by the metric of the vector segment. The collection's configuration
# then says l2 whatever it was, and its metadata may have been replaced since.
_CATALOGUE = """
    SELECT tenant_id, databases.name, collections.name, (
        SELECT str_value FROM segments JOIN segment_metadata ON segment_id = segments.id
        WHERE collection = collections.id AND scope = 'VECTOR' AND key = 'hnsw:space'
    )
    FROM collections JOIN databases ON databases.id = database_id
"""
# Chroma 0.4.0 made its text index in another way, for which today's Chroma refuses the folder.
_ADMIT_EARLIEST = """
    UPDATE migrations
    SET hash = '2b4cf52c4bb2676e21d6860a4409f856', sql = replace(sql, ', tokenize="trigram"', '')
    WHERE hash = '70f0dbf83da2f428f30d78b7d994cbbb'
"""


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
    with _collections(folder) as found:
        known = ", ".join(map(repr, sorted(found))) or "none"
        if only is not None and only not in found:
            raise NotFoundError(f"{os.fspath(folder)} has no collection {only!r}. It has: {known}.")
        chosen = sorted(found) if only is None else [only]
        if name is not None and len(chosen) > 1:
            raise InputError(f"Choose which collection to name {name!r} (--from): {known}.")
        return [load(*found[key], path, name, metric, embedder, on_progress) for key in chosen]


def _copy(origin: Path, scratch: str) -> None:
    """Copy only Chroma's own files, since its folder may also hold a whole project."""
    segments = [file.parent for file in origin.glob("*/header.bin")]
    for file in [*origin.glob(f"{_DATABASE}*"), *(f for s in segments for f in s.iterdir())]:
        copy = Path(scratch, file.relative_to(origin))
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _query(scratch: str, statement: str) -> list[Any]:
    with closing(sqlite3.connect(Path(scratch, _DATABASE), autocommit=True)) as sql:
        return sql.execute(statement).fetchall()


@contextmanager
def _collections(folder: PathLike) -> Iterator[dict[str, tuple[Manifest, Read]]]:
    """Every collection, by name. A name starts with any tenant or database but the default."""
    origin = Path(folder).expanduser()
    if not (origin / _DATABASE).is_file():
        if (origin / "chroma-collections.parquet").is_file():
            raise InputError(
                f"{os.fspath(folder)} is from before Chroma 0.4. Convert it with chroma-migrate."
            )
        raise NotFoundError(f"{os.fspath(folder)} is not a Chroma folder: it has no {_DATABASE}.")
    with needs_extra("chroma"):
        from chromadb import PersistentClient
        from chromadb.config import DEFAULT_DATABASE, DEFAULT_TENANT, Settings
        from chromadb.errors import ChromaError

    with tempfile.TemporaryDirectory(prefix="hei-chroma-") as scratch, ExitStack() as clients:
        _copy(origin, scratch)
        # Every setting that the environment or a .env file could point at a server is given here.
        settings = Settings(
            anonymized_telemetry=False,
            chroma_api_impl="chromadb.api.rust.RustBindingsAPI",
            chroma_otel_granularity=None,
        )
        connect: Any = partial(PersistentClient, scratch, settings)
        found: dict[str, tuple[Manifest, Read]] = {}
        try:
            _query(scratch, _ADMIT_EARLIEST)
            connect().close()  # brings the copy's tables up to date
            for tenant, database, name, space in _query(scratch, _CATALOGUE):
                client = clients.enter_context(connect(tenant, database))
                key = f"{tenant}/{database}/{name}"
                if tenant == DEFAULT_TENANT:
                    key = name if database == DEFAULT_DATABASE else f"{database}/{name}"
                collection = client.get_collection(name, embedding_function=None)
                found[key] = _manifest(key, collection, space), partial(_records, collection)
        except Exception as error:
            raise StorageError(f"Chroma cannot open {os.fspath(folder)}: {error}") from error
        try:
            yield found
        except ChromaError as error:
            raise StorageError(f"Chroma cannot read {os.fspath(folder)}: {error}") from error


def _manifest(name: str, collection: Any, space: str | None) -> Manifest:
    """`space` is the metric, if a release before 1.0 was given one."""
    settings = collection.configuration_json
    space = space or (settings.get("hnsw") or settings.get("spann") or {}).get("space", "l2")
    notes = [Entry(key, json.dumps(value)) for key, value in (collection.metadata or {}).items()]
    return Manifest(name, config=HEIConfig(_METRICS[space]), entries={"chroma": notes})


def _records(collection: Any) -> Iterator[Record]:
    for ids in batched(collection.get(include=[])["ids"], PAGE, strict=False):
        page = collection.get([*ids], include=["embeddings", "documents", "metadatas", "uris"])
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
