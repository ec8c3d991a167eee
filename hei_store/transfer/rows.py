"""Records and manifests as the plain values that Parquet and JSON Lines hold."""

import json
from typing import Any

import numpy as np

from hei_store.collection import Collection
from hei_store.embedding.embedder import Fingerprint
from hei_store.model import metadata
from hei_store.model.checks import as_floats
from hei_store.model.config import HEIConfig
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError, StorageError
from hei_store.model.records import Record
from hei_store.transfer.loading import Manifest

MARK = "hei_store"  # the key under which a file holds its header
VERSION = 1
_NAMES = {  # ours first, then those that other tools write
    "id": ("id",),
    "vector": ("vector", "embedding"),
    "text": ("text", "page_content", "document"),
    "metadata": ("metadata",),
}
_OWN = "source", "position", "owner", "payload"  # columns that only our own files have
COLUMNS = "id", "text", "metadata", *_OWN, "vector"


def header_of(collection: Collection) -> dict[str, Any]:
    model, queries = collection.fingerprint(), collection.calibration_queries()
    return {
        "version": VERSION,
        "name": collection.name,
        "count": collection.count(),
        "config": collection.config.to_dict(),
        "model": model and model.dumps(),
        "entries": {name: collection.entries(name).find() for name in collection.namespaces()},
        "queries": None if queries is None else queries.tolist(),
    }


def manifest_of(header: Any) -> Manifest:
    try:
        if header["version"] > VERSION:
            raise InputError("A newer hei_store wrote it. Upgrade hei_store.")
        entries = header.get("entries") or {}
        return Manifest(
            header["name"],
            header.get("count"),
            HEIConfig.from_dict(header["config"]),
            Fingerprint.loads(header["model"]) if header.get("model") else None,
            {name: [Entry(*entry) for entry in listed] for name, listed in entries.items()},
            as_floats(header["queries"], "The queries") if header.get("queries") else None,
        )
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"The header is damaged: {error!r}.") from error


def row_of(record: Record) -> dict[str, Any]:
    """A record as a file's row, with its metadata as JSON text and its vector still an array."""
    row = {name: getattr(record, name) for name in COLUMNS}
    return row | {"metadata": metadata.dumps(record.metadata)}


def record_of(row: Any, is_ours: bool) -> Record:
    """In another tool's row, any column that a record has no place for joins the metadata."""
    if not isinstance(row, dict):
        raise InputError(f"It must be an object with an id and a vector, not {type(row).__name__}.")
    rest = dict(row)
    found: dict[str, Any] = {
        field: next((rest.pop(name) for name in names if name in rest), None)
        for field, names in _NAMES.items()
    }
    for field in ("id", "vector"):
        if found[field] is None:
            wanted = " or ".join(map(repr, _NAMES[field]))
            raise InputError(f"It has no {wanted}. Its keys are: {', '.join(row) or 'none'}.")
    own = {name: rest.pop(name, None) for name in _OWN} if is_ours else {}
    values = _metadata_of(found["metadata"])
    for key in rest.keys() & values.keys():
        if rest[key] != values[key]:
            raise InputError(f"{key!r} is both a column and a different key of the metadata.")
    values |= rest
    if not is_ours:
        own["source"] = source_in(values)
    key = str(found["id"]) if type(found["id"]) is int else found["id"]
    vector = found["vector"]
    if not isinstance(vector, list | np.ndarray):
        raise InputError(f"The vector must be a list of numbers, not {type(vector).__name__}.")
    return Record(key, as_floats(vector, "The vector"), found["text"], values, **own)


def source_in(values: dict[str, Any]) -> str | None:
    """The source of a record that came with none, by LangChain's convention."""
    from hei_store.adapters.langchain.documents import source_of

    return source_of(values)


def _metadata_of(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            json.loads(value)  # the store's own reader would let text after the object pass
            return metadata.loads(value)
        except StorageError, ValueError:
            raise InputError("The metadata is not a JSON object.") from None
    if not isinstance(value, dict | None):
        raise InputError(f"The metadata must be an object, not {type(value).__name__}.")
    return dict(value or {})
