"""One handle's transactions on a store.

A transaction is a call to `read` or `write`, never a `with` block. Ctrl-C can strike just as a
context manager's `__exit__` begins. A notebook keeps the traceback, which would then keep the write
lock. For the same reason, no variable in this package holds a cursor that has unread rows.
"""

import logging
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any

from hei_store.model.errors import InputError, NotFoundError, StorageError
from hei_store.runtime import forks
from hei_store.storage import log, pages, schema
from hei_store.storage.disk import StoreFile
from hei_store.storage.pool import READ_CACHE_KIB, READ_TIMEOUT_MS, Connection, pool_for

_WRITE_CACHE_KIB = 65_536
_CHUNK = 500  # values in one statement; well under the lowest limit that SQLite has shipped with
_LONG_WAIT = 30.0  # seconds, after which a writer says what it is waiting for
_logger = logging.getLogger("hei_store")


@lru_cache(maxsize=256)
def _with_marks(statement: str, count: int) -> str:
    return statement.format(",".join("?" * count))


class Transaction(Connection):
    """A connection while it is in use. Outside this package it is only passed along."""

    format = 0  # the format that its temporary views were made for, if the file is an older one
    waits: bool | None = True  # whether SQLite itself waits for locks; None if unknown
    widened = False  # whether it has the larger cache of a large write

    def set_waiting(self, waits: bool) -> None:
        """Setting a pragma is slow, so it is done only on changing between reading and writing."""
        if self.waits is not waits:
            self.waits = None
            self.execute(f"PRAGMA busy_timeout = {READ_TIMEOUT_MS * waits}")
            self.waits = waits

    def widen_cache(self, wide: bool = True) -> None:
        """Give the rest of a large write room for the pages that it keeps going back to."""
        self.widened = wide
        self.execute(f"PRAGMA cache_size = -{_WRITE_CACHE_KIB if wide else READ_CACHE_KIB}")

    def for_each_of(self, statement: str, fixed: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Run `statement`, whose `{}` stands for `values` and follows the `fixed` parameters."""
        rows: list[Any] = []
        for start in range(0, len(values), _CHUNK):
            chunk = values[start : start + _CHUNK]
            rows += self.execute(_with_marks(statement, len(chunk)), (*fixed, *chunk))
        return rows

    def sequence_of(self, collection: int) -> int | None:
        """The number of the collection's commit that this transaction sees."""
        statement = "SELECT sequence FROM collections WHERE id = ?"
        row = self.execute(statement, (collection,)).fetchone()
        return row[0] if row else None


class _Current(threading.local):
    sql: Transaction | None = None


class Database:
    """A store in memory has only one connection, so threads take a `turn` at it."""

    def __init__(
        self, path: str | os.PathLike[str] | None, read_only: bool = False, create: bool = True
    ) -> None:
        create = create and not read_only
        self.file = file = StoreFile(path, create)
        self.path, self.label = file.path, file.label
        self.read_only = read_only or not file.is_writable()
        self.turn = nullcontext() if self.path else threading.RLock()
        self._log = self.path and log.Log(self.path)
        self._pool, self._user = pool_for(file, self.read_only, Transaction), object()
        self._pool.users.add(self._user)
        self._current = _Current()
        self.mapped: dict[str, tuple[str, os.stat_result]] = {}  # by kind, the cache's files in use
        self._closed = self._pages_are_settled = False
        self._is_old = False  # whether it has an older format, and we may not migrate it
        # So that a program which never calls `close` still leaves one whole file.
        weakref.finalize(self, self._pool.leave, self._user).atexit = self.path is not None
        try:
            self._open(create)
        except BaseException:
            self.close()
            raise

    def _open(self, create: bool) -> None:
        version = self.read(schema.version_of, self.label)
        if not version and not create:
            raise NotFoundError(f"{self.label} is empty; it holds no store yet.")
        # Format 1 left deleted text in free pages. Our first write looks, and erases any.
        self._may_hold_deleted_text = version > 0
        if not self.read_only:
            self._using(self._start_log)
        if version < schema.today():
            if self.read_only and version:
                self._is_old = True
            else:
                self.write(schema.upgrade, self.label)
        self._pool.file.may_blank = self.file.is_writable()

    def _start_log(self, sql: Transaction) -> None:
        sql.execute(f"PRAGMA page_size = {pages.USUAL}")
        self._patiently(sql, "PRAGMA journal_mode = WAL")

    def _take(self) -> Transaction:
        self._check_open()
        frozen = self.file.frozen() if self._pool.was_frozen else None
        try:
            sql = self._pool.idle.pop()
        except IndexError:
            return self._pool.new()
        if sql.frozen in (None, frozen):
            return sql
        sql.close()  # the file has changed, which a connection without locks would not notice
        return self._pool.new()

    def _check_open(self) -> None:
        """SQLite would go on using a deleted file, and acknowledge writes that no one can read."""
        if self._closed:
            raise StorageError(f"{self.label} is closed.")
        try:
            opened = self.file.as_opened
            if not (self.path and opened) or os.path.samestat(opened, self.path.stat()):
                return
        except FileNotFoundError:
            pass
        except OSError as error:
            raise self.file.error_for(error) from error
        raise StorageError(f"{self.label} was deleted, moved or replaced while open. Reopen it.")

    def mapping_is_stale(self) -> bool:
        """Whether a mapped file has changed. Deleting one leaves its mapping whole."""
        for path, then in tuple(self.mapped.values()):
            try:
                now = os.stat(path)  # noqa: PTH116
            except OSError:
                continue
            is_same = (now.st_mtime_ns, now.st_ctime_ns) == (then.st_mtime_ns, then.st_ctime_ns)
            if not is_same and os.path.samestat(now, then):
                self.mapped.clear()
                return True
        return False

    def close(self) -> None:
        """A connection that is in use closes when its transaction ends."""
        pool = self._pool
        if self.path and pool.file.may_blank and not (pool.idle or self._closed or self.current):
            with suppress(StorageError):  # reconnect after a fork, to fold in what children wrote
                self.read(schema.is_erased)
        self._closed = True
        pool.leave(self._user)

    # Transactions

    @property
    def current(self) -> Transaction | None:
        """The transaction that this thread is in."""
        return self._current.sql

    def read[*A, T](self, work: Callable[[Transaction, *A], T], *arguments: *A) -> T:
        """Call `work` on the latest commit, or in the transaction that this thread is in."""
        if (sql := self._current.sql) is None:
            return self._using(work, *arguments, reading=True)
        return work(sql, *arguments)

    def read_once[*A, T](self, work: Callable[[Transaction, *A], T], *arguments: *A) -> T:
        """`read` for one statement on `entries`, which every format has. It saves the BEGIN."""

        def statement(sql: Transaction) -> T:
            sql.set_waiting(True)
            return work(sql, *arguments)

        return self.read(work, *arguments) if self._current.sql else self._using(statement)

    def write[*A, T](self, work: Callable[[Transaction, *A], T], *arguments: *A) -> T:
        """Wait for other writers, then call `work`. If this returns, its changes are on disk."""

        def transaction(sql: Transaction) -> T:
            self._patiently(sql, "BEGIN IMMEDIATE")
            try:
                result = work(sql, *arguments)
                sql.execute("COMMIT")  # which, unlike `commit()`, is compiled only once
                return result
            finally:
                if sql.widened:
                    sql.widen_cache(False)

        self.check_writable()
        result = self._using(transaction)
        if self._may_hold_deleted_text:
            self._erase_deleted_text()
        if self._log:
            # The write has committed, so it must not look failed. The next one tries again.
            with suppress(StorageError, OSError):
                self._log.trim(self._fold)
        return result

    def check_writable(self) -> None:
        if reason := self.file.second_name:
            raise StorageError(f"{self.label} is open read-only, because {reason}")
        if self.read_only:
            raise StorageError(f"{self.label} is open read-only.")
        if self.current:
            raise InputError("A filter cannot write to its store, nor can `at_one_commit`.")

    def _using[T](self, work: Callable[..., T], *arguments: Any, reading: bool = False) -> T:
        with forks.this_thread.lock, self.turn:
            try:
                result = work(self.begin(reading), *arguments)
                self.end()
            except BaseException as error:  # which may have interrupted `end` itself
                self.end(error)
                raise
        return result

    def begin(self, reading: bool = True) -> Transaction:
        """Start this thread's transaction. `_using` shows the locks to hold, and how to end it."""
        sql = self._current.sql = self._take()
        if reading:
            sql.set_waiting(True)
            self.renew(sql)
        return sql

    def renew(self, sql: Transaction) -> None:
        """Move a read transaction on to the latest commit."""
        sql.rollback()
        sql.execute("BEGIN")
        # Checked each time, since another process may migrate the file.
        is_old = self._is_old or sql.format
        if is_old and sql.execute("PRAGMA user_version").fetchone()[0] != sql.format:
            sql.format = schema.present_as_today(sql, self.label)
            self.renew(sql)

    def end(self, error: BaseException | None = None) -> None:
        """End this thread's transaction, if any. An `error` of SQLite's is raised as our own."""
        if (sql := self._current.sql) is not None:
            try:
                sql.rollback()
            finally:
                self._current.sql = None
                self._pool.idle.append(sql)
            if self._closed:
                self.close()
            if not error and sql.frozen and sql.frozen != self.file.stamp():
                raise StorageError(
                    f"{self.label} changed during a read that could take no lock. Try again."
                )
        if isinstance(error, sqlite3.Error):
            raise self.file.error_for(error) from error

    # Waiting. SQLite's own ignores Ctrl-C, and backs off until a busy writer starves the others.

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
        warn_at = time.monotonic() + _LONG_WAIT
        while not succeeds():
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                _logger.warning(
                    "Still waiting for another connection to finish with %s.", self.label
                )
            time.sleep(random.SystemRandom().uniform(0.0005, 0.003))

    # The whole file

    def _fold(self, mode: log.Mode) -> log.Outcome:
        """Try once, without waiting, to fold the log into the file and leave it unused."""

        def fold(sql: Transaction) -> log.Outcome:
            sql.set_waiting(False)
            try:
                # `log.checkpoint` says why it takes two calls, each beside a second connection.
                self._current.sql = None
                self.read(log.checkpoint, sql, mode)
                return self.read(log.checkpoint, sql, mode)
            finally:
                self._current.sql = sql

        return self._using(fold)

    def fit_pages(self, vector_bytes: int) -> None:
        """Before a file's first vectors, give it pages that suit them."""

        def grow(sql: Transaction) -> None:
            try:
                self._pool.disconnect()
                pages.grow(sql, size)
            finally:
                self._current.sql = None
                sql.close()

        if self.path and not self._pages_are_settled:
            self.check_writable()
            if (size := pages.size_for(vector_bytes)) > pages.USUAL and self.read(
                pages.can_grow, size
            ):
                try:
                    self._using(grow)
                finally:
                    self._using(self._start_log)
            self._pages_are_settled = True

    def _erase_deleted_text(self) -> None:
        self._may_hold_deleted_text = False
        try:
            if not self.read(schema.is_erased):
                self._rewrite()
        except StorageError as error:
            _logger.warning("Text that was deleted earlier is still in the file: %s", error)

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
        self.read(self.file.back_up, path)
