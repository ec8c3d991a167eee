"""One store file: its connections and transactions.

A transaction is never a `with` block. Ctrl-C can strike as a context manager's
`__exit__` begins, and a notebook would then hold the write lock for as long as the traceback.
For the same reason, no variable or comprehension in this package holds a cursor with unread rows.
"""

import logging
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, Concatenate

from hei_store.model.errors import InputError, NotFoundError, StorageError
from hei_store.runtime import forks
from hei_store.runtime.staging import staged
from hei_store.storage import aliases, blanking, log, schema

_READ_TIMEOUT_MS = 60_000  # readers wait only for another process's recovery or final checkpoint
_READ_CACHE_KIB, _WRITE_CACHE_KIB = 2048, 65_536
_LONG_WAIT = 30.0  # seconds, after which a writer says what it is waiting for
_CHUNK = 500  # values in one statement; well under the lowest limit that SQLite has shipped with
_logger = logging.getLogger("hei_store")


class Transaction(sqlite3.Connection):
    """A connection while it is in use. Outside this package it is only passed along."""

    format = 0  # the file's, if `schema.present_as_today` has been called for it
    frozen: tuple[int, int] | None = None  # the file's size and time, if opened as immutable
    waits: bool | None = True  # whether SQLite itself waits for locks; None if unknown
    widened = False  # whether its cache is a large write's

    def set_waiting(self, waits: bool) -> None:
        """A pragma is compiled anew each time, so runs of reads or of writes share one."""
        if self.waits is not waits:
            self.waits = None
            self.execute(f"PRAGMA busy_timeout = {_READ_TIMEOUT_MS * waits}")
            self.waits = waits

    def widen_cache(self) -> None:
        """Give the rest of a large write room for the pages that it keeps going back to."""
        self.widened = True
        self.execute(f"PRAGMA cache_size = -{_WRITE_CACHE_KIB}")

    def for_each_of(
        self, statement: str, fixed: tuple[Any, ...], values: Sequence[Any]
    ) -> list[Any]:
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


class _Current(threading.local):
    sql: Transaction | None = None


class _Idle(list[Transaction]):
    """The connections that are not in use."""

    store: tuple[Path, os.stat_result] | None = None  # once the file is known to be ours to write

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                with closing(self.pop()) as sql, suppress(sqlite3.Error, OSError):
                    if self.store and not self:
                        blanking.blank_if_last(sql, *self.store)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def is_corruption(error: BaseException | None) -> bool:
    """Whether SQLite found a page of the file damaged."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT


class Database:
    """A pool of connections to one file, or one connection behind a lock if there is no path."""

    def __init__(
        self, path: str | os.PathLike[str] | None, read_only: bool = False, create: bool = True
    ) -> None:
        if not isinstance(path, str | os.PathLike | None) or "\0" in str(path):
            raise InputError(f"A store's path must be a file name, not {path!r}.")
        in_memory = path is None or path == ":memory:"
        self.path = None if path is None or in_memory else Path(path).expanduser().resolve()
        self.label = "The in-memory store" if self.path is None else os.fspath(path or ".")
        self.read_only = read_only
        self._closed = False
        self._file: os.stat_result | None = None
        self._log = self.path and log.Log(self.path)
        self._second_name: str | None = None
        self._unvetted = False  # whether to look for `schema.is_erased` at the next write
        self._is_old = False  # whether it is read in an older format, as it cannot be migrated
        self._memory: Transaction | None = None
        self._idle = _Idle()
        self.turn: AbstractContextManager[Any] = threading.RLock() if in_memory else nullcontext()
        self._current = _Current()
        forks.register(self)
        # So that a program which never calls `close` still leaves one whole file.
        weakref.finalize(self, self._idle.close).atexit = not in_memory
        try:
            self._open(create and not read_only)
        except BaseException:
            self.close()
            raise

    def _open(self, create: bool) -> None:
        if self.path is not None:
            try:
                self._file = self._find(self.path, create)
                self._second_name = aliases.second_name(self.path)
            except (sqlite3.Error, OSError) as error:
                raise self._storage_error(error) from error
            self.read_only |= not self._is_writable()
        version = self.read(schema.version_of, self.label)
        if not version and not create:
            raise NotFoundError(f"{self.label} is empty; it holds no store yet.")
        if not self.read_only:
            self._using(self._start_log)
        self._unvetted = version > 0
        if version < schema.today():
            if self.read_only and version:
                self._is_old = True
            else:
                self.write(schema.upgrade, self.label)
        if self.path and self._file and self._is_writable():
            self._idle.store = self.path, self._file

    def _find(self, path: Path, create: bool) -> os.stat_result:
        if path.is_dir():
            raise StorageError(f"{self.label} is a folder. A store is one file, like docs.hei.")
        if not path.exists():
            if not create:
                raise NotFoundError(f"There is no store at {self.label}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with forks.this_thread.lock:
                self._connect("mode=rwc").close()
        elif path.stat().st_size == 1:  # which SQLite would take for empty, and overwrite
            raise StorageError(f"{self.label} is not a hei_store file.")
        return path.stat()

    def _start_log(self, sql: Transaction) -> None:
        sql.execute(f"PRAGMA page_size = {schema.PAGE_SIZE}")
        self._patiently(sql, "PRAGMA journal_mode = WAL")

    def _is_writable(self) -> bool:
        places = (self.path, self.path.parent) if self.path else ()
        return not self._second_name and all(os.access(place, os.W_OK) for place in places)

    def _frozen(self) -> tuple[int, int] | None:
        """The size and time of a file that we may not write to, and that no one else has open."""
        if not (self.path and self._log) or self._is_writable() or self._log.exists():
            return None
        if self._second_name and aliases.is_in_use(self.path):
            raise StorageError(
                f"{self.label} is in use under another name, whose latest writes cannot be read"
                f" here: {self._second_name}"
            )
        return _stamp(self.path)

    def _connect(self, mode: str) -> Transaction:
        return sqlite3.connect(
            f"{self.path.as_uri()}?{mode}" if self.path else "file::memory:",
            timeout=_READ_TIMEOUT_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
            factory=Transaction,
            uri=True,
        )

    def _check_open(self) -> None:
        """SQLite would go on using a deleted file, and acknowledge writes that no one can read."""
        if self._closed:
            raise StorageError(f"{self.label} is closed.")
        try:
            if not (self.path and self._file) or os.path.samestat(self._file, self.path.stat()):
                return
        except FileNotFoundError:
            pass
        except OSError as error:
            raise self._storage_error(error) from error
        raise StorageError(f"{self.label} was deleted, moved or replaced while open. Reopen it.")

    def _take(self) -> Transaction:
        self._check_open()
        try:
            sql = self._idle.pop()
        except IndexError:
            if self._memory is not None:  # an interruption kept it from the pool
                return self._memory
        else:
            if sql.frozen is None:
                return sql
            with ExitStack() as stale:
                stale.callback(sql.close)
                if sql.frozen == self._frozen():
                    stale.pop_all()
                    return sql
        # A write-ahead log cannot be read without creating files beside it, which a read-only
        # disk forbids. Elsewhere even readers connect for writing, so that they tidy up on closing.
        frozen = self._frozen()
        sql = self._connect(
            "immutable=1" if frozen else f"mode={'rw' if self._is_writable() else 'ro'}"
        )
        sql.frozen, self._memory = frozen, None if self.path else sql
        try:
            sql.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                f"PRAGMA trusted_schema = OFF; PRAGMA cache_size = -{_READ_CACHE_KIB};"
                f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {log.LIMIT};"
                f"PRAGMA query_only = {self.read_only:d}"
            )
        except BaseException:
            sql.close()
            raise
        return sql

    def _storage_error(self, error: Exception) -> StorageError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return StorageError(f"{self.label} is not a hei_store file.")
        advice = " Run check(), and restore a backup." if is_corruption(error) else ""
        return StorageError(f"{self.label}: {error}.{advice}")

    def begin(self, reading: bool = True) -> Transaction:
        """Start this thread's transaction. `_using` shows the locks to hold, and how to end it."""
        sql = self._current.sql = self._take()
        if reading:
            sql.set_waiting(True)
            sql.execute("BEGIN")
            if self._is_old:
                self._present_as_today(sql)
        return sql

    def renew(self, sql: Transaction) -> None:
        """Move a read transaction on to the latest commit."""
        sql.rollback()
        sql.execute("BEGIN")
        if self._is_old:
            self._present_as_today(sql)

    def _present_as_today(self, sql: Transaction) -> None:
        """Checked for each transaction, since another process may migrate the file."""
        while (version := sql.execute("PRAGMA user_version").fetchone()[0]) != sql.format:
            sql.rollback()
            schema.present_as_today(sql, version, self.label)
            sql.format = version
            sql.execute("BEGIN")

    def end(self, error: BaseException | None = None) -> None:
        """End this thread's transaction, if any. An `error` of SQLite's is raised as our own."""
        if (sql := self._current.sql) is not None:
            try:
                sql.rollback()
            finally:
                self._current.sql = None
                self._idle.append(sql)
            if self._closed:
                self.close()
            if not error and sql.frozen and self.path and sql.frozen != _stamp(self.path):
                raise StorageError(
                    f"{self.label} changed during a read that could take no lock. Try again."
                )
        if isinstance(error, sqlite3.Error):
            raise self._storage_error(error) from error

    def _using[T](self, work: Callable[..., T], *arguments: Any, reading: bool = False) -> T:
        with forks.this_thread.lock, self.turn:
            try:
                result = work(self.begin(reading), *arguments)
                self.end()
            except BaseException as error:  # which may have interrupted `end` itself
                self.end(error)
                raise
        return result

    def _patiently(self, sql: Transaction, statement: str) -> None:
        """Run a statement that needs the write lock, for as long as other writers hold it."""

        def attempt() -> bool:
            try:
                sql.execute(statement).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                return False
            return True

        sql.set_waiting(False)
        self._until(attempt)

    def _until(self, succeeds: Callable[[], bool]) -> None:
        """SQLite's own waiting ignores Ctrl-C, and backs off until a busy writer starves others."""
        warn_at = time.monotonic() + _LONG_WAIT
        while not succeeds():
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                _logger.warning(
                    "Still waiting for another connection to finish with %s.", self.label
                )
            time.sleep(random.SystemRandom().uniform(0.0005, 0.003))

    def _fold(self, mode: log.Mode) -> log.Outcome:
        """Try once, without waiting, to fold the log into the file and leave it unused."""

        def fold(sql: Transaction) -> log.Outcome:
            sql.set_waiting(False)
            try:
                self._current.sql = None  # each guard is a transaction of its own
                self._using(log.checkpoint, sql, mode, reading=True)
                return self._using(log.checkpoint, sql, mode, reading=True)
            finally:
                self._current.sql = sql

        return self._using(fold)

    @property
    def current(self) -> Transaction | None:
        """The transaction that this thread is in."""
        return self._current.sql

    def read[**P, T](
        self, work: Callable[Concatenate[Transaction, P], T], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Call `work` on the latest commit, or in the transaction that this thread is in."""
        if (sql := self._current.sql) is None:
            return self._using(work, *arguments, reading=True)
        return work(sql, *arguments, **_)

    def write[**P, T](
        self, work: Callable[Concatenate[Transaction, P], T], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Wait for other writers, then call `work`. If this returns, its changes are on disk."""

        def transaction(sql: Transaction) -> T:
            self._patiently(sql, "BEGIN IMMEDIATE")
            try:
                result = work(sql, *arguments, **_)
                sql.execute("COMMIT")  # which, unlike `commit()`, is compiled only once
                return result
            finally:
                if sql.widened:
                    sql.execute(f"PRAGMA cache_size = -{_READ_CACHE_KIB}")
                    sql.widened = False

        self.check_writable()
        result = self._using(transaction)
        if self._unvetted:
            self._erase_earlier_deletions()
        if self._log:
            # The write has committed, so it must not look failed. The next one tries again.
            with suppress(StorageError, OSError):
                self._log.trim(self._fold)
        return result

    def _erase_earlier_deletions(self) -> None:
        self._unvetted = False
        try:
            if not self.read(schema.is_erased):
                self._rewrite()
        except StorageError as error:
            _logger.warning("Text that was deleted earlier is still in the file: %s", error)

    def check_writable(self) -> None:
        if self._second_name:
            raise StorageError(f"{self.label} is open read-only, because {self._second_name}")
        if self.read_only:
            raise StorageError(f"{self.label} is open read-only.")
        if self.current:
            raise InputError("A filter cannot write to the store that is calling it.")

    def _rewrite(self) -> None:
        self._using(self._patiently, "VACUUM")
        self.write(schema.note, "erased", "rewritten")

    def vacuum(self) -> None:
        """Rewrite the file without its free space, and empty the log of what was deleted."""
        self.check_writable()
        self._rewrite()
        if self._log:
            self._until(lambda: not self._fold("TRUNCATE").blocked)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the latest commit to a new file, which appears only once it is whole."""
        target = Path(path).expanduser()
        if target.exists() or Path(f"{target}-wal").exists():
            raise InputError(f"{os.fspath(path)} already exists. Back up to a new path.")

        def copy(sql: sqlite3.Connection) -> None:
            with staged(target) as partial:
                with closing(sqlite3.connect(partial)) as duplicate:
                    sql.backup(duplicate)
                    if not schema.is_erased(duplicate):
                        duplicate.execute("VACUUM")
                blanking.blank(partial)
                if self.path:
                    partial.chmod(self.path.stat().st_mode | 0o200)

        try:
            self.read(copy)
        except OSError as error:
            raise StorageError(f"Cannot back up to {os.fspath(path)}: {error}.") from error

    def disconnect(self) -> None:
        """Close the idle connections, unless one of them is the store itself."""
        if self.path or self._closed:
            self._idle.close()

    def close(self) -> None:
        """Close every connection; one that is in use closes when its transaction ends."""
        if self._idle.store and not (self._idle or self._closed or self.current):
            with suppress(StorageError):  # reconnect after a fork, to fold in what children wrote
                self.read(schema.is_erased)
        self._closed = True
        with forks.this_thread.lock:
            self.disconnect()
