"""A store's file on disk: finding it, learning whether it may be written, and copying it."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from hei_store.model.errors import InputError, NotFoundError, StorageError
from hei_store.runtime import forks
from hei_store.runtime.staging import staged
from hei_store.storage import aliases, blanking, schema


class StoreFile:
    """A store in memory has no `path`."""

    def __init__(self, path: str | os.PathLike[str] | None, create: bool) -> None:
        if not isinstance(path, str | os.PathLike | None) or "\0" in str(path):
            raise InputError(f"A store's path must be a file name, not {path!r}.")
        in_memory = path is None or path == ":memory:"
        self.path = None if path is None or in_memory else Path(path).expanduser().resolve()
        self.label = "The in-memory store" if in_memory else os.fspath(path or ".")
        self.may_blank = False  # set once it is known to be a store, and writable
        try:
            self.as_opened = self._find(self.path, create) if self.path else None
            self.second_name = self.path and aliases.second_name(self.path)
        except (sqlite3.Error, OSError) as error:
            raise self.error_for(error) from error

    def _find(self, path: Path, create: bool) -> os.stat_result:
        if path.is_dir():
            raise StorageError(f"{self.label} is a folder. A store is one file, like docs.hei.")
        if not path.exists():
            if not create:
                raise NotFoundError(f"There is no store at {self.label}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with forks.this_thread.lock:
                sqlite3.connect(path).close()
        elif path.stat().st_size == 1:  # which SQLite would take for empty, and overwrite
            raise StorageError(f"{self.label} is not a hei_store file.")
        return path.stat()

    def is_writable(self) -> bool:
        places = (self.path, self.path.parent) if self.path else ()
        return not self.second_name and all(os.access(place, os.W_OK) for place in places)

    def stamp(self) -> tuple[int, int] | None:
        """The file's size and time."""
        status = self.path.stat() if self.path else None
        return (status.st_size, status.st_mtime_ns) if status else None

    def frozen(self) -> tuple[int, int] | None:
        """The stamp of a file that we may not write to, and that no one else has open."""
        if not self.path or self.is_writable():
            return None
        if any(Path(f"{self.path}-{kind}").exists() for kind in ("wal", "journal")):
            return None
        if self.second_name and aliases.is_in_use(self.path):
            raise StorageError(
                f"{self.label} is in use under another name, whose latest writes cannot be read"
                f" here: {self.second_name}"
            )
        return self.stamp()

    def back_up(self, sql: sqlite3.Connection, path: str | os.PathLike[str]) -> None:
        target = Path(path).expanduser()
        if target.exists() or Path(f"{target}-wal").exists():
            raise InputError(f"{os.fspath(path)} already exists. Back up to a new path.")
        try:
            with staged(target) as partial:
                with closing(sqlite3.connect(partial)) as duplicate:
                    sql.backup(duplicate)
                    if not schema.is_erased(duplicate):
                        duplicate.execute("VACUUM")
                blanking.blank(partial)
                if self.path:
                    partial.chmod(self.path.stat().st_mode | 0o200)
        except OSError as error:
            raise StorageError(f"Cannot back up to {os.fspath(path)}: {error}.") from error

    def error_for(self, error: Exception) -> StorageError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return StorageError(f"{self.label} is not a hei_store file.")
        advice = " Run check(), and restore a backup." if is_corruption(error) else ""
        return StorageError(f"{self.label}: {error}.{advice}")


def is_corruption(error: BaseException) -> bool:
    """Whether SQLite found a page of the file damaged."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT
