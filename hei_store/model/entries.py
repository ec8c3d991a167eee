"""Keys and values kept with a collection, for the frameworks' bookkeeping."""

from collections.abc import Iterable, Sequence
from math import inf
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

from hei_store.model.checks import MAX_RECORD_CHARACTERS, checked_text, names

if TYPE_CHECKING:
    from hei_store.backend import Backend

KEPT = "kept vectors"  # the namespace of the vectors that a failed write had paid for


class Entry(NamedTuple):
    key: str
    value: str = ""
    label: str | None = None  # an indexed name that entries may share
    stamp: float = 0.0  # a time


class Wanted(NamedTuple):
    """Which entries to read: those with these `keys`, or else as `Entries.find` describes."""

    keys: list[str] | None = None
    labels: list[str] | None = None
    after: float = -inf
    before: float = inf
    limit: int | None = None


class Entries:
    """A small key-value table. It is emptied when its collection is cleared or dropped."""

    def __init__(self, collection: object, backend: Backend, namespace: str) -> None:
        self._collection, self._backend = collection, backend
        self._namespace = checked_text("The namespace", namespace)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same table of a copy of the collection."""
        return methodcaller("entries", self._namespace), (self._collection,)

    def put(self, entries: Iterable[Entry]) -> None:
        """Add or replace entries, all or none."""
        entries = list(entries)
        for key, value, label, _ in entries:
            checked_text("A key", key)
            checked_text("A label", "" if label is None else label)
            checked_text("A value", value, 8 * MAX_RECORD_CHARACTERS)
        self._backend.change_entries(self._namespace, entries, [])

    def get(self, keys: Sequence[str]) -> dict[str, Entry]:
        found = self._backend.entries(self._namespace, Wanted(names("keys", keys)))
        return {entry.key: entry for entry in found}

    def find(
        self,
        labels: Sequence[str] | None = None,
        after: float = -inf,
        before: float = inf,
        limit: int | None = None,
    ) -> list[Entry]:
        """The entries stamped strictly between two times, with any of `labels` if given."""
        distinct = None if labels is None else list(dict.fromkeys(names("labels", labels)))
        return self._backend.entries(self._namespace, Wanted(None, distinct, after, before, limit))

    def delete(self, keys: Sequence[str]) -> int:
        """Return how many of the keys there were."""
        return self._backend.change_entries(self._namespace, [], names("keys", keys))
