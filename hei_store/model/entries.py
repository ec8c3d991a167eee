"""Keys and values kept with a collection: the frameworks' bookkeeping, and their stores."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hei_store.model.checks import MAX_RECORD_CHARACTERS, checked_text, names
from hei_store.model.errors import InputError

if TYPE_CHECKING:
    from hei_store.backend import Backend

KEPT = "kept vectors"  # the namespace of the vectors that a failed write had paid for
STORES = "(stores)"  # the collection whose entries are a file's byte stores and docstores
MEMORY = "langgraph"  # the collection that an agent's memory is in, unless it is given another
_PAGE = 1024  # the most entries that a scan reads at a time


class Entry(NamedTuple):
    key: str
    value: str = ""
    label: str | None = None  # an indexed name that entries may share
    stamp: float = 0.0  # a time


class Scan(NamedTuple):
    """The entries whose keys, or labels, begin with `prefix` and follow `past`, in that order."""

    by: Literal["key", "label"]  # labels must be distinct, or a scan may miss some
    prefix: str = ""
    past: str | None = None
    containing: str = ""  # text that their values must have in them
    values: bool = True  # if not, each comes with an empty one


class Wanted(NamedTuple):
    """Which entries to read: those with these `keys`, or else as `find` or `scan` describes."""

    keys: list[str] | None = None
    labels: list[str] | None = None
    after: float = -inf
    before: float = inf
    limit: int | None = None
    scan: Scan | None = None

    @property
    def is_single(self) -> bool:
        return self.keys is not None and len(self.keys) == 1


class Edit(NamedTuple):
    """A change to one namespace's entries, which `Collection.write` commits with its records.

    Unless the `expected` entries are still as they were read, the write is an `OutdatedError`.
    """

    namespace: str
    put: list[Entry]
    delete: list[str]
    expected: Sequence[Entry] = ()

    @property
    def wanted(self) -> Wanted:
        """What to read for `check`."""
        return Wanted([entry.key for entry in self.expected])

    def check(self, stored: Iterable[Entry]) -> None:
        if set(stored) != set(self.expected):
            raise OutdatedError("Another writer has changed these entries. Read them again.")


class OutdatedError(InputError):
    """An `Edit` rested on entries that have changed since. Nothing was written."""


class Entries:
    """A key-value table. It is emptied when its collection is cleared or dropped."""

    def __init__(self, collection: object, backend: Backend, namespace: str) -> None:
        self._collection, self._backend = collection, backend
        self._namespace = checked_text("The namespace", namespace)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same table of a copy of the collection."""
        return methodcaller("entries", self._namespace), (self._collection,)

    def edit(
        self, put: Iterable[Entry] = (), delete: Iterable[str] = (), expected: Sequence[Entry] = ()
    ) -> Edit:
        """Check a change, without making it."""
        put = list(put)
        for key, value, label, _ in put:
            checked_text("A key", key)
            checked_text("A label", "" if label is None else label)
            checked_text("A value", value, 8 * MAX_RECORD_CHARACTERS)
        return Edit(self._namespace, put, names("keys", delete), expected)

    def put(self, entries: Iterable[Entry]) -> None:
        """Add or replace entries, all or none."""
        self._backend.change_entries(self._namespace, self.edit(entries).put, [])

    def get(self, keys: Sequence[str]) -> dict[str, Entry]:
        found = self._backend.entries(self._namespace, Wanted(names("keys", keys)))
        return {entry.key: entry for entry in found}

    def one(self, key: str) -> Entry | None:
        found = self._backend.entries(self._namespace, Wanted([checked_text("The key", key)]))
        return found[0] if found else None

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

    def scan(
        self, scan: Scan, after: float = -inf, before: float = inf, first: int = _PAGE
    ) -> Iterator[Entry]:
        """Those of a `Scan` that are stamped between two times. Writing meanwhile is safe.

        They are read a page at a time. The pages grow from the size of the `first`.
        """
        size = min(max(first, 1), _PAGE)
        while True:
            wanted = Wanted(None, None, after, before, size, scan)
            yield from (page := self._backend.entries(self._namespace, wanted))
            if len(page) < size:
                return
            scan, size = scan._replace(past=getattr(page[-1], scan.by)), min(4 * size, _PAGE)

    def delete(self, keys: Sequence[str]) -> int:
        """Return how many of the keys there were."""
        return self._backend.change_entries(self._namespace, [], names("keys", keys))
