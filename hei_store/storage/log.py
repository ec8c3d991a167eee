"""Folding the write-ahead log into the file, safely and in spite of overlapping readers.

SQLite starts the log afresh only at a commit that finds all of it folded in, and no reader using
it. Readers that always overlap allow that only if the writers pause.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import Literal, NamedTuple

LIMIT = 2**23  # bytes; a log that starts afresh is cut to this, so a longer one is due
PATIENCE = 1.0  # seconds that a writer first waits for readers, once the log is urgent
_URGENT = 2  # a log of over this many times `LIMIT` is urgent
_BRIEF = 0.02  # the share of its patience that a writer has until then

type Mode = Literal["RESTART", "TRUNCATE"]


class Outcome(NamedTuple):
    blocked: bool
    length: int  # pages in the log
    folded: int  # those that are in the file too; -1 if another checkpoint was running


def checkpoint(guard: Connection, sql: Connection, mode: Mode) -> Outcome:
    """A checkpoint beside other users. `guard` is another connection, which has run `BEGIN`.

    Before SQLite 3.51.3, a checkpoint that misses another connection's restart of the log marks
    pages as folded that are not (the "WAL-reset bug"). Every mode can, as each carries on without
    the write lock if that is taken. A reader rules it out: one that uses the log prevents the
    restart, and one that does not prevents the folding. So it takes two calls to succeed, one that
    folds the log and one that finds it unused.
    """
    guard.execute("SELECT count(*) FROM sqlite_master").fetchall()
    return Outcome(*sql.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()[0])


class Log:
    def __init__(self, store: Path) -> None:
        self._name = f"{store}-wal"
        self._patience = PATIENCE
        self._stuck_at: int | None = None  # how far it was folded when a writer last gave up

    def _size(self) -> int:
        return os.stat(self._name).st_size  # noqa: PTH116

    def trim(self, fold: Callable[[Mode], Outcome]) -> None:
        """After a commit, see that the next one can restart a log that has grown long.

        A reader that outlasts the wait, such as a backup, is not waited for again. If others as
        slow follow it, each wait is twice the last, until one is enough.
        """
        began, folded = time.monotonic(), -1
        while (size := self._size()) > LIMIT and (outcome := fold("RESTART")).blocked:
            if outcome.folded == self._stuck_at:
                return
            folded = max(folded, outcome.folded)
            share = 1 if size > _URGENT * LIMIT else _BRIEF
            if time.monotonic() - began > share * self._patience:
                if folded >= 0:
                    self._stuck_at, self._patience = folded, 2 * self._patience
                return
            time.sleep(0.0005)
        self._stuck_at, self._patience = None, PATIENCE
