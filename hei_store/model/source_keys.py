"""The metadata keys that a collection's sources are made of, if it has recorded any."""

import json

from hei_store.model.entries import Entries

NAMESPACE, ENTRY = "sources", "source_key"


def recorded(entries: Entries) -> tuple[str, ...] | None:
    entry = entries.get([ENTRY]).get(ENTRY)
    return None if entry is None else tuple(json.loads(entry.value))
