"""The file format: its marks, and bringing an older file up to date."""

import sqlite3
from typing import Literal

from hei_store.model.errors import StorageError
from hei_store.storage import migrations

APPLICATION_ID = int.from_bytes(b"HEIs")
type Note = Literal["erased", "rewritten"]  # about the whole file; no collection is number 0
_NOTE = "entries WHERE collection = 0 AND namespace = 'file' AND key = ?"


def today() -> int:
    return len(migrations.MIGRATIONS)


def version_of(sql: sqlite3.Connection, label: str) -> int:
    """The file's format, or 0 for an empty file. Anything else is refused."""
    application, version, objects = sql.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or objects):
        raise StorageError(f"{label} is an SQLite database, but not a hei_store file.")
    if version > today():
        raise StorageError(
            f"{label} has format {version}, and this hei_store reads up to {today()}."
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


def present_as_today(sql: sqlite3.Connection, label: str) -> int:
    """Hide an older format's tables behind temporary views, and return the format.

    This ends the connection's transaction.
    """
    version = version_of(sql, label)
    if version < today() and version not in migrations.VIEWS:
        raise StorageError(f"{label} has an older format. Open it once for writing.")
    views = migrations.VIEWS.get(version, {})
    # Setting `temp_store` to another value drops whatever views there are.
    sql.executescript(
        "PRAGMA temp_store = DEFAULT; PRAGMA temp_store = MEMORY; PRAGMA query_only = 0;"
        + "".join(f"CREATE TEMP VIEW {name} AS {query};" for name, query in views.items())
        + "PRAGMA query_only = 1"
    )
    return version


def upgrade(sql: sqlite3.Connection, label: str) -> None:
    """Bring the file to today's format, inside the caller's write transaction."""
    version = version_of(sql, label)
    for migration in migrations.MIGRATIONS[version:]:
        migration(sql)
    if not version:
        note(sql, "erased")
    sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {today()}")
