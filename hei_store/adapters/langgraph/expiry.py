"""Renewing the items that are read, and deleting those that have expired.

Each change holds only if its entries are still as they were read, so it never undoes a put.
"""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from itertools import batched

from hei_store.adapters.langgraph import items
from hei_store.adapters.langgraph.items import NEVER, Stored
from hei_store.collection import Collection
from hei_store.model.batches import Batch
from hei_store.model.entries import Edit, Entry, OutdatedError, Scan
from hei_store.model.errors import HEIError

# A renewal is a synced write. It is skipped if it would add less than both of these.
_LEAST_SECONDS, _LEAST_SHARE = 1.0, 0.01
_AT_ONCE = 512  # items that one transaction sweeps away


def renew(collection: Collection, read: Iterable[Entry], now: float) -> None:
    """Give these entries their whole TTL again, counted from when they were read."""
    if collection.read_only:
        return
    while renewed := {e: new for e in read if e.stamp < NEVER and (new := _renewed(e, now))}:
        table = collection.entries(items.TABLE)
        if _commit(collection, table.edit(renewed.values(), expected=list(renewed))):
            return
        read = table.get([entry.key for entry in renewed]).values()


def _renewed(entry: Entry, now: float) -> Entry | None:
    ttl = Stored.of(entry).ttl
    gain = now + ttl - entry.stamp
    is_due = gain >= min(_LEAST_SECONDS, _LEAST_SHARE * ttl)
    return entry._replace(stamp=now + ttl) if is_due else None


def sweep(collection: Collection) -> int:
    """Return how many items were deleted."""
    table, now, count = collection.entries(items.TABLE), time.time(), 0
    for page in batched(table.scan(Scan("key"), before=now), _AT_ONCE, strict=False):
        expired = list(page)
        while expired:
            keys = [entry.key for entry in expired]
            if _commit(collection, table.edit(delete=keys, expected=expired)):
                break
            expired = [entry for entry in table.get(keys).values() if entry.stamp < now]
        count += len(expired)
    return count


def _commit(collection: Collection, edit: Edit) -> bool:
    with suppress(OutdatedError):
        collection.write(Batch.of([]), [], replacing=edit.delete, entries=edit)
        return True
    return False


class Sweeper:
    """A thread that sweeps every so many seconds, with a handle of its own."""

    def __init__(self, collection: Collection, seconds: float) -> None:
        self.stopping = threading.Event()
        arguments = copy(collection), min(seconds, threading.TIMEOUT_MAX)
        self._thread = threading.Thread(None, self._run, "hei-sweeper", arguments, daemon=True)
        self._thread.start()

    def _run(self, collection: Collection, seconds: float) -> None:
        with collection:
            while not self.stopping.wait(seconds):
                try:
                    sweep(collection)
                except HEIError as error:
                    logging.getLogger("hei_store").warning("Expired items remain: %s", error)

    def stop(self, timeout: float | None = None) -> bool:
        self.stopping.set()
        self._thread.join(timeout)
        return not self._thread.is_alive()
