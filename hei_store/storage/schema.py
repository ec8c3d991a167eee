"""The file format: its marks, its tables, and the migrations that lead to today's version."""

import sqlite3
from collections.abc import Callable
from typing import TYPE_CHECKING

from hei_store.errors import StorageError

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"HEIs")
PAGE_SIZE = 8192
ARRAY_TABLES = "generations", "codes", "postings", "words", "calibrations", "queries"


def _format_1(db: Database) -> None:
    # AUTOINCREMENT, so that a handle on a dropped collection never meets its successor.
    db.execute(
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
    db.create_table("models", {"collection": int, "fingerprint": str}, pk="collection")
    records = db.create_table(
        "records",
        {"row": int, "collection": int, "id": str, "source": str, "position": int, "owner": str}
        | {"metadata": str, "text": str, "payload": str, "vector": bytes},
        pk="row",
        not_null={"collection", "id", "metadata", "vector"},
    )
    records.create_index(["collection", "id"], "records_by_id", unique=True)
    db.execute(
        "CREATE INDEX records_by_source ON records (collection, source, position)"
        " WHERE source IS NOT NULL"
    )
    db.execute(
        "CREATE TABLE tombstones (collection INTEGER, sequence INTEGER, row INTEGER,"
        " PRIMARY KEY (collection, sequence, row)) WITHOUT ROWID"
    )
    for table in ("generations", "codes", "postings", "words", "calibrations", "queries"):
        key = {"collection": int, "start": int, "stop": int, "name": str, "at": int}
        db.create_table(table, key | {"size": int, "checksum": int, "data": bytes}, pk=tuple(key))
    entries = db.create_table(
        "entries",
        {
            "collection": int,
            "namespace": str,
            "key": str,
            "label": str,
            "stamp": float,
            "value": str,
        },
        pk=("collection", "namespace", "key"),
    )
    entries.create_index(["collection", "namespace", "label"], "entries_by_label")


# A released migration never changes. A new format appends one that upgrades the last.
MIGRATIONS: list[Callable[[Database], None]] = [_format_1]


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


def file_problems(sql: sqlite3.Connection) -> tuple[str, ...]:
    """What SQLite's own check finds wrong with the file's pages and indexes."""
    found = sql.execute("PRAGMA integrity_check").fetchall()
    return tuple(text for (text,) in found if text != "ok")


def upgrade(sql: sqlite3.Connection, label: str) -> None:
    """Bring the file to today's format, inside the caller's write transaction."""
    from sqlite_utils import Database  # slow to import, and most opens need no migration

    db = Database(sql, execute_plugins=False, recursive_triggers=False)
    for migration in MIGRATIONS[version_of(sql, label) :]:
        migration(db)
    sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
