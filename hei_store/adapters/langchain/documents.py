"""LangChain's documents as records, and back."""

import json
import os
from collections.abc import Iterable, Mapping
from enum import Enum
from hashlib import blake2b
from numbers import Real
from typing import Any
from uuid import UUID, uuid4

import numpy as np
from langchain_core.documents import Document

from hei_store.embedding.vectors import NO_VECTOR
from hei_store.model.batches import Batch, check_columns
from hei_store.model.checks import MAX_NAME_CHARACTERS, listed
from hei_store.model.errors import InputError
from hei_store.model.records import Record

type Ids = Iterable[Any] | None
type Metadatas = Iterable[Mapping[str, Any] | None] | None
type Keys = tuple[str, ...]  # the metadata that identifies a document
SOURCE_KEY = "source"
DEFAULT: Keys = (SOURCE_KEY,)


def records_of(documents: Iterable[Document], ids: Ids = None) -> list[Record]:
    """One checked record for each document, in order, with its vector still to be set.

    A record's id is the one in `ids`, or else the document's own, or else a new UUID. Its source is
    `metadata["source"]`. An `InputError` names the first row that could not be stored.
    """
    texts, metadatas, ids = columns_of(documents, ids)
    batch = batch_of(texts, metadatas, ids)
    rows = zip(batch.ids, texts, metadatas, batch.sources, strict=True)
    return [Record(key, NO_VECTOR, text, values, source) for key, text, values, source in rows]


def columns_of(documents: Iterable[Document], ids: Ids) -> tuple[list[str], list[Any], list[Any]]:
    """The documents' texts, metadatas and ids. An id in `ids` replaces a document's own."""
    documents = checked_documents(documents)
    given = zip(_each("ids", ids, len(documents)), documents, strict=True)
    keys = [document.id if key is None else key for key, document in given]
    return [d.page_content for d in documents], [d.metadata for d in documents], keys


def checked_documents(documents: Iterable[Document]) -> list[Document]:
    documents = listed("documents", documents)
    for row, document in enumerate(documents):
        if not isinstance(document, Document):
            raise InputError(f"Row {row} is a {type(document).__name__}, not a Document.")
    return documents


def batch_of(texts: Iterable[str], metadatas: Metadatas, ids: Ids) -> Batch:
    """Check parallel lists, and give a new UUID to each text that has no id."""
    texts = listed("texts", texts)
    for row, text in enumerate(texts):
        if text is None:
            raise InputError(f"Row {row}: The text must be a string, not None.")
    keys = [str(uuid4()) if key is None else name_of(key) for key in _each("ids", ids, len(texts))]
    metadatas = _each("metadatas", metadatas, len(texts))
    return check_columns(keys, texts, metadatas, list(map(source_of, metadatas)))


def document_of(record: Record) -> Document:
    return Document(record.text or "", id=record.id, metadata=record.metadata)


def names_of(what: str, values: Iterable[Any]) -> list[str]:
    return [name_of(value) for value in listed(what, values)]


def name_of(value: Any) -> Any:
    """A number or a UUID as the text that is stored for it. Anything else is left to be checked."""
    return value if isinstance(value, str) or not isinstance(value, Real | UUID) else str(value)


def source_of(values: Any, keys: Keys = DEFAULT) -> str | None:
    """The value of one key, or a JSON list of the values of several.

    A chunk has no source if it lacks "source" or, when that is not one of the keys, any of them.
    """
    if not isinstance(values, (dict, Mapping)):
        return None
    if len(keys) == 1:
        value = values.get(keys[0])
        name = None if isinstance(value, (list, tuple, dict, set)) else label_of(value)
        return None if name is None else _fitted(name)
    parts = [part_of(values.get(key)) for key in keys]
    if None in ([parts[keys.index(SOURCE_KEY)]] if SOURCE_KEY in keys else parts):
        return None
    return _fitted(json.dumps(parts, ensure_ascii=False))


def label_of(value: Any) -> str | None:
    """A value as part of a source, or None if it stands for a missing one."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, Enum):
        return label_of(value.value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    text = str(value)
    return None if text in ("nan", "NaT", "<NA>") else text  # how NumPy and pandas say "missing"


def part_of(value: Any) -> str | None:
    """`label_of` for one of several keys. In a column with a gap, pandas turns 7 into 7.0."""
    if isinstance(value, (float, np.floating)) and value.is_integer():
        value = int(value)
    label = label_of(value)
    return label and _fitted(label)


def _fitted(name: str) -> str:
    """Escape surrogates, and shorten a long name with a hash so that it stays distinct."""
    if not name.isascii():
        name = name.encode(errors="backslashreplace").decode()
    if len(name) <= MAX_NAME_CHARACTERS:
        return name
    return name[: MAX_NAME_CHARACTERS - 32] + blake2b(name.encode(), digest_size=16).hexdigest()


def _each(what: str, values: Iterable[Any] | None, count: int) -> list[Any]:
    """One value for each text. As in LangChain, an empty list gives none."""
    given = [] if values is None else listed(what, values)
    if given and len(given) != count:
        raise InputError(f"There are {count} texts but {len(given)} {what}.")
    return given or [None] * count
