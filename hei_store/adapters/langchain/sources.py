"""A store's `source_key`: recording it in the collection, and naming documents by it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from hei_store.adapters.langchain.documents import DEFAULT, SOURCE_KEY, Keys, part_of, source_of
from hei_store.collection import Collection
from hei_store.model import source_keys
from hei_store.model.checks import checked_text, in_order, listed
from hei_store.model.entries import Entry
from hei_store.model.errors import InputError, MismatchError
from hei_store.model.records import Record

type SourceKey = str | Sequence[str] | None
_PAGE = 4096


def checked_keys(given: SourceKey) -> Keys | None:
    if given is None:
        return None
    keys = [given] if isinstance(given, str) else in_order("source_key", given)
    for key in keys:
        checked_text("Each key of source_key", key)
    if not keys or len(set(keys)) < len(keys):
        raise InputError(f"source_key needs one or more different metadata keys, not {given!r}.")
    return tuple(keys)


def scope_of(values: Mapping[str, Any], keys: Keys) -> tuple[str | None, ...]:
    """A document's *scope*: the values, such as a tenant, that set it apart from its namesakes."""
    return tuple(part_of(values.get(key)) for key in keys if key != _name_key(keys))


def _name_key(keys: Keys) -> str:
    return SOURCE_KEY if SOURCE_KEY in keys else keys[-1]


def sources_named(collection: Collection, keys: Keys, what: str, given: Iterable[Any]) -> list[str]:
    """The sources meant by `given`: a tuple is one document, and a name is all that have it."""
    found, names = [], set()
    for item in listed(what, given):
        if len(keys) > 1 and isinstance(item, (tuple, list)):
            fits = len(item) == len(keys)
            source = source_of(dict(zip(keys, item, strict=True)), keys) if fits else None
        else:
            source = source_of({SOURCE_KEY: item})
            names.add(part_of(item))
        if source is None:
            raise InputError(f"Each of {what} must be a name, or values for {keys}, not {item!r}.")
        found.append(source)
    if names and len(keys) > 1:
        found += [source for source in collection.sources() if _name_in(source, keys) in names]
    return found


def _name_in(source: str, keys: Keys) -> str:
    try:
        parts = json.loads(source) if source.startswith("[") else ()
    except ValueError:
        return source
    return str(parts[keys.index(_name_key(keys))]) if len(parts) == len(keys) else source


def agreed_keys(collection: Collection, wanted: Keys | None) -> Keys | None:
    """The keys that the collection has recorded. If it has none, it records `wanted` now."""
    entries = collection.entries(source_keys.NAMESPACE)
    if recorded := source_keys.recorded(entries):
        if wanted not in (None, recorded):
            raise MismatchError(
                f"{collection!r} identifies documents by source_key={recorded}, not {wanted}."
                " Leave source_key out, or use another collection."
            )
        return recorded
    if wanted is not None and wanted != DEFAULT:
        _refile(collection, wanted)
        if not collection.read_only:
            entries.put([Entry(source_keys.ENTRY, json.dumps(wanted))])
    return wanted


def _refile(collection: Collection, keys: Keys) -> None:
    """Give the chunks that were added without `source_key` the sources that it makes."""
    moved = (
        replace(record, source=source)
        for record in collection.records(page_size=_PAGE)
        if _is_ours(record) and (source := source_of(record.metadata, keys)) != record.source
    )
    with collection.bulk():
        for page in batched(moved, _PAGE, strict=False):
            if collection.read_only:
                raise MismatchError(
                    f"{collection!r} was written without source_key. Open it once for writing."
                )
            collection.put(page)


def _is_ours(record: Record) -> bool:
    """Rows of LlamaIndex or of a folder must keep their sources, by which those find them."""
    theirs = record.payload is not None or (record.owner or "").startswith("folder:")
    return not theirs and record.source == source_of(record.metadata)
