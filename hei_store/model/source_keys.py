"""The metadata keys that a collection's sources are made of, if it has recorded any."""

import json
from collections.abc import Callable
from typing import Any

from hei_store.model import metadata
from hei_store.model.batches import Batch
from hei_store.model.entries import Entries
from hei_store.model.errors import InputError
from hei_store.model.filters import canonical
from hei_store.model.records import Record

NAMESPACE, ENTRY = "sources", "source_key"


def recorded(entries: Entries) -> tuple[str, ...] | None:
    entry = entries.get([ENTRY]).get(ENTRY)
    return None if entry is None else tuple(json.loads(entry.value))


def refuse_moves(
    entries: Entries, records: Callable[[], list[Record]], changes: Batch, merge: bool
) -> None:
    """A chunk with another tenant in its metadata would still be in the old tenant's document."""
    if (keys := recorded(entries)) is None:
        return
    stored = {r.id: r.metadata for r in records() if r.source and r.payload is None}
    for change in changes:
        if (old := stored.get(change.id)) is None:
            continue
        new = (old if merge else {}) | metadata.loads(change.metadata)
        for key in keys:
            if _compared(old.get(key)) != _compared(new.get(key)):
                raise InputError(
                    f"{key!r} is in the collection's source_key, so it cannot be updated. To move"
                    f" {change.id!r} to another document, add it again under the same id."
                )


def _compared(value: Any) -> Any:
    value = canonical(value)
    return value if value == value else None
