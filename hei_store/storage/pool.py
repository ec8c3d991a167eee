"""The connections to a file, which all of a process's handles on that file share."""

import sqlite3
import weakref
from contextlib import closing, suppress
from typing import Any

from hei_store.runtime import forks
from hei_store.storage import blanking, log
from hei_store.storage.disk import StoreFile

READ_TIMEOUT_MS = 60_000  # readers wait only for another process's recovery or final checkpoint
READ_CACHE_KIB = 2048


class Connection(sqlite3.Connection):
    frozen: tuple[int, int] | None = None  # the file's size and time, if opened without locks


class Pool[C: Connection]:
    """Idle connections, which close when the last of the `users` leaves.

    Threads share it without a lock, since each step on a list or a set is atomic.
    """

    def __init__(self, file: StoreFile, read_only: bool, kind: type[C]) -> None:
        self.file, self._read_only, self._kind = file, read_only, kind
        self.users: set[object] = set()
        self.idle: list[C] = []
        self._memory: C | None = None
        self.was_frozen = False
        forks.register(self)

    def new(self) -> C:
        if self._memory:  # Ctrl-C can keep it from being put back
            return self._memory
        # Taking locks creates files beside the store, which a read-only disk forbids. Elsewhere
        # even readers connect for writing, so that they can remove those files on closing.
        mode = "mode=rw" if self.file.is_writable() else "mode=ro"
        if frozen := self.file.frozen():
            mode, self.was_frozen = "immutable=1", True
        sql = self._connect(mode)
        sql.frozen, self._memory = frozen, None if self.file.path else sql
        try:
            sql.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                f"PRAGMA trusted_schema = OFF; PRAGMA cache_size = -{READ_CACHE_KIB};"
                f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {log.LIMIT};"
                f"PRAGMA query_only = {self._read_only:d}"
            )
        except BaseException:
            sql.close()
            raise
        return sql

    def _connect(self, mode: str) -> C:
        return sqlite3.connect(
            f"{self.file.path.as_uri()}?{mode}" if self.file.path else "file::memory:",
            timeout=READ_TIMEOUT_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
            factory=self._kind,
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


_pools = weakref.WeakValueDictionary[object, Pool[Any]]()


def pool_for[C: Connection](file: StoreFile, read_only: bool, kind: type[C]) -> Pool[C]:
    if (status := file.as_opened) is None:
        return Pool(file, read_only, kind)
    key = file.path, status.st_dev, status.st_ino, read_only, file.second_name, file.is_writable()
    return _pools.get(key) or _pools.setdefault(key, Pool(file, read_only, kind))
