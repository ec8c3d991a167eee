"""The size of a file's pages. SQLite leaves empty the end of a page that no record fits."""

import sqlite3
from contextlib import suppress

USUAL, LARGEST = 2**13, 2**16  # bytes


def size_for(vector_bytes: int) -> int:
    """Room for five vectors. More would waste less, but fetching a record copies its whole page."""
    return min(max(1 << (5 * vector_bytes - 1).bit_length(), USUAL), LARGEST)


def can_grow(sql: sqlite3.Connection, size: int) -> bool:
    """Only in a file that is quick to rewrite, and that has no vectors yet."""
    statement = (
        "SELECT 1 FROM pragma_page_size, pragma_page_count WHERE page_size < ?"
        " AND page_count < 2048 AND NOT EXISTS (SELECT 1 FROM collections WHERE dimension)"
    )
    return bool(sql.execute(statement, (size,)).fetchall())


def grow(sql: sqlite3.Connection, size: int) -> None:
    """Do nothing if another connection is open. Close `sql` afterwards, as it keeps all others out.

    A file with a write-ahead log cannot change its pages, so a rollback journal guards this step.
    """
    with suppress(sqlite3.OperationalError):
        sql.executescript("PRAGMA busy_timeout = 0; PRAGMA locking_mode = EXCLUSIVE")
        sql.execute("BEGIN EXCLUSIVE")
        if can_grow(sql, size):
            sql.executescript(
                f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {size}; VACUUM;"
                "PRAGMA journal_mode = WAL"
            )
