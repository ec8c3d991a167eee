"""One store file: its connections and transactions."""

import os
import random
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hei_store.errors import InputError, NotFoundError, StorageError
from hei_store.storage import schema
from hei_store.storage.forks import gate

_READ_TIMEOUT_MS = 60_000  # readers wait only for another process's recovery or final checkpoint
_READ_CACHE_KIB, _WRITE_CACHE_KIB = 2048, 65_536
_WAL_KEPT = 2**25  # bytes of write-ahead log that stay allocated after a large write


class _Connection(sqlite3.Connection):
    frozen: tuple[int, int] | None = None  # the file's size and time, if opened as immutable


def _patiently(sql: sqlite3.Connection, statement: str) -> Any:
    """Run a statement that needs the write lock, for as long as other writers hold it.

    SQLite's own waiting cannot be interrupted, and backs off until a busy writer starves the rest.
    """
    sql.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                return sql.execute(statement).fetchone()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            time.sleep(random.SystemRandom().uniform(0.0005, 0.003))
    finally:
        sql.execute(f"PRAGMA busy_timeout = {_READ_TIMEOUT_MS}")


class Database:
    """A pool of connections to one file, or one connection behind a lock if there is no path."""

    def __init__(
        self, path: str | os.PathLike[str] | None, read_only: bool = False, create: bool = True
    ) -> None:
        in_memory = path is None or path == ":memory:"
        self.path = None if path is None or in_memory else Path(path).expanduser().resolve()
        self.label = "The in-memory store" if self.path is None else os.fspath(path or ".")
        self.read_only = read_only
        self._closed = False
        self._idle: list[_Connection] = []
        self._turn: AbstractContextManager[Any] = threading.RLock() if in_memory else nullcontext()
        self._thread = threading.local()
        gate.add(self)
        try:
            self._open(create and not read_only)
        except BaseException:
            self.close()
            raise

    def _open(self, create: bool) -> None:
        if self.path is not None:
            if self.path.is_dir():
                raise StorageError(f"{self.label} is a folder. A store is one file, like docs.hei.")
            if self.path.exists():
                self.read_only |= not self._is_writable()
            elif not create:
                raise NotFoundError(f"There is no store at {self.label}.")
            else:
                with self._translating():
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self._connect("mode=rwc").close()
        with self._connection() as sql:
            version = schema.version_of(sql, self.label)
            if not version and not create:
                raise NotFoundError(f"{self.label} is empty; it holds no store yet.")
            if not self.read_only:
                sql.execute(f"PRAGMA page_size = {schema.PAGE_SIZE}")
                _patiently(sql, "PRAGMA journal_mode = WAL")
        if version < len(schema.MIGRATIONS):
            if self.read_only:
                raise StorageError(f"{self.label} has an older format. Open it once for writing.")
            with self.write() as sql:
                schema.upgrade(sql, self.label)

    def _is_writable(self) -> bool:
        return self.path is None or all(
            os.access(p, os.W_OK) for p in (self.path, self.path.parent)
        )

    def _frozen(self) -> tuple[int, int] | None:
        """The size and time of a file that we may not write to, and that no one else has open."""
        if self.path is None or self._is_writable() or Path(f"{self.path}-wal").exists():
            return None
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _connect(self, mode: str) -> _Connection:
        uri = f"{self.path.as_uri()}?{mode}" if self.path else "file::memory:"
        timeout = _READ_TIMEOUT_MS / 1000
        return sqlite3.connect(
            uri,
            timeout,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
            uri=True,
        )

    def _take(self) -> _Connection:
        if self._closed:
            raise StorageError(f"{self.label} is closed.")
        try:
            sql = self._idle.pop()
        except IndexError:
            pass
        else:
            if sql.frozen is None or sql.frozen == self._frozen():
                return sql
            sql.close()
        # A write-ahead log cannot be read without creating files beside it, which a read-only
        # disk forbids. Elsewhere even readers connect for writing, so that they tidy up on closing.
        frozen = self._frozen()
        sql = self._connect(
            "immutable=1" if frozen else f"mode={'rw' if self._is_writable() else 'ro'}"
        )
        sql.frozen = frozen
        try:
            sql.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"
                f"PRAGMA trusted_schema = OFF; PRAGMA cache_size = -{_READ_CACHE_KIB};"
                f"PRAGMA journal_size_limit = {_WAL_KEPT}; PRAGMA query_only = {self.read_only:d}"
            )
        except BaseException:
            sql.close()
            raise
        return sql

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._storage_error(error) from error

    def _storage_error(self, error: Exception) -> StorageError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return StorageError(f"{self.label} is not a hei_store file.")
        return StorageError(f"{self.label}: {error}.")

    @contextmanager
    def _connection(self, begin: str | None = None) -> Iterator[sqlite3.Connection]:
        with gate, self._turn:
            sql = None
            try:
                sql = self._thread.sql = self._take()
                if begin:
                    sql.execute(begin)
                yield sql
            except sqlite3.Error as error:
                raise self._storage_error(error) from error
            finally:
                self._thread.sql = None
                if sql is not None:
                    sql.rollback()
                    self._idle.append(sql)
                    if self._closed:
                        self.close()

    @property
    def in_transaction(self) -> bool:
        """Whether this thread is in one."""
        return getattr(self._thread, "sql", None) is not None

    def read(self) -> AbstractContextManager[sqlite3.Connection]:
        """A consistent view of the latest commit, or the transaction that this thread is in."""
        return nullcontext(self._thread.sql) if self.in_transaction else self._connection("BEGIN")

    def renew(self, sql: sqlite3.Connection) -> None:
        """Move a read transaction on to the latest commit."""
        sql.rollback()
        sql.execute("BEGIN")

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """A transaction that waits its turn, and is on disk once it ends without an error."""
        with self._exclusive() as sql:
            _patiently(sql, "BEGIN IMMEDIATE")
            sql.execute(f"PRAGMA cache_size = -{_WRITE_CACHE_KIB}")
            try:
                yield sql
                sql.commit()
            finally:
                sql.execute(f"PRAGMA cache_size = -{_READ_CACHE_KIB}")

    def check_writable(self) -> None:
        if self.read_only:
            raise StorageError(f"{self.label} is open read-only.")

    def _exclusive(self) -> AbstractContextManager[sqlite3.Connection]:
        self.check_writable()
        if self.in_transaction:
            raise InputError("A filter or reranker cannot write to the store that is calling it.")
        return self._connection()

    def vacuum(self) -> None:
        """Rewrite the file without its free space, and empty the log of what was deleted."""
        with self._exclusive() as sql:
            _patiently(sql, "VACUUM")
            while sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                time.sleep(0.01)  # another connection is checkpointing, or still reading the log

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the latest commit to a new file, which appears only once it is whole."""
        target = Path(path).expanduser()
        if target.exists() or Path(f"{target}-wal").exists():
            raise InputError(f"{os.fspath(path)} already exists. Back up to a new path.")
        with self._translating():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hei-") as folder:
                partial = Path(folder, "backup")
                with self.read() as sql, closing(sqlite3.connect(partial)) as copy:
                    sql.backup(copy)
                if self.path:
                    partial.chmod(self.path.stat().st_mode | 0o200)
                partial.replace(target)

    def problems(self) -> list[str]:
        """What SQLite's own check finds wrong with the file."""
        with self.read() as sql:
            return [text for (text,) in sql.execute("PRAGMA integrity_check") if text != "ok"]

    def disconnect(self) -> None:
        """Close the idle connections, unless one of them is the store itself."""
        while self.path or self._closed:
            try:
                sql = self._idle.pop()
            except IndexError:
                return
            sql.close()

    def close(self) -> None:
        """Close every connection; one that is in use closes when its transaction ends."""
        self._closed = True
        with gate:
            self.disconnect()
