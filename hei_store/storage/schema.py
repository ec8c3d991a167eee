"""The file format: its marks, its tables, and the migrations that lead to today's version."""

import sqlite3
from collections.abc import Callable
from typing import Literal

from hei_store.model.errors import StorageError

APPLICATION_ID = int.from_bytes(b"HEIs")
PAGE_SIZE = 8192
ARRAY_TABLES = "generations", "codes", "postings", "words", "calibrations", "queries"
type Note = Literal["erased", "rewritten"]  # about the whole file; no collection is number 0
_NOTE = "entries WHERE collection = 0 AND namespace = 'file' AND key = ?"


def _format_1(sql: sqlite3.Connection) -> None:
    # AUTOINCREMENT, so that a handle on a dropped collection never meets its successor.
    sql.execute(
        """CREATE TABLE collections (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            name TEXT NOT NULL UNIQUE,
            config TEXT NOT NULL,
            dimension INTEGER,
            sequence INTEGER NOT NULL DEFAULT 0,
            next_row INTEGER NOT NULL DEFAULT 0,
            live INTEGER NOT NULL DEFAULT 0,
            changes INTEGER NOT NULL DEFAULT 0,
            generation INTEGER NOT NULL DEFAULT 0,
            learned INTEGER NOT NULL DEFAULT 0,
            base INTEGER NOT NULL DEFAULT 0,
            tail_row INTEGER NOT NULL DEFAULT 0,
            split INTEGER NOT NULL DEFAULT 0,
            sealed INTEGER NOT NULL DEFAULT 0,
            calibration INTEGER NOT NULL DEFAULT 0,
            calibrated_at INTEGER NOT NULL DEFAULT 0
        )"""
    )
    sql.execute("CREATE TABLE models (collection INTEGER PRIMARY KEY, fingerprint TEXT)")
    sql.execute(
        """CREATE TABLE records (
            row INTEGER PRIMARY KEY,
            collection INTEGER NOT NULL,
            id TEXT NOT NULL,
            source TEXT,
            position INTEGER,
            owner TEXT,
            metadata TEXT NOT NULL,
            text TEXT,
            payload TEXT,
            vector BLOB NOT NULL
        )"""
    )
    sql.execute("CREATE UNIQUE INDEX records_by_id ON records (collection, id)")
    sql.execute(
        "CREATE INDEX records_by_source ON records (collection, source, position)"
        " WHERE source IS NOT NULL"
    )
    sql.execute(
        "CREATE TABLE tombstones (collection INTEGER, sequence INTEGER, row INTEGER,"
        " PRIMARY KEY (collection, sequence, row)) WITHOUT ROWID"
    )
    for table in ("generations", "codes", "postings", "words", "calibrations", "queries"):
        sql.execute(
            f"CREATE TABLE {table} (collection INTEGER, start INTEGER, stop INTEGER, name TEXT,"
            " at INTEGER, size INTEGER, checksum INTEGER, data BLOB,"
            " PRIMARY KEY (collection, start, stop, name, at))"
        )
    sql.execute(
        "CREATE TABLE entries (collection INTEGER, namespace TEXT, key TEXT, label TEXT,"
        " stamp REAL, value TEXT, PRIMARY KEY (collection, namespace, key))"
    )
    sql.execute("CREATE INDEX entries_by_label ON entries (collection, namespace, label)")


# A released migration never changes. A new format appends one that upgrades the last.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_format_1]


def version_of(sql: sqlite3.Connection, label: str) -> int:
    """The file's format, or 0 for an empty file. Anything else is refused."""
    application, version, objects = sql.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or objects):
        raise StorageError(f"{label} is an SQLite database, but not a hei_store file.")
    if version > len(MIGRATIONS):
        raise StorageError(
            f"{label} has format {version}, and this hei_store reads up to {len(MIGRATIONS)}."
            " Upgrade hei_store."
        )
    return int(version)


def is_erased(sql: sqlite3.Connection) -> bool:
    """Whether the file's free space is blank. The first release left deleted text there."""
    return bool(sql.execute(f"SELECT 1 FROM {_NOTE}", ("erased",)).fetchall())


def note(sql: sqlite3.Connection, *keys: Note) -> None:
    statement = "INSERT OR IGNORE INTO entries (collection, namespace, key) VALUES (0, 'file', ?)"
    sql.executemany(statement, zip(keys))


def take_note(sql: sqlite3.Connection, key: Note) -> bool:
    """Remove a note, and return whether it was there."""
    return sql.execute(f"DELETE FROM {_NOTE}", (key,)).rowcount > 0


def file_problems(sql: sqlite3.Connection) -> tuple[str, ...]:
    """What SQLite's own check finds wrong with the file's pages and indexes."""
    found = sql.execute("PRAGMA integrity_check").fetchall()
    return tuple(text for (text,) in found if text != "ok")


def upgrade(sql: sqlite3.Connection, label: str) -> None:
    """Bring the file to today's format, inside the caller's write transaction."""
    version = version_of(sql, label)
    for migration in MIGRATIONS[version:]:
        migration(sql)
    if not version:
        note(sql, "erased")
    sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
