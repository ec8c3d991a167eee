"""LangGraph's items as a collection's entries. This layout is part of the file format.

An item is one entry, which is the truth about it. Each of its vectors is a record, whose source is
that entry's key.

| Of the entry | Holds                                                                 |
| key          | The namespace's labels joined by dots, two more dots, and the key     |
| value        | When it was created and updated, its TTL, and then its value as JSON  |
| label        | Whether it has vectors, its namespace, and when it was created        |
| stamp        | When it expires                                                       |

So the entries in the order of their labels are the items by namespace, oldest first.
"""

import sys
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, NamedTuple, Self
from zlib import crc32

from langgraph.store.base import Item

from hei_store.model import metadata
from hei_store.model.entries import Entry

type Namespace = tuple[str, ...]
TABLE = "langgraph"  # the namespace of the entries
NEVER = sys.float_info.max  # a read takes only the stamps that are less than infinity
EMBEDDED, PLAIN = "v", "p"  # the first character of a label
AFTER = "~"  # sorts after every other character of a label


def key_of(namespace: Namespace, key: str) -> str:
    """LangGraph allows no label that is empty or has a dot."""
    return f"{'.'.join(namespace)}..{key}"


def place_of(namespace: Namespace) -> str:
    """Text that sorts as namespaces do, and that begins the place of every namespace within."""
    return "".join(f"{label.encode(errors='surrogatepass').hex()}." for label in namespace)


def own_place_of(namespace: Namespace) -> str:
    """Where a namespace's own items are, before those of the namespaces within it."""
    return place_of(namespace) + " "


def address_of(key: str) -> tuple[Namespace, str]:
    """The inverse of `key_of`."""
    labels, _, own = key.partition("..")
    return tuple(labels.split(".")) if labels else (), own


def version_of(text: str) -> int:
    """Of a value as JSON. By it a vector's record shows which value it was made from."""
    return crc32(text.encode())


class Stored(NamedTuple):
    """An entry's value."""

    created: int  # in nanoseconds
    updated: int
    ttl: float  # in seconds; 0 if there is none
    text: str  # the item's value

    @classmethod
    def of(cls, entry: Entry) -> Self:
        created, updated, ttl, text = entry.value.split(" ", 3)
        return cls(int(created), int(updated), float(ttl), text)

    def entry(self, key: str, is_embedded: bool) -> Entry:
        distinct = blake2b(key.encode(), digest_size=6).hexdigest()
        place = (EMBEDDED if is_embedded else PLAIN) + own_place_of(address_of(key)[0])
        expiry = min(self.updated / 1e9 + self.ttl, NEVER) if self.ttl else NEVER
        value = f"{self.created} {self.updated} {self.ttl!r} {self.text}"
        return Entry(key, value, f"{place}{self.created:016x}{distinct}", expiry)


def item_of[T: Item](kind: type[T], entry: Entry, **more: Any) -> T:
    (namespace, key), (created, updated, _, text) = address_of(entry.key), Stored.of(entry)
    return kind(
        namespace=namespace,
        key=key,
        value=metadata.loads(text),
        created_at=datetime.fromtimestamp(created / 1e9, UTC),
        updated_at=datetime.fromtimestamp(updated / 1e9, UTC),
        **more,
    )
