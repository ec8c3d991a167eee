"""The tables of each format, as the steps that lead from an empty file to today's."""

import sqlite3
from collections.abc import Callable

from hei_store.storage import checksums

_ARRAYS = (
    "(collection INTEGER, start INTEGER, stop INTEGER, name TEXT, at INTEGER, size INTEGER,"
    " checksum INTEGER, data BLOB, PRIMARY KEY (collection, start, stop, name, at))"
)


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
        sql.execute(f"CREATE TABLE {table} {_ARRAYS}")
    sql.execute(
        "CREATE TABLE entries (collection INTEGER, namespace TEXT, key TEXT, label TEXT,"
        " stamp REAL, value TEXT, PRIMARY KEY (collection, namespace, key))"
    )
    sql.execute("CREATE INDEX entries_by_label ON entries (collection, namespace, label)")


# Format 2's tables, as queries of format 1. They let a file that cannot be migrated be read.
_FROM_FORMAT_1 = {
    "collections": "SELECT *, 0 AS amended, x'' AS salt FROM main.collections",
    "records": "SELECT *, NULL AS checksum FROM main.records",
    "segments": "SELECT id AS collection, 0 AS start, split AS stop, NULL AS revision"
    " FROM main.collections WHERE 0 < split"
    " UNION ALL SELECT id, split, sealed, NULL FROM main.collections WHERE split < sealed",
    "places": " UNION ALL ".join(
        f"SELECT DISTINCT collection, '{table}' AS kind, collection AS parcel, start, stop,"
        f" NULL AS touched FROM main.{table}"
        for table in ("generations", "codes", "postings", "words")
    ),
    "documents": "SELECT collection, owner, source, count(*) AS chunks FROM main.records"
    " WHERE owner IS NOT NULL AND source IS NOT NULL GROUP BY collection, owner, source",
    "amendments": "SELECT * FROM main.tombstones WHERE 0",
}


def _format_2(sql: sqlite3.Connection) -> None:
    for statement in (
        "CREATE TABLE segments (collection INTEGER, start INTEGER, stop INTEGER, revision INTEGER,"
        " PRIMARY KEY (collection, start)) WITHOUT ROWID",
        f"INSERT INTO segments {_FROM_FORMAT_1['segments']}",
        "CREATE TABLE places (collection INTEGER, kind TEXT, parcel INTEGER, start INTEGER,"
        " stop INTEGER, touched REAL, PRIMARY KEY (collection, kind, parcel, start, stop))"
        " WITHOUT ROWID",
        f"INSERT INTO places {_FROM_FORMAT_1['places']}",
        f"CREATE TABLE columns {_ARRAYS}",
        "CREATE TABLE documents (collection INTEGER, owner TEXT, source TEXT, chunks INTEGER,"
        " PRIMARY KEY (collection, owner, source)) WITHOUT ROWID",
        f"INSERT INTO documents {_FROM_FORMAT_1['documents']}",
        "CREATE TABLE amendments (collection INTEGER, sequence INTEGER, row INTEGER PRIMARY KEY)",
        "CREATE INDEX amendments_by_sequence ON amendments (collection, sequence)",
        # With `split` gone, an older program that still has the file open can write nothing.
        "ALTER TABLE collections RENAME COLUMN split TO amended",
        "ALTER TABLE collections ADD COLUMN salt BLOB",
        "ALTER TABLE records ADD COLUMN checksum INTEGER",
        # So many amendments make the next upkeep build the segments' filter columns and words.
        "UPDATE collections SET amended = learned << 40, salt = randomblob(16),"
        " sequence = sequence + 1, generation = generation + 1",
    ):
        sql.execute(statement)
    checksums.add_to_every_row(sql)


# A released migration never changes. A new format appends one that upgrades the last.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_format_1, _format_2]
# For each older format that can be read as it is, the views that stand in for today's tables.
VIEWS = {1: _FROM_FORMAT_1}
