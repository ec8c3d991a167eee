"""The connections to a file, which all of a process's handles on that file share."""

import sqlite3
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from hei_store.runtime import forks
from hei_store.storage import blanking, log
from hei_store.storage.disk import StoreFile

_READ_TIMEOUT_MS = 60_000  # readers wait only for another process's recovery or final checkpoint
_READ_CACHE_KIB, _WRITE_CACHE_KIB = 2048, 65_536
_CHUNK = 500  # values in one statement; well under the lowest limit that SQLite has shipped with


class Transaction(sqlite3.Connection):
    """A connection while it is in use. Outside this package it is only passed along."""

    format = 0  # the format that its temporary views were made for, if the file is an older one
    frozen: tuple[int, int] | None = None  # the file's size and time, if opened without locks
    waits: bool | None = True  # whether SQLite itself waits for locks; None if unknown
    widened = False  # whether it has the larger cache of a large write

    def set_waiting(self, waits: bool) -> None:
        """Setting a pragma is slow, so it is done only on changing between reading and writing."""
        if self.waits is not waits:
            self.waits = None
            self.execute(f"PRAGMA busy_timeout = {_READ_TIMEOUT_MS * waits}")
            self.waits = waits

    def widen_cache(self, wide: bool = True) -> None:
        """Give the rest of a large write room for the pages that it keeps going back to."""
        self.widened = wide
        self.execute(f"PRAGMA cache_size = -{_WRITE_CACHE_KIB if wide else _READ_CACHE_KIB}")

    def for_each_of(self, statement: str, fixed: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Run `statement`, whose `{}` stands for `values` and follows the `fixed` parameters."""
        rows: list[Any] = []
        for start in range(0, len(values), _CHUNK):
            chunk = values[start : start + _CHUNK]
            rows += self.execute(statement.format(",".join("?" * len(chunk))), (*fixed, *chunk))
        return rows

    def sequence_of(self, collection: int) -> int | None:
        """The number of the collection's commit that this transaction sees."""
        statement = "SELECT sequence FROM collections WHERE id = ?"
        row = self.execute(statement, (collection,)).fetchone()
        return row[0] if row else None


class Pool:
    """Idle connections, which close when the last of the `users` leaves.

    Threads share it without a lock, since each step on a list or a set is atomic.
    """

    def __init__(self, file: StoreFile, read_only: bool) -> None:
        self.file, self._read_only = file, read_only
        self.users: set[object] = set()
        self.idle: list[Transaction] = []
        self._memory: Transaction | None = None
        self._was_frozen = False
        forks.register(self)

    def take(self) -> Transaction:
        frozen = self.file.frozen() if self._was_frozen else None
        try:
            sql = self.idle.pop()
        except IndexError:
            return self._memory or self._new()  # Ctrl-C can keep `_memory` from being put back
        if sql.frozen in (None, frozen):
            return sql
        sql.close()  # the file has changed, which a connection without locks would not notice
        return self._new()

    def _new(self) -> Transaction:
        # Taking locks creates files beside the store, which a read-only disk forbids. Elsewhere
        # even readers connect for writing, so that they can remove those files on closing.
        mode = "mode=rw" if self.file.is_writable() else "mode=ro"
        if frozen := self.file.frozen():
            mode, self._was_frozen = "immutable=1", True
        sql = self._connect(mode)
        sql.frozen, self._memory = frozen, None if self.file.path else sql
        try:
            sql.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                f"PRAGMA trusted_schema = OFF; PRAGMA cache_size = -{_READ_CACHE_KIB};"
                f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {log.LIMIT};"
                f"PRAGMA query_only = {self._read_only:d}"
            )
        except BaseException:
            sql.close()
            raise
        return sql

    def _connect(self, mode: str) -> Transaction:
        return sqlite3.connect(
            f"{self.file.path.as_uri()}?{mode}" if self.file.path else "file::memory:",
            timeout=_READ_TIMEOUT_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
            factory=Transaction,
            uri=True,
        )

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            with forks.this_thread.lock:
                self.disconnect()

    def disconnect(self) -> None:
        """Close the idle connections, unless one of them is a store in memory that is in use."""
        file, idle = self.file, self.idle
        with suppress(IndexError):
            while file.path or not self.users:
                with closing(idle.pop()) as sql, suppress(sqlite3.Error, OSError):
                    if file.may_blank and file.path and file.as_opened and not idle:
                        blanking.blank_if_last(sql, file.path, file.as_opened)


_pools = weakref.WeakValueDictionary[object, Pool]()


def pool_for(file: StoreFile, read_only: bool) -> Pool:
    if (status := file.as_opened) is None:
        return Pool(file, read_only)
    key = file.path, status.st_dev, status.st_ino, read_only, file.second_name, file.is_writable()
    return _pools.get(key) or _pools.setdefault(key, Pool(file, read_only))
